//! `covey stats`: tables of the rolled-up history.

use std::io::Write;
use std::time::Duration;

use covey_api::{Client, Headroom, Named, Stats, StatsQuery};
use covey_types::{format_duration, parse_duration};
use indicatif::DecimalBytes;
use serde_json::json;

use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format};
use crate::view::{format_seconds, print_capacity};

const TEXT: Format = Format { json: false };
const SPARKLINE_WIDTH: usize = 24;

#[derive(clap::Args)]
pub(crate) struct StatsArgs {
    /// How far back to go
    #[arg(long, value_name = "TIME", default_value = "1d", value_parser = parse_duration)]
    since: Duration,
    /// Only this user's jobs. Without the right `audit`, you see only your own
    #[arg(long, value_name = "NAME", value_parser = crate::common::name_parser("user name"))]
    user: Option<String>,
    /// Print only this table; `time` has a row for each period
    #[arg(long, value_parser = ["time", "kind", "user", "zone"])]
    by: Option<String>,
    /// Print every result instead, as JSON lines
    #[arg(long, conflicts_with = "by")]
    export: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn stats(flags: &ClientFlags, args: StatsArgs) -> anyhow::Result<()> {
    let client = flags.client()?;
    let query = StatsQuery { since_seconds: args.since.as_secs(), user: args.user };
    if args.export {
        return export(&client, &query).await;
    }
    let stats = client.stats(&query).await?;
    let tables = [
        ("time", &stats.periods),
        ("kind", &stats.kinds),
        ("user", &stats.users),
        ("zone", &stats.zones),
    ];
    match tables.iter().find(|(name, _)| Some(*name) == args.by.as_deref()) {
        Some((name, rows)) => print_figures(args.format, name, rows),
        None if args.format.json => output::json(&json!(stats)),
        None => {
            print_total(&stats)?;
            for (name, rows) in tables[1..].iter().filter(|(_, rows)| !rows.is_empty()) {
                output::line("")?;
                print_figures(TEXT, name, rows)?;
            }
            if !stats.failing_hosts.is_empty() {
                output::line("")?;
                TEXT.table(&stats.failing_hosts, ["HOST", "FAILURES"], |it| {
                    [it.host.clone(), it.failures.to_string()]
                })?;
            }
            if let Some(capacity) = stats.capacity {
                output::line("")?;
                print_capacity("WORKLOADS", [("now", capacity)])?;
            }
            print_headroom("RELAY", &stats.relays, |relay| relay.peak_links.to_string())?;
            print_headroom("BORDER", &stats.borders, |_| "-".into())
        }
    }
}

async fn export(client: &Client, query: &StatsQuery) -> anyhow::Result<()> {
    let mut lines = client.past_results(query).await?;
    while let Some(bytes) = lines.next_bytes().await? {
        output::check_stdout(std::io::stdout().write_all(&bytes))?;
    }
    Ok(())
}

fn print_total(Stats { since, step_seconds, total, periods, .. }: &Stats) -> anyhow::Result<()> {
    let jobs = Vec::from_iter(periods.iter().map(|it| Some(it.figures.jobs as f64)));
    let [p50, p90, p99] = [total.p50_seconds, total.p90_seconds, total.p99_seconds].map(time);
    let [size, deltas, swarm] =
        [total.size_bytes, total.saved_by_deltas_bytes, total.saved_by_swarm_bytes]
            .map(DecimalBytes);
    output::line(format_args!(
        "since    {since}, in periods of {}\n\
         jobs     {}, of which {} ok  {}\n\
         results  {}, with {} success; p50 {p50}, p90 {p90}, p99 {p99}\n\
         files    {size} delivered; deltas and compression saved {deltas}, and the swarm spared sources {swarm}",
        format_duration(step_seconds * 1000),
        total.jobs,
        total.jobs_ok,
        sparkline(&jobs),
        total.results,
        percent(total.success_rate),
    ))
}

fn print_figures(format: Format, name: &str, rows: &[Named]) -> anyhow::Result<()> {
    format.table(
        rows,
        [
            &name.to_uppercase(),
            "JOBS",
            "RESULTS",
            "SUCCESS",
            "P50",
            "P90",
            "P99",
            "DELIVERED",
            "RECEIVED",
        ],
        |Named { name, figures: it }| {
            let [size, received] =
                [it.size_bytes, it.received_bytes].map(|bytes| DecimalBytes(bytes).to_string());
            [
                name.clone(),
                it.jobs.to_string(),
                it.results.to_string(),
                percent(it.success_rate),
                time(it.p50_seconds),
                time(it.p90_seconds),
                time(it.p99_seconds),
                size,
                received,
            ]
        },
    )
}

fn print_headroom(
    name: &str,
    rows: &[Headroom],
    links: fn(&Headroom) -> String,
) -> anyhow::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    output::line("")?;
    TEXT.table(rows, [name, "HEADROOM", "LIMIT", "LINKS", "PEAK", "CARRIED", "LOAD"], |it| {
        let trend = it.trend.map_or(String::new(), |trend| format!(" {trend}"));
        [
            it.name.clone(),
            percent(it.headroom),
            it.limit.clone().unwrap_or("none".into()),
            links(it),
            format!("{}/s", DecimalBytes(it.peak_bytes_per_second)),
            DecimalBytes(it.bytes).to_string(),
            sparkline(&it.load) + &trend,
        ]
    })
}

/// Rounds down, so that a share that is short of all never shows as 100%.
fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |it| format!("{:.1}%", (it * 1000.0).floor() / 10.0))
}

fn time(seconds: Option<f64>) -> String {
    seconds.map_or("-".into(), format_seconds)
}

/// A small bar chart, which starts at the first period that has a value. Each bar is the peak of its periods.
fn sparkline(values: &[Option<f64>]) -> String {
    let values = &values[values.iter().take_while(|it| it.is_none()).count()..];
    let peak = |values: &[Option<f64>]| values.iter().flatten().copied().reduce(f64::max);
    let top = peak(values).unwrap_or(0.0).max(f64::MIN_POSITIVE);
    let bar = |part| {
        peak(part).map_or(' ', |it| {
            ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((it / top * 7.0).ceil() as usize).min(7)]
        })
    };
    values.chunks(values.len().div_ceil(SPARKLINE_WIDTH).max(1)).map(bar).collect()
}
