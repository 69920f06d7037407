// The logs of a workload's tasks, live.

import { changed, setting } from "../address.js";
import { explain, isFinal, lines } from "../api.js";
import { card, element, faint, link, outputBox } from "../ui/dom.js";
import { plain } from "../ui/format.js";
import { live, sleep } from "../ui/live.js";

/** @import { LogLine } from "../types.js" */

const TAIL_LINES = 100;
const KEPT_CHARS = 128 << 10;
const RECONNECT_MS = 2000;
/** The lines that come this soon were mostly written earlier, and are put in the order of their instances. */
const BACKLOG_MS = 700;
/** A workload with more instances than this has its logs read an instance at a time. */
const MAX_FOLLOWED = 200;

/** @param {string} path
 * @param {number} count How many instances the workload has.
 * @param {() => boolean} hasEnded Whether a batch has ended, so that its logs will not grow.
 * @param {AbortSignal} signal */
export function workloadLogs(path, count, hasEnded, signal) {
  const index = setting("logs");
  if (!index && count > MAX_FOLLOWED) return card("Logs", "Choose “Logs” beside an instance.");
  const log = new Log();
  log.follow(`${path}/logs`, index, hasEnded, signal);
  const title = index ? `Logs of instance ${index}` : "Logs";
  return live(signal, 300, async () => {
    if (isFinal(log.error)) throw log.error;
    const note = `It starts with each task’s last ${TAIL_LINES} lines, an instance at a time, oldest instance first. “covey workload logs” has more. `;
    const cut = log.isTrimmed && element("span", "cut", "Earlier lines are left out");
    return [
      card(
        title,
        outputBox("", true, cut, log.text),
        log.error !== undefined &&
          element("div", "long bad", `New lines are not coming: ${explain(log.error)}.`),
        faint(note),
        index && link(changed({ logs: undefined }), "All instances"),
      ),
    ];
  });
}

class Log {
  text = "";
  isTrimmed = false;
  /** @type {unknown} */
  error;
  /** Where the last line that has been taken of each task's log ends, so that none is taken again after a break.
   * @type {Map<string, number>} */
  #offsets = new Map();
  /** The tasks of which a line has come since the stream was last opened.
   * @type {Set<string>} */
  #resumed = new Set();
  /** @type {Set<string>} */
  #shownErrors = new Set();
  /** @type {LogLine[] | undefined} */
  #backlog = [];

  /** @param {string} path
   * @param {string} index
   * @param {() => boolean} hasEnded
   * @param {AbortSignal} signal */
  async follow(path, index, hasEnded, signal) {
    setTimeout(() => this.#takeBacklog(), BACKLOG_MS);
    while (!signal.aborted && !isFinal(this.error)) {
      this.#resumed.clear();
      try {
        const query = { index, tail: TAIL_LINES, follow: true };
        for await (const part of lines(path, signal, query, { maySleep: true })) {
          this.error = undefined;
          part.forEach((line) => (this.#backlog ? this.#backlog.push(line) : this.#take(line)));
        }
        this.error = undefined;
      } catch (error) {
        this.error = error;
      }
      // Only a batch's stream ends by itself. A retry gives it more.
      do await sleep(RECONNECT_MS);
      while (this.error === undefined && hasEnded() && !signal.aborted);
    }
  }

  #takeBacklog() {
    const backlog = this.#backlog ?? [];
    this.#backlog = undefined;
    backlog.sort((one, other) => one.instance.localeCompare(other.instance));
    backlog.forEach((line) => this.#take(line));
  }

  /** @param {LogLine} line */
  #take({ instance, task, index, host, end_offset, line, error }) {
    const [key, label] = [`${instance} ${task}`, `${index} ${host} ${task}`];
    if (error) {
      if (!this.#shownErrors.has(key + error)) this.text += `${label}: [${error}]\n`;
      this.#shownErrors.add(key + error);
      return;
    }
    const taken = this.#offsets.get(key);
    if (end_offset > (taken ?? -1)) {
      // After a break, the stream starts with the last lines, which may not reach back to those that are shown.
      if (taken !== undefined && !this.#resumed.has(key))
        this.text += `${label}: [lines may be missing here, since the connection broke]\n`;
      this.#offsets.set(key, end_offset);
      this.text += `${label}: ${plain(line ?? "")}\n`;
    }
    this.#resumed.add(key);
    if (this.text.length <= 2 * KEPT_CHARS) return;
    this.text = this.text.slice(this.text.indexOf("\n", this.text.length - KEPT_CHARS) + 1);
    this.isTrimmed = true;
  }
}
