//! Load for the benchmarks of scale: thousands of agents, or many clients, in one process.

mod chorus;
mod fill;
mod stand_in;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use covey_agent::Config;
use covey_api::{Client, EventsRequest, JobRequest, Profile};
use covey_report::Event;
use tokio::task::JoinSet;

/// Agents are started no faster than a master enrols them.
const START_EVERY: Duration = Duration::from_millis(4);
/// Agent `n` listens this far into 127.0.0.0/8.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 0);
/// The stand-ins' port. The relay beside them has the usual port, on every address.
const PORT: u16 = 7443;

#[derive(Parser)]
enum Command {
    /// Runs the agents named `s<FIRST>` to `s<LAST>`, until it is killed.
    Agents { first: u32, last: u32, join: String, token: String, data: PathBuf },
    /// Runs the relay `chorus`, which answers for `s1` to `s<COUNT>`, until it is killed.
    Chorus { count: u32, master: String, token: String },
    /// Adds hosts, and as many past jobs, to the store of a master that has been stopped.
    Fill { data: PathBuf, count: u32 },
    /// Adds ended jobs, each with a result from every one of `hosts`, to such a store.
    History { data: PathBuf, jobs: u64, hosts: u32 },
    /// Adds ended jobs, each on `hosts` of the store's hosts, with their index and audit records.
    Jobs { data: PathBuf, jobs: u64, hosts: u32 },
    /// Gives each set of hosts a client, which pings it over and over. Prints what was done, as JSON.
    Clients { profile: PathBuf, seconds: u64, sets: Vec<String> },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    covey_base::raise_file_limit()?;
    match Command::parse() {
        Command::Agents { first, last, join, token, data } => {
            let mut agents = JoinSet::new();
            let mut turns = tokio::time::interval(START_EVERY);
            for number in first..=last {
                let ip = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number);
                agents.spawn(stand_in::run(Config {
                    data: data.join(number.to_string()),
                    join: Some(join.clone()),
                    token: Some(token.clone()),
                    name: Some(format!("s{number}")),
                    listen: Some(SocketAddr::from((ip, PORT))),
                    ..Config::default()
                }));
                turns.tick().await;
            }
            agents.join_next().await.context("there are no agents")??
        }
        Command::Chorus { count, master, token } => {
            chorus::run(count, &master, &token.parse().map_err(anyhow::Error::msg)?).await
        }
        Command::Fill { data, count } => fill::fill_hosts(&data, count),
        Command::History { data, jobs, hosts } => fill::fill_history(&data, jobs, hosts),
        Command::Jobs { data, jobs, hosts } => fill::fill_jobs(&data, jobs, hosts),
        Command::Clients { profile, seconds, sets } => {
            let profile = Profile::load(&profile)?;
            let began = Instant::now();
            let mut clients = JoinSet::new();
            let until = began + Duration::from_secs(seconds);
            for set in sets {
                clients.spawn(ping_until(Client::new(&profile, None)?, set, until));
            }
            let counts: Vec<_> = clients.join_all().await.into_iter().collect::<Result<_, _>>()?;
            let (jobs, results) =
                counts.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
            let seconds = began.elapsed().as_secs_f64();
            println!(
                "{}",
                serde_json::json!({"jobs": jobs, "results": results, "seconds": seconds})
            );
            Ok(())
        }
    }
}

/// Counts the jobs, and the results that it has read back. The master shows only durable results.
async fn ping_until(client: Client, set: String, until: Instant) -> anyhow::Result<(u64, u64)> {
    let mut request = JobRequest::default();
    request.selection.hosts = vec![set];
    let mut counts = (0, 0);
    while Instant::now() < until {
        let key = u128::from_ne_bytes(covey_base::random()).to_string();
        let id = client.submit(&request, &key).await?.id.context("the job has no id")?;
        let mut events = client.events(id, &EventsRequest::default()).await?;
        while let Some((event, _)) = events.next().await? {
            if let Event::Result(result) = event.event {
                ensure!(result.outcome.error.is_none(), "a ping failed: {result:?}");
                counts.1 += 1;
            }
        }
        counts.0 += 1;
    }
    Ok(counts)
}
