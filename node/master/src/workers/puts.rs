//! The master as the one target of a job that puts an artifact. It takes the push as a host would, into its own store.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use covey_master_core::request::FindUser;
use covey_master_core::{Caller, Input, PutTarget};
use covey_pki::PublicKey;
use covey_report::{Outcome, Reason, Status};
use covey_spec::{JobSpec, Operation};
use covey_transfer::{Put, ReceiveJob, ReceiverEvent};
use covey_types::{JobId, cbor};
use covey_wire::{Down, Up};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, block_in_place};

use crate::artifacts::{Offered, Publisher};
use crate::leader::Leader;
use crate::node::Node;
use crate::store::{REQUESTS, ReadTables};

const REPORT_EVERY: Duration = Duration::from_millis(250);

struct PutJob {
    node: Arc<Node>,
    leader: Leader,
    id: JobId,
    transfer: OnceLock<Arc<Put>>,
}

pub(super) async fn run(
    node: Arc<Node>,
    leader: Leader,
    mut messages: mpsc::UnboundedReceiver<Down>,
) {
    let mut jobs = HashMap::<JobId, mpsc::UnboundedSender<Down>>::new();
    let mut tasks = JoinSet::new();
    while let Some(message) = messages.recv().await {
        while tasks.try_join_next().is_some() {}
        match message {
            Down::Start { job, spec, .. } => {
                jobs.entry(job).or_insert_with(|| {
                    let (sender, orders) = mpsc::unbounded_channel();
                    tasks.spawn(
                        PutJob {
                            node: node.clone(),
                            leader: leader.clone(),
                            id: job,
                            transfer: OnceLock::new(),
                        }
                        .run(spec.into_vec(), orders),
                    );
                    sender
                });
            }
            Down::Cancel { job, .. } | Down::SetRate { job, .. }
                if let Some(orders) = jobs.get(&job) =>
            {
                _ = orders.send(message)
            }
            Down::Cancel { job, .. } => {
                leader
                    .notify(Input::FromSelf(Up::Result {
                        job,
                        outcome: Outcome::cancelled().into(),
                    }))
                    .await
            }
            Down::Recorded { job } | Down::Release { job } => _ = jobs.remove(&job),
            _ => {}
        }
    }
}

impl PutJob {
    async fn run(self, spec: Vec<u8>, orders: mpsc::UnboundedReceiver<Down>) {
        let replicated = tokio::select! {
            replicated = self.receive_and_replicate(&spec) => replicated.unwrap_or_else(|error| Err(failed(error).into())),
            () = self.obey(orders) => Err(Outcome::cancelled().into()),
        };
        // From here on a cancel is too late.
        let outcome = match replicated {
            Ok((offered, received)) => {
                let changed = Some(offered.is_new());
                offered.publish().await.map_or_else(
                    |error| failed(error.into()),
                    |info| Outcome {
                        changed,
                        blake3: Some(info.blake3),
                        size_bytes: Some(info.size_bytes),
                        ..received
                    },
                )
            }
            Err(outcome) => *outcome,
        };
        self.report(Up::Result { job: self.id, outcome: outcome.into() }).await;
    }

    /// The inner error is the result of a transfer that has failed.
    async fn receive_and_replicate(
        &self,
        spec: &[u8],
    ) -> anyhow::Result<Result<(Offered, Outcome), Box<Outcome>>> {
        let Self { node, leader, id, .. } = self;
        let request = node.store.get(REQUESTS, *id)?.context("the job has no request")?.parse()?;
        let (reference, copies) = request
            .as_push()
            .and_then(|push| Some((push.publish.clone()?, push.copies)))
            .context("the job is no put")?;
        let caller = Caller {
            user: leader.ask(FindUser { name: node.store.job(*id)?.user }).await?,
            key: None,
            via: None,
        };
        let publisher =
            Publisher::begin(node, leader, caller, PutTarget::Version { reference, copies })
                .await?;
        let (sender, mut events) = mpsc::unbounded_channel();
        let job = receive_job(cbor::try_decode(spec)?)?;
        let put = block_in_place(|| {
            Put::start(&node.artifacts, job, publisher.new_artifact(), move |event| {
                _ = sender.send(event)
            })
        })?;
        let put = self.transfer.get_or_init(|| put.into()).clone();
        let received = loop {
            match events.recv().await.context("the transfer has crashed")? {
                ReceiverEvent::Starved => {
                    self.report(Up::Starved { job: *id, done_bytes: put.receiver.done_bytes() })
                        .await
                }
                ReceiverEvent::Finished { outcome, .. } if outcome.status == Status::Ok => {
                    break *outcome;
                }
                ReceiverEvent::Finished { outcome, .. } => return Ok(Err(outcome)),
                _ => {}
            }
        };
        Ok(Ok((publisher.replicate(move || put.seal()).await?, received)))
    }

    /// Reports progress, which also shows that the put is alive, until it is cancelled.
    async fn obey(&self, mut orders: mpsc::UnboundedReceiver<Down>) {
        let mut reports = tokio::time::interval(REPORT_EVERY);
        let mut new_rate = None;
        loop {
            tokio::select! {
                order = orders.recv() => match order {
                    Some(Down::SetRate { bytes_per_second, .. }) => new_rate = Some(bytes_per_second),
                    _ => return,
                },
                _ = reports.tick() => {
                    let done_bytes = self.transfer.get().map_or(0, |put| put.receiver.done_bytes());
                    self.report(Up::Progress { job: self.id, done_bytes, total_bytes: 0 }).await;
                }
            }
            if let Some(put) = self.transfer.get()
                && let Some(rate) = new_rate.take()
            {
                put.receiver.set_rate(rate);
            }
        }
    }

    async fn report(&self, message: Up) {
        self.leader.notify(Input::FromSelf(message)).await;
    }
}

fn receive_job(spec: JobSpec) -> anyhow::Result<ReceiveJob> {
    let Operation::Push(push) = spec.operation else { anyhow::bail!("the job is no push") };
    let shape = push.shape.context("the job does not say what it sends")?;
    Ok(ReceiveJob {
        limit: spec.limit_ms.map(Duration::from_millis),
        idle_limit: Duration::from_millis(spec.lost_after_ms),
        bytes_per_second: push.bytes_per_second,
        ..ReceiveJob::new(spec.id, shape, PublicKey(*push.from.key), push.payload_key)
    })
}

fn failed(error: anyhow::Error) -> Outcome {
    let is_full = error
        .downcast_ref::<covey_master_core::ApiError>()
        .is_some_and(|it| it.code() == covey_report::ProblemCode::NoSpace);
    Outcome::failed(error).with_code(if is_full {
        Reason::NoSpace
    } else {
        Reason::DestinationFailed
    })
}
