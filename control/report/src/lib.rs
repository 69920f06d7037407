//! What a job reports: outcomes, output and events.

mod event;
mod outcome;
mod output;
mod reason;
mod step;

pub use event::{Cut, Event, HostResult, Output, Paused, WaitReason, Waiting};
pub use outcome::{Outcome, Status, Summary, plain_text, short_error};
pub use output::{OutputChunk, Stream, Tail};
pub use reason::Reason;
pub use step::{FlowOutcome, Step, StepStatus, Tag, Tagged};
