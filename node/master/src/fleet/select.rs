//! Turns a selection into hosts, as far as the one who asks may see them.

use std::collections::BTreeSet;

use covey_dispatch::Scope;
use covey_hosts::{Past, SelectError, Selection};
use covey_job::{HostId, JobId, JobKind, Status};

use super::flows::StepSets;
use super::{Caller, Failure, Fleet, random_u64};
use crate::store::{JOBS, JobRecord, LEFT_OUT, RESULTS, WAVES};

/// Someone who sees only what their rights show.
pub(super) type Viewer<'a> = (&'a Caller, &'a Scope<'a>);

impl Fleet {
    /// For what only an admin can ask.
    pub(super) fn select(&self, selection: &Selection) -> Result<Vec<HostId>, Failure> {
        self.resolve(None, selection, &StepSets::new())
            .map_err(|error| Failure::Invalid(error.to_string()))
    }

    pub(crate) fn select_for(
        &self,
        viewer: Viewer,
        selection: &Selection,
    ) -> Result<Vec<HostId>, Failure> {
        self.select_with(viewer, selection, &StepSets::new())
    }

    /// A selection that names earlier steps may come to no hosts.
    pub(super) fn select_with(
        &self,
        viewer: Viewer,
        selection: &Selection,
        steps: &StepSets,
    ) -> Result<Vec<HostId>, Failure> {
        if viewer.1.visible().is_some_and(BTreeSet::is_empty) {
            return Err(Failure::Forbidden(format!(
                "{} has no rights on any host",
                viewer.0.name()
            )));
        }
        let chosen = match self.resolve(Some(viewer), selection, steps) {
            Err(SelectError::Empty(_)) if !steps.is_empty() => Ok(Vec::new()),
            chosen => chosen,
        };
        let hidden = |hosts: &BTreeSet<HostId>| {
            viewer.1.visible().is_some_and(|seen| {
                hosts.iter().any(|it| !seen.contains(it) && self.hosts.contains_key(it))
            })
        };
        // They would else drop out without a word.
        if steps.values().any(hidden) {
            return Err(Failure::Forbidden(format!(
                "{} has lost the rights to hosts of an earlier step",
                viewer.0.name()
            )));
        }
        chosen.map_err(|error| match error {
            SelectError::UnknownHosts { ref names, .. }
                if self.resolve(None, selection, steps).is_ok() =>
            {
                Failure::Invalid(error.to_string()).veiling(format!("no rights on {names}"))
            }
            error => Failure::Invalid(error.to_string()),
        })
    }

    pub(super) fn resolve(
        &self,
        viewer: Option<Viewer>,
        selection: &Selection,
        steps: &StepSets,
    ) -> Result<Vec<HostId>, SelectError> {
        let history = |past: Past, status: &str| match past {
            Past::Job(job) => self
                .hosts_of_job(viewer.map(|it| it.0), job, status)
                .map_err(|error| format!("{error:#}")),
            Past::Step(label) => {
                let hosts = steps
                    .get(&(label.into(), status.into()))
                    .ok_or("@step: has a meaning only in a flow")?;
                Ok(hosts.iter().copied().filter(|it| self.hosts.contains_key(it)).collect())
            }
        };
        self.inventory.select_among(
            viewer.and_then(|it| it.1.visible()),
            selection,
            &history,
            random_u64(),
        )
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
