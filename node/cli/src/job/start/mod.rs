//! The commands that start a job. Each turns its arguments into a request, and launches that.

mod exec;
pub(super) mod flow;
mod interactive;
pub(super) mod retry;
mod transfer;
mod upgrade;

use covey_api::JobRequest;
use covey_args::PingArgs;

pub(crate) use self::exec::exec;
pub(crate) use self::flow::{RunArgs, run};
pub(crate) use self::transfer::{pull, push, put, read_exclude_files, verify};
pub(crate) use self::upgrade::{UpgradeArgs, upgrade};
use super::launch::{Attachment, Launch};
use crate::common::connect::ClientFlags;
use crate::common::selection;
use crate::exit::Exit;

pub(crate) async fn ping(flags: &ClientFlags, args: PingArgs) -> anyhow::Result<Exit> {
    let request = JobRequest::default().with_selection(selection::from_flags(args.selection)?);
    Launch::new(flags.client()?, request, Attachment::None).run(flags, &args.job).await
}
