// Follows a job's events, and keeps what they add up to. An event that comes again changes nothing,
// so after a break the stream is simply read anew.

import { lines, Refusal } from "./api.js";
import { sleep } from "./dom.js";

/** @import { JobEvent, StepEvent } from "./types.js" */
/** @typedef {{status: string, share: number, error?: string, text: string}} Member One host of a job. */
/** @typedef {{count: number, hosts: Map<string, Member>, changes: number}} Part A job, or that of a step. */

const MAX_OUTPUT_BYTES = 8 << 20;
/** Of one host. Its end is what is kept. */
const MAX_TEXT = 64 << 10;
/** What colours a terminal, or moves its cursor. */
// eslint-disable-next-line no-control-regex
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)/g;

export class Watcher {
  /** By the job of a step, and by "" for the whole.
   * @type {Map<string, Part>} */
  parts = new Map();
  /** By their name and lane, in the order in which they began.
   * @type {Map<string, StepEvent>} */
  steps = new Map();
  /** @type {Map<string, number>} */
  #offsets = new Map();
  #outputBytes = 0;
  hasEnded = false;
  changes = 0;

  /** @param {boolean} takesOutput */
  constructor(takesOutput) {
    this.takesOutput = takesOutput;
  }

  /** @param {string} id
   * @param {AbortSignal} signal */
  async follow(id, signal) {
    while (!this.hasEnded && !signal.aborted) {
      try {
        const output = this.takesOutput;
        for await (const events of lines(`/v1/jobs/${id}/events?output=${output}`, signal)) {
          events.forEach((event) => this.#take(event));
          this.changes++;
          if (output !== this.takesOutput) break;
        }
      } catch (error) {
        if (error instanceof Refusal && error.status < 429) return;
      }
      await sleep(1000);
    }
  }

  /** @param {JobEvent} event */
  #take(event) {
    const part = this.parts.get(event.job ?? "") ?? { count: 0, hosts: new Map(), changes: 0 };
    this.parts.set(event.job ?? "", part);
    part.changes++;
    if (event.event === "step") this.steps.set(`${event.step} ${event.each ?? ""}`, event);
    if (event.event === "summary") this.hasEnded = true;
    if ((event.event === "job" || event.event === "step") && event.hosts) part.count = event.hosts;
    if (!("host" in event)) return;
    const host = part.hosts.get(event.host) ?? { status: "running", share: 0, text: "" };
    part.hosts.set(event.host, host);
    if (event.event === "progress") host.share = event.done_bytes / Math.max(event.total_bytes, 1);
    else if (event.event === "result")
      Object.assign(host, { status: event.status, error: event.error });
    else {
      const text = host.text + this.#newText(event);
      host.text = text.length > MAX_TEXT ? `…${text.slice(-MAX_TEXT)}` : text;
    }
  }

  /** @param {Extract<JobEvent, {offset: number}>} event */
  #newText(event) {
    const key = `${event.job} ${event.host} ${event.stream}`;
    const known = Math.max((this.#offsets.get(key) ?? 0) - event.offset, 0);
    if (event.event === "cut") {
      this.#offsets.set(key, event.offset + Math.max(event.bytes, known));
      return known ? "" : `\n[${event.bytes} bytes are missing: ${event.reason}]\n`;
    }
    const bytes = event.base64
      ? Uint8Array.from(atob(event.base64), (char) => char.charCodeAt(0))
      : new TextEncoder().encode(event.text ?? "");
    this.#offsets.set(key, event.offset + Math.max(bytes.length, known));
    this.#outputBytes += Math.max(bytes.length - known, 0);
    this.takesOutput &&= this.#outputBytes < MAX_OUTPUT_BYTES;
    return new TextDecoder().decode(bytes.subarray(known)).replace(ESCAPES, "");
  }
}
