//! What the master tells each host of its place in the tree.

use covey_hosts::with_port;
use covey_types::HostId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub const AUTHORIZATION_PURPOSE: &str = "covey relay 1";
/// The master's number in the tree. No host has it.
pub const MASTER: HostId = HostId(0);

/// The fleet's epoch, and the topology's version.
pub type TreeVersion = (u64, u64);

/// Whom a host should link to. It keeps this on disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UplinkConfig {
    pub zone: String,
    /// Names all the rest but the topology's version, so that a host hears only of a change. Never zero.
    pub digest: u32,
    /// No appointment that is older than this counts.
    #[serde(rename = "edition")]
    pub generation: TreeVersion,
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
pub struct RelayConfig {
    /// A signed [`RelayAuthorization`], to show to hosts.
    #[serde(rename = "appointment")]
    pub authorization: ByteBuf,
    /// Its hosts have somewhere else to go, so it must show often that it is alive.
    pub has_siblings: bool,
    /// The relays below it that wait to be dialled.
    pub children: Vec<Child>,
    /// For each relay or master across a capped border: the bytes a second that may be sent there.
    pub rates: Vec<(HostId, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayAuthorization {
    pub relay: HostId,
    #[serde(rename = "edition")]
    pub generation: TreeVersion,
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
pub struct RelayOffer {
    /// A master needs none.
    #[serde(rename = "appointment")]
    pub authorization: Option<ByteBuf>,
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
    let address = address
        .map(|it| it.trim_end_matches('/'))
        .filter(|it| with_port(it, 0).is_ok_and(|it| !it.ends_with(":0")));
    address
        .map(String::from)
        .ok_or("a proxy is written socks5://HOST:PORT, with no user or password".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_has_a_host_and_a_port() {
        for good in ["a.example:80", "10.0.0.1:80", "[::1]:80"] {
            assert_eq!(parse_proxy(&format!("socks5://{good}/")).as_deref(), Ok(good));
        }
        for bad in ["proxy", "::1", "proxy:0", "me@proxy:80", "10.0.1:80", ""] {
            assert!(parse_proxy(&format!("socks5://{bad}")).is_err(), "{bad}");
        }
    }
}
