// The alerts that fire, and those that were resolved in the last day.

import { can } from "../rights.js";
import { long, state } from "../ui/dom.js";
import { moment } from "../ui/format.js";
import { listPage } from "../ui/tables.js";

/** @import { Columns } from "../ui/tables.js" */
/** @import { Alert, View } from "../types.js" */

/** @type {Columns<Alert>} */
export const ALERT_COLUMNS = {
  State: (it) => state(it.resolved ? "resolved" : "firing"),
  Since: (it) => moment(it.resolved ?? it.since),
  Alert: (it) => it.alert,
  Subject: (it) => it.subject,
  Detail: (it) => long(it.detail),
};

/** @type {View} */
export function alerts({ signal, me }) {
  const none = can(me, "audit")
    ? "Nothing fires, and nothing was resolved in the last day."
    : "None of your own alerts fires. It takes the right “audit” to see the fleet’s.";
  return listPage(signal, "/v1/alerts", ALERT_COLUMNS, { none, initial: "State" });
}
