//! Pushes: each is a transfer on threads of its own, which the agent feeds with peers.

use std::time::Duration;

use anyhow::Context;
use covey_pki::PublicKey;
use covey_spec::{Push, SecretString, WriteOptions};
use covey_transfer::{ReceiveJob, Receiver, StagingWatch};
use covey_wire::CheckedJob;

use super::{Tasks, TransferNews};
use crate::journal::Stage;

impl Tasks {
    pub(super) fn start_push(
        &mut self,
        job: &CheckedJob,
        push: &Push,
        password: Option<SecretString>,
    ) -> anyhow::Result<()> {
        let basis =
            push.write_options.basis.as_ref().map(|basis| self.expand(job, basis)).transpose()?;
        let receive = ReceiveJob {
            id: job.id,
            descriptor: push.shape.clone().context("the job does not say what it sends")?,
            source_key: PublicKey(*push.from.key),
            run_as: self.run_as(&job.run_as, password),
            dest: self.expand(job, &push.dest)?,
            write_options: WriteOptions { basis, ..push.write_options.clone() },
            filter: push.filter.clone(),
            limit: job.limit_ms.map(Duration::from_millis),
            is_pull: false,
            idle_limit: Duration::from_millis(job.lost_after_ms),
            bytes_per_second: push.bytes_per_second,
            cap: self.cap.clone(),
            history: self.history(),
        };
        tracing::info!(job = %job.id, "receiving into {:?}", receive.dest);
        let (id, news, user, watch) =
            (job.id, self.reporter.clone(), job.run_as.clone(), StagingWatch::default());
        let report = move |report| {
            if let Some((path, exists)) = watch.handle(&report) {
                _ = news.send(TransferNews::Staging(user.clone(), path, exists));
            }
            _ = news.send(TransferNews::Receiver(id, report));
        };
        let journalled = self.journal.set(id, Stage::Receiving);
        let transfer =
            Receiver::spawn(self.identity.clone(), receive, || journalled.wait(), report);
        self.transfers.insert(id, transfer.context("cannot start a thread")?);
        self.admit_early(id);
        Ok(())
    }
}
