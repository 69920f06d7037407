//! The agent's decisions, as a state machine with no I/O, clock or randomness.
//!
//! A driver (`covey-agent`, or the simulator) builds an [`Agent`] from the journal's stored records. It
//! passes each [`Input`] to [`Agent::handle`], and then carries out every [`Effect`] that
//! [`Agent::poll_effect`] gives, in order. When [`Agent::poll_timeout`] has come, it passes
//! [`Input::Timeout`]. An effect's documentation names the input that answers it.
//!
//! A command, from its grant to its result:
//!
//! | The driver passes | The core asks for |
//! |---|---|
//! | `Message(Down::Start)` | `Command(ReserveSupervisor)` |
//! | `Command(Reserved)` | `WriteJournal`, synced |
//! | `JournalWritten` | `Command(Run)` |
//! | `Command(Ended)` | `WriteJournal`, and `Send(Up::Result)` |
//! | `JournalWritten` | `Command(ReleaseSupervisor)` |
//! | `Message(Down::Recorded)` | `WriteJournal` |
//!
//! A job runs at most once on a host because of these rules:
//!
//! - Nothing that changes the host starts before its record in the journal is durable.
//! - A job that the journal has is not admitted again. Neither is one that it may have forgotten.
//! - A refusal is reported only once it is in the journal, so no later grant can make it untrue.
//! - After a restart, a command starts over only if its supervisor proves that it never received it.
//! - A result is sent on each new link until the master has recorded it.
//!
//! | Module | Decides |
//! |---|---|
//! | `agent` | Which subsystem an input is for |
//! | `session` | Hellos, MACs, and when the host may speak |
//! | `admission` | Whether a grant lets this host take part in a job |
//! | `journal` | What is stored of each job, and what is forgotten |
//! | `jobs` | The life of each job that is live, with a module for each kind |
//! | `results` | Which results and output to send again |
//! | `workloads` | When the instances of the host's assignment start, restart and stop |
//! | `timers` | Every deadline |

mod admission;
mod agent;
mod config;
mod context;
mod defect;
mod effect;
mod input;
mod jobs;
mod journal;
mod master_clock;
mod results;
mod session;
#[cfg(test)]
mod testing;
mod timers;
mod workloads;

pub use agent::Agent;
pub use config::{Config, Keys};
#[cfg(feature = "defects")]
pub use defect::Defect;
pub use effect::{Effect, LogEvent};
pub use input::Input;
pub use jobs::command::{CommandEffect, CommandEvent, Remains};
pub use jobs::endpoint::EndpointEffect;
pub use jobs::pull::{PullEffect, PullEvent};
pub use jobs::push::{PushEffect, PushEvent};
pub use jobs::upgrade::{UpgradeEffect, UpgradeEvent};
pub use jobs::{LiveCounts, Prepared, Role};
pub use journal::{
    JournalChange, JournalWrite, JournalWritten, NewerFormat, Record, RunId, StoredJournal, WriteId,
};
pub use master_clock::MasterClock;
pub use session::{HostFacts, LinkInfo};
pub use workloads::{
    InstanceEnd, Measurement, StoredInstance, StoredWorkloads, TaskEvent, TaskId, TaskSample,
    TaskStart, WorkloadEffect, WorkloadEvent,
};
