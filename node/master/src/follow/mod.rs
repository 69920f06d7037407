//! Reads a job's events out of the store and the leader: for clients, and for the flow of which the job is a step.

mod encode;
mod flow;
mod job;

use covey_report::{Event, Stream};

pub(crate) use self::encode::{Encoder, append_line};
pub(crate) use self::flow::FlowSubscriber;
pub(crate) use self::job::{Audience, JobSubscriber};
use crate::leader::Leader;
use crate::node::Node;
use crate::store::{Database, Tails};

/// Where a subscriber finds a job's results and output.
#[derive(Clone)]
pub(crate) struct EventSources {
    pub(crate) leader: Leader,
    pub(crate) store: Database,
    tails: Tails,
}

impl EventSources {
    pub(crate) fn new(node: &Node, leader: Leader) -> Self {
        Self { leader, store: node.store.clone(), tails: node.tails.clone() }
    }
}

/// Where a subscriber puts the events.
pub(crate) trait Sink {
    fn event(&mut self, event: &Event);

    fn output(&mut self, host: &str, stream: Stream, offset: u64, bytes: &[u8]);

    /// Called once, after the last event.
    fn end(&mut self) {}

    /// Whether the sink has something that should be taken out before any more is read.
    fn is_due(&self) -> bool {
        false
    }
}
