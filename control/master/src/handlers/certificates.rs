//! Has hosts renew their certificates, and replaces the CA.

use covey_types::HostId;
use covey_wire::Down;

use super::offline;
use crate::api::request::{RetireCa, RotateCa};
use crate::api::{AuditAction, CaStatus};
use crate::cluster::Cluster;
use crate::config::is_postdated;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::queries::{ca_status, hosts_behind};
use crate::subsystems::Subsystems;

/// Hosts that are asked to renew spread their requests over this long for each of them: 500 a second.
const RENEWAL_MS_PER_HOST: u64 = 2;

pub(super) fn handle_renewed(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    generation: u32,
) {
    if let Some(secret) = state.cluster.host_secret(host, generation) {
        // What has been sent so far is authenticated with the secret that the host had then.
        state.hosts.network.route_outgoing(cx);
        state.hosts.network.renew(host, generation, secret);
    }
    renew_if_behind(cx, &state.hosts, &state.cluster, host, 0);
}

/// `among` is how many hosts may be asked to renew at about the same time.
pub(super) fn renew_if_behind(
    cx: &mut Context,
    hosts: &Hosts,
    cluster: &Cluster,
    host: HostId,
    among: usize,
) {
    if hosts
        .network
        .session(host)
        .is_some_and(|session| session.generation < cluster.authority().generation)
    {
        ask_to_renew(cx, vec![host], among);
    }
}

pub(super) fn renew_all_behind(cx: &mut Context, hosts: &Hosts, cluster: &Cluster) {
    ask_to_renew(cx, hosts_behind(hosts, cluster), hosts.network.online_count());
}

/// Replaces the certificates that were issued while this master's clock was ahead.
pub(super) fn renew_postdated(cx: &mut Context, hosts: &Hosts) {
    let postdated = hosts.registry.records().filter(|host| {
        is_postdated(host.certified_until, cx.config.certificate_lifetime, cx.now.wall)
    });
    let online =
        Vec::from_iter(postdated.map(|host| host.id).filter(|&host| hosts.is_online(host)));
    let count = online.len();
    ask_to_renew(cx, online, count);
}

pub(super) fn rotate_ca(
    state: &mut Subsystems,
    cx: &mut Context,
    request: RotateCa,
) -> Result<CaStatus, ApiError> {
    let RotateCa { caller, next, fingerprint, secret } = request;
    state.cluster.rotate_ca(cx, next, secret)?;
    cx.audit(
        caller.name(),
        AuditAction::Change,
        None,
        &format!("rotated the CA, to {fingerprint}"),
    );
    Ok(ca_status(state))
}

pub(super) fn retire_ca(
    state: &mut Subsystems,
    cx: &mut Context,
    request: RetireCa,
) -> Result<CaStatus, ApiError> {
    let RetireCa { caller, force, fingerprint, lagging_master } = request;
    if !state.cluster.authority().is_rotating() {
        return Err(ApiError::conflict("there is no old CA; `covey ca rotate` comes first"));
    }
    let behind = hosts_behind(&state.hosts, &state.cluster);
    if !force && let Some(obstacle) = obstacle_to_retiring(state, &behind, lagging_master) {
        return Err(ApiError::conflict(format!("{obstacle}; wait, or give --force")));
    }
    state.cluster.retire_ca(cx);
    for host in behind {
        offline::disconnect(state, cx, host, Some(Down::Renew { within_ms: 0 }));
    }
    cx.audit(
        caller.name(),
        AuditAction::Change,
        None,
        &format!("retired the CA before {fingerprint}"),
    );
    Ok(ca_status(state))
}

fn obstacle_to_retiring(
    state: &Subsystems,
    behind: &[HostId],
    lagging_master: Option<String>,
) -> Option<String> {
    if let Some(set) = state.hosts.fold(behind.iter().copied()) {
        return Some(format!("{set} must renew first"));
    }
    // Such a transfer's routes were signed under the old CA, and a client at its end may not know the new one.
    if let Some(job) =
        state.jobs.transfers().find(|job| job.record().created_at <= state.cluster.rotated_at())
    {
        return Some(format!("job {} must end first", job.record().id));
    }
    lagging_master.map(|name| {
        format!(
            "the master {name} must catch up first, or it will have to be removed and added again"
        )
    })
}

fn ask_to_renew(cx: &mut Context, hosts: Vec<HostId>, among: usize) {
    cx.send_all(hosts, Down::Renew { within_ms: among as u64 * RENEWAL_MS_PER_HOST });
}
