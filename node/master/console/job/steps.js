// A flow's steps, as a tree, with every try of each.

import { element, faint, keyed, long, state } from "../ui/dom.js";
import { seconds } from "../ui/format.js";
import { drawPart } from "./part.js";

/** @import { StepEvent } from "../types.js" */
/** @import { Try, Watcher } from "./watcher.js" */

const MAX_STEPS = 1000;

/** @param {Watcher} watcher
 * @param {AbortSignal} signal */
export function drawSteps(watcher, signal) {
  const [root, left] = [element("div", ""), Math.max(watcher.tries.length - MAX_STEPS, 0)];
  /** @type {Map<Try | undefined, HTMLElement>} */
  const insides = new Map();
  watcher.tries.slice(left).forEach((it, at) => {
    const { job, kind, note, error } = it.event;
    const hasMap = kind !== "exec" && kind !== "ping";
    const inside = element(
      "div",
      "inside",
      long(faint(note ?? (job ? undefined : error))),
      job && drawPart(watcher, watcher.part(job), { signal, hasMap }),
    );
    insides.set(it, inside);
    const step = keyed(`${left + at}`, element("div", "", stepLine(it.event), inside));
    (insides.get(it.parent) ?? root).append(step);
  });
  return [left > 0 && element("p", "faint", left, " earlier steps are left out."), root];
}

/** @param {StepEvent} step */
function stepLine({ status, step, kind, text, attempt, seconds: took }) {
  const label = !step || /^\d/.test(step) || kind === "host" ? "" : `${step}: `;
  const hasFailed = status === "retrying";
  return element(
    "div",
    "step long",
    state(hasFailed ? "failed" : status),
    element("code", "", label + (text || "{ … }")),
    (hasFailed || attempt > 1) && faint(` · try ${attempt}`),
    took != null && faint(` · ${seconds(took)}`),
  );
}
