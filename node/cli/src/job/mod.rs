//! The commands about jobs. Those in `start` make a request, `launch` submits it, and the code in
//! `attached` then stays with the job. The rest deal with jobs that exist already.

mod approvals;
mod attached;
mod dry_run;
mod history;
mod launch;
pub(crate) mod manage;
pub(crate) mod schedule;
pub(crate) mod shell;
pub(crate) mod start;
