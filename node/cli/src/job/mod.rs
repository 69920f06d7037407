//! The commands that start jobs.

mod attend;
mod confide;
mod end;
mod exec;
mod follow;
mod launch;
mod manage;
mod pending;
mod retry;
mod run;
mod stdin;
mod transfer;
mod upgrade;

use covey_api::JobRequest;
use covey_args::{PingArgs, SelectionFlags, ShowFlags};

pub(crate) use self::exec::exec;
use self::launch::{Attachment, Launch, confirm, with_flags};
pub(crate) use self::manage::{JobCommand, manage, watch};
pub(crate) use self::run::{FlowArgs, RunArgs, attach_files, compile, run};
pub(crate) use self::transfer::{pull, push};
pub(crate) use self::upgrade::{UpgradeArgs, upgrade};
use crate::connect::ClientFlags;
use crate::prompt::{keyboard, read_answer};
use crate::{Exit, selection};

pub(crate) async fn ping(flags: &ClientFlags, args: PingArgs) -> anyhow::Result<Exit> {
    let (request, attachment) =
        (with_hosts(JobRequest::default(), args.selection)?, Attachment::None);
    Launch { client: flags.client()?, request, attachment, show: ShowFlags::default() }
        .run(flags, &args.job)
        .await
}

fn with_hosts(request: JobRequest, selection: SelectionFlags) -> anyhow::Result<JobRequest> {
    Ok(request.with_selection(selection::from_flags(selection)?))
}
