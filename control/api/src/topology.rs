//! The bodies of requests and responses about the topology.

use covey_wire::tree::BorderRules;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TopologyRequest {
    /// The whole topology file.
    pub text: String,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    /// The version that is now in force.
    pub version: u64,
    pub changes: Vec<String>,
    /// The online hosts that the topology puts in another zone, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved: Option<String>,
    /// The set of relays that no host has enrolled as.
    pub not_enrolled: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TopologyInfo {
    pub version: u64,
    pub text: String,
    /// The root first, and each zone just before those below it.
    pub zones: Vec<ZoneInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ZoneInfo {
    pub zone: String,
    pub parent: Option<String>,
    #[serde(flatten)]
    pub border: BorderRules,
    pub bytes_per_second: Option<u64>,
    /// How many hosts have enrolled in the zone, its relays included.
    pub hosts: usize,
    pub online: usize,
    pub relays: Vec<RelayInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RelayInfo {
    pub host: String,
    pub state: RelayState,
    pub weight: u32,
    /// How many hosts and relays are linked to this relay.
    pub links: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RelayState {
    Online,
    Offline,
    NotEnrolled,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RouteInfo {
    pub master: String,
    pub hops: Vec<Hop>,
    /// Why the hops do not reach the host.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Hop {
    pub host: String,
    pub zone: String,
    /// What carries payload to this host from the hop before: `tcp` or `quic`.
    pub transport: String,
    /// The round trip from the master, through every hop before this one.
    pub round_trip_ms: Option<f64>,
}
