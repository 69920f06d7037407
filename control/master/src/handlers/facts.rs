//! What a host says of itself: its addresses and its facts.

use std::collections::BTreeMap;

use covey_types::HostId;
use covey_wire::{Contact, Down};

use super::offline::disconnect;
use crate::context::Context;
use crate::hosts::check_claims;
use crate::subsystems::Subsystems;

/// An online host has sent its facts again.
pub(super) fn handle_facts(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    mut contact: Contact,
    facts: BTreeMap<String, String>,
) {
    // A relay can repeat the facts from before an upgrade, so only a hello can change the version.
    if let Some(known) = state.hosts.registry.get(host).and_then(|it| it.contact.as_ref()) {
        contact.version.clone_from(&known.version);
    }
    match check_claims(&contact, &facts) {
        Ok(()) => record_facts(state, cx, host, contact, facts),
        Err(reason) => disconnect(state, cx, host, Some(Down::Refused { reason })),
    }
}

pub(super) fn record_facts(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    contact: Contact,
    mut facts: BTreeMap<String, String>,
) {
    if state.hosts.registry.set_contact(cx, host, contact, state.hosts.zones.topology()) {
        let (tree_config, view) = state.tree();
        tree_config.update_host(cx, view, host);
    }
    if let Some(Ok(clock_ms)) = facts.remove("clock_ms").map(|text| text.parse::<i64>()) {
        let skew_seconds = clock_ms.saturating_sub(cx.now.wall.as_ms() as i64) / 1000;
        facts.insert("clock_skew_seconds".into(), skew_seconds.to_string());
    }
    state.alert_evaluator.note_facts(host, &facts);
    state.hosts.registry.set_facts(host, facts);
    let (workloads, view) = state.workloads();
    workloads.handle_facts(cx, view, host);
}
