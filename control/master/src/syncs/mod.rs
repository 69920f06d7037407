//! Syncs: each keeps a destination equal to a tag, on a selection that follows the fleet.
//!
//! A sync does its work by ordinary jobs, which a handler submits with its owner's rights. A host's record is stored in
//! the commit that starts its job, and in the one that has its result, so any leader can go on. Only the hosts that are
//! not current are ever looked at, so an idle sync costs nothing.
//!
//! | Module | Decides |
//! |---|---|
//! | `members` | How each host stands, and what a result means for it |
//! | `place` | Whether two syncs would undo each other's work |
//! | `rollout` | Whose turn it is, and when a release has passed |
//! | `sync` | Which jobs one sync needs now |
//! | `status` | What users are told |

mod members;
mod place;
mod rollout;
mod status;
mod sync;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use covey_access::Scope;
use covey_api_types::SyncState;
use covey_hosts::Inventory;
use covey_spec::ArtifactId;
use covey_types::{HostId, JobId};

use self::members::Members;
pub(crate) use self::place::Place;
pub(crate) use self::sync::{JobOrder, Sync};
use crate::access::Access;
use crate::alerts::{AlertKind, Alerts};
use crate::api::Caller;
use crate::artifacts::Catalog;
use crate::context::{Context, SyncResult, Timer};
use crate::error::ApiError;
use crate::hosts::{Changed, Hosts};
use crate::index::JobsBy;
use crate::store::{ReadTables, SYNC_HOSTS, SYNCS, StoreError, SyncRecord};

/// Hosts that return, or whose results come, within this time share their next job.
const GATHER_MS: u64 = 50;
/// A sync's plan visits each host that is not current. With a rest of 1 ms for this many, that takes a small share of the time.
const HOSTS_PER_MS_OF_REST: usize = 200;
/// A rollout that is making its way raises an alert only after this many times `--alert-after`.
const SLOW_ROLLOUT_FACTOR: u32 = 30;

#[derive(Default)]
pub(crate) struct Syncs {
    all: BTreeMap<JobId, Sync>,
    by_name: BTreeMap<String, JobId>,
    /// The syncs in which each host is not current.
    unsettled: JobsBy<HostId>,
}

/// What a sync's decisions depend on.
#[derive(Clone, Copy)]
pub(crate) struct SyncView<'a> {
    pub(crate) hosts: &'a Hosts,
    pub(crate) access: &'a Access,
    pub(crate) catalog: &'a Catalog,
}

impl Syncs {
    pub(crate) fn load(cx: &mut Context, view: SyncView) -> Result<Self, StoreError> {
        let (mut syncs, store) = (Self::default(), cx.store.clone());
        for record in store.all(SYNCS) {
            let record = record?;
            let members = Members::load(cx, &record)?;
            let name = record.name.clone();
            match Sync::new(cx, record, members, view.catalog) {
                Ok(sync) => syncs.insert(cx, view, sync),
                Err(error) => tracing::error!("this master cannot run the sync {name}: {error}"),
            }
        }
        Ok(syncs)
    }

    pub(crate) fn get(&self, id: JobId) -> Option<&Sync> {
        self.all.get(&id)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Sync> {
        self.get(*self.by_name.get(name)?)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Sync> {
        self.all.values()
    }

    /// Finds a sync that the caller may change, and whose hosts they may see.
    pub(crate) fn find_own(
        &self,
        catalog: &Catalog,
        caller: &Caller,
        name: &str,
    ) -> Result<&Sync, ApiError> {
        match self.find_visible(catalog, caller, name)? {
            sync if caller.owns(&sync.record().user) => Ok(sync),
            sync => Err(ApiError::forbidden(format!(
                "the sync {name} belongs to {}; only its owner or an admin may change it, or see its hosts",
                sync.record().user
            ))),
        }
    }

    /// Like [`Self::find_own`], and the publisher of its artifact may see how it stands too.
    pub(crate) fn find_visible(
        &self,
        catalog: &Catalog,
        caller: &Caller,
        name: &str,
    ) -> Result<&Sync, ApiError> {
        let missing = ApiError::not_found(format!("there is no sync named {name}"));
        match self.named(name) {
            Some(sync) if sync.is_visible_to(catalog, caller) => Ok(sync),
            Some(_) => Err(missing.masking("it is another user's")),
            None => Err(missing),
        }
    }

    /// The syncs that would undo the work of one at this place, on any host that they shared.
    pub(crate) fn clashing_with(&self, place: &Place) -> impl Iterator<Item = &Sync> {
        self.iter().filter(|sync| sync.place().clashes_with(place))
    }

    /// Returns a sync that has hosts on this artifact, or may yet put some on it.
    pub(crate) fn user_of(&self, artifact: ArtifactId) -> Option<&Sync> {
        self.iter().find(|sync| sync.releases().any(|it| it.artifact == artifact))
    }

    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        view: SyncView,
        record: SyncRecord,
    ) -> Result<(), ApiError> {
        let (id, members) = (record.id, Members::load(cx, &record)?);
        let sync = Sync::new(cx, record, members, view.catalog)?;
        self.insert(cx, view, sync);
        self.update(cx, id, |sync, cx| sync.begin_rollout(cx, view));
        Ok(())
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, id: JobId) {
        let Some(mut sync) = self.all.remove(&id) else { return };
        self.by_name.remove(&sync.record().name);
        for host in Vec::from_iter(sync.members.unsettled().map(|row| row.host)) {
            self.unsettled.remove(host, id);
            sync.members.remember_owed_command(cx, host);
        }
        cx.timers.cancel(Timer::Sync(id));
        cx.stage_all([SYNCS.delete(id), SYNC_HOSTS.clear(id, JobId(id.0 + 1))]);
    }

    /// Lets `change` act on a sync, and keeps the index of hosts up to date.
    pub(crate) fn update<T>(
        &mut self,
        cx: &mut Context,
        id: JobId,
        change: impl FnOnce(&mut Sync, &mut Context) -> T,
    ) -> Option<T> {
        let sync = self.all.get_mut(&id)?;
        let answer = change(sync, cx);
        for (host, is_settled) in sync.members.take_changes() {
            if is_settled {
                self.unsettled.remove(host, id)
            } else {
                self.unsettled.insert(host, id)
            }
        }
        Some(answer)
    }

    pub(crate) fn handle_result(&mut self, cx: &mut Context, result: SyncResult, is_last: bool) {
        self.update(cx, result.part.sync, |sync, cx| {
            sync.handle_result(cx, result);
            if is_last { sync.wake(cx) } else { wake_soon(cx, sync) }
        });
    }

    /// `live` are the jobs that the host says it has.
    pub(crate) fn handle_online(&mut self, cx: &mut Context, host: HostId, live: &[JobId]) {
        for id in Vec::from_iter(self.unsettled.get(host)) {
            self.update(cx, id, |sync, cx| {
                sync.members.handle_online(cx, host, live);
                wake_soon(cx, sync);
            });
        }
    }

    pub(crate) fn handle_offline(&self, cx: &mut Context, host: HostId) {
        self.unsettled.get(host).filter_map(|id| self.get(id)).for_each(|sync| wake_soon(cx, sync));
    }

    pub(crate) fn handle_artifact_moved(&mut self, cx: &mut Context, view: SyncView, name: &str) {
        for id in self.ids_where(|sync| sync.artifact_name() == name) {
            self.update(cx, id, |sync, cx| sync.follow_tag(cx, view));
        }
    }

    pub(crate) fn handle_hosts_changed(
        &mut self,
        cx: &mut Context,
        view: SyncView,
        changed: &Changed,
    ) {
        if self.all.is_empty() {
            return;
        }
        let whole = view.hosts.registry.inventory();
        let (part, among) = match changed {
            Changed::Hosts(hosts) => (Some(whole.only(hosts.iter().copied())), Some(hosts)),
            Changed::All => (None, None),
        };
        for id in self.ids_where(|_| true) {
            self.choose_members(cx, view, id, part.as_ref().unwrap_or(whole), among);
        }
    }

    pub(crate) fn pause_all_of(&mut self, cx: &mut Context, user: &str) {
        for id in self.ids_where(|sync| sync.record().user == user) {
            self.update(cx, id, |sync, cx| {
                sync.pause(cx, format!("its owner, {user}, has been revoked"))
            });
        }
    }

    /// Raises an alert for each sync whose hosts have stayed behind.
    pub(crate) fn evaluate(&mut self, cx: &mut Context, view: SyncView, alerts: &mut Alerts) {
        let (now, delay) = (cx.now.steady, cx.config.alert_after);
        for sync in self.all.values_mut() {
            let Some(behind_for) = sync.time_behind(cx, view.hosts).filter(|&time| time >= delay)
            else {
                continue;
            };
            let info = sync.describe(cx, view);
            if info.state != SyncState::Rolling || behind_for >= delay * SLOW_ROLLOUT_FACTOR {
                let detail = info.summary();
                alerts.fire(cx, AlertKind::Sync, &info.name, Some(&info.user), &detail);
            }
        }
        alerts.resolve_where(cx, AlertKind::Sync, |_, last_cause| last_cause < now);
    }

    fn insert(&mut self, cx: &mut Context, view: SyncView, sync: Sync) {
        let id = sync.record().id;
        self.by_name.insert(sync.record().name.clone(), id);
        self.all.insert(id, sync);
        self.choose_members(cx, view, id, view.hosts.registry.inventory(), None);
    }

    /// `inventory` has the hosts of `among`, or else the whole fleet.
    fn choose_members(
        &mut self,
        cx: &mut Context,
        view: SyncView,
        id: JobId,
        inventory: &Inventory,
        among: Option<&BTreeSet<HostId>>,
    ) {
        self.update(cx, id, |sync, cx| {
            let rights =
                view.access.users.named(&sync.record().user).map_or(&[][..], |user| &user.rights);
            sync.note_errors(cx, view.hosts, among);
            if sync.choose_members(cx, inventory, &Scope::new(rights, inventory), among) {
                wake_soon(cx, sync);
            }
        });
    }

    fn ids_where(&self, test: impl Fn(&Sync) -> bool) -> Vec<JobId> {
        self.iter().filter(|sync| test(sync)).map(|sync| sync.record().id).collect()
    }
}

fn wake_soon(cx: &mut Context, sync: &Sync) {
    let rest_ms = (sync.members.unsettled().len() / HOSTS_PER_MS_OF_REST) as u64;
    cx.wake_within(Timer::Sync(sync.record().id), GATHER_MS.max(rest_ms));
}
