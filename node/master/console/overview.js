// The fleet at a glance: its counts, its tree of zones, and what fires and runs.

import { get } from "./api.js";
import { card, element, link, live, state, table } from "./dom.js";
import { jobTable } from "./jobs.js";
import { alertTable } from "./logs.js";

/** @import { Alert, Job, Page, Status, View, Zone } from "./types.js" */

/** @type {View} */
export function overview(signal) {
  const counts = async () => {
    /** @type {Status} */
    const status = await get("/v1/status", signal);
    /** @type {Page<Alert>} */
    const firing = await get("/v1/alerts", signal, { search: "firing ", limit: "10" });
    /** @type {(title: string, text: string, tone: string) => Node} */
    const tile = (title, text, tone) => card(title, element("p", tone, text));
    /** @type {(title: string, some: number, all: number) => Node} */
    const share = (title, some, all) =>
      tile(
        title,
        `${some.toLocaleString("en")} of ${all.toLocaleString("en")}`,
        some < all ? "warn" : "",
      );
    return [
      element(
        "div",
        "grid tiles",
        share("Hosts online", status.online, status.hosts),
        share(`Masters online; ${status.leader} leads`, status.masters_online, status.masters),
        tile("Jobs running", `${status.running_jobs}`, ""),
        tile("Waiting for approval", `${status.pending}`, status.pending ? "warn" : ""),
        tile("Alerts firing", `${status.alerts}`, status.alerts ? "bad" : ""),
      ),
      firing.items.length > 0 && card("Alerts", alertTable(firing.items)),
    ];
  };
  const zones = async () => {
    /** @type {Status} */
    const status = await get("/v1/status", signal);
    /** @type {{zones: Zone[]} | undefined} */
    const topology = status.can.includes("admin") ? await get("/v1/topology", signal) : undefined;
    return [topology && card("Zones", zoneTree(topology.zones))];
  };
  const latest = async () => {
    /** @type {Page<Job>} */
    const page = await get("/v1/jobs", signal, { limit: "8" });
    return [card("Latest jobs", jobTable(page.items))];
  };
  return [live(signal, 3000, counts), live(signal, 10_000, zones), live(signal, 3000, latest)];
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
      link(`#/hosts/${encodeURIComponent(`@zone:${zone}`)}`, zone),
    );
    made.style.marginLeft = `${18 * Math.max((depths.get(zone) ?? 0) - 1, 0)}px`;
    return made;
  };
  return table(
    zones,
    {
      Zone: name,
      Health: health,
      "Hosts online": (it) =>
        `${it.online.toLocaleString("en")} of ${it.hosts.toLocaleString("en")}`,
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
