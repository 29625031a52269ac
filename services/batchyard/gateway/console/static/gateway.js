// Calls the gateway with this tab's key.

const STORED_AS = "batchyard-key";

let key = stored((storage) => storage.getItem(STORED_AS)) ?? "";

export const hasKey = () => key !== "";

export function setKey(given) {
  key = given;
  stored((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

/** Returns a successful response. Otherwise it throws an error, which has the `status` if there was one. */
export async function ask(path, { headers, ...options }) {
  const authorization = key ? { Authorization: `Bearer ${asBytes(key)}` } : {};
  let response;
  try {
    response = await fetch(path, {
      ...options,
      cache: "no-store",
      headers: { ...headers, ...authorization },
    });
  } catch (cause) {
    throw new Error("the gateway does not answer", { cause });
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  const message = typeof body?.error === "string" ? body.error : `the answer was HTTP ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** A header holds bytes, and the gateway reads a key as UTF-8. */
function asBytes(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

/** A browser that blocks storage throws, and then a key lasts until the page is left. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
