//! `covey deploy`, and the following of any change of a workload to its end.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_api::{
    Client, ClientError, DeployRequest, Deployed, PlannedAction, PlannedInstance,
    PlannedPreemption, WorkloadInfo, WorkloadState,
};
use covey_report::plain_text;
use covey_workload::Kind;

use super::batch_output::{BatchBar, print_output};
use super::{RETRY_EVERY, explain_loss};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, note};
use crate::common::read_text;
use crate::exit::Exit;

/// How often it says how far the change has got, if that has changed.
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// The same for a batch, whose output comes in between, and for its bar.
const REPORT_BATCH_EVERY: Duration = Duration::from_secs(5);
const DRAW_EVERY: Duration = Duration::from_millis(200);
const LOOK_FOR_APPROVAL_EVERY: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct DeployArgs {
    #[command(flatten)]
    file: covey_args::DeployArgs,
    /// Show what would change, where the instances would go and what they would preempt, and change nothing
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
        restart: args.restart,
    };
    let client = flags.client()?;
    let Some(deployed) = submit(&client, request, detach, format).await? else {
        return Ok(Exit::Ok);
    };
    if dry_run {
        return show_plan(&deployed, format).map(|()| Exit::Ok);
    }
    report(flags, &client, &deployed, !detach, format).await
}

/// `None` if the change waits for a second person, and the client is not to.
pub(super) async fn submit(
    client: &Client,
    request: DeployRequest,
    detaches: bool,
    format: Format,
) -> anyhow::Result<Option<Deployed>> {
    match client.deploy(&request).await {
        Err(error) if let Some(id) = error.pending() => {
            note(format_args!("covey: {error}"));
            if detaches {
                return format.print(&serde_json::json!({"pending": id}), id).map(|()| None);
            }
            wait_for_approval(client, id, request).await.map(Some)
        }
        deployed => Ok(Some(deployed?)),
    }
}

/// Says what a change has begun and, if `follows`, how it ends.
pub(super) async fn report(
    flags: &ClientFlags,
    client: &Client,
    deployed: &Deployed,
    follows: bool,
    format: Format,
) -> anyhow::Result<Exit> {
    let &Deployed { ref name, kind, version, changed, ref warnings, .. } = deployed;
    warnings.iter().for_each(|warning| note(plain_text(&format!("covey: {warning}"))));
    let begun = match (changed, kind) {
        (true, _) => format!("{name}: version {version}"),
        (false, Kind::Batch) => format!(
            "{name}: nothing changes, and no index is run again; --restart runs the batch afresh"
        ),
        (false, _) => format!("{name}: nothing changes, and version {version} stays"),
    };
    if !follows {
        return format.print(deployed, begun).map(|()| Exit::Ok);
    }
    if !format.json {
        note(begun);
    }
    let bar = BatchBar::new(kind == Kind::Batch && !format.json);
    let verdict = wait_for_verdict(flags, client, deployed, &bar, format);
    let output = async {
        let has_output_to_come = kind == Kind::Batch
            && (changed
                || client.workload(name).await.is_ok_and(|it| it.verdict(version).is_none()));
        if has_output_to_come {
            print_output(flags, client, deployed, &bar, format).await
        } else {
            Ok(Ok(()))
        }
    };
    let ended = {
        let (mut verdict, mut output) = (std::pin::pin!(verdict), std::pin::pin!(output));
        tokio::select! {
            ended = &mut verdict => match ended {
                // The output of a version that has taken this one's place is not waited for.
                Ok((info, verdict)) if info.version == version => output.await?.map(|()| (info, verdict)),
                ended => ended,
            },
            printed = &mut output => match printed? {
                Ok(()) => verdict.await,
                Err(error) => Err(error),
            },
        }
    };
    drop(bar);
    match ended {
        Ok((info, Ok(()))) => format.print(&info, plain_text(&info.summary())).map(|()| Exit::Ok),
        Ok((info, Err(error))) => {
            error.lines().for_each(|line| note(plain_text(&format!("covey: {line}"))));
            if format.json {
                format.print(&info, "")?;
            }
            Ok(Exit::SomeNotOk)
        }
        Err(error) => Ok(explain_loss(&error)),
    }
}

/// Waits until a service is healthy at this version, or until that has failed.
pub(crate) async fn follow_update(
    flags: &ClientFlags,
    client: &Client,
    name: &str,
    version: u32,
) -> Result<Result<(), String>, ClientError> {
    let deployed = Deployed { name: name.into(), version, ..Deployed::default() };
    let (bar, format) = (BatchBar::new(false), Format { json: true });
    Ok(wait_for_verdict(flags, client, &deployed, &bar, format).await?.1)
}

/// Says how far the change has got meanwhile.
async fn wait_for_verdict(
    flags: &ClientFlags,
    client: &Client,
    deployed: &Deployed,
    bar: &BatchBar,
    format: Format,
) -> Result<(WorkloadInfo, Result<(), String>), ClientError> {
    let every = match deployed.kind {
        Kind::Batch if bar.is_drawn() => DRAW_EVERY,
        Kind::Batch => REPORT_BATCH_EVERY,
        _ => REPORT_EVERY,
    };
    let (mut last_answer, mut last_report) = (Instant::now(), String::new());
    loop {
        let info = match client.wait_for_workload(&deployed.name, deployed.version, every).await {
            Err(error)
                if error.is_retryable() && last_answer.elapsed() <= flags.reconnect_for + every =>
            {
                tokio::time::sleep(RETRY_EVERY).await;
                continue;
            }
            answer => answer?,
        };
        last_answer = Instant::now();
        match info.verdict(deployed.version) {
            Some(verdict) => return Ok((info, verdict)),
            None if bar.is_drawn() => bar.show(&info),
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
    // A restart changes nothing but the version.
    let dry_run = DeployRequest { dry_run: true, ..request.clone() };
    let version_before =
        if request.restart { Some(client.deploy(&dry_run).await?.version - 1) } else { None };
    let still_waits = |error: ClientError| if error.is_retryable() { Ok(true) } else { Err(error) };
    while client
        .pending_approvals()
        .await
        .map(|all| all.iter().any(|it| it.id == id))
        .or_else(still_waits)?
    {
        tokio::time::sleep(LOOK_FOR_APPROVAL_EVERY).await;
    }
    let found = client.deploy(&DeployRequest { dry_run: true, restart: false, ..request }).await?;
    anyhow::ensure!(
        !found.changed && version_before.is_none_or(|before| found.version > before),
        "the change {id} was rejected, has lapsed, or could no longer be made"
    );
    Ok(Deployed { changed: true, placements: Vec::new(), why: None, ..found })
}

fn show_plan(deployed: &Deployed, format: Format) -> anyhow::Result<()> {
    let Deployed {
        name,
        kind: _,
        first_instance: _,
        version,
        changed,
        restarts,
        differences,
        placements,
        preemptions,
        why,
        warnings,
    } = deployed;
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
                PlannedAction::Skip => "not run again",
                PlannedAction::Start => "start",
                PlannedAction::Replace => "start, and then the old one would stop",
                PlannedAction::ReplaceAfterStop => "start once the old one has stopped",
                PlannedAction::Stop => "stop",
                PlannedAction::Wait => "wait for room",
            };
            [index.to_string(), host.clone().unwrap_or("-".into()), action.into()]
        },
    )?;
    for PlannedPreemption { workload, index, host, priority } in preemptions {
        output::line(format_args!(
            "This would preempt {workload}/{index} ({priority}) on {host}."
        ))?;
    }
    why.iter().try_for_each(super::print_why)
}
