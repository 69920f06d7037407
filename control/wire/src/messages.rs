//! Every message on a control link, by its direction.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_report::{Outcome, OutputChunk};
use covey_types::{CipherKey, HostId, JobId, Key, Tag};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::tree::{RelayConfig, RelayOffer, UplinkConfig};
use crate::workloads::{FromWorkloads, ToWorkloads};
use crate::{
    Contact, FromEndpoint, FromStore, Hello, Incarnation, InputChunk, InputRequest, Mac, Peer,
    ReadReply, ReadRequest, RelayLoad, ToEndpoint, ToStore,
};

/// From a master or relay to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum Down {
    /// The first message on a link.
    Offer(RelayOffer),
    /// Answers [`Up::Hello`].
    Welcome {
        /// A reading of the sender's steady clock, which means something only beside its other readings.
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
        /// A reading of the sender's steady clock.
        now_ms: u64,
    },
    /// In place of a heartbeat, from a relay that has no route to the master.
    #[serde(rename = "adrift")]
    UpstreamLost,
    /// The relay has a route to the master again, and the master needs another [`Up::Hello`].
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
    /// An encoded [`Down`], with a MAC under the host's secret, which no relay has.
    #[serde(rename = "vouched")]
    Authenticated {
        frame: Bytes,
        mac: Mac,
    },
    /// An encoded [`Down`], encrypted under the host's secret.
    Encrypted {
        frame: Bytes,
        tag: Tag,
    },
    /// Answers [`Up::Hello`]: send the hello again with this nonce, to show that it is not a replay.
    #[serde(rename = "prove")]
    Challenge {
        nonce: u64,
    },
    /// The agent that sent this hello is a clone of another host, and must fall silent.
    #[serde(rename = "stand_down")]
    Fence {
        #[serde(rename = "life")]
        incarnation: Incarnation,
    },
    /// The CA has changed. Get new credentials, at some moment within this time.
    Renew {
        within_ms: u64,
    },
    /// This host has been revoked: neither upload to it, nor download from it.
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
    /// An encoded [`covey_spec::JobSpec`] and a signed [`crate::Grant`]. The same start may come more than once.
    Start {
        job: JobId,
        spec: ByteBuf,
        grant: ByteBuf,
        /// When it becomes too late to start, by the sender's steady clock.
        by_ms: Option<u64>,
    },
    /// The key to the [`Down::EncryptedStart`] that comes next.
    ContentKey {
        job: JobId,
        key: CipherKey,
        /// The host's labels, for its task's variables.
        labels: BTreeMap<String, String>,
        /// The values of the stored secrets that the job names.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        secrets: BTreeMap<String, covey_spec::SecretString>,
    },
    /// An encoded [`Down::Start`] or [`Down::StartEndpoint`], encrypted under the job's content key, so that many
    /// hosts can share the message.
    EncryptedStart {
        job: JobId,
        frame: Bytes,
        tag: Tag,
    },
    /// The key to a job's [`Down::Sealed`] secrets, sealed to this host. Both come just before the grant.
    Seal {
        job: JobId,
        seal: ByteBuf,
    },
    /// A job's encrypted secrets, which are the same for all of its hosts.
    Sealed {
        job: JobId,
        body: ByteBuf,
    },
    /// Asks for a page of the journal.
    Journal {
        id: u64,
        after: JobId,
    },
    /// More hosts to download pieces from, and the signed [`crate::Ticket`] to show them.
    #[serde(rename = "feeders")]
    Uploaders {
        job: JobId,
        ticket: ByteBuf,
        #[serde(rename = "feeders")]
        uploaders: Vec<Peer>,
    },
    /// Like [`Down::Start`], for the host that is a transfer's [`covey_spec::Endpoint`]. An endpoint has no result.
    #[serde(rename = "serve")]
    StartEndpoint {
        job: JobId,
        spec: ByteBuf,
        grant: ByteBuf,
    },
    #[serde(rename = "end")]
    Endpoint {
        job: JobId,
        #[serde(rename = "order")]
        message: ToEndpoint,
    },
    /// To a relay: with this signed [`crate::BridgeTicket`], stand in for the job's source.
    Bridge {
        job: JobId,
        #[serde(rename = "pass")]
        ticket: ByteBuf,
        #[serde(rename = "order")]
        message: ToEndpoint,
    },
    Store {
        message: Box<ToStore>,
    },
    Workloads {
        message: Box<ToWorkloads>,
    },
    /// End the job, and report a result even if it never began.
    Cancel {
        job: JobId,
        /// Whether to remove a transfer's staged bytes, which no later transfer can use.
        discard: bool,
    },
    /// A running transfer has a new limit for each direction.
    SetRate {
        job: JobId,
        bytes_per_second: Option<u64>,
    },
    /// Asks for output from the spool. [`Up::ReadReply`] answers, in the order of asking.
    Read {
        id: u64,
        job: JobId,
        #[serde(rename = "read")]
        request: ReadRequest,
    },
    /// Answers [`Up::InputRequest`], as soon as there is anything to give.
    Input {
        job: JobId,
        #[serde(rename = "input")]
        chunk: InputChunk,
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
    /// The job is over on every host: stop uploading to others.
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
    Hello(Box<Hello>),
    Heartbeat,
    /// From a relay: an encoded [`Up`], which each of these hosts of its own has sent.
    From {
        hosts: Vec<HostId>,
        /// With a hello, the key of the host's link.
        key: Option<Key>,
        frame: Bytes,
        /// Whether the frame can wait behind all other messages.
        is_bulk: bool,
    },
    /// An encoded [`Up`], with a MAC under the host's secret, which no relay has.
    #[serde(rename = "vouched")]
    Authenticated {
        frame: Bytes,
        mac: Mac,
    },
    /// An encoded [`Up`], encrypted under the host's secret.
    Encrypted {
        frame: Bytes,
        tag: Tag,
    },
    /// The host has new credentials. This is its last message under the old secret.
    Renewed {
        #[serde(rename = "edition")]
        generation: u32,
    },
    /// What a relay says for a host whose link has ended.
    Left,
    Echo {
        id: u64,
        /// Whether this host's border uses QUIC.
        has_quic: bool,
    },
    /// Sent while a task runs, also when nothing has changed: it shows that the task is alive.
    Progress {
        job: JobId,
        done_bytes: u64,
        total_bytes: u64,
    },
    /// In a push with a window: the host has this many of the first pieces.
    Stored {
        job: JobId,
        pieces: u32,
    },
    #[serde(rename = "end")]
    Endpoint {
        job: JobId,
        #[serde(rename = "news")]
        message: FromEndpoint,
    },
    Bridge {
        job: JobId,
        #[serde(rename = "news")]
        message: FromEndpoint,
    },
    /// Sent now and then, to keep what [`Up::Hello`] said fresh.
    Facts {
        contact: Contact,
        facts: BTreeMap<String, String>,
        mac: Mac,
    },
    /// A relay sends its load along with its facts.
    Load(RelayLoad),
    /// A running task's newest output, or only its new size. The rest waits for [`Down::Read`].
    Output {
        job: JobId,
        #[serde(rename = "piece")]
        chunk: OutputChunk,
    },
    #[serde(rename = "chunk")]
    ReadReply {
        id: u64,
        #[serde(rename = "chunk")]
        reply: ReadReply,
        mac: Mac,
        /// The reply's bytes are encrypted under the host's secret, and `mac` is their tag. A relay must see what
        /// kind of message this is, to let others go first.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_encrypted: bool,
    },
    /// Sent again on each new link until it is answered.
    #[serde(rename = "want")]
    InputRequest {
        job: JobId,
        #[serde(rename = "want")]
        request: InputRequest,
    },
    /// A task's spool has no room, unless it drops output that a client may need. Repeated for as long as that lasts.
    Stalled {
        job: JobId,
    },
    /// The host has refused a job that was altered, expired, replayed or not for it. The id is zero
    /// for a forged message.
    Alarm {
        job: JobId,
        reason: String,
    },
    /// An encoded [`crate::JournalPage`], signed with the host's key.
    Journal {
        id: u64,
        #[serde(rename = "extract")]
        page: ByteBuf,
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
        outcome: Box<Outcome>,
    },
    /// It is always encrypted.
    Store {
        message: Box<FromStore>,
    },
    /// It is always encrypted.
    Workloads {
        message: Box<FromWorkloads>,
    },
    /// From a newer version, and ignored.
    #[serde(other)]
    Unknown,
}

impl From<ToStore> for Down {
    fn from(message: ToStore) -> Self {
        Self::Store { message: message.into() }
    }
}

impl From<ToWorkloads> for Down {
    fn from(message: ToWorkloads) -> Self {
        Self::Workloads { message: message.into() }
    }
}

impl From<FromWorkloads> for Up {
    fn from(message: FromWorkloads) -> Self {
        Self::Workloads { message: message.into() }
    }
}

impl Down {
    /// Whether this message has something of a job's that no relay may read.
    pub fn is_confidential(&self) -> bool {
        matches!(
            self,
            Self::ContentKey { .. }
                | Self::Input { .. }
                | Self::Endpoint { .. }
                | Self::Store { .. }
                | Self::Workloads { .. }
        )
    }

    /// Whether a host obeys this message only inside [`Down::Authenticated`]. A message without a MAC can
    /// be coalesced for many hosts, but any relay on the way can forge it.
    pub fn needs_mac(&self) -> bool {
        match self {
            Self::UplinkConfig(_)
            | Self::RelayConfig(_)
            | Self::Challenge { .. }
            | Self::Fence { .. }
            | Self::BanPeer { .. }
            | Self::Seal { .. }
            | Self::ContentKey { .. }
            | Self::Journal { .. }
            | Self::Uploaders { .. }
            | Self::Endpoint { .. }
            | Self::Bridge { .. }
            | Self::Cancel { .. }
            | Self::SetRate { .. }
            | Self::Store { .. }
            | Self::Workloads { .. }
            | Self::Read { .. }
            | Self::Input { .. }
            | Self::Delivered { .. }
            | Self::Recorded { .. }
            | Self::Release { .. } => true,
            // The state of one link. The relay at its other end could as well close it or hold it up.
            Self::Offer(_)
            | Self::Welcome { .. }
            | Self::Refused { .. }
            | Self::Redirect { .. }
            | Self::Heartbeat { .. }
            | Self::UpstreamLost
            | Self::Resync
            | Self::Disconnect { .. } => false,
            // Envelopes, whose contents are checked in their turn.
            Self::For { .. }
            | Self::Authenticated { .. }
            | Self::Encrypted { .. }
            | Self::EncryptedStart { .. } => false,
            // The grant is signed, and names the spec by its hash.
            Self::Start { .. } | Self::StartEndpoint { .. } => false,
            // Only the key in an authenticated `Seal` opens the body, and only for the granted spec.
            Self::Sealed { .. } => false,
            // A needless renewal or echo costs a round trip, and changes no job.
            Self::Renew { .. } | Self::Echo { .. } => false,
            // An unknown message is ignored.
            Self::Unknown => false,
        }
    }
}

impl Up {
    /// A reply that has yet to get its MAC.
    pub fn read_reply(id: u64, reply: ReadReply) -> Self {
        Self::ReadReply { id, reply, mac: Mac::default(), is_encrypted: false }
    }

    /// Whether this message has something of a job's that no relay may read.
    pub fn is_confidential(&self) -> bool {
        match self {
            // A ping's answer has nothing to hide, and a master may take a million at once.
            Self::Result { outcome, .. } => **outcome != Outcome::ok(),
            Self::Output { .. }
            | Self::Endpoint { .. }
            | Self::Alarm { .. }
            | Self::Store { .. }
            | Self::Workloads { .. }
            | Self::Journal { .. } => true,
            _ => false,
        }
    }

    /// Whether the master believes this message only inside [`Up::Authenticated`].
    pub fn needs_mac(&self) -> bool {
        match self {
            Self::Renewed { .. }
            | Self::Endpoint { .. }
            | Self::Load(_)
            | Self::Output { .. }
            | Self::InputRequest { .. }
            | Self::Stalled { .. }
            | Self::Stored { .. }
            | Self::Store { .. }
            | Self::Workloads { .. }
            | Self::Alarm { .. }
            | Self::Result { .. } => true,
            // Relays read these messages, so each has a MAC in a field of its own instead of an envelope.
            Self::Hello(_) | Self::Facts { .. } | Self::ReadReply { .. } => false,
            // The page is signed with the host's key.
            Self::Journal { .. } => false,
            // Envelopes, whose contents are checked in their turn.
            Self::From { .. } | Self::Authenticated { .. } | Self::Encrypted { .. } => false,
            // The state of a link, which is the relay's to report.
            Self::Heartbeat | Self::Left | Self::Echo { .. } => false,
            // Hints about a running job. A forged one can delay or fail the job, as a relay that drops
            // messages can, but it cannot start work or make a result `ok`.
            Self::Progress { .. }
            | Self::Bridge { .. }
            | Self::ReplaceUploader { .. }
            | Self::Starved { .. } => false,
            // An unknown message is ignored.
            Self::Unknown => false,
        }
    }
}
