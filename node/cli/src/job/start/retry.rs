//! `covey job retry`: the same request again, for the hosts on which it did not succeed.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use covey_api::{InputState, JobKind, JobRequest, JobSettings};
use covey_args::{JobFlags, ShowFlags};
use covey_spec::{EndpointPath, ExecRequest, JobAction, PushRequest};
use covey_types::{JobId, JobReference};

use super::transfer::attach_source;
use crate::common::connect::ClientFlags;
use crate::common::output::{host_count, note};
use crate::exit::Exit;
use crate::job::attached::secrets;
use crate::job::launch::{Attachment, Launch};
use crate::job::manage::parse_limit;

#[derive(clap::Args)]
pub(crate) struct RetryArgs {
    /// The job's id, the start of it, or `last`
    id: JobReference,
    /// Only those of the hosts that are in this set
    #[arg(short = 'w', value_name = "SET")]
    set: Option<String>,
    /// Also the hosts that were lost, where it may already have run
    #[arg(long)]
    include_lost: bool,
    /// Give the command no input, whatever it had the first time
    #[arg(short = 'n')]
    no_stdin: bool,
    /// Give a transfer this limit for each host and direction, like 50MB/s, or `none`
    #[arg(long, value_name = "RATE", value_parser = parse_limit)]
    limit_rate: Option<JobSettings>,
    #[command(flatten)]
    show: ShowFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub(crate) async fn retry(flags: &ClientFlags, args: RetryArgs) -> anyhow::Result<Exit> {
    let RetryArgs { id, set, include_lost, no_stdin, limit_rate, show, job } = args;
    let client = flags.client()?;
    let id = client.find_job(id).await?;
    let old = client.job(id).await?;
    ensure!(old.kind != JobKind::Shell, "job {id} is a shell; open another with `covey shell`");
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
        ensure!(set.is_none(), "a flow is resumed on all its hosts, and takes no -w");
        if job.dry_run {
            note("covey: this is the whole flow; the steps that passed will not run again");
        }
        let request = request.into_retry(id, include_lost);
        let attachment = Attachment::Flow { first_run: Some(old.resumes.unwrap_or(id)) };
        return Launch::new(client, request, attachment).shown_as(show).run(flags, &job).await;
    }
    if let Some(flow) = old.step_of.filter(|_| old.left_out.is_none()) {
        bail!("job {id} is a step of a flow; `covey job retry {flow}` resumes that");
    }
    // Each user's uploads are their own, so the same path could be another file.
    if request.is_on_master() && request.kind() == JobKind::Push {
        let own_name = client.status().await?.user;
        let user = old.user;
        ensure!(own_name == user, "job {id} sends an upload of {user}, who alone can retry it");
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

    request = request.into_retry(id, include_lost);
    if let Some(set) = &set {
        request = request.retried_only_on(set);
    }
    let attachment = match &mut request.action {
        JobAction::Push(push) => {
            push.bytes_per_second =
                limit_rate.map_or(push.bytes_per_second, |it| it.bytes_per_second);
            push.dry_run_on_hosts |=
                job.dry_run && !push.is_stream() && !push.verify && !push.for_upgrade;
            attach_same_source(push, id)?
        }
        JobAction::Pull(pull) => {
            pull.bytes_per_second =
                limit_rate.map_or(pull.bytes_per_second, |it| it.bytes_per_second);
            match pull.sink_path()? {
                EndpointPath::Client(_) => Attachment::Sink,
                EndpointPath::Master(_) | EndpointPath::Artifact(_) | EndpointPath::Host { .. } => {
                    Attachment::None
                }
            }
        }
        _ if limit_rate.is_some() => bail!("only a push or a pull takes --limit-rate"),
        JobAction::Exec(exec) => attach_input(exec, id, old.input.filter(|_| !no_stdin), &job)?,
        _ => Attachment::None,
    };
    Launch::new(client, request, attachment).shown_as(show).run(flags, &job).await
}

/// Lists a source at the client again, which must be as it was for the job `earlier`.
fn attach_same_source(push: &mut PushRequest, earlier: JobId) -> anyhow::Result<Attachment> {
    let EndpointPath::Client(path) = push.source_path()? else { return Ok(Attachment::None) };
    if push.is_stream() {
        ensure!(
            crate::os::is_stdin_piped() && !crate::os::is_stdin_empty(),
            "job {earlier} sent its stdin, which no one has kept; pipe the stream to this command"
        );
        return Ok(Attachment::Stream);
    }
    let path = path.to_owned();
    let paths = Vec::from_iter([&path].into_iter().chain(&push.more_sources).map(PathBuf::from));
    // A flow's step has no shape, since its client listed the files only when the step began.
    let earlier_shape = push.shape.take().filter(|_| !push.live && !push.verify);
    let source = attach_source(&paths, push)?;
    ensure!(
        earlier_shape.is_none() || push.shape == earlier_shape,
        "{path:?} has changed since job {earlier}; push it again"
    );
    Ok(source)
}

/// Gives a command the `input` that the job `earlier` had, or this command's stdin if none of that came.
fn attach_input(
    exec: &mut ExecRequest,
    earlier: JobId,
    input: Option<InputState>,
    job: &JobFlags,
) -> anyhow::Result<Attachment> {
    // The first job may have had a pipe that never said anything, as ssh leaves one, or a slow program.
    exec.stdin = matches!(input, Some(InputState { bytes: 0, whole: false, .. }));
    exec.stdin_of = (input.is_some() && !exec.stdin).then_some(earlier);
    if !exec.stdin {
        return Ok(Attachment::None);
    }
    ensure!(
        crate::os::is_stdin_piped() && !job.detach && !secrets::are_read_from_stdin(job),
        "job {earlier} ended before any of its input came; pipe the input to this command, or give -n"
    );
    Ok(Attachment::Stdin)
}
