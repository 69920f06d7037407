// One host: its facts, its capacity, the instances that it runs, and its latest jobs.

import { get, withQuery } from "../api.js";
import { card, definitions, element, link, linkTo } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { live } from "../ui/live.js";
import { table } from "../ui/tables.js";
import { capacityTable } from "./capacity.js";
import { hostState } from "./hosts.js";
import { jobTable } from "./jobs.js";
import { INSTANCE_COLUMNS } from "./workload.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Host, HostInstance, Job, Page, View } from "../types.js" */

const { Index, State, Version, Restarts, Ports, Cause } = INSTANCE_COLUMNS;
/** @type {Columns<HostInstance>} */
const COLUMNS = {
  Workload: (it) => linkTo("workloads", it.workload),
  ...{ Index, State, Version, Restarts, Ports, Cause },
};

/** @type {View} */
export function host({ signal, argument: name }) {
  /** @param {AbortSignal} signal */
  const draw = async (signal) => {
    /** @type {Page<Host>} */
    const { items } = await get("/v1/hosts", signal, { hosts: name, limit: 2 });
    if (items.length !== 1) return [card("", `${name} is not the name of one host.`)];
    const [host] = items;
    /** @type {[HostInstance[], Page<Job>]} */
    const [instances, jobs] = await Promise.all([
      get(`/v1/hosts/${host.host}/instances`, signal),
      get("/v1/jobs", signal, { hosts: host.host, limit: 20 }),
    ]);
    return [
      element("h1", "", host.host),
      element(
        "div",
        "grid",
        card("Host", summary(host)),
        card(host.online ? "Facts" : "Facts, as last reported", definitions(host.facts)),
      ),
      host.capacity && card("Capacity", capacityTable(host.capacity)),
      card("Instances", table(instances, COLUMNS, "It runs no instance of your workloads.")),
      card(
        "Latest jobs",
        jobTable(jobs.items, "No jobs."),
        link(withQuery("#/jobs", { search: host.host }), "Search its jobs"),
      ),
    ];
  };
  return [live(signal, 3000, draw)];
}

/** @param {Host} host */
function summary(host) {
  const { drain } = host;
  const until = drain?.until ? `, until ${moment(drain.until)}` : "";
  return definitions({
    State: hostState(host),
    Drained: drain && `by ${drain.by} at ${moment(drain.since)}${until}`,
    Reason: drain?.reason,
    IP: host.ip,
    Zone: link(withQuery("#/hosts", { search: `@zone:${host.zone}` }), host.zone),
    Version: host.version,
    Labels: Object.keys(host.labels).length > 0 && definitions(host.labels),
  });
}
