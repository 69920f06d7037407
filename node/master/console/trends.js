// Rolled-up history, as plots and tables.

import { get } from "./api.js";
import { card, choice, element, live, table } from "./dom.js";
import { bytes, percent, seconds } from "./format.js";
import { plot, spark } from "./plot.js";

/** @import { Figures, Headroom, NamedFigures, Stats, View } from "./types.js" */

/** @type {View} */
export function trends(signal) {
  const since = choice("Time", [
    ["21600", "6 hours"],
    ["86400", "A day"],
    ["2592000", "30 days"],
    ["31536000", "A year"],
  ]);
  const draw = async () => {
    /** @type {Stats} */
    const stats = await get("/v1/stats", signal, { since_seconds: since.value });
    const times = stats.periods.map((it) => it.name);
    /** @type {(name: string, tone: string, of: (period: Figures) => number | null | undefined) => import("./plot.js").Series} */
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
            { Host: (it) => it.host, Failures: (it) => it.failures },
            "None has failed.",
          ),
        ),
        headroom("Relay", stats.relays),
        headroom("Border", stats.borders),
      ),
    ];
  };
  return [element("div", "bar", since), live(signal, 15_000, draw, [since])];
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
