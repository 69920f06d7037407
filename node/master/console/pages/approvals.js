// What waits for a second person.

import { get, post } from "../api.js";
import { can } from "../rights.js";
import { button } from "../ui/controls.js";
import { bar, card, element, keyed, linkTo, long } from "../ui/dom.js";
import { moment } from "../ui/format.js";

/** @import { Page, Pending, Status } from "../types.js" */

/** @param {AbortSignal} signal */
export async function readApprovals(signal) {
  /** @type {Page<Pending>} */
  const page = await get("/v1/approvals", signal);
  return page.items;
}

/** @param {Pending} pending
 * @param {Status} me */
export function approvalCard(pending, me) {
  const { id, user, created, hosts, input } = pending;
  const made = card(
    "Waits for a second person",
    long(linkTo("jobs", id), `, by ${user} at ${moment(created)}`, hosts && `, on ${hosts}`),
    ...requested(pending),
    bar(
      user !== me.user &&
        can(me, "approve") &&
        !input?.open &&
        button("Approve", () => post(`/v1/jobs/${id}/approve`), `Let ${id}, by ${user}, go?`),
      button("Reject", () => post(`/v1/jobs/${id}/reject`), `Reject ${id}, by ${user}, for good?`),
    ),
  );
  return keyed(id, made);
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
