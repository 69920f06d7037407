//! Turns a selection into hosts, as far as the one who asks may see them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use covey_access::Scope;
use covey_api_types::Group;
use covey_hosts::{
    EarlierWork, FleetView, HostSet, SelectError, Selection, SelectionAge, check_name,
};
use covey_report::Status;
use covey_spec::JobKind;
use covey_types::{HostId, JobId, JobReference, Timestamp};

use super::Registry;
use crate::api::Caller;
use crate::context::Context;
use crate::error::ApiError;
use crate::store::{JOBS, LEFT_OUT, RESULTS, ReadTables, Store, StoreError, WAVES, jobs_named};

/// The hosts of each `@step:LABEL:STATUS` in a step of a flow, by label and status.
pub(crate) type StepSets = BTreeMap<(String, String), BTreeSet<HostId>>;

/// A caller, with the hosts on which each of their rights holds.
pub(crate) struct Viewer<'a> {
    pub(crate) caller: &'a Caller,
    pub(crate) scope: Scope<'a>,
}

impl<'a> Viewer<'a> {
    pub(crate) fn new(caller: &'a Caller, registry: &Registry) -> Self {
        Self { caller, scope: Scope::new(&caller.user.rights, registry.inventory()) }
    }
}

/// Resolves selections against the registry and the history of jobs.
pub(crate) struct Selector<'a> {
    registry: &'a Registry,
    store: &'a dyn Store,
    /// Decides what `--pick` picks.
    seed: u64,
}

impl<'a> Selector<'a> {
    pub(crate) fn new(cx: &'a mut Context, registry: &'a Registry) -> Self {
        let seed = cx.random();
        Self { registry, store: &*cx.store, seed }
    }

    /// Selects among all hosts. It is for what only an admin can ask.
    pub(crate) fn select_any(&self, set: &str) -> Result<Vec<HostId>, ApiError> {
        Ok(self.resolve(None, &Selection::of(set), None)?)
    }

    pub(crate) fn select(
        &self,
        viewer: &Viewer,
        selection: &Selection,
    ) -> Result<Vec<HostId>, ApiError> {
        self.select_with(viewer, selection, None)
    }

    /// `stored` is present for a selection of a flow that was checked earlier, and has the hosts of the earlier
    /// steps that the selection names. If it names any, it may come to no hosts.
    pub(crate) fn select_with(
        &self,
        viewer: &Viewer,
        selection: &Selection,
        stored: Option<&StepSets>,
    ) -> Result<Vec<HostId>, ApiError> {
        let name = viewer.caller.name();
        if let Some(visible) = viewer.scope.visible() {
            if visible.is_empty() {
                return Err(ApiError::forbidden(format!("{name} has no rights on any host")));
            }
            // Such hosts would otherwise drop out without a word.
            let is_hidden =
                |host: &HostId| !visible.contains(host) && self.registry.is_enrolled(*host);
            if stored.into_iter().flat_map(BTreeMap::values).flatten().any(is_hidden) {
                return Err(ApiError::forbidden(format!(
                    "{name} has lost the rights to hosts of an earlier step"
                )));
            }
        }
        match self.resolve(Some(viewer), selection, stored) {
            Err(SelectError::Empty(_)) if stored.is_some_and(|steps| !steps.is_empty()) => {
                Ok(Vec::new())
            }
            Err(SelectError::UnknownHosts { names, nearest })
                if self.resolve(None, selection, stored).is_ok() =>
            {
                let reason = format!("no rights on {names}");
                Err(ApiError::from(SelectError::UnknownHosts { names, nearest }).masking(reason))
            }
            selected => Ok(selected?),
        }
    }

    /// The set may name revoked hosts, and so come to none.
    pub(crate) fn select_in_history(
        &self,
        viewer: Option<&Viewer>,
        set: &str,
    ) -> Result<Vec<HostId>, ApiError> {
        match self.resolve(viewer, &Selection::of(set), Some(&StepSets::new())) {
            Err(SelectError::Empty(_)) => Ok(Vec::new()),
            selected => Ok(selected?),
        }
    }

    /// Takes the drained hosts out of `selected`, but for those that the selection has by their names or IPs, or from an earlier step.
    pub(crate) fn take_drained(
        &self,
        selected: &mut Vec<HostId>,
        selection: &Selection,
        steps: Option<&StepSets>,
        now: Timestamp,
    ) -> Vec<HostId> {
        let history = |work: EarlierWork, status: &str| self.hosts_of(None, steps, work, status);
        let named =
            LazyCell::new(|| self.registry.inventory().named_in(&selection.hosts, &history));
        selected
            .extract_if(.., |host| {
                self.registry.drain_of(*host, now).is_some() && !named.contains(host)
            })
            .collect()
    }

    /// Finds mistyped labels in a step whose hosts are not known yet. When it starts, they would count as gone.
    pub(crate) fn check_label_keys(
        &self,
        viewer: &Viewer,
        selection: &Selection,
    ) -> Result<(), ApiError> {
        let view =
            FleetView { visible: viewer.scope.visible(), history: &|_, _| Ok(BTreeSet::new()) };
        Ok(self.registry.inventory().check_labels(view, selection)?)
    }

    /// Checks a new or changed group, and returns how many hosts it would have.
    pub(crate) fn try_group(
        cx: &mut Context,
        registry: &mut Registry,
        group: &Group,
    ) -> Result<usize, ApiError> {
        check_name("group name", &group.name).map_err(ApiError::invalid)?;
        group.hosts.parse::<HostSet>().map_err(ApiError::invalid)?;
        // Only with the group in place does one that contains itself show.
        let old = registry.swap_group(&group.name, Some(group.hosts.clone()));
        let selector = Selector::new(cx, registry);
        let history = |work: EarlierWork, status: &str| selector.hosts_of(None, None, work, status);
        let tried = registry.inventory().try_group(&group.hosts, &history);
        registry.swap_group(&group.name, old);
        Ok(tried?.len())
    }

    fn resolve(
        &self,
        viewer: Option<&Viewer>,
        selection: &Selection,
        stored: Option<&StepSets>,
    ) -> Result<Vec<HostId>, SelectError> {
        let caller = viewer.map(|it| it.caller);
        let history = |work: EarlierWork, status: &str| self.hosts_of(caller, stored, work, status);
        let view =
            FleetView { visible: viewer.and_then(|it| it.scope.visible()), history: &history };
        let age = if stored.is_some() { SelectionAge::Stored } else { SelectionAge::New };
        self.registry.inventory().select_for(view, selection, age, self.seed)
    }

    /// Returns the hosts of `@job:ID:STATUS` or `@step:LABEL:STATUS` that are still enrolled.
    fn hosts_of(
        &self,
        caller: Option<&Caller>,
        steps: Option<&StepSets>,
        work: EarlierWork,
        status: &str,
    ) -> Result<BTreeSet<HostId>, String> {
        let mut hosts = match work {
            EarlierWork::Job(job) => {
                self.hosts_of_job(caller, job, status).map_err(|error| error.to_string())?
            }
            EarlierWork::Step(label) => {
                let hosts = steps.and_then(|steps| steps.get(&(label.into(), status.into())));
                hosts.ok_or("@step: has a meaning only in a flow")?.clone()
            }
        };
        hosts.retain(|&host| self.registry.is_enrolled(host));
        Ok(hosts)
    }

    fn hosts_of_job(
        &self,
        caller: Option<&Caller>,
        job: &str,
        status: &str,
    ) -> Result<BTreeSet<HostId>, ApiError> {
        let job = find_job(self.store, job.parse().map_err(ApiError::invalid)?, caller)?;
        let record = self
            .store
            .get(JOBS, job)?
            .filter(|record| caller.is_none_or(|it| it.owns(&record.user)));
        if record.ok_or_else(|| ApiError::no_such_job(job))?.kind == JobKind::Flow {
            return Err(ApiError::invalid(format!(
                "{job} is a flow; name the job of one of its steps, which `covey job show --json` gives"
            )));
        }
        match Status::named(status) {
            Some(status) => Ok(self.hosts_with_status(job, status)?),
            None if status == "started" => Ok(self.started_hosts(job)?),
            None => {
                let statuses = Status::ALL.map(|status| status.to_string()).join(", ");
                Err(ApiError::invalid(format!(
                    "`{status}` is not a status; there are {statuses} and started"
                )))
            }
        }
    }

    fn started_hosts(&self, job: JobId) -> Result<BTreeSet<HostId>, StoreError> {
        let mut hosts = BTreeSet::new();
        for wave in self.store.rows_of(WAVES, job, HostId(0)) {
            hosts.extend(wave?.hosts);
        }
        Ok(hosts)
    }

    /// The hosts that `skip_offline` left out count as skipped.
    fn hosts_with_status(
        &self,
        job: JobId,
        status: Status,
    ) -> Result<BTreeSet<HostId>, StoreError> {
        let mut hosts = BTreeSet::new();
        if status == Status::Skipped {
            hosts.extend(self.store.get(LEFT_OUT, job)?.into_iter().flat_map(|it| it.hosts));
        }
        for row in self.store.rows_of(RESULTS, job, 0) {
            let row = row?;
            if row.result.outcome.status == status {
                hosts.insert(row.id);
            }
        }
        Ok(hosts)
    }
}

/// The one job that a reference stands for. With no caller, any job can be seen, and none is `last`.
pub fn find_job(
    store: &dyn Store,
    reference: JobReference,
    caller: Option<&Caller>,
) -> Result<JobId, ApiError> {
    if let Some(id) = reference.whole() {
        return Ok(id);
    }
    let user = caller.map(Caller::name).unwrap_or_default();
    match jobs_named(store, reference, user, |job| caller.is_none_or(|it| it.owns(&job.user)))?[..]
    {
        [id] => Ok(id),
        [] if reference == JobReference::Last => {
            Err(ApiError::not_found("you have no job yet, so `last` names none"))
        }
        [] => Err(ApiError::not_found(format!("no job's id starts with {reference}"))),
        [one, other, ..] => Err(ApiError::invalid(format!(
            "{reference} starts several ids, such as {one} and {other}; give more digits"
        ))),
    }
}
