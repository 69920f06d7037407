//! Every message, by its direction.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_report::{Outcome, OutputChunk};
use covey_types::{HostId, JobId, Key};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::tree::{RelayConfig, RelayOffer, UplinkConfig};
use crate::{
    Contact, FromEndpoint, Hello, Incarnation, InputChunk, InputRequest, Mac, Peer, ReadReply,
    ReadRequest, RelayLoad, ToEndpoint,
};

/// From a master or relay to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum Down {
    /// The first message on a link.
    Offer(RelayOffer),
    /// Answers [`Up::Hello`].
    Welcome {
        /// The sender's own steady clock.
        now_ms: u64,
    },
    /// Answers [`Up::Hello`], and ends the link.
    Refused {
        reason: String,
    },
    /// In place of an offer, from a master that does not lead.
    #[serde(rename = "elsewhere")]
    Redirect {
        address: String,
    },
    Heartbeat {
        now_ms: u64,
    },
    /// In place of a heartbeat, from a relay that has no way to the master.
    #[serde(rename = "adrift")]
    UpstreamLost,
    /// The relay has found its way again, and the master needs another [`Up::Hello`].
    #[serde(rename = "greet")]
    Resync,
    #[serde(rename = "place")]
    UplinkConfig(UplinkConfig),
    #[serde(rename = "duty")]
    RelayConfig(RelayConfig),
    /// To a relay: an encoded [`Down`], to pass on to these hosts of its own.
    For {
        hosts: Vec<HostId>,
        frame: Bytes,
    },
    /// An encoded [`Down`], which no relay could have made.
    #[serde(rename = "vouched")]
    Authenticated {
        frame: Bytes,
        mac: Mac,
    },
    /// Answers [`Up::Hello`]: say it again with this, to show that it is no recording.
    #[serde(rename = "prove")]
    Challenge {
        nonce: u64,
    },
    /// The one that sent this hello is a copy of another host.
    #[serde(rename = "stand_down")]
    Fence {
        #[serde(rename = "life")]
        incarnation: Incarnation,
    },
    /// The CA has changed. Get new credentials, at some moment within this time.
    Renew {
        within_ms: u64,
    },
    /// This host has been revoked: neither feed it, nor take from it.
    #[serde(rename = "shun")]
    BanPeer {
        job: JobId,
        host: HostId,
    },
    /// To a relay: end this host's link.
    #[serde(rename = "evict")]
    Disconnect {
        host: HostId,
    },
    Echo {
        id: u64,
    },
    /// An encoded [`covey_spec::JobSpec`] and a signed [`crate::Grant`]. It may come more than once.
    Start {
        job: JobId,
        spec: ByteBuf,
        grant: ByteBuf,
        /// By the sender's clock, when it becomes too late to start.
        by_ms: Option<u64>,
    },
    /// Comes before the grant of a job that has secrets, and opens the [`Down::Sealed`] after it.
    Seal {
        job: JobId,
        seal: ByteBuf,
    },
    Sealed {
        job: JobId,
        body: ByteBuf,
    },
    /// Asks for a page of the journal.
    Journal {
        id: u64,
        after: JobId,
    },
    /// More hosts to take pieces from, and the signed [`crate::Ticket`] to show them.
    #[serde(rename = "feeders")]
    Uploaders {
        job: JobId,
        ticket: ByteBuf,
        #[serde(rename = "feeders")]
        uploaders: Vec<Peer>,
    },
    /// Like [`Down::Start`], for the host that is a transfer's [`covey_spec::Endpoint`]. It has no result.
    #[serde(rename = "serve")]
    StartEndpoint {
        job: JobId,
        spec: ByteBuf,
        grant: ByteBuf,
    },
    #[serde(rename = "end")]
    Endpoint {
        job: JobId,
        order: ToEndpoint,
    },
    /// To a relay: with this signed [`crate::BridgeTicket`], stand in for the job's source.
    Bridge {
        job: JobId,
        pass: ByteBuf,
        order: ToEndpoint,
    },
    /// End the task, and report a result even if it never began.
    Cancel {
        job: JobId,
        /// A transfer's staged bytes are of no use to a later one.
        discard: bool,
    },
    /// Asks for output from the spool. [`Up::ReadReply`] answers, in the order of asking.
    Read {
        id: u64,
        job: JobId,
        read: ReadRequest,
    },
    /// Answers [`Up::InputRequest`], as soon as there is anything to give.
    Input {
        job: JobId,
        input: InputChunk,
    },
    /// Answers [`Up::Stalled`].
    Delivered {
        job: JobId,
        /// How much of this host's stdout and stderr the job's slowest client has been sent.
        /// Absent if no client is attached or expected, so that the task need wait for no one.
        offsets: Option<[u64; 2]>,
    },
    /// The result is durable, and need not be sent again.
    Recorded {
        job: JobId,
    },
    /// The job is over on every host: stop feeding others.
    Release {
        job: JobId,
    },
    /// From a newer version, and ignored.
    #[serde(other)]
    Unknown,
}

/// From a host to its master or relay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum Up {
    /// The first message on a link.
    Hello(Hello),
    Heartbeat,
    /// From a relay: an encoded [`Up`], which each of these hosts of its own has sent.
    From {
        hosts: Vec<HostId>,
        /// With a hello, the key of the host's link.
        key: Option<Key>,
        frame: Bytes,
        /// It can wait behind all other messages.
        is_bulk: bool,
    },
    /// An encoded [`Up`], which no relay could have made.
    #[serde(rename = "vouched")]
    Authenticated {
        frame: Bytes,
        mac: Mac,
    },
    /// The last message under the old secret.
    Renewed {
        #[serde(rename = "edition")]
        generation: u32,
    },
    /// What a relay says for a host whose link has ended.
    Left,
    Echo {
        id: u64,
        /// This host's border has QUIC.
        has_quic: bool,
    },
    /// Sent while a task runs, also when nothing has changed: it shows that the task is alive.
    Progress {
        job: JobId,
        done_bytes: u64,
        total_bytes: u64,
    },
    #[serde(rename = "end")]
    Endpoint {
        job: JobId,
        news: FromEndpoint,
    },
    Bridge {
        job: JobId,
        news: FromEndpoint,
    },
    /// Sent now and then, to keep what [`Up::Hello`] said fresh.
    Facts {
        contact: Contact,
        facts: BTreeMap<String, String>,
        mac: Mac,
    },
    /// A relay sends it with its facts.
    Load(RelayLoad),
    /// A running task's newest output, or only word of it. The rest waits for [`Down::Read`].
    Output {
        job: JobId,
        piece: OutputChunk,
    },
    #[serde(rename = "chunk")]
    ReadReply {
        id: u64,
        chunk: ReadReply,
        mac: Mac,
    },
    /// Sent again on each new link until it is answered.
    #[serde(rename = "want")]
    InputRequest {
        job: JobId,
        want: InputRequest,
    },
    /// A task's spool has no room, unless it drops output that a client may need. Repeated for as long as that lasts.
    Stalled {
        job: JobId,
    },
    /// The host has refused a job that was altered, expired, replayed or not for it. The id is zero
    /// for a forged order.
    Alarm {
        job: JobId,
        reason: String,
    },
    /// An encoded [`crate::JournalPage`], signed with the host's key.
    Journal {
        id: u64,
        extract: ByteBuf,
        signature: ByteBuf,
    },
    /// This uploader is dead, slow or lying.
    #[serde(rename = "replace")]
    ReplaceUploader {
        job: JobId,
        #[serde(rename = "feeder")]
        uploader: HostId,
    },
    /// No pieces are arriving.
    Starved {
        job: JobId,
        done_bytes: u64,
    },
    /// Sent again on each new link until it is [`Down::Recorded`].
    Result {
        job: JobId,
        outcome: Outcome,
    },
    /// From a newer version, and ignored.
    #[serde(other)]
    Unknown,
}

impl Down {
    /// It counts only inside [`Down::Authenticated`]. Of the others, each is the relay's own, or is signed, or
    /// can do no more harm than its loss could; and many hosts can share one.
    pub fn needs_mac(&self) -> bool {
        matches!(
            self,
            Self::UplinkConfig(_)
                | Self::RelayConfig(_)
                | Self::Challenge { .. }
                | Self::Recorded { .. }
                | Self::Release { .. }
                | Self::BanPeer { .. }
                | Self::Fence { .. }
                | Self::Seal { .. }
                | Self::Journal { .. }
                | Self::Uploaders { .. }
                | Self::Endpoint { .. }
                | Self::Bridge { .. }
                | Self::Cancel { .. }
                | Self::Read { .. }
                | Self::Input { .. }
                | Self::Delivered { .. }
        )
    }
}

impl Up {
    /// It counts only inside [`Up::Authenticated`].
    pub fn needs_mac(&self) -> bool {
        matches!(
            self,
            Self::Result { .. }
                | Self::InputRequest { .. }
                | Self::Stalled { .. }
                | Self::Output { .. }
                | Self::Endpoint { .. }
                | Self::Alarm { .. }
                | Self::Renewed { .. }
                | Self::Load(_)
        )
    }
}
