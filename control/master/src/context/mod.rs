//! What every subsystem works with: the time, the committed store, and all that a turn has yet to write,
//! send or tell. It makes no decisions.

mod audit_log;
mod commits;
mod events;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use covey_api_types::AuditRecord;
use covey_report::plain_text;
use covey_spec::JobKind;
use covey_stats::Tally;
use covey_types::{CipherKey, HostId, JobId, MonoTime, Now, TimerQueue};
use covey_wire::Down;

use self::audit_log::AuditLog;
pub(crate) use self::commits::{CommitStart, Urgency};
use self::commits::{Commits, Deferred};
pub(crate) use self::events::{Event, JobEvent, SyncResult, Timer};
use crate::api::{AuditAction, Effect};
use crate::config::{Config, Signer};
use crate::defect::Planted;
use crate::store::{
    AuditedHosts, Change, HISTORY, History, JOBS, ReadTables, Store, StoreError, Unindexed,
};
use crate::text::rfc3339;

/// An agent that has lost its link may wait this long before it tries to connect again.
pub(crate) const RECONNECT_MS: u64 = 10_000;

pub(crate) struct Context {
    pub(crate) now: Now,
    pub(crate) config: Config,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) signer: Box<dyn Signer>,
    /// The fleet's epoch, which never changes during a lead.
    pub(crate) epoch: u64,
    /// When this master began to lead.
    pub(crate) lead_began: MonoTime,
    pub(crate) timers: TimerQueue<Timer>,
    pub(crate) counters: Counters,
    pub(crate) defect: Planted,
    random: blake3::OutputReader,
    last_job: Option<JobId>,
    store_tested_at: Option<MonoTime>,
    audit_log: AuditLog,
    commits: Commits,
    events: VecDeque<Event>,
    outbox: VecDeque<Outgoing>,
    effects: VecDeque<Effect>,
}

/// Counts since this master began to lead, for metrics and alerts.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) totals: BTreeMap<JobKind, Tally>,
    pub(crate) refusals: u64,
    pub(crate) security_events: u64,
}

/// A message that the network has yet to route. It is dropped for a host that is offline.
pub(crate) enum Outgoing {
    ToOne(HostId, Down),
    ToMany(Vec<HostId>, Down),
}

impl Context {
    pub(crate) fn load(
        config: Config,
        store: Arc<dyn Store>,
        signer: Box<dyn Signer>,
        epoch: u64,
    ) -> Result<Self, StoreError> {
        let mut history: History = store.get(HISTORY, ())?.unwrap_or_default();
        let newest_job =
            store.down_from(JOBS, JobId(u64::MAX)).next().transpose()?.map(|job| job.id);
        let audit_log = AuditLog::load(&*store)?;
        history.unindexed.get_or_insert(Unindexed {
            jobs: newest_job.map_or(0, |id| id.0),
            audit_records: audit_log.last_number(),
        });
        Ok(Self {
            now: Now::default(),
            random: blake3::Hasher::new_keyed(&config.seed).finalize_xof(),
            config,
            signer,
            epoch,
            lead_began: MonoTime::ZERO,
            timers: TimerQueue::default(),
            counters: Counters::default(),
            defect: Planted::default(),
            last_job: newest_job.max(Some(JobId(history.horizon))),
            store_tested_at: None,
            audit_log,
            commits: Commits::new(history),
            store,
            events: VecDeque::new(),
            outbox: VecDeque::new(),
            effects: VecDeque::new(),
        })
    }

    pub(crate) fn begin_lead(&mut self, now: Now) {
        self.now = now;
        self.lead_began = now.steady;
    }

    /// Returns a number that no one who lacks the seed can predict.
    pub(crate) fn random(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.random.fill(&mut bytes);
        u64::from_le_bytes(bytes)
    }

    pub(crate) fn random_key(&mut self) -> CipherKey {
        let mut secret = [0; 32];
        self.random.fill(&mut secret);
        CipherKey::new(secret)
    }

    /// Returns an id for a job, a flow or a proposal, which is above every earlier one.
    pub(crate) fn next_job_id(&mut self) -> JobId {
        let id = JobId::next(self.last_job, self.now.wall, self.random());
        self.last_job = Some(id);
        id
    }

    pub(crate) fn last_job_id(&self) -> Option<JobId> {
        self.last_job
    }

    /// Adds a write to the next commit.
    pub(crate) fn stage(&mut self, change: Change) {
        self.commits.stage(change);
    }

    pub(crate) fn stage_all(&mut self, changes: impl IntoIterator<Item = Change>) {
        changes.into_iter().for_each(|change| self.stage(change));
    }

    /// The record of how much history there is. It is stored with the next commit.
    pub(crate) fn history_mut(&mut self) -> &mut History {
        self.commits.history_mut()
    }

    /// Makes the next commit go through Raft, even if nothing has changed.
    pub(crate) fn force_commit(&mut self) {
        self.commits.history_mut();
    }

    /// Like [`Self::force_commit`], for a health check. Anyone may ask for one, so there is at most one a second.
    pub(crate) fn test_store(&mut self) {
        if self.store_tested_at.is_none_or(|at| self.now.steady.ms_since(at) >= 1000) {
            self.store_tested_at = Some(self.now.steady);
            self.force_commit();
        }
    }

    /// The number of the commit that what is staged now will be in.
    pub(crate) fn next_commit(&self) -> u64 {
        self.commits.next_number()
    }

    pub(crate) fn is_committed(&self, commit: u64) -> bool {
        self.commits.is_durable(commit)
    }

    /// Adds a record to the audit log. It is committed together with the change that it tells of.
    pub(crate) fn audit(
        &mut self,
        actor: &str,
        action: AuditAction,
        job: Option<JobId>,
        detail: &str,
    ) {
        self.audit_about(None, actor, action, job, detail);
    }

    /// Like [`Self::audit`], for a record that a search for any of `hosts` must find.
    pub(crate) fn audit_about(
        &mut self,
        hosts: Option<AuditedHosts>,
        actor: &str,
        action: AuditAction,
        job: Option<JobId>,
        detail: &str,
    ) {
        let record = AuditRecord {
            time: rfc3339(self.now.wall),
            actor: actor.into(),
            action: action.name().into(),
            job,
            detail: plain_text(detail),
            ..AuditRecord::default()
        };
        self.audit_log.append(&mut self.commits, record, hosts.as_ref());
    }

    /// Like [`Self::audit`], for what anyone can cause as often as they like. Past a rate for each actor
    /// and action, records are only counted.
    pub(crate) fn audit_limited(
        &mut self,
        actor: &str,
        action: AuditAction,
        job: Option<JobId>,
        detail: &str,
    ) {
        if let Some(detail) = self.audit_log.admit(self.now.steady, actor, action, detail) {
            self.audit(actor, action, job, &detail);
        }
    }

    pub(crate) fn send(&mut self, host: HostId, message: Down) {
        self.outbox.push_back(Outgoing::ToOne(host, message));
    }

    pub(crate) fn send_all(&mut self, hosts: Vec<HostId>, message: Down) {
        if !hosts.is_empty() {
            self.outbox.push_back(Outgoing::ToMany(hosts, message));
        }
    }

    /// Tells other subsystems, before the next input.
    pub(crate) fn emit(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub(crate) fn effect(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// Emits an event once all that has been staged so far is durable.
    pub(crate) fn emit_after_commit(&mut self, event: Event) {
        self.commits.defer(Deferred::Event(event));
    }

    pub(crate) fn effect_after_commit(&mut self, effect: Effect) {
        self.commits.defer(Deferred::Effect(Box::new(effect)));
    }

    pub(crate) fn has_room(&self) -> bool {
        self.commits.has_room()
    }

    pub(crate) fn start_commit(&mut self) -> CommitStart {
        self.commits.start(self.now.steady, &mut self.effects)
    }

    /// Sets how soon whatever `work` stages or defers must be committed.
    pub(crate) fn with_urgency(&mut self, urgency: Urgency, work: impl FnOnce(&mut Self)) {
        let outer = std::mem::replace(&mut self.commits.urgency, urgency);
        work(self);
        self.commits.urgency = outer;
    }

    /// Sets a timer, unless it is set for sooner.
    pub(crate) fn wake_within(&mut self, timer: Timer, ms: u64) {
        let at = self.now.steady.plus_ms(ms);
        self.timers.set(timer, self.timers.get(timer).map_or(at, |set| set.min(at)));
    }

    /// The next deadline of a timer or of a commit.
    pub(crate) fn poll_timeout(&self) -> Option<MonoTime> {
        self.timers.earliest().into_iter().chain(self.commits.poll_timeout()).min()
    }

    /// Queues all that waited for the commit in flight, in its order.
    pub(crate) fn finish_commit(&mut self) {
        for deferred in self.commits.finish() {
            self.events.push_back(match deferred {
                Deferred::Event(event) => event,
                Deferred::Effect(effect) => Event::Effect(effect),
            });
        }
    }

    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub(crate) fn poll_outgoing(&mut self) -> Option<Outgoing> {
        self.outbox.pop_front()
    }

    pub(crate) fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }
}
