// The audit log.

import { setting } from "../address.js";
import { can, owns } from "../rights.js";
import { anyOf, choice, searchBox } from "../ui/controls.js";
import { bar, card, element, linkTo, long } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { SEARCH_LABEL, searchHistory } from "../ui/history-search.js";
import { live } from "../ui/live.js";
import { table } from "../ui/tables.js";

/** @import { AuditRecord, Status, View } from "../types.js" */

const ACTIONS = [
  "login",
  "submit",
  "steer",
  "approve",
  "reject",
  "propose",
  "change",
  "user",
  "enrol",
  "refusal",
  "security",
  "mismatch",
];

/** @type {View} */
export function audit({ signal, me }) {
  if (!can(me, "audit")) return [card("", `${me.user} lacks the right “audit”.`)];
  /** @param {AbortSignal} signal */
  const list = (signal) => {
    const filters = { newest_first: true, action: setting("action"), limit: 100 };
    return searchHistory("/v1/audit", signal, filters, (items) => auditTable(items, me));
  };
  return [
    bar(searchBox(SEARCH_LABEL), choice("Action", "action", anyOf("Any action", ACTIONS))),
    live(signal, 3000, list),
  ];
}

/** @param {AuditRecord[]} items
 * @param {Status} me */
function auditTable(items, me) {
  return table(
    items,
    {
      Number: (it) => it.number,
      Time: (it) => moment(it.time),
      Actor: (it) => it.actor,
      Action: (it) => it.action,
      Job: (it) => (owns(me, it.actor) ? linkTo("jobs", it.job) : element("code", "", it.job)),
      Detail: (it) => long(it.detail),
    },
    "No record matches.",
  );
}
