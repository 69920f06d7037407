//! A sync's hosts: what each has been given, how far it has got, and what a result means for it.

use std::collections::{BTreeMap, BTreeSet};

use covey_report::{Outcome, Reason, Status};
use covey_spec::ArtifactId;
use covey_types::{HostId, JobId};

use crate::context::Context;
use crate::defect::Defect;
use crate::store::{
    OWED_COMMANDS, ReadTables, Release, SYNC_HOSTS, StoreError, SyncFailure, SyncHostRecord,
    SyncRecord,
};

/// The wait before a failed install is tried again, which doubles with each try.
const FIRST_RETRY_MS: u64 = 1000;
const MAX_RETRY_MS: u64 = 300_000;

pub(super) struct Members {
    sync: JobId,
    key: JobId,
    /// The artifact that the sync's tag names.
    target: ArtifactId,
    has_command: bool,
    rows: BTreeMap<HostId, SyncHostRecord>,
    /// The former members that would owe the command if they came back.
    owing: BTreeSet<HostId>,
    /// The hosts that are not at `target`.
    unsettled: BTreeSet<HostId>,
    /// The hosts that have left `unsettled` or come into it, each with whether it is now settled.
    changes: Vec<(HostId, bool)>,
}

impl Members {
    pub(super) fn load(cx: &Context, record: &SyncRecord) -> Result<Self, StoreError> {
        let rows = cx.store.rows_of(SYNC_HOSTS, record.id, HostId(0));
        let mut members = Self {
            sync: record.id,
            key: record.key(),
            target: record.target.artifact,
            has_command: record.then.is_some(),
            rows: rows.map(|row| row.map(|row| (row.host, row))).collect::<Result<_, _>>()?,
            owing: cx
                .store
                .rows_of(OWED_COMMANDS, record.key(), HostId(0))
                .collect::<Result<_, _>>()?,
            unsettled: BTreeSet::new(),
            changes: Vec::new(),
        };
        members.set_target(members.target);
        Ok(members)
    }

    pub(super) fn get(&self, host: HostId) -> Option<&SyncHostRecord> {
        self.rows.get(&host)
    }

    pub(super) fn all(&self) -> impl ExactSizeIterator<Item = &SyncHostRecord> {
        self.rows.values()
    }

    pub(super) fn unsettled(&self) -> impl ExactSizeIterator<Item = &SyncHostRecord> {
        self.unsettled.iter().map(|host| &self.rows[host])
    }

    pub(super) fn count_current(&self) -> usize {
        self.rows.len() - self.unsettled.len()
    }

    pub(super) fn take_changes(&mut self) -> Vec<(HostId, bool)> {
        std::mem::take(&mut self.changes)
    }

    pub(super) fn set_target(&mut self, target: ArtifactId) {
        self.target = target;
        for host in Vec::from_iter(self.rows.keys().copied()) {
            self.classify(host);
        }
    }

    /// The same content has been put again, under another id.
    pub(super) fn replace_artifact(&mut self, cx: &mut Context, old: ArtifactId, new: ArtifactId) {
        if self.target == old {
            self.set_target(new);
        }
        for host in
            Vec::from_iter(self.all().filter(|row| row.artifact == Some(old)).map(|row| row.host))
        {
            self.update(cx, host, |row| row.artifact = Some(new));
        }
    }

    /// A new member's record is stored only once the host is given something, or owes the command.
    pub(super) fn insert(&mut self, cx: &mut Context, host: HostId) {
        self.rows.entry(host).or_insert_with(|| SyncHostRecord::new(host));
        if self.forget_owed_command(cx, host) && self.has_command {
            self.update(cx, host, |row| row.owes_command = true);
        }
        self.classify(host);
    }

    /// The host's files stay as they are.
    pub(super) fn remove(&mut self, cx: &mut Context, host: HostId) {
        self.remember_owed_command(cx, host);
        if self.rows.remove(&host).is_some() {
            cx.stage(SYNC_HOSTS.delete((self.sync, host)));
            self.classify(host);
        }
    }

    /// If the host came back, its install would change nothing, and so would not bring the command after it.
    pub(super) fn remember_owed_command(&mut self, cx: &mut Context, host: HostId) {
        if self.has_command
            && self.get(host).is_some_and(|row| row.owes_command || row.job.is_some())
        {
            self.owing.insert(host);
            cx.stage(OWED_COMMANDS.put((self.key, host), &host));
        }
    }

    /// Returns whether this former member owed it.
    pub(super) fn forget_owed_command(&mut self, cx: &mut Context, host: HostId) -> bool {
        let has_owed = self.owing.remove(&host);
        cx.stage_all(has_owed.then(|| OWED_COMMANDS.delete((self.key, host))));
        has_owed
    }

    pub(super) fn update(
        &mut self,
        cx: &mut Context,
        host: HostId,
        change: impl FnOnce(&mut SyncHostRecord),
    ) {
        if let Some(row) = self.rows.get_mut(&host) {
            change(row);
            cx.stage(SYNC_HOSTS.put((self.sync, host), row));
            self.classify(host);
        }
    }

    /// The host must have no job running.
    pub(super) fn assign(&mut self, cx: &mut Context, host: HostId, release: &Release) {
        self.update(cx, host, |row| {
            row.is_installed &= row.artifact == Some(release.artifact);
            (row.release, row.artifact, row.failure) =
                (release.number, Some(release.artifact), None);
        });
    }

    /// An install that the agent has lost in a restart may have changed the files, and its repeat would not say so.
    pub(super) fn handle_online(&mut self, cx: &mut Context, host: HostId, live: &[JobId]) {
        let is_interrupted = |row: &SyncHostRecord| {
            !row.is_installed && row.job.is_some_and(|job| !live.contains(&job))
        };
        if self.has_command
            && !cx.defect.is(Defect::ForgetsOwedCommands)
            && self.get(host).is_some_and(is_interrupted)
        {
            self.update(cx, host, |row| row.owes_command = true);
        }
        // Whatever has kept a host from its install may have gone with its return.
        let now = cx.now.wall;
        if let Some(retry_at) =
            self.rows.get_mut(&host).and_then(|row| row.failure.as_mut()?.retry_at.as_mut())
        {
            *retry_at = now;
        }
    }

    /// `version` is that of the artifact, unless the tag has moved on.
    pub(super) fn handle_installed(
        &mut self,
        cx: &mut Context,
        host: HostId,
        job: JobId,
        version: Option<String>,
        outcome: &Outcome,
    ) {
        let (has_command, now) = (self.has_command, cx.now.wall);
        self.update(cx, host, |row| {
            row.job = None;
            // An install that has failed or been lost may have got part of the way.
            let may_have_changed = match outcome.status {
                Status::Ok => outcome.changed != Some(false),
                Status::Failed | Status::Lost | Status::Timeout => true,
                Status::Denied | Status::Unreachable | Status::Skipped | Status::Cancelled => false,
            };
            row.owes_command |= has_command && may_have_changed;
            match (outcome.status, outcome.code) {
                (Status::Ok, _) => {
                    (row.is_installed, row.version, row.failure) = (true, version, None)
                }
                (_, Some(Reason::Superseded)) if outcome.status == Status::Cancelled => {}
                (status, code) => {
                    let is_by_a_person =
                        status == Status::Cancelled && code == Some(Reason::Cancelled);
                    fail(row, Some(job), cause_of(outcome), (!is_by_a_person).then_some(now));
                }
            }
        });
    }

    /// A command that has failed is not run again unasked. One that a crash has cut short is, once.
    pub(super) fn handle_command_ended(
        &mut self,
        cx: &mut Context,
        host: HostId,
        job: JobId,
        outcome: &Outcome,
    ) {
        let now = cx.now.wall;
        self.update(cx, host, |row| {
            row.job = None;
            let may_retry = match outcome.status {
                Status::Ok => return (row.owes_command, row.failure) = (false, None),
                Status::Unreachable | Status::Skipped => true,
                Status::Lost => row.failure.is_none(),
                Status::Failed | Status::Timeout | Status::Denied | Status::Cancelled => false,
            };
            fail(
                row,
                Some(job),
                format!("--then: {}", cause_of(outcome)),
                may_retry.then_some(now),
            );
        });
    }

    /// A job for this host could not be submitted.
    pub(super) fn handle_refused(&mut self, cx: &mut Context, host: HostId, error: &str) {
        let now = cx.now.wall;
        self.update(cx, host, |row| fail(row, None, error.into(), Some(now)));
    }

    pub(super) fn forget_failures(&mut self, cx: &mut Context) {
        for host in
            Vec::from_iter(self.unsettled().filter(|row| row.failure.is_some()).map(|row| row.host))
        {
            self.update(cx, host, |row| row.failure = None);
        }
    }

    fn classify(&mut self, host: HostId) {
        let is_settled = self.get(host).is_none_or(|row| row.is_at(self.target));
        let has_changed =
            if is_settled { self.unsettled.remove(&host) } else { self.unsettled.insert(host) };
        self.changes.extend(has_changed.then_some((host, is_settled)));
    }
}

/// With `retry_from`, the host is tried again some time after that.
fn fail(
    row: &mut SyncHostRecord,
    job: Option<JobId>,
    error: String,
    retry_from: Option<covey_types::Timestamp>,
) {
    let tries = row.failure.as_ref().map_or(0, |it| it.tries);
    let wait_ms = FIRST_RETRY_MS.saturating_mul(2u64.saturating_pow(tries)).min(MAX_RETRY_MS);
    let retry_at = retry_from.map(|now| now.plus_ms(wait_ms));
    row.failure = Some(SyncFailure { error, job, tries: tries.saturating_add(1), retry_at }.into());
}

fn cause_of(outcome: &Outcome) -> String {
    outcome.error.clone().unwrap_or_else(|| outcome.status.to_string())
}
