//! Finds the task that `covey shell` is to enter.

use covey_spec::InstanceTask;
use covey_types::HostId;
use covey_workload::{InstanceState, Kind};

use super::catalog::Catalog;
use super::instances::{Instances, Shape};
use crate::api::Caller;
use crate::error::ApiError;

/// A task that a shell can enter.
pub(crate) struct RunningTask {
    pub(crate) task: InstanceTask,
    pub(crate) host: HostId,
    pub(crate) user: Option<String>,
}

/// Finds the task that `NAME/INDEX` or `NAME/INDEX/TASK` stands for, in a workload of the caller's. By default it is the first.
pub(super) fn find(
    catalog: &Catalog,
    instances: &Instances,
    caller: &Caller,
    target: &str,
) -> Result<RunningTask, ApiError> {
    let mut parts = target.splitn(3, '/');
    let (Some(name), Some(Ok(index)), task) =
        (parts.next(), parts.next().map(str::parse), parts.next())
    else {
        return Err(ApiError::invalid(format!(
            "{target:?} is not an instance, like web/0 or web/0/server"
        )));
    };
    let workload = catalog.find_own(caller, name)?;
    let running = instances.at(workload.record.id, index).filter(|it| {
        it.is_active()
            && it.record.status.state == InstanceState::Running
            && workload.spec().kind != Kind::Reservation
    });
    let instance = running.max_by_key(|it| it.listed_at.is_some()).ok_or_else(|| {
        ApiError::conflict(format!(
            "{name}/{index} is not running; see `covey workload show {name}`"
        ))
    })?;
    let Shape { deployer, spec, .. } = &*instance.shape;
    if !spec.secrets().is_empty() && !caller.owns(deployer) {
        return Err(ApiError::forbidden(format!(
            "{name}/{index} holds secrets of {deployer}, who deployed it; only they or an admin can enter it"
        )));
    }
    let tasks = Vec::from_iter(spec.tasks.keys().map(String::as_str));
    let number =
        tasks.iter().position(|&it| task.is_none_or(|task| it == task)).ok_or_else(|| {
            ApiError::not_found(format!("{name} has no such task; it has {}", tasks.join(", ")))
        })?;
    Ok(RunningTask {
        task: InstanceTask { instance: instance.record.id, number },
        host: instance.record.host,
        user: spec.user.clone(),
    })
}
