//! The master as a transfer's source or sink. It does what a client would, under its own key.

use std::sync::Arc;
use std::time::Duration;

use covey_master_core::request::{EndpointMessage, FindUser};
use covey_master_core::{ApiError, Caller, Input};
use covey_report::ProblemCode;
use covey_spec::{JobRequest, PathTemplate};
use covey_transfer::{
    CollectJob, Collector, CommitHistory, HashIndex, HostSource, PayloadKey, RateCap, RunAs,
    SendJob, Sender,
};
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::artifacts::Uploads;
use crate::leader::Leader;
use crate::node::Node;
use crate::store::{REQUESTS, ReadTables};

enum Endpoint {
    Source(Sender),
    Sink(Box<Collector>),
}

pub(super) async fn run(node: Arc<Node>, leader: Leader, mut jobs: mpsc::UnboundedReceiver<JobId>) {
    let mut serving = JoinSet::new();
    while let Some(job) = jobs.recv().await {
        while serving.try_join_next().is_some() {}
        let node = node.clone();
        let leader = leader.clone();
        serving.spawn(async move {
            let Err(error) = serve(&node, &leader, job).await else { return };
            // The core refuses this master's key if the job was submitted under another leader.
            let error = if error.code() == ProblemCode::Forbidden {
                "its files are with a master that no longer leads".into()
            } else {
                error.to_string()
            };
            leader.notify(Input::OwnEndpointFailed { job, error }).await;
        });
    }
}

async fn serve(node: &Node, leader: &Leader, job: JobId) -> Result<(), ApiError> {
    let user = leader.ask(FindUser { name: node.store.job(job)?.user }).await?;
    let key = node.certificates.identity.key().public().0.into();
    let caller = Caller { user, key: Some(key), via: None };
    let mut client = leader.attach_endpoint(caller.clone(), job).await?;
    let (sender, mut reports) = mpsc::unbounded_channel();
    let request =
        node.store.get(REQUESTS, job)?.ok_or_else(|| ApiError::no_such_job(job))?.parse()?;
    if let Some(path) = request.as_push().and_then(|push| push.source.as_deref()) {
        Uploads { node, leader, caller: &caller }.make_complete(path).await?;
    }
    let mut endpoint = start_endpoint(node, job, &request, caller.user.id, sender)?;
    loop {
        tokio::select! {
            order = client.next() => match (order, &mut endpoint) {
                (Some(ToEndpoint::Stop), _) => return Ok(()),
                (Some(order), Endpoint::Source(source)) => source.handle(order.routed_from(&node.own_api_address)),
                (Some(order), Endpoint::Sink(sink)) => sink.handle(order.routed_from(&node.own_api_address)),
                (None, _) => client = leader.attach_endpoint(caller.clone(), job).await?,
            },
            Some(message) = reports.recv() => leader.tell(EndpointMessage { caller: caller.clone(), job, message }).await,
        }
    }
}

fn start_endpoint(
    node: &Node,
    id: JobId,
    request: &JobRequest,
    user: u32,
    reports: mpsc::UnboundedSender<FromEndpoint>,
) -> Result<Endpoint, ApiError> {
    let identity = node.certificates.identity.clone();
    let report = move |message| _ = reports.send(message);
    if let Some(push) = request.as_push() {
        let upload = push.source.as_deref().unwrap_or_default();

        let path = node.blob_store.find_upload(user, upload)?;
        let source = HostSource {
            run_as: RunAs::default(),
            paths: vec![path.to_string_lossy().into()],
            filter: push.filter.clone(),
            read_options: push.read_options(),
        };
        let job = SendJob {
            id,
            payload_key: PayloadKey::Awaited,
            bytes_per_second: push.bytes_per_second,
            cap: RateCap::default(),
            hash_index: HashIndex::default(),
        };
        let write_options = push.write_options().map_err(ApiError::invalid)?;
        return Ok(Endpoint::Source(Sender::spawn_on_host(
            identity,
            job,
            source,
            write_options,
            report,
        )));
    }
    let folder = node.blob_store.make_pull_folder(id)?;
    let dest = format!("{}/{{host}}/", PathTemplate::quote(&folder.to_string_lossy()));
    let job = CollectJob {
        id,
        whole: id,
        run_as: RunAs::default(),
        dest: dest.parse().map_err(ApiError::invalid)?,
        utc_offset_seconds: 0,
        lost_after: Duration::from_millis(request.timeouts()?.lost_after_ms),
        cap: RateCap::default(),
        history: CommitHistory::default(),
        hash_index: HashIndex::default(),
        archive: false,
        to_stdout: false,
        room: Some(node.blob_store.room()),
    };
    Ok(Endpoint::Sink(Collector::new(identity, job, report, |_, _| ()).into()))
}
