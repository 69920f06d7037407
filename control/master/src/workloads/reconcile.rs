//! One pass over a workload's unsettled indices: stops, starts and places instances, and takes its update a step further.

use covey_types::{HostId, MonoTime};
use covey_wire::Goal;
use covey_workload::{InstanceId, InstanceStatus, Kind};

use super::catalog::Awaited;
use super::instances::{Instance, Key};
use super::pools::{self, is_drained};
use super::silence::{Judgement, LEASE_MARGIN_MS, LOOK_AGAIN_MS, describe_mass_silence};
use super::slot::{self, Objection, Occupant};
use super::update::{self, Step, Tally};
use super::vacancies::{Target, Vacancy, VacancyFiller};
use super::wakeup::Wakeup;
use super::workload::{Standing, Version, Workload};
use super::{Fleet, WorkloadView};
use crate::context::{Context, RECONNECT_MS};
use crate::defect::Defect;
use crate::store::{InstanceRecord, VersionOutcome};

/// An instance that keeps failing moves at once, then after this time, and after twice as long at each further move.
const SECOND_MOVE_MS: u64 = 30_000;
const MAX_MOVE_MS: u64 = 3_600_000;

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
    wakeup: Wakeup,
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
            wakeup: Wakeup::new(cx.now.steady),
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
        self.fill_vacancies(&current, stable.as_ref());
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
        self.wakeup.schedule(self.cx, self.workload);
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
                    Some(since) if self.wakeup.has_come(since.plus_ms(RECONNECT_MS)) => {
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
                .any(|it| it.is_active() && it.record.revision != revision && !it.is_denied())
    }

    fn is_wanted(&mut self, index: u32, target: &Target) -> bool {
        let (spec, host) = (&target.version.record.spec, HostId(index));
        match spec.kind {
            _ if self.workload.record.is_stopped => false,
            Kind::Service | Kind::Batch | Kind::Reservation => index < spec.count,
            Kind::System => {
                self.view.hosts.registry.is_enrolled(host)
                    && pools::may_have(&target.pool, host)
                    && !is_drained(self.cx, self.view.hosts, host)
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
            has_lapsed =
                self.wakeup.has_come(lapses_at) || self.cx.defect.is(Defect::IgnoresLeases);
            if is_lost && has_lapsed && goal == Goal::Stop {
                self.fleet.instances.remove(self.cx, key);
                return None;
            }
            // An agent's restart takes nothing out of the endpoints.
            if self.wakeup.has_come(since.plus_ms(spec.lost_after_ms.min(RECONNECT_MS))) {
                self.fleet.instances.update(self.cx, hosts, key, |it| it.status.is_healthy = false);
            }
            if goal != Goal::Stop
                && !is_lost
                && spec.kind != Kind::System
                && self.wakeup.has_come(since.plus_ms(spec.lost_after_ms))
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
            || is_drained(self.cx, self.view.hosts, host);
        let instance = self.fleet.instances.get(key)?;
        let InstanceStatus { is_prepared, keeps_failing, .. } = instance.record.status;
        let is_listed = instance.listed_at.is_some();
        if instance.is_denied() {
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
                && self
                    .wakeup
                    .has_come(self.cx.now.to_steady(key.id.created().plus_ms(move_after_ms))))
            .then_some(Objection::Failing)
        };
        let healthy_for_ms = if self.cx.defect.is(Defect::SkipsHealthGate) {
            None
        } else {
            Some(spec.update.healthy_for_ms)
        };
        let is_proven = healthy_for_ms.is_none_or(|ms| {
            is_listed && healthy_since.is_some_and(|since| self.wakeup.has_come(since.plus_ms(ms)))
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
            self.wakeup.after_ms(LOOK_AGAIN_MS);
        }
        judgement == Judgement::Lost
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

    /// An index whose turn has not come gets the stable version.
    fn fill_vacancies(&mut self, current: &Target, stable: Option<&Target>) {
        let (in_turn, others) =
            std::mem::take(&mut self.vacancies).into_iter().partition(|it| it.has_turn);
        let is_waiting = self.standing.waits_for.is_some();
        let mut filler = VacancyFiller {
            cx: self.cx,
            view: self.view,
            instances: &mut self.fleet.instances,
            workload: self.workload,
            standing: &mut self.standing,
            tally: &mut self.tally,
            wakeup: &mut self.wakeup,
            room_in_quota: self.room_in_quota,
        };
        if !is_waiting {
            filler.fill(in_turn, current);
        }
        filler.fill(others, stable.unwrap_or(current));
    }

    fn set_goal(&mut self, key: Key, goal: Goal) {
        if self.fleet.instances.update(self.cx, self.view.hosts, key, |it| it.goal = goal) {
            self.wakeup.after_ms(1);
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
                return self.wakeup.at(until.unwrap_or(MonoTime::NEVER));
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
        self.wakeup.after_ms(0);
    }
}
