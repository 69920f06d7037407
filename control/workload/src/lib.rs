//! What a workload is: the file that a user writes, the spec that it stands for, how an instance of it stands, and what it uses.

mod difference;
mod estimator;
mod eviction;
mod file;
mod resources;
mod spec;
mod status;
mod volume;

pub use difference::{Difference, differences};
pub use estimator::{Estimator, Load, Reclaiming, Usage};
pub use eviction::{Evictable, choose_evictions};
pub use file::{MAX_FILE_BYTES, Mistake, ParsedFile, check_label, parse_file};
pub use resources::{Offer, ResourceError, Resources};
pub use spec::{
    Constraints, HealthCheck, InstanceSpec, Kind, MAX_COUNT, Priority, Probe, Sandbox, TaskSpec,
    UpdatePolicy, WorkloadSpec, variable_of,
};
pub use status::{
    Cause, InstanceId, InstanceReason, InstanceState, InstanceStatus, Ports, RevisionId,
    with_output, without_output,
};
pub use volume::{TASK_FOLDER, Volume};
