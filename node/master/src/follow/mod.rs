//! Reads a job's events out of the store and the fleet: for clients, and for the flow of which it is a step.

mod clients;
mod encode;
mod flow;
mod gather;
mod job;

use covey_report::{Event, Stream};

pub(crate) use self::clients::{Clients, REATTACH_MS};
pub(crate) use self::encode::{Encoder, append_line};
pub(crate) use self::flow::FlowFollower;
pub(crate) use self::gather::{Errand, run_errands};
pub(crate) use self::job::Follower;
use crate::fleet::Mailbox;
use crate::store::{State, Tails};

/// Where events come from.
#[derive(Clone)]
pub(crate) struct Window {
    pub(crate) mailbox: Mailbox,
    pub(crate) state: State,
    pub(crate) tails: Tails,
}

/// Where they go.
pub(crate) trait Sink {
    fn event(&mut self, event: &Event);
    fn output(&mut self, host: &str, stream: Stream, offset: u64, bytes: &[u8]);
    /// Nothing more will come.
    fn end(&mut self) {}
    /// It has something that should be taken before any more is read.
    fn is_due(&self) -> bool {
        false
    }
}
