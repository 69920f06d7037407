//! What the master tells each host of its place in the tree.

use std::net::IpAddr;

use covey_hosts::check_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::HostId;

pub const APPOINTMENT_PURPOSE: &str = "covey relay 1";
/// The master's number in the tree. No host has it.
pub const MASTER: HostId = HostId(0);

/// The fleet's epoch, and the topology's version.
pub type Edition = (u64, u64);

/// Whom a host should link to. It keeps this on disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub zone: String,
    /// Names all the rest but the topology's version, so that a host hears only of a change. Never zero.
    pub digest: u32,
    /// No appointment that is older than this counts.
    pub edition: Edition,
    pub upstreams: Vec<Upstream>,
    /// Present for a relay, whose link crosses its zone's border.
    pub border: Option<BorderRules>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    pub host: HostId,
    pub name: String,
    pub addresses: Vec<String>,
    /// With zero it is a last resort.
    pub weight: u32,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct BorderRules {
    pub dial: Dial,
    pub transport: Transport,
    /// A SOCKS5 server, as `HOST:PORT`, for whichever end dials.
    pub proxy: Option<String>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Dial {
    #[default]
    Up,
    Down,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    #[default]
    Auto,
    Tcp,
}

/// What a relay is to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Duty {
    /// A signed [`Appointment`], to show to hosts.
    pub appointment: ByteBuf,
    /// Its hosts have somewhere else to go, so it must show often that it is alive.
    pub has_siblings: bool,
    /// The relays below it that wait to be dialled.
    pub children: Vec<Child>,
    /// For each relay or master across a capped border: the bytes a second that may be sent there.
    pub rates: Vec<(HostId, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Appointment {
    pub relay: HostId,
    pub edition: Edition,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Child {
    pub name: String,
    /// Absent until it has enrolled.
    pub host: Option<HostId>,
    pub addresses: Vec<String>,
    pub border: BorderRules,
}

/// The first message on a control link, by which a host chooses among relays.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// A master needs none.
    pub appointment: Option<ByteBuf>,
    /// It has a way to the master.
    pub is_attached: bool,
    /// How many links it holds.
    pub load: u32,
    /// A master's. A relay's is in its appointment.
    pub epoch: Option<u64>,
}

/// Gives the server's `HOST:PORT`.
pub fn parse_proxy(url: &str) -> Result<String, String> {
    let address = url.strip_prefix("socks5://").or(url.strip_prefix("socks5h://"));
    let address =
        address.map(|it| it.trim_end_matches('/')).filter(|it| check_address(it, true).is_ok());
    address
        .map(String::from)
        .ok_or("a proxy is written socks5://HOST:PORT, with no user or password".into())
}

pub fn check_address(text: &str, needs_port: bool) -> Result<(), String> {
    // As TLS has it: labels with no hyphen at either end, and the last not a number.
    let is_label = |it: &str| (1..=63).contains(&it.len()) && it.trim_matches('-') == it;
    let is_name = |host: &str| {
        let mut labels = host.strip_suffix('.').unwrap_or(host).rsplit('.');
        let is_number = labels.clone().take(1).all(|it| it.bytes().all(|it| it.is_ascii_digit()));
        check_name("", host).is_ok() && labels.all(is_label) && !is_number
    };
    let is_host =
        |host: &str| is_name(host) || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let with_port = text.parse::<std::net::SocketAddr>().is_ok()
        || text
            .split_once(':')
            .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
    (with_port || (!needs_port && is_host(text)))
        .then_some(())
        .ok_or(format!("{text:?} is not an address like HOST:PORT"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_one_that_can_be_dialled() {
        for good in ["relay1", "a.example:80", "10.0.0.1:80", "::1", "[::1]", "[::1]:80"] {
            assert_eq!(check_address(good, false), Ok(()));
        }
        for bad in ["10.0.0.256", "10.0.1:80", "a..b", "a-.b", "a:http", ""] {
            assert!(check_address(bad, false).is_err(), "{bad}");
        }
        assert!(check_address("relay1", true).is_err());
    }
}
