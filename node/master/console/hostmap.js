// A square for each host of a job, which fills as its transfer does. One canvas holds any number.

import { element, toneOf } from "./dom.js";
import { byName } from "./fold.js";
import { percent, tally } from "./format.js";

/** @import { Part } from "./watcher.js" */

const WIDTH = 1100;
const MAX_AREA = WIDTH * 360;
const MAX_SIDE = 72;
/** Past this many, hosts stay in the order in which they were heard of. */
const MAX_SORTED = 5000;

/** @param {Part} part */
export function hostMap({ count, hosts }) {
  const side = Math.max(
    1,
    Math.min(MAX_SIDE, Math.floor(Math.sqrt(MAX_AREA / Math.max(count, 1)))),
  );
  const [across, inner] = [Math.floor(WIDTH / side), side - Math.floor(side / 16 + 0.75)];
  const members =
    hosts.size > MAX_SORTED
      ? [...hosts]
      : [...hosts].sort((one, other) => byName(one[0], other[0]));
  const [canvas, scale, height] = [
    element("canvas", ""),
    devicePixelRatio,
    side * Math.ceil(count / across),
  ];
  Object.assign(canvas, { width: WIDTH * scale, height: height * scale, role: "img" });
  canvas.style.width = `${WIDTH}px`;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  const style = getComputedStyle(document.body);
  const colours = Object.fromEntries(
    ["line", "good", "bad", "faint", "accent", "card", "text"].map((name) => [
      name,
      style.getPropertyValue(`--${name}`),
    ]),
  );
  /** @type {Record<string, number>} */
  const counts = {};
  pen.scale(scale, scale);
  pen.font = "11px system-ui, sans-serif";
  for (let at = 0; at < count; at++) {
    const [name, { status, share }] = members[at] ?? ["", { status: "waiting", share: 0 }];
    const [x, y, isOpen] = [
      (at % across) * side,
      Math.floor(at / across) * side,
      ["running", "waiting"].includes(status),
    ];
    const filled = inner * (isOpen ? share : 1);
    counts[status] = (counts[status] ?? 0) + 1;
    pen.fillStyle = colours.line;
    pen.fillRect(x, y, inner, inner);
    pen.fillStyle = isOpen ? colours.accent : colours[toneOf(status)];
    pen.fillRect(x, y + inner - filled, inner, filled);
    if (side >= 56) {
      pen.fillStyle = filled > inner - 10 ? colours.card : colours.text;
      pen.fillText(name.length > 10 ? `…${name.slice(-9)}` : name, x + 4, y + 14, inner - 8);
    }
  }
  canvas.ariaLabel = tally(counts);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const cell = (side * canvas.clientWidth) / WIDTH;
    const member = members[Math.floor(offsetY / cell) * across + Math.floor(offsetX / cell)];
    canvas.title = member
      ? `${member[0]}: ${member[1].status === "running" ? percent(member[1].share) : member[1].status}`
      : "";
  };
  return element("div", "", canvas, element("div", "faint", tally(counts)));
}
