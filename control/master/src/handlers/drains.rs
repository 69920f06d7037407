//! Sets hosts aside for maintenance, and takes them back.

use covey_api_types::{Affected, DrainRequest};
use covey_spec::shorten;
use covey_types::HostId;
use covey_wire::Hello;

use crate::api::AuditAction;
use crate::api::request::{DrainHosts, UndrainHosts};
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector};
use crate::store::{AuditedHosts, DrainRecord};
use crate::text::rfc3339;

const MAX_SECONDS: f64 = 3650.0 * 86_400.0;

pub(super) fn drain(
    hosts: &mut Hosts,
    cx: &mut Context,
    DrainHosts { caller, request }: DrainHosts,
) -> Result<Affected, ApiError> {
    let DrainRequest { hosts: set, reason, for_seconds } = request;
    if !reason.as_deref().is_none_or(Hello::is_plain) {
        return Err(ApiError::invalid(format!(
            "a reason is one line of at most {} bytes",
            Hello::MAX_TEXT_BYTES
        )));
    }
    if for_seconds.is_some_and(|seconds| !(1.0..=MAX_SECONDS).contains(&seconds)) {
        return Err(ApiError::invalid(
            "a drain lasts from a second to ten years; for no end, give no time",
        ));
    }
    let chosen = Selector::new(cx, &hosts.registry).select_any(&set)?;
    let until = for_seconds.map(|seconds| cx.now.wall.plus_ms((seconds * 1000.0) as u64));
    let end = until.map(|time| format!(" until {}", rfc3339(time))).unwrap_or_default();
    let cause = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let detail = format!("drained {}{end}{cause}", describe(hosts, &chosen));
    let drain = DrainRecord { by: caller.name().into(), reason, since: cx.now.wall, until };
    Ok(change(hosts, cx, &chosen, Some(drain), caller.name(), &detail))
}

pub(super) fn undrain(
    hosts: &mut Hosts,
    cx: &mut Context,
    UndrainHosts { caller, set }: UndrainHosts,
) -> Result<Affected, ApiError> {
    let mut chosen = Selector::new(cx, &hosts.registry).select_any(&set)?;
    chosen.retain(|&host| hosts.registry.drain_of(host, cx.now.wall).is_some());
    let detail = format!("undrained {}", describe(hosts, &chosen));
    Ok(change(hosts, cx, &chosen, None, caller.name(), &detail))
}

fn describe(hosts: &Hosts, chosen: &[HostId]) -> String {
    shorten(&hosts.fold(chosen.iter().copied()).unwrap_or_default())
}

fn change(
    hosts: &mut Hosts,
    cx: &mut Context,
    chosen: &[HostId],
    drain: Option<DrainRecord>,
    actor: &str,
    detail: &str,
) -> Affected {
    if !chosen.is_empty() {
        cx.audit_about(
            Some(AuditedHosts::new(chosen.iter().copied())),
            actor,
            AuditAction::Change,
            None,
            detail,
        );
    }
    for &host in chosen {
        // A drain that is only made longer keeps its reason.
        let earlier = hosts.registry.drain_of(host, cx.now.wall).and_then(|it| it.reason.clone());
        let drain = drain.clone().map(|it| DrainRecord { reason: it.reason.or(earlier), ..it });
        hosts.registry.set_drain(cx, host, drain);
    }
    Affected { hosts: chosen.len() }
}
