//! `covey job retry`: the same request again, for the hosts on which it did not succeed.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use covey_api::{FleetStatus, InputState, JobInfo, JobKind, JobRequest};
use covey_args::{JobFlags, ShowFlags};
use covey_spec::split_host;
use covey_types::{JobId, parse_rate};

use super::transfer::attach_source;
use super::{Attachment, Launch, confide};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::{host_count, note};

#[derive(clap::Args)]
pub(crate) struct RetryArgs {
    id: JobId,
    /// Also the hosts that were lost, where it may already have run
    #[arg(long)]
    include_lost: bool,
    /// Give the command no input, whatever it had the first time
    #[arg(short = 'n')]
    no_stdin: bool,
    /// Give a transfer this limit for each host and direction, like 50MB/s
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    limit_rate: Option<u64>,
    #[command(flatten)]
    show: ShowFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub(super) async fn retry(flags: &ClientFlags, args: RetryArgs) -> anyhow::Result<Exit> {
    let (RetryArgs { id, include_lost, no_stdin, limit_rate, show, job }, client) =
        (args, flags.client()?);
    let old: JobInfo = client.get(&format!("/v1/jobs/{id}")).await?;
    let running = || format!("job {id} is still running; let it end, or cancel it");
    let counts = old.summary.with_context(running)?;
    let request = serde_json::from_value::<JobRequest>(old.request.unwrap_or_default());
    let mut request =
        request.with_context(|| format!("this covey is too old to retry job {id}"))?;
    if old.kind == JobKind::Flow {
        ensure!(
            limit_rate.is_none(),
            "a flow is resumed as it was written, and takes no --limit-rate"
        );
        job.dry_run.then(|| {
            note("covey: this is the whole flow; the steps that passed will not run again")
        });
        let (request, attachment) = (
            JobRequest { resume: Some(id), include_lost, ..request },
            Attachment::Flow(old.resumes.or(Some(id))),
        );
        return Launch { client, request, attachment, show }.run(flags, &job).await;
    }
    if let Some(flow) = old.step_of.filter(|_| old.left_out.is_none()) {
        bail!("job {id} is a step of a flow; `covey job retry {flow}` resumes that");
    }
    // Each user's uploads are their own, so the same path could be another file.
    if request.on_master && request.kind == JobKind::Push {
        let own: FleetStatus = client.get("/v1/status").await?;
        let user = old.user;
        ensure!(own.user == user, "job {id} sends an upload of {user}, who alone can retry it");
    }
    let left_out = if include_lost { 0 } else { counts.lost };
    let hint = format!(
        "{} lost, where it may have run; --include-lost runs it there too",
        host_count(left_out as usize)
    );
    match (counts.to_retry(include_lost), left_out) {
        (0, 0) if old.left_out.is_some() => {}
        (0, 0) => bail!("job {id} was ok on every host, so there is nothing to retry"),
        (0, _) if old.left_out.is_none() => bail!("there is nothing to retry but {hint}"),
        (_, 1..) => note(format_args!("covey: leaving out {hint}")),
        _ => {}
    }

    request = request.again(id, include_lost);
    request.bytes_per_second = limit_rate.or(request.bytes_per_second);
    request.stdin_of = None;
    match old.input.filter(|_| !no_stdin) {
        // A pipe that never said anything, as ssh leaves one. It may also have been a slow program.
        Some(InputState { bytes: 0, whole: false, .. }) => {
            ensure!(
                crate::os::is_stdin_piped() && !job.detach && !confide::uses_stdin(&job),
                "job {id} ended before any of its input came; pipe the input to this command, or give -n"
            );
            request.stdin = true;
        }
        Some(_) => request.stdin_of = Some(id),
        None => {}
    }
    let attachment = match (request.shape.take(), request.source.clone(), &request.dest) {
        (Some(shape), Some(path), _) => {
            let source = attach_source(Path::new(&path), &mut request)?;
            ensure!(
                request.shape == Some(shape),
                "{path:?} has changed since job {id}; push it again"
            );
            source
        }
        // A flow's step, whose client listed the files only when it began.
        (None, Some(path), _)
            if request.kind == JobKind::Push
                && !request.on_master
                && split_host(&path).0.is_none() =>
        {
            attach_source(Path::new(&path), &mut request)?
        }
        (.., Some(dest)) if request.kind == JobKind::Pull && split_host(dest).0.is_none() => {
            Attachment::Sink
        }
        _ if request.stdin => Attachment::Stdin,
        _ => Attachment::None,
    };
    Launch { client, request, attachment, show }.run(flags, &job).await
}
