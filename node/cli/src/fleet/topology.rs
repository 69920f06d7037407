//! `covey topology`: zones and their relays.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Context;
use covey_api::{Client, ClientError, RelayInfo, RelayState, TopologyRequest, ZoneInfo};
use covey_types::format_size;
use covey_wire::tree::{Dial, Transport};

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, json, line, note};
use crate::exit::Exit;

#[derive(clap::Subcommand)]
pub(crate) enum TopologyCommand {
    /// Check a topology file, show what it changes, and put it in force
    #[command(after_help = "Example:\n  covey topology apply zones.toml --dry-run")]
    Apply {
        file: PathBuf,
        /// Only check it, and show what it would change
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Draw the zones, with the health of their relays and hosts
    #[command(
        after_help = "Examples:\n  covey topology show\n  covey topology show --toml > zones.toml"
    )]
    Show {
        /// Print the file that is in force
        #[arg(long, conflicts_with = "json")]
        toml: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print the hops to a host, with their round trips
    #[command(after_help = "Example:\n  covey topology route db7")]
    Route {
        host: String,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn topology(
    flags: &ClientFlags,
    command: TopologyCommand,
) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        TopologyCommand::Apply { file, dry_run, format } => {
            apply(&client, file, dry_run, format).await?
        }
        TopologyCommand::Show { toml, format } => {
            let topology = client.topology().await?;
            if toml {
                line(topology.text.trim_end())?;
            } else {
                let zones = draw(&topology.zones).join("\n");
                format.print(&topology, format_args!("version {}\n{zones}", topology.version))?;
            }
        }
        TopologyCommand::Route { host, format } => return route(&client, &host, format).await,
    }
    Ok(Exit::Ok)
}

async fn apply(
    client: &Client,
    file: PathBuf,
    dry_run: bool,
    format: Format,
) -> anyhow::Result<()> {
    let text = crate::common::read_text(&file)
        .with_context(|| format!("cannot read {}", file.display()))?;
    let applied = match client.apply_topology(&TopologyRequest { text, dry_run }).await {
        Err(ClientError::Refused(mut problem)) if problem.code.is_invalid_request() => {
            problem.detail = format!("{} was not applied:\n{problem}", file.display());
            return Err(ClientError::Refused(problem).into());
        }
        answer => answer?,
    };
    if let Some(set) = &applied.moved {
        note(format_args!(
            "covey: these hosts change zone, and must be able to reach the new one: {set}"
        ));
    }
    if let Some(set) = &applied.not_enrolled {
        note(format_args!("covey: these relays have not enrolled yet: {set}"));
    }
    let last = match (applied.changes.is_empty(), dry_run) {
        (true, _) => format!("no change from version {}", applied.version),
        (false, true) => format!("version {} stays in force", applied.version),
        (false, false) => format!("version {} is in force", applied.version),
    };
    format.print(&applied, [&applied.changes[..], &[last]].concat().join("\n"))
}

async fn route(client: &Client, host: &str, format: Format) -> anyhow::Result<Exit> {
    if host.parse::<std::net::IpAddr>().is_err() {
        covey_hosts::check_name("host name", host)?;
    }
    let route = client.route_to(host).await?;
    if format.json {
        json(&route)?;
    } else {
        let round_trips = route.hops.iter().map(|hop| hop.round_trip_ms);
        // Each hop with the round trip to the hop before it.
        let rows =
            Vec::from_iter(route.hops.iter().zip([Some(0.0)].into_iter().chain(round_trips)));
        let ms = |time: Option<f64>| time.map_or("-".into(), |ms| format!("{ms:.1} ms"));
        line(format_args!("from the master, {}", route.master))?;
        format.table(&rows, ["HOST", "ZONE", "OVER", "THIS HOP", "IN ALL"], |&(hop, before)| {
            let own = hop.round_trip_ms.zip(before).map(|(all, before)| (all - before).max(0.0));
            [
                hop.host.clone(),
                hop.zone.clone(),
                hop.transport.clone(),
                ms(own),
                ms(hop.round_trip_ms),
            ]
        })?;
        if let Some(error) = &route.error {
            line(error)?;
        }
    }
    Ok(if route.error.is_some() { Exit::SomeNotOk } else { Exit::Ok })
}

/// Draws the zones as a tree. Each zone must come just before those below it.
fn draw(zones: &[ZoneInfo]) -> Vec<String> {
    let mut lines = Vec::new();
    // What the lines below each zone start with.
    let mut stems = HashMap::<&str, String>::new();
    for (at, zone) in zones.iter().enumerate() {
        let has_later_child =
            |name: Option<&str>| zones[at + 1..].iter().any(|it| it.parent.as_deref() == name);
        let above =
            zone.parent.as_deref().and_then(|it| stems.get(it)).cloned().unwrap_or_default();
        let (branch, stem) = match zone.parent.as_deref() {
            None => ("", ""),
            parent if has_later_child(parent) => ("├─ ", "│  "),
            _ => ("└─ ", "   "),
        };
        lines.push(format!("{above}{branch}{}", describe_zone(zone)));
        let inside = if has_later_child(Some(&zone.zone)) { "│  " } else { "   " };
        lines.extend(
            zone.relays.iter().map(|it| format!("{above}{stem}{inside}{}", describe_relay(it))),
        );
        stems.insert(&zone.zone, above + stem);
    }
    lines
}

fn describe_zone(
    ZoneInfo { zone, parent, border, bytes_per_second, hosts, online, relays }: &ZoneInfo,
) -> String {
    let is_cut_off = parent.is_some() && relays.iter().all(|it| it.state != RelayState::Online);
    let remarks = [
        Some(format!("{zone}: {online} of {hosts} online")),
        is_cut_off.then(|| "NO LIVE RELAY".into()),
        (border.dial == Dial::Down).then(|| "dialled down".into()),
        (border.transport == Transport::Tcp).then(|| "TCP only".into()),
        border.prefers_quic.then(|| "QUIC preferred".into()),
        border.proxy.as_ref().map(|proxy| format!("through {proxy}")),
        bytes_per_second.map(|rate| format!("at most {}/s", format_size(rate))),
    ];
    Vec::from_iter(remarks.into_iter().flatten()).join(", ")
}

fn describe_relay(RelayInfo { host, state, weight, links }: &RelayInfo) -> String {
    let state = match state {
        RelayState::Online => format!("{links} link{}", if *links == 1 { "" } else { "s" }),
        RelayState::Offline => "OFFLINE".into(),
        RelayState::NotEnrolled => "NOT ENROLLED".into(),
    };
    match weight {
        0 => format!("relay {host}: {state}, drained"),
        1 => format!("relay {host}: {state}"),
        _ => format!("relay {host}: {state}, weight {weight}"),
    }
}
