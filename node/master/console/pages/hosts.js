// Hosts, a page at a time. The master searches and sorts, so the fleet's size costs the browser nothing.

import { setting } from "../address.js";
import { get } from "../api.js";
import { choice, searchBox } from "../ui/controls.js";
import { bar, card, element, linkTo, long, state } from "../ui/dom.js";
import { bytes, pairs } from "../ui/format.js";
import { live } from "../ui/live.js";
import { chosenOrder, pageLinks, table } from "../ui/tables.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Host, Page, View } from "../types.js" */

/** The field by which the master sorts each column. */
const SORT_FIELDS = new Map(
  Object.entries({
    Host: "host",
    State: "online",
    IP: "ip",
    Zone: "zone",
    Version: "version",
    System: "distro",
    Load: "load",
    "Disk free": "disk_free_mb",
  }),
);
const ORDER = { setting: "sort", initial: "Host", columns: [...SORT_FIELDS.keys()] };

/** @type {(host: Host) => Node} */
export const hostState = ({ online, drained }) =>
  element("span", "", state(online ? "online" : "offline"), " ", drained && state("drained"));

/** @type {Columns<Host>} */
const COLUMNS = {
  Host: (it) => linkTo("hosts", it.host),
  State: hostState,
  IP: (it) => it.ip,
  Zone: (it) => it.zone,
  Version: (it) => it.version,
  System: (it) => [it.facts.distro, it.facts.arch].join(" "),
  Load: (it) => it.facts.load,
  "Disk free": (it) => it.facts.disk_free_mb && bytes(Number(it.facts.disk_free_mb) * 1e6),
  Labels: (it) => long(pairs(it.labels)),
};

/** @type {View} */
export function hosts({ signal }) {
  /** @param {AbortSignal} signal */
  const list = async (signal) => {
    const { column, isDescending } = chosenOrder(ORDER);
    /** @type {Page<Host>} */
    const page = await get("/v1/hosts", signal, {
      ...readSearch(setting("search").trim()),
      online: setting("online"),
      sort: SORT_FIELDS.get(column) ?? "host",
      descending: isDescending,
      after: setting("after"),
      limit: 100,
    });
    return [card("", table(page.items, COLUMNS, "No host matches.", ORDER)), pageLinks(page)];
  };
  return [
    bar(
      searchBox("A name or an IP; a set like web[1-9] or @group; or role=web"),
      choice("State", "online", { "": "All", true: "Online", false: "Offline" }),
    ),
    live(signal, 3000, list),
  ];
}

/** @param {string} text */
function readSearch(text) {
  if (/[=<>]/.test(text)) return { where: text.replace(/\s*([=<>!]+)\s*/, "$1") };
  return /[[@*?,!&^/]/.test(text) ? { hosts: text.replace(/\s/g, "") } : { search: text };
}
