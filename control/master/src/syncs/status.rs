//! What users are told of a sync: its state and the reason for it, and how each host stands.

use covey_api_types::{SyncHost, SyncHostState, SyncInfo, SyncState};

use super::SyncView;
use super::rollout::{self, Step, Tally};
use super::sync::Sync;
use crate::context::Context;
use crate::hosts::Hosts;
use crate::store::{Prefetch, SyncHostRecord, SyncRecord};

pub(super) fn describe(sync: &Sync, cx: &Context, view: SyncView) -> SyncInfo {
    let SyncRecord { name, user, then, every_ms, target, passed, .. } = sync.record.clone();
    let tally = Tally::of(&sync.members, &sync.record, view.hosts, cx.now.wall);
    let (state, note) = state(sync, cx, view, &tally);
    // A flow asks in the very turn in which it has moved the tag, before the sync has followed that.
    let moved =
        view.catalog.resolve(&sync.name, &sync.label).filter(|it| it.id() != target.artifact);
    let (current, failed) = match moved {
        Some(new) => (sync.members.all().filter(|row| row.is_at(new.id())).count(), 0),
        None => (sync.members.count_current(), tally.failed),
    };
    SyncInfo {
        artifact: format!("{}:{}", sync.name, sync.label),
        dest: sync.request.as_push().and_then(|push| push.dest.clone()).unwrap_or_default(),
        every_seconds: every_ms.map(|ms| ms as f64 / 1000.0),
        version: moved.map_or(target.version, |it| it.version.clone()),
        passed_version: passed.map(|it| it.version),
        hosts: sync.members.all().len() as u32,
        current: current as u32,
        failed,
        name,
        user,
        then,
        state,
        note,
    }
}

pub(super) fn describe_hosts(sync: &Sync, hosts: &Hosts) -> Vec<SyncHost> {
    let describe = |row: &SyncHostRecord| SyncHost {
        host: hosts.name(row.host).into(),
        version: row.version.clone(),
        state: match &row.failure {
            _ if !hosts.is_online(row.host) => SyncHostState::Offline,
            _ if row.is_at(sync.record.target.artifact) => SyncHostState::Current,
            Some(_) => SyncHostState::Failed,
            None => SyncHostState::Behind,
        },
        error: row.failure.as_ref().map(|it| it.error.clone()),
        job: row.job.or(row.failure.as_ref().and_then(|it| it.job)),
    };
    sync.members.all().map(describe).collect()
}

fn state(sync: &Sync, cx: &Context, view: SyncView, tally: &Tally) -> (SyncState, Option<String>) {
    let halted = |why: String| (SyncState::Halted, Some(why));
    let rolling = |why: &str| (SyncState::Rolling, Some(why.into()));
    let resume = format!("`covey sync resume {}` as {}", sync.record.name, sync.record.user);
    if let Some(why) = &sync.record.pause {
        return (SyncState::Paused, Some(why.clone()));
    }
    if let Some(error) = &sync.selection_error {
        return halted(format!("its hosts cannot be worked out: {error}"));
    }
    // A flow asks in the very turn in which it has moved the tag.
    if view
        .catalog
        .resolve(&sync.name, &sync.label)
        .is_some_and(|it| it.id() != sync.record.target.artifact)
    {
        return rolling("the tag has just moved");
    }
    if let Some(rollout) = &sync.record.rollout {
        match (
            &rollout.prefetch,
            rollout::next_step(rollout, &sync.pace, tally, false, cx.now.wall),
        ) {
            (Prefetch::Refused(why), _) => {
                return halted(format!("{why}; {resume} tries again"));
            }
            (Prefetch::Running(job), _) if sync.needs_approval(view) => {
                return rolling(&format!(
                    "job {job} fetches the version first, once a second person has approved it"
                ));
            }
            (Prefetch::Running(job), _) => {
                return rolling(&format!("job {job} fetches the version first"));
            }
            // The hosts that are offline may only be finding a new leader.
            (_, Step::Halt) if tally.failed == 0 && view.hosts.may_be_reconnecting(cx) => {
                return rolling("hosts are reconnecting");
            }
            (_, Step::Halt) => {
                let Tally { errors, .. } = tally;
                return halted(format!(
                    "of the hosts tried so far, {errors} of {} have failed or gone offline; move the tag, or fix them and run {resume}",
                    rollout.started
                ));
            }
            (_, Step::AwaitResume) => {
                return rolling(&format!(
                    "wave {} has ended, and {resume} starts the next",
                    rollout.waves
                ));
            }
            (_, Step::PauseUntil(_)) => {
                return rolling(&format!("pausing after wave {}", rollout.waves));
            }
            _ => {}
        }
    }
    if tally.under_way > 0 || !tally.waiting.is_empty() {
        (SyncState::Rolling, None)
    } else if tally.failed > 0 {
        (SyncState::Failed, None)
    } else if tally.offline > 0 && view.hosts.may_be_reconnecting(cx) {
        rolling("hosts may still be reconnecting")
    } else if sync.members.count_current() == 0 {
        rolling("none of its hosts is online and undrained")
    } else if sync.record.rollout.is_some() {
        (SyncState::Rolling, None)
    } else {
        (SyncState::Current, None)
    }
}
