// One job, live: its state, the ways to steer it, and its hosts or its steps.

import { addressOf, setting } from "../address.js";
import { explain, get, isFinal, post, Refusal, withQuery } from "../api.js";
import { approvalCard, readApprovals } from "../pages/approvals.js";
import { jobState } from "../pages/jobs.js";
import { owns } from "../rights.js";
import { button, searchBox } from "../ui/controls.js";
import { bar, card, element, faint, keyed, linkTo, long, state } from "../ui/dom.js";
import { hostCount, moment } from "../ui/format.js";
import { shorten } from "../ui/host-sets.js";
import { live } from "../ui/live.js";
import { drawPart } from "./part.js";
import { drawSteps } from "./steps.js";
import { Watcher } from "./watcher.js";

/** @import { Job, Pending, Submitted, View, Visit } from "../types.js" */
/** Whether a job can be retried: on which hosts, or why not.
 * @typedef {{plan?: Submitted, refusal?: string}} RetryCheck */

const DRAW_EVERY_MS = 200;
/** Each running step of a flow takes a request a second, to learn which of its hosts run. */
const MAX_ASKED_STEPS = 10;

/** @type {View} */
export function job(visit) {
  const { signal, argument: id, me } = visit;
  const search = Object.assign(bar(searchBox("Only the output of hosts named like…", "host")), {
    hidden: true,
  });
  /** @type {{watcher?: Watcher, job?: Job, retry?: Promise<RetryCheck>, reviewed?: Pending}} */
  const known = {};

  /** @param {AbortSignal} turn */
  const head = async (turn) => {
    const pending = known.job?.summary ? [] : await readApprovals(turn);
    const own = pending.find((it) => it.id === id);
    // An approver may see another user's request while it waits, and never the job. A change has no job at all.
    if (own && !(owns(me, own.user) && "kind" in own.request)) known.reviewed = own;
    if (known.reviewed) return [own ? approvalCard(own, me) : noLongerWaits(known.reviewed)];

    /** @type {Job} */
    const job = await get(`/v1/jobs/${encodeURIComponent(id)}`, turn).catch(explainMissing);
    if (job.retried_by?.length !== known.job?.retried_by?.length) known.retry = undefined;
    known.job = job;
    if (!known.watcher) (known.watcher = new Watcher(job)).follow(signal);
    const { watcher } = known;
    await noteOpenHosts(watcher, job, turn);
    search.hidden = job.hosts < 2 || !["exec", "flow"].includes(job.kind);
    const mayRetry = job.summary && (!job.ok || job.left_out);
    const retry = mayRetry ? await (known.retry ??= checkRetry(job, known)) : {};
    return [
      ...heading(job, retry),
      ...pending.filter((it) => watcher.parts.has(it.id)).map((it) => approvalCard(it, me)),
    ];
  };
  return [live(signal, 1000, head), search, body(visit, known)];
}

/** @param {Visit} visit
 * @param {{watcher?: Watcher, job?: Job}} known */
function body({ signal }, known) {
  let drawn = "";
  return live(signal, DRAW_EVERY_MS, async () => {
    const { watcher, job } = known;
    if (!watcher || !job) return undefined;
    if (watcher.error) throw watcher.error;
    const version = `${watcher.changes} ${setting("host")}`;
    if (version === drawn && !document.querySelector(".held")) return undefined;
    drawn = version;
    if (job.kind === "flow") return [card("Steps", ...drawSteps(watcher, signal))];
    return [card("Hosts", drawPart(watcher, watcher.part(job.id), { signal, hasMap: true }))];
  });
}

/** The events say nothing of a host that is waiting, or that runs and prints nothing.
 * @param {Watcher} watcher
 * @param {Job} job
 * @param {AbortSignal} signal */
async function noteOpenHosts(watcher, job, signal) {
  const open = [...watcher.parts.values()].filter((it) => !it.hasEnded);
  for (const part of open.slice(0, MAX_ASKED_STEPS)) {
    part.info = part.id === job.id ? job : await get(`/v1/jobs/${part.id}`, signal);
    watcher.changes++;
  }
}

/** @param {Job} job
 * @param {{retry?: Promise<RetryCheck>}} known
 * @returns {Promise<RetryCheck>} */
async function checkRetry({ id }, known) {
  try {
    return { plan: await post(`/v1/jobs/${id}/retry`, { dry_run: true }) };
  } catch (error) {
    if (isFinal(error)) return { refusal: explain(error) };
    known.retry = undefined;
    return {};
  }
}

/** @param {Job} job
 * @param {RetryCheck} retry */
function heading(job, { plan, refusal }) {
  const { id, summary, pause } = job;
  /** @type {(text: string, other?: string | null) => Node | false} */
  const related = (text, other) => !!other && long(text, linkTo("jobs", other));
  const goOn = () => post(withQuery(`/v1/jobs/${id}/continue`, { pause }));
  const cancel = () => post(`/v1/jobs/${id}/cancel`);
  return [
    element("h1", "", job.description),
    bar(
      jobState(job),
      faint(`${id}, by ${job.user} at ${moment(job.created)}, on ${hostCount(job.hosts)}`),
      pause && keyed(pause, button("Continue", goOn)),
      !summary && button("Cancel", cancel, "Stop this job on every host?"),
      plan && retryButton(job, plan),
    ),
    element(
      "div",
      "notes",
      related("A step of the flow ", job.step_of),
      related("A retry of ", job.retry_of),
      ...(job.retried_by ?? []).map((it) => related("Retried as ", it)),
      refusal && !job.retried_by?.length && long(faint(`It cannot be retried here: ${refusal}`)),
      (job.rejection ?? job.error) && element("div", "long bad", job.rejection ?? job.error),
      ...(job.late_results ?? []).map(({ host, status, error }) =>
        long(
          state(status, `${host}: ${status}`),
          faint(` This result came after the host was recorded as lost. ${error ?? ""}`),
        ),
      ),
      job.kind === "shell" &&
        long(
          faint(`The output is a recording of the terminal. To play it: covey job replay ${id}`),
        ),
      job.left_out && long(`${shorten(job.left_out)}: offline, and left out`),
    ),
  ];
}

/** @param {Job} job
 * @param {Submitted} plan */
function retryButton({ id, kind }, { set, hosts }) {
  const retry = async () => {
    /** @type {{id: string}} */
    const started = await post(`/v1/jobs/${id}/retry`);
    location.hash = addressOf("jobs", started.id);
  };
  const question =
    kind === "flow"
      ? "Resume this flow from the step that did not pass?"
      : `Run this job again on ${shorten(set ?? hostCount(hosts))}?`;
  return button("Retry", retry, question);
}

/** @param {Pending} pending */
function noLongerWaits({ id, user }) {
  return card("", long(`${id}, which ${user} asked for, no longer waits for a second person.`));
}

/** The master answers for another user's job as for one that does not exist.
 * @param {unknown} error
 * @returns {never} */
function explainMissing(error) {
  if (error instanceof Refusal && error.status === 404)
    error.message =
      "There is no job with this id that you may see. Only its owner and admins can open a job.";
  throw error;
}
