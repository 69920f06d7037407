//! What a workload is: the file that a user writes, the spec that it stands for, and how an instance of it stands.

mod difference;
mod file;
mod resources;
mod spec;
mod status;

pub use difference::{Difference, differences};
pub use file::{MAX_FILE_BYTES, Mistake, ParsedFile, check_label, parse_file};
pub use resources::{Offer, ResourceError, Resources};
pub use spec::{
    Constraints, HealthCheck, InstanceSpec, Kind, MAX_COUNT, Priority, Probe, TaskSpec,
    UpdatePolicy, WorkloadSpec, variable_of,
};
pub use status::{
    Cause, InstanceId, InstanceReason, InstanceState, InstanceStatus, Ports, RevisionId,
    with_output, without_output,
};
