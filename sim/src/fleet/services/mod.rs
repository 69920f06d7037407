//! Workloads. The cores and the scheduler are real, and tasks, their supervisors and the agents' stored state are modelled.
//!
//! | Module | Models |
//! |---|---|
//! | `plan` | The admin who deploys each version |
//! | `batches` | What batches have truly done, and what must hold of them |
//! | `tasks` | The processes on each host, and what must hold of them |

mod batches;
mod plan;
mod tasks;

pub(super) use self::plan::Deployer;
pub use self::plan::{Batch, Service, ServicePlan};
pub(super) use self::tasks::{Place, TaskHappening, Tasks};

#[derive(Default)]
pub(super) struct Services {
    pub(super) deployer: Deployer,
    pub(super) tasks: Tasks,
}
