// The list of syncs, and how each host of one stands.

import { setting } from "../address.js";
import { get, post } from "../api.js";
import { owns } from "../rights.js";
import { button, searchBox } from "../ui/controls.js";
import { bar, card, definitions, element, linkTo, long, progress, state } from "../ui/dom.js";
import { duration, outOf } from "../ui/format.js";
import { live } from "../ui/live.js";
import { listPage, listTable, readList } from "../ui/tables.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Page, Sync, SyncHost, View } from "../types.js" */

/** @type {(sync: Sync) => Node} */
const currentHosts = ({ current, hosts }) => progress(current, hosts, outOf(current, hosts));

/** @type {Columns<Sync>} */
const COLUMNS = {
  Sync: (it) => linkTo("syncs", it.name),
  State: (it) => state(it.state),
  Artifact: (it) => it.artifact,
  Version: (it) => it.version,
  "Hosts current": { show: currentHosts, sortBy: (it) => it.current - it.hosts },
  Failed: (it) => it.failed,
  User: (it) => it.user,
  Note: (it) => long(it.note),
};

/** @type {Columns<SyncHost>} */
const HOST_COLUMNS = {
  Host: (it) => linkTo("hosts", it.host),
  State: (it) => state(it.state),
  Version: (it) => it.version,
  Job: (it) => linkTo("jobs", it.job),
  Cause: (it) => long(it.error),
};

/** @type {View} */
export const syncs = ({ signal }) =>
  listPage(signal, "/v1/syncs", COLUMNS, {
    none: "No syncs. “covey sync add” makes one.",
    initial: "Sync",
  });

/** @type {View} */
export function sync({ signal, argument: name, me }) {
  const path = `/v1/syncs/${encodeURIComponent(name)}`;
  const ownersPart = element("div", "");
  /** @param {AbortSignal} signal */
  const hosts = async (signal) => {
    /** @type {Page<SyncHost>} */
    const list = await readList(`${path}/hosts`, signal);
    const order = { setting: "sort", initial: "Host" };
    const options = { none: "It has no hosts.", order, search: setting("search") };
    return [card("Hosts", ...listTable(list, HOST_COLUMNS, options))];
  };
  /** @param {AbortSignal} turn */
  const head = async (turn) => {
    /** @type {Sync} */
    const info = await get(path, turn);
    const isOwn = owns(me, info.user);
    if (isOwn && !ownersPart.hasChildNodes())
      ownersPart.append(bar(searchBox("Search the hosts")), live(signal, 3000, hosts));
    const resume = () => post(`${path}/resume`);
    return [
      element("h1", "", info.name),
      bar(
        state(info.state),
        isOwn && info.state !== "paused" && button("Pause", () => post(`${path}/pause`)),
        isOwn &&
          ["paused", "failed", "halted"].includes(info.state) &&
          button("Resume", resume, `Go on with ${info.name}, and try its failed hosts again?`),
      ),
      card("", details(info)),
    ];
  };
  return [live(signal, 1000, head), ownersPart];
}

/** @param {Sync} sync */
function details(sync) {
  return definitions({
    "Hosts current": currentHosts(sync),
    Note: sync.note,
    Artifact: sync.artifact,
    Version: sync.version,
    Destination: sync.dest,
    "Then runs": sync.then && element("code", "", sync.then),
    "Checked every": sync.every_seconds && duration(sync.every_seconds),
    User: sync.user,
  });
}
