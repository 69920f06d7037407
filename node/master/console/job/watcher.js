// Follows a job's events, and keeps what they add up to. An event that comes again changes nothing,
// so after a break the stream is simply read anew.

import { isFinal, lines } from "../api.js";
import { sleep } from "../ui/live.js";
import { Excerpt } from "./excerpt.js";

/** @import { Job, JobEvent, OutputEvent, StepEvent, Stream } from "../types.js" */
/** One host of a job. `sizes` are those of its whole output, once it has ended.
 * @typedef {object} Member
 * @property {string} [status] Absent until it has ended.
 * @property {number} share
 * @property {string} [error]
 * @property {Partial<Record<Stream, Excerpt>>} output
 * @property {Record<Stream, number>} [sizes] */
/** A job, or that of one try of a flow's step. `info` has its running and waiting hosts.
 * @typedef {{id: string, count: number, hosts: Map<string, Member>, hasEnded: boolean, info?: Job}} Part */
/** One try of a step, with its latest event.
 * @typedef {{event: StepEvent, parent?: Try}} Try */

const MAX_HOSTS_WITH_OUTPUT = 2000;
/** Past this much, a host's output is read only when the user asks for it. */
const MAX_READ_BYTES = 64 << 20;
/** Each of a job's hosts has a share of these, for the start and for the end of each stream. */
const ALL_KEPT_CHARS = 8 << 20;
const MAX_KEPT_CHARS = 32 << 10;
const MIN_KEPT_CHARS = 2 << 10;
const RECONNECT_MS = 1000;

export class Watcher {
  /** By their ids.
   * @type {Map<string, Part>} */
  parts = new Map();
  /** In the order in which they began.
   * @type {Try[]} */
  tries = [];
  /** Why the events are not coming.
   * @type {unknown} */
  error;
  changes = 0;
  takesOutput;
  /** Each step's latest try, by its name and its host.
   * @type {Map<string, Try>} */
  #latest = new Map();
  #lastStepNumber = -1;
  #readBytes = 0;
  #id;

  /** @param {Job} job */
  constructor({ id, hosts }) {
    this.#id = id;
    this.takesOutput = hosts <= MAX_HOSTS_WITH_OUTPUT;
    this.part(id).count = hosts;
  }

  /** @param {string} id */
  part(id) {
    const part = this.parts.get(id) ?? { id, count: 0, hosts: new Map(), hasEnded: false };
    this.parts.set(id, part);
    return part;
  }

  /** @param {AbortSignal} signal */
  async follow(signal) {
    while (!this.part(this.#id).hasEnded && !signal.aborted && !isFinal(this.error)) {
      try {
        const output = this.takesOutput;
        const query = { output: `${output}` };
        for await (const events of lines(`/v1/jobs/${this.#id}/events`, signal, query)) {
          this.error = undefined;
          events.forEach((event) => this.#take(event, this.part(event.job ?? this.#id)));
          this.takesOutput &&= this.#readBytes < MAX_READ_BYTES;
          if (output !== this.takesOutput) break;
        }
      } catch (error) {
        this.error = error;
      }
      await sleep(RECONNECT_MS);
    }
  }

  /** Reads all that one host has written so far.
   * @param {Part} part
   * @param {string} host
   * @param {AbortSignal} signal */
  async readHost(part, host, signal) {
    for await (const events of eventsOfHost(part, host, signal))
      events.filter((it) => "host" in it).forEach((event) => this.#take(event, part));
  }

  /** @param {JobEvent} event
   * @param {Part} part */
  #take(event, part) {
    this.changes++;
    if (event.event === "step") this.#takeStep(event, part);
    if (event.event === "summary") this.parts.forEach((it) => (it.hasEnded = true));
    if (!("host" in event)) return;
    /** @type {Member} */
    const host = part.hosts.get(event.host) ?? { share: 0, output: {} };
    part.hosts.set(event.host, host);
    if (event.event === "progress") host.share = event.done_bytes / Math.max(event.total_bytes, 1);
    else if (event.event === "result") {
      host.status = event.code === "rejected" ? "rejected" : event.status;
      host.error = event.error ?? undefined;
      host.sizes = { stdout: event.stdout_bytes ?? 0, stderr: event.stderr_bytes ?? 0 };
    } else {
      const share = Math.floor(ALL_KEPT_CHARS / Math.max(part.count, 1));
      const kept = Math.min(Math.max(share, MIN_KEPT_CHARS), MAX_KEPT_CHARS);
      const excerpt = (host.output[event.stream] ??= new Excerpt(kept));
      if (event.event === "cut") excerpt.addGap(event);
      else this.#readBytes += excerpt.add(event.offset, bytesOf(event));
    }
  }

  /** @param {StepEvent} event
   * @param {Part} part */
  #takeStep(event, part) {
    if (event.number <= this.#lastStepNumber) return;
    this.#lastStepNumber = event.number;
    if (event.job) {
      part.count = event.hosts ?? part.count;
      part.hasEnded = !["running", "paused"].includes(event.status);
    }
    const [key, each] = [`${event.step} ${event.each ?? ""}`, event.each ?? ""];
    const parent = this.#latest.get(`${event.parent} ${event.kind === "host" ? "" : each}`);
    const last = this.#latest.get(key);
    if (last && last.parent === parent && Math.max(last.event.attempt, 1) >= event.attempt) {
      last.event = event;
    } else {
      const next = { event, parent };
      this.tries.push(next);
      this.#latest.set(key, next);
    }
  }
}

/** @type {(part: Part, host: string, signal: AbortSignal) => AsyncGenerator<JobEvent[]>} */
export const eventsOfHost = (part, host, signal) =>
  lines(`/v1/jobs/${part.id}/events`, signal, { hosts: host, follow: "false" });

/** @type {(event: OutputEvent) => Uint8Array<ArrayBuffer>} */
export const bytesOf = ({ base64, text }) =>
  base64
    ? Uint8Array.from(atob(base64), (char) => char.charCodeAt(0))
    : new TextEncoder().encode(text ?? "");
