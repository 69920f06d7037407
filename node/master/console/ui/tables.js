// Tables, and their searching, sorting and paging.

import { changed, set, setting } from "../address.js";
import { getAtLeast } from "../api.js";
import { button, searchBox } from "./controls.js";
import { bar, card, element, link } from "./dom.js";
import { byName } from "./host-sets.js";
import { live } from "./live.js";

/** @import { Child } from "./dom.js" */
/** @import { Page } from "../types.js" */
/** Each column's cell. It is searched by its text, and sorted by that unless the column has `sortBy`.
 * @template T
 * @typedef {Record<string, ((item: T) => Child) | {show: (item: T) => Child, sortBy: (item: T) => number}>} Columns */
/** The setting in which a table's order is kept, like `Load` or `-Load`, and the column that stands if that is empty.
 * With `columns`, only those can be sorted.
 * @typedef {{setting: string, initial?: string, columns?: string[]}} Order */

/** The most items that a browser searches and sorts by itself. */
const MAX_READ = 20_000;
const MAX_ROWS = 500;

/** @template T
 * @param {T[]} items
 * @param {Columns<T>} columns
 * @param {string} none What is said if there are no items.
 * @param {Order} [order] With this, a click on a heading changes the order. The items must already be in it. */
export function table(items, columns, none, order) {
  if (items.length === 0) return element("p", "faint", none);
  const headings = Object.keys(columns).map((name) =>
    order && name && order.columns?.includes(name) !== false
      ? sortHeading(name, order)
      : element("th", "", name),
  );
  /** @param {T} item */
  const cells = (item) =>
    Object.entries(columns).map(([name, column]) => {
      const cell = element("td", "", "show" in column ? column.show(item) : column(item));
      cell.dataset.label = name;
      return cell;
    });
  const rows = items.map((item) => element("tr", "", ...cells(item)));
  const head = element("thead", "", element("tr", "", ...headings));
  return element("table", order ? "sorted" : "", head, element("tbody", "", ...rows));
}

/** @param {Order} order */
export function chosenOrder(order) {
  const chosen = setting(order.setting) || (order.initial ?? "");
  return { column: chosen.replace(/^-/, ""), isDescending: chosen.startsWith("-") };
}

/** @param {string} name
 * @param {Order} order */
function sortHeading(name, order) {
  const { column, isDescending } = chosenOrder(order);
  const next = column === name && !isDescending ? `-${name}` : name;
  const sort = button(name, async () => set({ [order.setting]: next }));
  const direction = isDescending ? "descending" : "ascending";
  return Object.assign(element("th", "", sort), { ariaSort: column === name ? direction : null });
}

/** Reads a list that the master holds whole.
 * @type {<T>(path: string, signal: AbortSignal) => Promise<Page<T>>} */
export const readList = (path, signal) => getAtLeast(path, signal, {}, MAX_READ);

/** A table that is searched and sorted in the browser.
 * @template T
 * @param {Page<T>} list
 * @param {Columns<T>} columns
 * @param {{none: string, order: Order, search?: string}} options */
export function listTable({ items, next }, columns, { none, order, search = "" }) {
  const words = search.toLowerCase().split(/\s+/);
  const { column, isDescending } = chosenOrder(order);
  const sorted = Object.hasOwn(columns, column) ? columns[column] : () => "";
  /** @param {T} item */
  const matches = (item) => {
    const cells = Object.values(columns).map((it) => ("show" in it ? it.show(item) : it(item)));
    const text = cells.map(valueOf).join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const rows = (search ? items.filter(matches) : items)
    .map((item) => ({
      item,
      key: "sortBy" in sorted ? sorted.sortBy(item) : valueOf(sorted(item)),
    }))
    .sort((one, other) => compare(one.key, other.key) * (isDescending ? -1 : 1));
  const shown = rows.slice(0, MAX_ROWS).map((it) => it.item);
  /** @type {(...text: Child[]) => Child} */
  const note = (...text) => element("p", "warn", ...text);
  return [
    table(shown, columns, items.length > 0 ? `Nothing matches “${search}”.` : none, order),
    rows.length > MAX_ROWS && note(rows.length - MAX_ROWS, " more are left out; search for them."),
    next && note("Only the first ", items.length, " are searched here. The command line has all."),
  ];
}

/** @type {(cell: Child) => string | number} */
const valueOf = (cell) =>
  cell instanceof Node ? (cell.textContent ?? "") : cell === false ? "" : (cell ?? "");

/** @type {(one: string | number, other: string | number) => number} */
const compare = (one, other) =>
  typeof one === "number" && typeof other === "number" ? one - other : byName(`${one}`, `${other}`);

/** The links under a list that the master pages. The browser's Back goes to the page before.
 * @param {Page<unknown>} page */
export const pageLinks = ({ next }) =>
  bar(
    setting("after") && link(changed({ after: undefined }), "First page"),
    next && link(changed({ after: next }), "Next page"),
  );

/** A page that is a search box and one list.
 * @template T
 * @param {AbortSignal} signal
 * @param {string} path
 * @param {Columns<T>} columns
 * @param {{none: string, initial: string, keeps?: (item: T) => boolean}} options */
export function listPage(signal, path, columns, { none, initial, keeps = () => true }) {
  /** @param {AbortSignal} signal */
  const draw = async (signal) => {
    /** @type {Page<T>} */
    const { items, next } = await readList(path, signal);
    const options = { none, order: { setting: "sort", initial }, search: setting("search") };
    return [card("", ...listTable({ items: items.filter(keeps), next }, columns, options))];
  };
  return [bar(searchBox("Search any column")), live(signal, 3000, draw)];
}
