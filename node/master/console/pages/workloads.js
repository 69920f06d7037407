// The workloads that keep running: services, system workloads and reservations.

import { linkTo, long, state } from "../ui/dom.js";
import { outOf } from "../ui/format.js";
import { listPage } from "../ui/tables.js";
import { fleetCapacity } from "./capacity.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { View, Workload } from "../types.js" */

/** @type {Columns<Workload>} */
const COLUMNS = {
  Workload: (it) => linkTo("workloads", it.name),
  State: (it) => state(it.state),
  Healthy: { show: (it) => outOf(it.healthy, it.count), sortBy: (it) => it.healthy - it.count },
  Version: (it) => it.version,
  Kind: (it) => it.kind,
  Priority: (it) => it.priority,
  User: (it) => it.user,
  Note: (it) => long(it.note),
};

/** @type {View} */
export function workloads({ signal }) {
  const list = listPage(signal, "/v1/workloads", COLUMNS, {
    none: "No workloads. “covey deploy” starts one.",
    initial: "Workload",
    keeps: (it) => it.kind !== "batch",
  });
  return [...list, fleetCapacity(signal)];
}
