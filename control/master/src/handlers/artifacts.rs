//! Requests about artifacts and their keepers, and the messages of stores.

use covey_access::{Ability, Scope};
use covey_api_types::{ArtifactInfo, KeeperInfo, Sharing};
use covey_spec::{ArtifactId, ArtifactReference, Capability, shorten};
use covey_types::HostId;
use covey_wire::FromStore;

use crate::access::Access;
use crate::api::request::{
    BeginPut, OfferPut, RemoveArtifact, SetKeepers, ShareArtifact, TagArtifact,
};
use crate::api::{AuditAction, Caller, PutKeys, PutTarget};
use crate::artifacts::Catalog;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector};
use crate::queries::describe_sharing;
use crate::store::{ArtifactRecord, HostShare, StoreId};
use crate::subsystems::Subsystems;

/// Each artifact's review looks at every keeper.
const MAX_KEEPERS: usize = 100;

pub(super) fn handle_store_message(
    state: &mut Subsystems,
    cx: &mut Context,
    from: StoreId,
    message: FromStore,
) {
    let Subsystems { artifacts, hosts, jobs, access, workloads, .. } = state;
    let needs_share = !matches!(message, FromStore::Want { .. });
    artifacts.handle_message(cx, hosts, from, message, |catalog, host, record| {
        let is_granted = || {
            jobs.on_host(host)
                .any(|job| job.record().artifact == Some(record.id()) && job.is_running_on(host))
        };
        (!needs_share && (is_granted() || workloads.is_assigned(host, &record.reference())))
            || is_shared_with(hosts, access, catalog, host, record)
    });
}

pub(super) fn begin_put(
    state: &Subsystems,
    cx: &mut Context,
    BeginPut { caller, target }: BeginPut,
) -> Result<PutKeys, ApiError> {
    let (name, version, _) = check_put(state, &caller, target.clone())?;
    // Each upload is a family of its own, since its next version is the next upload to that path.
    let family =
        if matches!(target, PutTarget::Upload { .. }) { format!("{name}/{version}") } else { name };
    let family = u64::from_le_bytes(
        *blake3::hash(family.as_bytes()).as_bytes().first_chunk().expect("a hash has 32 bytes"),
    );
    Ok(PutKeys { id: cx.next_job_id(), family, payload_key: cx.random_key() })
}

pub(super) fn offer_put(
    state: &mut Subsystems,
    cx: &mut Context,
    OfferPut { caller, target, sealed }: OfferPut,
) -> Result<ArtifactId, ApiError> {
    let (name, version, copies) = check_put(state, &caller, target)?;
    let record = ArtifactRecord {
        name,
        version,
        sealed,
        copies,
        created_at: cx.now.wall,
        keepers: Default::default(),
    };
    state.artifacts.offer(cx, &state.hosts, record)
}

pub(super) fn finish_put(
    state: &mut Subsystems,
    cx: &mut Context,
    caller: &Caller,
    id: ArtifactId,
) -> Result<ArtifactInfo, ApiError> {
    let catalog = &state.artifacts.catalog;
    if let Some(ArtifactRecord { name, version, sealed, .. }) =
        catalog.get(id).filter(|_| catalog.is_pending(id))
    {
        let reference = format!("{name}:{version}");
        catalog.check_may_put(&*state.access.users.active(caller.name())?, &reference)?;
        let detail = format!(
            "published {reference}, {} bytes, {}",
            sealed.size_bytes,
            blake3::Hash::from(*sealed.blake3)
        );
        state.artifacts.commit(cx, &state.hosts, id, caller.name())?;
        cx.audit(caller.name(), AuditAction::Change, None, &detail);
    }
    describe(state, cx, id)
}

pub(super) fn abandon_put(state: &mut Subsystems, cx: &mut Context, id: ArtifactId) {
    if state.artifacts.catalog.is_pending(id) {
        state.artifacts.remove(cx, &state.hosts, id);
    }
}

pub(super) fn tag(
    state: &mut Subsystems,
    cx: &mut Context,
    TagArtifact { caller, reference, tag, from }: TagArtifact,
) -> Result<ArtifactInfo, ApiError> {
    let id = state.artifacts.catalog.tag(
        cx,
        &*state.access.users.active(caller.name())?,
        &reference,
        &tag,
        from.as_deref(),
    )?;
    describe(state, cx, id)
}

pub(super) fn share(
    state: &mut Subsystems,
    cx: &mut Context,
    ShareArtifact { caller, name, sharing }: ShareArtifact,
) -> Result<Sharing, ApiError> {
    let (user, catalog) = (state.access.users.active(caller.name())?, &mut state.artifacts.catalog);
    let mut record = catalog.find_name(&user, &name)?.clone();
    catalog.check_may_change(&user, &name)?;
    if let Some(users) = &sharing.users {
        record.users = users
            .iter()
            .map(|name| Ok(state.access.users.active(name)?.name.clone()))
            .collect::<Result<_, ApiError>>()?;
    }
    if let Some(set) = sharing.hosts {
        let inventory = state.hosts.registry.inventory();
        let scope = Scope::new(&user.rights, inventory);
        if !set.is_empty()
            && !inventory.granted(&set)?.into_iter().any(|host| may_push(&scope, host))
        {
            return Err(ApiError::forbidden(format!(
                "{set} has no host on which {} has the right `push`, which sharing with a host needs",
                user.name
            )));
        }
        record.hosts = (!set.is_empty()).then(|| HostShare { set, by: user.name.clone() });
    }
    let answer = describe_sharing(&record);
    cx.audit(
        caller.name(),
        AuditAction::Change,
        None,
        &format!("shared the artifact {name}: {}", serde_json::json!(answer)),
    );
    catalog.save_name(cx, record);
    Ok(answer)
}

/// Removes a tag, a version, or a name with all its versions. Returns the versions that have gone.
pub(super) fn remove(
    state: &mut Subsystems,
    cx: &mut Context,
    RemoveArtifact { caller, reference }: RemoveArtifact,
) -> Result<Vec<ArtifactInfo>, ApiError> {
    let ArtifactReference { name, label } = reference.parse().map_err(ApiError::invalid)?;
    let (user, catalog) = (state.access.users.active(caller.name())?, &state.artifacts.catalog);
    let mut record = catalog.find_name(&user, &name)?.clone();
    catalog.check_may_change(&user, &name)?;
    let mut removed = Vec::new();
    if let Some(tag) = label.as_ref().filter(|&label| record.tags.remove(label).is_some()) {
        if let Some(sync) = state.syncs.iter().find(|sync| sync.follows(&name, tag)) {
            return Err(ApiError::conflict(format!(
                "the sync {} follows {name}:{tag}; remove that first",
                sync.record().name
            )));
        }
        state.artifacts.catalog.save_name(cx, record);
    } else {
        let versions = match label {
            Some(_) => vec![catalog.find(&user, &reference)?],
            None => catalog.versions_of(&name).collect(),
        };
        versions.iter().try_for_each(|version| check_is_unused(state, version))?;
        removed.extend(
            versions.iter().map(|version| state.artifacts.describe(cx, &state.hosts, version)),
        );
        for id in Vec::from_iter(versions.into_iter().map(ArtifactRecord::id)) {
            state.artifacts.remove(cx, &state.hosts, id);
        }
        if label.is_none() {
            state.artifacts.catalog.remove_name(cx, &name);
        }
    }
    cx.audit(
        caller.name(),
        AuditAction::Change,
        None,
        &format!("removed the artifact {reference}"),
    );
    Ok(removed)
}

pub(super) fn set_keepers(
    state: &mut Subsystems,
    cx: &mut Context,
    SetKeepers { caller, set }: SetKeepers,
) -> Result<Vec<KeeperInfo>, ApiError> {
    let hosts = &state.hosts;
    let keepers = set
        .map(|set| Selector::new(cx, &hosts.registry).select_any(&set))
        .transpose()?
        .unwrap_or_default();
    if keepers.len() > MAX_KEEPERS {
        return Err(ApiError::invalid(format!(
            "a fleet can have {MAX_KEEPERS} keepers, and that set has {} hosts",
            keepers.len()
        )));
    }
    if let Some(old) =
        hosts.fold(keepers.iter().copied().filter(|&host| hosts.lacks(host, Capability::Artifacts)))
    {
        return Err(ApiError::conflict(format!(
            "the agents of {old} are too old to keep artifacts; upgrade them"
        )));
    }
    let names = hosts.fold(keepers.iter().copied()).unwrap_or("the masters".into());
    cx.audit(
        caller.name(),
        AuditAction::Change,
        None,
        &format!("made {} the keepers of artifacts", shorten(&names)),
    );
    state.artifacts.set_keepers(cx, hosts, keepers);
    Ok(state.artifacts.describe_keepers(hosts))
}

/// Returns the name, the version and the number of copies.
fn check_put(
    state: &Subsystems,
    caller: &Caller,
    target: PutTarget,
) -> Result<(String, String, Option<u32>), ApiError> {
    let user = state.access.users.active(caller.name())?;
    match target {
        PutTarget::Upload { path } => Ok((ArtifactRecord::name_of_uploads(user.id), path, None)),
        PutTarget::Version { reference, copies } => {
            let (name, version) = state.artifacts.catalog.check_may_put(&user, &reference)?;
            state.artifacts.check_copies(&state.hosts, copies)?;
            Ok((name, version, copies))
        }
    }
}

fn check_is_unused(state: &Subsystems, record: &ArtifactRecord) -> Result<(), ApiError> {
    let ArtifactRecord { name, version, .. } = record;
    let mut tags = state.artifacts.catalog.name(name).into_iter().flat_map(|it| &it.tags);
    let mut jobs = state.jobs.transfers().map(|job| job.record());
    let why = if let Some((tag, _)) = tags.find(|(_, tagged)| *tagged == version) {
        format!(
            "it has the tag {tag}; move that, or remove it with `covey artifact remove {name}:{tag}`"
        )
    } else if let Some(sync) = state.syncs.user_of(record.id()) {
        format!("the sync {} uses it", sync.record().name)
    } else if let Some(workload) = state.workloads.user_of(&record.reference()) {
        format!("the workload {} uses it", workload.record().name)
    } else if let Some(job) = jobs.find(|job| job.artifact == Some(record.id()) && !job.has_ended())
    {
        format!("job {} is pushing it", job.id)
    } else {
        return Ok(());
    };
    Err(ApiError::conflict(format!("cannot remove {name}:{version}: {why}")))
}

/// A host runs the images that are shared with it, so a share holds only where its maker could have pushed them.
fn is_shared_with(
    hosts: &Hosts,
    access: &Access,
    catalog: &Catalog,
    host: HostId,
    record: &ArtifactRecord,
) -> bool {
    let Some(HostShare { set, by }) = catalog.name(&record.name).and_then(|it| it.hosts.as_ref())
    else {
        return false;
    };
    let alone = hosts.registry.inventory().only([host]);
    alone.granted(set).is_ok_and(|it| it.contains(&host))
        && access
            .users
            .active(by)
            .is_ok_and(|user| may_push(&Scope::new(&user.rights, &alone), host))
}

fn may_push(scope: &Scope, host: HostId) -> bool {
    scope.visible().is_none() || scope.allows_as_some_user(Ability::Push, &[host])
}

fn describe(state: &Subsystems, cx: &Context, id: ArtifactId) -> Result<ArtifactInfo, ApiError> {
    let record = state
        .artifacts
        .catalog
        .get(id)
        .ok_or_else(|| ApiError::conflict("the artifact was removed meanwhile"))?;
    Ok(state.artifacts.describe(cx, &state.hosts, record))
}
