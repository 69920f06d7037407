//! `covey job list`, `job show --script` and `job replay`: what has run.

use std::io::Write;

use anyhow::{Context, bail, ensure};
use covey_api::{Client, EventsRequest, JobInfo, JobKind, JobQuery, JobRequest, JobState};
use covey_report::{Event, plain_text};
use covey_spec::{ExecRequest, JobAction};
use covey_types::JobId;

use crate::common::history::HistoryFlags;
use crate::common::output::{self, Format, note, quote};
use crate::exit::Exit;

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    #[command(flatten)]
    history: HistoryFlags,
    /// Only this user's. Only an admin sees other users' jobs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only those that are `running`, or have ended `ok` or `failed`
    #[arg(long, value_parser = parse_state)]
    state: Option<JobState>,
    /// At most this many
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
    #[command(flatten)]
    format: Format,
}

fn parse_state(text: &str) -> Result<JobState, &'static str> {
    match text {
        "running" => Ok(JobState::Running),
        "ok" => Ok(JobState::Ok),
        "failed" | "not_ok" | "not-ok" => Ok(JobState::NotOk),
        _ => Err("a state is running, ok or failed, which is any end but ok"),
    }
}

pub(super) async fn list(
    client: &Client,
    ListArgs { history, user, state, limit, format }: ListArgs,
) -> anyhow::Result<()> {
    let query = JobQuery { user, state, scope: history.scope()? };
    let mut jobs = client.jobs(&query, limit.saturating_add(1)).await?;
    let has_more = jobs.len() > limit;
    jobs.truncate(limit);
    format.table(&jobs, ["ID", "CREATED", "USER", "HOSTS", "RESULT", "JOB"], |job| {
        let result = match (&job.flow_outcome, job.on_hosts.or(job.summary)) {
            _ if job.rejection.is_some() => state_of(job).into(),
            (Some(outcome), _) => outcome.flow.to_string(),
            (None, Some(counts)) => counts.to_string(),
            (None, None) => state_of(job).into(),
        };
        let flow = job.step_of.map(|flow| format!(" (a step of {flow})")).unwrap_or_default();
        [
            job.id.to_string(),
            job.created.clone(),
            job.user.clone(),
            job.hosts.to_string(),
            result,
            job.description.clone() + &flow,
        ]
    })?;
    // A list that is cut must not pass for all that ran in a time.
    if has_more && (!format.json || query.scope.since.is_some() || query.scope.hosts.is_some()) {
        note(format_args!("covey: these are the newest {limit}; --limit shows more"));
    }
    Ok(())
}

pub(super) fn state_of(job: &JobInfo) -> &'static str {
    match job.summary {
        Some(_) if job.rejection.is_some() => "rejected",
        Some(_) => "ended",
        None if job.awaits_approval => "awaits approval",
        None if job.paused => "paused",
        None => "running",
    }
}

/// Prints a job's script as it was sent, or else its whole command or flow.
pub(super) async fn print_script(client: &Client, id: JobId) -> anyhow::Result<()> {
    let JobInfo { request, input, .. } = client.job(id).await?;
    if let Some(bytes @ 1..) = input.map(|it| it.bytes) {
        note(format_args!(
            "covey: the job was also given {bytes} bytes on stdin, which are not shown"
        ));
    }
    let request = serde_json::from_value::<JobRequest>(request.unwrap_or_default());
    let text =
        match request.with_context(|| format!("this covey is too old to read job {id}"))?.action {
            JobAction::Exec(ExecRequest { script: Some(script), .. }) => {
                let mut body = client.job_script(id, &script.id).await?;
                while let Some(bytes) = body.next_bytes().await? {
                    output::check_stdout(std::io::stdout().write_all(&bytes))?;
                }
                return output::check_stdout(std::io::stdout().flush());
            }
            JobAction::Exec(exec) => exec.command.or(exec
                .argv
                .map(|words| Vec::from_iter(words.iter().map(|it| quote(it))).join(" "))),
            JobAction::Shell(shell) => shell.command,
            JobAction::Push(push) => push.from_exec,
            JobAction::Flow(flow) => Some(flow.text().into()),
            JobAction::Ping(_) | JobAction::Pull(_) | JobAction::Upgrade(_) => None,
        };
    let text = text.with_context(|| format!("job {id} has no script or command"))?;
    output::line(text.strip_suffix('\n').unwrap_or(&text))
}

/// Prints a shell's recording, which is its stdout.
pub(super) async fn print_recording(client: &Client, id: JobId) -> anyhow::Result<Exit> {
    let job = client.job(id).await?;
    ensure!(
        job.kind == JobKind::Shell,
        "job {id} is not a shell; `covey job output {id}` prints its output"
    );
    if job.summary.is_none() {
        note(format_args!("covey: job {id} is still running; this is what has come so far"));
    }
    let mut events = client
        .events(id, &EventsRequest { follow: false, raw: true, ..EventsRequest::default() })
        .await?;
    let mut exit = Exit::Ok;
    while let Some((tagged, bytes)) = events.next().await? {
        match tagged.event {
            Event::Output(_) => output::check_stdout(std::io::stdout().write_all(&bytes))?,
            Event::Cut(cut) => {
                note(format_args!(
                    "covey: the recording cannot be read: {}",
                    plain_text(&cut.reason)
                ));
                exit = Exit::SomeNotOk;
            }
            Event::Result(result) if result.outcome.output_bytes() == [0, 0] => {
                bail!(
                    "job {id} has no recording: {}",
                    plain_text(&result.outcome.error.unwrap_or_default())
                )
            }
            Event::Result(result) => result
                .outcome
                .notices
                .iter()
                .for_each(|it| note(format_args!("covey: {}", plain_text(it)))),
            _ => {}
        }
    }
    output::check_stdout(std::io::stdout().flush()).map(|()| exit)
}
