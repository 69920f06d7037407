// Plots over time, in SVG.

import { element } from "./dom.js";
import { moment } from "./format.js";

/** @typedef {{name: string, tone: string, values: (number | null)[]}} Series */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [580, 170, 58, 8, 148];

/** Bars are stacked. Lines break where a period has no value.
 * @param {"bars" | "lines"} kind
 * @param {string[]} times
 * @param {Series[]} all
 * @param {(value: number) => string} format */
export function plot(kind, times, all, format) {
  /** @type {(at: number, count: number) => number} */
  const sum = (at, count) =>
    all.slice(0, count).reduce((total, it) => total + (it.values[at] ?? 0), 0);
  const peaks =
    kind === "bars"
      ? times.map((_, at) => sum(at, all.length))
      : all.flatMap((it) => it.values.map((value) => value ?? 0));
  const [top, slot] = [roundUp(Math.max(...peaks)), (WIDTH - LEFT) / times.length];
  /** @type {(value: number) => number} */
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const axes = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const ends = /** @type {const} */ ([
    [LEFT, "start", 0],
    [WIDTH, "end", times.length - 1],
  ]).map(([x, anchor, at]) =>
    shape("text", { x, y: HEIGHT - 5, "text-anchor": anchor }, moment(times[at]).slice(0, -3)),
  );
  const marks = all.map(({ name, tone, values }, index) => {
    const points = values.flatMap((value, at) => {
      if (value === null || (kind === "bars" && value === 0)) return [];
      const [x, title] = [
        LEFT + at * slot,
        shape("title", {}, `${moment(times[at])}, ${name}: ${format(value)}`),
      ];
      return kind === "bars"
        ? shape(
            "rect",
            { x, width: slot * 0.85, y: y(sum(at, index + 1)), height: BOTTOM - y(value) },
            title,
          )
        : shape("circle", { cx: x + slot / 2, cy: y(value), r: 2.2 }, title);
    });
    return shape(
      "g",
      { class: tone },
      kind === "lines" ? line(values, (at) => LEFT + (at + 0.5) * slot, y) : "",
      ...points,
    );
  });
  const legend = all.flatMap((it) => [element("span", `state ${it.tone}`, it.name), " "]);
  return element(
    "div",
    "",
    shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" }, ...axes, ...ends, ...marks),
    ...legend,
  );
}

/** @param {(number | null)[]} values */
export function spark(values) {
  const top = roundUp(Math.max(...values.map((it) => it ?? 0)));
  const path = line(
    values,
    (at) => 2 + (156 * at) / values.length,
    (value) => 18 - (16 * value) / top,
  );
  return shape(
    "svg",
    { class: "spark busy", viewBox: "0 0 160 20", "stroke-linecap": "round" },
    path,
  );
}

/** @param {(number | null)[]} values
 * @param {(at: number) => number} x
 * @param {(value: number) => number} y */
function line(values, x, y) {
  const moves = values.map((value, at) =>
    value === null ? "" : `${(values[at - 1] ?? null) === null ? "M" : "L"}${x(at)} ${y(value)}h0`,
  );
  return shape("path", { d: moves.join("") });
}

/** To a round number whose half is round too.
 * @param {number} value */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * ([1, 2, 4, 6, 8, 10].find((it) => it * power >= value) ?? 10);
}

/** @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, `${value}`));
  made.append(...children);
  return made;
}
