// Figures, as people read them.

/** @import { Counts } from "./types.js" */

const UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), UNITS.length - 1);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${UNITS[power]}`;
}

/** @type {(time?: number | null) => string} */
export const seconds = (time) =>
  time == null
    ? "–"
    : time < 1
      ? `${Math.round(time * 1000)} ms`
      : `${time.toFixed(time < 100 ? 1 : 0)} s`;

/** A share that is short of all never shows as 100%.
 * @type {(share?: number | null) => string} */
export const percent = (share) => (share == null ? "–" : `${Math.floor(share * 1000) / 10}%`);

/** In the browser's time zone, like `2026-01-31 14:05:00`.
 * @type {(time: string) => string} */
export const moment = (time) => new Date(time).toLocaleString("sv");

/** @type {(count: number) => string} */
export const hostCount = (count) => `${count.toLocaleString("en")} host${count === 1 ? "" : "s"}`;

/** Like `31 ok, 1 lost`.
 * @type {(counts: Counts) => string} */
export const tally = (counts) =>
  Object.entries(counts)
    .flatMap(([status, count]) => (count ? [`${count.toLocaleString("en")} ${status}`] : []))
    .join(", ");
