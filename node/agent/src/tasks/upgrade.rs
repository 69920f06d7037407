//! The job of an upgrade, which one program begins, a second is tried in, and a third ends.

use std::time::Duration;

use anyhow::ensure;
use covey_report::{Outcome, Status};
use covey_spec::{PathTemplate, Push, Upgrade, WriteOptions};
use covey_types::JobId;
use covey_wire::{CheckedJob, Up};
use tokio::time::Instant;

use super::{Ending, News, Tasks};
use crate::journal::Stage;
use crate::upgrade::{self, Denial, Programs};

/// How long a program on trial must keep its link to count as healthy.
const STEADY_FOR: Duration = Duration::from_secs(2);
/// No policy has a say in what is only staged, so it must not fill the disk.
const MAX_PROGRAM_BYTES: u64 = 512 << 20;
const MAX_PROGRAM_LISTING_BYTES: u64 = 1024;

impl Tasks {
    /// The job has no say in where the file lands, or how: that is all that a policy's `upgrade` allows.
    pub(super) fn start_staging(&mut self, job: &CheckedJob, push: &Push) -> anyhow::Result<()> {
        let dest = PathTemplate::quote(&Programs::of(&self.data).await_push()?.to_string_lossy());
        ensure!(job.run_as.is_none(), "an upgrade runs as the agent's own user");
        let is_small = push.shape.as_ref().is_none_or(|it| {
            it.data_bytes <= MAX_PROGRAM_BYTES
                && it.listing.size_bytes() <= MAX_PROGRAM_LISTING_BYTES
        });
        ensure!(is_small, "a program must be one file, of at most 512 MiB");
        let own = std::env::current_exe().ok().filter(|it| it.exists());
        let basis = own.map(|it| PathTemplate::quote(&it.to_string_lossy()));
        self.start_push(
            job,
            &Push {
                dest,
                write_options: WriteOptions { mode: Some(0o700), basis, ..WriteOptions::default() },
                ..push.clone()
            },
            None,
        )
    }

    pub(super) fn start_upgrade(&mut self, job: JobId, upgrade: Upgrade) -> anyhow::Result<()> {
        ensure!(self.upgrading.is_none(), "another upgrade is under way on this host");
        self.upgrading = Some(job);
        self.send(Up::Progress { job, done_bytes: 0, total_bytes: 0 });
        let (check, news) = (
            upgrade::check(Programs::of(&self.data), upgrade.clone(), self.policy.clone()),
            self.newsman.clone(),
        );
        tokio::spawn(async move { _ = news.send(News::Checked(job, upgrade.into(), check.await)) });
        Ok(())
    }

    pub(super) fn handle_checked(
        &mut self,
        job: JobId,
        upgrade: &Upgrade,
        is_new: anyhow::Result<bool>,
    ) {
        let programs = Programs::of(&self.data);
        self.upgrading = None;
        if !matches!(self.journal.stage(job), None | Some(Stage::Repeatable)) {
            return programs.clear(false);
        }
        let is_new = is_new.and_then(|is_new| {
            self.journal.set(job, Stage::Receiving).wait()?;
            is_new.then(|| programs.commit_to(job, upgrade)).transpose().map(|_| is_new)
        });
        let outcome = match is_new {
            Ok(true) => {
                tracing::info!(%job, "restarting, to try a new program");
                return self.ending = Some(Ending::Upgrade);
            }
            Ok(false) => upgrade::upgraded((*upgrade.blake3).into(), false),
            Err(error) if error.is::<Denial>() => {
                Outcome::not_ok(Status::Denied, error.to_string())
            }
            Err(error) => {
                Outcome::not_ok(Status::Failed, format!("refused the program: {error:#}"))
            }
        };
        programs.clear(outcome.status == Status::Ok);
        self.finish(job, outcome);
    }

    /// At the start: finds what an upgrade has left to this program.
    pub(super) fn take_up_upgrade(&mut self) {
        let programs = Programs::of(&self.data);
        let pending = programs.pending().inspect_err(|error| tracing::warn!("{error:#}"));
        let Ok(Some(pending)) = pending else { return };
        let job = pending.job;
        if upgrade::is_on_trial() {
            self.journal.set(job, Stage::Receiving);
            return self.upgrading = Some(job);
        }
        let outcome = pending.outcome();
        let is_told = matches!(self.journal.stage(job), Some(Stage::Ended(_) | Stage::Recorded(_)));
        if is_told || self.journal.set(job, Stage::Ended(outcome.clone().into())).wait().is_ok() {
            programs.clear(outcome.status == Status::Ok);
        }
        self.announce(job, outcome);
    }

    /// Call it whenever the master takes this host in, or the link to it changes.
    pub(super) fn note_link(&mut self, is_welcomed: bool) {
        self.is_welcomed = is_welcomed;
        self.healthy_at =
            (is_welcomed && upgrade::is_on_trial()).then(|| Instant::now() + STEADY_FOR);
    }

    pub(super) fn judge_health(&mut self) {
        self.healthy_at = None;
        self.is_connected().then(upgrade::report_health);
    }

    pub(super) fn is_connected(&self) -> bool {
        self.is_welcomed && self.uplink.as_ref().is_some_and(|it| !it.urgent.is_closed())
    }
}
