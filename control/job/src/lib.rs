//! What a job is: its flags, its grants, its events, and the messages that carry it.

mod command;
mod confided;
pub mod danger;
mod event;
mod exec;
mod extract;
mod flags;
mod grant;
mod machine;
mod outcome;
mod output;
mod pace;
mod request;
mod rights;
mod schema;
mod script;
mod spec;
mod step;
mod template;
mod transfer;
pub mod tree;
mod units;
mod upgrade;
mod vouch;
pub mod wire;

pub use command::{ExecArgs, PingArgs, PullArgs, PushArgs, warn_of_quotes};
pub use confided::{Confided, Hidden, Sealed, binding_of};
pub use covey_hosts::HostId;
pub use event::{Cut, Event, HostResult, Output, Paused, WaitReason, Waiting};
pub use exec::{Exec, Limits, Priority, Program, Script, Share};
pub use extract::{Brief, EXTRACT_PURPOSE, Entry, Extract};
pub use flags::{
    ExecFlags, JobFlags, OutputFlags, PushFlags, SelectionFlags, ShowFlags, TransferFlags,
    parse_pair,
};
pub use grant::{
    CheckedJob, GRANT_PURPOSE, GRANT_VALID_MS, Grant, PASS_PURPOSE, Pass, Refusal, TICKET_PURPOSE,
    Ticket,
};
pub use machine::Machine;
pub use outcome::{Outcome, Status, Summary, plain_text, short_error};
pub use output::{Piece, Stream, Tail};
pub use pace::{Amount, Pace, Pause};
pub use request::{JobKind, JobRequest, ScriptName};
pub use rights::{ANY_USER, Ability, Right, is_user_name};
pub use script::{Runner, clean_script, script_needs_cleaning};
use spec::check_file_name;
pub use spec::{JobId, JobSpec, Key, Task};
pub use step::{Step, StepStatus, Tag, Tagged, Verdict};
pub use template::{PathTemplate, PathVariables};
pub use transfer::{End, Placing, Pull, Push, has_drive, split_host};
use units::parse_mode;
pub use units::{UnixMs, format_duration, format_size, parse_duration, parse_rate, parse_size};
pub use upgrade::Upgrade;
pub use vouch::{HostSecret, Mac, Secrets};
