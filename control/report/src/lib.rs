//! What a job reports: outcomes, output and events; and the codes of results and of refusals.

mod change;
mod event;
mod outcome;
mod output;
mod problem;
mod progress;
mod reason;
mod run_status;
mod step;
#[cfg(test)]
mod tests;

pub use change::{Change, ChangeKind};
pub use event::{Cut, Event, HostResult, Output, Paused, WaitReason, Waiting};
pub use outcome::{Outcome, Status, Summary, plain_text, short_error};
pub use output::{OutputChunk, Stream, Tail};
pub use problem::ProblemCode;
pub use progress::TransferProgress;
pub use reason::Reason;
pub use run_status::RunStatus;
pub use step::{FlowOutcome, Step, StepStatus, Tag, Tagged};
