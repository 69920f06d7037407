//! `covey deploy`, and the following of any change of a workload to its end.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_api::{
    Client, ClientError, DeployRequest, Deployed, PlannedAction, PlannedInstance, WorkloadState,
};
use covey_report::plain_text;

use super::{RETRY_EVERY, explain_loss};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, note};
use crate::common::read_text;
use crate::exit::Exit;

/// How often it says how far the change has got, if that has changed.
const REPORT_EVERY: Duration = Duration::from_secs(1);
const LOOK_FOR_APPROVAL_EVERY: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct DeployArgs {
    #[command(flatten)]
    file: covey_args::DeployArgs,
    /// Show what would change and where the instances would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the master has the new version, and do not wait until it is healthy
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn deploy(
    flags: &ClientFlags,
    DeployArgs { file: args, dry_run, detach, format }: DeployArgs,
) -> anyhow::Result<Exit> {
    let file =
        read_text(Path::new(&args.file)).with_context(|| format!("cannot read {}", args.file))?;
    let request = DeployRequest {
        file,
        file_name: Some(args.file),
        params: args.params.into_iter().collect(),
        dry_run,
        allow_dangerous: args.allow_dangerous,
    };
    let client = flags.client()?;
    let deployed = match client.deploy(&request).await {
        Err(error) if let Some(id) = error.pending() => {
            note(format_args!("covey: {error}"));
            if detach {
                format.print(&serde_json::json!({"pending": id}), id)?;
                return Ok(Exit::Ok);
            }
            wait_for_approval(&client, id, request).await?
        }
        deployed => deployed?,
    };
    if dry_run {
        return show_plan(&deployed, format).map(|()| Exit::Ok);
    }
    report(flags, &client, &deployed, !detach, format).await
}

/// Says what a change has begun and, if `follows`, how it ends.
pub(super) async fn report(
    flags: &ClientFlags,
    client: &Client,
    deployed: &Deployed,
    follows: bool,
    format: Format,
) -> anyhow::Result<Exit> {
    let Deployed { name, version, changed, warnings, .. } = deployed;
    warnings.iter().for_each(|warning| note(plain_text(&format!("covey: {warning}"))));
    let begun = if *changed {
        format!("{name}: version {version}")
    } else {
        format!("{name}: nothing changes, and version {version} stays")
    };
    if !follows {
        return format.print(deployed, begun).map(|()| Exit::Ok);
    }
    if !format.json {
        note(begun);
    }
    let (mut last_answer, mut last_report) = (Instant::now(), String::new());
    loop {
        let info = match client.wait_for_workload(name, *version, REPORT_EVERY).await {
            Ok(info) => info,
            Err(error) if error.is_retryable() && last_answer.elapsed() <= flags.reconnect_for => {
                tokio::time::sleep(RETRY_EVERY).await;
                continue;
            }
            Err(error) => return Ok(explain_loss(&error)),
        };
        last_answer = Instant::now();
        match info.verdict(*version) {
            Some(Ok(())) => {
                return format.print(&info, plain_text(&info.summary())).map(|()| Exit::Ok);
            }
            Some(Err(error)) => {
                error.lines().for_each(|line| note(plain_text(&format!("covey: {line}"))));
                if format.json {
                    format.print(&info, "")?;
                }
                return Ok(Exit::SomeNotOk);
            }
            None if (!format.json || info.state == WorkloadState::Paused)
                && last_report != info.summary() =>
            {
                last_report = info.summary();
                note(plain_text(&last_report));
            }
            None => {}
        }
    }
}

/// An approval makes the change, so a dry run then finds none left to make.
async fn wait_for_approval(
    client: &Client,
    id: covey_types::JobId,
    request: DeployRequest,
) -> anyhow::Result<Deployed> {
    let still_waits = |error: ClientError| if error.is_retryable() { Ok(true) } else { Err(error) };
    while client
        .pending_approvals()
        .await
        .map(|all| all.iter().any(|it| it.id == id))
        .or_else(still_waits)?
    {
        tokio::time::sleep(LOOK_FOR_APPROVAL_EVERY).await;
    }
    let found = client.deploy(&DeployRequest { dry_run: true, ..request }).await?;
    anyhow::ensure!(
        !found.changed,
        "the change {id} was rejected, has lapsed, or could no longer be made"
    );
    Ok(Deployed { changed: true, placements: Vec::new(), why: None, ..found })
}

fn show_plan(deployed: &Deployed, format: Format) -> anyhow::Result<()> {
    let Deployed { name, version, changed, restarts, differences, placements, why, warnings } =
        deployed;
    warnings.iter().for_each(|warning| note(plain_text(&format!("covey: {warning}"))));
    if format.json {
        return format.print(deployed, "");
    }
    output::line(match (changed, restarts) {
        (false, _) => format!("{name}: nothing would change, and version {version} would stay"),
        (true, false) => {
            format!("{name}: this would be version {version}, and would restart nothing")
        }
        (true, true) => {
            format!("{name}: this would be version {version}, and would replace its instances")
        }
    })?;
    differences.iter().try_for_each(|it| output::line(plain_text(&format!("  {it}"))))?;
    format.table(
        placements,
        ["INDEX", "HOST", "WOULD"],
        |PlannedInstance { index, host, action }| {
            let action = match action {
                PlannedAction::Keep => "keep running",
                PlannedAction::Start => "start",
                PlannedAction::Replace => "start, and then the old one would stop",
                PlannedAction::ReplaceAfterStop => "start once the old one has stopped",
                PlannedAction::Stop => "stop",
                PlannedAction::Wait => "wait for room",
            };
            [index.to_string(), host.clone().unwrap_or("-".into()), action.into()]
        },
    )?;
    why.iter().try_for_each(super::print_why)
}
