//! This host's part as one that is pulled from.

use std::time::Duration;

use covey_link::Link;
use covey_report::{Outcome, Status};
use covey_spec::{Pull, SecretString};
use covey_transfer::{HostSource, Provider, SendJob};
use covey_types::{JobId, Key};
use covey_wire::{CheckedJob, Up};
use tokio::time::Instant;

use super::Tasks;

pub(super) struct Pulled {
    provider: Provider,
    sink: Key,
    limit: Option<(Instant, u64)>,
}

impl Tasks {
    pub(super) fn start_pull(
        &mut self,
        job: &CheckedJob,
        pull: &Pull,
        password: Option<SecretString>,
    ) -> anyhow::Result<()> {
        let origin = HostSource {
            run_as: self.run_as(&job.run_as, password),
            path: self.expand(job, &pull.source)?,
            filter: pull.filter.clone(),
        };
        tracing::info!(job = %job.id, "offering {:?}", origin.path);
        let send =
            SendJob { id: job.id, bytes_per_second: pull.bytes_per_second, cap: self.cap.clone() };
        let limit = job.limit_ms.map(|ms| (Instant::now() + Duration::from_millis(ms), ms));
        let provider = Provider::new(self.identity.clone(), send, origin);
        self.pulled.insert(job.id, Pulled { provider, sink: pull.to.key, limit });
        self.journal.note_part(job.id);
        self.admit_early(job.id);
        Ok(())
    }

    pub(super) fn handle_sink(&mut self, job: JobId, link: Box<Link>) {
        let Some(Pulled { provider, sink, .. }) = self.pulled.get_mut(&job) else { return };
        if link.peer().is_none_or(|peer| peer.key.0 != **sink) {
            return tracing::warn!(%job, "refused a link that claimed to be the sink's");
        }
        if let Err(error) = provider.serve(link) {
            self.finish(
                job,
                Outcome::not_ok(Status::Failed, format!("cannot start a thread: {error}")),
            );
        }
    }

    pub(super) fn tick_pulls(&mut self) {
        for job in Vec::from_iter(self.pulled.keys().copied()) {
            let Pulled { provider, limit, .. } = &self.pulled[&job];
            let [done_bytes, total_bytes] = provider.progress();
            match limit.filter(|&(at, _)| at <= Instant::now()) {
                Some((_, ms)) => self.finish(job, Outcome::timed_out(ms)),
                None => self.send(Up::Progress { job, done_bytes, total_bytes }),
            }
        }
    }
}
