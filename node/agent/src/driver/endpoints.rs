//! This host as a push's source or a pull's sink.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_agent_core::{EndpointEffect, Input, Prepared};
use covey_spec::{PathTemplate, Pull, Push};
use covey_transfer::{CollectJob, Collector, HostSource, SendJob, Sender};
use covey_types::JobId;

use super::Event;
use super::transfers::Transfers;
use crate::staging_gc::Staging;

enum Endpoint {
    Source(Sender),
    Sink(Collector),
}

#[derive(Default)]
pub(super) struct Endpoints(BTreeMap<JobId, Endpoint>);

impl Endpoints {
    pub(super) fn carry_out(&mut self, transfers: &Transfers, job: JobId, effect: EndpointEffect) {
        match effect {
            EndpointEffect::StartSource(prepared) => {
                self.0.insert(job, Endpoint::Source(start_source(transfers, *prepared)));
            }
            EndpointEffect::StartSink { prepared, dest } => {
                self.0.insert(job, Endpoint::Sink(start_sink(transfers, &prepared, dest)));
            }
            EndpointEffect::Message(message) => {
                let message = message.routed_from(&transfers.own_address);
                match self.0.get_mut(&job) {
                    Some(Endpoint::Source(sender)) => sender.handle(message),
                    Some(Endpoint::Sink(collector)) => collector.handle(message),
                    None => {}
                }
            }
            EndpointEffect::Stop => _ = self.0.remove(&job),
        }
    }
}

fn start_source(transfers: &Transfers, prepared: Prepared<Push>) -> Sender {
    let run_as = transfers.run_as(&prepared, &prepared.operation.from.user);
    let job = prepared.spec.id;
    let push = prepared.operation;
    tracing::info!(%job, "sending {:?}", push.source);
    let source = HostSource {
        run_as,
        paths: [push.source].into_iter().chain(push.more_sources).collect(),
        filter: push.filter,
        read_options: push.read_options,
    };
    let send = SendJob {
        id: job,
        bytes_per_second: push.bytes_per_second,
        cap: transfers.cap.clone(),
        hash_index: transfers.hash_index.for_job(push.rehash),
    };
    let events = transfers.events.clone();
    let report = move |message| events.input(Input::Endpoint { job, message });
    Sender::spawn_on_host(transfers.identity.clone(), send, source, push.write_options, report)
}

fn start_sink(transfers: &Transfers, prepared: &Prepared<Pull>, dest: PathTemplate) -> Collector {
    let Prepared { spec, operation: pull, .. } = prepared;
    let job = spec.id;
    tracing::info!(%job, "collecting into {:?}", pull.dest);
    let collect = CollectJob {
        id: job,
        whole: spec.outermost_id(),
        run_as: transfers.run_as(prepared, &pull.to.user),
        dest,
        utc_offset_seconds: spec.utc_offset_seconds,
        lost_after: Duration::from_millis(spec.lost_after_ms),
        cap: transfers.cap.clone(),
        history: transfers.history(prepared.epoch),
        hash_index: transfers.hash_index.for_job(pull.rehash),
        archive: pull.read_options.archive,
        room: None,
    };
    let events = transfers.events.clone();
    let report = move |message| events.input(Input::Endpoint { job, message });
    let events = transfers.events.clone();
    let user = pull.to.user.clone();
    let report_staging = move |path, exists| {
        events.send(Event::Staging(Staging { user: user.clone(), path, exists }));
    };
    Collector::new(transfers.identity.clone(), collect, report, report_staging)
}
