//! What this host reports about itself: its addresses and its facts.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::anyhow;
use covey_wire::{Contact, Hello};

/// How peers can reach this agent.
pub(crate) struct PeerAddress {
    listening: SocketAddr,
    advertised: Option<String>,
}

impl PeerAddress {
    pub(crate) fn new(listening: SocketAddr, advertise: Option<&str>) -> anyhow::Result<Self> {
        let advertised = advertise.map(|address| covey_hosts::with_port(address, listening.port()));
        let advertised = advertised.transpose().map_err(|error| anyhow!("--advertise: {error}"))?;
        Ok(Self { listening, advertised })
    }

    /// Where the agent reaches its own port.
    pub(crate) fn own(&self) -> String {
        covey_link::own_address(self.listening)
    }

    /// `local_ip` is this end of the link to the master: the best guess at where peers are too.
    pub(crate) fn contact(&self, local_ip: IpAddr) -> Contact {
        let listens_everywhere = self.listening.ip().is_unspecified();
        let other_ips = if listens_everywhere { covey_base::local_ips() } else { Vec::new() };
        let own_ip = if !listens_everywhere {
            self.listening.ip()
        } else if local_ip.is_loopback() {
            // A host that shares the master's machine may reach it by loopback, as no peer can.
            other_ips.first().copied().unwrap_or(local_ip)
        } else {
            local_ip
        };
        let address = match &self.advertised {
            Some(advertised) => advertised.clone(),
            None => SocketAddr::new(own_ip, self.listening.port()).to_string(),
        };
        let dialled_ip = address.parse().map_or(own_ip, |address: SocketAddr| address.ip());
        let mut ips = Vec::new();
        for ip in [dialled_ip, own_ip].into_iter().chain(other_ips).map(|ip| ip.to_string()) {
            if !ips.contains(&ip) && ips.len() < Contact::MAX_IPS {
                ips.push(ip);
            }
        }
        Contact { version: env!("CARGO_PKG_VERSION").into(), address, ips }
    }
}

pub(crate) fn read(contact: &Contact) -> BTreeMap<String, String> {
    let mut addresses = String::new();
    for ip in &contact.ips {
        if addresses.len() + ip.len() < Hello::MAX_TEXT_BYTES {
            addresses += &format!("{ip} ");
        }
    }
    let portable = [
        // The master turns this reading into the clock's skew.
        ("clock_ms", Some(covey_base::wall_time().as_ms().to_string())),
        ("os", Some(std::env::consts::OS.into())),
        ("cpus", std::thread::available_parallelism().ok().map(|cpus| cpus.to_string())),
        ("addresses", Some(addresses.trim_end().into())),
    ];
    let mut facts = BTreeMap::new();
    for (name, value) in portable.into_iter().chain(crate::os::facts()) {
        // The master would refuse a host for one fact that is not plain text.
        if let Some(value) = value.filter(|value| Hello::is_plain(value)) {
            facts.insert(name.into(), value);
        }
    }
    facts
}
