//! The tasks that wait for the core's effects, and the channels to them.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use covey_master_core::{ApiError, ClientId, HostAnswer, JobUpdate, Reply, RequestId};
use covey_output::{Fetch, FetchReply};
use covey_report::Paused;
use covey_types::{HostId, JobId};
use covey_wire::ToEndpoint;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::message::{ReplySender, Subscription};

/// The channel's length is bounded by the fetches that one subscriber may have in flight.
pub(crate) type FetchAnswers = mpsc::UnboundedSender<(Fetch, FetchReply)>;

/// The updates of a live job or flow. Every channel closes once the summary is durable.
pub(crate) struct JobSubscription {
    /// Changes when the store has more results or log entries, or the job's pause changes.
    pub(crate) recorded: watch::Receiver<Option<Paused>>,
    /// Progress and output. A slow receiver misses some.
    pub(crate) live: broadcast::Receiver<JobUpdate>,
    /// The furthest offset of the job's stdin that a host has asked for, or zero if that is not known.
    pub(crate) input_requested: watch::Receiver<u64>,
}

pub(crate) struct TimedAnswer {
    pub(crate) host: HostId,
    pub(crate) answer: HostAnswer,
    pub(crate) round_trip: Duration,
}

#[derive(Default)]
pub(super) struct Subscribers {
    last_id: u64,
    requests: HashMap<RequestId, PendingRequest>,
    /// Only the live jobs that have had a subscriber.
    jobs: HashMap<JobId, JobChannels>,
    fetches: HashMap<ClientId, PendingFetches>,
    host_answers: HashMap<u64, AwaitedAnswers>,
    endpoints: HashMap<ClientId, mpsc::Sender<ToEndpoint>>,
}

struct PendingRequest {
    reply: ReplySender,
    subscriber: Option<NewSubscriber>,
}

struct NewSubscriber {
    job: JobId,
    hosts: u32,
    sender: oneshot::Sender<JobSubscription>,
}

struct JobChannels {
    recorded: watch::Sender<Option<Paused>>,
    live: broadcast::Sender<JobUpdate>,
    input_requested: watch::Sender<u64>,
}

struct PendingFetches {
    answers: FetchAnswers,
    unanswered: usize,
}

struct AwaitedAnswers {
    sender: mpsc::UnboundedSender<TimedAnswer>,
    asked_at: Instant,
    answered: BTreeSet<HostId>,
}

impl Subscribers {
    /// Returns `None` for a request that must not reach the core, because its client has already gone.
    pub(super) fn add_request(
        &mut self,
        reply: ReplySender,
        subscription: Option<Subscription>,
    ) -> Option<RequestId> {
        let mut subscriber = None;
        match subscription {
            None => {}
            Some(Subscription::Job { job, hosts, sender }) => {
                subscriber = Some(NewSubscriber { job, hosts, sender })
            }
            Some(Subscription::HostAnswers { id, sender }) => {
                self.host_answers.retain(|_, awaited| !awaited.sender.is_closed());
                let awaited =
                    AwaitedAnswers { sender, asked_at: Instant::now(), answered: BTreeSet::new() };
                self.host_answers.insert(id, awaited);
            }
            Some(Subscription::Endpoint { sender, .. }) if sender.is_closed() => return None,
            Some(Subscription::Endpoint { client, sender }) => {
                _ = self.endpoints.insert(client, sender)
            }
        }
        let id = RequestId(self.next_id());
        self.requests.insert(id, PendingRequest { reply, subscriber });
        Some(id)
    }

    pub(super) fn reply(&mut self, id: RequestId, result: Result<Box<Reply>, ApiError>) {
        let Some(PendingRequest { reply, subscriber }) = self.requests.remove(&id) else { return };
        let is_job_live = match result.as_deref() {
            Ok(Reply::FollowJob(start)) => start.is_live,
            Ok(Reply::TouchInput(open)) => open.is_some(),
            _ => false,
        };
        if is_job_live && let Some(NewSubscriber { job, hosts, sender }) = subscriber {
            let channels = self.jobs.entry(job).or_insert_with(|| JobChannels::new(hosts));
            _ = sender.send(channels.subscribe());
        }
        _ = reply.send(result);
    }

    pub(super) fn update_job(&mut self, job: JobId, update: JobUpdate) {
        let Some(channels) = self.jobs.get(&job) else { return };
        match update {
            JobUpdate::Progress { .. } | JobUpdate::Output { .. } => _ = channels.live.send(update),
            JobUpdate::Recorded { paused } => _ = channels.recorded.send_replace(paused),
            JobUpdate::InputRequested { offset } => {
                _ = channels.input_requested.send_replace(offset)
            }
            JobUpdate::Ended => _ = self.jobs.remove(&job),
        }
    }

    /// Returns the id under which the core is to answer these `count` fetches.
    pub(super) fn add_fetches(&mut self, count: usize, answers: FetchAnswers) -> ClientId {
        let id = ClientId(self.next_id());
        if count > 0 {
            self.fetches.insert(id, PendingFetches { answers, unanswered: count });
        }
        id
    }

    pub(super) fn answer_fetch(&mut self, id: ClientId, fetch: Fetch, reply: FetchReply) {
        let Some(pending) = self.fetches.get_mut(&id) else { return };
        _ = pending.answers.send((fetch, reply));
        pending.unanswered -= 1;
        if pending.unanswered == 0 {
            self.fetches.remove(&id);
        }
    }

    pub(super) fn pass_host_answer(&mut self, id: u64, host: HostId, answer: HostAnswer) {
        if let Some(awaited) = self.host_answers.get_mut(&id)
            && awaited.answered.insert(host)
        {
            _ = awaited.sender.send(TimedAnswer {
                host,
                answer,
                round_trip: awaited.asked_at.elapsed(),
            });
        }
    }

    /// Returns false if the client has gone, or is too far behind to take the message.
    pub(super) fn send_to_endpoint(&mut self, client: ClientId, message: ToEndpoint) -> bool {
        let is_last = message == ToEndpoint::Stop;
        let is_sent =
            self.endpoints.get(&client).is_some_and(|sender| sender.try_send(message).is_ok());
        if is_last || !is_sent {
            self.remove_endpoint(client);
        }
        is_sent
    }

    pub(super) fn remove_endpoint(&mut self, client: ClientId) {
        self.endpoints.remove(&client);
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl JobChannels {
    fn new(hosts: u32) -> Self {
        // There is room for an update of each host's stdout and stderr, within bounds.
        let live = broadcast::Sender::new((2 * hosts as usize).clamp(64, 8192));
        Self { recorded: watch::Sender::new(None), live, input_requested: watch::Sender::new(0) }
    }

    fn subscribe(&self) -> JobSubscription {
        JobSubscription {
            recorded: self.recorded.subscribe(),
            live: self.live.subscribe(),
            input_requested: self.input_requested.subscribe(),
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_master_core::FollowStart;

    use super::*;

    const JOB: JobId = JobId(1);
    const CLIENT: ClientId = ClientId(7);

    fn follow(subscribers: &mut Subscribers, is_live: bool) -> Option<JobSubscription> {
        let (sender, mut subscription) = oneshot::channel();
        let wanted = Subscription::Job { job: JOB, hosts: 1, sender };
        let id = subscribers.add_request(oneshot::channel().0, Some(wanted)).unwrap();
        let start = FollowStart {
            is_live,
            paused: None,
            hosts: None,
            named: Vec::new(),
            output: Vec::new(),
        };
        subscribers.reply(id, Ok(Reply::FollowJob(start).into()));
        subscription.try_recv().ok()
    }

    fn attach(
        subscribers: &mut Subscribers,
        sender: mpsc::Sender<ToEndpoint>,
    ) -> Option<RequestId> {
        subscribers.add_request(
            oneshot::channel().0,
            Some(Subscription::Endpoint { client: CLIENT, sender }),
        )
    }

    #[test]
    fn a_subscription_lasts_only_while_its_job_is_live() {
        let mut subscribers = Subscribers::default();
        let subscription = follow(&mut subscribers, true).unwrap();
        assert!(!subscription.recorded.has_changed().unwrap());
        subscribers.update_job(JOB, JobUpdate::Recorded { paused: None });
        assert!(subscription.recorded.has_changed().unwrap());
        subscribers.update_job(JOB, JobUpdate::Ended);
        assert!(subscription.recorded.has_changed().is_err());

        assert!(follow(&mut subscribers, false).is_none());
        assert!(subscribers.jobs.is_empty() && subscribers.requests.is_empty());
    }

    #[test]
    fn an_endpoint_that_has_gone_is_not_attached_and_a_slow_one_is_cut_off() {
        let mut subscribers = Subscribers::default();
        let (gone, _) = mpsc::channel(1);
        assert_eq!(attach(&mut subscribers, gone), None);

        let (slow, messages) = mpsc::channel(1);
        attach(&mut subscribers, slow).unwrap();
        let sent = [1, 2].map(|host| {
            subscribers.send_to_endpoint(CLIENT, ToEndpoint::Forget { host: HostId(host) })
        });
        assert_eq!(sent, [true, false]);
        assert!(messages.is_closed());
    }

    #[test]
    fn only_a_hosts_first_answer_is_passed_on() {
        let mut subscribers = Subscribers::default();
        let (sender, answers) = mpsc::unbounded_channel();
        subscribers
            .add_request(oneshot::channel().0, Some(Subscription::HostAnswers { id: 5, sender }));
        for (id, host) in [(5, 1), (5, 1), (6, 3), (5, 2)] {
            subscribers.pass_host_answer(id, HostId(host), HostAnswer::Echo { has_quic: false });
        }
        assert_eq!(answers.len(), 2);
    }
}
