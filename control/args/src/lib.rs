//! The command-line arguments that start a job, which the CLI and flows share.

mod artifacts;
mod command;
mod flags;
mod patterns;
mod workloads;

pub use artifacts::{PutArgs, SyncWaitArgs, TagArgs};
pub use command::{
    CopyArgs, CpusNotFinite, ExecArgs, PingArgs, PullArgs, PushArgs, warn_of_quotes,
};
pub use flags::{
    CopyFlags, ExecFlags, JobFlags, OutputFlags, PushFlags, SelectionFlags, ShowFlags,
    TransferFlags, parse_pair,
};
pub use patterns::{BadExcludeFile, ExcludeFiles, PatternFlags, parse_exclude_file};
pub use workloads::DeployArgs;
