// A square for each host of a job, which fills as its transfer does. One canvas holds any number.

import { element, toneOf } from "../ui/dom.js";
import { percent, tally } from "../ui/format.js";
import { byName } from "../ui/host-sets.js";

/** @import { Part } from "./watcher.js" */

const MAX_WIDTH = 1100;
/** What the page and a card take of the window's width. */
const MARGINS = 80;
const MAX_HEIGHT = 360;
const MAX_SIDE = 72;
/** Past this many, hosts are in the order of their states. */
const MAX_SORTED = 5000;

/** @param {Part} part
 * @param {{running: string[], waiting: string[]}} open The hosts that have not ended. */
export function hostMap({ count, hosts }, open) {
  const width = Math.min(MAX_WIDTH, innerWidth - MARGINS);
  const side = Math.max(
    1,
    Math.min(MAX_SIDE, Math.floor(Math.sqrt((width * MAX_HEIGHT) / Math.max(count, 1)))),
  );
  const [across, inner] = [Math.floor(width / side), side - Math.floor(side / 16 + 0.75)];
  const members = [
    ...[...hosts].flatMap(([name, { status }]) => (status ? [{ name, status }] : [])),
    ...open.running.map((name) => ({ name, status: "running" })),
    ...open.waiting.map((name) => ({ name, status: "waiting" })),
  ];
  if (members.length <= MAX_SORTED) members.sort((one, other) => byName(one.name, other.name));
  /** @type {(name: string) => number} */
  const shareOf = (name) => hosts.get(name)?.share ?? 0;
  const [canvas, scale, height] = [
    element("canvas", ""),
    devicePixelRatio,
    side * Math.ceil(count / across),
  ];
  Object.assign(canvas, { width: width * scale, height: height * scale, role: "img" });
  canvas.style.width = `${width}px`;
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
  for (const [at, { name, status }] of members.entries()) {
    const [x, y, isOpen] = [
      (at % across) * side,
      Math.floor(at / across) * side,
      ["running", "waiting"].includes(status),
    ];
    const filled = inner * (isOpen ? shareOf(name) : 1);
    counts[status] = (counts[status] ?? 0) + 1;
    pen.fillStyle = colours.line;
    pen.fillRect(x, y, inner, inner);
    pen.fillStyle = isOpen ? colours.accent : colours[toneOf(status)];
    pen.fillRect(x, y + inner - filled, inner, filled);
    pen.strokeStyle = colours.accent;
    if (status === "running") pen.strokeRect(x + 0.5, y + 0.5, inner - 1, inner - 1);
    if (side >= 56) {
      pen.fillStyle = filled > inner - 10 ? colours.card : colours.text;
      pen.fillText(name.length > 10 ? `…${name.slice(-9)}` : name, x + 4, y + 14, inner - 8);
    }
  }
  canvas.ariaLabel = tally(counts);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const cell = (side * canvas.clientWidth) / width;
    const member = members[Math.floor(offsetY / cell) * across + Math.floor(offsetX / cell)];
    const share = member && shareOf(member.name);
    const how = member?.status === "running" && share ? percent(share) : member?.status;
    canvas.title = member ? `${member.name}: ${how}` : "";
  };
  return element("div", "", canvas, element("div", "faint", tally(counts)));
}
