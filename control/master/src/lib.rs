//! The master's decisions, as a state machine that takes typed inputs and gives typed effects. It has no
//! clock and writes nothing. It reads only the committed store and the system's time zones.
//!
//! A driver (`covey-master`, or the simulator) builds a [`Master`] with a [`Loader`] each time that it
//! becomes the leader. In each turn it passes some [`Input`]s to [`Master::handle`], calls
//! [`Master::end_turn`], carries out every [`Effect`] that [`Master::poll_effect`] gives, and sleeps
//! until more input comes or [`Master::poll_timeout`] is due.
//!
//! A decision changes memory at once and stages its writes. Whatever depends on the writes being
//! durable (a reply, a grant, an acknowledgement) waits for [`Input::Committed`]. One commit is in flight
//! at a time, and all that is staged meanwhile shares the next. If a commit fails, the driver drops the
//! core: the next leader starts from the store.
//!
//! Each subsystem has private state, and imports only those above it in this table.
//!
//! | Module | Decides |
//! |---|---|
//! | `store`, `api` | Nothing: they are the stored records, and the inputs and effects |
//! | `context` | Nothing: it collects what a turn writes, sends and audits, and has every deadline |
//! | `cluster` | Which masters the fleet has, and the state of its CA |
//! | `hosts` | Which hosts are enrolled, which are online, where each is in the tree, and what a set selects |
//! | `access` | Users, their tokens, join tokens, and the fleet's rules |
//! | `alerts`, `utilization` | What is wrong, and how busy relays are |
//! | `scripts`, `output_reads` | Which scripts are being stored, and which reads of output await a host |
//! | `swarm` | Who downloads a payload from whom |
//! | `jobs` | The life of each job, from its first grant to its last result |
//! | `artifacts` | Which artifacts there are, who keeps them, and how they are fetched |
//! | `syncs` | Which jobs each sync needs |
//! | `workloads` | Where instances run, and how updates go on |
//! | `submit` | Whether a request becomes a job |
//! | `deploys` | Whether a change of a workload may be made |
//! | `flows`, `schedules` | When a flow's steps start, and when a scheduled flow does |
//! | `pauses` | Which pause a request to continue may end |
//! | `proposals` | Which changes wait for a second person |
//! | `handlers`, `queries` | Which subsystems an input concerns, and in what order |
//! | `master`, `subsystems` | Nothing: they are the core as a driver sees it, and the struct that holds its parts |

mod access;
mod alerts;
mod api;
mod artifacts;
mod cluster;
mod config;
mod context;
mod defect;
mod deploys;
mod error;
mod flows;
mod handlers;
mod hosts;
mod index;
mod jobs;
mod journal_audit;
mod master;
mod output_reads;
mod pauses;
mod proposals;
mod queries;
mod schedules;
mod scripts;
pub mod store;
mod submit;
mod subsystems;
mod swarm;
mod syncs;
#[cfg(test)]
mod testing;
mod text;
mod utilization;
mod workloads;

pub use api::*;
pub use config::{Config, RouteHop, Signer, Statement, is_postdated};
#[cfg(feature = "defects")]
pub use defect::Defect;
pub use error::ApiError;
pub use hosts::find_job;
pub use journal_audit::{RecordedResult, mismatch};
pub use master::{Loader, Master};
pub use submit::retry_request;
pub use text::rfc3339;
