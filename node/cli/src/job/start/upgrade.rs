//! `covey upgrade`: one job takes the program to every host, and a second restarts their agents in waves.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use covey_args::{JobFlags, SelectionFlags};
use covey_hosts::Selection;
use covey_spec::{JobRequest, PushRequest, Upgrade, UpgradeRequest};
use covey_types::{parse_duration, parse_rate};

use super::transfer::attach_source;
use crate::common::connect::ClientFlags;
use crate::common::output::note;
use crate::common::selection;
use crate::exit::Exit;
use crate::job::launch::{Attachment, DRY_RUN_KEY, Launch, confirm_if_large, with_flags};

#[derive(clap::Args)]
#[command(mut_arg("secret", |secret| secret.hide(true)))]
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
    let (path, hash) =
        hash_binary(&binary).with_context(|| format!("cannot read {}", binary.display()))?;
    let selection = selection::from_flags(selection)?;
    let restart = JobRequest::new(UpgradeRequest {
        blake3: Some(hash.to_string()),
        signature: read_signature(&binary, signature)?,
        healthy_seconds: healthy_within.map(|time| time.as_secs_f64()),
    })
    .with_selection(selection.clone());
    let client = flags.client()?;
    if job.dry_run {
        return Launch::new(client, restart, Attachment::None).run(flags, &job).await;
    }
    // All that is wrong with the second job is found before the first.
    let checked = JobRequest { dry_run: true, ..with_flags(restart.clone(), &job) };
    client.submit(&checked, DRY_RUN_KEY).await?;
    if !job.yes {
        confirm_if_large(&client, &checked, DRY_RUN_KEY).await?;
    }

    let mut push = PushRequest {
        source: Some(path.to_string_lossy().into()),
        for_upgrade: true,
        bytes_per_second: limit_rate,
        ..PushRequest::default()
    };
    let source = attach_source(std::slice::from_ref(&path), &mut push)?;
    let push = JobRequest::new(push).with_selection(selection);
    let JobFlags { wait, skip_offline, json, quiet, max_errors, .. } = job;
    let push_flags = JobFlags { wait, skip_offline, json, quiet, yes: true, ..JobFlags::default() };
    let announce = |text: &str| {
        if !json && !quiet {
            note(text);
        }
    };
    announce("covey: sending the binary");
    let pushed = Launch::new(flags.client()?, push, source).run_to_end(flags, &push_flags).await?;
    let (Some(id), Exit::Ok | Exit::SomeNotOk) = (pushed.followed, pushed.exit) else {
        return Ok(pushed.exit);
    };
    let counts = client.job(id).await?.summary.unwrap_or_default();
    let allowed_errors = max_errors.map_or(0.0, |amount| amount.of(counts.total()));
    if counts.ok == 0 || f64::from(counts.total() - counts.ok) > allowed_errors {
        note(
            "covey: not every host has the binary, so no agent was restarted; leave those out, or allow for them with --max-errors",
        );
        return Ok(Exit::SomeNotOk);
    }

    announce("covey: restarting the agents, in waves");
    let restart = restart.with_selection(Selection::of(format!("@job:{id}:ok")));
    let restart_flags = JobFlags { yes: true, ..job };
    let restarted =
        Launch::new(client, restart, Attachment::None).run(flags, &restart_flags).await?;
    Ok(if restarted == Exit::Ok { pushed.exit } else { restarted })
}

/// The binary's path with no symlinks in it, and the hash of its content.
fn hash_binary(binary: &Path) -> anyhow::Result<(PathBuf, blake3::Hash)> {
    let path = binary.canonicalize()?;
    ensure!(path.is_file(), "it is not a file");
    let hash = blake3::Hasher::new().update_reader(std::fs::File::open(&path)?)?.finalize();
    Ok((path, hash))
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
        crate::common::read_text(&path)
    };
    read().map(Some).with_context(|| format!("cannot use the signature {}", path.display()))
}
