//! The messages on control links. Each role has a closed set, and none going up can create work.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{HostId, JobId, Key, Outcome};

/// The largest frame that a host may send.
pub const MAX_UP_BYTES: usize = 64 << 10;
/// The largest frame that a host accepts.
pub const MAX_DOWN_BYTES: usize = 256 << 10;

/// From a master or relay to a host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum Down {
    /// Answers [`Up::Hello`].
    Welcome {
        zone: String,
    },
    /// Answers [`Up::Hello`], and ends the link.
    Refused {
        reason: String,
    },
    Heartbeat,
    /// An encoded [`crate::JobSpec`] and a signed [`crate::Grant`]. It may come more than once.
    Start {
        job: JobId,
        spec: ByteBuf,
        grant: ByteBuf,
    },
    /// More hosts to take pieces from, and the signed [`crate::Ticket`] to show them.
    Feeders {
        job: JobId,
        ticket: ByteBuf,
        feeders: Vec<Peer>,
    },
    /// End the task, and report a result even if it never began.
    Cancel {
        job: JobId,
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
    /// Sent while a task runs, also when nothing has changed: it shows that the task is alive.
    Progress {
        job: JobId,
        done_bytes: u64,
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub contact: Contact,
    pub facts: BTreeMap<String, String>,
    /// The jobs that this host is running or feeding.
    pub jobs: Vec<JobId>,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: HostId,
    pub name: String,
    pub address: String,
}

/// A new host's one request, on a link where only the master has a certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnrolRequest {
    pub secret: ByteBuf,
    pub name: String,
    pub key: Key,
    /// The key's signature over this TLS session, which shows that the host holds it.
    pub proof: ByteBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum EnrolReply {
    Enrolled { name: String, certificate: ByteBuf },
    Refused { reason: String },
}

/// The first message on a payload link, from whichever end dialled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum PayloadHello {
    /// The dialler wants pieces, and shows its signed [`crate::Ticket`].
    Take { job: JobId, ticket: ByteBuf },
    /// The dialler is the source that the job names.
    Feed { job: JobId },
}

#[cfg(test)]
mod tests {
    use covey_chunking::Layout;
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::{Grant, JobSpec, Push, SourceFile, Task, Ticket};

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
        let file = SourceFile {
            name: "a".into(),
            size_bytes: 5,
            mode: 0o644,
            modified_seconds: 6,
            modified_nanos: 7,
        };
        let layout = Layout::new(5, 1024).unwrap();
        let spec = JobSpec {
            id: job,
            created_ms: 2,
            utc_offset_seconds: -3,
            run_as: Some("u".into()),
            limit_ms: None,
            lost_after_ms: 4,
            task: Task::Push(Push { file, layout, dest: "/srv/".into(), source_key: key }),
        };
        let peer = Peer { id: HostId(2), name: "h".into(), address: "h:1".into() };
        let lines = [
            pinned(Grant::new(1, 2, &spec.encode(), &[HostId(3)])),
            pinned(spec),
            pinned(Ticket::new(1, job, key)),
            pinned(Down::Welcome { zone: "root".into() }),
            pinned(Down::Start { job, spec: bytes(), grant: bytes() }),
            pinned(Down::Feeders { job, ticket: bytes(), feeders: vec![peer] }),
            pinned(Down::Cancel { job }),
            pinned(Down::Recorded { job }),
            pinned(Down::Release { job }),
            pinned(Up::Hello(Hello::default())),
            pinned(Up::Progress { job, done_bytes: 1 }),
            pinned(Up::Replace { job, feeder: HostId(2) }),
            pinned(Up::Starved { job, done_bytes: 1 }),
            pinned(Up::Result { job, outcome: Outcome::ok() }),
            pinned(EnrolRequest { secret: bytes(), name: "h".into(), key, proof: bytes() }),
            pinned(EnrolReply::Enrolled { name: "h".into(), certificate: bytes() }),
            pinned(PayloadHello::Take { job, ticket: bytes() }),
            pinned(PayloadHello::Feed { job }),
        ];
        insta::assert_snapshot!(lines.join("\n"));
    }
}
