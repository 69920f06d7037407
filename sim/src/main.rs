//! Runs one simulation, and prints its figures as JSON.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use covey_chunking::Layout;
use covey_sim::fleet::{self, Costs};
use covey_sim::packing::{Policy, Trace};
use covey_sim::push::{self, Border, Fault};
use covey_sim::sharing::{self, BatchMemory};
use covey_workload::Reclaiming;
use serde_json::{Value, json};

#[derive(Parser)]
enum Command {
    /// One push, through the real swarm code.
    Push(PushArgs),
    /// One ping, through the real master, relays and agents.
    Job(JobArgs),
    /// Small pushes, commands and flows, with faults that each seed decides, against the invariants.
    Faults(FaultsArgs),
    /// Services on a large fleet: what placing them costs the real master's core, and keeping them.
    Services(ServicesArgs),
    /// How many machines the real scheduler needs for a trace, beside best fit.
    Pack(PackArgs),
    /// How many machines production and batch work need apart, and how many if they share them.
    Share(ShareArgs),
}

#[derive(clap::Args)]
struct PushArgs {
    #[arg(long, default_value_t = 2600)]
    hosts: u32,
    #[arg(long, default_value_t = 3_000_000_000)]
    size_bytes: u64,
    /// Each host's link, in each direction
    #[arg(long, default_value_t = 300e6)]
    bytes_per_second: f64,
    /// The link of the source and of each relay [default: a host's]
    #[arg(long)]
    source_bytes_per_second: Option<f64>,
    /// One-way delay inside a zone, in microseconds
    #[arg(long, default_value_t = 250)]
    delay_us: u64,
    /// How many zones share the hosts. The first has the slowest border and a round trip of 100 ms
    #[arg(long, default_value_t = 0)]
    zones: u32,
    /// The slowest border's rate. The others have up to twice this
    #[arg(long, default_value_t = 50e6)]
    border_bytes_per_second: f64,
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
    /// The hosts begin at random within this time, as those that fetch an artifact do
    #[arg(long, default_value_t = 0.0)]
    begin_within_seconds: f64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(clap::Args)]
struct JobArgs {
    #[arg(long, default_value_t = 1_000_000)]
    hosts: u32,
    /// [default: every host]
    #[arg(long)]
    targets: Option<u32>,
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    zones: u16,
    /// In each zone
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=64))]
    relays: u32,
    /// The processor time that a host costs the master, in microseconds
    #[arg(long)]
    master_us: f64,
    /// The processor time that a host costs its relay, in microseconds
    #[arg(long)]
    relay_us: f64,
    /// The processor time that a host costs its agent, in microseconds
    #[arg(long)]
    agent_us: f64,
    /// How long to measure the idle fleet for
    #[arg(long, default_value_t = 0)]
    idle_seconds: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(clap::Args)]
struct FaultsArgs {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// Run only one of each seed's simulations
    #[arg(long)]
    only: Option<Simulation>,
    /// Print the scenario and every event to stderr
    #[arg(long)]
    trace: bool,
}

#[derive(clap::Args)]
struct ServicesArgs {
    #[arg(long, default_value_t = 10_000)]
    hosts: u32,
    #[arg(long, default_value_t = 100)]
    workloads: u32,
    /// The instances of each
    #[arg(long, default_value_t = 1000)]
    count: u32,
}

#[derive(clap::Args)]
struct PackArgs {
    /// `openb_node_list_all_node.csv`
    nodes: PathBuf,
    /// `openb_pod_list_default.csv`
    pods: PathBuf,
    #[arg(long, default_value_t = 11)]
    seeds: u64,
}

#[derive(clap::Args)]
struct ShareArgs {
    /// A folder of files like `vm_JOB_N`, each with a line of two percentages for every five minutes
    series: PathBuf,
    /// Use the half of the jobs that is for tuning, and not the half that is for reporting
    #[arg(long)]
    tuning: bool,
    /// [default: the agent's]
    #[arg(long)]
    cpu_margin: Option<f64>,
    /// [default: the agent's]
    #[arg(long)]
    memory_margin: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Simulation {
    Push,
    Fleet,
    Releases,
    Services,
}

fn main() -> Result<(), String> {
    let figures = match Command::parse() {
        Command::Push(args) => push(args),
        Command::Job(args) => job(args),
        Command::Faults(args) => faults(&args),
        Command::Services(args) => services(&args),
        Command::Pack(args) => pack(&args),
        Command::Share(args) => share(&args),
    };
    let mut figures = figures.map_err(|error| error.to_string())?;
    figures["simulated"] = true.into();
    println!("{figures}");
    Ok(())
}

fn push(args: PushArgs) -> Result<Value, Box<dyn Error>> {
    let layout = match args.piece_bytes {
        Some(piece_bytes) => Layout::new(args.size_bytes, piece_bytes)?,
        None => Layout::for_size(args.size_bytes)?,
    };
    let border = |zone| {
        let share = f64::from(zone) / f64::from(args.zones);
        let delay = Duration::from_millis(50).mul_f64(1.0 - share);
        Border { parent: 0, bytes_per_second: args.border_bytes_per_second * (1.0 + share), delay }
    };
    let mut scenario = push::Scenario {
        source_bytes_per_second: args.source_bytes_per_second.unwrap_or(args.bytes_per_second),
        delay: Duration::from_micros(args.delay_us),
        rack_size: args.rack_size,
        begin_within: Duration::try_from_secs_f64(args.begin_within_seconds)?,
        borders: (0..args.zones).map(border).collect(),
        faults: vec![Fault::Slow(0.1); args.slow],
        ..push::Scenario::flat(args.seed, layout, args.hosts, args.bytes_per_second)
    };
    scenario.faults.extend(vec![Fault::Killed(scenario.one_copy() / 2); args.killed]);

    let outcome = scenario.run()?;
    let seconds = |share| scenario.percentile(&outcome, share).map(|time| time.as_secs_f64());
    let (last, copies) =
        (seconds(1.0).ok_or("no host is healthy")?, |it| it as f64 / args.size_bytes as f64);
    Ok(json!({
        "p50_seconds": seconds(0.5),
        "p99_seconds": seconds(0.99),
        "last_seconds": last,
        "last_over_one_copy": last / scenario.one_copy().as_secs_f64(),
        "source_copies": copies(outcome.source_sent_bytes),
        "border_copies": outcome.crossed_bytes.iter().copied().max().map(copies),
        "aggregate_bytes_per_second": outcome.received_bytes as f64 / last,
    }))
}

fn job(args: JobArgs) -> Result<Value, Box<dyn Error>> {
    let cost = |us: f64| Duration::try_from_secs_f64(us / 1e6);
    let mut scenario = fleet::Scenario {
        relays_each: args.relays,
        costs: Costs {
            master: cost(args.master_us)?,
            relay: cost(args.relay_us)?,
            agent: cost(args.agent_us)?,
        },
        idle: Duration::from_secs(args.idle_seconds),
        ..fleet::Scenario::flat(args.seed, args.zones.into(), args.hosts)
    };
    scenario.ping(args.targets.unwrap_or(args.hosts));
    let outcome = fleet::run(&scenario)?;
    Ok(json!({
        "job_seconds": outcome.job_time.as_secs_f64(),
        "idle_bytes_per_second": outcome.idle_bytes_per_second,
        "busiest_relay_links": outcome.busiest_relay_links,
    }))
}

fn services(
    &ServicesArgs { hosts, workloads, count }: &ServicesArgs,
) -> Result<Value, Box<dyn Error>> {
    let service = |number: u32| fleet::Service {
        name: format!("s{number}"),
        count: Some(count),
        millicpus: 100 + u64::from(number % 4) * 100,
        is_exclusive: false,
        batch: 1,
        release: 1,
        crashes: false,
    };
    let plan = fleet::ServicePlan {
        host_millicpus: 64_000,
        batches: Vec::new(),
        batch_quota_millicpus: None,
        deploys: (0..workloads).map(|number| (Duration::ZERO, service(number))).collect(),
    };
    let costs = fleet::measure_services(&fleet::Scenario {
        services: Some(plan),
        requests: Vec::new(),
        ..fleet::Scenario::flat(1, 10, hosts)
    })?;
    Ok(json!({
        "instances": costs.instances,
        "placing_seconds": costs.placing.as_secs_f64(),
        "until_healthy_seconds": costs.until_healthy.as_secs_f64(),
        "idle_bytes": costs.idle_bytes,
        "idle_seconds": costs.idle_work.as_secs_f64(),
        "restarts_under_new_leader": costs.restarts_under_new_leader,
    }))
}

/// Gives the number of machines for each seed.
#[expect(clippy::disallowed_methods, reason = "the program reads what the library is given")]
fn pack(args: &PackArgs) -> Result<Value, Box<dyn Error>> {
    let read = |path: &PathBuf| {
        std::fs::read_to_string(path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    let trace = Trace::of_openb(&read(&args.nodes)?, &read(&args.pods)?)?;
    let measure = |trace: &Trace| {
        let each = |count: &dyn Fn(&Trace) -> usize| {
            Vec::from_iter((0..args.seeds).map(|seed| count(&trace.shuffled(seed))))
        };
        json!({"covey": each(&|it| it.machines_needed(Policy::Covey)), "best_fit": each(&|it| it.machines_needed(Policy::BestFit)), "lower_bound": each(&Trace::lower_bound)})
    };
    Ok(json!({"with_gpus": measure(&trace), "without_gpus": measure(&trace.without_named())}))
}

/// The series of one job are alike, so they are all in one half.
#[expect(clippy::disallowed_methods, reason = "the program reads what the library is given")]
fn share(args: &ShareArgs) -> Result<Value, Box<dyn Error>> {
    let files = std::fs::read_dir(&args.series)
        .map_err(|error| format!("cannot read {}: {error}", args.series.display()))?;
    let mut jobs = BTreeMap::<String, BTreeMap<_, _>>::new();
    for file in files {
        let path = file?.path();
        let job = path
            .to_string_lossy()
            .rsplit_once('_')
            .ok_or("a file's name is not like vm_JOB_N")?
            .0
            .to_owned();
        jobs.entry(job)
            .or_default()
            .insert(path.clone(), sharing::parse_series(&std::fs::read_to_string(path)?)?);
    }
    let half = jobs.into_values().skip(usize::from(!args.tuning)).step_by(2);
    let mut series = Vec::from_iter(half.flat_map(BTreeMap::into_values));
    fastrand::Rng::with_seed(1).shuffle(&mut series);
    let defaults = Reclaiming::default();
    let reclaiming = Reclaiming {
        cpu_margin: args.cpu_margin.unwrap_or(defaults.cpu_margin),
        memory_margin: args.memory_margin.unwrap_or(defaults.memory_margin),
        ..defaults
    };
    let measure = |batch_memory| {
        let it = sharing::Scenario { series: &series, reclaiming, batch_memory }.run();
        json!({"apart": it.machines_apart, "shared": it.machines_shared, "evictions_per_hour": it.evictions_per_hour})
    };
    Ok(
        json!({"series": series.len(), "as_in_borg": measure(BatchMemory::AsInBorg), "as_the_machines": measure(BatchMemory::AsTheMachines)}),
    )
}

/// Runs every seed, and names each that fails, since one fault often shows in several ways.
fn faults(args: &FaultsArgs) -> Result<Value, Box<dyn Error>> {
    let mut failures = 0;
    for seed in (args.seed..).take(args.seeds as usize) {
        let checked = std::panic::catch_unwind(|| check_seed(args, seed));
        if let Err(error) = checked.unwrap_or(Err("panics".into())) {
            eprintln!("seed {seed} {error}");
            failures += 1;
        }
    }
    if failures > 0 {
        return Err(format!("{failures} of {} seeds have failed", args.seeds).into());
    }
    Ok(json!({ "seeds": args.seeds }))
}

fn check_seed(args: &FaultsArgs, seed: u64) -> Result<(), String> {
    let is_chosen = |simulation| args.only.is_none_or(|only| only == simulation);
    if is_chosen(Simulation::Push) {
        let scenario = push::Scenario::random(seed);
        scenario.run().map_err(|broken| format!("breaks {broken}, in {scenario:?}"))?;
    }
    let fleets = [
        (Simulation::Fleet, fleet::Scenario::random(seed)),
        (Simulation::Releases, fleet::Scenario::random_releases(seed)),
        (Simulation::Services, fleet::Scenario::random_services(seed)),
    ];
    for (_, scenario) in fleets.into_iter().filter(|&(simulation, _)| is_chosen(simulation)) {
        let scenario = fleet::Scenario { is_traced: args.trace, ..scenario };
        if args.trace {
            eprintln!("{scenario:?}");
        }
        fleet::run(&scenario).map_err(|violation| format!("breaks {violation}"))?;
    }
    Ok(())
}
