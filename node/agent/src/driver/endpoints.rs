//! This host as a push's source or a pull's sink.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;

use covey_agent_core::{EndpointEffect, Input, Prepared};
use covey_chunking::PayloadDescriptor;
use covey_report::short_error;
use covey_spec::{PathTemplate, Pull, Push};
use covey_transfer::{CollectJob, Collector, HostSource, PayloadKey, SendJob, Sender};
use covey_types::JobId;
use covey_wire::FromEndpoint;

use super::Event;
use super::commands::Commands;
use super::transfers::Transfers;
use crate::staging_gc::Staging;

enum Endpoint {
    Source(Sender),
    Stream {
        sender: Sender,
        /// An end of the producer's stdout. While it is open, the stream cannot end.
        writer: Option<File>,
    },
    Sink(Collector),
}

#[derive(Default)]
pub(super) struct Endpoints(BTreeMap<JobId, Endpoint>);

impl Endpoints {
    pub(super) fn carry_out(
        &mut self,
        transfers: &Transfers,
        commands: &mut Commands,
        job: JobId,
        effect: EndpointEffect,
    ) -> Option<FromEndpoint> {
        match effect {
            EndpointEffect::StartProducer(prepared) => {
                let send = send_job(transfers, &prepared);
                return Some(match commands.start_producer(*prepared) {
                    Ok((reader, writer)) => {
                        let identity = transfers.identity.clone();
                        let sender = Sender::spawn_stream(
                            identity,
                            send,
                            Some(reader),
                            reporter(transfers, job),
                        );
                        self.0.insert(job, Endpoint::Stream { sender, writer: Some(writer) });
                        FromEndpoint::Ready { shape: PayloadDescriptor::stream() }
                    }
                    Err(error) => FromEndpoint::Failed {
                        error: short_error(format!("{error:#}")),
                        is_denial: false,
                    },
                });
            }
            EndpointEffect::EndStream => {
                if let Endpoint::Stream { writer, .. } = self.0.get_mut(&job)? {
                    *writer = None;
                }
            }
            EndpointEffect::StartSource(prepared) => {
                self.0.insert(job, Endpoint::Source(start_source(transfers, *prepared)));
            }
            EndpointEffect::StartSink { prepared, dest } => {
                self.0.insert(job, Endpoint::Sink(start_sink(transfers, &prepared, dest)));
            }
            EndpointEffect::Message(message) => {
                let message = message.routed_from(&transfers.own_address);
                match self.0.get_mut(&job) {
                    Some(Endpoint::Source(sender) | Endpoint::Stream { sender, .. }) => {
                        sender.handle(message)
                    }
                    Some(Endpoint::Sink(collector)) => collector.handle(message),
                    None => {}
                }
            }
            EndpointEffect::Stop => _ = self.0.remove(&job),
        }
        None
    }
}

fn start_source(transfers: &Transfers, prepared: Prepared<Push>) -> Sender {
    let run_as = transfers.run_as(&prepared, &prepared.operation.from.user);
    let job = prepared.spec.id;
    let send = send_job(transfers, &prepared);
    let push = prepared.operation;
    tracing::info!(%job, "sending {:?}", push.source);
    let source = HostSource {
        run_as,
        paths: [push.source].into_iter().chain(push.more_sources).collect(),
        filter: push.filter,
        read_options: push.read_options,
    };
    let report = reporter(transfers, job);
    Sender::spawn_on_host(transfers.identity.clone(), send, source, push.write_options, report)
}

fn send_job(transfers: &Transfers, prepared: &Prepared<Push>) -> SendJob {
    SendJob {
        id: prepared.spec.id,
        bytes_per_second: prepared.operation.bytes_per_second,
        cap: transfers.cap.clone(),
        hash_index: transfers.hash_index.for_job(prepared.operation.rehash),
        payload_key: PayloadKey::Known(prepared.operation.payload_key),
    }
}

fn reporter(transfers: &Transfers, job: JobId) -> impl Fn(FromEndpoint) + use<> {
    let events = transfers.events.clone();
    move |message| events.input(Input::Endpoint { job, message })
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
        to_stdout: false,
        room: None,
    };
    let report = reporter(transfers, job);
    let events = transfers.events.clone();
    let user = pull.to.user.clone();
    let report_staging = move |path, exists| {
        events.send(Event::Staging(Staging { user: user.clone(), path, exists }));
    };
    Collector::new(transfers.identity.clone(), collect, report, report_staging)
}
