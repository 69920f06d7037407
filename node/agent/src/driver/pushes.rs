//! Pushes: each is a receiver on threads of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use covey_agent_core::{Prepared, PushEffect, PushEvent};
use covey_pki::PublicKey;
use covey_report::{Outcome, Reason};
use covey_spec::{ArtifactSource, Push};
use covey_transfer::{
    InstallJob, ReceiveJob, Receiver, ReceiverEvent, ReceiverInput, StagingWatch, SyncOnHost,
};
use covey_types::JobId;

use super::Event;
use super::transfers::Transfers;
use crate::staging_gc::Staging;

#[derive(Default)]
pub(super) struct Pushes {
    receivers: BTreeMap<JobId, Receiver>,
    /// The pushes whose receivers have not yet reported their end, even if they have been dropped.
    unfinished: BTreeSet<JobId>,
}

impl Pushes {
    pub(super) fn contains(&self, job: JobId) -> bool {
        self.receivers.contains_key(&job)
    }

    pub(super) fn carry_out(
        &mut self,
        transfers: &Transfers,
        job: JobId,
        effect: PushEffect,
    ) -> Option<PushEvent> {
        match effect {
            PushEffect::Start(prepared) => match spawn_receiver(transfers, *prepared) {
                Ok(receiver) => {
                    self.receivers.insert(job, receiver);
                    self.unfinished.insert(job);
                }
                Err(error) => {
                    let outcome = Outcome::failed(error).with_code(Reason::CannotStart);
                    return Some(PushEvent::Finished(outcome.into()));
                }
            },
            PushEffect::AddUploaders { ticket, uploaders } => {
                let routed =
                    uploaders.into_iter().map(|peer| peer.routed_from(&transfers.own_address));
                self.offer(job, ReceiverInput::Uploaders { ticket, uploaders: routed.collect() });
            }
            PushEffect::BanPeer(host) => self.offer(job, ReceiverInput::BanPeer { host }),
            PushEffect::SetRate(rate) => self.receivers.get(&job)?.set_rate(rate),
            PushEffect::ReadProgress => {
                return Some(PushEvent::Progress { done_bytes: self.done_bytes(job) });
            }
            PushEffect::Cancel { discard } => self.receivers.get(&job)?.cancel(discard),
            PushEffect::Stop => _ = self.receivers.remove(&job),
        }
        None
    }

    pub(super) fn offer(&self, job: JobId, input: ReceiverInput) {
        if let Some(receiver) = self.receivers.get(&job) {
            receiver.offer(input);
        }
    }

    /// Translates a receiver's event for the core.
    pub(super) fn handle_event(&mut self, job: JobId, event: ReceiverEvent) -> Option<PushEvent> {
        match event {
            ReceiverEvent::Replace(uploader) => Some(PushEvent::ReplaceUploader(uploader)),
            ReceiverEvent::Stored(pieces) => Some(PushEvent::Stored(pieces)),
            ReceiverEvent::Starved => Some(PushEvent::Starved { done_bytes: self.done_bytes(job) }),
            ReceiverEvent::Finished { outcome, .. } => {
                self.unfinished.remove(&job);
                Some(PushEvent::Finished(outcome))
            }
            ReceiverEvent::SourceLost
            | ReceiverEvent::WantsParallelLink
            | ReceiverEvent::Staging(_) => None,
        }
    }

    /// Drops every receiver, and returns the pushes that have yet to report their end.
    pub(super) fn stop_all(&mut self) -> BTreeSet<JobId> {
        self.receivers.clear();
        std::mem::take(&mut self.unfinished)
    }

    fn done_bytes(&self, job: JobId) -> u64 {
        self.receivers.get(&job).map_or(0, Receiver::done_bytes)
    }
}

fn spawn_receiver(transfers: &Transfers, prepared: Prepared<Push>) -> anyhow::Result<Receiver> {
    let run_as = transfers.run_as(&prepared, &prepared.spec.run_as);
    let Prepared { spec, operation: mut push, epoch, .. } = prepared;
    if push.for_upgrade {
        push.dest = transfers.programs.prepare_staging()?.to_string_lossy().into();
        // The running program is likely to share much with the new one.
        let own_program = std::env::current_exe().ok().filter(|path| path.exists());
        push.write_options.basis = own_program.map(|path| path.to_string_lossy().into());
    }
    let job = spec.id;
    tracing::info!(%job, "receiving into {:?}", push.dest);
    let artifact = push.artifact_content().zip(push.artifact.take());
    let receive = ReceiveJob {
        id: job,
        has_window: push.has_window(),
        to_stdout: false,
        descriptor: push.shape.context("the job does not say what it sends")?,
        source_key: PublicKey(*push.from.key),
        payload_key: push.payload_key,
        run_as,
        dest: push.dest,
        write_options: push.write_options,
        filter: push.filter,
        limit: spec.limit_ms.map(Duration::from_millis),
        is_pull: false,
        archive: push.read_options.archive,
        idle_limit: Duration::from_millis(spec.lost_after_ms),
        bytes_per_second: push.bytes_per_second,
        cap: transfers.cap.clone(),
        history: transfers.history(epoch),
        hash_index: transfers.hash_index.for_job(push.rehash),
    };
    let events = transfers.events.clone();
    let user = spec.run_as.clone();
    let watch = StagingWatch::default();
    let spool = transfers.spool_folder(job);
    let runtime = tokio::runtime::Handle::current();
    let report = move |event| {
        if let Some((path, exists)) = watch.handle(&event) {
            events.send(Event::Staging(Staging { user: user.clone(), path, exists }));
        }
        if !matches!(&event, ReceiverEvent::Finished { stdout, .. } if !stdout.is_empty()) {
            return events.send(Event::Receiver { job, event });
        }
        // A receiver's threads act as the job's user, who may not write to the spool. A thread that
        // one of them started would too, so this goes by way of the agent's own.
        let (events, spool) = (events.clone(), spool.clone());
        runtime.spawn(async move {
            tokio::task::spawn_blocking(move || {
                events.send(Event::Receiver { job, event: spool_changes(&spool, event) });
            });
        });
    };
    let spawned = match artifact {
        Some((content, ArtifactSource { is_prefetch, sync, other_syncs, .. })) => {
            let sync = sync.map(|key| SyncOnHost {
                key,
                others: other_syncs,
                folder: transfers.syncs_folder(),
            });
            covey_transfer::install(
                &transfers.artifacts,
                InstallJob { receive, content, is_prefetch, sync },
                report,
            )
        }
        None => Receiver::spawn(transfers.identity.clone(), receive, report),
    };
    spawned.context("cannot start a thread")
}

/// Moves a dry run's whole list of changes from its last event to the spool.
fn spool_changes(spool: &Path, mut event: ReceiverEvent) -> ReceiverEvent {
    if let ReceiverEvent::Finished { stdout, outcome, .. } = &mut event
        && let Err(error) = crate::spool::store_stdout(spool, &std::mem::take(stdout))
    {
        outcome.stdout_bytes = None;
        outcome
            .notices
            .insert(0, format!("cannot keep the whole list of changes, or any diff: {error}"));
    }
    event
}
