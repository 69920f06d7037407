//! What the master tells each host of its position in the relay tree.

use covey_hosts::with_port;
use covey_types::HostId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub const AUTHORIZATION_PURPOSE: &str = "covey relay 1";
/// The master's number in the tree. No host has it.
pub const MASTER: HostId = HostId(0);

/// Orders the configurations of the tree, also across a restore. It is sent and stored as a pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct TreeVersion {
    /// The fleet's epoch, which a restore raises.
    pub epoch: u64,
    /// The version of the topology.
    pub topology: u64,
}

impl From<(u64, u64)> for TreeVersion {
    fn from((epoch, topology): (u64, u64)) -> Self {
        Self { epoch, topology }
    }
}

impl From<TreeVersion> for (u64, u64) {
    fn from(version: TreeVersion) -> Self {
        (version.epoch, version.topology)
    }
}

/// Whom a host should link to. The host keeps this on disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UplinkConfig {
    pub zone: String,
    /// A hash of all else but the topology's version, so that a host hears only of a change. Never zero.
    pub digest: u32,
    /// The host accepts no [`RelayAuthorization`] that is older than this.
    #[serde(rename = "edition")]
    pub version: TreeVersion,
    pub upstreams: Vec<Upstream>,
    /// Present for a relay, whose link crosses its zone's border.
    pub border: Option<BorderRules>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    pub host: HostId,
    pub name: String,
    pub addresses: Vec<String>,
    /// An upstream with a weight of zero is a last resort.
    pub weight: u32,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct BorderRules {
    pub dial: Dial,
    pub transport: Transport,
    /// With `auto`: use QUIC wherever UDP gets through, also where TCP would be faster.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prefers_quic: bool,
    /// A SOCKS5 server, as `HOST:PORT`, for whichever end dials.
    pub proxy: Option<String>,
}

impl BorderRules {
    /// The zone's `transport` as a topology file has it, unless that is `auto`.
    pub fn chosen_transport(&self) -> Option<&'static str> {
        match self.transport {
            Transport::Tcp => Some("tcp"),
            Transport::Auto => self.prefers_quic.then_some("quic"),
        }
    }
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
    /// The zone has other relays that hosts can move to, so this one must send heartbeats often.
    pub has_siblings: bool,
    /// The relays below this one that wait to be dialled.
    pub children: Vec<Child>,
    /// For each relay or master across a capped border: the bytes a second that may be sent there.
    pub rates: Vec<(HostId, u64)>,
}

/// The master's signed statement that a host is a relay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayAuthorization {
    pub relay: HostId,
    #[serde(rename = "edition")]
    pub version: TreeVersion,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Child {
    pub name: String,
    /// Absent until the child has enrolled.
    pub host: Option<HostId>,
    pub addresses: Vec<String>,
    pub border: BorderRules,
}

/// The first message on a control link, by which a host chooses among relays.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayOffer {
    /// A signed [`RelayAuthorization`]. A master needs none.
    #[serde(rename = "appointment")]
    pub authorization: Option<ByteBuf>,
    /// Whether the sender has a route to the master.
    pub is_attached: bool,
    /// How many links the sender holds.
    pub load: u32,
    /// The fleet's epoch, from a master. A relay's epoch is in its authorization.
    pub epoch: Option<u64>,
}

/// Reads a SOCKS5 proxy's URL, and returns its `HOST:PORT`.
pub fn parse_proxy(url: &str) -> Result<String, String> {
    let address = url.strip_prefix("socks5://").or(url.strip_prefix("socks5h://"));
    let address = address.map(|address| address.trim_end_matches('/'));
    match address {
        // The default port of zero shows that the address gave none.
        Some(address) if with_port(address, 0).is_ok_and(|full| !full.ends_with(":0")) => {
            Ok(address.into())
        }
        _ => Err("a proxy is written socks5://HOST:PORT, with no user or password".into()),
    }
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
