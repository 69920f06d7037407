// The list of jobs.

import { setting } from "../address.js";
import { anyOf, choice, searchBox } from "../ui/controls.js";
import { bar, linkTo, long, state } from "../ui/dom.js";
import { moment, tally } from "../ui/format.js";
import { SEARCH_LABEL, searchHistory } from "../ui/history-search.js";
import { live } from "../ui/live.js";
import { table } from "../ui/tables.js";
import { approvalCard, readApprovals } from "./approvals.js";

/** @import { Job, View } from "../types.js" */

const KINDS = ["exec", "push", "pull", "ping", "flow", "shell", "upgrade"];
const STATES = { "": "Any state", running: "Running", ok: "Ok", not_ok: "Not ok" };

/** @type {View} */
export function jobs({ signal, me }) {
  /** @param {AbortSignal} signal */
  const list = (signal) => {
    const filters = { kind: setting("kind"), state: setting("state"), limit: 50 };
    return searchHistory("/v1/jobs", signal, filters, (items, isFiltered) =>
      jobTable(items, isFiltered || filters.kind || filters.state ? "No job matches." : "No jobs."),
    );
  };
  return [
    live(signal, 2000, async (it) => (await readApprovals(it)).map((it) => approvalCard(it, me))),
    bar(
      searchBox(SEARCH_LABEL),
      choice("Kind", "kind", anyOf("Any kind", KINDS)),
      choice("State", "state", STATES),
    ),
    live(signal, 3000, list),
  ];
}

/** In a list by hosts, it is the state on those hosts.
 * @param {Job} job */
export function jobState({ summary, on_hosts, flow, awaits_approval, paused, rejection }) {
  const counts = on_hosts ?? summary;
  if (rejection) return state("rejected");
  if (!counts) return state(awaits_approval ? "awaits approval" : paused ? "paused" : "running");
  if (flow) return state(flow);
  const all = Object.values(counts).reduce((sum, count) => sum + count, 0);
  const isStopped = counts.ok + counts.cancelled + counts.skipped === all;
  return state(counts.ok === all ? "ok" : isStopped ? "cancelled" : "failed", tally(counts));
}

/** @param {Job[]} items
 * @param {string} none */
export function jobTable(items, none) {
  return table(
    items,
    {
      Job: (it) => linkTo("jobs", it.id),
      Created: (it) => moment(it.created),
      User: (it) => it.user,
      Hosts: (it) => it.hosts,
      Result: jobState,
      What: (it) => long(it.description),
    },
    none,
  );
}
