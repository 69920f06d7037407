// How much CPU and memory hosts offer to workloads, and how much of that is requested, used and lent.

import { get } from "../api.js";
import { card, faint, progress } from "../ui/dom.js";
import { bytes, cpus } from "../ui/format.js";
import { live } from "../ui/live.js";
import { table } from "../ui/tables.js";

/** @import { Amounts, Capacity, Stats } from "../types.js" */

/** The master adds up only the hosts that some workload selects.
 * @param {AbortSignal} signal */
export const fleetCapacity = (signal) =>
  live(signal, 5000, async (signal) => {
    /** @type {Stats} */
    const { capacity } = await get("/v1/stats", signal, { since_seconds: 1 });
    const none = "No workload selects any host yet. A host’s own page shows what it offers.";
    return [
      card(
        "Capacity of the hosts that workloads select",
        capacity ? capacityTable(capacity) : faint(none),
      ),
    ];
  });

/** @param {Capacity} capacity */
export function capacityTable({ offered, requested, used, reclaimed, lent }) {
  /** @type {[string, Amounts][]} */
  const rows = Object.entries({
    Offered: offered,
    Requested: requested,
    Used: used,
    "Idle in production’s requests": reclaimed,
    "Lent to batch work": lent,
  });
  return table(
    rows,
    {
      "": ([name]) => name,
      CPU: ([, it]) => progress(it.cpus, offered.cpus, cpus(it.cpus)),
      Memory: ([, it]) => progress(it.memory_bytes, offered.memory_bytes, bytes(it.memory_bytes)),
    },
    "",
  );
}
