// Alerts, and the audit log.

import { get } from "./api.js";
import { choice, element, link, long, paged, searchBox, state, table } from "./dom.js";
import { moment } from "./format.js";

/** @import { Alert, AuditRecord, Page, View } from "./types.js" */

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
export function alerts(signal) {
  const search = searchBox("A kind of alert, or its subject");
  /** @type {(after: string | undefined) => Promise<Page<Alert>>} */
  const read = (after) => get("/v1/alerts", signal, { search: search.value, after, limit: "100" });
  return paged(signal, [search], read, alertTable);
}

/** @param {Alert[]} items */
export function alertTable(items) {
  return table(
    items,
    {
      State: (it) => state(it.resolved ? "resolved" : "firing"),
      Since: (it) => moment(it.resolved ?? it.since),
      Alert: (it) => it.alert,
      Subject: (it) => it.subject,
      Detail: (it) => long(it.detail),
    },
    "Nothing fires, and nothing was resolved in the last day.",
  );
}

/** @type {View} */
export function audit(signal) {
  const search = searchBox("Text in an actor or a detail");
  const action = choice("Action", [
    ["", "Any action"],
    ...ACTIONS.map((it) => /** @type {[string, string]} */ ([it, it])),
  ]);
  /** @type {(after: string | undefined) => Promise<Page<AuditRecord>>} */
  const read = (after) =>
    get("/v1/audit", signal, {
      newest_first: "true",
      search: search.value,
      action: action.value,
      after,
      limit: "100",
    });
  return paged(signal, [search, action], read, (items) =>
    table(
      items,
      {
        Number: (it) => it.number,
        Time: (it) => moment(it.time),
        Actor: (it) => it.actor,
        Action: (it) => it.action,
        Job: (it) => it.job && link(`#/jobs/${it.job}`, element("code", "", it.job)),
        Detail: (it) => long(it.detail),
      },
      "No record matches.",
    ),
  );
}
