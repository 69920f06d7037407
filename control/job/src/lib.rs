//! What a job is: its flags, its grants, its events, and the messages that carry it.

mod event;
mod flags;
mod grant;
mod spec;
mod template;
mod time;
pub mod wire;

pub use covey_hosts::HostId;
pub use event::{Event, HostResult, Outcome, Status, Summary, plain_text};
pub use flags::{JobFlags, SelectionFlags};
pub use grant::{CheckedJob, GRANT_PURPOSE, Grant, Refusal, TICKET_PURPOSE, Ticket};
pub use spec::{JobId, JobSpec, Key, Push, SourceFile, Task};
pub use template::{PathTemplate, PathVariables};
pub use time::{UnixMs, format_duration, parse_duration};
