//! Takes each input, timer and event to the subsystems that it concerns. Handlers keep no state.

mod approvals;
mod artifacts;
mod certificates;
mod changes;
mod commands;
mod drains;
mod facts;
mod hello;
mod history;
mod job_control;
mod membership;
mod messages;
mod offline;
mod secrets;
mod security;
mod syncs;
mod uploads;
mod users;
mod workloads;

use covey_wire::tree::MASTER;
use covey_wire::{Down, Up};

use crate::alerts::AlertEvaluator;
use crate::api::{Effect, Input, Request};
use crate::artifacts::Artifacts;
use crate::context::{Context, Event, Timer};
use crate::hosts::Heard;
use crate::queries;
use crate::store::StoreId;
use crate::subsystems::Subsystems;
use crate::syncs::SyncView;
use crate::workloads::WorkloadView;

/// The first thing that a new leader does.
pub(crate) fn handle_start(state: &mut Subsystems, cx: &mut Context) {
    state.access.users.publish(cx);
    state.cluster.publish_masters(cx);
    state.cluster.move_master(cx, cx.config.number, cx.config.contact.clone());
    cx.timers.set(Timer::RefreshTree, cx.now.steady);
    cx.timers.set(Timer::EvaluateAlerts, cx.now.steady);
    drain(state, cx);
}

pub(crate) fn handle_input(state: &mut Subsystems, cx: &mut Context, input: Input) {
    let hosts = &state.hosts;
    match input {
        Input::Message { link, key, message } => {
            state.hosts.network.handle_message(link, key, message)
        }
        Input::LinkClosed(link) => state.hosts.network.handle_closed(link),
        Input::Request { id, request } => match *request {
            Request::Command(command) => {
                let result = commands::carry_out(state, cx, command).map(Box::new);
                if let Some(id) = id {
                    cx.effect_after_commit(Effect::Reply { id, result });
                }
            }
            Request::Query(query) => {
                let result = queries::answer(state, cx, query).map(Box::new);
                if let Some(id) = id {
                    cx.effect(Effect::Reply { id, result });
                }
            }
        },
        Input::Committed => cx.finish_commit(),
        Input::StepGathered { flow, job, results, cause } => {
            state.flows.handle_step_gathered(cx, flow, job, results, cause)
        }
        Input::FetchOutput { subscriber, job, reader, fetches } => {
            for fetch in fetches {
                state.output_reads.fetch(cx, hosts, subscriber, job, reader, fetch);
            }
        }
        Input::SubscriberAttached(id) => state.jobs.note_subscriber(id, true),
        Input::SubscriberDetached(id) => state.jobs.note_subscriber(id, false),
        Input::Delivered { job, host, offsets } => {
            state.jobs.update_exec(cx, hosts, job, |job, cx| {
                job.note_waiting_for_client(cx, host, offsets.is_some())
            });
            cx.send(host, Down::Delivered { job, offsets });
        }
        Input::EndpointDetached { job, client } => {
            _ = state.jobs.update_transfer(cx, hosts, job, |job, _| job.detach_client(client))
        }
        Input::OwnEndpointFailed { job, error } => {
            state.jobs.update_transfer(cx, hosts, job, |job, cx| job.handle_own_failure(cx, error));
        }
        Input::FromSelf(message) => messages::handle_message(state, cx, MASTER, message),
        Input::StoreLink { master, is_open: true } => {
            state.artifacts.handle_online(cx, StoreId::Master(master))
        }
        Input::StoreLink { master, is_open: false } => {
            state.artifacts.handle_offline(cx, hosts, StoreId::Master(master))
        }
        Input::FromStore { master, message } => {
            artifacts::handle_store_message(state, cx, StoreId::Master(master), message)
        }
        Input::OwnBridge { job, message } => {
            messages::handle_message(state, cx, MASTER, Up::Bridge { job, message })
        }
        Input::CertificateRenewed => {
            let (tree_config, view) = state.tree();
            tree_config.reauthorize_relays(cx, view);
        }
        Input::Health(health) => {
            state.alert_evaluator.evaluate(cx, &mut state.alerts, hosts, &health);
            let knows_the_hosts = AlertEvaluator::knows_the_hosts(cx, hosts);
            state.artifacts.evaluate(cx, hosts, knows_the_hosts.then_some(&mut state.alerts));
            if knows_the_hosts {
                certificates::renew_postdated(cx, hosts);
                let view =
                    SyncView { hosts, access: &state.access, catalog: &state.artifacts.catalog };
                state.syncs.evaluate(cx, view, &mut state.alerts);
                let view =
                    WorkloadView { hosts, access: &state.access, artifacts: &state.artifacts };
                state.workloads.evaluate(cx, view, &mut state.alerts);
            }
        }
        Input::OwnLoad(load) => state.utilization.record(cx, hosts, MASTER, &load),
    }
    drain(state, cx);
}

pub(crate) fn handle_timer(state: &mut Subsystems, cx: &mut Context, timer: Timer) {
    let hosts = &state.hosts;
    let view = WorkloadView { hosts, access: &state.access, artifacts: &state.artifacts };
    match timer {
        Timer::Job(id) => {
            _ = state.jobs.update(cx, hosts, id, |job, cx| job.handle_timeout(cx, hosts))
        }
        Timer::Flow(id) => {
            let (flows, mut env) = state.flows(cx);
            flows.handle_timeout(&mut env, id);
        }
        Timer::Schedules => {
            let (schedules, mut env) = state.schedules(cx);
            schedules.handle_timeout(&mut env);
        }
        Timer::OutputReads => state.output_reads.handle_timeout(cx),
        Timer::RefreshTree => {
            let (tree_config, view) = state.tree();
            tree_config.update_all(cx, view);
            cx.emit(Event::ZonesChanged);
        }
        Timer::SettleTree => offline::disconnect_misplaced(state, cx),
        Timer::EvaluateAlerts => cx.effect(Effect::ReportHealth),
        Timer::Fetch(id) => state.artifacts.handle_timeout(cx, hosts, id),
        Timer::Sync(id) => syncs::reconcile(state, cx, id),
        Timer::Workload(id) => state.workloads.reconcile(cx, view, id),
        Timer::RetryPlacements => state.workloads.retry_blocked(cx, view),
        Timer::DrainEnded => state.workloads.handle_drain_ended(cx, view),
        Timer::Assignments => state.workloads.flush(cx, view),
    }
    drain(state, cx);
}

fn handle_event(state: &mut Subsystems, cx: &mut Context, event: Event) {
    match event {
        Event::Effect(effect) => cx.effect(*effect),
        Event::Job(id, event) => state.jobs.handle_event(cx, &state.hosts, id, event),
        Event::SyncResult(result) => {
            let is_last = state.jobs.get(result.job).is_none_or(|job| job.open_hosts() == 0);
            state.syncs.handle_result(cx, *result, is_last);
        }
        Event::ArtifactMoved(name) => {
            let (syncs, view) = state.syncs();
            syncs.handle_artifact_moved(cx, view, &name);
        }
        Event::ToWorkloads(messages) => {
            messages.into_iter().for_each(|(hosts, message)| cx.send_all(hosts, message.into()))
        }
        Event::KeeperReleased(id, store) => state.artifacts.handle_released(cx, id, store),
        Event::ArtifactRemoved(id, copies) => Artifacts::handle_removed(cx, id, copies),
        Event::JobEnded { sync: Some(id), .. } => {
            state.syncs.get(id).into_iter().for_each(|sync| sync.wake(cx))
        }
        Event::JobEnded { job, flow: Some(flow), .. } => {
            state.flows.handle_step_ended(cx, flow, job)
        }
        Event::FlowEnded { flow, schedule: Some(name), outcome } => {
            let (schedules, mut env) = state.schedules(cx);
            schedules.handle_run_ended(&mut env, &name, flow, &outcome);
        }
        Event::JobEnded { flow: None, .. } | Event::FlowEnded { schedule: None, .. } => {}
        Event::FlowStored(id) => {
            let (flows, mut env) = state.flows(cx);
            flows.handle_stored(&mut env, id);
        }
        Event::SubmissionStored(key) => state.submissions.handle_stored(key),
        Event::MastersStored => {
            state.artifacts.handle_masters_changed(&state.cluster);
            cx.effect(Effect::RenewOwnCertificate);
            cx.timers.set(Timer::RefreshTree, cx.now.steady);
        }
        Event::AuthorityStored => {
            cx.effect(Effect::RenewOwnCertificate);
            certificates::renew_all_behind(cx, &state.hosts, &state.cluster);
        }
        Event::TopologyStored => cx.timers.set(Timer::RefreshTree, cx.now.steady),
        Event::ZonesChanged => {
            state.jobs.handle_zones_changed(cx, &state.hosts);
            state.artifacts.handle_zones_changed(cx, &state.hosts);
        }
    }
}

/// Handles all that has been heard and emitted, and routes what has been sent, until nothing is left.
fn drain(state: &mut Subsystems, cx: &mut Context) {
    loop {
        state.hosts.network.route_outgoing(cx);
        if let Some(event) = cx.poll_event() {
            handle_event(state, cx, event);
            continue;
        }
        if let Some(changed) = state.hosts.registry.take_changed() {
            let (syncs, view) = state.syncs();
            syncs.handle_hosts_changed(cx, view, &changed);
            let (workloads, view) = state.workloads();
            workloads.handle_hosts_changed(cx, view, &changed);
        }
        match state.hosts.network.poll_heard(cx) {
            Some(Heard::Hello { host, parent, key, hello }) => {
                hello::handle_hello(state, cx, host, parent, key, *hello)
            }
            Some(Heard::Message { host, message }) => {
                messages::handle_message(state, cx, host, message)
            }
            Some(Heard::Forged { host, parent }) => {
                security::report_forgery(state, cx, host, parent)
            }
            Some(Heard::Offline(host)) => offline::handle_offline(state, cx, host),
            None => return,
        }
    }
}
