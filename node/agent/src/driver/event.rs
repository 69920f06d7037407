//! What the agent's loop hears from its own threads and tasks.

use covey_agent_core::Input;
use covey_metrics::Metrics;
use covey_transfer::ReceiverEvent;
use covey_types::JobId;
use tokio::sync::{mpsc, oneshot};

use crate::staging_gc::Staging;
use crate::supervisor::protocol::FromSupervisor;

pub(crate) enum Event {
    /// An input that needs no translating.
    Input(Input),
    /// `report` is `None` once the supervisor has exited or died.
    Supervisor {
        supervisor: u64,
        report: Option<FromSupervisor>,
    },
    Receiver {
        job: JobId,
        event: ReceiverEvent,
    },
    Staging(Staging),
    Scrape(oneshot::Sender<Metrics>),
}

/// Supervisors and transfers pace their own reports, and all else answers a request. That bounds the queue.
#[derive(Clone)]
pub(crate) struct EventSender(mpsc::UnboundedSender<Event>);

impl EventSender {
    pub(super) fn channel() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// An event that comes after the loop has ended is dropped.
    pub(crate) fn send(&self, event: Event) {
        _ = self.0.send(event);
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn workloads(&self, event: covey_agent_core::WorkloadEvent) {
        self.input(Input::Workloads(event.into()));
    }

    pub(crate) fn input(&self, input: Input) {
        self.send(Event::Input(input));
    }
}
