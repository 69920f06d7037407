// The logs of a workload's tasks, live.

import { changed, setting } from "../address.js";
import { isFinal, lines } from "../api.js";
import { card, element, faint, link, outputBox } from "../ui/dom.js";
import { plain } from "../ui/format.js";
import { live, sleep } from "../ui/live.js";

/** @import { LogLine } from "../types.js" */

const TAIL_LINES = 100;
const KEPT_CHARS = 128 << 10;
const RECONNECT_MS = 2000;
/** A workload with more instances than this has its logs read an instance at a time. */
const MAX_FOLLOWED = 200;

/** @param {string} path
 * @param {number} count How many instances the workload has.
 * @param {AbortSignal} signal */
export function workloadLogs(path, count, signal) {
  const index = setting("logs");
  if (!index && count > MAX_FOLLOWED) return card("Logs", "Choose “Logs” beside an instance.");
  const log = new Log();
  log.follow(`${path}/logs`, index, signal);
  const title = index ? `Logs of instance ${index}` : "Logs";
  return live(signal, 300, async () => {
    if (isFinal(log.error)) throw log.error;
    const note = `It starts with each task’s last ${TAIL_LINES} lines. “covey workload logs” has more. `;
    const cut = log.isTrimmed && element("span", "cut", "Earlier lines are left out");
    return [
      card(
        title,
        outputBox("", true, cut, log.text),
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
  /** @type {Set<string>} */
  #shownErrors = new Set();

  /** The stream has no keepalives, so a quiet one times out, and is opened again.
   * @param {string} path
   * @param {string} index
   * @param {AbortSignal} signal */
  async follow(path, index, signal) {
    while (!signal.aborted && !isFinal(this.error)) {
      try {
        for await (const part of lines(path, signal, { index, tail: TAIL_LINES, follow: true }))
          part.forEach((line) => this.#take(line));
      } catch (error) {
        this.error = error;
      }
      await sleep(RECONNECT_MS);
    }
  }

  /** @param {LogLine} line */
  #take({ instance, task, index, host, end_offset, line, error }) {
    const [key, label] = [`${instance} ${task}`, `${index} ${host} ${task}`];
    if (error) {
      if (!this.#shownErrors.has(key + error)) this.text += `${label}: [${error}]\n`;
      this.#shownErrors.add(key + error);
    } else if (end_offset > (this.#offsets.get(key) ?? -1)) {
      this.#offsets.set(key, end_offset);
      this.text += `${label}: ${plain(line ?? "")}\n`;
    }
    if (this.text.length <= 2 * KEPT_CHARS) return;
    this.text = this.text.slice(this.text.indexOf("\n", this.text.length - KEPT_CHARS) + 1);
    this.isTrimmed = true;
  }
}
