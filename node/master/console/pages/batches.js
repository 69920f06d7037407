// The queue of batches, and the quotas that all workloads are admitted under.

import { get } from "../api.js";
import { card, linkTo, long, progress, state } from "../ui/dom.js";
import { bytes, cpus, moment, outOf } from "../ui/format.js";
import { live } from "../ui/live.js";
import { listPage, listTable } from "../ui/tables.js";
import { fleetCapacity } from "./capacity.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Quota, View, Workload } from "../types.js" */

const BANDS = ["monitoring", "production", "batch", "best-effort"];

/** @type {Columns<Workload>} */
const COLUMNS = {
  Batch: (it) => linkTo("workloads", it.name),
  // Those that have not ended come first, and the highest band gets room first.
  State: {
    show: (it) => state(it.state),
    sortBy: (it) => (it.state === "running" ? BANDS.indexOf(it.priority) : BANDS.length),
  },
  Priority: { show: (it) => it.priority, sortBy: (it) => BANDS.indexOf(it.priority) },
  User: (it) => it.user,
  Finished: { show: batchProgress, sortBy: (it) => (it.batch?.finished ?? 0) / (it.count || 1) },
  Running: (it) => it.batch?.running,
  Queued: (it) => it.batch?.pending,
  Failed: (it) => it.batch?.failed,
  Submitted: (it) => moment(it.newest.created),
  Note: (it) => long(it.note),
};

/** @type {Columns<Quota>} */
const QUOTA_COLUMNS = {
  User: (it) => it.user,
  Priority: (it) => it.priority,
  "CPU requested": (it) => usedQuota(it.requested.cpus, it.cpus, cpus),
  "Memory requested": (it) => usedQuota(it.requested.memory_bytes, it.memory_bytes, bytes),
};

/** @type {View} */
export function batches({ signal }) {
  const queue = listPage(signal, "/v1/workloads", COLUMNS, {
    none: "No batches. “covey batch” starts one.",
    initial: "State",
    keeps: (it) => it.kind === "batch",
  });
  const quotas = live(signal, 3000, async (signal) => {
    /** @type {Quota[]} */
    const items = await get("/v1/quotas", signal);
    const options = { none: "No quota is set.", order: { setting: "quotas", initial: "User" } };
    return [card("Quotas", ...listTable({ items }, QUOTA_COLUMNS, options))];
  });
  return [...queue, quotas, fleetCapacity(signal)];
}

/** @param {Workload} workload */
export function batchProgress({ batch }) {
  if (!batch) return undefined;
  const all = batch.finished + batch.failed + batch.running + batch.pending;
  return progress(batch.finished, all, outOf(batch.finished, all));
}

/** @param {number} requested
 * @param {number | null | undefined} limit
 * @param {(amount: number) => string} format */
function usedQuota(requested, limit, format) {
  if (limit == null) return `${format(requested)}, with no limit`;
  return progress(requested, limit, `${format(requested)} of ${format(limit)}`);
}
