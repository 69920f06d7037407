//! Who belongs to the fleet: join tokens, the enrolling of hosts and masters, and the revoking of hosts.

use covey_api_types::{RevokeRequest, Revoked, TokenRole};
use covey_hosts::check_name;
use covey_types::{HostId, Key};
use covey_wire::Down;

use super::{hello, offline};
use crate::access::JoinTokens;
use crate::api::request::CreateJoinToken;
use crate::api::{AuditAction, Caller, CertificateOrder, EnrolClaim, IssuedToken, Subject};
use crate::cluster::NewMaster;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Selector;
use crate::store::AuditedHosts;
use crate::store::HostRecord;
use crate::subsystems::Subsystems;
use crate::text::{host_actor, rfc3339};

pub(super) fn create_join_token(
    state: &mut Subsystems,
    cx: &mut Context,
    request: CreateJoinToken,
) -> Result<IssuedToken, ApiError> {
    let CreateJoinToken { caller, request, token } = request;
    if request.role == TokenRole::Master {
        state.access.check_disclosure(&caller)?;
    }
    let detail = format!("made a join token: {}", serde_json::json!(request));
    let issued = state.access.join_tokens.create(cx, request, token)?;
    cx.audit(caller.name(), AuditAction::Change, None, &detail);
    Ok(issued)
}

pub(super) fn enrol(
    state: &mut Subsystems,
    cx: &mut Context,
    claim: EnrolClaim,
    key: Key,
) -> Result<CertificateOrder, ApiError> {
    match claim {
        EnrolClaim::NewHost { token, name, sealing_key } => {
            let host = enrol_host(state, cx, token, name, key, sealing_key)?;
            Ok(certify_host(state, cx, host))
        }
        EnrolClaim::NewMaster { token, name, is_standby, contact } => {
            let number = enrol_master(
                state,
                cx,
                token,
                NewMaster { name: name.clone(), key, contact, is_standby },
            )?;
            Ok(state.cluster.order_certificate(cx, Subject::Master(number), &name))
        }
        EnrolClaim::Host(host) => match state.hosts.registry.get(host) {
            Some(record) if record.key == key => Ok(certify_host(state, cx, host)),
            None if state.hosts.registry.is_revoked(host) => {
                Err(ApiError::forbidden(hello::REVOKED))
            }
            _ => Err(ApiError::forbidden("it is not enrolled here")),
        },
        EnrolClaim::User(id) => {
            let user = state.access.users.directory().find(id, Some(key))?;
            Ok(state.cluster.order_certificate(cx, Subject::User(id), &user.name))
        }
    }
}

/// A revocation never waits for approval.
pub(super) fn revoke_hosts(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    request: RevokeRequest,
) -> Result<Revoked, ApiError> {
    let hosts = Selector::new(cx, &state.hosts.registry).select_any(&request.hosts)?;
    let revoked = Revoked {
        hosts: hosts.len(),
        set: state.hosts.fold(hosts.iter().copied()).unwrap_or_default(),
    };
    if request.dry_run {
        return Ok(revoked);
    }
    let about = Some(AuditedHosts::new(hosts.iter().copied()));
    cx.audit_about(
        about,
        caller.name(),
        AuditAction::Change,
        None,
        &format!("revoked {}", revoked.set),
    );
    for host in hosts {
        let error = format!("{} was revoked by {}", state.hosts.name(host), caller.name());
        state.jobs.handle_revoked(cx, &state.hosts, host, &error);
        state.artifacts.handle_revoked(cx, &state.hosts, host);
        offline::disconnect(state, cx, host, Some(Down::Refused { reason: hello::REVOKED.into() }));
        state.hosts.network.forget(host);
        state.hosts.registry.revoke(cx, host);
    }
    Ok(revoked)
}

fn enrol_host(
    state: &mut Subsystems,
    cx: &mut Context,
    token: blake3::Hash,
    name: String,
    key: Key,
    sealing_key: Key,
) -> Result<HostId, ApiError> {
    let registry = &mut state.hosts.registry;
    let found = state.access.join_tokens.find(token, TokenRole::Agent)?;
    check_name("host name", &name).map_err(ApiError::invalid)?;
    let namesake = registry.named(&name).and_then(|id| registry.get(id));
    // This is the same host again, which never got the first reply.
    if let Some(known) = namesake.filter(|known| known.key == key) {
        return Ok(known.id);
    }
    JoinTokens::check(cx, found, &name)?;
    if let Some(HostRecord { name, .. }) = namesake {
        return Err(ApiError::forbidden(format!(
            "the name {name} is taken by another host; choose one with --name"
        )));
    }

    let id = registry.next_id(state.cluster.first_free_host());
    tracing::info!("enrolled {name}");
    cx.audit(&host_actor(&name), AuditAction::Enrol, None, &format!("as host {id}"));
    let record =
        HostRecord { labels: found.labels.clone(), ..HostRecord::new(id, name, key, sealing_key) };
    registry.save(cx, record, state.hosts.zones.topology());
    state.access.join_tokens.spend(cx, token);
    Ok(id)
}

fn enrol_master(
    state: &mut Subsystems,
    cx: &mut Context,
    token: blake3::Hash,
    new: NewMaster,
) -> Result<u32, ApiError> {
    let found = state.access.join_tokens.find(token, TokenRole::Master)?;
    check_name("master name", &new.name).map_err(ApiError::invalid)?;
    new.contact.check().map_err(ApiError::invalid)?;
    if let Some(number) = state.cluster.find_rejoining(&new) {
        return Ok(number);
    }
    JoinTokens::check(cx, found, &new.name)?;

    let actor = format!("master {}", new.name);
    let role = if new.is_standby { "standby" } else { "master" };
    let address = new.contact.join.clone();
    let number = state.cluster.add_master(cx, new)?;
    state.access.join_tokens.spend(cx, token);
    cx.audit(&actor, AuditAction::Enrol, None, &format!("as {role} {number}, at {address}"));
    Ok(number)
}

fn certify_host(state: &mut Subsystems, cx: &mut Context, host: HostId) -> CertificateOrder {
    let last_expiry = state.hosts.registry.set_certified_until(
        cx,
        host,
        cx.now.wall + cx.config.certificate_lifetime,
    );
    let name = state.hosts.name(host);
    if let Some(expiry) = last_expiry.filter(|&expiry| expiry < cx.now.wall) {
        let detail = format!("came back, with a certificate that expired at {}", rfc3339(expiry));
        cx.audit(&host_actor(name), AuditAction::Enrol, None, &detail);
    }
    state.cluster.order_certificate(cx, Subject::Host(host), name)
}
