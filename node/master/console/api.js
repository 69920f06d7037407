// Requests to the master, with the session's token. Each has a time-out, so a frozen master is noticed.

/** @import { Page } from "./types.js" */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Query Empty values are left out. */

const TOKEN = "covey-session";
const READ_WITHIN_MS = 5000;
const CHANGE_WITHIN_MS = 15_000;
/** A body may be large, and the link slow. A stream has a keepalive every 15 s. */
const BODY_WITHIN_MS = 35_000;

/** The master has answered with a problem. */
export class Refusal extends Error {
  /** @param {{status: number, code: string, detail: string}} problem */
  constructor({ status, code, detail }) {
    super(detail);
    this.status = status;
    this.code = code;
  }
}

/** A request has failed or timed out. */
export class NoAnswer extends Error {
  message = "the master does not answer";
}

/** Whether trying again by itself would only fail again. The master counts repeated refusals against the user.
 * @param {unknown} error */
export function isFinal(error) {
  if (error instanceof Refusal) return error.status < 500 && error.code !== "rate_limited";
  return error !== undefined && !(error instanceof NoAnswer);
}

/** @type {(error: unknown) => string} */
export const explain = (error) =>
  error instanceof Refusal || error instanceof NoAnswer
    ? error.message
    : `the console has failed: ${error}`;

/** Calls `handle` when another tab logs in or out, since all tabs share the token.
 * @type {(handle: () => void) => void} */
export const onSessionChange = (handle) =>
  addEventListener("storage", ({ key }) => key === TOKEN && handle());

export const isLoggedIn = () => localStorage.getItem(TOKEN) !== null;

/** @param {string} link The token of a one-time link. */
export async function logIn(link) {
  const session = await json("/v1/console/session", { method: "POST" }, link);
  localStorage.setItem(TOKEN, session.token);
}

/** The token is kept unless the master has ended the session, so that the user can try again. */
export async function logOut() {
  await json("/v1/console/session", { method: "DELETE" });
  localStorage.removeItem(TOKEN);
}

/** @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {Query} [query]
 * @returns {Promise<T>} */
export const get = (path, signal, query) => json(withQuery(path, query), { signal });

/** Reads pages until there are `least` items, or the list ends. The pages of a search may be empty.
 * @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {Query} query
 * @param {number} least
 * @returns {Promise<Page<T>>} */
export async function getAtLeast(path, signal, query, least) {
  /** @type {Page<T>} */
  let found = await get(path, signal, query);
  while (found.next && found.items.length < least) {
    /** @type {Page<T>} */
    const page = await get(path, signal, { ...query, after: found.next });
    found = { items: found.items.concat(page.items), next: page.next };
  }
  return found;
}

/** @template T
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>} */
export const post = (path, body = {}) => json(path, { method: "POST", body: JSON.stringify(body) });

/** Gives JSON lines as they come, a batch at a time.
 * @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {Query} query
 * @param {{maySleep?: boolean}} [options] With `maySleep`, the stream has no keepalives, and silence is no failure.
 * @returns {AsyncGenerator<T[]>} */
export async function* lines(path, signal, query, options) {
  let rest = "";
  for await (const part of send(withQuery(path, query), { signal, ...options })) {
    const whole = (rest + part).split("\n");
    rest = whole.pop() ?? "";
    yield whole.map((line) => JSON.parse(line));
  }
}

/** @param {string} path
 * @param {Query} [query] */
export function withQuery(path, query = {}) {
  const given = Object.entries(query).flatMap(([name, value]) =>
    value || value === 0 ? [[name, `${value}`]] : [],
  );
  return given.length > 0 ? `${path}?${new URLSearchParams(given)}` : path;
}

/** @param {string} path
 * @param {RequestInit} options
 * @param {string} [token] */
async function json(path, options, token) {
  let text = "";
  for await (const part of send(path, options, token)) text += part;
  return JSON.parse(text);
}

/** Gives the parts of the answer's body.
 * @param {string} path
 * @param {RequestInit & {maySleep?: boolean}} options
 * @param {string | null} [token] */
async function* send(path, options, token = localStorage.getItem(TOKEN)) {
  const ended = new AbortController();
  let timer = 0;
  /** @param {number} ms */
  const abortIn = (ms) => {
    clearTimeout(timer);
    timer = setTimeout(() => ended.abort(), ms);
  };
  try {
    abortIn(options.method ? CHANGE_WITHIN_MS : READ_WITHIN_MS);
    const response = await fetch(path, {
      ...options,
      signal: AbortSignal.any([ended.signal, options.signal ?? ended.signal]),
      headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
      cache: "no-store",
    });
    if (response.status === 401 && token === localStorage.getItem(TOKEN)) {
      localStorage.removeItem(TOKEN);
      dispatchEvent(new Event("hashchange"));
    }
    if (response.status > 201) throw new Refusal(await response.json());
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    for (;;) {
      if (options.maySleep) clearTimeout(timer);
      else abortIn(BODY_WITHIN_MS);
      const part = await reader?.read();
      if (!part || part.done) return;
      yield part.value;
    }
  } catch (error) {
    throw error instanceof Refusal ? error : new NoAnswer();
  } finally {
    clearTimeout(timer);
    ended.abort();
  }
}
