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
    return items.map((it) =>
      card(
        "Waits for a second person",
        long(
          `${it.id}, by ${it.user} at ${moment(it.created)}${it.hosts ? `, on ${it.hosts}` : ""}`,
        ),
        ...requested(it),
        element(
          "div",
          "bar",
          it.user !== status?.user &&
            !it.input?.open &&
            button("Approve", () => post(`/v1/jobs/${it.id}/approve`), `Let ${it.id} go?`),
          button("Reject", () => post(`/v1/jobs/${it.id}/reject`)),
        ),
      ),
    );
  });
}

/** All that an approver is asked to let go. Whatever is not shown is marked.
 * @param {Pending} pending */
function requested({ id, request: { flow, ...request }, files = [], input }) {
  const texts = files.flatMap(({ file, name, size_bytes, text, omitted_bytes }) => [
    long(`${file === "stdin" ? file : `script ${name}`}, ${size_bytes} bytes:`),
    text && verbatim(text),
    omitted_bytes > 0 &&
      element(
        "div",
        "long bad",
        `${omitted_bytes} more bytes are not shown; to see them all: covey job pending ${id} --print ${file}`,
      ),
  ]);
  return [
    verbatim(JSON.stringify(request, null, 2)),
    flow && verbatim(flow.replace(/\r\n?/g, "\n")),
    ...texts,
    input?.open && long("Its stdin has not ended, so it cannot be approved yet."),
  ];
}

/** Escapes the characters that a browser would hide or obey.
 * @param {string} text */
function verbatim(text) {
  const escape = (/** @type {string} */ char) => `\\u{${char.codePointAt(0)?.toString(16)}}`;
  return element("pre", "", text.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, escape));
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
