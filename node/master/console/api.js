// Requests to the master, with the session's token.

const TOKEN = "covey-session";

export class Refusal extends Error {
  /** @param {number} status
   * @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const isLoggedIn = () => localStorage.getItem(TOKEN) !== null;

/** @param {string} link The token of a one-time link. */
export async function logIn(link) {
  const response = await send("/v1/console/session", { method: "POST" }, link);
  localStorage.setItem(TOKEN, (await response.json()).token);
}

export async function logOut() {
  await send("/v1/console/session", { method: "DELETE" }).finally(() =>
    localStorage.removeItem(TOKEN),
  );
}

/** @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {Record<string, string | undefined>} [query] Empty values are left out.
 * @returns {Promise<T>} */
export async function get(path, signal, query = {}) {
  const given = Object.entries(query).flatMap(([name, value]) => (value ? [[name, value]] : []));
  return (await send(`${path}?${new URLSearchParams(given)}`, { signal })).json();
}

/** @template T
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>} */
export async function post(path, body = {}) {
  return (await send(path, { method: "POST", body: JSON.stringify(body) })).json();
}

/** Gives JSON lines as they come, a batch at a time.
 * @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<T[]>} */
export async function* lines(path, signal) {
  const reader = (await send(path, { signal })).body
    ?.pipeThrough(new TextDecoderStream())
    .getReader();
  let rest = "";
  try {
    for (let part = await reader?.read(); part && !part.done; part = await reader?.read()) {
      const whole = (rest + part.value).split("\n");
      rest = whole.pop() ?? "";
      yield whole.map((line) => JSON.parse(line));
    }
  } finally {
    reader?.cancel().catch(() => {});
  }
}

/** @param {string} path
 * @param {RequestInit} options
 * @param {string | null} [token] */
async function send(path, options, token = localStorage.getItem(TOKEN)) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.status === 401 && token === localStorage.getItem(TOKEN)) {
    localStorage.removeItem(TOKEN);
    dispatchEvent(new Event("hashchange"));
  }
  if (response.status > 201) {
    throw new Refusal(response.status, (await response.json()).detail);
  }
  return response;
}
