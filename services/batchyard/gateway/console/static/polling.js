// Polls the gateway, one request at a time, and not at all while the tab is hidden.

const PAUSE_MS = 1000;
const TIMEOUT_MS = 8000;

export function poll(refresh, fail) {
  let isWanted = false;
  let current = new AbortController();

  async function repeat(stopped) {
    while (!stopped.aborted) {
      try {
        await refresh(AbortSignal.any([stopped, AbortSignal.timeout(TIMEOUT_MS)]));
      } catch (error) {
        if (!stopped.aborted) fail(error);
      }
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }

  // The poll in progress is aborted, because it may carry a key that has just been replaced.
  function restart(wanted) {
    isWanted = wanted;
    current.abort();
    current = new AbortController();
    if (isWanted && !document.hidden) repeat(current.signal);
  }

  document.addEventListener("visibilitychange", () => restart(isWanted));
  return { start: () => restart(true), stop: () => restart(false) };
}
