//! The master as a transfer's source or sink. It does what a client would, under its own key.

use std::sync::Arc;

use anyhow::Context;
use covey_report::Status;
use covey_rollout::StopReason;
use covey_spec::PathTemplate;
use covey_transfer::{
    CollectJob, Collector, CommitHistory, HostSource, RateCap, RunAs, SendJob, Sender,
};
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Failure;
use crate::cluster::Master;
use crate::fleet::{Caller, Fleet, Mailbox};
use crate::store::REQUESTS;

type Obey = Box<dyn FnMut(ToEndpoint) + Send>;

impl Master {
    pub(crate) async fn serve_transfers(
        self: Arc<Self>,
        mailbox: Mailbox,
        mut jobs: mpsc::UnboundedReceiver<JobId>,
    ) {
        let mut serving = JoinSet::new();
        while let Some(id) = jobs.recv().await {
            while serving.try_join_next().is_some() {}
            let (master, mailbox) = (self.clone(), mailbox.clone());
            serving.spawn(async move {
                let error = match master.serve_transfer(&mailbox, id).await {
                    Err(Failure::Forbidden(_)) => {
                        "its files are with a master that no longer leads".into()
                    }
                    Err(failure) => failure.to_string(),
                    Ok(()) => return,
                };
                _ = mailbox
                    .tell(move |fleet| {
                        _ = fleet
                            .halt(id, StopReason { status: Status::Failed, error, discard: true })
                    })
                    .await;
            });
        }
    }

    async fn serve_transfer(&self, mailbox: &Mailbox, id: JobId) -> Result<(), Failure> {
        let (name, key) =
            (self.replica.state().job(id)?.user, Some(self.certifier.identity.key().public()));
        let user = mailbox.read(move |fleet| fleet.live_user(&name)).await?;
        let caller = Caller { user: user.into(), key, via: None };
        let attach = async || {
            let caller = caller.clone();
            mailbox.read(move |fleet| fleet.attach_client(id, &caller)).await
        };
        let (mut orders, (sender, mut news)) = (attach().await?, mpsc::unbounded_channel());
        let mut obey = self.take_role(id, caller.user.id, move |word| _ = sender.send(word))?;
        loop {
            tokio::select! {
                order = orders.recv() => match order {
                    Some(ToEndpoint::Stop) => return Ok(()),
                    Some(order) => obey(order.routed_from(&self.api_door)),
                    None => orders = attach().await?,
                },
                Some(word) = news.recv() => {
                    let caller = caller.clone();
                    mailbox.tell(move |fleet: &mut Fleet| _ = fleet.hear_client(id, &caller, word)).await?;
                }
            }
        }
    }

    fn take_role(
        &self,
        id: JobId,
        user: u32,
        tell: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Result<Obey, Failure> {
        let request =
            self.replica.state().get(REQUESTS, id)?.context("the store lacks the job")?.parse()?;
        let (identity, run_as, cap) =
            (self.certifier.identity.clone(), RunAs::default(), RateCap::default());
        if let Some(request) = request.as_push() {
            let path =
                self.blob_store.find_upload(user, request.source.as_deref().unwrap_or_default())?;
            let origin = HostSource {
                run_as,
                path: path.to_string_lossy().into(),
                filter: request.filter.clone(),
            };
            let (job, write_options) = (
                SendJob { id, bytes_per_second: request.bytes_per_second, cap },
                request.write_options().map_err(Failure::invalid)?,
            );
            let sender = Sender::spawn_on_host(identity, job, (origin, write_options), tell);
            return Ok(Box::new(move |order| sender.handle(order)));
        }
        let folder = self.blob_store.make_folder(&format!("pulled/{id}"))?;
        let dest = format!("{}/{{host}}/", PathTemplate::quote(&folder.to_string_lossy()))
            .parse()
            .map_err(Failure::invalid)?;
        let lost_after = std::time::Duration::from_millis(request.timeouts()?.lost_after_ms);
        let room = Some(self.blob_store.room.clone());
        let job = CollectJob {
            id,
            whole: id,
            run_as,
            dest,
            utc_offset_seconds: 0,
            lost_after,
            cap,
            history: CommitHistory::default(),
            room,
        };
        let mut collector = Collector::new(identity, job, tell, |_, _| ());
        Ok(Box::new(move |order| collector.handle(order)))
    }
}
