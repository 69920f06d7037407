// The list of jobs, and what waits for a second person.

import { get, post } from "./api.js";
import {
  button,
  card,
  choice,
  element,
  link,
  live,
  long,
  paged,
  searchBox,
  state,
  table,
} from "./dom.js";
import { moment, tally } from "./format.js";

/** @import { Job, Page, Pending, Status, View } from "./types.js" */

/** @type {View} */
export function jobs(signal) {
  const search = searchBox("Text in a job's description");
  const kinds = ["exec", "push", "pull", "ping", "flow", "upgrade"];
  const kind = choice("Kind", [
    ["", "Any kind"],
    ...kinds.map((it) => /** @type {[string, string]} */ ([it, it])),
  ]);
  const ending = choice("State", [
    ["", "Any state"],
    ["running", "Running"],
    ["ok", "Ok"],
    ["not_ok", "Not ok"],
  ]);
  /** @type {(after: string | undefined) => Promise<Page<Job>>} */
  const read = (after) =>
    get("/v1/jobs", signal, {
      search: search.value,
      kind: kind.value,
      state: ending.value,
      after,
      limit: "50",
    });
  return [approvals(signal), ...paged(signal, [search, kind, ending], read, jobTable)];
}

/** @param {AbortSignal} signal
 * @param {string} [id] Only this one. */
export function approvals(signal, id) {
  return live(signal, 2000, async () => {
    /** @type {Page<Pending>} */
    const { items } = await get("/v1/approvals", signal, { search: id });
    /** @type {Status | undefined} */
    const status = items.length > 0 ? await get("/v1/status", signal) : undefined;
    // Nothing is cut short: an approver must see all that would happen.
    return items.map((it) =>
      card(
        "Waits for a second person",
        long(
          `${it.id}, by ${it.user} at ${moment(it.created)}${it.hosts ? `, on ${it.hosts}` : ""}`,
        ),
        element(
          "pre",
          "",
          JSON.stringify(it.request, null, 2).replace(
            /\p{Cf}/gu,
            (char) => `\\u{${char.codePointAt(0)?.toString(16)}}`,
          ),
        ),
        element(
          "div",
          "bar",
          it.user !== status?.user &&
            button("Approve", () => post(`/v1/jobs/${it.id}/approve`), `Let ${it.id} go?`),
          button("Reject", () => post(`/v1/jobs/${it.id}/reject`)),
        ),
      ),
    );
  });
}

/** @param {Job} job */
export function jobState({ summary, flow, awaits_approval, paused, hosts }) {
  if (!summary) return state(awaits_approval ? "awaits approval" : paused ? "paused" : "running");
  if (flow) return state(flow);
  const isStopped = summary.ok + summary.cancelled + summary.skipped === hosts;
  return state(summary.ok === hosts ? "ok" : isStopped ? "cancelled" : "failed", tally(summary));
}

/** @param {Job[]} items */
export function jobTable(items) {
  return table(
    items,
    {
      Job: (it) => link(`#/jobs/${it.id}`, element("code", "", it.id)),
      Created: (it) => moment(it.created),
      User: (it) => it.user,
      Hosts: (it) => it.hosts,
      Result: jobState,
      What: (it) => long(it.description),
    },
    "No jobs.",
  );
}
