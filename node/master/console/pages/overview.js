// The fleet at a glance: its counts, its tree of zones, its capacity, and what fires and runs.

import { get, withQuery } from "../api.js";
import { can } from "../rights.js";
import { card, element, link, state } from "../ui/dom.js";
import { outOf } from "../ui/format.js";
import { live } from "../ui/live.js";
import { table } from "../ui/tables.js";
import { ALERT_COLUMNS } from "./alerts.js";
import { fleetCapacity } from "./capacity.js";
import { jobTable } from "./jobs.js";

/** @import { Alert, Job, Page, Status, View, Zone } from "../types.js" */

/** @type {View} */
export function overview({ signal, me }) {
  /** @param {AbortSignal} signal */
  const counts = async (signal) => {
    /** @type {Status} */
    const status = await get("/v1/status", signal);
    /** @type {Page<Alert>} */
    const firing = await get("/v1/alerts", signal, { search: "firing ", limit: "10" });
    /** @type {(title: string, text: string, tone: string) => Node} */
    const tile = (title, text, tone) => card(title, element("p", tone, text));
    /** @type {(title: string, some: number, all: number) => Node} */
    const share = (title, some, all) => tile(title, outOf(some, all), some < all ? "warn" : "");
    return [
      element(
        "div",
        "grid tiles",
        share("Hosts online", status.online, status.hosts),
        share(`Masters online; ${status.leader} leads`, status.masters_online, status.masters),
        tile("Jobs running", `${status.running_jobs}`, ""),
        tile("Waiting for approval", `${status.pending}`, status.pending ? "warn" : ""),
        tile(
          can(me, "audit") ? "Alerts firing" : "Your alerts firing",
          `${status.alerts}`,
          status.alerts ? "bad" : "",
        ),
      ),
      firing.items.length > 0 && card("Alerts", table(firing.items, ALERT_COLUMNS, "")),
    ];
  };
  /** @param {AbortSignal} signal */
  const zones = async (signal) => {
    /** @type {{zones: Zone[]}} */
    const topology = await get("/v1/topology", signal);
    return [card("Zones", zoneTree(topology.zones))];
  };
  /** @param {AbortSignal} signal */
  const latest = async (signal) => {
    /** @type {Page<Job>} */
    const page = await get("/v1/jobs", signal, { limit: 8 });
    return [card("Latest jobs", jobTable(page.items, "No jobs."))];
  };
  return [
    live(signal, 3000, counts),
    ...(can(me, "admin") ? [live(signal, 3000, zones)] : []),
    fleetCapacity(signal),
    live(signal, 3000, latest),
  ];
}

/** @param {Zone[]} zones Each comes after its parent. */
function zoneTree(zones) {
  /** @type {Map<string | null | undefined, number>} */
  const depths = new Map();
  zones.forEach((it) => depths.set(it.zone, (depths.get(it.parent) ?? -1) + 1));
  /** @param {Zone} zone */
  const health = ({ parent, hosts, online, relays }) => {
    const live = relays.filter((it) => it.state === "online").length;
    if (parent != null && live === 0) return state("cut off");
    return state(online < hosts || live < relays.length ? "degraded" : "ok");
  };
  /** @param {Zone} zone */
  const name = ({ zone, parent }) => {
    const made = element(
      "div",
      "",
      parent != null && element("span", "faint", "└ "),
      link(withQuery("#/hosts", { search: `@zone:${zone}` }), zone),
    );
    made.style.marginLeft = `${18 * Math.max((depths.get(zone) ?? 0) - 1, 0)}px`;
    return made;
  };
  return table(
    zones,
    {
      Zone: name,
      Health: health,
      "Hosts online": (it) => outOf(it.online, it.hosts),
      Relays: (it) =>
        element(
          "div",
          "long",
          ...it.relays.flatMap((relay) => [
            state(relay.state, relay.host),
            element(
              "span",
              "faint",
              relay.state === "online"
                ? ` links: ${relay.links} `
                : ` ${relay.state.replace("_", " ")} `,
            ),
          ]),
        ),
    },
    "",
  );
}
