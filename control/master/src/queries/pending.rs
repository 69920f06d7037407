//! Describes what waits for a second person, to its author and to those who could approve it.

use std::collections::BTreeSet;

use covey_access::{Ability, Scope};
use covey_api_types::{Pending, PendingFile, SyncRequest};
use covey_spec::JobRequest;
use covey_types::{HostId, JobId};
use serde_json::json;

use super::jobs::input_state;
use crate::api::Proposal;
use crate::api::{Caller, PendingApproval};
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Viewer};
use crate::store::{
    ChangeRecord, FileId, JobRecord, REQUESTS, ReadTables, SyncRecord, WorkloadChange, input_of,
    receipt_of, usable_file,
};
use crate::subsystems::Subsystems;
use crate::text::rfc3339;

pub(super) fn list(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
) -> Result<Vec<PendingApproval>, ApiError> {
    state.proposals.forget_lapsed(cx);
    let jobs = state.jobs.awaiting_approval().map(|job| job.record().id);
    let flows = state.flows.awaiting_approval().map(|flow| flow.record().id);
    let ids = Vec::from_iter(jobs.chain(flows).chain(state.proposals.ids()));
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let viewer = Viewer::new(caller, &state.hosts.registry);
    ids.into_iter().filter_map(|id| describe(state, cx, &viewer, id).transpose()).collect()
}

pub(crate) fn find_pending(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    id: JobId,
) -> Result<PendingApproval, ApiError> {
    state.proposals.forget_lapsed(cx);
    describe(state, cx, &Viewer::new(caller, &state.hosts.registry), id)?.ok_or_else(|| {
        let missing =
            ApiError::not_found(format!("nothing with the id {id} waits for your approval"));
        if state.awaits_approval(id) { missing.masking("no right to approve it") } else { missing }
    })
}

/// Returns `None` if nothing waits under this id, or the viewer may not see it.
fn describe(
    state: &Subsystems,
    cx: &Context,
    viewer: &Viewer,
    id: JobId,
) -> Result<Option<PendingApproval>, ApiError> {
    if let Some(record) = state.proposals.get(id) {
        // Any other change than a workload's may concern any host.
        let concerned = match &record.change {
            ChangeRecord::Workload(change) => hosts_of(state, &record.user, change),
            _ => None,
        };
        let hosts = concerned
            .iter()
            .flatten()
            .copied()
            .chain(state.hosts.registry.ids().filter(|_| concerned.is_none()));
        let is_visible = may_see(&state.hosts, viewer, &record.user, hosts);
        return Ok(is_visible.then(|| PendingApproval {
            pending: Pending {
                hosts: concerned.and_then(|it| state.hosts.fold(it)),
                ..bare(id, &record.user, json!(Proposal::from(record.change.clone())))
            },
            stored: Vec::new(),
        }));
    }
    let (record, mut targets) = match (state.jobs.get(id), state.flows.get(id)) {
        (Some(job), _) => (job.record(), Vec::from_iter(job.rollout().waiting())),
        (_, Some(flow)) => (flow.record(), flow.named_hosts().collect()),
        (None, None) => return Ok(None),
    };
    // To approve a sync's prefetch is to approve the whole release, also on the hosts that are offline or drained now.
    let sync = record.sync.and_then(|it| state.syncs.get(it.sync));
    if let Some(sync) = sync {
        targets = sync.member_hosts().collect();
    }
    if !record.awaits_approval()
        || !may_see(
            &state.hosts,
            viewer,
            &record.user,
            targets.iter().copied().chain(record.endpoint),
        )
    {
        return Ok(None);
    }
    let Some(request) = cx.store.get(REQUESTS, id)? else { return Ok(None) };
    let request = request.parse()?;

    let mut files = scripts_of(state, cx, record, &request)?;
    let has_input = request.as_exec().is_some_and(|exec| exec.has_input());
    let input = has_input.then(|| input_state(state, cx, id)).transpose()?;
    // If an open input were shown, it could grow between an approver's look and the approval.
    if let Some(input) = input.as_ref().filter(|input| !input.open) {
        files.push((
            unread_file(PendingFile::STDIN, PendingFile::STDIN, input.bytes),
            input_of(record.input_of.unwrap_or(id)),
        ));
    }
    let (files, stored) = files.into_iter().unzip();
    let mut request = request.to_json();
    if let Some(sync) = sync {
        let SyncRecord { name, then, allow_dangerous, every_ms, .. } = sync.record();
        let every_seconds = every_ms.map(|ms| ms as f64 / 1000.0);
        request["sync"] = json!(SyncRequest {
            name: name.clone(),
            job: sync.request().clone(),
            then: then.clone(),
            allow_dangerous: *allow_dangerous,
            every_seconds,
        });
    }
    let pending = Pending {
        hosts: state.hosts.fold(targets),
        files,
        input,
        ..bare(id, &record.user, request)
    };
    Ok(Some(PendingApproval { pending, stored }))
}

/// The hosts that the workload has or would have, of those on which its owner has any right.
fn hosts_of(state: &Subsystems, author: &str, change: &WorkloadChange) -> Option<BTreeSet<HostId>> {
    let new = if let WorkloadChange::Version(new) = change { Some(&new.spec) } else { None };
    let (inventory, user) =
        (state.hosts.registry.inventory(), state.access.users.named(author).ok()?);
    let mut hosts = BTreeSet::new();
    for spec in
        new.into_iter().chain(state.workloads.catalog.named(change.name()).map(|it| it.spec()))
    {
        hosts.append(&mut inventory.members(&spec.constraints.selection()).ok()?);
    }
    Some(
        Scope::new(&user.rights, inventory)
            .visible()
            .map(|visible| &hosts & visible)
            .unwrap_or(hosts),
    )
}

fn may_see(
    hosts: &Hosts,
    viewer: &Viewer,
    author: &str,
    concerned: impl Iterator<Item = HostId>,
) -> bool {
    if author == viewer.caller.name() {
        return true;
    }
    // A host that has been revoked meanwhile is in no one's rights.
    let enrolled = Vec::from_iter(concerned.filter(|&host| hosts.registry.is_enrolled(host)));
    viewer.caller.user.can(Ability::Approve)
        && viewer.scope.denied_hosts(Ability::Approve, None, &enrolled).is_empty()
}

/// Returns the scripts that a job, or the steps of a flow, would run.
fn scripts_of(
    state: &Subsystems,
    cx: &Context,
    job: &JobRecord,
    request: &JobRequest,
) -> Result<Vec<(PendingFile, FileId)>, ApiError> {
    let author = state.access.users.active(&job.user).unwrap_or_default();
    let own_script = request
        .as_exec()
        .and_then(|exec| exec.script.as_ref())
        .map(|script| (&script.name, &script.id));
    let mut scripts = Vec::new();
    for (name, id) in
        own_script.into_iter().chain(request.as_flow().into_iter().flat_map(|flow| &flow.scripts))
    {
        let Ok(hash) = FileId::from_hex(id) else { continue };
        // A flow may list scripts that no step runs. Those were never checked, and must not show its author another user's.
        let is_authors = own_script.is_some()
            || author.can(Ability::Admin)
            || usable_file(&*cx.store, receipt_of(hash, author.id))?.is_some();
        if let Some(file) = usable_file(&*cx.store, hash)?.filter(|_| is_authors) {
            scripts.push((unread_file(id, name, file.size_bytes), hash));
        }
    }
    Ok(scripts)
}

fn bare(id: JobId, user: &str, request: serde_json::Value) -> Pending {
    Pending {
        id,
        user: user.into(),
        created: rfc3339(id.created()),
        hosts: None,
        request,
        files: Vec::new(),
        input: None,
    }
}

fn unread_file(file: &str, name: &str, size_bytes: u64) -> PendingFile {
    PendingFile {
        file: file.into(),
        name: name.into(),
        size_bytes,
        text: String::new(),
        omitted_bytes: size_bytes,
    }
}
