//! Takes a release through a sync's waves.
//!
//! A host that has had its turn counts as an error for as long as it has failed, or is offline and has not finished. So a
//! release that kills its hosts goes no further, and one that a passing fault has halted goes on by itself.

use covey_hosts::natural_key;
use covey_spec::{Pace, Pause};
use covey_types::{HostId, Timestamp};

use super::members::Members;
use crate::hosts::Hosts;
use crate::store::{SyncHostRecord, SyncRecord, SyncRollout};

/// How the hosts that are neither current nor drained stand.
#[derive(Default)]
pub(super) struct Tally {
    /// Online, and not yet given the target.
    pub(super) waiting: Vec<HostId>,
    /// Given the target, and on their way to it.
    pub(super) under_way: u32,
    /// Given the target, and failed or offline.
    pub(super) errors: u32,
    /// Online hosts that have failed, whatever they were given, and those that have left as errors.
    pub(super) failed: u32,
    /// Online hosts that are installing or running the command, whatever they were given.
    pub(super) busy: usize,
    pub(super) offline: u32,
}

pub(super) enum Step {
    /// There are too many errors.
    Halt,
    AwaitHosts,
    AwaitResume,
    PauseUntil(Timestamp),
    /// This many more hosts may have their turn.
    Admit(usize),
    OpenWave,
    BeginPause,
    Pass,
}

impl Tally {
    pub(super) fn of(
        members: &Members,
        record: &SyncRecord,
        hosts: &Hosts,
        now: Timestamp,
    ) -> Self {
        let departed = record.rollout.iter().flat_map(|it| &it.departed_errors);
        let is_away = |&&host: &&HostId| {
            members.get(host).is_none() || hosts.registry.drain_of(host, now).is_some()
        };
        let departed = departed.filter(is_away).count() as u32;
        let mut tally = Self { errors: departed, failed: departed, ..Self::default() };
        for row in
            members.unsettled().filter(|row| hosts.registry.drain_of(row.host, now).is_none())
        {
            let (is_online, has_failed) = (hosts.is_online(row.host), row.failure.is_some());
            match (row.release == record.target.number, is_online) {
                (true, true) if !has_failed => tally.under_way += 1,
                (true, _) => tally.errors += 1,
                (false, true) => tally.waiting.push(row.host),
                (false, false) => {}
            }
            tally.offline += u32::from(!is_online);
            tally.failed += u32::from(is_online && has_failed);
            tally.busy += usize::from(
                is_online
                    && (row.job.is_some() || (row.is_installed && row.owes_command && !has_failed)),
            );
        }
        tally
    }
}

/// `may_pass` is false while no host has the release, and while hosts may still be finding a new leader.
pub(super) fn next_step(
    rollout: &SyncRollout,
    pace: &Pace,
    tally: &Tally,
    may_pass: bool,
    now: Timestamp,
) -> Step {
    if pace.max_errors.is_some_and(|most| f64::from(tally.errors) > most.of(rollout.started)) {
        return Step::Halt;
    }
    if tally.waiting.is_empty() {
        return if tally.under_way == 0 && may_pass { Step::Pass } else { Step::AwaitHosts };
    }
    if rollout.started < rollout.allowed {
        return Step::Admit((rollout.allowed - rollout.started) as usize);
    }
    match (pace.pause.filter(|_| rollout.waves > 0), rollout.wave_ended_at) {
        _ if tally.under_way > 0 => Step::AwaitHosts,
        (None, _) => Step::OpenWave,
        (Some(_), None) => Step::BeginPause,
        (Some(Pause::Confirm), Some(_)) => Step::AwaitResume,
        (Some(Pause::Ms(ms)), Some(ended_at)) if now < ended_at.plus_ms(ms) => {
            Step::PauseUntil(ended_at.plus_ms(ms))
        }
        (Some(Pause::Ms(_)), Some(_)) => Step::OpenWave,
    }
}

pub(super) fn open_wave(rollout: &mut SyncRollout, pace: &Pace, hosts: usize) {
    rollout.allowed =
        rollout.started.saturating_add(wave_size(pace, rollout.waves as usize, hosts));
    rollout.waves += 1;
    rollout.wave_ended_at = None;
}

/// The last size repeats. Without any, one wave has all the hosts.
pub(super) fn wave_size(pace: &Pace, wave: usize, hosts: usize) -> u32 {
    let size = pace.batch.get(wave).or(pace.batch.last());
    size.map_or(u32::MAX, |size| size.of(hosts as u32).ceil() as u32).max(1)
}

/// Returns up to `count` of the waiting hosts that have no job. Those on a release that never passed come first, and then the order is by name.
pub(super) fn next_in_turn(
    tally: &Tally,
    members: &Members,
    record: &SyncRecord,
    hosts: &Hosts,
    count: usize,
) -> Vec<HostId> {
    let passed = record.passed.as_ref().map_or(0, |it| it.number);
    let free =
        tally.waiting.iter().filter_map(|&host| members.get(host)).filter(|row| row.job.is_none());
    let mut rows: Vec<&SyncHostRecord> =
        free.take(if count == 0 { 0 } else { usize::MAX }).collect();
    if count < rows.len() {
        rows.sort_by_cached_key(|row| (row.release <= passed, natural_key(hosts.name(row.host))));
    }
    rows.into_iter().take(count).map(|row| row.host).collect()
}
