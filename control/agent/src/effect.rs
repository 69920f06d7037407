//! Everything that the core asks of a driver.

use covey_report::Status;
use covey_spec::SecretString;
use covey_types::JobId;
use covey_wire::{ReadRequest, SendingKey, ToEndpoint, ToStore, Up};

use crate::workloads::WorkloadEffect;
use crate::{
    CommandEffect, EndpointEffect, JournalWrite, PullEffect, PushEffect, Role, UpgradeEffect,
};

#[derive(Debug)]
pub enum Effect {
    /// Send this message, which already has its MAC, on the present link.
    Send(Up),
    /// Close the link, and dial another.
    Reconnect,
    /// A hello is due. Answer with [`crate::Input::Facts`].
    ReadFacts,

    /// Writes must reach the disk in the order given. Answer with [`crate::Input::JournalWritten`].
    WriteJournal(JournalWrite),
    /// Answer with [`crate::Input::PasswordChecked`].
    CheckPassword {
        job: JobId,
        role: Role,
        /// `None` stands for the agent's own user.
        user: Option<String>,
        password: Option<SecretString>,
    },
    /// Read a command's output, and send an [`Up::ReadReply`] that `key` protects. The reply does
    /// not pass through the core, so that bulk output delays nothing else.
    ReadSpool {
        id: u64,
        job: JobId,
        request: ReadRequest,
        key: SendingKey,
    },

    Command {
        job: JobId,
        effect: CommandEffect,
    },
    Push {
        job: JobId,
        effect: PushEffect,
    },
    Pull {
        job: JobId,
        effect: PullEffect,
    },
    Upgrade {
        job: JobId,
        effect: UpgradeEffect,
    },
    Endpoint {
        job: JobId,
        effect: EndpointEffect,
    },
    /// Pass this message to the relay's bridges, which check the signed ticket themselves.
    Bridge {
        job: JobId,
        ticket: Vec<u8>,
        message: ToEndpoint,
    },

    /// Pass this message to the host's store of artifacts.
    Store(Box<ToStore>),
    /// The master may know nothing of that store. Unless it is empty, have it report.
    ReportStore,
    Workloads(WorkloadEffect),
    /// This program is on trial, and has held its link for long enough. Tell its guard.
    ReportHealthy,
    /// The agent has gone idle after some work: a good time to return memory to the system.
    TrimHeap,
    Log(LogEvent),
}

/// Something for the agent's log and metrics.
#[derive(Debug)]
pub enum LogEvent {
    /// A job has its result on this host. Pings are not logged.
    JobEnded { job: JobId, status: Status, error: Option<String>, received_bytes: u64 },
    /// The host has raised a security alarm.
    Alarm { job: JobId, reason: String },
    /// The master has refused this host's hello.
    HostRefused { reason: String },
    /// Another machine holds this host's key, so this one will be silent for an hour.
    Fenced,
}
