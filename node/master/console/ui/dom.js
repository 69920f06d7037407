// Builds elements. Text only ever becomes a text node, so nothing from the fleet can become markup.

import { addressOf } from "../address.js";

/** @typedef {Node | string | number | false | null | undefined} Child */

/** A state that is not listed is bad. */
const TONES = new Map(
  Object.entries({
    good: ["ok", "online", "resolved", "healthy", "finished", "current"],
    busy: ["running", "starting", "updating", "rolling"],
    warn: ["retrying", "paused", "degraded", "awaits approval", "drained", "pending", "behind"],
    faint: ["waiting", "skipped", "cancelled", "rejected", "stopping", "stopped", "superseded"],
  }).flatMap(([tone, states]) => states.map((it) => [it, tone])),
);

/** @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {Child[]} children */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) {
    if (child || child === 0)
      made.append(typeof child === "number" ? child.toLocaleString("en") : child);
  }
  return made;
}

/** Names an element among its siblings, so that a redraw keeps it even if its place changes.
 * @type {<E extends HTMLElement>(key: string, made: E) => E} */
export const keyed = (key, made) => {
  made.dataset.key = key;
  return made;
};

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) =>
  element("section", "", title && element("h2", "", title), ...children);

/** @type {(...children: Child[]) => HTMLElement} */
export const bar = (...children) => element("div", "bar", ...children);

/** Text that may wrap anywhere.
 * @type {(...children: Child[]) => HTMLElement} */
export const long = (...children) => element("div", "long", ...children);

/** @type {(...children: Child[]) => HTMLElement} */
export const faint = (...children) => element("span", "long faint", ...children);

/** @type {(href: string, text: Child) => HTMLElement} */
export const link = (href, text) => Object.assign(element("a", "", text), { href });

/** A link to the page of one thing, like a host.
 * @type {(page: string, name: string | null | undefined) => Child} */
export const linkTo = (page, name) =>
  name && link(addressOf(page, name), page === "jobs" ? element("code", "", name) : name);

/** @type {(status: string) => string} */
export const toneOf = (status) => TONES.get(status) ?? "bad";

/** @type {(status: string, text?: string) => HTMLElement} */
export const state = (status, text = status.replaceAll("_", " ")) =>
  element("span", `state ${toneOf(status)}`, text);

/** @type {(done: number, all: number, text: string) => HTMLElement} */
export const progress = (done, all, text) =>
  element(
    "div",
    "",
    Object.assign(element("progress", ""), { max: all || 1, value: done }),
    ` ${text}`,
  );

/** Leaves out the names that have no value.
 * @param {Record<string, Child>} values */
export function definitions(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  const pairs = given.map(([name, value]) => [
    element("dt", "", name),
    element("dd", "long", value),
  ]);
  return element("dl", "", ...pairs.flat());
}

/** A box of output. While `isLive`, it scrolls on with new lines unless the user has scrolled up.
 * @type {(className: string, isLive: boolean, ...children: Child[]) => HTMLElement} */
export const outputBox = (className, isLive, ...children) =>
  Object.assign(element("pre", `output ${className} ${isLive ? "live" : ""}`, ...children), {
    tabIndex: 0,
  });
