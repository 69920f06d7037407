//! Runs one simulated push, and prints its figures as JSON.

use std::time::Duration;

use clap::Parser;
use covey_chunking::Layout;
use covey_sim::{Fault, Scenario};

/// Simulates one push through the real swarm code.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 2600)]
    hosts: u32,
    #[arg(long, default_value_t = 3_000_000_000)]
    size_bytes: u64,
    /// Each link's rate, in each direction
    #[arg(long, default_value_t = 300e6)]
    bytes_per_second: f64,
    /// One-way delay, in microseconds
    #[arg(long, default_value_t = 250)]
    delay_us: u64,
    /// [default: what a real push would choose]
    #[arg(long)]
    piece_bytes: Option<u32>,
    /// Label hosts with racks of this size
    #[arg(long)]
    rack_size: Option<u32>,
    /// How many hosts have a tenth of the rate; the figures leave them out
    #[arg(long, default_value_t = 0)]
    slow: usize,
    /// How many hosts die half way; the figures leave them out
    #[arg(long, default_value_t = 0)]
    killed: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Args::parse();
    let layout = match args.piece_bytes {
        Some(piece_bytes) => Layout::new(args.size_bytes, piece_bytes)?,
        None => Layout::for_size(args.size_bytes)?,
    };
    let mut scenario = Scenario {
        seed: args.seed,
        layout,
        hosts: args.hosts,
        bytes_per_second: args.bytes_per_second,
        delay: Duration::from_micros(args.delay_us),
        rack_size: args.rack_size,
        faults: vec![Fault::Slow(0.1); args.slow],
    };
    scenario.faults.extend(vec![Fault::Killed(scenario.one_copy() / 2); args.killed]);

    let outcome = scenario.run();
    let seconds = |share| scenario.percentile(&outcome, share).map(|time| time.as_secs_f64());
    let last = seconds(1.0).ok_or("some hosts never finished")?;
    let figures = serde_json::json!({
        "simulated": true,
        "p50_seconds": seconds(0.5),
        "p99_seconds": seconds(0.99),
        "last_seconds": last,
        "last_over_one_copy": last / scenario.one_copy().as_secs_f64(),
        "source_copies": outcome.source_sent_bytes as f64 / args.size_bytes as f64,
        "aggregate_bytes_per_second": outcome.received_bytes as f64 / last,
    });
    println!("{figures}");
    Ok(())
}
