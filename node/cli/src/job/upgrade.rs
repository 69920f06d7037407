//! `covey upgrade`: one job takes the program to every host, and a second restarts their agents in waves.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_args::{JobFlags, SelectionFlags, ShowFlags};
use covey_spec::{JobRequest, PushRequest, Upgrade, UpgradeRequest};
use covey_types::{parse_duration, parse_rate};

use super::transfer::attach_source;
use super::{Attachment, Launch, confirm, with_flags};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::note;

#[derive(clap::Args)]
pub(crate) struct UpgradeArgs {
    /// The new covey, for the hosts' platform
    binary: PathBuf,
    /// Its signature by minisign [default: BINARY.minisig, if there is one]
    #[arg(long, value_name = "FILE")]
    signature: Option<PathBuf>,
    /// How long an agent has to come back, before it rolls itself back [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    healthy_within: Option<Duration>,
    /// Limit for each host and direction while the binary is sent, like 50MB/s
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    limit_rate: Option<u64>,
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub(crate) async fn upgrade(flags: &ClientFlags, args: UpgradeArgs) -> anyhow::Result<Exit> {
    let UpgradeArgs { binary, signature, healthy_within, limit_rate, selection, job } = args;
    ensure!(
        job.idempotency_key.is_none(),
        "an upgrade needs no --idempotency-key: an agent that already runs the binary does not restart"
    );
    let read = || {
        let path = binary.canonicalize()?;
        ensure!(path.is_file(), "it is not a file");
        Ok((blake3::Hasher::new().update_reader(std::fs::File::open(&path)?)?.finalize(), path))
    };
    let (hash, path) = read().with_context(|| format!("cannot read {}", binary.display()))?;
    let selection = crate::selection::from_flags(selection)?;
    let restart = JobRequest::new(UpgradeRequest {
        blake3: Some(hash.to_string()),
        signature: read_signature(&binary, signature)?,
        healthy_seconds: healthy_within.map(|it| it.as_secs_f64()),
    })
    .with_selection(selection.clone());
    let launch = |request, attachment| {
        anyhow::Ok(Launch {
            client: flags.client()?,
            request,
            attachment,
            show: ShowFlags::default(),
        })
    };
    if job.dry_run {
        return launch(restart, Attachment::None)?.run(flags, &job).await;
    }
    // All that is wrong with the second job is found before the first.
    let (client, checked) =
        (flags.client()?, JobRequest { dry_run: true, ..with_flags(restart.clone(), &job) });
    client.submit(&checked, "dry run").await?;
    if !job.yes {
        confirm(&client, &checked, "dry run").await?;
    }

    let source = Some(path.to_string_lossy().into());
    let mut push = PushRequest {
        for_upgrade: true,
        source,
        bytes_per_second: limit_rate,
        ..PushRequest::default()
    };
    let source = attach_source(&path, &mut push)?;
    let push = JobRequest::new(push).with_selection(selection);
    let JobFlags { wait, skip_offline, json, quiet, max_errors, .. } = job;
    let sending = JobFlags { wait, skip_offline, json, quiet, yes: true, ..JobFlags::default() };
    let announce = |text: &str| _ = (!json && !quiet).then(|| note(text));
    announce("covey: sending the binary");
    let (sent, id) = launch(push, source)?.run_for_id(flags, &sending).await?;
    let Some(id) = id.filter(|_| matches!(sent, Exit::Ok | Exit::SomeNotOk)) else {
        return Ok(sent);
    };
    let counts = client
        .get::<covey_api::JobInfo>(&format!("/v1/jobs/{id}"))
        .await?
        .summary
        .unwrap_or_default();
    if counts.ok == 0
        || f64::from(counts.total() - counts.ok)
            > max_errors.map_or(0.0, |it| it.of(counts.total()))
    {
        note(
            "covey: not every host has the binary, so no agent was restarted; leave those out, or allow for them with --max-errors",
        );
        return Ok(Exit::SomeNotOk);
    }
    let restart = restart.with_selection(covey_hosts::Selection {
        hosts: vec![format!("@job:{id}:ok")],
        ..Default::default()
    });
    announce("covey: restarting the agents, in waves");
    let restarted =
        launch(restart, Attachment::None)?.run(flags, &JobFlags { yes: true, ..job }).await?;
    Ok(if restarted == Exit::Ok { sent } else { restarted })
}

fn read_signature(binary: &Path, given: Option<PathBuf>) -> anyhow::Result<Option<String>> {
    let Some(path) =
        given.or(Some(binary.with_added_extension("minisig")).filter(|it| it.exists()))
    else {
        return Ok(None);
    };
    let read = || {
        ensure!(
            path.metadata()?.len() <= Upgrade::MAX_SIGNATURE_BYTES as u64,
            "it is too large to be minisign's"
        );
        crate::selection::read_text(&path)
    };
    read().map(Some).with_context(|| format!("cannot use the signature {}", path.display()))
}
