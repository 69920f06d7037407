// Reads the one search box of the jobs and of the audit log, which takes days, hosts and other words together.

import { setting } from "../address.js";
import { get, getAtLeast } from "../api.js";
import { card, element } from "./dom.js";
import { pageLinks } from "./tables.js";

/** @import { Query } from "../api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Host, Page } from "../types.js" */

export const SEARCH_LABEL = "Words, an id, a user, a host or web[1-9], a day like 2026-01-31";
const HOST_SET = /^@[\w:.-]+$|^[\w.-]+(\[[\d,-]+\][\w.-]*)+$/;
const HOST_NAME = /^[\w.-]+$/;

/** Draws the page of history that the address asks for. It reads on until it has found something, or looked at all.
 * @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @param {Query} filters
 * @param {(items: T[], isFiltered: boolean) => Child} draw */
export async function searchHistory(path, signal, filters, draw) {
  const { query, meaning } = await readSearch(setting("search"), signal);
  const after = setting("after");
  /** @type {Page<T>} */
  const page = await getAtLeast(path, signal, { ...filters, ...query, after }, 1);
  const heading = meaning && element("p", "long faint", `Searching ${meaning}.`);
  return [card("", heading, draw(page.items, Boolean(meaning || after))), pageLinks(page)];
}

/** A word in quotes is taken as text, even if it is a day or a host.
 * @param {string} typed
 * @param {AbortSignal} signal */
async function readSearch(typed, signal) {
  /** @type {{days: Date[], hosts: string[], words: string[]}} */
  const { days, hosts, words } = { days: [], hosts: [], words: [] };
  for (const [word, quoted] of typed.matchAll(/"([^"]*)"|\S+/g)) {
    const range = word.split("..").map(readDay);
    const set = quoted === undefined && !range[0] && (await readHosts(word, signal));
    if (range.every((day) => day !== undefined)) days.push(...range);
    else if (set) hosts.push(set);
    else words.push(quoted ?? word);
  }
  days.sort((one, other) => one.getTime() - other.getTime());
  const [first, last] = [days.at(0), days.at(-1)];
  const end = last && new Date(last.getFullYear(), last.getMonth(), last.getDate() + 1);
  const query = {
    search: words.join(" "),
    hosts: hosts.join(","),
    since_ms: first?.getTime(),
    until_ms: end && end.getTime() - 1,
  };
  const period = [...new Set([first, last].map((it) => it?.toLocaleDateString("sv")))].join(" to ");
  const parts = [
    query.hosts && `on the hosts ${query.hosts}`,
    period && `in the period ${period}`,
    query.search && `for the words “${query.search}”`,
  ];
  return { query, meaning: parts.filter(Boolean).join(", ") };
}

/** The start of the day, in the browser's time zone.
 * @param {string} word */
function readDay(word) {
  const daysAgo = ["today", "yesterday"].indexOf(word.toLowerCase());
  const now = new Date();
  if (daysAgo >= 0) return new Date(now.getFullYear(), now.getMonth(), now.getDate() - daysAgo);
  const day = new Date(`${word}T00:00`);
  return day.getTime() > 0 && day.toLocaleDateString("sv") === word ? day : undefined;
}

/** Returns the word as a set, if it is one or is the name of a host.
 * @param {string} word
 * @param {AbortSignal} signal */
async function readHosts(word, signal) {
  if (HOST_SET.test(word)) return word;
  if (!HOST_NAME.test(word)) return undefined;
  return (await findHost(word, signal))?.host;
}

/** Finds a host by its name in any case. To ask for it as a set would be a refusal if the user may not see it.
 * @param {string} name
 * @param {AbortSignal} signal */
async function findHost(name, signal) {
  /** @type {Page<Host>} */
  const { items } = await get("/v1/hosts", signal, { search: name, sort: "host", limit: 200 });
  return items.find((it) => it.host.toLowerCase() === name.toLowerCase());
}
