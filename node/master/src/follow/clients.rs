//! The clients that tasks wait for, and how much output each has been sent.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use covey_base::steady_ms;
use covey_report::Stream;
use covey_types::{HostId, JobId, UnixMs};

/// How long tasks wait for a client whose connection has broken, which is how long it tries to reconnect by default.
pub(crate) const REATTACH_MS: u64 = 30_000;

/// Followers write to it, and the fleet reads it when a host's spool is full.
#[derive(Clone, Default)]
pub(crate) struct Clients(Arc<Mutex<Registry>>);

#[derive(Default)]
struct Registry {
    /// By the job or flow that they follow, and then by their number.
    attached: HashMap<JobId, HashMap<u64, Client>>,
    /// Until when a client may come back to a job or flow that it has not followed to its end.
    expected_until: HashMap<JobId, UnixMs>,
}

struct Client {
    /// Absent if it takes every host's output.
    hosts: Option<BTreeSet<HostId>>,
    /// For each running task. A flow's client has those of all its steps.
    sent: HashMap<(JobId, HostId), [u64; 2]>,
}

/// One client's entry, which lasts as long as this does.
pub(crate) struct Attachment {
    clients: Clients,
    followed: JobId,
    pub(super) number: u64,
}

impl Clients {
    pub(super) fn attach(&self, followed: JobId, hosts: Option<BTreeSet<HostId>>) -> Attachment {
        let number = covey_base::random_u64();
        let client = Client { hosts, sent: HashMap::new() };
        self.lock().attached.entry(followed).or_default().insert(number, client);
        Attachment { clients: self.clone(), followed, number }
    }

    /// How much of a task's output its slowest client has been sent. `flow` is the flow of which the job is a step.
    /// `None` if the task need wait for no one. Before `expected_until`, a first client may still be on its way.
    pub(crate) fn delivered(
        &self,
        job: JobId,
        flow: Option<JobId>,
        host: HostId,
        expected_until: UnixMs,
    ) -> Option<[u64; 2]> {
        let registry = self.lock();
        let followed = || [job].into_iter().chain(flow);
        let mut clients = followed()
            .filter_map(|id| registry.attached.get(&id))
            .flat_map(HashMap::values)
            .peekable();
        if clients.peek().is_none() {
            let returns = followed().filter_map(|id| registry.expected_until.get(&id).copied());
            return (steady_ms() < returns.fold(expected_until, Ord::max)).then_some([0; 2]);
        }
        clients
            .filter(|client| client.hosts.as_ref().is_none_or(|hosts| hosts.contains(&host)))
            .map(|client| client.sent.get(&(job, host)).copied().unwrap_or_default())
            .reduce(|one, other| [one[0].min(other[0]), one[1].min(other[1])])
    }

    pub(crate) fn is_attached(&self, followed: JobId) -> bool {
        self.lock().attached.contains_key(&followed)
    }

    fn lock(&self) -> MutexGuard<'_, Registry> {
        self.0.lock().expect("no holder panics")
    }
}

impl Attachment {
    pub(super) fn note_sent(&self, job: JobId, host: HostId, stream: Stream, offset: u64) {
        self.update(|client| client.sent.entry((job, host)).or_default()[stream as usize] = offset);
    }

    pub(super) fn note_ended(&self, job: JobId, host: HostId) {
        self.update(|client| _ = client.sent.remove(&(job, host)));
    }

    /// The client has followed this job or flow to its end. If that is the one that it attached to, it is not expected back.
    pub(super) fn note_finished(&self, id: JobId) {
        if id == self.followed {
            self.detach(&mut self.clients.lock());
        }
    }

    /// Says whether the client was still attached.
    fn detach(&self, registry: &mut Registry) -> bool {
        let Some(clients) = registry.attached.get_mut(&self.followed) else { return false };
        let was_attached = clients.remove(&self.number).is_some();
        if clients.is_empty() {
            registry.attached.remove(&self.followed);
        }
        was_attached
    }

    fn update(&self, change: impl FnOnce(&mut Client)) {
        let mut registry = self.clients.lock();
        if let Some(client) =
            registry.attached.get_mut(&self.followed).and_then(|it| it.get_mut(&self.number))
        {
            change(client);
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let (mut registry, now) = (self.clients.lock(), steady_ms());
        if self.detach(&mut registry) {
            registry.expected_until.retain(|_, until| *until > now);
            registry.expected_until.insert(self.followed, now + REATTACH_MS);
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
        let clients = Clients::default();
        let delivered = || clients.delivered(JOB, Some(FLOW), HOST, 0);
        assert_eq!(delivered(), None);
        assert_eq!(clients.delivered(JOB, None, HOST, UnixMs::MAX), Some([0, 0]));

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
        let clients = Clients::default();
        clients.attach(JOB, None).note_finished(JOB);
        assert_eq!(clients.delivered(JOB, None, HOST, 0), None);
        drop(clients.attach(JOB, None));
        assert_eq!(clients.delivered(JOB, None, HOST, 0), Some([0, 0]));
        let again = clients.attach(JOB, None);
        again.note_sent(JOB, HOST, Stream::Stderr, 5);
        assert_eq!(clients.delivered(JOB, None, HOST, 0), Some([0, 5]));
    }
}
