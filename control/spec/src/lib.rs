//! What a job is: the request that a user submits, and the spec that its hosts receive.

mod capability;
mod elf;
mod exec;
mod job;
mod pace;
mod request;
mod rule;
mod schema;
mod script;
mod secrets;
mod template;
mod transfer;
mod upgrade;

pub use capability::{Capabilities, Capability};
pub use elf::ElfMachine;
pub use exec::{CpuPriority, Exec, Limits, OutputBudget, Program, Script};
use job::check_file_name;
pub use job::{JobSpec, Operation};
pub use pace::{Amount, Pace, Pause};
pub use request::{JobKind, JobRequest, ScriptName};
pub use rule::{Rule, RuleAction};
pub use script::{Runner, clean_script, script_needs_cleaning};
pub use secrets::{JobSecrets, SecretString, SecretsSummary, binding_of};
pub use template::{PathTemplate, PathVariables};
pub use transfer::{Endpoint, Pull, Push, WriteOptions, has_drive, split_host};
pub use upgrade::Upgrade;
