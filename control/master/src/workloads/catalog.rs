//! Every workload, by its id and by its name, and who may see it.

use std::collections::BTreeMap;

use covey_access::Ability;
use covey_api_types::WorkloadState;

use super::Workload;
use crate::api::Caller;
use crate::error::ApiError;
use crate::store::WorkloadId;

#[derive(Default)]
pub(crate) struct Catalog {
    all: BTreeMap<WorkloadId, Workload>,
    by_name: BTreeMap<String, WorkloadId>,
}

/// A workload of another's `after` that is not ready.
pub(super) enum Awaited {
    /// A workload that is not healthy, or does not exist.
    Unhealthy(String),
    RunningBatch(String),
    /// A batch that has failed or has been stopped, and so will not finish.
    EndedBatch(String),
}

impl Catalog {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Workload> {
        self.all.values()
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Workload> {
        self.all.get(self.by_name.get(name)?)
    }

    /// Finds a workload that the caller may change, and whose logs and history they may read.
    pub(crate) fn find_own(&self, caller: &Caller, name: &str) -> Result<&Workload, ApiError> {
        match self.find_visible(caller, name)? {
            workload if caller.owns(&workload.record.owner) => Ok(workload),
            workload => Err(ApiError::forbidden(format!(
                "the workload {name} belongs to {}",
                workload.record.owner
            ))),
        }
    }

    pub(crate) fn find_visible(&self, caller: &Caller, name: &str) -> Result<&Workload, ApiError> {
        let missing = ApiError::not_found(format!("there is no workload named {name}"));
        match self.named(name) {
            Some(workload) if is_visible(workload, caller) => Ok(workload),
            Some(_) => Err(missing.masking("it is another user's")),
            None => Err(missing),
        }
    }

    pub(crate) fn visible_to(&self, caller: &Caller) -> impl Iterator<Item = &Workload> {
        self.iter().filter(|it| is_visible(it, caller))
    }

    /// Those that may yet start an instance with this secret.
    pub(crate) fn using_secret(
        &self,
        owner: &str,
        name: &String,
    ) -> impl Iterator<Item = &Workload> {
        self.iter().filter(move |workload| {
            workload
                .wanted_versions()
                .any(|it| it.shape.deployer == owner && it.shape.spec.secrets().contains(name))
        })
    }

    /// Those that may yet start an instance inside this reservation.
    pub(crate) fn inside(&self, reservation: &str) -> impl Iterator<Item = &Workload> {
        self.iter().filter(move |workload| {
            workload
                .wanted_versions()
                .any(|it| it.shape.spec.inside.as_deref() == Some(reservation))
        })
    }

    /// One that will never be ready comes before any other.
    pub(super) fn awaited_by(&self, workload: &Workload) -> Option<Awaited> {
        let awaited =
            |name: &String| match self.named(name).map(|it| (it.state(), it.batch.is_some())) {
                Some((WorkloadState::Healthy | WorkloadState::Finished, _)) => None,
                Some((WorkloadState::Running, _)) => Some(Awaited::RunningBatch(name.clone())),
                Some((_, true)) => Some(Awaited::EndedBatch(name.clone())),
                Some((_, false)) | None => Some(Awaited::Unhealthy(name.clone())),
            };
        workload
            .spec()
            .after
            .iter()
            .filter_map(awaited)
            .min_by_key(|it| !matches!(it, Awaited::EndedBatch(_)))
    }

    pub(super) fn get(&self, id: WorkloadId) -> Option<&Workload> {
        self.all.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: WorkloadId) -> Option<&mut Workload> {
        self.all.get_mut(&id)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Workload> {
        self.all.values_mut()
    }

    pub(super) fn insert(&mut self, workload: Workload) {
        self.by_name.insert(workload.record.name.clone(), workload.record.id);
        self.all.insert(workload.record.id, workload);
    }

    pub(super) fn remove(&mut self, id: WorkloadId) {
        self.all.remove(&id).map(|workload| self.by_name.remove(&workload.record.name));
    }
}

fn is_visible(workload: &Workload, caller: &Caller) -> bool {
    caller.owns(&workload.record.owner) || caller.user.can(Ability::Audit)
}
