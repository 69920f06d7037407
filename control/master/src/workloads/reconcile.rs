//! One pass over a workload's unsettled indices: stops, starts and places instances, and takes its update a step further.

use std::collections::{BTreeMap, BTreeSet};

use covey_scheduler::Demand;
use covey_types::{HostId, MonoTime};
use covey_wire::Goal;
use covey_workload::{InstanceId, InstanceReason, InstanceStatus, Kind};

use super::catalog::Awaited;
use super::instances::{Instance, Instances, Key};
use super::placer::Placer;
use super::pools::{self, Pool};
use super::silence::{Judgement, LEASE_MARGIN_MS, LOOK_AGAIN_MS, describe_mass_silence};
use super::slot::{self, Objection, Occupant};
use super::update::{self, Step, Tally};
use super::workload::{GATHER_MS, Standing, Version, Workload};
use super::{Fleet, WorkloadView};
use crate::context::{Context, RECONNECT_MS, Timer};
use crate::defect::Defect;
use crate::store::{InstanceRecord, VersionOutcome};

/// This bounds a turn of the loop, and a commit.
pub(super) const MAX_PLACEMENTS: usize = 20_000;
/// An instance that keeps failing moves at once, then after this time, and after twice as long at each further move.
const SECOND_MOVE_MS: u64 = 30_000;
const MAX_MOVE_MS: u64 = 3_600_000;

/// A version that indices may want, with its hosts.
struct Target {
    version: Version,
    pool: Pool,
}

/// An index that needs a new instance.
struct Vacancy {
    index: u32,
    has_turn: bool,
    /// The instance whose place on its host the new one could take.
    outdated: Option<Key>,
    /// The instance that is to move because it keeps failing.
    failing: Option<Key>,
}

pub(super) struct Reconciler<'a> {
    cx: &'a mut Context,
    view: WorkloadView<'a>,
    fleet: &'a mut Fleet,
    workload: &'a mut Workload,
    standing: Standing,
    tally: Tally,
    vacancies: Vec<Vacancy>,
    take_downs: Vec<Key>,
    /// The indices that should run, and have no proven instance.
    down: u32,
    /// How many more hosts a system workload's quota has room for.
    room_in_quota: u32,
    wake_at: MonoTime,
}

impl<'a> Reconciler<'a> {
    pub(super) fn new(
        cx: &'a mut Context,
        view: WorkloadView<'a>,
        fleet: &'a mut Fleet,
        workload: &'a mut Workload,
        room_in_quota: u32,
    ) -> Self {
        Self {
            cx,
            view,
            fleet,
            workload,
            standing: Standing::default(),
            tally: Tally::default(),
            vacancies: Vec::new(),
            take_downs: Vec::new(),
            down: 0,
            room_in_quota,
            wake_at: MonoTime::NEVER,
        }
    }

    /// `awaited` is one of the workloads of `after`, unless all are ready.
    pub(super) fn run(mut self, awaited: Option<Awaited>) {
        self.standing.waits_for = self.workload.await_others(self.cx, awaited.as_ref());
        let current = self.target(self.workload.current().clone());
        let stable = self.workload.stable().cloned().map(|version| self.target(version));
        let mut unsettled = std::mem::take(&mut self.workload.unsettled);
        self.workload.rests_until = self.fleet.book_rest(self.cx.now.steady, unsettled.len());
        unsettled.retain(|&index| !self.reconcile_index(index, &current, stable.as_ref()));
        self.workload.unsettled = unsettled;
        self.take_down(&current);
        let (in_turn, others) =
            std::mem::take(&mut self.vacancies).into_iter().partition(|it| it.has_turn);
        if self.standing.waits_for.is_none() {
            self.fill(in_turn, &current);
        }
        self.fill(others, stable.as_ref().unwrap_or(&current));
        if let Err(error) = &current.pool {
            self.standing.trouble = Some(format!("its hosts cannot be worked out: {error}"));
        }
        self.standing.remaining = self.tally.waiting.len() as u32 + self.tally.unproven;
        if self.workload.record.awaits_others {
            // This wait too has only the time of `within`.
            self.tally = Tally { unproven: 1, unhealthy: 1, ..Tally::default() };
            self.standing.trouble =
                self.standing.waits_for.as_ref().map(|it| format!("it waits for {it}"));
        }
        self.workload.standing = std::mem::take(&mut self.standing);
        if self.workload.standing.waits_for.is_none() || self.workload.record.awaits_others {
            self.advance_update(&current);
        }
        if self.wake_at != MonoTime::NEVER {
            self.cx.wake_within(
                Timer::Workload(self.workload.record.id),
                self.wake_at.max(self.workload.rests_until).ms_since(self.cx.now.steady),
            );
        }
    }

    fn target(&mut self, version: Version) -> Target {
        Target {
            pool: self
                .fleet
                .pools
                .get(self.view.hosts.registry.inventory(), &version.record.spec.constraints),
            version,
        }
    }

    /// Returns whether the index is settled: nothing more is to be done until something happens to it.
    fn reconcile_index(&mut self, index: u32, current: &Target, stable: Option<&Target>) -> bool {
        let id = self.workload.record.id;
        let keys = Vec::from_iter(
            self.fleet.instances.at(id, index).filter(|it| !it.has_ended()).map(Instance::key),
        );
        let has_turn = self.has_turn(index, current);
        let target =
            if has_turn { Some(current) } else { stable.filter(|it| self.is_wanted(index, it)) };
        let occupants = Vec::from_iter(
            keys.into_iter()
                .filter_map(|key| self.observe(key, has_turn, target.unwrap_or(current))),
        );
        let key = |instance: InstanceId| Key { workload: id, index, id: instance };
        let stopping = occupants.iter().any(|it| it.goal == Goal::Stop && it.is_online);
        let is_system = current.version.record.spec.kind == Kind::System;
        // A system instance leaves a host that the new version does not have only in its wave.
        let stays_for_now = is_system
            && !has_turn
            && target.is_some()
            && occupants.iter().any(|it| it.goal != Goal::Stop);
        if !stays_for_now
            && (!self.is_wanted(index, current) || (is_system && self.is_refused(index, current)))
        {
            return self.vacate(index, &occupants);
        }

        let plan = slot::plan(&occupants);
        plan.stop.iter().for_each(|&old| self.set_goal(key(old), Goal::Stop));
        plan.run.iter().for_each(|&new| self.set_goal(key(new), Goal::Run));
        self.take_downs.extend(plan.take_down.iter().map(|&old| key(old)));
        let is_listed = occupants.iter().any(|it| it.is_listed);
        let is_serving = occupants.iter().any(|it| it.is_listed && it.is_proven);
        if is_listed {
            self.workload.serving.insert(index)
        } else {
            self.workload.serving.remove(&index)
        };
        let keeper = occupants.iter().find(|it| Some(it.id) == plan.keeper);
        let is_in_wave =
            self.workload.record.update.as_ref().is_some_and(|it| it.wave.contains(&index));
        if is_system && !is_in_wave && !self.view.hosts.is_online(HostId(index)) {
            return !is_listed;
        }
        if keeper.is_none() && target.is_some() {
            let opposed = |objection| {
                occupants
                    .iter()
                    .filter(move |it| it.goal != Goal::Stop && it.objection == Some(objection))
            };
            let outdated =
                opposed(Objection::Outdated).find(|it| it.goal == Goal::Run).map(|it| key(it.id));
            self.vacancies.push(Vacancy {
                index,
                has_turn,
                outdated,
                failing: opposed(Objection::Failing).next_back().map(|it| key(it.id)),
            });
        }
        // A system workload owes a host an instance only if one fits, which its placement finds out.
        if is_system && occupants.is_empty() {
            return true;
        }

        self.standing.unavailable += u32::from(!is_listed);
        self.down += u32::from(!is_serving);
        let is_proven = keeper.is_some_and(|it| it.is_proven);
        let is_done = is_proven
            && !stopping
            && occupants.iter().filter(|it| it.goal != Goal::Stop).count() == 1;
        if has_turn {
            self.tally.busy += u32::from(!is_done);
            self.tally.unproven += u32::from(!is_proven);
            self.tally.unhealthy +=
                u32::from(!keeper.is_some_and(|it| it.is_listed && it.is_online));
        } else {
            self.tally.waiting.push((is_serving, index));
        }
        if !is_done {
            self.note_trouble(index, has_turn, current);
        }
        is_done && has_turn
    }

    /// Stops an index that should not run. Returns whether it is settled.
    fn vacate(&mut self, index: u32, occupants: &[Occupant]) -> bool {
        let (id, hosts) = (self.workload.record.id, self.view.hosts);
        occupants
            .iter()
            .for_each(|it| self.set_goal(Key { workload: id, index, id: it.id }, Goal::Stop));
        self.workload.serving.remove(&index);
        let mut is_stopping = occupants.iter().any(|it| it.is_online);
        let mut silent_host = None;
        if self.workload.record.is_stopped {
            for it in occupants.iter().filter(|it| !(it.is_exclusive && it.has_lapsed)) {
                match self.fleet.silence.since(self.cx, hosts, it.host) {
                    Some(since) if self.has_come(since.plus_ms(RECONNECT_MS)) => {
                        silent_host = Some(it.host)
                    }
                    _ => is_stopping = true,
                }
            }
        } else {
            let ended =
                self.fleet.instances.at(id, index).find(|it| it.has_ended()).map(Instance::key);
            ended.into_iter().for_each(|key| self.fleet.instances.remove(self.cx, key));
        }
        if let Some(host) = silent_host {
            self.standing.note_unconfirmed(hosts.name(host), &self.workload.record.name, index);
        }
        self.standing.stopping += u32::from(is_stopping);
        self.tally.busy += u32::from(is_stopping);
        !is_stopping && silent_host.is_none()
    }

    /// Whether a system workload passes over a host for its policy. If an older version runs there, the update fails instead.
    fn is_refused(&self, index: u32, current: &Target) -> bool {
        let revision = current.version.record.revision;
        let mut instances = self.fleet.instances.at(self.workload.record.id, index);
        self.workload.refusals.contains(&(revision, HostId(index)))
            && !instances
                .any(|it| it.is_active() && it.record.revision != revision && !is_denied(it))
    }

    fn is_wanted(&mut self, index: u32, target: &Target) -> bool {
        let (spec, host) = (&target.version.record.spec, HostId(index));
        match spec.kind {
            _ if self.workload.record.is_stopped => false,
            Kind::Service | Kind::Batch | Kind::Reservation => index < spec.count,
            Kind::System => {
                self.view.hosts.registry.is_enrolled(host)
                    && pools::may_have(&target.pool, host)
                    && !self.is_drained(host)
            }
        }
    }

    fn has_turn(&self, index: u32, current: &Target) -> bool {
        let Some(update) = self.workload.record.update.as_ref().filter(|it| it.has_waves) else {
            return true;
        };
        let is_new = |it: &Instance| {
            it.is_active()
                && it.record.revision == current.version.record.revision
                && pools::may_have(&current.pool, it.record.host)
        };
        update.wave.contains(&index)
            || self.fleet.instances.at(self.workload.record.id, index).any(is_new)
    }

    /// Also has the workload looked at again when the drain runs out.
    fn is_drained(&mut self, host: HostId) -> bool {
        let drain = self.view.hosts.registry.drain_of(host, self.cx.now.wall);
        if let Some(until) = drain.and_then(|it| it.until) {
            self.cx.wake_within(Timer::DrainEnded, until.ms_since(self.cx.now.wall) + 1);
        }
        drain.is_some()
    }

    /// Brings an instance's record up to date with its host's silence. `None` if that has removed it.
    fn observe(&mut self, key: Key, has_turn: bool, target: &Target) -> Option<Occupant> {
        let (hosts, spec) = (self.view.hosts, &target.version.record.spec);
        let instance = self.fleet.instances.get(key)?;
        let InstanceRecord { host, goal, revision, moves, is_condemned, .. } = instance.record;
        let (lease_ms, healthy_since) = (instance.shape.spec.lease_ms, instance.healthy_since);
        let (mut is_lost, mut has_lapsed) = (!hosts.registry.is_enrolled(host), false);
        let silent_since = self.fleet.silence.since(self.cx, hosts, host);
        if let Some(since) = silent_since {
            let lapses_at = since.plus_ms(lease_ms.unwrap_or(spec.lost_after_ms) + LEASE_MARGIN_MS);
            has_lapsed = self.has_come(lapses_at) || self.cx.defect.is(Defect::IgnoresLeases);
            if is_lost && has_lapsed && goal == Goal::Stop {
                self.fleet.instances.remove(self.cx, key);
                return None;
            }
            // An agent's restart takes nothing out of the endpoints.
            if self.has_come(since.plus_ms(spec.lost_after_ms.min(RECONNECT_MS))) {
                self.fleet.instances.update(self.cx, hosts, key, |it| it.status.is_healthy = false);
            }
            if goal != Goal::Stop
                && !is_lost
                && spec.kind != Kind::System
                && self.has_come(since.plus_ms(spec.lost_after_ms))
            {
                is_lost = self.judge(host, since);
            }
        }
        let instances = &self.fleet.instances;
        let has_lost_its_room = instances
            .ledger(host)
            .zip(instances.get(key))
            .is_some_and(|(ledger, it)| ledger.machine_for(&it.shape.claim).is_err());
        let is_misplaced = is_lost
            || has_lost_its_room
            || !pools::may_have(&target.pool, host)
            || self.is_drained(host);
        let instance = self.fleet.instances.get(key)?;
        let InstanceStatus { is_prepared, keeps_failing, .. } = instance.record.status;
        let is_listed = instance.listed_at.is_some();
        if is_denied(instance) {
            self.workload.refusals.insert((revision, host));
        }
        let move_after_ms = if moves == 0 {
            0
        } else {
            SECOND_MOVE_MS.saturating_mul(1 << (moves - 1).min(16)).min(MAX_MOVE_MS)
        };
        // Until its turn, an index keeps whichever version works there.
        let is_outdated = revision != target.version.record.revision
            && (has_turn || goal == Goal::Prepare || keeps_failing);
        let objection = if is_misplaced {
            Some(Objection::Misplaced)
        } else if is_condemned || is_outdated {
            Some(Objection::Outdated)
        } else {
            let may_move = keeps_failing && !is_listed && spec.kind == Kind::Service;
            (may_move
                && self.has_come(self.cx.now.to_steady(key.id.created().plus_ms(move_after_ms))))
            .then_some(Objection::Failing)
        };
        let healthy_for_ms = if self.cx.defect.is(Defect::SkipsHealthGate) {
            None
        } else {
            Some(spec.update.healthy_for_ms)
        };
        let is_proven = healthy_for_ms.is_none_or(|ms| {
            is_listed && healthy_since.is_some_and(|since| self.has_come(since.plus_ms(ms)))
        });
        Some(Occupant {
            id: key.id,
            host,
            goal,
            objection,
            is_exclusive: lease_ms.is_some(),
            is_online: silent_since.is_none(),
            has_lapsed,
            is_prepared,
            is_listed,
            is_proven,
        })
    }

    /// Returns whether a host that has been silent for long enough is given up.
    fn judge(&mut self, host: HostId, since: MonoTime) -> bool {
        let judgement =
            self.fleet.silence.judge(self.cx, self.view.hosts, &self.fleet.instances, host, since);
        if judgement == Judgement::MassSilence {
            self.standing
                .trouble
                .get_or_insert_with(|| describe_mass_silence(self.view.hosts.name(host)));
        }
        if judgement != Judgement::Lost {
            self.has_come(self.cx.now.steady.plus_ms(LOOK_AGAIN_MS));
        }
        judgement == Judgement::Lost
    }

    /// If the time is yet to come, the workload is looked at again then.
    fn has_come(&mut self, time: MonoTime) -> bool {
        if self.cx.now.steady < time {
            self.wake_at = self.wake_at.min(time);
        }
        self.cx.now.steady >= time
    }

    fn note_trouble(&mut self, index: u32, has_turn: bool, current: &Target) {
        let Some(newest) =
            self.fleet.instances.at(self.workload.record.id, index).rfind(|it| it.is_active())
        else {
            return;
        };
        let InstanceRecord { host, status, moves, revision, .. } = &newest.record;
        let is_online = self.view.hosts.is_online(*host);
        let cause = if is_online {
            status.cause.as_ref().filter(|_| !status.is_healthy).map(|it| it.error.as_str())
        } else {
            Some("the host is offline")
        };
        let Some(cause) = cause else { return };
        let describe = || {
            format!(
                "{}/{index} on {}: {cause}",
                self.workload.record.name,
                self.view.hosts.name(*host)
            )
        };
        let is_new = has_turn && *revision == current.version.record.revision;
        if status.keeps_failing && is_online {
            self.standing.crash_loop.get_or_insert_with(describe);
            self.tally.is_hopeless |=
                is_new && (*moves > 0 || current.version.record.spec.kind == Kind::System);
        }
        if self.standing.trouble.is_none() || (is_new && status.keeps_failing) {
            self.standing.trouble = Some(describe());
        }
    }

    fn take_down(&mut self, current: &Target) {
        let count = self.workload.serving.len() as u32 + self.standing.unavailable;
        let allowed = update::allowed_down(
            self.workload.record.update.as_ref(),
            &current.version.record.spec.update,
            count,
        );
        let room = allowed.saturating_sub(self.down) as usize;
        let take_downs = std::mem::take(&mut self.take_downs);
        if take_downs.len() > room {
            self.standing.trouble.get_or_insert_with(|| "an instance must stop before its replacement starts, and too many others are down".into());
        }
        take_downs.into_iter().take(room).for_each(|key| self.set_goal(key, Goal::Stop));
    }

    /// Finds hosts for these indices.
    fn fill(&mut self, mut vacancies: Vec<Vacancy>, target: &Target) {
        if vacancies.is_empty() {
            return;
        }
        let (hosts, spec) = (self.view.hosts, &target.version.record.spec);
        let pool = target.pool.as_deref().map_or(&[][..], Vec::as_slice);
        let is_unseen =
            |&host: &HostId| hosts.network.offline_since(self.cx, host) == Some(self.cx.lead_began);
        if spec.kind != Kind::System
            && hosts.may_be_reconnecting(self.cx)
            && pool.iter().any(is_unseen)
        {
            self.standing.waits_for = Some("hosts to find the new leader".into());
            self.has_come(self.cx.lead_began.plus_ms(RECONNECT_MS));
            return;
        }
        if vacancies.len() > MAX_PLACEMENTS {
            self.workload.unsettled.extend(vacancies.drain(MAX_PLACEMENTS..).map(|it| it.index));
            self.tally.busy += 1;
            self.wake_at = self.cx.now.steady;
        }
        let placer = Placer::new(self.view, self.cx.now, &target.version, pool, self.workload);
        if spec.kind == Kind::System {
            return vacancies
                .into_iter()
                .for_each(|vacancy| self.fill_own_host(&placer, &vacancy, target));
        }
        pool.iter().for_each(|&host| self.fleet.instances.consider(hosts, host));
        // An exclusive instance stops first wherever its replacement goes, and may have files on its host. A reservation has instances inside it.
        let stays_on_its_host = spec.instance.lease_ms.is_some() || spec.kind == Kind::Reservation;
        vacancies.retain(|vacancy| {
            !stays_on_its_host || !self.replace_in_place(&placer, vacancy, target)
        });
        let (moves, others): (Vec<_>, Vec<_>) =
            vacancies.into_iter().partition(|it| it.failing.is_some());
        for batch in [others, moves].into_iter().filter(|it| !it.is_empty()) {
            let seed = self.cx.random();
            let instances = &self.fleet.instances;
            let avoid = BTreeSet::from_iter(
                batch.iter().filter_map(|it| Some(instances.get(it.failing?)?.record.host)),
            );
            let siblings = staying_hosts(
                instances,
                self.workload,
                &BTreeSet::from_iter(batch.iter().map(|it| it.index)),
            );
            let mut chosen =
                placer.choose(instances, batch.len(), &siblings, &avoid, seed).into_iter();
            for vacancy in batch {
                match chosen.next() {
                    Some(host) => self.place(&vacancy, host, Goal::Run, target),
                    None if self.replace_in_place(&placer, &vacancy, target) => {}
                    None => self.note_pending(&vacancy),
                }
            }
        }
        if self.standing.pending > 0 {
            pool.iter().for_each(|&host| _ = self.is_drained(host));
        }
    }

    fn fill_own_host(&mut self, placer: &Placer, vacancy: &Vacancy, target: &Target) {
        let host = HostId(vacancy.index);
        self.fleet.instances.consider(self.view.hosts, host);
        if vacancy.outdated.is_some() {
            if !self.replace_in_place(placer, vacancy, target) {
                self.note_pending(vacancy);
            }
        } else if placer.fits(&self.fleet.instances, host, &Demand::default()) {
            let Some(room) = self.room_in_quota.checked_sub(1) else {
                self.standing.pending += 1;
                self.standing.trouble = Some(format!(
                    "its quota has no room for an instance on {}",
                    self.view.hosts.name(host)
                ));
                return;
            };
            self.room_in_quota = room;
            self.place(vacancy, host, Goal::Run, target);
            // It has not been counted, and no update may end before it has.
            self.tally.busy += 1;
            self.workload.unsettled.insert(vacancy.index);
        }
    }

    /// Returns whether the new instance fits where the outdated one is.
    fn replace_in_place(&mut self, placer: &Placer, vacancy: &Vacancy, target: &Target) -> bool {
        let old = vacancy
            .outdated
            .filter(|_| vacancy.failing.is_none())
            .and_then(|key| self.fleet.instances.get(key));
        let host = old
            .filter(|old| {
                placer.fits(
                    &self.fleet.instances,
                    old.record.host,
                    &target.version.shape.inherits_from(&old.shape),
                )
            })
            .map(|old| old.record.host);
        host.inspect(|&host| self.place(vacancy, host, Goal::Prepare, target)).is_some()
    }

    fn place(&mut self, vacancy: &Vacancy, host: HostId, goal: Goal, target: &Target) {
        let (workload, Version { record: version, shape }) =
            (self.workload.record.id, &target.version);
        let is_alone = shape.spec.lease_ms.is_some() || version.spec.kind == Kind::System;
        let must_wait = self
            .fleet
            .instances
            .at(workload, vacancy.index)
            .any(|old| !old.has_ended() && (is_alone || old.shape.spec.lease_ms.is_some()));
        let failing = vacancy.failing.and_then(|key| self.fleet.instances.get(key));
        let record = InstanceRecord {
            id: self.cx.next_job_id(),
            workload,
            index: vacancy.index,
            host,
            revision: version.revision,
            goal: if must_wait { Goal::Prepare } else { goal },
            moves: failing.map_or(0, |old| old.record.moves + u32::from(!is_denied(old))),
            earlier_restarts: failing.map_or(0, |old| {
                old.record.earlier_restarts.saturating_add(old.record.status.restarts)
            }),
            earlier_preemptions: 0,
            preemption: None,
            is_condemned: false,
            status: InstanceStatus::default(),
        };
        self.fleet.instances.add(self.cx, self.view.hosts, record, shape.clone());
        self.has_come(self.cx.now.steady.plus_ms(GATHER_MS));
    }

    fn note_pending(&mut self, vacancy: &Vacancy) {
        self.standing.pending += 1;
        self.tally.is_hopeless |= vacancy.has_turn && vacancy.failing.is_some();
        let name = &self.workload.record.name;
        self.standing.trouble.get_or_insert_with(|| {
            format!("{name}/{} fits no host; see `covey workload why {name}`", vacancy.index)
        });
    }

    fn set_goal(&mut self, key: Key, goal: Goal) {
        if self.fleet.instances.update(self.cx, self.view.hosts, key, |it| it.goal = goal) {
            self.has_come(self.cx.now.steady.plus_ms(1));
        }
    }

    fn advance_update(&mut self, current: &Target) {
        let (workload, spec) = (&mut *self.workload, &current.version.record.spec);
        let count = workload.count();
        if spec.kind == Kind::System
            && count == 0
            && self.tally.busy == 0
            && !workload.record.is_stopped
        {
            (self.tally.unproven, self.tally.unhealthy) = (1, 1);
            workload.standing.trouble =
                Some(format!("it fits no host; see `covey workload why {}`", spec.name));
        }
        let Some(update) = &mut workload.record.update else {
            let has_recovered =
                self.tally.busy + self.tally.unproven == 0 && !workload.record.is_stopped;
            if has_recovered && matches!(current.version.record.outcome, VersionOutcome::Failed(_))
            {
                workload.succeed(self.cx);
            }
            return;
        };
        let trouble = workload.standing.trouble.clone();
        match update::next_step(
            update,
            &spec.update,
            &self.tally,
            &mut workload.progress,
            self.cx.now,
        ) {
            Step::Wait(until) => {
                return self.wake_at = self.wake_at.min(until.unwrap_or(MonoTime::NEVER));
            }
            Step::BeginPause => update.wave_ended_at = Some(self.cx.now.wall),
            Step::OpenWave => update::open_wave(
                update,
                &spec.update,
                std::mem::take(&mut self.tally.waiting),
                count,
            ),
            Step::Succeed => workload.succeed(self.cx),
            Step::GiveUp => workload.fail(self.cx, trouble.unwrap_or_default()),
            Step::TimeOut => {
                let cause = trouble.map(|it| format!(": {it}")).unwrap_or_default();
                workload.fail(
                    self.cx,
                    format!(
                        "it was not healthy within {}{cause}",
                        covey_types::format_duration(spec.update.within_ms)
                    ),
                );
            }
        }
        workload.save(self.cx);
        if workload.record.update.as_ref().is_none_or(|it| it.is_rollback) {
            self.fleet.unsettle_all(self.view, workload);
        }
        self.wake_at = self.cx.now.steady;
    }
}

/// The host of each instance that counts for the spread: the newest of each index, but for those that are to be replaced.
pub(super) fn staying_hosts(
    instances: &Instances,
    workload: &Workload,
    leaving: &BTreeSet<u32>,
) -> Vec<HostId> {
    let staying = instances
        .of(workload.record.id)
        .filter(|it| it.is_active() && !leaving.contains(&it.record.index));
    BTreeMap::from_iter(staying.map(|it| (it.record.index, it.record.host))).into_values().collect()
}

fn is_denied(instance: &Instance) -> bool {
    let status = &instance.record.status;
    status.keeps_failing
        && status.cause.as_ref().is_some_and(|it| it.reason == InstanceReason::PolicyDenied)
}
