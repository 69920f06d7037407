//! `covey workload`: how workloads stand, and changes that need no file.

mod batch;
mod batch_output;
mod deploy;
mod endpoints;
mod logs;

use std::str::FromStr;
use std::time::Duration;

use covey_api::{Client, Suggestion, Why, WorkloadState};
use covey_report::plain_text;
use covey_workload::{Ports, check_label as name_of};

pub(crate) use self::batch::{BatchArgs, batch};
pub(crate) use self::deploy::{DeployArgs, deploy, follow_update};
pub(crate) use self::endpoints::{EndpointsArgs, endpoints};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, note};
use crate::exit::Exit;
use crate::view::describe_amounts;

const RETRY_EVERY: Duration = Duration::from_millis(200);
const LOOK_FOR_STOP_EVERY: Duration = Duration::from_millis(50);

#[derive(clap::Subcommand)]
pub(crate) enum WorkloadCommand {
    /// List workloads and their states
    #[command(after_help = "Example:\n  covey workload list")]
    List(Format),
    /// Show the state of each instance, and suggest CPU and memory for the workload's tasks
    #[command(after_help = "Example:\n  covey workload show web")]
    Show(One),
    /// Say why instances wait: how many hosts each reason has ruled out, and what would fit
    #[command(after_help = "Example:\n  covey workload why web")]
    Why(One),
    /// Print the output of a workload's tasks
    #[command(
        after_help = "Examples:\n  covey workload logs web -f\n  covey workload logs web/0 -n 20"
    )]
    Logs(logs::LogsArgs),
    /// List a workload's versions, and what each has changed
    #[command(after_help = "Example:\n  covey workload history web")]
    History(One),
    /// Change how many instances a workload has
    #[command(after_help = "Example:\n  covey workload scale web 10")]
    Scale {
        #[arg(value_parser = name_of)]
        name: String,
        #[arg(value_name = "N")]
        count: u32,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Start the next wave of an update that has paused
    #[command(after_help = "Example:\n  covey workload promote web")]
    Promote(One),
    /// Deploy an earlier version again
    #[command(after_help = "Example:\n  covey workload rollback web 3 --wait")]
    Rollback {
        #[arg(value_parser = name_of)]
        name: String,
        /// The version to deploy [default: the last healthy one whose tasks differ from the current ones]
        version: Option<u32>,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Replace one instance, or all of them in waves. Each new one has a new folder. A batch is run afresh
    #[command(after_help = "Example:\n  covey workload restart web/0")]
    Restart {
        #[arg(value_name = "NAME[/INDEX]")]
        target: Target,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Run a batch's failed indices again, each with a fresh set of retries
    #[command(after_help = "Example:\n  covey workload retry render --wait")]
    Retry {
        #[arg(value_parser = name_of)]
        name: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Stop all of a workload's instances, and remove their folders. A deploy starts it again
    #[command(after_help = "Example:\n  covey workload stop web")]
    Stop(One),
    /// Forget a stopped workload or a batch that has ended, and free its name
    #[command(after_help = "Example:\n  covey workload remove web")]
    Remove(One),
}

#[derive(clap::Args)]
pub(crate) struct One {
    #[arg(value_parser = name_of)]
    name: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct ChangeFlags {
    /// Follow the change as `covey deploy` does, and exit with 1 if it fails
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: Format,
}

/// A workload, or one index of it.
#[derive(Clone)]
pub(crate) struct Target {
    name: String,
    index: Option<u32>,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, index) =
            text.split_once('/').map_or((text, None), |(name, index)| (name, Some(index)));
        let index = index
            .map(|index| index.parse().map_err(|_| format!("{index:?} is not an index")))
            .transpose()?;
        Ok(Self { name: name_of(name)?, index })
    }
}

pub(crate) async fn workload(
    flags: &ClientFlags,
    command: WorkloadCommand,
) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    let (deployed, ChangeFlags { wait, format }) = match command {
        WorkloadCommand::Scale { name, count, change } => {
            (client.scale(&name, count).await?, change)
        }
        WorkloadCommand::Rollback { name, version, change } => {
            (client.rollback(&name, version).await?, change)
        }
        WorkloadCommand::Restart { target, change } => {
            (client.restart(&target.name, target.index).await?, change)
        }
        WorkloadCommand::Retry { name, change } => (client.retry_batch(&name).await?, change),
        WorkloadCommand::Logs(args) => return logs::logs(&client, args).await,
        WorkloadCommand::List(format) => return list(&client, format).await.map(ok),
        WorkloadCommand::Show(one) => return show(&client, one).await.map(ok),
        WorkloadCommand::History(one) => return history(&client, one).await.map(ok),
        WorkloadCommand::Stop(one) => return stop(&client, one).await,
        WorkloadCommand::Why(One { name, format }) => {
            let why = client.why(&name).await?;
            return if format.json { format.print(&why, "") } else { print_why(&why) }.map(ok);
        }
        WorkloadCommand::Promote(One { name, format }) => {
            let info = client.promote(&name).await?;
            return format.print(&info, plain_text(&info.summary())).map(ok);
        }
        WorkloadCommand::Remove(One { name, format }) => {
            return format
                .print(&client.remove_workload(&name).await?, format_args!("removed {name}"))
                .map(ok);
        }
    };
    deploy::report(flags, &client, &deployed, wait, format).await
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    format.table(
        &client.workloads().await?,
        ["NAME", "KIND", "VERSION", "STATE", "READY", "PRIORITY", "USER"],
        |it| {
            [
                it.name.clone(),
                it.kind.to_string(),
                it.version.to_string(),
                it.state.to_string(),
                it.batch.as_ref().map_or(format!("{}/{}", it.healthy, it.count), |batch| {
                    format!(
                        "{}/{} finished",
                        batch.finished,
                        batch.finished + batch.failed + batch.running + batch.pending
                    )
                }),
                it.priority.to_string(),
                it.user.clone(),
            ]
        },
    )
}

async fn show(client: &Client, One { name, format }: One) -> anyhow::Result<()> {
    let instances = client.instances(&name).await?;
    if !format.json {
        let info = client.workload(&name).await?;
        info.summary().lines().try_for_each(|line| output::line(plain_text(line)))?;
        info.suggestions.iter().try_for_each(print_suggestion)?;
    }
    format.table(
        &instances,
        ["INDEX", "HOST", "VERSION", "STATE", "HEALTHY", "RESTARTS", "PORTS", "REASON"],
        |it| {
            let reason = it
                .reason
                .map(|reason| format!("{reason}: {}", it.error.as_deref().unwrap_or_default()));
            [
                it.index.to_string(),
                it.host.clone().unwrap_or("-".into()),
                it.version.to_string(),
                it.state.to_string(),
                if it.healthy { "yes" } else { "no" }.into(),
                it.restarts.to_string(),
                describe_ports(&it.ports),
                reason.unwrap_or_default(),
            ]
        },
    )
}

async fn history(client: &Client, One { name, format }: One) -> anyhow::Result<()> {
    for version in client.workload_versions(&name).await? {
        let error = version.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        let head = format!(
            "version {}, {} by {} at {}: {}{error}",
            version.version, version.cause, version.user, version.created, version.outcome
        );
        let differences = String::from_iter(
            version.differences.iter().map(|it| format!("\n  {}", plain_text(&it.to_string()))),
        );
        format.print(&version, format_args!("{}{differences}", plain_text(&head)))?;
    }
    Ok(())
}

async fn stop(client: &Client, One { name, format }: One) -> anyhow::Result<Exit> {
    client.stop_workload(&name).await?;
    loop {
        match client.workload(&name).await? {
            info if info.state == WorkloadState::Stopping && info.unconfirmed == 0 => {
                tokio::time::sleep(LOOK_FOR_STOP_EVERY).await
            }
            info => {
                format
                    .print(&info, plain_text(info.summary().lines().next().unwrap_or_default()))?;
                let has_ended = info.batch.is_some()
                    && matches!(info.state, WorkloadState::Finished | WorkloadState::Failed);
                return Ok(if has_ended || info.state == WorkloadState::Stopped {
                    Exit::Ok
                } else {
                    Exit::SomeNotOk
                });
            }
        }
    }
}

fn print_suggestion(
    Suggestion { task, requested, peak, since, suggested }: &Suggestion,
) -> anyhow::Result<()> {
    output::line(format_args!(
        "The task {task} asks for {}, and has used up to {} since {since}. Suggested: cpus = {}, memory = \"{}MB\"",
        describe_amounts(*requested),
        describe_amounts(*peak),
        suggested.cpus,
        suggested.memory_bytes / 1_000_000
    ))
}

fn print_why(why: &Why) -> anyhow::Result<()> {
    why.to_string().lines().try_for_each(|line| output::line(plain_text(line)))
}

fn describe_ports(ports: &Ports) -> String {
    Some(Vec::from_iter(ports.iter().map(|(name, port)| format!("{name}={port}"))).join(","))
        .filter(|it| !it.is_empty())
        .unwrap_or("-".into())
}

fn explain_loss(error: &dyn std::fmt::Display) -> Exit {
    note(format_args!(
        "covey: the master is lost, and the workload goes on without this command: {error}"
    ));
    Exit::MasterLost
}

fn ok((): ()) -> Exit {
    Exit::Ok
}
