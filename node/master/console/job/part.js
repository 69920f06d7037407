// How one job stands, or one step of a flow: its hosts, how far its transfer has got, and its output.

import { element, faint, long, progress, state } from "../ui/dom.js";
import { bytes, duration } from "../ui/format.js";
import { expand, fold, shorten } from "../ui/host-sets.js";
import { hostMap } from "./host-map.js";
import { outputGroups } from "./output.js";

/** @import { Job } from "../types.js" */
/** @import { Part, Watcher } from "./watcher.js" */

/** @param {Watcher} watcher
 * @param {Part} part
 * @param {{signal: AbortSignal, hasMap: boolean}} options */
export function drawPart(watcher, part, { signal, hasMap }) {
  const info = part.hasEnded ? undefined : part.info;
  // The events may be ahead of `info`.
  /** @type {(set?: string | null) => string[]} */
  const open = (set) => [...expand(set ?? "")].filter((it) => !part.hosts.get(it)?.status);
  const [running, waiting] = [open(info?.running), open(info?.waiting)];
  const reasons = (info?.waiting_for ?? []).map(({ hosts, message }) =>
    long(state("waiting", shorten(hosts)), " ", faint(message)),
  );
  return element(
    "div",
    "",
    hasMap && hostMap(part, { running, waiting }),
    info?.progress && transferProgress(info.progress),
    element(
      "div",
      "open-hosts",
      running.length > 0 && long(state("running", shorten(fold(running))), faint(" running")),
      info?.out_of_contact &&
        long(
          state("offline", shorten(info.out_of_contact)),
          faint(" went offline after the job had started there"),
        ),
      ...reasons,
    ),
    element("div", "", ...outputGroups(watcher, part, signal)),
  );
}

/** A stream has no total.
 * @param {NonNullable<Job["progress"]>} transfer */
function transferProgress({ done_bytes, total_bytes, bytes_per_second, seconds_left }) {
  const rate = `${bytes(bytes_per_second)}/s`;
  if (total_bytes == null) return long(`${bytes(done_bytes)}, at ${rate}`);
  const left = seconds_left == null ? "" : `, ${duration(seconds_left)} left`;
  const text = `${bytes(done_bytes)} of ${bytes(total_bytes)}, at ${rate}${left}`;
  return progress(done_bytes, total_bytes, text);
}
