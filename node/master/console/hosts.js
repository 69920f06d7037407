// Hosts, a page at a time. The master does the searching, so the fleet's size costs the browser nothing.

import { get } from "./api.js";
import { choice, long, paged, searchBox, state, table } from "./dom.js";
import { bytes } from "./format.js";

/** @import { Host, Page, View } from "./types.js" */

/** @type {View} */
export function hosts(signal, argument) {
  const search = searchBox("A name or an IP; a set like web[1-9] or @group; or role=web", argument);
  const online = choice("State", [
    ["", "All"],
    ["true", "Online"],
    ["false", "Offline"],
  ]);
  /** @type {(after: string | undefined) => Promise<Page<Host>>} */
  const read = (after) => {
    const text = search.value.trim();
    const field = /[=<>]/.test(text) ? "where" : /[[@*?,!&^/]/.test(text) ? "hosts" : "search";
    return get("/v1/hosts", signal, { [field]: text, online: online.value, after, limit: "100" });
  };
  /** @type {(megabytes: string | undefined) => string} */
  const size = (megabytes) => (megabytes ? bytes(Number(megabytes) * 1e6) : "");
  return paged(signal, [search, online], read, (items) =>
    table(
      items,
      {
        Host: (it) => it.host,
        State: (it) => state(it.online ? "online" : "offline"),
        IP: (it) => it.ip,
        Zone: (it) => it.zone,
        Version: (it) => it.version,
        System: (it) => [it.facts.distro, it.facts.arch].join(" "),
        Load: (it) => it.facts.load,
        "Disk free": (it) => size(it.facts.disk_free_mb),
        Labels: (it) =>
          long(
            Object.entries(it.labels)
              .map((pair) => pair.join("="))
              .join(" "),
          ),
      },
      "No host matches.",
    ),
  );
}
