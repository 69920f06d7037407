// Builds elements. Text only ever becomes a text node, so nothing from the fleet can become markup.

import { Refusal } from "./api.js";

/** @import { Page } from "./types.js" */
/** @typedef {Node | string | number | false | null | undefined} Child */

const TYPING_MS = 200;
/** @type {Record<string, string>} */
const TONES = {
  ok: "good",
  online: "good",
  resolved: "good",
  running: "busy",
  retrying: "warn",
  paused: "warn",
  degraded: "warn",
  "awaits approval": "warn",
  skipped: "faint",
  cancelled: "faint",
};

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

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) =>
  element("section", "", title && element("h2", "", title), ...children);

/** @type {(text: string) => HTMLElement} */
export const long = (text) => element("div", "long", text);

/** @type {(href: string, text: Child) => HTMLElement} */
export const link = (href, text) => Object.assign(element("a", "", text), { href });

/** @type {(status: string) => string} */
export const toneOf = (status) => TONES[status] ?? "bad";

/** @type {(status: string, text?: string) => HTMLElement} */
export const state = (status, text = status) => element("span", `state ${toneOf(status)}`, text);

/** @param {string} label
 * @param {() => Promise<unknown>} act
 * @param {string} [question] Asked first. */
export function button(label, act, question) {
  const made = element("button", "", label);
  made.onclick = () => {
    if (question && !confirm(question)) return;
    made.disabled = true;
    act()
      .catch((error) => alert(`${label}: ${error.message}`))
      .finally(() => (made.disabled = false));
  };
  return made;
}

/** @param {string} label
 * @param {string} [value] */
export function searchBox(label, value = "") {
  return Object.assign(element("input", ""), {
    type: "search",
    placeholder: label,
    ariaLabel: label,
    value,
  });
}

/** @param {string} label
 * @param {[value: string, text: string][]} options */
export function choice(label, options) {
  const made = element("select", "", ...options.map(([value, text]) => new Option(text, value)));
  return Object.assign(made, { ariaLabel: label });
}

/** @template T
 * @param {T[]} items
 * @param {Record<string, (item: T) => Child>} columns
 * @param {string} none */
export function table(items, columns, none) {
  if (items.length === 0) return element("p", "faint", none);
  const head = element("tr", "", ...Object.keys(columns).map((name) => element("th", "", name)));
  const rows = items.map((item) =>
    element("tr", "", ...Object.values(columns).map((cell) => element("td", "", cell(item)))),
  );
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}

/** @param {unknown} [error] With none, it takes the last one away. */
export function showTrouble(error) {
  const text =
    error instanceof Refusal ? error.message : error ? `The master does not answer: ${error}` : "";
  document.getElementById("trouble")?.replaceChildren(text);
}

/** @type {(ms: number) => Promise<void>} */
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A part of the page that is drawn again and again, and at once when one of its controls changes.
 * It keeps what has not changed, so that a selection or a click is not lost.
 * @param {AbortSignal} signal
 * @param {number} everyMs
 * @param {() => Promise<Child[]>} draw
 * @param {EventTarget[]} [controls] */
export function live(signal, everyMs, draw, controls = []) {
  const place = element("div", "");
  let [turn, timer] = [0, 0];
  /** @param {number} ms */
  const drawIn = (ms) => {
    clearTimeout(timer);
    timer = setTimeout(
      async (/** @type {number} */ own) => {
        if (signal.aborted) return;
        const drawn = await draw().then(
          (children) => element("div", "", ...children),
          (error) =>
            error instanceof Refusal && error.status < 500
              ? element("div", "", card("", element("span", "bad", error.message)))
              : new Error(error.message),
        );
        if (own !== turn || signal.aborted) return;
        showTrouble(drawn instanceof Error ? drawn.message : undefined);
        if (drawn instanceof Element && !drawn.isEqualNode(place))
          place.replaceChildren(...drawn.childNodes);
        drawIn(everyMs);
      },
      ms,
      ++turn,
    );
  };
  controls.forEach((it) =>
    it.addEventListener("input", () => drawIn(it instanceof HTMLInputElement ? TYPING_MS : 0)),
  );
  drawIn(0);
  return place;
}

/** A list that is shown a page at a time, and goes back to its first when a control changes.
 * @template T
 * @param {AbortSignal} signal
 * @param {HTMLElement[]} controls
 * @param {(after: string | undefined) => Promise<Page<T>>} read
 * @param {(items: T[]) => Child} draw */
export function paged(signal, controls, read, draw) {
  /** @type {string[]} */
  const trail = [];
  const turner = new EventTarget();
  let next = "";
  /** @type {(label: string, change: () => unknown) => HTMLElement} */
  const turn = (label, change) =>
    button(label, async () => {
      change();
      turner.dispatchEvent(new Event("input"));
    });
  controls.forEach((it) => it.addEventListener("input", () => (trail.length = 0)));
  const drawPage = async () => {
    const page = await read(trail.at(-1));
    next = page.next ?? "";
    const back = trail.length > 0 && turn("Previous", () => trail.pop());
    const on = next && turn("Next", () => next !== trail.at(-1) && trail.push(next));
    return [card("", draw(page.items)), element("div", "bar", back, on)];
  };
  return [element("div", "bar", ...controls), live(signal, 3000, drawPage, [...controls, turner])];
}
