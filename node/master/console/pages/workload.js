// One workload: how it stands, why it waits, its instances, its logs and its versions.

import { changed, setting } from "../address.js";
import { get, post, withQuery } from "../api.js";
import { can, owns } from "../rights.js";
import { button, searchBox } from "../ui/controls.js";
import {
  bar,
  card,
  element,
  faint,
  keyed,
  link,
  linkTo,
  long,
  progress,
  state,
} from "../ui/dom.js";
import { amounts, hostCount, moment, outOf, pairs, tally } from "../ui/format.js";
import { live } from "../ui/live.js";
import { listTable, readList, table } from "../ui/tables.js";
import { batchProgress } from "./batches.js";
import { workloadLogs } from "./workload-logs.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Instance, Page, Version, View, Why, Workload } from "../types.js" */

const CHANGING = ["updating", "paused", "rolling_back"];
const MAX_OPEN_CHANGES = 4;

/** @type {Columns<Instance>} */
export const INSTANCE_COLUMNS = {
  Index: (it) => it.index,
  Host: (it) => linkTo("hosts", it.host),
  State: (it) => state(it.state !== "running" ? it.state : it.healthy ? "healthy" : "not healthy"),
  Version: (it) => it.version,
  Restarts: (it) => it.restarts,
  Ports: (it) => pairs(it.ports),
  Cause: (it) => long(it.error),
};

/** @type {Columns<Instance>} */
const COLUMNS = {
  ...INSTANCE_COLUMNS,
  "": (it) => it.host && link(changed({ logs: it.index }), "Logs"),
};

/** @type {View} */
export function workload({ signal, argument: name, me }) {
  const path = `/v1/workloads/${encodeURIComponent(name)}`;
  // An auditor may see how a workload stands, and no more.
  const ownersPart = element("div", "");
  let hasEnded = false;
  /** @param {AbortSignal} turn */
  const head = async (turn) => {
    /** @type {Workload} */
    const info = await get(path, turn);
    hasEnded = info.state !== "running";
    const isOwn = owns(me, info.user);
    const maySteer = isOwn && can(me, "deploy");
    if (isOwn && !ownersPart.hasChildNodes()) {
      ownersPart.append(
        bar(searchBox("Search the instances")),
        live(signal, 2000, (turn) => instances(path, turn)),
        info.kind === "reservation" ? "" : workloadLogs(path, info.count, () => hasEnded, signal),
        live(signal, 2000, (turn) => versions(path, maySteer, turn)),
      );
    }
    return [
      ...heading(info, maySteer ? actions(path, info) : []),
      !isOwn && card("", `Only ${info.user} and admins can see its instances and logs.`),
    ];
  };
  return [live(signal, 1000, head), ownersPart];
}

/** @param {Workload} info
 * @param {(Node | false)[]} buttons */
function heading(info, buttons) {
  const { name, kind, priority, user, version, healthy, count, remaining, batch, newest } = info;
  const { running = 0, pending: queued = 0, failed = 0 } = batch ?? {};
  const updated = Math.max(count - remaining, 0);
  const hasRolledBack = newest.version !== version && newest.error;
  return [
    element("h1", "", name),
    bar(
      state(info.state),
      faint(`${kind}, priority ${priority}, by ${user}, at version ${version}`),
      ...buttons,
    ),
    card(
      "",
      batch
        ? bar(batchProgress(info), "finished", faint(tally({ running, queued, failed })))
        : progress(healthy, count, `${outOf(healthy, count)} instances are healthy`),
      CHANGING.includes(info.state) &&
        progress(updated, count, `${outOf(updated, count)} are done, at version ${version}`),
      long(info.note),
      hasRolledBack &&
        element("div", "long bad", `Version ${newest.version} failed: ${newest.error}`),
      ...(batch?.failures ?? []).map((it) =>
        element("div", "long bad", `Index ${it.indices}: ${it.error}`),
      ),
      ...(info.suggestions ?? []).map((it) =>
        long(
          faint(
            `The task ${it.task} reserves ${amounts(it.requested)}. The most that it has used is ${amounts(it.peak)}.`,
          ),
        ),
      ),
    ),
  ];
}

/** @param {string} path
 * @param {Workload} info */
function actions(path, { name, pause, batch, state: now }) {
  const promote = () => post(withQuery(`${path}/promote`, { pause }));
  const hasEnded = ["stopping", "stopped", "finished"].includes(now) || (batch && now === "failed");
  return [
    !!pause && keyed(pause, button("Promote", promote, `Start the next wave of ${name}?`)),
    !!batch &&
      ["failed", "stopped"].includes(now) &&
      button("Retry", () => post(`${path}/retry`), "Run the indices that have not finished?"),
    !hasEnded && button("Stop", () => post(`${path}/stop`), `Stop every instance of ${name}?`),
  ];
}

/** @param {string} path
 * @param {AbortSignal} signal */
async function instances(path, signal) {
  /** @type {Page<Instance>} */
  const list = await readList(`${path}/instances`, signal);
  const hasPending = list.items.some((it) => it.state === "pending");
  /** @type {Why | undefined} */
  const why = hasPending ? await get(`${path}/why`, signal) : undefined;
  const order = { setting: "sort", initial: "Index" };
  const options = { none: "It has no instances.", order, search: setting("search") };
  return [
    why && keyed("why", card("Why instances wait", ...explanation(why))),
    card("Instances", ...listTable(list, COLUMNS, options)),
  ];
}

/** @param {Why} why */
function explanation({ pending, waits_for, needs, fitting_hosts, ruled_out, would_fit }) {
  /** @type {Columns<Why["ruled_out"][number]>} */
  const columns = {
    "Ruled out": (it) => hostCount(it.count),
    Because: (it) => long(it.detail),
    Hosts: (it) => long(it.hosts),
  };
  return [
    long(
      "Pending: ",
      pending,
      `. Each needs ${needs}. ${hostCount(fitting_hosts)} can take one more.`,
    ),
    waits_for && long(`The workload waits for ${waits_for}.`),
    ruled_out.length > 0 && table(ruled_out, columns, ""),
    would_fit && long(`What would fit: ${would_fit}.`),
  ];
}

/** A rollback names its version, so that a repeat cannot undo it.
 * @param {string} path
 * @param {boolean} maySteer
 * @param {AbortSignal} signal */
async function versions(path, maySteer, signal) {
  /** @type {[Workload, Version[]]} */
  const [info, all] = await Promise.all([get(path, signal), get(`${path}/versions`, signal)]);
  const mayRollBack = maySteer && !["stopping", "stopped"].includes(info.state);
  /** @type {Columns<Version>} */
  const columns = {
    Version: (it) => it.version,
    Outcome: (it) => state(it.outcome),
    Created: (it) => moment(it.created),
    User: (it) => it.user,
    Cause: (it) => it.cause,
    Changes: (it) => long(changes(it), element("div", "bad", it.error)),
    "": ({ version, outcome }) =>
      mayRollBack &&
      outcome === "healthy" &&
      version !== info.version &&
      button(
        `Roll back to ${version}`,
        () => post(`${path}/rollback`, { version }),
        `Deploy version ${version} of ${info.name} again, with the tasks and the count that it had?`,
      ),
  };
  return [card("Versions", table(all.toReversed(), columns, ""))];
}

/** @param {Version} version */
function changes({ differences = [] }) {
  const lines = differences.map((it) =>
    long(`${it.key}: ${it.old ?? "unset"} → ${it.new ?? "unset"}`),
  );
  if (lines.length <= MAX_OPEN_CHANGES) return long(...lines);
  return element("details", "", element("summary", "", lines.length, " settings"), ...lines);
}
