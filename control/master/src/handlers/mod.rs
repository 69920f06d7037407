//! Takes each input, timer and event to the subsystems that it concerns. Handlers keep no state.

mod approvals;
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
mod security;
mod uploads;
mod users;

use covey_wire::Down;
use covey_wire::tree::MASTER;

use crate::alerts::AlertEvaluator;
use crate::api::{Effect, Input, Request};
use crate::context::{Context, Event, Timer};
use crate::hosts::Heard;
use crate::jobs::SwarmMessage;
use crate::queries;
use crate::subsystems::Subsystems;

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
        Input::OwnBridge { job, message } => {
            state.jobs.update_transfer(cx, hosts, job, |job, cx| {
                job.handle_swarm(cx, hosts, MASTER, SwarmMessage::FromBridge(message))
            });
        }
        Input::CertificateRenewed => {
            let (tree_config, view) = state.tree();
            tree_config.reauthorize_relays(cx, view);
        }
        Input::Health(health) => {
            state.alert_evaluator.evaluate(cx, &mut state.alerts, hosts, &health);
            if AlertEvaluator::knows_the_hosts(cx, hosts) {
                certificates::renew_postdated(cx, hosts);
            }
        }
        Input::OwnLoad(load) => state.utilization.record(cx, hosts, MASTER, &load),
    }
    drain(state, cx);
}

pub(crate) fn handle_timer(state: &mut Subsystems, cx: &mut Context, timer: Timer) {
    let hosts = &state.hosts;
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
    }
    drain(state, cx);
}

fn handle_event(state: &mut Subsystems, cx: &mut Context, event: Event) {
    match event {
        Event::Effect(effect) => cx.effect(*effect),
        Event::Job(id, event) => state.jobs.handle_event(cx, &state.hosts, id, event),
        Event::JobEnded { job, flow: Some(flow) } => state.flows.handle_step_ended(cx, flow, job),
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
            cx.effect(Effect::RenewOwnCertificate);
            cx.timers.set(Timer::RefreshTree, cx.now.steady);
        }
        Event::AuthorityStored => {
            cx.effect(Effect::RenewOwnCertificate);
            certificates::renew_all_behind(cx, &state.hosts, &state.cluster);
        }
        Event::TopologyStored => cx.timers.set(Timer::RefreshTree, cx.now.steady),
        Event::ZonesChanged => state.jobs.handle_zones_changed(cx, &state.hosts),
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
