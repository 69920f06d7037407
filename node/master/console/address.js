// The part of the URL after `#`, like `/jobs/ID?search=web1`. It holds all that a user has chosen on a page.

import { withQuery } from "./api.js";

/** @import { Query } from "./api.js" */

const current = () => new URL(location.hash.slice(1) || "/", location.origin);

/** The page's name, and the thing that it is about. */
export function pathParts() {
  const [name, argument = ""] = current().pathname.slice(1).split("/");
  // Unlike `decodeURIComponent`, this takes a stray `%` as text.
  return { name, argument: new URLSearchParams(`it=${argument}`).get("it") ?? "" };
}

/** @type {(name: string) => string} */
export const setting = (name) => current().searchParams.get(name) ?? "";

/** The address of this page, with these settings changed.
 * @param {Query} changes */
export function changed(changes) {
  const { pathname, searchParams } = current();
  return withQuery(`#${pathname}`, { ...Object.fromEntries(searchParams), ...changes });
}

/** Changes settings with no new entry in the history. A list then starts from its first page.
 * @param {Query} changes */
export function set(changes) {
  history.replaceState(null, "", changed({ after: undefined, ...changes }));
}

/** @type {(page: string, argument: string) => string} */
export const addressOf = (page, argument) => `#/${page}/${encodeURIComponent(argument)}`;
