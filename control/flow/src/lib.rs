//! The flow language. [`Flow::check`] reads a text, and a [`Run`] carries the result out.

mod check;
mod command;
mod condition;
mod ends;
mod fill;
mod finding;
mod options;
mod outline;
mod parse;
mod run;
mod timetable;
mod tree;
mod words;

pub use command::{Local, Order};
pub use ends::{Ends, HostEnd, Listener};
pub use finding::{Finding, Findings};
pub use outline::{Hosts, Sketch};
pub use run::{Entry, Run, Start, Started, Stop, World};
pub use timetable::{Due, Timetable};
pub use tree::{Flow, MAX_FLOW_BYTES};
