//! `covey job`: what has run, and what is running.

use covey_api::{Affected, Client, EventsRequest, JobInfo, JobKind, Page, Pending};
use covey_args::{OutputFlags, SelectionFlags, ShowFlags};
use covey_hosts::Selection;
use covey_report::{Event, Tagged};
use covey_types::JobId;

use super::follow::Follower;
use super::pending::{self, PendingArgs};
use super::retry::{RetryArgs, retry};
use crate::connect::ClientFlags;
use crate::output::{self, Format, host_count};
use crate::view::{self, Style, View};
use crate::{Exit, hosts, selection};

#[derive(clap::Subcommand)]
pub(crate) enum JobCommand {
    /// List jobs, newest first
    #[command(after_help = "Example:\n  covey job list --limit 5")]
    List {
        /// At most this many
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: usize,
        #[command(flatten)]
        format: Format,
    },
    /// Print a job's results so far
    #[command(after_help = "Example:\n  covey job show 1a0c2f9e41b7d305 --json")]
    Show(OneJob),
    /// Follow a job to its end, and exit as it would have. Leaving does not stop it
    #[command(after_help = "Example:\n  covey job watch 1a0c2f9e41b7d305")]
    Watch {
        #[command(flatten)]
        job: OneJob,
        /// Say nothing of progress, or of hosts that are ok
        #[arg(long)]
        quiet: bool,
        #[command(flatten)]
        show: ShowFlags,
    },
    /// Print a command's output so far. It exits with 1 if some of that is no longer kept
    #[command(after_help = "Example:\n  covey job output 1a0c2f9e41b7d305 -w web3 -N")]
    Output {
        #[command(flatten)]
        job: OneJob,
        #[command(flatten)]
        selection: SelectionFlags,
        #[command(flatten)]
        output: OutputFlags,
    },
    /// Run a job again, as a new one, on the hosts that are neither ok nor lost, or were left out. A flow resumes where it failed
    #[command(after_help = "Example:\n  covey job retry 1a0c2f9e41b7d305 --max-errors 10%")]
    Retry(RetryArgs),
    /// Start the next wave of a job that has paused, or go on past a flow's `confirm`
    #[command(after_help = "Example:\n  covey job continue 1a0c2f9e41b7d305")]
    Continue(OneJob),
    /// List the jobs and changes that wait for a second person, with their scripts and input
    #[command(
        after_help = "Examples:\n  covey job pending\n  covey job pending 1a0c2f9e41b7d305 --print stdin | tar t"
    )]
    Pending(PendingArgs),
    /// Let another user's job start, or their change take effect
    #[command(after_help = "Example:\n  covey job approve 1a0c2f9e41b7d305")]
    Approve(OneJob),
    /// Turn down a job or a change that waits, or withdraw your own
    #[command(after_help = "Example:\n  covey job reject 1a0c2f9e41b7d305")]
    Reject(OneJob),
    /// Stop a job. A flow still runs its `finally`
    #[command(after_help = "Example:\n  covey job cancel 1a0c2f9e41b7d305")]
    Cancel {
        #[command(flatten)]
        job: OneJob,
        /// Also stop a flow's `finally`
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct OneJob {
    id: JobId,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn manage(flags: &ClientFlags, command: JobCommand) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        JobCommand::List { limit, format } => list(&client, limit, format).await?,
        JobCommand::Show(job) => show(&client, job).await?,
        JobCommand::Watch { job: OneJob { id, format }, quiet, show } => {
            return watch(flags, client, id, (format, quiet), show).await;
        }
        JobCommand::Output { job, selection, output } => {
            return print_output(&client, job, selection, output).await;
        }
        JobCommand::Retry(args) => return retry(flags, args).await,
        JobCommand::Continue(OneJob { id, format }) => {
            let waiting: Affected = client.post(&format!("/v1/jobs/{id}/continue"), &()).await?;
            let text = match kind_of(&client, id).await? {
                JobKind::Flow => format!("job {id} goes on"),
                _ => format!("job {id} goes on, with {} left to start", host_count(waiting.hosts)),
            };
            format.print(&waiting, text)?;
        }
        JobCommand::Pending(args) => pending::show(&client, args).await?,
        JobCommand::Approve(OneJob { id, format }) => {
            let approved: Pending = client.post(&format!("/v1/jobs/{id}/approve"), &()).await?;
            format.print(&approved, format_args!("approved {}", pending::describe(&approved)))?;
        }
        JobCommand::Reject(OneJob { id, format }) => {
            let rejected: Pending = client.post(&format!("/v1/jobs/{id}/reject"), &()).await?;
            format.print(&rejected, format_args!("rejected {}", pending::describe(&rejected)))?;
        }
        JobCommand::Cancel { job: OneJob { id, format }, force } => {
            let stopped: Affected =
                client.post(&format!("/v1/jobs/{id}/cancel?force={force}"), &()).await?;
            let text = match stopped.hosts {
                0 => format!("job {id} had already ended"),
                _ if kind_of(&client, id).await.is_ok_and(|it| it == JobKind::Flow) => {
                    let rest =
                        if force { "" } else { "; any `finally` runs, which --force would stop" };
                    format!("cancelling job {id}{rest}")
                }
                hosts => format!("cancelling job {id} on {}", host_count(hosts)),
            };
            format.print(&stopped, text)?;
        }
    }
    Ok(Exit::Ok)
}

pub(crate) async fn watch(
    flags: &ClientFlags,
    client: Client,
    id: JobId,
    (Format { json }, quiet): (Format, bool),
    show: ShowFlags,
) -> anyhow::Result<Exit> {
    let results = !matches!(kind_of(&client, id).await?, JobKind::Exec | JobKind::Flow);
    let view = View::open(Style { json, quiet, results, output: show.output, ..Style::default() })?;
    let follower = Follower::new(client.into(), id, view, json, flags.reconnect_for);
    follower.with_largest_code(show.largest_code).follow().await
}

async fn kind_of(client: &Client, id: JobId) -> anyhow::Result<JobKind> {
    Ok(client.get::<JobInfo>(&format!("/v1/jobs/{id}")).await?.kind)
}

async fn list(client: &Client, limit: usize, format: Format) -> anyhow::Result<()> {
    let (mut jobs, mut after) = (Vec::new(), String::new());
    while jobs.len() < limit {
        let page: Page<JobInfo> =
            client.get(&format!("/v1/jobs?limit={}{after}", limit - jobs.len())).await?;
        jobs.extend(page.items);
        let Some(next) = page.next else { break };
        after = format!("&after={next}");
    }
    format.table(&jobs, ["ID", "CREATED", "USER", "HOSTS", "RESULT", "JOB"], |job| {
        let ended = job
            .verdict
            .as_ref()
            .map(|it| it.flow.to_string())
            .or(job.summary.map(|it| it.to_string()));
        let result = ended.unwrap_or(state(job).into());
        [
            job.id.to_string(),
            job.created.clone(),
            job.user.clone(),
            job.hosts.to_string(),
            result,
            job.description.clone(),
        ]
    })
}

async fn show(client: &Client, OneJob { id, format }: OneJob) -> anyhow::Result<()> {
    let job: JobInfo = client.get(&format!("/v1/jobs/{id}")).await?;
    if !format.json {
        let (what, hosts) =
            (covey_report::plain_text(&job.description), host_count(job.hosts as usize));
        let (state, resumes) =
            (state(&job), job.resumes.map_or(String::new(), |id| format!(", resuming {id}")));
        output::line(format_args!(
            "{what}{resumes}, on {hosts}, by {} at {}: {state}",
            job.user, job.created
        ))?;
    }
    let mut view = View::open(Style {
        json: format.json,
        results: job.kind != JobKind::Flow,
        report: true,
        ..Style::default()
    })?;
    let request = EventsRequest { follow: false, output: false, ..EventsRequest::default() };
    replay(client, id, &request, &mut view, Some).await?;
    if let Some(set) = job.running.as_ref().filter(|_| !format.json) {
        output::line(format_args!("{set}: running"))?;
    }
    for waiting in &job.waiting_for {
        let text = covey_report::plain_text(&waiting.message);
        format
            .print(&Event::Waiting(waiting.clone()), format_args!("{}: {text}", waiting.hosts))?;
    }
    if let Some(set) = job.left_out.as_ref().filter(|_| !format.json) {
        output::line(format_args!("{set}: skipped: offline, and left out by --skip-offline"))?;
    }
    job.late_results
        .iter()
        .for_each(|late| view.note(format_args!("late result: {}", view::describe(late))));
    Ok(())
}

async fn print_output(
    client: &Client,
    OneJob { id, format: Format { json } }: OneJob,
    selection: SelectionFlags,
    output: OutputFlags,
) -> anyhow::Result<Exit> {
    if client.get::<JobInfo>(&format!("/v1/jobs/{id}")).await?.summary.is_none() {
        output::note(format_args!(
            "covey: job {id} is still running; this is what has come so far"
        ));
    }
    let mut selection = selection::from_flags(selection)?;
    let chosen = selection != Selection::default();
    selection.all |= selection.hosts.is_empty();
    let names = if chosen { Some(hosts::names_of(client, selection).await?) } else { None };
    let set = names.as_ref().map(|names| covey_hosts::fold(names.iter().map(String::as_str)));
    let request =
        EventsRequest { follow: false, raw: !json, hosts: set, ..EventsRequest::default() };
    let mut view = View::open(Style { json, quiet: true, output, ..Style::default() })?;
    let (names, mut exit) = (names.as_ref(), Exit::Ok);
    replay(client, id, &request, &mut view, |event| match event.event {
        Event::Output(_) => Some(event),
        Event::Cut(_) => {
            exit = Exit::SomeNotOk;
            Some(event)
        }
        _ if json => None,
        Event::Step(_) => Some(event),
        Event::Job { id, hosts } => Some(
            Event::Job { id, hosts: names.map_or(hosts, |it| hosts.min(it.len() as u32)) }.into(),
        ),
        Event::Result(ref result) if names.is_none_or(|it| it.contains(&result.host)) => {
            Some(event)
        }
        _ => None,
    })
    .await?;
    Ok(exit)
}

/// Shows what has happened so far, as `keep` has it.
async fn replay(
    client: &Client,
    id: JobId,
    request: &EventsRequest,
    view: &mut View,
    mut keep: impl FnMut(Tagged) -> Option<Tagged>,
) -> anyhow::Result<()> {
    let mut events = client.events(id, request).await?;
    loop {
        let room = view.room();
        let (room, next) = tokio::select! {
            Err(error) = view.ended() => return Err(error),
            next = async { (room.await, events.next().await) } => next,
        };
        let Ok(Some((event, bytes))) = next else {
            view.finish().await?;
            return next.map(drop).map_err(Into::into);
        };
        if let Some(event) = keep(event) {
            view.show(room, event, bytes);
        }
    }
}

fn state(job: &JobInfo) -> &'static str {
    match job.summary {
        Some(_) => "ended",
        None if job.awaits_approval => "awaits approval",
        None if job.paused => "paused",
        None => "running",
    }
}
