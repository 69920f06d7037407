//! What a job is: the request that a user submits, and the spec that its hosts receive.

mod artifact;
mod capability;
mod elf;
mod exec;
mod job;
pub mod oci;
mod pace;
mod request;
mod rule;
mod schema;
mod script;
mod secrets;
mod template;
mod transfer;
mod upgrade;

pub use artifact::{
    ARTIFACT_SCHEME, ArtifactContent, ArtifactId, ArtifactReference, ArtifactSource, ReferenceError,
};
pub use capability::{Capabilities, Capability};
pub use elf::ElfMachine;
pub use exec::{
    CpuPriority, Exec, ExecError, InstanceTask, Limits, OutputBudget, Program, Script, Terminal,
    WindowSize,
};
pub use job::{JobSpec, Operation};
pub use pace::{Amount, Pace, PaceError, Pause};
pub use request::{
    EndpointPath, ExecRequest, ExecRequestError, FlowRequest, JobAction, JobKind, JobOptions,
    JobRequest, JobTimeouts, MAX_COPIES, MIN_BYTES_PER_SECOND, PingRequest, PullRequest,
    PushRequest, RequestError, ScriptName, ShellRequest, StoredRequest, TransferRequestError,
    UpgradeRequest, UpgradeRequestError, shorten,
};
pub use rule::{Rule, RuleAction};
pub use script::{Runner, ScriptError, clean_script, script_needs_cleaning};
pub use secrets::{
    JobSecrets, SecretString, SecretsError, SecretsSummary, binding_of, check_secret_name,
};
pub use template::{PathTemplate, PathVariables, TemplateError};
pub use transfer::{
    Endpoint, Pull, Push, ReadOptions, STANDARD_STREAM, WriteOptions, WriteOptionsError, has_drive,
    has_star_or_question_mark, split_host,
};
pub use upgrade::Upgrade;
