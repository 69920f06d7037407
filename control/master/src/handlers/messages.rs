//! An online host's messages, once they have been authenticated.

use covey_types::{HostId, JobId};
use covey_wire::{Down, Up};

use super::{artifacts, certificates, facts, security};
use crate::api::{Effect, HostAnswer};
use crate::context::Context;
use crate::store::StoreId;
use crate::subsystems::Subsystems;
use crate::swarm::SwarmMessage;

pub(super) fn handle_message(state: &mut Subsystems, cx: &mut Context, host: HostId, message: Up) {
    let Subsystems { hosts, jobs, .. } = state;
    let hosts = &*hosts;
    let is_for_artifact = matches!(message, Up::Bridge { job, .. } if jobs.get(job).is_none());
    let mut tell_swarm = |job, message| {
        _ = jobs
            .update_transfer(cx, hosts, job, |job, cx| job.handle_swarm(cx, hosts, host, message))
    };
    match message {
        Up::ReplaceUploader { job, uploader } => tell_swarm(job, SwarmMessage::Replace(uploader)),
        Up::Starved { job, done_bytes } => tell_swarm(job, SwarmMessage::Starved { done_bytes }),
        Up::Store { message } => {
            artifacts::handle_store_message(state, cx, StoreId::Host(host), *message)
        }
        Up::Workloads { message } => super::workloads::handle_message(state, cx, host, *message),
        Up::Bridge { job, message } if is_for_artifact => {
            state.artifacts.handle_bridge(cx, hosts, job, host, message)
        }
        Up::Bridge { job, message } => tell_swarm(job, SwarmMessage::FromBridge(message)),
        Up::Result { job, outcome } => jobs.handle_result(cx, hosts, job, host, *outcome),
        Up::Output { job, chunk } if jobs.get(job).is_some_and(|job| job.record().has_producer) => {
            _ = jobs.update_transfer(cx, hosts, job, |job, cx| {
                job.handle_output(cx, hosts, host, chunk)
            })
        }
        Up::Output { job, chunk } => {
            _ = jobs
                .update_exec(cx, hosts, job, |job, cx| job.handle_output(cx, hosts, host, chunk))
        }
        Up::Stored { job, pieces } => {
            _ = jobs.update_transfer(cx, hosts, job, |job, cx| job.handle_stored(cx, host, pieces))
        }
        Up::Progress { job, done_bytes, total_bytes } => {
            jobs.update(cx, hosts, job, |job, cx| {
                job.handle_progress(cx, hosts, host, done_bytes, total_bytes)
            });
        }
        Up::Endpoint { job, message } => {
            _ = jobs.update_transfer(cx, hosts, job, |job, cx| {
                job.handle_endpoint_host(cx, hosts, host, message)
            })
        }
        Up::InputRequest { job, request } => jobs.handle_input_request(cx, job, host, request),
        Up::Stalled { job } => match jobs.get(job).filter(|job| job.is_running_on(host)) {
            Some(job) => job.report_stalled(cx, host),
            None => cx.send(host, Down::Delivered { job, offsets: None }),
        },
        // A restored master may well send a host a job that it has run, so that alarm is expected.
        Up::Alarm { job, .. } if jobs.get(job).is_some_and(|job| job.record().is_inherited) => {}
        Up::Alarm { job, reason } => {
            security::raise_alarm(state, cx, host, (job != JobId(0)).then_some(job), &reason)
        }
        Up::Facts { contact, facts, .. } => facts::handle_facts(state, cx, host, contact, facts),
        Up::Renewed { generation } => certificates::handle_renewed(state, cx, host, generation),
        Up::ReadReply { id, reply, .. } => state.output_reads.handle_reply(cx, host, id, reply),
        Up::Load(load) => state.utilization.record(cx, hosts, host, &load),
        Up::Journal { id, page, signature } => cx.effect(Effect::HostAnswered {
            host,
            id,
            answer: HostAnswer::Journal { page, signature },
        }),
        Up::Echo { id, has_quic } => {
            cx.effect(Effect::HostAnswered { host, id, answer: HostAnswer::Echo { has_quic } })
        }
        // The routing table and the check of authenticity take these in.
        Up::Hello(_)
        | Up::Heartbeat
        | Up::From { .. }
        | Up::Authenticated { .. }
        | Up::Encrypted { .. }
        | Up::Left
        | Up::Unknown => {}
    }
}
