//! What a driver tells the core once, when it starts to lead.

use std::time::Duration;

use covey_hosts::MasterContact;
use covey_types::{HostId, Key, Timestamp};
use covey_wire::tree::RelayAuthorization;
use covey_wire::{BridgeTicket, Grant, Ticket};
use serde_bytes::ByteBuf;

/// Certificates are valid from a day before they are issued, so a clock that was this far ahead is harmless.
const CLOCK_SLACK: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub struct Config {
    /// This master's number, which is its Raft id.
    pub number: u32,
    pub name: String,
    pub contact: MasterContact,
    /// The public key that checks what [`Signer`] signs.
    pub key: Key,
    /// The lifetime of every daemon's certificate.
    pub certificate_lifetime: Duration,
    /// How long trouble must last to raise an alert.
    pub alert_after: Duration,
    /// Whether changes of alerts are queued for a webhook.
    pub has_webhook: bool,
    /// The source of the core's ids, nonces and random picks. It must be secret, and new for each lead.
    pub seed: [u8; 32],
}

impl Config {
    pub const DEFAULT_ALERT_AFTER: Duration = Duration::from_secs(60);
}

/// Signs with the master's key. Signing is a pure function of the key and the statement, but the key and
/// its certificate belong to the driver.
pub trait Signer: Send {
    /// Returns the signed envelope, as the statement's receiver expects it.
    fn sign(&self, statement: Statement<'_>) -> ByteBuf;
}

/// Everything that a master signs.
#[derive(Debug)]
pub enum Statement<'a> {
    Grant(&'a Grant),
    Ticket(&'a Ticket),
    BridgeTicket(&'a BridgeTicket),
    RelayAuthorization(&'a RelayAuthorization),
    /// Permission to be carried along these hops, the last of which is the destination.
    Route {
        hops: Vec<RouteHop>,
        expires_at: Timestamp,
    },
}

#[derive(Debug)]
pub struct RouteHop {
    pub host: HostId,
    pub name: String,
    /// The address that the previous hop dials, unless it has a link to this one already.
    pub address: String,
}

/// Whether a daemon's certificate was issued by a clock that has since been put back. Such a certificate
/// may not be valid yet, and would be renewed too late.
pub fn is_postdated(expires_at: Timestamp, lifetime: Duration, now: Timestamp) -> bool {
    expires_at > now + lifetime + CLOCK_SLACK
}
