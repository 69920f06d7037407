//! Lists hosts and groups, as far as the caller may see them.

use std::collections::BTreeMap;

use covey_api_types::{Drain, Group, HostInfo, HostSearch, Page};
use covey_hosts::{Host, HostSet, Selection};
use covey_types::HostId;

use super::host_order::HostOrder;
use crate::api::Caller;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector, Viewer};
use crate::text::rfc3339;
use crate::workloads::Workloads;

const MAX_PAGE: usize = 10_000;

pub(super) fn search(
    cx: &mut Context,
    hosts: &Hosts,
    workloads: &Workloads,
    caller: &Caller,
    search: &HostSearch,
) -> Result<Page<HostInfo>, ApiError> {
    // No host has the number zero. A sorted page may have any host, and another only hosts that enrolled later.
    let after = search
        .after
        .as_ref()
        .filter(|_| search.sort.is_none())
        .map_or(Ok(0), |after| after.parse());
    let after =
        HostId(after.map_err(|_| ApiError::invalid("after must be an earlier page's next"))?);
    let viewer = Viewer::new(caller, &hosts.registry);
    let text = search.search.as_ref().map(|text| text.trim().to_ascii_lowercase());
    let is_wanted = |&id: &HostId| {
        let has_text =
            |text| hosts.registry.inventory().get(id).is_some_and(|host| has_text(host, text));
        search.online.is_none_or(|online| online == hosts.is_online(id))
            && text.as_deref().is_none_or(has_text)
    };

    let mut limit = search.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    let candidates: Box<dyn Iterator<Item = HostId>> = match &search.selection {
        Some(selection) => {
            // Each request would pick anew, so a pick is never split into pages.
            limit = selection.pick.unwrap_or(limit);
            let selected = Selector::new(cx, &hosts.registry).select(&viewer, selection)?;
            Box::new(selected.into_iter().filter(|&id| id > after))
        }
        None => {
            let is_visible =
                |id: &HostId| viewer.scope.visible().is_none_or(|visible| visible.contains(id));
            Box::new(hosts.registry.ids_after(after).filter(is_visible))
        }
    };
    let (wanted, count) = (candidates.filter(is_wanted), limit.saturating_add(1));
    let is_descending = search.descending;
    let order = search.sort.as_ref().map(|field| HostOrder { hosts, field, is_descending });
    let found = match &order {
        Some(order) => order.first(wanted, search.after.as_deref(), count),
        None => wanted.take(count).collect(),
    };
    let last = found.get(limit).and(found.get(limit.saturating_sub(1)));
    let next = last.map(|&id| order.map_or(id.to_string(), |order| order.cursor(id)));
    Ok(Page {
        items: found
            .into_iter()
            .take(limit)
            .filter_map(|id| describe(cx, hosts, workloads, id))
            .collect(),
        next,
    })
}

pub(super) fn name_all(
    cx: &mut Context,
    hosts: &Hosts,
    set: Option<&str>,
) -> Result<Vec<(HostId, String)>, ApiError> {
    let selected = match set {
        Some(set) => Selector::new(cx, &hosts.registry).select_any(set)?,
        None => hosts.registry.ids().collect(),
    };
    Ok(selected.into_iter().map(|host| (host, hosts.name(host).into())).collect())
}

/// A host that has been taken over is revoked first, and asked about afterwards.
pub(super) fn name_in_history(
    cx: &mut Context,
    hosts: &Hosts,
    caller: Option<&Caller>,
    set: &str,
) -> Result<BTreeMap<HostId, String>, ApiError> {
    let viewer = caller.map(|caller| Viewer::new(caller, &hosts.registry));
    let mut found = Selector::new(cx, &hosts.registry).select_in_history(viewer.as_ref(), set)?;
    let parsed = set.parse::<HostSet>().map_err(ApiError::invalid)?;
    found.extend(
        hosts
            .registry
            .revoked()
            .filter(|(_, name)| parsed.allows_name(name) == Some(true))
            .map(|(id, _)| id),
    );
    Ok(found.into_iter().map(|host| (host, hosts.name(host).into())).collect())
}

/// Anyone but an admin gets the hosts that they can see, and not the set as it was written.
pub(super) fn groups(cx: &mut Context, hosts: &Hosts, caller: &Caller) -> Vec<Group> {
    let viewer = Viewer::new(caller, &hosts.registry);
    let selector = Selector::new(cx, &hosts.registry);
    let show = |(name, set): (&String, &String)| {
        let set = match viewer.scope.visible() {
            None => set.clone(),
            Some(_) => {
                hosts.fold(selector.select(&viewer, &Selection::of(format!("@{name}"))).ok()?)?
            }
        };
        Some(Group { name: name.clone(), hosts: set })
    };
    hosts.registry.inventory().groups.iter().filter_map(show).collect()
}

fn describe(cx: &Context, hosts: &Hosts, workloads: &Workloads, id: HostId) -> Option<HostInfo> {
    let Host { name, ips, zone, labels, facts } = hosts.registry.inventory().get(id)?.clone();
    let version = hosts.registry.get(id)?.contact.as_ref().map(|contact| contact.version.clone());
    let ip = ips.first().map(ToString::to_string);
    let drain = hosts.registry.drain_of(id, cx.now.wall).map(|it| Drain {
        by: it.by.clone(),
        reason: it.reason.clone(),
        since: rfc3339(it.since),
        until: it.until.map(rfc3339),
    });
    Some(HostInfo {
        host: name,
        ip,
        zone,
        online: hosts.is_online(id),
        drained: drain.is_some(),
        drain,
        version,
        labels,
        facts,
        capacity: workloads.capacity_of(hosts, id),
    })
}

/// Whether `text`, which is in lower case, is in the host's name or starts one of its IPs.
fn has_text(host: &Host, text: &str) -> bool {
    let is_in_name = text.is_empty()
        || host
            .name
            .as_bytes()
            .windows(text.len())
            .any(|part| part.eq_ignore_ascii_case(text.as_bytes()));
    is_in_name
        || (text.contains(['.', ':']) && host.ips.iter().any(|ip| ip.to_string().starts_with(text)))
}
