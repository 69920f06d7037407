//! What this host says of itself.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::anyhow;
use covey_wire::{Contact, Hello};

/// How peers can reach this agent.
pub(crate) struct Reach {
    listening: SocketAddr,
    advertised: Option<String>,
    /// Where the agent reaches its own port, at which its routes to other zones start.
    pub(crate) door: String,
}

impl Reach {
    pub(crate) fn new(listening: SocketAddr, advertise: Option<&str>) -> anyhow::Result<Self> {
        let advertised = advertise.map(|address| covey_hosts::with_port(address, listening.port()));
        let advertised = advertised.transpose().map_err(|error| anyhow!("--advertise: {error}"))?;
        Ok(Self { listening, advertised, door: covey_link::own_address(listening) })
    }

    /// `outbound` is this end of the link to the master: the best guess at where peers are too.
    pub(crate) fn contact(&self, outbound: IpAddr) -> Contact {
        let everywhere = self.listening.ip().is_unspecified();
        let others = if everywhere { covey_base::local_ips() } else { Vec::new() };
        let own = match everywhere {
            // A host that shares the master's machine may reach it by loopback, as no peer can.
            true if outbound.is_loopback() => others.first().copied().unwrap_or(outbound),
            true => outbound,
            false => self.listening.ip(),
        };
        let address = self.advertised.clone();
        let address =
            address.unwrap_or_else(|| SocketAddr::new(own, self.listening.port()).to_string());
        let dialled = address.parse().map_or(own, |address: SocketAddr| address.ip());
        let mut ips = Vec::new();
        for ip in [dialled, own].into_iter().chain(others).map(|ip| ip.to_string()) {
            if !ips.contains(&ip) && ips.len() < Contact::MAX_IPS {
                ips.push(ip);
            }
        }
        Contact { version: env!("CARGO_PKG_VERSION").into(), address, ips }
    }
}

pub(crate) fn facts(contact: &Contact) -> BTreeMap<String, String> {
    let mut addresses = String::new();
    for ip in &contact.ips {
        if addresses.len() + ip.len() < Hello::MAX_TEXT_BYTES {
            addresses += &format!("{ip} ");
        }
    }
    let cpus = std::thread::available_parallelism().ok().map(|cpus| cpus.to_string());
    let os = Some(std::env::consts::OS.into());
    // The master turns this into the clock's skew.
    let clock = ("clock_ms", Some(covey_base::unix_ms().to_string()));
    let own = [clock, ("os", os), ("cpus", cpus), ("addresses", Some(addresses.trim_end().into()))];
    // The master would refuse a host for one fact that is not plain text.
    let plain = |(key, value): (&str, Option<String>)| {
        Some((key.into(), value.filter(|it| Hello::is_plain(it))?))
    };
    own.into_iter().chain(crate::os::facts()).filter_map(plain).collect()
}
