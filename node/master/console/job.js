// One job, live: its steps, its hosts, and their output with the equal ones folded together.

import { get, post } from "./api.js";
import { button, card, element, live, long, sleep, state } from "./dom.js";
import { fold } from "./fold.js";
import { hostCount, moment, seconds } from "./format.js";
import { hostMap } from "./hostmap.js";
import { approvals, jobState } from "./jobs.js";
import { Watcher } from "./watcher.js";

/** @import { Job, StepEvent, View } from "./types.js" */
/** @import { Member, Part } from "./watcher.js" */

const MAX_HOSTS_WITH_OUTPUT = 2000;
const MAX_GROUPS = 100;
const MAX_OPEN_GROUPS = 5;
const MAX_STEPS = 1000;
const MAX_SET_CHARS = 300;
const DRAW_EVERY_MS = 200;

/** @type {View} */
export function job(signal, id) {
  const body = element("div", "");
  let isFollowed = false;
  const head = async () => {
    /** @type {Job} */
    const job = await get(`/v1/jobs/${id}`, signal);
    if (!isFollowed) follow(job, body, signal);
    isFollowed = true;
    const facts = element(
      "span",
      "faint",
      `${id}, by ${job.user} at ${moment(job.created)}, on ${hostCount(job.hosts)}`,
    );
    return [
      element("h1", "", job.description),
      element("div", "bar", jobState(job), facts, ...actions(job)),
      job.error && card("", element("div", "long bad", job.error)),
      job.waiting_for &&
        card("", ...job.waiting_for.map((it) => long(`${it.hosts}: ${it.message}`))),
      job.left_out && card("", long(`${job.left_out}: offline, and left out`)),
    ];
  };
  return [live(signal, 1000, head), approvals(signal, id), body];
}

/** @param {Job} job */
function actions({ id, summary, paused, flow, hosts, left_out }) {
  const retry = async () => {
    /** @type {{id: string}} */
    const started = await post(`/v1/jobs/${id}/retry`);
    location.hash = `#/jobs/${started.id}`;
  };
  const isOk = flow ? flow === "ok" : summary?.ok === hosts && !left_out;
  return [
    !summary && paused && button("Continue", () => post(`/v1/jobs/${id}/continue`)),
    !summary &&
      button("Cancel", () => post(`/v1/jobs/${id}/cancel`), "Stop this job on every host?"),
    summary && !isOk && button("Retry", retry, "Run it again where it was not ok?"),
  ];
}

/** @param {Job} job
 * @param {HTMLElement} body
 * @param {AbortSignal} signal */
async function follow({ id, kind, hosts }, body, signal) {
  const [watcher, drawer] = [new Watcher(hosts <= MAX_HOSTS_WITH_OUTPUT), new Drawer()];
  watcher.follow(id, signal);
  for (let drawn = 0; !signal.aborted;) {
    const began = performance.now();
    if (drawn !== watcher.changes) {
      drawn = watcher.changes;
      const whole = watcher.parts.get("");
      const hint =
        !watcher.takesOutput &&
        ["exec", "flow"].includes(kind) &&
        element("p", "faint", `There is too much output to show here: covey job output ${id}`);
      const scrolls = [...body.querySelectorAll("pre")].map(
        (it) => /** @type {const} */ ([it, it.scrollTop]),
      );
      body.replaceChildren(
        kind === "flow"
          ? card("Steps", hint, ...drawer.steps(watcher))
          : card("Hosts", hint, whole && drawer.part(whole, true)),
      );
      scrolls.forEach(([it, top]) => (it.scrollTop = top));
    }
    await sleep(DRAW_EVERY_MS + 4 * (performance.now() - began));
  }
}

/** Draws a part anew only when it has changed, and remembers what a person has opened or closed. */
class Drawer {
  /** @type {WeakMap<Part, {changes: number, drawn: Node, opened: Map<string, boolean>}>} */
  #parts = new WeakMap();

  /** @param {Watcher} watcher */
  steps({ steps, parts }) {
    const [root, left] = [element("div", ""), Math.max(steps.size - MAX_STEPS, 0)];
    /** @type {Map<string, HTMLElement>} */
    const insides = new Map();
    for (const [key, step] of [...steps].slice(left)) {
      const [inside, part] = [element("div", "inside"), step.job && parts.get(step.job)];
      const parent = insides.get(`${step.parent} ${step.kind === "host" ? "" : (step.each ?? "")}`);
      const why = step.note ?? (step.job ? undefined : step.error);
      inside.append(
        element("div", "long faint", why),
        part ? this.part(part, step.kind !== "exec" && step.kind !== "ping") : "",
      );
      insides.set(key, inside);
      (parent ?? root).append(stepLine(step), inside);
    }
    return [left > 0 && element("p", "faint", `${left} earlier steps are left out.`), root];
  }

  /** @param {Part} part
   * @param {boolean} hasMap */
  part(part, hasMap) {
    const known = this.#parts.get(part);
    if (known?.changes === part.changes) return known.drawn;
    const opened = known?.opened ?? new Map();
    const drawn = element("div", "", hasMap && hostMap(part), ...groups(part, opened));
    this.#parts.set(part, { changes: part.changes, drawn, opened });
    return drawn;
  }
}

/** @param {StepEvent} step */
function stepLine({ status, step = "", kind, text, seconds: took }) {
  const label = /^\d/.test(step) || kind === "host" ? "" : `${step}: `;
  return element(
    "div",
    "step long",
    state(status),
    element("code", "", label + (text || "{ … }")),
    took !== undefined && element("span", "faint", ` ${seconds(took)}`),
  );
}

/** Hosts that ended alike and wrote the same are one group. Failures come first, and then the largest.
 * @param {Part} part
 * @param {Map<string, boolean>} opened */
function groups({ hosts }, opened) {
  /** @type {Map<string, Member & {names: string[]}>} */
  const alike = new Map();
  for (const [name, host] of hosts) {
    if (!host.text && !host.error) continue;
    const key = `${host.status}\n${host.error}\n${host.text}`;
    const group = alike.get(key) ?? { ...host, names: [] };
    group.names.push(name);
    alike.set(key, group);
  }
  const all = [...alike.values()].sort(
    (one, other) =>
      Number(!one.error) - Number(!other.error) || other.names.length - one.names.length,
  );
  const drawn = all.slice(0, MAX_GROUPS).map(({ names, status, error, text }) => {
    const set = fold(names);
    const title = [
      state(status, set.length > MAX_SET_CHARS ? `${set.slice(0, MAX_SET_CHARS)}…` : set),
      ` (${names.length}) `,
      element("span", "faint", error),
    ];
    if (!text) return element("div", "long", ...title);
    const summary = element("summary", "", ...title);
    const details = Object.assign(element("details", "", summary, element("pre", "", text)), {
      open: opened.get(names[0]) ?? all.length <= MAX_OPEN_GROUPS,
    });
    summary.onclick = () => void opened.set(names[0], !details.open);
    return details;
  });
  return [
    ...drawn,
    all.length > MAX_GROUPS && long(`… and ${all.length - MAX_GROUPS} more that differ`),
  ];
}
