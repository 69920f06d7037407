//! Requests that store and remove secrets.

use covey_access::Ability;
use covey_api_types::{SecretInfo, SecretRestart, SecretSet};
use covey_workload::Kind;

use super::workloads::make_or_propose;
use crate::access::check_values;
use crate::api::request::SetSecret;
use crate::api::{AuditAction, Caller, WorkloadControl};
use crate::context::Context;
use crate::deploys;
use crate::error::ApiError;
use crate::queries::describe_secret;
use crate::store::WorkloadChange;
use crate::subsystems::Subsystems;

/// A new value replaces the instances of the services that use it, as a restart would.
pub(super) fn set(
    state: &mut Subsystems,
    cx: &mut Context,
    request: SetSecret,
) -> Result<SecretSet, ApiError> {
    let SetSecret { caller, name, value } = request;
    let caller = &state.access.users.refreshed(&caller)?;
    let owner = caller.name();
    if !caller.user.can(Ability::Deploy) && !caller.user.can(Ability::Exec) {
        return Err(ApiError::forbidden(format!(
            "{owner} lacks the right `deploy` or `exec`, and so has no use for a secret"
        )));
    }
    let mut changes = Vec::new();
    for workload in state.workloads.catalog.using_secret(owner, &name) {
        let mut values = state.access.secrets.values(owner, workload.spec().instance.secrets());
        values.insert(name.clone(), value.clone());
        check_values(values).map_err(|error| error.at(&workload.record().name))?;
        if matches!(workload.spec().kind, Kind::Service | Kind::System) {
            changes.push(deploys::change_for(workload, WorkloadControl::Restart(None))?);
        }
    }
    let changed = state.access.secrets.set(cx, owner, &name, value)?;
    let mut restarts = Vec::new();
    if changed {
        cx.audit(owner, AuditAction::Change, None, &format!("set the secret {name}"));
        state.workloads.handle_secret_changed(cx, owner, &name);
        for mut change in changes {
            if let WorkloadChange::Version(new) = &mut change {
                new.cause = format!("a new value of the secret {name}");
            }
            let workload = change.name().into();
            let made = make_or_propose(state, cx, caller, change);
            let error = made.as_ref().err().map(ToString::to_string);
            restarts.push(SecretRestart {
                workload,
                version: made.ok().map(|it| it.version),
                error,
            });
        }
    }
    let secret = describe_secret(state, state.access.secrets.find(owner, &name)?);
    Ok(SecretSet { secret, changed, restarts })
}

pub(super) fn remove(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    name: &str,
) -> Result<SecretInfo, ApiError> {
    let owner = state.access.users.active(caller.name())?.name.clone();
    let info = describe_secret(state, state.access.secrets.find(&owner, name)?);
    if let Some(workload) = info.workloads.first() {
        return Err(ApiError::conflict(format!(
            "the workload {workload} uses {name}; stop it first, or deploy it without"
        )));
    }
    state.access.secrets.remove(cx, &owner, name);
    cx.audit(&owner, AuditAction::Change, None, &format!("removed the secret {name}"));
    Ok(info)
}
