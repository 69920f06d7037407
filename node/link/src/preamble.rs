//! The preamble: what a dialler sends before TLS, when its connection may be meant for another
//! daemon than the one that it has dialled.
//!
//! A preamble is plain text and proves nothing. It can lead only to the time of day, or to a TLS
//! handshake with a member of the fleet.

use std::io::{self, ErrorKind};
use std::time::Duration;

use covey_base::frame;
use covey_pki::Node;
use covey_types::Timestamp;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::time::timeout;

use crate::socket::Socket;

pub const ROUTE_TICKET_PURPOSE: &str = "covey route 1";
/// Room for a route ticket across the deepest topology.
pub(crate) const MAX_PREAMBLE_BYTES: usize = 48 << 10;
/// Longer than any hop waits to connect, so that the one that fails is the one that is named.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
pub(crate) const WRONG_PORT: &str = "that port serves something else, or a version that shares no protocol with this one; agents join a master's \
    --listen port or a relay's, and clients use a master's --api port";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(crate) enum Preamble {
    /// The connection is for the daemon that was dialled.
    Here,
    Border {
        is_parent: bool,
    },
    /// The connection is to carry one tunnel, beside a border that its dialler has.
    Parallel {
        /// The other end has asked for it, and will open that tunnel.
        is_call_back: bool,
    },
    /// On a border's stream: asks the end that dialled the border for a [`Self::Parallel`] connection.
    CallBack,
    /// The connection goes up the tree to a master, for a certificate.
    Enrol,
    /// The connection goes up the tree to a master's API. `via` is the agent that it came in by.
    Api {
        via: Option<Node>,
    },
    /// The connection follows a signed [`RouteTicket`], and has already passed the first `passed`
    /// hops.
    Tunnel {
        #[serde(rename = "permit")]
        ticket: ByteBuf,
        passed: usize,
        /// The tunnel is a further link of a transfer that one thread cannot keep up with.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_parallel: bool,
    },
    /// Asks for the time, and has a relay or a master open its UDP port.
    Probe,
    #[serde(other)]
    Unknown,
}

impl Preamble {
    /// For the first hop of a signed route.
    pub(crate) fn tunnel(ticket: &[u8], is_parallel: bool) -> Self {
        Self::Tunnel { ticket: ticket.to_vec().into(), passed: 0, is_parallel }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(crate) enum Answer {
    /// TLS may begin.
    Open,
    /// To [`Preamble::Border`]: this host needs a certificate, and will now ask for it over this socket.
    Enrolling,
    Probed {
        #[serde(rename = "unix_ms")]
        time: Timestamp,
        has_udp: bool,
    },
    Refused {
        reason: String,
    },
}

/// A master's permission to be carried along these hops, the last of which is the destination.
#[derive(Debug, Serialize, Deserialize)]
pub struct RouteTicket {
    pub hops: Vec<Hop>,
    #[serde(rename = "expires_ms")]
    pub expires_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hop {
    pub node: Node,
    pub name: String,
    /// The address that the previous hop dials, if it has no link to this one already.
    pub address: String,
}

impl Socket {
    /// Sends a preamble and reads the answer. A refusal is an error of the kind
    /// `ConnectionRefused`.
    pub(crate) async fn preamble(&mut self, preamble: &Preamble) -> io::Result<Answer> {
        self.is_tunnel |= !matches!(preamble, Preamble::Border { .. });
        frame::write(self, preamble).await?;
        let silent = |_| io::Error::new(ErrorKind::TimedOut, "no answer within 12s");
        match timeout(ANSWER_TIMEOUT, frame::read(self, MAX_PREAMBLE_BYTES))
            .await
            .map_err(silent)?
        {
            Ok(Answer::Refused { reason }) => {
                let plain = reason.replace(char::is_control, " ");
                Err(io::Error::new(ErrorKind::ConnectionRefused, plain))
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Err(io::Error::other(WRONG_PORT))
            }
            answer => answer,
        }
    }

    pub(crate) async fn open(
        address: &str,
        proxy: Option<&str>,
        preamble: &Preamble,
    ) -> io::Result<Self> {
        let mut socket = Self::connect(address, proxy).await?;
        socket.preamble(preamble).await.map(|_| socket)
    }
}
