//! The messages between an agent and a supervisor. A supervisor may be older than its agent.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use covey_base::frame;
use covey_report::{Outcome, OutputChunk};
use covey_spec::{Exec, SecretString};
use covey_types::JobId;
use covey_wire::{InputChunk, InputRequest, ReadRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

use crate::os::{Confinement, PtyName, Socket};

#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(crate) enum ToSupervisor {
    /// Sent only once the journal has the job.
    Run(Box<Assignment>),
    Cancel,
    Input(InputChunk),
    /// A client that the task waits for is reading the spool here.
    Reading(ReadRequest),
    /// The master's answer to [`FromSupervisor::Stalled`].
    Delivered {
        offsets: Option<[u64; 2]>,
    },
    /// The journal has the result.
    Done,
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub(crate) enum FromSupervisor {
    Output(OutputChunk),
    #[serde(rename = "want")]
    NeedsInput(InputRequest),
    /// Output waits for room in the spool.
    Stalled,
    /// A supervisor that is not `reusable` has the task's daemons below it.
    Ended {
        outcome: Box<Outcome>,
        reusable: bool,
    },
    #[serde(other)]
    Unknown,
}

/// All that a supervisor needs to run one command.
#[derive(Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) job: JobId,
    /// The command, with its `cwd` expanded and Covey's own variables added.
    pub(crate) exec: Exec,
    /// Further environment variables.
    pub(crate) secrets: BTreeMap<String, SecretString>,
    /// What the output must not show.
    pub(crate) masked: Vec<SecretString>,
    pub(crate) run_as: Option<String>,
    /// The password of `run_as`, which Windows needs to log the user on.
    #[serde(default)]
    pub(crate) password: Option<SecretString>,
    pub(crate) workdir: Option<PathBuf>,
    pub(crate) policy: covey_access::Policy,
    pub(crate) limit_ms: Option<u64>,
    pub(crate) lost_after_ms: u64,
    pub(crate) segment_bytes: u64,
    /// The task is a push's producer. It writes its stdout to this named pipe, and ends with the agent that reads it.
    #[serde(default)]
    pub(crate) stream_pipe: Option<PathBuf>,
    /// The task runs on this terminal, whose other side the agent has.
    #[serde(default)]
    pub(crate) terminal: Option<PtyName>,
    /// The command runs beside this task of a workload.
    #[serde(default)]
    pub(crate) beside: Option<TaskSetting>,
}

/// What every process of a workload's task starts with.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TaskSetting {
    /// As the task sees it.
    pub(crate) folder: PathBuf,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) secrets: BTreeMap<String, SecretString>,
    pub(crate) confinement: Confinement,
}

/// What a supervisor leaves on disk when no agent is there to take the result.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredResult {
    pub(crate) outcome: Box<Outcome>,
    pub(crate) tails: Vec<OutputChunk>,
}

/// Frames on a local socket. Sending never waits, so neither end can hold up the other.
pub(crate) struct Channel {
    socket: Socket,
    arrived: Vec<u8>,
    unsent: Vec<u8>,
}

impl Channel {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, arrived: Vec::new(), unsent: Vec::new() }
    }

    /// What the socket will not take now goes out during [`Self::receive`].
    pub(crate) fn send(&mut self, message: &impl Serialize) {
        frame::append(&mut self.unsent, message);
        self.flush();
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Returns `None` once the other end has gone. Cancel-safe.
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some((length, rest)) = self.arrived.split_first_chunk()
                && let Some(body) = rest.get(..u32::from_be_bytes(*length) as usize)
            {
                let message = frame::decode(body).ok();
                let used = length.len() + body.len();
                self.arrived.drain(..used);
                return message;
            }
            let both = Interest::READABLE | Interest::WRITABLE;
            self.socket
                .ready(if self.is_backed_up() { both } else { Interest::READABLE })
                .await
                .ok()?;
            self.flush();
            self.arrived.reserve(4096);
            match self.socket.try_read_buf(&mut self.arrived) {
                Ok(1..) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return None,
            }
        }
    }

    fn flush(&mut self) {
        if self.is_backed_up() {
            match self.socket.try_write(&self.unsent).map_err(|error: io::Error| error.kind()) {
                Ok(sent) => _ = self.unsent.drain(..sent),
                Err(ErrorKind::WouldBlock) => {}
                Err(_) => self.unsent.clear(),
            }
        }
    }
}
