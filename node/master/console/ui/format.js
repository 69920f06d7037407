// Figures, as people read them.

/** @import { Amounts, Counts } from "../types.js" */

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

/** Like `2 h 5 min`.
 * @param {number} time In seconds. */
export function duration(time) {
  if (time < 60) return `${Math.round(time)} s`;
  const minutes = Math.round(time / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @type {(count: number) => string} */
export const cpus = (count) =>
  count > 0 && count < 0.01
    ? "under 0.01 CPUs"
    : `${Number(count.toFixed(2)).toLocaleString("en")} CPUs`;

/** @type {(amounts: Amounts) => string} */
export const amounts = (amounts) =>
  `${cpus(amounts.cpus)} and ${amounts.memory_bytes ? `${bytes(amounts.memory_bytes)} of` : "no"} memory`;

/** @type {(some: number, all: number) => string} */
export const outOf = (some, all) => `${some.toLocaleString("en")} of ${all.toLocaleString("en")}`;

/** Takes out what colours a terminal, or moves its cursor.
 * @type {(output: string) => string} */
// eslint-disable-next-line no-control-regex
export const plain = (output) => output.replace(/\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)/g, "");

/** A share that is short of all never shows as 100%.
 * @type {(share?: number | null) => string} */
export const percent = (share) => (share == null ? "–" : `${Math.floor(share * 1000) / 10}%`);

/** In the browser's time zone, like `2026-01-31 14:05:00`.
 * @type {(time: string | number) => string} */
export const moment = (time) => new Date(time).toLocaleString("sv");

/** @type {(count: number) => string} */
export const hostCount = (count) => `${count.toLocaleString("en")} host${count === 1 ? "" : "s"}`;

/** Like `31 ok, 1 lost`.
 * @type {(counts: Counts) => string} */
export const tally = (counts) =>
  Object.entries(counts)
    .flatMap(([status, count]) => (count ? [`${count.toLocaleString("en")} ${status}`] : []))
    .join(", ");

/** Like `role=web rack=7`.
 * @type {(values: Record<string, string | number>) => string} */
export const pairs = (values) =>
  Object.entries(values)
    .map((pair) => pair.join("="))
    .join(" ");

/** Stands in a host's output for bytes that the master could not give.
 * @type {(gap: {bytes: number, reason: string}) => string} */
export const gapMarker = (gap) => `\n[${gap.bytes} bytes are missing: ${gap.reason}]\n`;
