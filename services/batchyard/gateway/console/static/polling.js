// Repeats a look at the gateway: one at a time, and none while the tab is hidden.

const PAUSE_MS = 1000;
const PATIENCE_MS = 8000;

export function poll(look, fail) {
  let isWanted = false;
  let current = new AbortController();

  async function repeat(stopped) {
    while (!stopped.aborted) {
      try {
        await look(AbortSignal.any([stopped, AbortSignal.timeout(PATIENCE_MS)]));
      } catch (error) {
        if (!stopped.aborted) fail(error);
      }
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }

  // The look under way is dropped, since it may carry a key that has just been replaced.
  function restart(wanted) {
    isWanted = wanted;
    current.abort();
    current = new AbortController();
    if (isWanted && !document.hidden) repeat(current.signal);
  }

  document.addEventListener("visibilitychange", () => restart(isWanted));
  return { start: () => restart(true), stop: () => restart(false) };
}
