//! One workload: its versions, which of them should run, and how its last reconciliation left it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use covey_api_types::{VersionInfo, VersionState, WorkloadInfo, WorkloadState};
use covey_scheduler::{Claim, Demand, Room};
use covey_types::{HostId, MonoTime};
use covey_workload::{Kind, RevisionId, WorkloadSpec, without_output};

use super::batch::Batch;
use super::catalog::Awaited;
use super::instances::Shape;
use super::update::Progress;
use super::usage;
use crate::api::{AuditAction, Caller};
use crate::context::{Context, Timer};
use crate::store::{
    UpdateRecord, VERSIONS, VersionOutcome, VersionRecord, WORKLOADS, WorkloadRecord,
};
use crate::text::{THE_MASTER, rfc3339};

/// Older versions are forgotten, unless an instance still has one.
const VERSIONS_KEPT: usize = 50;
/// Reports that come within this time share a reconciliation.
pub(super) const GATHER_MS: u64 = 2;

#[derive(Clone)]
pub(crate) struct Version {
    pub(crate) record: VersionRecord,
    pub(super) shape: Arc<Shape>,
}

pub(crate) struct Workload {
    pub(super) record: WorkloadRecord,
    versions: BTreeMap<u32, Version>,
    /// The indices that the next reconciliation looks at. A system workload's index is its host's number.
    pub(super) unsettled: BTreeSet<u32>,
    /// The indices that should run, and have an instance among the endpoints.
    pub(super) serving: BTreeSet<u32>,
    /// The hosts whose policies have refused a revision, until their agents connect again.
    pub(super) refusals: BTreeSet<(RevisionId, HostId)>,
    pub(super) progress: Option<Progress>,
    /// Only a user's request, or room that has come free, has it reconciled sooner.
    pub(super) rests_until: MonoTime,
    pub(super) standing: Standing,
    /// Since when it has been short of instances, as of the last evaluation of alerts.
    pub(super) short_since: Option<MonoTime>,
    /// Present if it is a batch.
    pub(super) batch: Option<Box<Batch>>,
}

#[derive(Default)]
pub(super) struct Standing {
    /// The indices that should run, and have no instance among the endpoints.
    pub(super) unavailable: u32,
    /// The indices that need a new instance, for which no host has been found.
    pub(super) pending: u32,
    /// The indices that an update has yet to bring to a proven instance.
    pub(super) remaining: u32,
    pub(super) stopping: u32,
    /// The indices of a stopped workload that may still run, on a host that is offline.
    pub(super) unconfirmed: u32,
    /// What is wrong with one index, or what it waits for.
    pub(super) trouble: Option<String>,
    /// What is wrong with an instance that keeps failing.
    pub(super) crash_loop: Option<String>,
    /// What all placements wait for.
    pub(super) waits_for: Option<String>,
}

/// The revisions of a workload's instances: of all, of those that are to run, and of its endpoints.
#[derive(Default)]
pub(super) struct InUse {
    pub(super) any: BTreeSet<RevisionId>,
    pub(super) active: BTreeSet<RevisionId>,
    pub(super) serving: BTreeSet<RevisionId>,
}

impl Standing {
    pub(super) fn note_unconfirmed(&mut self, host: &str, workload: &str, index: u32) {
        self.unconfirmed += 1;
        self.trouble =
            Some(format!("{host} is offline, and may run {workload}/{index} until it returns"));
    }
}

impl Version {
    pub(super) fn new(record: VersionRecord) -> Self {
        let WorkloadSpec { name, kind, instance, .. } = &record.spec;
        let mut demand = Demand::of(instance);
        let room = match &instance.inside {
            Some(reservation) => Room::Inside(reservation.clone()),
            None if *kind == Kind::Reservation => {
                demand.ports.clear();
                Room::Holds(name.clone())
            }
            None => Room::Host,
        };
        let shape = Shape {
            revision: record.revision,
            workload: name.clone(),
            spec: instance.clone(),
            claim: Claim {
                priority: instance.priority,
                demand,
                room,
                runs_once: instance.runs_once,
                ..Claim::default()
            },
            deployer: record.deployer.clone(),
        };
        Self { record, shape: shape.into() }
    }

    pub(super) fn describe(&self) -> VersionInfo {
        let VersionRecord { number, by, created_at, cause, outcome, .. } = &self.record;
        let is_batch = self.record.spec.kind == Kind::Batch;
        let (outcome, error) = match outcome {
            VersionOutcome::Updating if is_batch => (VersionState::Running, None),
            VersionOutcome::Healthy if is_batch => (VersionState::Finished, None),
            VersionOutcome::Updating => (VersionState::Updating, None),
            VersionOutcome::Healthy => (VersionState::Healthy, None),
            VersionOutcome::Failed(error) => (VersionState::Failed, Some(error.clone())),
            VersionOutcome::RolledBack(error) => (VersionState::RolledBack, Some(error.clone())),
            VersionOutcome::Superseded => (VersionState::Superseded, None),
        };
        VersionInfo {
            version: *number,
            user: by.clone(),
            created: rfc3339(*created_at),
            cause: cause.clone(),
            outcome,
            error,
            differences: Vec::new(),
        }
    }
}

impl Workload {
    /// `versions` must have the record's current one by the time that anything else is asked.
    pub(super) fn new(record: WorkloadRecord, versions: Vec<VersionRecord>) -> Self {
        Self {
            record,
            batch: versions.iter().any(|it| it.spec.kind == Kind::Batch).then(Box::default),
            versions: versions.into_iter().map(|it| (it.number, Version::new(it))).collect(),
            unsettled: BTreeSet::new(),
            serving: BTreeSet::new(),
            refusals: BTreeSet::new(),
            progress: None,
            rests_until: MonoTime::ZERO,
            standing: Standing::default(),
            short_since: None,
        }
    }

    pub(crate) fn record(&self) -> &WorkloadRecord {
        &self.record
    }

    pub(crate) fn current(&self) -> &Version {
        &self.versions[&self.record.current]
    }

    pub(crate) fn spec(&self) -> &WorkloadSpec {
        &self.current().record.spec
    }

    pub(crate) fn stable(&self) -> Option<&Version> {
        self.version(self.record.stable?)
    }

    pub(crate) fn version(&self, number: u32) -> Option<&Version> {
        self.versions.get(&number)
    }

    /// The versions of which instances may yet start: the current one, and then the one that a failed update would go back to.
    pub(super) fn wanted_versions(&self) -> impl Iterator<Item = &Version> {
        let fallback = self
            .stable()
            .filter(|it| it.record.number != self.record.current && self.record.update.is_some());
        let is_live = !self.record.is_stopped && self.record.ended_at.is_none();
        [self.current()].into_iter().chain(fallback).filter(move |_| is_live)
    }

    /// Oldest first.
    pub(crate) fn versions(&self) -> impl DoubleEndedIterator<Item = &Version> {
        self.versions.values()
    }

    /// The version that an instance of this revision counts as.
    pub(super) fn version_of(&self, revision: RevisionId) -> Option<&Version> {
        [self.current()]
            .into_iter()
            .chain(self.stable())
            .chain(self.versions().rev())
            .find(|it| it.record.revision == revision)
    }

    /// The revision that a spec would keep, so that instances which have it need no restart.
    pub(super) fn revision_for(&self, spec: &WorkloadSpec, deployer: &str) -> Option<RevisionId> {
        let known = self.versions.get(&self.record.current).into_iter().chain(self.stable());
        known
            .map(|it| &it.record)
            .find(|it| {
                it.spec.instance == spec.instance
                    && (it.deployer == deployer || spec.instance.secrets().is_empty())
            })
            .map(|it| it.revision)
    }

    pub(super) fn next_number(&self) -> u32 {
        self.versions.keys().next_back().map_or(1, |last| last + 1)
    }

    pub(super) fn refusing(&self, revision: RevisionId) -> BTreeSet<HostId> {
        self.refusals.iter().filter(|it| it.0 == revision).map(|it| it.1).collect()
    }

    pub(super) fn count(&self) -> u32 {
        match self.spec().kind {
            _ if self.record.is_stopped => 0,
            Kind::Service | Kind::Batch | Kind::Reservation => self.spec().count,
            Kind::System => self.serving.len() as u32 + self.standing.unavailable,
        }
    }

    /// Whether an instance on an online host has yet to stop.
    pub(crate) fn has_stopping_instances(&self) -> bool {
        self.standing.stopping > 0
    }

    pub(crate) fn state(&self) -> WorkloadState {
        let is_whole = self.standing.unavailable == 0
            && (self.spec().kind != Kind::System || !self.serving.is_empty());
        match &self.record.update {
            _ if self.record.is_stopped
                && self.standing.stopping + self.standing.unconfirmed > 0 =>
            {
                WorkloadState::Stopping
            }
            _ if self.record.is_stopped => WorkloadState::Stopped,
            Some(update) if update.is_rollback => WorkloadState::RollingBack,
            Some(update) if update.wave_ended_at.is_some() && !update.is_promoted => {
                WorkloadState::Paused
            }
            Some(_) => WorkloadState::Updating,
            None if matches!(self.current().record.outcome, VersionOutcome::Failed(_)) => {
                WorkloadState::Failed
            }
            None if self.batch.is_some() && self.record.ended_at.is_some() => {
                WorkloadState::Finished
            }
            None if self.batch.is_some() => WorkloadState::Running,
            None if is_whole => WorkloadState::Healthy,
            None => WorkloadState::Degraded,
        }
    }

    pub(crate) fn describe(&self) -> WorkloadInfo {
        let WorkloadRecord { name, owner, current, update, .. } = &self.record;
        let (state, waves) = (self.state(), update.as_ref().map_or(0, |it| it.waves));
        let note = match (&self.standing.waits_for, &self.current().record.outcome) {
            _ if state == WorkloadState::Paused => Some(format!(
                "wave {waves} has ended, and `covey workload promote {name}` starts the next"
            )),
            // A batch's progress has its failures.
            (_, VersionOutcome::Failed(error))
                if state == WorkloadState::Failed
                    && (self.batch.is_none() || self.record.awaits_others) =>
            {
                Some(error.clone())
            }
            (Some(what), _) => Some(format!("it waits for {what}")),
            (None, _)
                if self.standing.pending > 0
                    && self
                        .batch
                        .as_ref()
                        .is_some_and(|it| it.running.is_empty() && it.short_since.is_some()) =>
            {
                Some(format!("it waits for room; see `covey workload why {name}`"))
            }
            (None, _) => self.standing.trouble.clone(),
        };
        WorkloadInfo {
            name: name.clone(),
            kind: self.spec().kind,
            user: owner.clone(),
            priority: self.spec().instance.priority,
            version: *current,
            state,
            note,
            count: self.count(),
            healthy: self.serving.len() as u32,
            remaining: self.standing.remaining,
            pause: (state == WorkloadState::Paused).then(|| format!("{current}-{waves}")),
            unconfirmed: if self.standing.stopping == 0 { self.standing.unconfirmed } else { 0 },
            newest: self
                .versions()
                .rfind(|it| it.record.by != THE_MASTER)
                .unwrap_or(self.current())
                .describe(),
            batch: self.batch.as_ref().map(|it| it.progress(self.spec().count)),
            suggestions: usage::suggest(&self.record.usage, &self.spec().instance),
        }
    }

    /// Only those who may read its logs are told what its tasks have printed.
    pub(crate) fn describe_to(&self, caller: &Caller) -> WorkloadInfo {
        let mut info = self.describe();
        if !caller.owns(&self.record.owner) {
            let failures =
                info.batch.iter_mut().flat_map(|it| &mut it.failures).map(|it| &mut it.error);
            for text in info.note.iter_mut().chain(&mut info.newest.error).chain(failures) {
                text.truncate(without_output(text).len());
            }
        }
        info
    }

    pub(super) fn add_version(
        &mut self,
        cx: &mut Context,
        record: VersionRecord,
        is_from_file: bool,
        in_use: &InUse,
    ) {
        let previous = self.versions.get(&self.record.current).map(|it| &it.record);
        let is_same_revision = previous.is_some_and(|it| it.revision == record.revision);
        if is_same_revision && previous.is_some_and(|it| it.spec.count != record.spec.count) {
            self.record.scaled_to = Some(record.spec.count);
        }
        // A version that has never been whole is still worth going back to, if it serves.
        let is_batch = record.spec.kind == Kind::Batch;
        if self.record.stable.is_none() && !is_same_revision && !is_batch {
            self.record.stable =
                previous.filter(|it| in_use.serving.contains(&it.revision)).map(|it| it.number);
            self.record.scaled_to = None;
        }
        let goes_on = previous.is_some_and(|it| !replaces(it, &record));
        let under_way = self.record.update.take().filter(|it| goes_on && !it.is_rollback);
        let has_waves = in_use.serving.iter().any(|&it| it != record.revision)
            || self.stable().is_some_and(|it| {
                replaces(&it.record, &record) && in_use.active.contains(&it.record.revision)
            });
        // A release that has taken a dependency down must still be able to go back.
        let begins = self.record.is_stopped || is_batch || (is_from_file && !is_same_revision);
        self.record.awaits_others = !record.spec.after.is_empty()
            && (begins || (is_same_revision && self.record.awaits_others));
        self.supersede(cx);
        (self.record.is_stopped, self.record.ended_at) = (false, None);
        self.make_current(cx, record);
        if is_batch {
            self.batch =
                self.batch.take().filter(|_| is_same_revision).or_else(|| Some(Box::default()));
            self.save(cx);
        } else {
            self.begin_update(
                cx,
                under_way.unwrap_or(UpdateRecord { has_waves, ..UpdateRecord::default() }),
            );
        }

        let old = Vec::from_iter(self.versions.keys().rev().skip(VERSIONS_KEPT).copied());
        for number in old {
            let revision = self.versions[&number].record.revision;
            let is_needed = in_use.any.contains(&revision)
                && self.version_of(revision).is_some_and(|it| it.record.number == number);
            if !is_needed && self.record.stable != Some(number) {
                self.versions.remove(&number);
                cx.stage(VERSIONS.delete((self.record.id, number)));
            }
        }
    }

    /// Starts an update to the current version, unless one is under way, so that a client can follow it to a verdict.
    pub(super) fn expect_health(&mut self, cx: &mut Context) {
        if self.record.update.is_none() && self.batch.is_none() {
            self.begin_update(cx, UpdateRecord::default());
        }
    }

    /// Returns what it waits for, if it still must wait for the workloads of `after`.
    pub(super) fn await_others(
        &mut self,
        cx: &mut Context,
        awaited: Option<&Awaited>,
    ) -> Option<String> {
        match awaited {
            _ if !self.record.awaits_others => None,
            Some(Awaited::Unhealthy(name)) => Some(format!("{name} to be healthy")),
            Some(Awaited::EndedBatch(name)) => Some(format!("{name} to finish")),
            Some(Awaited::RunningBatch(name)) => {
                // A batch may take longer than any update may.
                self.progress = None;
                Some(format!("{name} to finish"))
            }
            None => {
                (self.record.awaits_others, self.progress) = (false, None);
                self.save(cx);
                None
            }
        }
    }

    pub(super) fn conclude_batch(&mut self, cx: &mut Context, outcome: VersionOutcome) {
        let is_over = outcome != VersionOutcome::Updating;
        self.batch.iter_mut().for_each(|batch| batch.note_whether_over(is_over));
        if outcome != self.current().record.outcome || is_over != self.record.ended_at.is_some() {
            self.record.ended_at = is_over.then_some(cx.now.wall);
            self.set_outcome(cx, outcome);
            self.save(cx);
        }
    }

    pub(super) fn stop(&mut self, cx: &mut Context) {
        self.supersede(cx);
        (self.record.is_stopped, self.record.update) = (true, None);
        self.save(cx);
    }

    pub(super) fn succeed(&mut self, cx: &mut Context) {
        // With no instance, new tasks have shown nothing.
        let current = &self.current().record;
        if current.spec.count > 0 || self.stable().is_some_and(|it| !replaces(&it.record, current))
        {
            (self.record.stable, self.record.scaled_to) = (Some(self.record.current), None);
        }
        self.record.update = None;
        self.set_outcome(cx, VersionOutcome::Healthy);
        self.save(cx);
    }

    /// Goes back to the stable version, if that has other tasks or hosts.
    pub(super) fn fail(&mut self, cx: &mut Context, error: String) {
        let current = &self.current().record;
        let fallback =
            self.stable().map(|it| &it.record).filter(|it| replaces(it, current)).cloned();
        let going_back = fallback
            .as_ref()
            .map(|it| format!(", and goes back to version {}", it.number))
            .unwrap_or_default();
        let detail = format!(
            "version {} of the workload {} has failed{going_back}: {error}",
            current.number, self.record.name
        );
        cx.audit(THE_MASTER, AuditAction::Control, None, without_output(&detail));
        self.record.update = None;
        if let Some(old) = fallback {
            self.set_outcome(cx, VersionOutcome::RolledBack(error));
            (self.record.current, self.record.awaits_others) =
                (old.number, self.record.awaits_others && self.serving.is_empty());
            if let Some(count) = self.record.scaled_to.filter(|&count| count != old.spec.count) {
                let scaled = VersionRecord {
                    number: self.next_number(),
                    spec: WorkloadSpec { count, ..old.spec },
                    by: THE_MASTER.into(),
                    created_at: cx.now.wall,
                    cause: format!("rollback to {}, scaled to {count}", old.number),
                    outcome: VersionOutcome::Updating,
                    ..old
                };
                self.make_current(cx, scaled);
            }
            self.begin_update(cx, UpdateRecord { is_rollback: true, ..UpdateRecord::default() });
        } else {
            self.set_outcome(cx, VersionOutcome::Failed(error));
            self.save(cx);
        }
    }

    pub(super) fn wake_soon(&self, cx: &mut Context) {
        cx.wake_within(Timer::Workload(self.record.id), self.rest_ms(cx));
    }

    pub(super) fn rest_ms(&self, cx: &Context) -> u64 {
        GATHER_MS.max(self.rests_until.ms_since(cx.now.steady))
    }

    pub(super) fn save(&self, cx: &mut Context) {
        cx.stage(WORKLOADS.put(self.record.id, &self.record));
    }

    fn make_current(&mut self, cx: &mut Context, record: VersionRecord) {
        cx.stage(VERSIONS.put((self.record.id, record.number), &record));
        self.record.current = record.number;
        self.versions.insert(record.number, Version::new(record));
    }

    fn begin_update(&mut self, cx: &mut Context, update: UpdateRecord) {
        (self.record.update, self.progress) = (Some(update), None);
        self.save(cx);
    }

    fn supersede(&mut self, cx: &mut Context) {
        if self
            .versions
            .get(&self.record.current)
            .is_some_and(|it| it.record.outcome == VersionOutcome::Updating)
        {
            self.set_outcome(cx, VersionOutcome::Superseded);
        }
    }

    fn set_outcome(&mut self, cx: &mut Context, outcome: VersionOutcome) {
        if let Some(Version { record, .. }) = self.versions.get_mut(&self.record.current) {
            record.outcome = outcome;
            cx.stage(VERSIONS.put((self.record.id, record.number), record));
        }
    }
}

/// Whether to go from one version to the other may replace instances.
fn replaces(one: &VersionRecord, other: &VersionRecord) -> bool {
    one.revision != other.revision
        || one.spec.constraints.selection() != other.spec.constraints.selection()
}
