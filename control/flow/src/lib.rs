//! The flow language. [`Flow::check`] reads a text, and a [`Run`] carries the result out.

mod ast;
mod check;
mod command;
mod condition;
mod cron_schedule;
mod diagnostic;
mod fill;
mod options;
mod outline;
mod parse;
mod results;
mod run;
mod words;

pub use ast::{Flow, MAX_FLOW_BYTES};
pub use command::{ClientNeeds, StepAction, StepRequest};
pub use cron_schedule::{CronSchedule, Due, InvalidCron};
pub use diagnostic::{Diagnostic, Diagnostics};
pub use outline::{HostsKnown, StepError, StepOutline};
pub use results::{HostOutcome, OutputWatcher, StepResults};
pub use run::{
    ChosenHosts, FlowContext, LogEntry, Run, StartResult, StepStart, StopLevel, UnsetVariable,
};
