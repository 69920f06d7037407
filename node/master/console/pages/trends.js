// Rolled-up history, as plots and tables.

import { setting } from "../address.js";
import { get } from "../api.js";
import { choice } from "../ui/controls.js";
import { bar, card, element, linkTo } from "../ui/dom.js";
import { bytes, percent, seconds } from "../ui/format.js";
import { live } from "../ui/live.js";
import { plot, spark } from "../ui/plot.js";
import { table } from "../ui/tables.js";

/** @import { Figures, Headroom, NamedFigures, Stats, View } from "../types.js" */

const SECONDS = new Map(Object.entries({ day: 86_400, month: 2_592_000, year: 31_536_000 }));
const DEFAULT_SECONDS = 21_600;

/** @type {View} */
export function trends({ signal }) {
  const since = choice("Time", "since", {
    "": "6 hours",
    day: "A day",
    month: "30 days",
    year: "A year",
  });
  /** @param {AbortSignal} signal */
  const draw = async (signal) => {
    const since_seconds = SECONDS.get(setting("since")) ?? DEFAULT_SECONDS;
    /** @type {Stats} */
    const stats = await get("/v1/stats", signal, { since_seconds });
    const times = stats.periods.map((it) => it.name);
    /** @type {(name: string, tone: string, of: (period: Figures) => number | null | undefined) => import("../ui/plot.js").Series} */
    const series = (name, tone, of) => ({
      name,
      tone,
      values: stats.periods.map((it) => of(it) ?? null),
    });
    return [
      element(
        "div",
        "grid",
        card(
          `Jobs: ${stats.total.jobs.toLocaleString("en")}`,
          plot(
            "bars",
            times,
            [
              series("ok", "good", (it) => it.jobs_ok),
              series("not ok", "bad", (it) => it.jobs - it.jobs_ok),
            ],
            (it) => it.toLocaleString("en"),
          ),
        ),
        card(
          `Success: ${percent(stats.total.success_rate)}`,
          plot(
            "lines",
            times,
            [series("results that were ok", "good", (it) => it.success_rate)],
            percent,
          ),
        ),
        card(
          `Latency: median ${seconds(stats.total.p50_seconds)}`,
          plot(
            "lines",
            times,
            [
              series("p50", "good", (it) => it.p50_seconds),
              series("p90", "busy", (it) => it.p90_seconds),
              series("p99", "warn", (it) => it.p99_seconds),
            ],
            seconds,
          ),
        ),
        card(
          `Delivered: ${bytes(stats.total.size_bytes)}`,
          plot(
            "bars",
            times,
            [
              series(
                "from the source",
                "warn",
                (it) => it.received_bytes - it.saved_by_swarm_bytes,
              ),
              series("from the swarm", "busy", (it) => it.saved_by_swarm_bytes),
              series("saved by deltas and compression", "good", (it) => it.saved_by_deltas_bytes),
            ],
            bytes,
          ),
        ),
        figures("Kind", stats.kinds),
        figures("Zone", stats.zones),
        figures("User", stats.users),
        card(
          "Hosts that fail most",
          table(
            stats.failing_hosts,
            { Host: (it) => linkTo("hosts", it.host), Failures: (it) => it.failures },
            "None has failed.",
          ),
        ),
        headroom("Relay", stats.relays),
        headroom("Border", stats.borders),
      ),
    ];
  };
  return [bar(since), live(signal, 15_000, draw)];
}

/** @param {string} name
 * @param {NamedFigures[]} rows */
function figures(name, rows) {
  return card(
    `By ${name.toLowerCase()}`,
    table(
      rows,
      {
        [name]: (it) => it.name,
        Jobs: (it) => it.jobs,
        Results: (it) => it.results,
        Success: (it) => percent(it.success_rate),
        p50: (it) => seconds(it.p50_seconds),
        p99: (it) => seconds(it.p99_seconds),
        Delivered: (it) => bytes(it.size_bytes),
      },
      "No job has ended.",
    ),
  );
}

/** @param {string} name
 * @param {Headroom[]} rows */
function headroom(name, rows) {
  return (
    rows.length > 0 &&
    card(
      `${name}s, at their busiest`,
      table(
        rows,
        {
          [name]: (it) => it.name,
          Headroom: (it) => percent(it.headroom),
          Limit: (it) => it.limit ?? "none",
          Peak: (it) => `${bytes(it.peak_bytes_per_second)}/s`,
          Load: (it) => spark(it.load),
          Trend: (it) => it.trend,
        },
        "",
      ),
    )
  );
}
