//! The core's interface, which hands each input to the subsystem that it concerns.

use std::time::Duration;

use covey_types::cbor::encode;
use covey_types::{JobId, MonoTime, Now};
use covey_wire::{Down, Hello, ReadReply, Up};

use crate::admission::{Admission, ContentKey, Offered};
use crate::context::Context;
use crate::defect::{Defect, Planted};
use crate::jobs::{Jobs, endpoint};
use crate::journal::{Journal, Stage};
use crate::timers::Timer;
use crate::workloads::Workloads;
use crate::{
    Config, Effect, HostFacts, Input, JournalWritten, Keys, LiveCounts, LogEvent, NewerFormat,
    PushEffect, Role, StoredJournal,
};

/// How long a program on trial must keep its link to count as healthy.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);

/// One run of an agent, from its start until it stops or crashes.
pub struct Agent<K> {
    cx: Context,
    admission: Admission<K>,
    jobs: Jobs,
    workloads: Workloads,
    /// The agent has done some work since it last returned memory to the system.
    has_worked: bool,
}

impl<K: Keys> Agent<K> {
    /// Recovers from the stored journal. The first effects rewrite the journal, and adopt the supervisor
    /// of each command that was running.
    pub fn new(
        now: Now,
        config: Config,
        keys: K,
        stored: StoredJournal,
    ) -> Result<Self, NewerFormat> {
        Self::recover(now, config, keys, stored, Planted::default())
    }

    /// Like [`Self::new`], with a flaw planted.
    #[cfg(any(test, feature = "defects"))]
    pub fn with_defect(
        now: Now,
        config: Config,
        keys: K,
        stored: StoredJournal,
        defect: Option<Defect>,
    ) -> Result<Self, NewerFormat> {
        Self::recover(now, config, keys, stored, Planted(defect))
    }

    fn recover(
        now: Now,
        config: Config,
        keys: K,
        stored: StoredJournal,
        defect: Planted,
    ) -> Result<Self, NewerFormat> {
        let stored = if defect.is(Defect::JournalIsLost) { StoredJournal::fresh() } else { stored };
        let journal = Journal::recover(now.wall, stored, config.remembered_jobs)?;
        let mut cx = Context::new(now, config, journal, defect);
        let jobs = Jobs::recover(&mut cx);
        Ok(Self {
            cx,
            admission: Admission::new(keys),
            jobs,
            workloads: Workloads::default(),
            has_worked: false,
        })
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        let cx = &mut self.cx;
        cx.now = now;
        match input {
            Input::Timeout => self.handle_timeout(),
            Input::Connected(link) => {
                cx.session.note_heard(now.steady);
                cx.session.connect(link);
                cx.timers.cancel(Timer::TrialHealth);
                cx.emit(Effect::ReadFacts);
            }
            Input::Disconnected => {
                cx.session.disconnect();
                cx.timers.cancel(Timer::TrialHealth);
            }
            Input::Message(message) => {
                cx.session.note_heard(now.steady);
                self.handle_message(message);
            }
            Input::Forgery => {
                cx.raise_alarm(JobId(0), "got a message without the master's MAC".into());
            }
            Input::Renewed { generation, secret } => {
                if let Some(notice) = cx.session.renew(now.steady, generation, secret) {
                    cx.emit(Effect::Send(notice));
                }
            }
            Input::Facts(facts) => self.handle_facts(facts),
            Input::RelayLoad(load) => cx.send(Up::Load(load)),
            Input::JournalWritten(written) => self.handle_written(written),
            Input::PasswordChecked { job, role, result } => {
                self.jobs.handle_password(cx, job, role, result);
            }
            Input::SpoolBusy { id } => {
                cx.send(Up::read_reply(id, ReadReply::Busy));
            }
            Input::Command { job, event } => self.jobs.handle_command_event(cx, job, event),
            Input::Push { job, event } => self.jobs.handle_push_event(cx, job, event),
            Input::Pull { job, event } => self.jobs.handle_pull_event(cx, job, event),
            Input::Upgrade { job, event } => self.jobs.handle_upgrade_event(cx, job, event),
            Input::Endpoint { job, message } => self.jobs.handle_endpoint_event(cx, job, message),
            Input::Bridge { job, message } => cx.send(Up::Bridge { job, message }),
            Input::Store(message) => cx.send(Up::Store { message }),
            Input::Workloads(event) => self.workloads.handle_event(cx, *event),
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.cx.poll_effect()
    }

    /// When to pass [`Input::Timeout`]. An idle agent has no deadline.
    pub fn poll_timeout(&self) -> Option<MonoTime> {
        self.cx.timers.earliest()
    }

    /// Whether the master has taken this host in on its present link.
    pub fn is_welcomed(&self) -> bool {
        self.cx.session.is_welcomed()
    }

    /// Whether a transfer may yet start for this job, so that a peer's early link is worth keeping.
    pub fn may_start_transfer(&self, job: JobId) -> bool {
        matches!(self.cx.journal.stage(job), None | Some(Stage::Repeatable | Stage::Receiving))
    }

    /// Counts the live jobs, for metrics.
    pub fn live_counts(&self) -> LiveCounts {
        self.jobs.counts()
    }

    fn handle_timeout(&mut self) {
        let cx = &mut self.cx;
        while let Some(timer) = cx.timers.pop_due(cx.now.steady) {
            match timer {
                Timer::TrialHealth => cx.emit(Effect::ReportHealthy),
                Timer::Job(job) => self.jobs.handle_timeout(cx, job),
                Timer::Instance(id) => self.workloads.handle_instance_due(cx, id),
                Timer::Report => self.workloads.report(cx),
                Timer::Lease => self.workloads.ask_for_lease(cx),
                Timer::Measure => self.workloads.measure(cx),
            }
        }
    }

    fn handle_facts(&mut self, facts: HostFacts) {
        let cx = &mut self.cx;
        cx.session.note_facts(&facts);
        if !cx.session.is_hello_due() {
            let HostFacts { contact, facts, .. } = facts;
            return cx.send(Up::Facts { contact, facts, mac: Default::default() });
        }
        let only_ended = cx.unrecorded_jobs().filter(|&job| !self.jobs.is_live_in_any_role(job));
        let jobs = self.jobs.ids().into_iter().chain(only_ended).take(Hello::MAX_JOBS).collect();
        if let Some(hello) = cx.session.hello(cx.now, facts, jobs) {
            cx.emit(Effect::Send(hello));
        }
    }

    fn handle_written(&mut self, written: JournalWritten) {
        self.cx.journal.handle_written(&written);
        self.cx.release_results(&written);
        if let Some(job) = written.id.waiter {
            self.jobs.handle_written(&mut self.cx, job, written);
        }
    }

    fn handle_message(&mut self, message: Down) {
        let cx = &mut self.cx;
        let now = cx.now.steady;
        match message {
            Down::Welcome { now_ms } => {
                cx.session.handle_welcome(now, now_ms);
                if cx.config.is_on_trial {
                    cx.timers.set(Timer::TrialHealth, now + HEALTHY_AFTER);
                }
                cx.resend_results();
                self.jobs.resend_requests(cx);
                self.workloads.handle_welcome(cx);
                cx.emit(Effect::ReportStore);
                cx.emit(Effect::TrimHeap);
            }
            Down::Refused { reason } => cx.emit(Effect::Log(LogEvent::HostRefused { reason })),
            Down::Heartbeat { now_ms } => {
                cx.session.handle_heartbeat(now, now_ms);
                // A heartbeat shows that the master has had nothing to say for a while.
                if self.has_worked && self.jobs.is_empty() {
                    self.has_worked = false;
                    cx.emit(Effect::TrimHeap);
                }
            }
            Down::Challenge { nonce } => {
                cx.session.handle_challenge(nonce);
                cx.emit(Effect::ReadFacts);
            }
            Down::Resync => {
                cx.session.handle_resync();
                cx.timers.cancel(Timer::TrialHealth);
                cx.emit(Effect::ReadFacts);
            }
            Down::Fence { incarnation } => {
                if cx.session.handle_fence(now, incarnation) {
                    cx.emit(Effect::Log(LogEvent::Fenced));
                }
            }
            Down::UplinkConfig(config) => {
                cx.journal.raise_epoch(config.version.epoch);
                cx.session.handle_uplink_config(config);
            }

            Down::ContentKey { job, key, labels, secrets } => {
                self.admission.handle_content_key(ContentKey { job, key, labels, secrets });
            }
            Down::EncryptedStart { job, frame, tag } => {
                if let Some(start) = self.admission.decrypt_start(cx, job, &frame, &tag) {
                    self.handle_message(start);
                }
            }
            Down::Seal { job, seal } => self.admission.handle_seal(job, seal.into_vec()),
            Down::Sealed { job, body } => self.admission.handle_sealed_body(job, body.into_vec()),
            Down::Start { job, spec, grant, by_ms } => {
                self.start_target(Offered { job, spec: &spec, grant: &grant }, by_ms);
            }
            Down::StartEndpoint { job, spec, grant } => {
                self.start_endpoint(Offered { job, spec: &spec, grant: &grant });
            }

            Down::Cancel { job, discard } => self.jobs.cancel(cx, job, discard),
            Down::SetRate { job, bytes_per_second } => {
                self.jobs.set_rate(cx, job, bytes_per_second)
            }
            Down::Release { job } => self.jobs.release(cx, job),
            Down::Recorded { job } => cx.handle_recorded(job),
            Down::Input { job, chunk } => self.jobs.handle_input(cx, job, chunk),
            Down::Delivered { job, offsets } => self.jobs.handle_delivered(cx, job, offsets),
            Down::Read { id, job, request } => {
                self.jobs.note_read(cx, job, request);
                if let Some(key) = cx.session.sending_key(now) {
                    cx.emit(Effect::ReadSpool { id, job, request, key });
                }
            }
            Down::Uploaders { job, ticket, uploaders } => {
                let effect = PushEffect::AddUploaders { ticket: ticket.into_vec(), uploaders };
                self.jobs.steer_push(cx, job, effect);
            }
            Down::BanPeer { job, host } => {
                self.jobs.steer_push(cx, job, PushEffect::BanPeer(host));
            }
            Down::Endpoint { job, message } => self.jobs.steer_endpoint(cx, job, message),
            Down::Bridge { job, ticket, message } => {
                self.has_worked = true;
                cx.emit(Effect::Bridge { job, ticket: ticket.into_vec(), message });
            }
            Down::Store { message } => {
                self.has_worked = true;
                cx.emit(Effect::Store(message));
            }
            Down::Workloads { message } => self.workloads.handle_message(cx, *message),
            Down::Journal { id, after } => {
                self.has_worked = true;
                let page = encode(&cx.journal.page(id, cx.config.host, after)).to_vec();
                let signature = self.admission.keys().sign_journal_page(&page);
                cx.send(Up::Journal { id, page: page.into(), signature: signature.into() });
            }

            // The driver handles the messages about its link, and those for its relay.
            Down::Offer(_)
            | Down::Redirect { .. }
            | Down::UpstreamLost
            | Down::RelayConfig(_)
            | Down::For { .. }
            | Down::Authenticated { .. }
            | Down::Encrypted { .. }
            | Down::Renew { .. }
            | Down::Disconnect { .. }
            | Down::Echo { .. }
            | Down::Unknown => {}
        }
    }

    fn start_target(&mut self, offered: Offered, deadline_ms: Option<u64>) {
        let cx = &mut self.cx;
        // A push stays live after its result has been recorded, and a replay must raise its alarm then too.
        let is_recorded = matches!(cx.journal.stage(offered.job), Some(Stage::Recorded(_)));
        if self.jobs.is_live(offered.job, Role::Target) && !is_recorded {
            return;
        }
        if let Some(admitted) = self.admission.admit_target(cx, offered, deadline_ms) {
            self.has_worked = true;
            self.jobs.begin(cx, Role::Target, admitted);
        }
    }

    fn start_endpoint(&mut self, offered: Offered) {
        let cx = &mut self.cx;
        if self.jobs.is_live(offered.job, Role::Endpoint) {
            return self.jobs.repeat_endpoint_status(cx, offered.job);
        }
        match self.admission.admit_endpoint(cx, offered) {
            Ok(Some(admitted)) => {
                self.has_worked = true;
                self.jobs.begin(cx, Role::Endpoint, admitted);
            }
            Ok(None) => {}
            Err(refusal) => {
                endpoint::report_failure(cx, offered.job, refusal.status(), refusal.to_string())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_wire::{Down, ReadRequest};

    use crate::testing::*;
    use crate::{Config, Input};

    #[test]
    fn an_idle_agent_has_no_deadline() {
        let mut host = Host::new();
        host.run_command(JOB);
        assert!(host.agent.poll_timeout().is_some());
        host.end_command(JOB, covey_report::Outcome::ok());
        host.flush_journal();
        assert_eq!(host.agent.poll_timeout(), None);
    }

    #[test]
    fn a_program_on_trial_is_healthy_only_after_two_seconds_on_one_link() {
        let mut host = Host::with_config(Config { is_on_trial: true, ..config() });
        host.wait(1999);
        host.input(Input::Disconnected);
        host.wait(5000);
        host.connect();
        host.wait(1999);
        assert_eq!(host.take(), ["hello []"]);
        host.wait(1);
        assert_eq!(host.take(), ["ReportHealthy"]);
    }

    #[test]
    fn a_spool_is_read_only_while_the_host_may_answer() {
        let mut host = Host::new();
        let stream = covey_report::Stream::Stdout;
        let request = ReadRequest { reader: None, stream, offset: 0, length: 1 };
        host.receive(Down::Read { id: 1, job: JOB, request });
        assert_eq!(host.take(), ["ReadSpool"]);
        host.input(Input::Disconnected);
        host.receive(Down::Read { id: 2, job: JOB, request });
        host.assert_quiet();
    }
}
