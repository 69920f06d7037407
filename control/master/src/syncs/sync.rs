//! One sync: which jobs it needs now.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use covey_access::Scope;

use covey_api_types::{SyncHost, SyncInfo};
use covey_hosts::Inventory;
use covey_report::Status;
use covey_spec::{ArtifactReference, JobRequest, Pace};
use covey_types::{HostId, JobId, MonoTime, Timestamp};

use super::members::Members;
use super::place::Place;
use super::rollout::{self, Step, Tally};
use super::{SyncView, status};
use crate::api::Caller;
use crate::artifacts::Catalog;
use crate::context::{Context, RECONNECT_MS, SyncResult, Timer};
use crate::defect::Defect;
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::store::{
    JobRecord, Prefetch, Release, SYNCS, SyncHostRecord, SyncRecord, SyncRollout, SyncTask,
};

pub(crate) struct Sync {
    pub(super) record: SyncRecord,
    pub(super) request: JobRequest,
    pub(super) pace: Pace,
    place: Place,
    /// The artifact's name, and the tag or version that is followed.
    pub(super) name: String,
    pub(super) label: String,
    pub(super) members: Members,
    /// Why the selection can no longer be worked out, as when its group has been removed. The members then stay as they were.
    pub(super) selection_error: Option<String>,
    next_check: Option<MonoTime>,
    /// Since when some host has not been current, as of the last evaluation of alerts.
    behind_since: Option<MonoTime>,
}

/// A job that a sync needs.
pub(crate) struct JobOrder {
    pub(crate) task: SyncTask,
    pub(crate) release: Release,
    pub(crate) hosts: Vec<HostId>,
}

impl Sync {
    pub(super) fn new(
        cx: &mut Context,
        record: SyncRecord,
        members: Members,
        catalog: &Catalog,
    ) -> Result<Self, ApiError> {
        let request = record.job.parse()?;
        let reference = request.as_push().and_then(|push| push.artifact()).unwrap_or_default();
        let (name, label) = ArtifactReference::split(reference).map_err(ApiError::invalid)?;
        let is_file = catalog.get(record.target.artifact).is_some_and(|it| !it.is_folder());
        let mut sync = Self {
            members,
            place: Place::of(&request, is_file.then_some(&name)),
            pace: request.pace()?,
            next_check: record.every_ms.map(|ms| cx.now.steady.plus_ms(ms.min(RECONNECT_MS))),
            selection_error: None,
            behind_since: None,
            record,
            request,
            name,
            label,
        };
        if sync.record.epoch != cx.epoch {
            sync.record.epoch = cx.epoch;
            for host in Vec::from_iter(sync.member_hosts()) {
                sync.members.update(cx, host, |row| (row.is_installed, row.job) = (false, None));
            }
            sync.pause(cx, "the master was restored or promoted, and hosts may be ahead of it; check the tag, and then resume the sync".into());
        }
        sync.wake(cx);
        Ok(sync)
    }

    pub(crate) fn record(&self) -> &SyncRecord {
        &self.record
    }

    pub(crate) fn request(&self) -> &JobRequest {
        &self.request
    }

    pub(crate) fn place(&self) -> &Place {
        &self.place
    }

    pub(crate) fn artifact_name(&self) -> &str {
        &self.name
    }

    pub(crate) fn follows(&self, name: &str, label: &str) -> bool {
        self.name == name && self.label == label
    }

    pub(crate) fn has_member(&self, host: HostId) -> bool {
        self.members.get(host).is_some()
    }

    pub(crate) fn member_hosts(&self) -> impl Iterator<Item = HostId> {
        self.members.all().map(|row| row.host)
    }

    /// Whether this sync has begun to write its destination on the host.
    pub(crate) fn occupies(&self, host: HostId) -> bool {
        self.members.get(host).is_some_and(|row| row.version.is_some() || row.job.is_some())
    }

    pub(crate) fn occupies_any(&self, hosts: &[HostId]) -> bool {
        let mut own = self.member_hosts();
        if hosts.len() <= self.members.all().len() {
            hosts.iter().any(|&host| self.occupies(host))
        } else {
            own.any(|host| hosts.binary_search(&host).is_ok() && self.occupies(host))
        }
    }

    pub(crate) fn is_visible_to(&self, catalog: &Catalog, caller: &Caller) -> bool {
        caller.owns(&self.record.user)
            || catalog.name(&self.name).is_some_and(|it| it.owner == caller.name())
    }

    pub(super) fn releases(&self) -> impl Iterator<Item = &Release> {
        let SyncRecord { target, passed, .. } = &self.record;
        [target].into_iter().chain(passed.iter().filter(|it| it.artifact != target.artifact))
    }

    /// A release waits for a second person if it goes to many hosts, or if its publisher's or the sync's owner's jobs do.
    pub(crate) fn needs_approval(&self, view: SyncView) -> bool {
        let users = [Some(&self.record.user), view.catalog.name(&self.name).map(|it| &it.owner)];
        let is_watched = |name: &String| {
            view.access.users.named(name).is_ok_and(|user| user.limits.needs_approval)
        };
        view.access.rules.is_large(self.members.all().len())
            || users.into_iter().flatten().any(is_watched)
    }

    /// Whether a live job of this sync is for a release that no host should go to any more.
    pub(crate) fn is_obsolete(&self, job: &JobRecord) -> bool {
        match job.sync.map(|it| it.task) {
            _ if job.is_inherited => true,
            Some(SyncTask::Prefetch) => self
                .record
                .rollout
                .as_ref()
                .is_none_or(|it| it.prefetch != Prefetch::Running(job.id)),
            Some(SyncTask::Install | SyncTask::Check) => {
                self.releases().all(|it| Some(it.artifact) != job.artifact)
            }
            Some(SyncTask::Command) | None => false,
        }
    }

    pub(crate) fn wake(&self, cx: &mut Context) {
        cx.wake_within(Timer::Sync(self.record.id), 0);
    }

    /// Jobs that have begun go on.
    pub(crate) fn pause(&mut self, cx: &mut Context, why: String) {
        self.record.pause = Some(why);
        self.save(cx);
    }

    /// Also ends a pause between waves, and tries again whatever has failed or been refused.
    pub(crate) fn resume(&mut self, cx: &mut Context) {
        let was_paused = self.record.pause.take().is_some();
        if let Some(rollout) = &mut self.record.rollout {
            if matches!(rollout.prefetch, Prefetch::Refused(_)) {
                rollout.prefetch = Prefetch::Due;
            }
            rollout.departed_errors.clear();
            if rollout.wave_ended_at.is_some() && !was_paused {
                rollout::open_wave(rollout, &self.pace, self.members.all().len());
            }
        }
        self.members.forget_failures(cx);
        self.save(cx);
        self.wake(cx);
    }

    pub(super) fn follow_tag(&mut self, cx: &mut Context, view: SyncView) {
        self.follow_repeated_puts(cx, view.catalog);
        if let Some(named) = view
            .catalog
            .resolve(&self.name, &self.label)
            .filter(|it| it.id() != self.record.target.artifact)
        {
            self.record.target = Release {
                number: self.record.target.number + 1,
                artifact: named.id(),
                version: named.version.clone(),
            };
            self.members.set_target(named.id());

            self.behind_since = None;
            self.begin_rollout(cx, view);
        }
    }

    /// A version whose copies were all lost has another id once it is put again. That is no new release.
    fn follow_repeated_puts(&mut self, cx: &mut Context, catalog: &Catalog) {
        let SyncRecord { target, passed, .. } = &mut self.record;
        let mut has_changed = false;
        for release in [target].into_iter().chain(passed) {
            if let Some(new) = catalog
                .resolve(&self.name, &release.version)
                .filter(|it| it.id() != release.artifact)
            {
                self.members.replace_artifact(cx, release.artifact, new.id());
                (release.artifact, has_changed) = (new.id(), true);
            }
        }
        if has_changed {
            self.save(cx);
            self.wake(cx);
        }
    }

    /// A release with no waves, no limit on errors and no need of approval has passed at once.
    pub(super) fn begin_rollout(&mut self, cx: &mut Context, view: SyncView) {
        let SyncRecord { target, passed, .. } = &self.record;
        let is_rollback = passed.as_ref().is_some_and(|it| it.artifact == target.artifact);
        let needs_prefetch =
            !is_rollback && (!self.pace.batch.is_empty() || self.needs_approval(view));
        if needs_prefetch || self.pace.max_errors.is_some() {
            let prefetch = if needs_prefetch { Prefetch::Due } else { Prefetch::Done };
            self.record.rollout = Some(SyncRollout { prefetch, ..SyncRollout::default() });
            self.save(cx);
        } else {
            self.pass(cx);
        }
        self.wake(cx);
    }

    /// To set a failed host aside must not let the release go on to the next one. Call it before hosts leave the selection.
    pub(super) fn note_errors(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        among: Option<&BTreeSet<HostId>>,
    ) {
        let SyncRecord { rollout: Some(rollout), target, .. } = &mut self.record else { return };
        let is_error = |row: &&SyncHostRecord| {
            row.release == target.number
                && !row.is_at(target.artifact)
                && (row.failure.is_some() || !hosts.is_online(row.host))
        };
        let count = rollout.departed_errors.len();
        match among {
            Some(among) => rollout.departed_errors.extend(
                among
                    .iter()
                    .filter_map(|&host| self.members.get(host))
                    .filter(is_error)
                    .map(|row| row.host),
            ),
            None => rollout
                .departed_errors
                .extend(self.members.unsettled().filter(is_error).map(|row| row.host)),
        }
        if rollout.departed_errors.len() > count {
            self.save(cx);
        }
    }

    /// Works the selection out again, for the hosts of `among` or for all. Returns whether any of those is, or was, a member.
    ///
    /// A member that its owner can no longer see stays one, so that it shows as failed and does not just vanish.
    pub(super) fn choose_members(
        &mut self,
        cx: &mut Context,
        inventory: &Inventory,
        owner: &Scope,
        among: Option<&BTreeSet<HostId>>,
    ) -> bool {
        let selected = inventory.members(&self.request.selection);
        if among.is_none() {
            self.selection_error = selected.as_ref().err().map(ToString::to_string);
        }
        let still_enrolled =
            |_| self.member_hosts().filter(|&host| inventory.get(host).is_some()).collect();
        let mut selected = selected.unwrap_or_else(still_enrolled);
        selected.retain(|&host| {
            self.has_member(host) || owner.visible().is_none_or(|it| it.contains(&host))
        });
        let before = match among {
            Some(hosts) => {
                BTreeSet::from_iter(hosts.iter().copied().filter(|&host| self.has_member(host)))
            }
            None => self.member_hosts().collect(),
        };
        before.difference(&selected).for_each(|&host| self.members.remove(cx, host));
        selected.difference(&before).for_each(|&host| self.members.insert(cx, host));
        !before.is_empty() || !selected.is_empty()
    }

    /// The sync's prefetch, if it waits for one to end.
    pub(crate) fn running_prefetch(&self) -> Option<JobId> {
        if let Prefetch::Running(job) = self.record.rollout.as_ref()?.prefetch {
            Some(job)
        } else {
            None
        }
    }

    pub(crate) fn set_prefetch(&mut self, cx: &mut Context, prefetch: Prefetch) {
        if let Some(rollout) = &mut self.record.rollout {
            rollout.prefetch = prefetch;
            self.save(cx);
        }
    }

    /// Takes the rollout as far as it can go, and returns the jobs to start. The caller reports on each by
    /// [`Self::handle_started`] or [`Self::handle_refused`].
    pub(crate) fn plan(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        is_checking: bool,
    ) -> Vec<JobOrder> {
        if self.record.pause.is_some() {
            return Vec::new();
        }
        let mut orders = Vec::from_iter(self.advance_rollout(cx, hosts));
        orders.extend(self.plan_hosts(cx, hosts));
        let drain_ends = self
            .members
            .unsettled()
            .filter_map(|row| hosts.registry.drain_of(row.host, cx.now.wall)?.until);
        drain_ends.min().into_iter().for_each(|time| self.wake_at(cx, time));
        if let Some((due, every_ms)) = self.next_check.zip(self.record.every_ms) {
            if due <= cx.now.steady {
                self.next_check = Some(cx.now.steady.plus_ms(every_ms));
                orders.extend(
                    self.releases()
                        .filter(|_| !is_checking)
                        .filter_map(|it| self.plan_check(cx, hosts, it)),
                );
            }
            cx.wake_within(
                Timer::Sync(self.record.id),
                self.next_check.map_or(every_ms, |at| at.ms_since(cx.now.steady)),
            );
        }
        orders
    }

    pub(crate) fn handle_started(&mut self, cx: &mut Context, order: &JobOrder, job: JobId) {
        match order.task {
            SyncTask::Prefetch => self.set_prefetch(cx, Prefetch::Running(job)),
            SyncTask::Install | SyncTask::Command => order
                .hosts
                .iter()
                .for_each(|&host| self.members.update(cx, host, |row| row.job = Some(job))),
            SyncTask::Check => {}
        }
    }

    pub(crate) fn handle_refused(
        &mut self,
        cx: &mut Context,
        task: SyncTask,
        hosts: &[HostId],
        error: &str,
    ) {
        for &host in hosts.iter().filter(|_| task != SyncTask::Prefetch) {
            // A host that can no longer be checked is not known to be current.
            self.members.update(cx, host, |row| row.is_installed &= task != SyncTask::Check);
            self.members.handle_refused(cx, host, error);
        }
        self.wake(cx);
    }

    pub(super) fn handle_result(
        &mut self,
        cx: &mut Context,
        SyncResult { job, part, artifact, host, outcome }: SyncResult,
    ) {
        if part.task == SyncTask::Command && outcome.status == Status::Ok {
            self.members.forget_owed_command(cx, host);
        }
        let Some(row) = self.members.get(host) else { return };
        let may_have_drifted = outcome.changed == Some(true)
            || matches!(outcome.status, Status::Failed | Status::Denied);
        match part.task {
            SyncTask::Install if row.job == Some(job) => {
                let version = self
                    .releases()
                    .find(|it| Some(it.artifact) == artifact)
                    .map(|it| it.version.clone());
                self.members.handle_installed(cx, host, job, version, &outcome);
            }
            SyncTask::Command if row.job == Some(job) => {
                self.members.handle_command_ended(cx, host, job, &outcome)
            }
            SyncTask::Check if may_have_drifted && artifact.is_some_and(|it| row.is_at(it)) => {
                self.members.update(cx, host, |row| row.is_installed = false)
            }
            _ => {}
        }
    }

    /// How long some host that is not drained has not been current.
    pub(super) fn time_behind(&mut self, cx: &Context, hosts: &Hosts) -> Option<Duration> {
        let is_behind = self.selection_error.is_some()
            || self
                .members
                .unsettled()
                .any(|row| hosts.registry.drain_of(row.host, cx.now.wall).is_none());
        self.behind_since = is_behind.then(|| self.behind_since.unwrap_or(cx.now.steady));
        Some(cx.now.steady.since(self.behind_since?))
    }

    pub(crate) fn describe(&self, cx: &Context, view: SyncView) -> SyncInfo {
        status::describe(self, cx, view)
    }

    pub(crate) fn describe_hosts(&self, hosts: &Hosts) -> Vec<SyncHost> {
        status::describe_hosts(self, hosts)
    }

    /// Gives the target to the hosts whose turn it is. Returns the prefetch, if that is due.
    fn advance_rollout(&mut self, cx: &mut Context, hosts: &Hosts) -> Option<JobOrder> {
        let now = cx.now.wall;
        loop {
            let mut rollout = self.record.rollout.clone()?;
            match rollout.prefetch {
                Prefetch::Due => {
                    return self.order(SyncTask::Prefetch, &self.record.target, |row| {
                        is_available(hosts, row, now)
                    });
                }
                Prefetch::Running(_) | Prefetch::Refused(_) => return None,
                Prefetch::Done => {}
            }
            let tally = Tally::of(&self.members, &self.record, hosts, now);
            let may_be_reconnecting = tally.offline > 0 && hosts.may_be_reconnecting(cx);
            if may_be_reconnecting {
                cx.wake_within(
                    Timer::Sync(self.record.id),
                    cx.lead_began.plus_ms(RECONNECT_MS).ms_since(cx.now.steady),
                );
            }
            let may_pass = self.members.count_current() > 0 && !may_be_reconnecting;
            match rollout::next_step(&rollout, &self.pace, &tally, may_pass, now) {
                Step::Halt | Step::AwaitHosts | Step::AwaitResume => return None,
                Step::PauseUntil(end) => {
                    self.wake_at(cx, end);
                    return None;
                }
                Step::Pass => {
                    self.pass(cx);
                    return None;
                }
                Step::OpenWave => {
                    rollout::open_wave(&mut rollout, &self.pace, self.members.all().len())
                }
                Step::BeginPause => rollout.wave_ended_at = Some(now),
                Step::Admit(count) => {
                    let room = self.pace.fanout.map_or(count, |most| {
                        (most as usize)
                            .saturating_sub(tally.busy.max(tally.under_way as usize))
                            .min(count)
                    });
                    let chosen =
                        rollout::next_in_turn(&tally, &self.members, &self.record, hosts, room);
                    if chosen.is_empty() {
                        return None;
                    }
                    rollout.started += chosen.len() as u32;
                    chosen
                        .into_iter()
                        .for_each(|host| self.members.assign(cx, host, &self.record.target));
                }
            }
            self.record.rollout = Some(rollout);
            self.save(cx);
        }
    }

    /// Orders the installs and commands of the hosts that have had their turn, and of those that are catching up.
    fn plan_hosts(&mut self, cx: &mut Context, hosts: &Hosts) -> Vec<JobOrder> {
        let now = cx.now.wall;
        // No more hosts catch up at once than the last wave has.
        let at_once = rollout::wave_size(&self.pace, usize::MAX, self.members.all().len())
            .min(self.pace.fanout.unwrap_or(u32::MAX));
        let mut room = (at_once as usize)
            .saturating_sub(Tally::of(&self.members, &self.record, hosts, now).busy);
        let mut orders = BTreeMap::new();
        for host in Vec::from_iter(
            self.members
                .unsettled()
                .filter(|row| row.job.is_none() && hosts.is_online(row.host))
                .map(|row| row.host),
        ) {
            let Some((row, release)) = self
                .members
                .get(host)
                .and_then(|row| Some((row, self.release_for(cx, row)?.clone())))
            else {
                continue;
            };
            let is_new = row.release != release.number;
            if row.is_at(release.artifact) || hosts.registry.drain_of(host, now).is_some() {
                continue;
            }
            if let Some(failure) =
                row.failure.as_ref().filter(|it| !is_new && it.retry_at.is_none_or(|at| now < at))
            {
                failure.retry_at.into_iter().for_each(|time| self.wake_at(cx, time));
                continue;
            }
            let is_installed = row.is_installed && row.artifact == Some(release.artifact);
            let has_turn = self.record.rollout.is_some() && release == self.record.target;
            if !is_installed && !has_turn {
                let Some(left) = room.checked_sub(1) else { continue };
                room = left;
            }
            if is_new {
                self.members.assign(cx, host, &release);
            }
            let task = if is_installed { SyncTask::Command } else { SyncTask::Install };
            orders
                .entry((task, release.number))
                .or_insert_with(|| JobOrder { task, release, hosts: Vec::new() })
                .hosts
                .push(host);
        }
        orders.into_values().collect()
    }

    fn plan_check(&self, cx: &Context, hosts: &Hosts, release: &Release) -> Option<JobOrder> {
        self.order(SyncTask::Check, release, |row| {
            row.is_at(release.artifact) && is_available(hosts, row, cx.now.wall)
        })
    }

    /// The release that a host should be at. `None` if it must wait for its turn as it is.
    fn release_for(&self, cx: &Context, row: &SyncHostRecord) -> Option<&Release> {
        let SyncRecord { target, passed, .. } = &self.record;
        if row.release == target.number {
            Some(target)
        } else {
            passed.as_ref().filter(|it| {
                row.release <= it.number || cx.defect.is(Defect::CatchesUpFromUnpassed)
            })
        }
    }

    fn order(
        &self,
        task: SyncTask,
        release: &Release,
        is_chosen: impl Fn(&SyncHostRecord) -> bool,
    ) -> Option<JobOrder> {
        let hosts =
            Vec::from_iter(self.members.all().filter(|row| is_chosen(row)).map(|row| row.host));
        (!hosts.is_empty()).then(|| JobOrder { task, release: release.clone(), hosts })
    }

    fn pass(&mut self, cx: &mut Context) {
        self.record.passed = Some(self.record.target.clone());
        self.record.rollout = None;
        self.save(cx);
    }

    fn wake_at(&self, cx: &mut Context, time: Timestamp) {
        cx.wake_within(Timer::Sync(self.record.id), time.ms_since(cx.now.wall).max(1));
    }

    fn save(&self, cx: &mut Context) {
        cx.stage(SYNCS.put(self.record.id, &self.record));
    }
}

fn is_available(hosts: &Hosts, row: &SyncHostRecord, now: Timestamp) -> bool {
    hosts.is_online(row.host) && hosts.registry.drain_of(row.host, now).is_none()
}
