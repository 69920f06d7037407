//! The messages to and from a transfer's endpoint (its source or sink) and its bridges.

use covey_chunking::PayloadDescriptor;
use covey_report::Outcome;
use covey_types::{CipherKey, HostId, JobId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// From the master to a transfer's [`covey_spec::Endpoint`] or bridge, which hears each again if it reconnects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[schemars(rename = "ToEnd")]
pub enum ToEndpoint {
    /// The first message to a client that is a push's source: what to encrypt the payload with, if anything.
    Begin { payload_key: Option<CipherKey> },
    /// Dial this host, and upload the payload to it.
    #[serde(rename = "feed")]
    UploadTo(Peer),
    /// Dial this relay's bridge, and upload what it asks for.
    #[serde(rename = "supply")]
    UploadToBridge(Peer),
    /// To a bridge: an uploader is about to dial it.
    Open { crosses_border: bool },
    /// Dial this host, and download its files.
    Collect { peer: Peer, ip: String, zone: String },
    /// This host has its result, or has been revoked.
    Forget { host: HostId },
    /// Every host has this many of the first pieces, so the source need hold them no longer.
    Delivered { pieces: u32 },
    /// Answers [`FromEndpoint::Produced`]: the stream may land.
    Finish,
    /// The job's limit for each direction has changed.
    SetRate { bytes_per_second: Option<u64> },
    /// The job is over.
    Stop,
    #[schemars(skip)]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[schemars(rename = "FromEnd")]
pub enum FromEndpoint {
    /// A source has listed its files.
    Ready {
        shape: PayloadDescriptor,
    },
    /// A stream has come to its end, and any command that made it has succeeded.
    Produced,
    /// A downloader could not be reached, or its link has ended, as it also does when it is complete.
    #[serde(rename = "taker_lost")]
    DownloaderLost {
        host: HostId,
        error: String,
    },
    /// A bridge could not be reached, or its link has ended.
    BridgeLost {
        host: HostId,
        error: String,
    },
    /// A bridge sends this each second.
    Alive,
    /// The job cannot succeed.
    Failed {
        error: String,
        /// The host's policy or password check refused the job.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_denial: bool,
    },
    Collected {
        host: HostId,
        outcome: Box<Outcome>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Peer {
    pub id: HostId,
    pub name: String,
    pub address: String,
    /// For a host in another zone: a signed route, which starts at the dialler's own daemon.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<u8>>")]
    pub route: Option<ByteBuf>,
}

impl Peer {
    /// Sets the address at which a route to another zone starts: that of the dialler's own agent or master.
    pub fn routed_from(self, own_address: &str) -> Self {
        if self.route.is_some() { Self { address: own_address.into(), ..self } } else { self }
    }
}

impl ToEndpoint {
    /// See [`Peer::routed_from`].
    pub fn routed_from(self, own_address: &str) -> Self {
        match self {
            Self::UploadTo(peer) => Self::UploadTo(peer.routed_from(own_address)),
            Self::UploadToBridge(peer) => Self::UploadToBridge(peer.routed_from(own_address)),
            Self::Collect { peer, ip, zone } => {
                Self::Collect { peer: peer.routed_from(own_address), ip, zone }
            }
            other => other,
        }
    }
}

/// The first message on a payload link, from whichever end dialled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum PayloadHello {
    /// The dialler wants pieces, and shows its signed [`crate::Ticket`].
    #[serde(rename = "take")]
    Download { job: JobId, ticket: ByteBuf },
    /// The dialler is the source that the job names, or else a bridge with a signed [`crate::BridgeTicket`].
    #[serde(rename = "feed")]
    Upload {
        job: JobId,
        #[serde(rename = "pass")]
        ticket: Option<ByteBuf>,
    },
    /// Like `Upload`, but the pieces are for the dialled relay's bridge, and not for that host's own copy.
    #[serde(rename = "supply")]
    UploadToBridge {
        job: JobId,
        #[serde(rename = "pass")]
        ticket: Option<ByteBuf>,
    },
    /// The dialler is the sink that the job names. The answer is a [`PayloadDescriptor`], or else an error.
    Collect { job: JobId },
    /// The dialler already has a link for this job, as its source, bridge or sink, and adds this one to it.
    Parallel { job: JobId },
    /// Like `Parallel`, for a link that began with `UploadToBridge`.
    ParallelToBridge { job: JobId },
    /// The dialler is the client of a shell, and shows its signed [`crate::Ticket`]. [`crate::TerminalMessage`]s follow.
    Terminal { job: JobId, ticket: ByteBuf },
}
