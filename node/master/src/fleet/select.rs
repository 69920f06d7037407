//! Turns a selection into hosts, as far as the one who asks may see them.

use std::collections::BTreeSet;

use covey_access::Scope;
use covey_hosts::{EarlierWork, FleetView, SelectError, Selection, SelectionAge};
use covey_report::Status;
use covey_spec::JobKind;
use covey_types::{HostId, JobId};

use super::flows::StepSets;
use super::{Caller, Failure, Fleet, random_u64};
use crate::store::{JOBS, JobRecord, LEFT_OUT, RESULTS, WAVES};

/// Someone who sees only what their rights show.
pub(super) type Viewer<'a> = (&'a Caller, &'a Scope<'a>);

impl Fleet {
    /// For what only an admin can ask.
    pub(super) fn select(&self, selection: &Selection) -> Result<Vec<HostId>, Failure> {
        self.resolve(None, selection, None).map_err(|error| Failure::Invalid(error.to_string()))
    }

    pub(crate) fn select_for(
        &self,
        viewer: Viewer,
        selection: &Selection,
    ) -> Result<Vec<HostId>, Failure> {
        self.select_with(viewer, selection, None)
    }

    /// `stored` is present for a selection of a flow that was checked earlier, with the hosts of the earlier
    /// steps that it names. If it names any, it may come to no hosts.
    pub(super) fn select_with(
        &self,
        viewer: Viewer,
        selection: &Selection,
        stored: Option<&StepSets>,
    ) -> Result<Vec<HostId>, Failure> {
        if viewer.1.visible().is_some_and(BTreeSet::is_empty) {
            return Err(Failure::Forbidden(format!(
                "{} has no rights on any host",
                viewer.0.name()
            )));
        }
        let chosen = match self.resolve(Some(viewer), selection, stored) {
            Err(SelectError::Empty(_)) if stored.is_some_and(|steps| !steps.is_empty()) => {
                Ok(Vec::new())
            }
            chosen => chosen,
        };
        let hidden = |hosts: &BTreeSet<HostId>| {
            viewer.1.visible().is_some_and(|seen| {
                hosts.iter().any(|it| !seen.contains(it) && self.hosts.contains_key(it))
            })
        };
        // They would else drop out without a word.
        if stored.is_some_and(|steps| steps.values().any(hidden)) {
            return Err(Failure::Forbidden(format!(
                "{} has lost the rights to hosts of an earlier step",
                viewer.0.name()
            )));
        }
        chosen.map_err(|error| match error {
            SelectError::UnknownHosts { ref names, .. }
                if self.resolve(None, selection, stored).is_ok() =>
            {
                Failure::Invalid(error.to_string()).veiling(format!("no rights on {names}"))
            }
            error => Failure::Invalid(error.to_string()),
        })
    }

    /// Finds mistyped labels in a step whose hosts are not known yet. When it starts, they will count as gone.
    pub(super) fn check_label_keys(
        &self,
        viewer: Viewer,
        selection: &Selection,
    ) -> Result<(), Failure> {
        let asker = FleetView { visible: viewer.1.visible(), history: &|_, _| Ok(BTreeSet::new()) };
        let checked = self.inventory.check_labels(asker, selection);
        checked.map_err(|error| Failure::Invalid(error.to_string()))
    }

    /// How many hosts a group with this set would have.
    pub(super) fn try_group(&self, set: &str) -> Result<usize, SelectError> {
        let history = |past: EarlierWork, status: &str| self.hosts_of(None, None, past, status);
        self.inventory.try_group(set, &history).map(|hosts| hosts.len())
    }

    fn resolve(
        &self,
        viewer: Option<Viewer>,
        selection: &Selection,
        stored: Option<&StepSets>,
    ) -> Result<Vec<HostId>, SelectError> {
        let caller = viewer.map(|it| it.0);
        let history = |past: EarlierWork, status: &str| self.hosts_of(caller, stored, past, status);
        let asker = FleetView { visible: viewer.and_then(|it| it.1.visible()), history: &history };
        let written = if stored.is_some() { SelectionAge::Stored } else { SelectionAge::New };
        self.inventory.select_for(asker, selection, written, random_u64())
    }

    fn hosts_of(
        &self,
        caller: Option<&Caller>,
        steps: Option<&StepSets>,
        past: EarlierWork,
        status: &str,
    ) -> Result<BTreeSet<HostId>, String> {
        match past {
            EarlierWork::Job(job) => {
                self.hosts_of_job(caller, job, status).map_err(|error| format!("{error:#}"))
            }
            EarlierWork::Step(label) => {
                let hosts = steps.and_then(|steps| steps.get(&(label.into(), status.into())));
                let hosts = hosts.ok_or("@step: has a meaning only in a flow")?;
                Ok(hosts.iter().copied().filter(|it| self.hosts.contains_key(it)).collect())
            }
        }
    }

    fn hosts_of_job(
        &self,
        caller: Option<&Caller>,
        job: &str,
        status: &str,
    ) -> anyhow::Result<BTreeSet<HostId>> {
        let job: JobId = job.parse().map_err(anyhow::Error::msg)?;
        let is_seen = |record: &JobRecord| caller.is_none_or(|caller| caller.owns(&record.user));
        let record = self
            .state
            .get(JOBS, job)?
            .filter(is_seen)
            .ok_or_else(|| anyhow::anyhow!("there is no job {job}"))?;
        anyhow::ensure!(
            record.kind != JobKind::Flow,
            "{job} is a flow; name the job of one of its steps, which `covey job show --json` gives"
        );
        let mut hosts = BTreeSet::new();
        if status == "started" {
            for wave in self.state.rows_of(WAVES, job, HostId(0)) {
                hosts.extend(wave?.hosts.into_iter().filter(|it| self.hosts.contains_key(it)));
            }
            return Ok(hosts);
        }
        let statuses = Status::ALL.map(|status| status.to_string());
        anyhow::ensure!(
            statuses.iter().any(|known| known == status),
            "`{status}` is not a status; there are {} and started",
            statuses.join(", ")
        );
        if status == Status::Skipped.to_string() {
            let left_out = self.state.get(LEFT_OUT, job)?.into_iter().flat_map(|it| it.hosts);
            hosts.extend(left_out.filter(|it| self.hosts.contains_key(it)));
        }
        for record in self.state.rows_of(RESULTS, job, 0) {
            let record = record?;
            let fits = record.result.outcome.status.to_string() == status;
            hosts.extend(Some(record.id).filter(|it| fits && self.hosts.contains_key(it)));
        }
        Ok(hosts)
    }
}
