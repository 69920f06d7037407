//! The clients that tasks wait for, and how much output each has been sent.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use covey_base::steady_time;
use covey_master_core::{Input, REATTACH_MS};
use covey_report::Stream;
use covey_types::{HostId, JobId, MonoTime};
use tokio::sync::mpsc;

/// Subscribers write to the registry as they send output. The loop reads it when a task's spool is full.
#[derive(Clone)]
pub(super) struct Readers {
    registry: Arc<Mutex<Registry>>,
    /// Tells the core when a client attaches or detaches.
    inputs: mpsc::UnboundedSender<Box<Input>>,
}

#[derive(Default)]
struct Registry {
    /// The clients, by the job or flow that they follow, and then by their number.
    attached: HashMap<JobId, HashMap<u64, Client>>,
    /// Until when a client may come back to a job or flow that it has not followed to its end.
    expected_until: HashMap<JobId, MonoTime>,
}

struct Client {
    /// Absent if the client takes every host's output.
    hosts: Option<BTreeSet<HostId>>,
    /// How much of each running task's stdout and stderr has been sent. A flow's client has the tasks of
    /// all its steps.
    sent: HashMap<(JobId, HostId), [u64; 2]>,
}

/// Keeps one client in the registry until it is dropped.
pub(crate) struct Attachment {
    readers: Readers,
    followed: JobId,
    number: u64,
}

impl Readers {
    pub(super) fn new(inputs: mpsc::UnboundedSender<Box<Input>>) -> Self {
        Self { registry: Arc::default(), inputs }
    }

    pub(super) fn attach(&self, followed: JobId, hosts: Option<BTreeSet<HostId>>) -> Attachment {
        let number = covey_base::random_u64();
        let client = Client { hosts, sent: HashMap::new() };
        self.lock().attached.entry(followed).or_default().insert(number, client);
        _ = self.inputs.send(Input::SubscriberAttached(followed).into());
        Attachment { readers: self.clone(), followed, number }
    }

    /// How much of a task's output its slowest client has been sent. `flow` is the flow of which the job is a step.
    /// `None` if the task need wait for no one. Before `expected_until`, a first client may still be on its way.
    pub(super) fn delivered(
        &self,
        job: JobId,
        flow: Option<JobId>,
        host: HostId,
        expected_until: MonoTime,
    ) -> Option<[u64; 2]> {
        let registry = self.lock();
        let followed = || [job].into_iter().chain(flow);
        let mut clients = followed()
            .filter_map(|id| registry.attached.get(&id))
            .flat_map(HashMap::values)
            .peekable();
        if clients.peek().is_none() {
            let returns = followed().filter_map(|id| registry.expected_until.get(&id).copied());
            return (steady_time() < returns.fold(expected_until, Ord::max)).then_some([0; 2]);
        }
        clients
            .filter(|client| client.hosts.as_ref().is_none_or(|hosts| hosts.contains(&host)))
            .map(|client| client.sent.get(&(job, host)).copied().unwrap_or_default())
            .reduce(|one, other| [one[0].min(other[0]), one[1].min(other[1])])
    }

    fn lock(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().expect("no holder panics")
    }
}

impl Attachment {
    /// The number by which hosts know this client.
    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn note_sent(&self, job: JobId, host: HostId, stream: Stream, offset: u64) {
        self.update(|client| client.sent.entry((job, host)).or_default()[stream as usize] = offset);
    }

    pub(crate) fn note_ended(&self, job: JobId, host: HostId) {
        self.update(|client| _ = client.sent.remove(&(job, host)));
    }

    /// The client has followed this job or flow to its end. If that is the one that it attached to, it is not expected back.
    pub(crate) fn note_finished(&self, id: JobId) {
        if id == self.followed {
            self.detach(&mut self.readers.lock());
        }
    }

    /// Returns whether the client was still attached.
    fn detach(&self, registry: &mut Registry) -> bool {
        let Some(clients) = registry.attached.get_mut(&self.followed) else { return false };
        let was_attached = clients.remove(&self.number).is_some();
        if clients.is_empty() {
            registry.attached.remove(&self.followed);
        }
        if was_attached {
            _ = self.readers.inputs.send(Input::SubscriberDetached(self.followed).into());
        }
        was_attached
    }

    fn update(&self, change: impl FnOnce(&mut Client)) {
        let mut registry = self.readers.lock();
        if let Some(client) =
            registry.attached.get_mut(&self.followed).and_then(|it| it.get_mut(&self.number))
        {
            change(client);
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut registry = self.readers.lock();
        let now = steady_time();
        if self.detach(&mut registry) {
            registry.expected_until.retain(|_, until| *until > now);
            registry.expected_until.insert(self.followed, now.plus_ms(REATTACH_MS));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOW: JobId = JobId(1);
    const JOB: JobId = JobId(2);
    const HOST: HostId = HostId(1);

    #[test]
    fn a_task_waits_for_the_slowest_client_that_wants_its_output() {
        let clients = Readers::new(mpsc::unbounded_channel().0);
        let delivered = || clients.delivered(JOB, Some(FLOW), HOST, MonoTime::ZERO);
        assert_eq!(delivered(), None);
        assert_eq!(clients.delivered(JOB, None, HOST, MonoTime::NEVER), Some([0, 0]));

        let _of_another_host = clients.attach(JOB, Some([HostId(2)].into()));
        assert_eq!(delivered(), None);
        let of_job = clients.attach(JOB, None);
        of_job.note_sent(JOB, HOST, Stream::Stdout, 9);
        assert_eq!(delivered(), Some([9, 0]));
        // A flow's client counts before it has come to this step.
        let of_flow = clients.attach(FLOW, None);
        assert_eq!(delivered(), Some([0, 0]));
        of_flow.note_sent(JOB, HOST, Stream::Stdout, 4);
        assert_eq!(delivered(), Some([4, 0]));
    }

    #[test]
    fn only_a_client_whose_connection_broke_is_expected_back() {
        let clients = Readers::new(mpsc::unbounded_channel().0);
        clients.attach(JOB, None).note_finished(JOB);
        assert_eq!(clients.delivered(JOB, None, HOST, MonoTime::ZERO), None);
        drop(clients.attach(JOB, None));
        assert_eq!(clients.delivered(JOB, None, HOST, MonoTime::ZERO), Some([0, 0]));
        let again = clients.attach(JOB, None);
        again.note_sent(JOB, HOST, Stream::Stderr, 5);
        assert_eq!(clients.delivered(JOB, None, HOST, MonoTime::ZERO), Some([0, 5]));
    }
}
