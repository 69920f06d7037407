//! A host that goes offline, or whose link the master ends.

use covey_types::HostId;
use covey_wire::Down;
use covey_wire::tree::MASTER;

use crate::context::Context;
use crate::store::StoreId;
use crate::subsystems::Subsystems;

pub(super) fn handle_offline(state: &mut Subsystems, cx: &mut Context, host: HostId) {
    tracing::info!("{} is offline", state.hosts.name(host));
    state.tree_config.handle_offline(host);
    state.output_reads.handle_offline(cx, host);
    state.jobs.handle_offline(cx, &state.hosts, host);
    state.artifacts.handle_offline(cx, &state.hosts, StoreId::Host(host));
    state.syncs.handle_offline(cx, host);
    state.workloads.handle_offline(cx, host);
}

/// Ends an online host's link after this message, and takes it and the hosts below it offline at once.
pub(super) fn disconnect(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    last_message: Option<Down>,
) {
    for offline in state.hosts.network.disconnect(cx, host, last_message.as_slice()) {
        handle_offline(state, cx, offline);
    }
}

/// Ends the links that still go to a relay which the topology has taken from their hosts.
pub(super) fn disconnect_misplaced(state: &mut Subsystems, cx: &mut Context) {
    let (tree_config, view) = state.tree();
    tree_config.end_settling();
    let is_misplaced = |&host: &HostId| {
        view.hosts.network.parent(host).is_some_and(|parent| {
            parent != MASTER && !view.may_link(view.hosts.position(host), parent)
        })
    };
    for host in Vec::from_iter(view.hosts.network.online().filter(is_misplaced)) {
        disconnect(state, cx, host, None);
    }
}
