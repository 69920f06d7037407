//! The flow language. [`Flow::check`] reads a text, and a [`Run`] carries the result out.

mod check;
mod command;
mod condition;
mod cron_schedule;
mod ends;
mod fill;
mod finding;
mod options;
mod outline;
mod parse;
mod run;
mod tree;
mod words;

pub use command::{ClientNeeds, StepRequest};
pub use cron_schedule::{CronSchedule, Due, InvalidCron};
pub use ends::{HostOutcome, OutputWatcher, StepResults};
pub use finding::{Diagnostic, Diagnostics};
pub use outline::{HostsKnown, StepError, StepOutline};
pub use run::{FlowContext, LogEntry, Run, StartResult, StepStart, StopLevel, UnsetVariable};
pub use tree::{Flow, MAX_FLOW_BYTES};
