//! Everything that a driver tells the core.

use covey_types::JobId;
use covey_wire::{Down, FromEndpoint, FromStore, HostSecret, RelayLoad};

use crate::workloads::WorkloadEvent;
use crate::{
    CommandEvent, HostFacts, JournalWritten, LinkInfo, PullEvent, PushEvent, Role, UpgradeEvent,
};

#[derive(Debug)]
pub enum Input {
    /// The time that [`crate::Agent::poll_timeout`] gave has come. An early one does no harm.
    Timeout,

    /// A new link to the master or a relay is up, in place of any other.
    Connected(LinkInfo),
    /// The link has ended, or was too full to take a message.
    Disconnected,
    /// A message that has passed [`covey_wire::HostSecrets::verify_down`]. Whoever holds the link
    /// verifies messages, since some of them are for the relay and never come here.
    Message(Down),
    /// A message has failed [`covey_wire::HostSecrets::verify_down`].
    Forgery,
    /// The host has new credentials.
    Renewed {
        generation: u32,
        secret: HostSecret,
    },
    /// Answers [`crate::Effect::ReadFacts`]. A driver also passes it unasked, to keep the facts fresh.
    Facts(HostFacts),
    /// The load of this host as a relay, for the master.
    RelayLoad(RelayLoad),

    /// Answers [`crate::Effect::WriteJournal`].
    JournalWritten(JournalWritten),
    /// Answers [`crate::Effect::CheckPassword`]. The error is the denial, in words for the user.
    PasswordChecked {
        job: JobId,
        role: Role,
        result: Result<(), String>,
    },
    /// Answers [`crate::Effect::ReadSpool`], if too many reads are waiting.
    SpoolBusy {
        id: u64,
    },

    Command {
        job: JobId,
        event: CommandEvent,
    },
    Push {
        job: JobId,
        event: PushEvent,
    },
    Pull {
        job: JobId,
        event: PullEvent,
    },
    Upgrade {
        job: JobId,
        event: UpgradeEvent,
    },
    /// From the source or sink that this host runs for a transfer.
    Endpoint {
        job: JobId,
        message: FromEndpoint,
    },
    /// From the host's store of artifacts.
    Store(Box<FromStore>),
    Workloads(Box<WorkloadEvent>),
    /// From a bridge that this host runs as a relay.
    Bridge {
        job: JobId,
        message: FromEndpoint,
    },
}
