//! The messages on control links. Each role has a closed set, and none going up can create work.

use std::collections::BTreeMap;

use bytes::Bytes;
use covey_chunking::Shape;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::tree::{Duty, Offer, Place};
use crate::{HostId, JobId, Key, Mac, Outcome, Piece, Stream};

/// The largest frame that a host may send.
pub const MAX_UP_BYTES: usize = 64 << 10;
/// The largest frame that a host accepts.
pub const MAX_DOWN_BYTES: usize = 256 << 10;
/// What relays may add to a frame, in either direction.
pub const WRAPPING_BYTES: usize = 16 << 10;
/// The most hosts that one [`Down::For`] or [`Up::From`] names.
pub const MAX_FOLDED_HOSTS: usize = 1024;
/// No message nests nearly this deep, since what a relay wraps is bytes.
const MAX_DEPTH: usize = 32;

pub fn encode(message: &impl Serialize) -> Bytes {
    let mut bytes = Vec::new();
    ciborium::into_writer(message, &mut bytes).expect("writing to memory cannot fail");
    bytes.into()
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    ciborium::de::from_reader_with_recursion_limit(frame, MAX_DEPTH).ok()
}

/// From a master or relay to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum Down {
    /// The first message on a link.
    Offer(Offer),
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
    Elsewhere {
        address: String,
    },
    Heartbeat {
        now_ms: u64,
    },
    /// In place of a heartbeat, from a relay that has no way to the master.
    Adrift,
    /// The relay has found its way again, and the master needs another [`Up::Hello`].
    Greet,
    Place(Place),
    Duty(Duty),
    /// To a relay: an encoded [`Down`], to pass on to these hosts of its own.
    For {
        hosts: Vec<HostId>,
        frame: Bytes,
    },
    /// An encoded [`Down`], which no relay could have made.
    Vouched {
        frame: Bytes,
        mac: Mac,
    },
    /// Answers [`Up::Hello`]: say it again with this, to show that it is no recording.
    Prove {
        nonce: u64,
    },
    /// The one that sent this hello is a copy of another host.
    StandDown {
        life: Life,
    },
    /// The CA has changed. Get new credentials, at some moment within this time.
    Renew {
        within_ms: u64,
    },
    /// This host has been revoked: neither feed it, nor take from it.
    Shun {
        job: JobId,
        host: HostId,
    },
    /// To a relay: end this host's link.
    Evict {
        host: HostId,
    },
    Echo {
        id: u64,
    },
    /// An encoded [`crate::JobSpec`] and a signed [`crate::Grant`]. It may come more than once.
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
    Feeders {
        job: JobId,
        ticket: ByteBuf,
        feeders: Vec<Peer>,
    },
    /// Like [`Down::Start`], for the host that is a transfer's [`crate::End`]. It has no result.
    Serve {
        job: JobId,
        spec: ByteBuf,
        grant: ByteBuf,
    },
    End {
        job: JobId,
        order: ToEnd,
    },
    /// To a relay: with this signed [`crate::Pass`], stand in for the job's source.
    Bridge {
        job: JobId,
        pass: ByteBuf,
        order: ToEnd,
    },
    /// End the task, and report a result even if it never began.
    Cancel {
        job: JobId,
        /// A transfer's staged bytes are of no use to a later one.
        discard: bool,
    },
    /// Asks for output from the spool. [`Up::Chunk`] answers, in the order of asking.
    Read {
        id: u64,
        job: JobId,
        read: Read,
    },
    /// Answers [`Up::Want`], as soon as there is anything to give.
    Input {
        job: JobId,
        input: Input,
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
    Vouched {
        frame: Bytes,
        mac: Mac,
    },
    /// The last message under the old secret.
    Renewed {
        edition: u32,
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
    End {
        job: JobId,
        news: FromEnd,
    },
    Bridge {
        job: JobId,
        news: FromEnd,
    },
    /// Sent now and then, to keep what [`Up::Hello`] said fresh.
    Facts {
        contact: Contact,
        facts: BTreeMap<String, String>,
        mac: Mac,
    },
    /// A relay sends it with its facts.
    Load(Load),
    /// A running task's newest output, or only word of it. The rest waits for [`Down::Read`].
    Output {
        job: JobId,
        piece: Piece,
    },
    Chunk {
        id: u64,
        chunk: Chunk,
        mac: Mac,
    },
    /// Sent again on each new link until it is answered.
    Want {
        job: JobId,
        want: Want,
    },
    /// The host has refused a job that was altered, expired, replayed or not for it. The id is zero
    /// for a forged order.
    Alarm {
        job: JobId,
        reason: String,
    },
    /// An encoded [`crate::Extract`], signed with the host's key.
    Journal {
        id: u64,
        extract: ByteBuf,
        signature: ByteBuf,
    },
    /// This feeder is dead, slow or lying.
    Replace {
        job: JobId,
        feeder: HostId,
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
    /// It counts only inside [`Down::Vouched`]. Of the others, each is the relay's own, or is signed, or
    /// can do no more harm than its loss could; and many hosts can share one.
    pub fn needs_vouching(&self) -> bool {
        matches!(
            self,
            Self::Place(_)
                | Self::Duty(_)
                | Self::Prove { .. }
                | Self::Recorded { .. }
                | Self::Release { .. }
                | Self::Shun { .. }
                | Self::StandDown { .. }
                | Self::Seal { .. }
                | Self::Journal { .. }
                | Self::Feeders { .. }
                | Self::End { .. }
                | Self::Bridge { .. }
                | Self::Cancel { .. }
                | Self::Read { .. }
                | Self::Input { .. }
        )
    }
}

impl Up {
    /// It counts only inside [`Up::Vouched`].
    pub fn needs_vouching(&self) -> bool {
        matches!(
            self,
            Self::Result { .. }
                | Self::Want { .. }
                | Self::Output { .. }
                | Self::End { .. }
                | Self::Alarm { .. }
                | Self::Renewed { .. }
                | Self::Load(_)
        )
    }
}

/// How hard a relay has worked since it last said.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub over_ms: u64,
    /// The part of that in which its processor was busy.
    pub busy_ms: u64,
    pub open_files: u64,
    pub most_files: u64,
    /// The payload that it has sent to each relay or master across a border.
    pub sent_bytes: Vec<(HostId, u64)>,
}

/// One run of an agent, as of one of its hellos.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Life {
    /// Drawn when it starts.
    pub id: u64,
    pub hellos: u32,
    pub clock_ms: u64,
    /// From the last [`Down::Prove`].
    pub nonce: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub contact: Contact,
    pub facts: BTreeMap<String, String>,
    /// The jobs that this host is running or feeding, or has a result for.
    pub jobs: Vec<JobId>,
    /// The digest of the [`Place`] that it knows, or zero.
    pub place: u32,
    /// The address at which it has reached its relay, unless that is over a border.
    pub dialled: Option<String>,
    /// That of its credentials, and so of its secret.
    pub edition: u32,
    pub life: Life,
    pub mac: Mac,
}

impl Hello {
    pub const MAX_TEXT_BYTES: usize = 256;
    /// With the facts, these fit a frame.
    pub const MAX_JOBS: usize = 3000;

    /// Whether a fact or a label is small enough to keep, and safe to show.
    pub fn is_plain(text: &str) -> bool {
        text.len() <= Self::MAX_TEXT_BYTES && !text.contains(char::is_control)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    /// The number of a follower that a full spool should wait for.
    pub reader: Option<u64>,
    pub stream: Stream,
    pub offset: u64,
    pub length: u32,
}

impl Read {
    /// Leaves room in a frame of [`MAX_UP_BYTES`].
    pub const MAX_BYTES: u32 = 60 << 10;
    /// How many reads of one stream a reader may have unanswered.
    pub const MAX_AHEAD: u32 = 16;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Chunk {
    /// At least one byte, and fewer than were asked for only where a gap follows.
    Bytes(Bytes),
    /// The spool has nothing from the offset that was asked for up to `until`.
    Gone { until: u64, reason: String },
    /// Ask again later.
    Busy,
}

/// What a task takes from the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Supply {
    Script,
    Stdin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Want {
    pub supply: Supply,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    pub want: Want,
    pub bytes: Bytes,
    /// Present if nothing follows these bytes.
    pub end: Option<InputEnd>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputEnd {
    Whole,
    /// The rest will never come, for this reason.
    Cut(String),
}

/// From the master to a transfer's [`crate::End`] or bridge, which hears each again if it reconnects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum ToEnd {
    /// Dial this host and feed it.
    Feed(Peer),
    /// Dial this relay's bridge, and give it what it asks for.
    Supply(Peer),
    /// To a bridge: it is about to be supplied.
    Open { crosses_border: bool },
    /// Dial this host and take its files.
    Collect { peer: Peer, ip: String, zone: String },
    /// This host has its result, or has been revoked.
    Forget { host: HostId },
    /// The job is over.
    Stop,
    #[schemars(skip)]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum FromEnd {
    /// A source has listed its files.
    Ready {
        shape: Shape,
    },
    /// A taker could not be reached, or its link has ended, as it also does when it is complete.
    TakerLost {
        host: HostId,
        error: String,
    },
    /// The same for a bridge.
    BridgeLost {
        host: HostId,
        error: String,
    },
    /// A bridge says this each second.
    Alive,
    /// The job cannot succeed.
    Failed {
        error: String,
        /// It is the host that will not have it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_denial: bool,
    },
    Collected {
        host: HostId,
        outcome: Box<Outcome>,
    },
}

/// What the master remembers of a host while it is offline.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub version: String,
    /// Where peers dial it, as `HOST:PORT`.
    pub address: String,
    pub ips: Vec<String>,
}

impl Contact {
    pub const MAX_IPS: usize = 64;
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
    /// `door` is where the dialler reaches its own agent or master.
    pub fn starting_at(self, door: &str) -> Self {
        if self.route.is_some() { Self { address: door.into(), ..self } } else { self }
    }
}

impl ToEnd {
    /// See [`Peer::starting_at`].
    pub fn starting_at(self, door: &str) -> Self {
        match self {
            Self::Feed(peer) => Self::Feed(peer.starting_at(door)),
            Self::Supply(peer) => Self::Supply(peer.starting_at(door)),
            Self::Collect { peer, ip, zone } => {
                Self::Collect { peer: peer.starting_at(door), ip, zone }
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
    Take { job: JobId, ticket: ByteBuf },
    /// The dialler is the source that the job names, or else a bridge with a signed [`crate::Pass`].
    Feed { job: JobId, pass: Option<ByteBuf> },
    /// The same, but for the bridge that is dialled, and not for that host's own copy.
    Supply { job: JobId, pass: Option<ByteBuf> },
    /// The dialler is the sink that the job names. The answer is a [`Shape`], or else an error.
    Collect { job: JobId },
}

#[cfg(test)]
mod tests {
    use covey_chunking::{Builder, FilterRules, Item, Meta, Payload};

    use super::*;
    use crate::danger::{Action, Rule};
    use crate::tree::{Appointment, BorderRules, Child, Upstream};
    use crate::{
        Brief, Confided, End, Entry, Exec, Extract, Grant, Hidden, HostSecret, JobSpec, Limits,
        Pass, Placing, Program, Pull, Push, Runner, Script, Sealed, Share, Task, Ticket,
    };

    /// The value's bytes in hex, once they have been shown to read back the same.
    fn pinned<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(value: T) -> String {
        let mut bytes = Vec::new();
        ciborium::into_writer(&value, &mut bytes).unwrap();
        assert_eq!(ciborium::from_reader::<T, _>(&bytes[..]).unwrap(), value);
        data_encoding::HEXLOWER.encode(&bytes)
    }

    #[test]
    fn wire_bytes_are_pinned() {
        let (job, key, bytes) = (JobId(1), Key::new([9; 32]), || ByteBuf::from([1, 2]));
        let mut builder = Builder::default();
        builder
            .push(0, b"a", Meta::default(), Item::File { size_bytes: 5, extents: None })
            .unwrap();
        let shape = Payload::of(builder.finish().unwrap()).unwrap().0.shape().clone();
        let filter = FilterRules { matches: vec!["a".into()], exclude: vec!["b".into()] };
        let end = End { key, host: Some(HostId(1)), user: None };
        let spec = JobSpec {
            id: job,
            flow: None,
            created_ms: 2,
            utc_offset_seconds: -3,
            run_as: Some("u".into()),
            limit_ms: None,
            lost_after_ms: 4,
            sealed: Some(Sealed { password: true, secrets: ["A".into()].into() }),
            task: Task::Push(Push {
                from: end.clone(),
                source: "a".into(),
                filter: filter.clone(),
                shape: Some(shape.clone()),
                dest: "/srv/".into(),
                placing: Placing::default(),
                bytes_per_second: Some(1000),
                for_upgrade: false,
            }),
        };
        let peer = Peer { id: HostId(2), name: "h".into(), address: "h:1".into(), route: None };
        let runner = Runner::Interpreter { programs: vec!["sh".into()], argument: None };
        let script = Script { name: "a".into(), size_bytes: 1, blake3: key, runner };
        let exec = Task::Exec(Exec {
            program: Program::Script(script, vec!["b".into()]),
            cwd: Some("c".into()),
            env: [("K".into(), "V".into())].into(),
            ok_codes: vec![0],
            stdin: true,
            limits: Limits { millicpus: Some(500), ..Limits::default() },
            share: Share::among(1),
            rules: vec![Rule { name: "a".into(), pattern: Some("b".into()), action: Action::Warn }],
            allow_dangerous: true,
        });
        let (stream, some) = (Stream::Stderr, || Bytes::from_static(&[1, 2]));
        let want = Want { supply: Supply::Stdin, offset: 1 };
        let input = Input { want, bytes: some(), end: Some(InputEnd::Cut("why".into())) };
        let (host, addresses) = (HostId(2), || vec!["r:1".to_owned()]);
        let child = Child {
            name: "r".into(),
            host: Some(host),
            addresses: addresses(),
            border: BorderRules::default(),
        };
        let lines = [
            pinned(Grant::new(1, 2, &spec.encode(), &[HostId(3)])),
            pinned(spec),
            pinned(Ticket::new(1, job, key)),
            pinned(Down::Welcome { now_ms: 1 }),
            pinned(Down::Start { job, spec: bytes(), grant: bytes(), by_ms: Some(1) }),
            pinned(Down::Feeders { job, ticket: bytes(), feeders: vec![peer.clone()] }),
            pinned(Down::Cancel { job, discard: true }),
            pinned(Down::Recorded { job }),
            pinned(Down::Release { job }),
            pinned(Up::Hello(Hello::default())),
            pinned(Up::Progress { job, done_bytes: 1, total_bytes: 2 }),
            pinned(Up::Replace { job, feeder: HostId(2) }),
            pinned(Up::Starved { job, done_bytes: 1 }),
            pinned(Up::Result { job, outcome: Outcome::ok() }),
            pinned((Down::Renew { within_ms: 1 }, Up::Renewed { edition: 2 })),
            pinned(PayloadHello::Take { job, ticket: bytes() }),
            pinned(PayloadHello::Feed { job, pass: None }),
            pinned(exec),
            pinned(Task::Pull(Pull {
                source: "a".into(),
                filter,
                to: end,
                dest: "b".into(),
                bytes_per_second: None,
            })),
            pinned(Down::Serve { job, spec: bytes(), grant: bytes() }),
            pinned(Down::End {
                job,
                order: ToEnd::Collect { peer: peer.clone(), ip: "::1".into(), zone: "z".into() },
            }),
            pinned(Up::End { job, news: FromEnd::Ready { shape } }),
            pinned(Up::End {
                job,
                news: FromEnd::Collected { host: HostId(2), outcome: Outcome::ok().into() },
            }),
            pinned(PayloadHello::Collect { job }),
            pinned(Down::Read {
                id: 1,
                job,
                read: Read { reader: Some(2), stream, offset: 3, length: 4 },
            }),
            pinned(Down::Input { job, input }),
            pinned(Up::Facts { contact: Contact::default(), facts: BTreeMap::new(), mac: key }),
            pinned(Up::Output { job, piece: Piece { stream, offset: 1, bytes: some() } }),
            pinned(Up::Chunk { id: 1, chunk: Chunk::Bytes(some()), mac: key }),
            pinned(Up::Chunk {
                id: 1,
                chunk: Chunk::Gone { until: 2, reason: "why".into() },
                mac: key,
            }),
            pinned(Up::Want { job, want }),
            pinned(HostSecret(key).vouch_hello(host, Hello::default())),
            pinned(HostSecret(key).vouch_up(Up::Result { job, outcome: Outcome::ok() })),
            pinned(HostSecret(key).vouch_down(&Down::StandDown { life: Life::default() })),
            pinned([Down::Shun { job, host }, Down::Prove { nonce: 1 }]),
            pinned([Down::Seal { job, seal: bytes() }, Down::Sealed { job, body: bytes() }]),
            pinned(Confided {
                password: Some(Hidden("p".into())),
                secrets: [("A".into(), Hidden("s".into()))].into(),
            }),
            pinned((
                Down::Journal { id: 1, after: job },
                Up::Journal { id: 1, extract: bytes(), signature: bytes() },
            )),
            pinned(Extract {
                id: 1,
                host,
                horizon: job,
                entries: vec![Entry(job, true, Some(Brief::of(&Outcome::ok())))],
            }),
            pinned(Up::Alarm { job, reason: "why".into() }),
            pinned(Down::Offer(Offer {
                appointment: Some(bytes()),
                is_attached: true,
                load: 1,
                epoch: Some(1),
            })),
            pinned(Down::Elsewhere { address: "m:1".into() }),
            pinned(Down::Place(Place {
                upstreams: vec![Upstream {
                    host,
                    name: "r".into(),
                    addresses: addresses(),
                    weight: 1,
                }],
                border: Some(BorderRules::default()),
                ..Place::default()
            })),
            pinned(Down::Duty(Duty {
                appointment: bytes(),
                has_siblings: true,
                children: vec![child],
                rates: vec![(host, 1000)],
            })),
            pinned(Appointment { relay: host, edition: (1, 2) }),
            pinned([Down::Adrift, Down::Greet, Down::Evict { host }, Down::Echo { id: 1 }]),
            pinned(Down::For { hosts: vec![host], frame: some() }),
            pinned(Up::From { hosts: vec![host], key: Some(key), frame: some(), is_bulk: false }),
            pinned([Up::Left, Up::Echo { id: 1, has_quic: true }]),
            pinned(Pass {
                ticket: Ticket::new(1, job, key),
                source: key,
                piece_count: 3,
                listing_pieces: 1,
                piece_bytes: 1024,
            }),
            pinned(Down::Bridge {
                job,
                pass: bytes(),
                order: ToEnd::Open { crosses_border: true },
            }),
            pinned((ToEnd::Supply(peer), FromEnd::Alive)),
            pinned(Up::Bridge { job, news: FromEnd::BridgeLost { host, error: "why".into() } }),
            pinned(PayloadHello::Supply { job, pass: Some(bytes()) }),
        ];
        insta::assert_snapshot!(lines.join("\n"));
    }
}
