//! `covey endpoints`: where a workload's healthy instances are.

use std::collections::BTreeSet;
use std::time::Duration;

use covey_api::EndpointInfo;
use serde::Serialize;

use super::{RETRY_EVERY, describe_ports, name_of};
use crate::common::connect::ClientFlags;
use crate::common::output::Format;
use crate::exit::Exit;

const POLL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct EndpointsArgs {
    #[arg(value_parser = name_of)]
    name: String,
    /// Keep running, and print a line for each instance that comes up or goes down
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Change<'a> {
    event: &'static str,
    #[serde(flatten)]
    endpoint: &'a EndpointInfo,
}

pub(crate) async fn endpoints(
    flags: &ClientFlags,
    EndpointsArgs { name, watch, format }: EndpointsArgs,
) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    let mut latest = client.endpoints(&name, None, Duration::ZERO).await?;
    if !watch {
        let row = |it: &EndpointInfo| {
            [it.index.to_string(), it.host.clone(), it.ip.to_string(), describe_ports(&it.ports)]
        };
        return format
            .table(&latest.items, ["INDEX", "HOST", "IP", "PORTS"], row)
            .map(|()| Exit::Ok);
    }
    let mut known = BTreeSet::new();
    loop {
        let now = BTreeSet::from_iter(latest.items.iter().cloned());
        // A reader that applies each line as it comes is never left with fewer than it should have.
        for (event, endpoint) in now
            .difference(&known)
            .map(|it| ("up", it))
            .chain(known.difference(&now).map(|it| ("down", it)))
        {
            let EndpointInfo { index, host, ip, ports } = endpoint;
            format.print(
                &Change { event, endpoint },
                format_args!("{event} {index} {host} {ip} {}", describe_ports(ports)),
            )?;
        }
        known = now;
        // What feeds a load balancer must outlast the masters, however long they are away.
        match client.endpoints(&name, Some(&latest.tag), POLL).await {
            Ok(endpoints) => latest = endpoints,
            Err(error) if error.is_retryable() => tokio::time::sleep(RETRY_EVERY).await,
            Err(error) => return Err(error.into()),
        }
    }
}
