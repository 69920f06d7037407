//! `covey job`: what has run, and what is running.

use covey_api::{Client, EventsRequest, JobInfo, JobKind, JobRequest, JobSettings};
use covey_args::{OutputFlags, SelectionFlags, ShowFlags};
use covey_hosts::Selection;
use covey_report::{Event, Tagged, TransferProgress};
use covey_types::{JobId, JobReference, format_duration, parse_rate};
use indicatif::DecimalBytes;

use super::approvals::{self, PendingArgs};
use super::attached::follow::Subscriber;
use super::history::{self, ListArgs};
use super::start::retry::{RetryArgs, retry};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, host_count};
use crate::common::selection;
use crate::exit::Exit;
use crate::view::{self, Comparison, Style, View};

#[derive(clap::Subcommand)]
pub(crate) enum JobCommand {
    /// List jobs, newest first
    #[command(
        after_help = "Examples:\n  covey job list -w web3 --since yesterday\n  covey job list --user ann --state failed"
    )]
    List(ListArgs),
    /// Print a job's results so far, and a running transfer's bytes, rate and time left
    #[command(after_help = "Example:\n  covey job show 1a0c2f9e41b7d305 --json")]
    Show {
        #[command(flatten)]
        job: OneJob,
        /// Print only the text that ran: the script, the whole command or the flow
        #[arg(long, conflicts_with = "json")]
        script: bool,
    },
    /// Print a shell's recording, as asciicast v2
    #[command(
        after_help = "Example:\n  covey job replay last > shell.cast && asciinema play shell.cast"
    )]
    Replay {
        /// The job's id, the start of it, or `last`
        id: JobReference,
    },
    /// Follow a job to its end, and exit with the job's exit code. Ctrl-C stops only the watching
    #[command(after_help = "Example:\n  covey job watch 1a0c2f9e41b7d305")]
    Watch {
        #[command(flatten)]
        job: OneJob,
        /// Do not show progress, or the hosts that are ok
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
    /// Run a job again, as a new job, on the hosts where it was not ok or that it left out. Lost hosts need --include-lost. A flow resumes where it failed
    #[command(after_help = "Example:\n  covey job retry 1a0c2f9e41b7d305 --max-errors 10%")]
    Retry(RetryArgs),
    /// Start the next wave of a job that has paused, or go on past a flow's `confirm`
    #[command(after_help = "Example:\n  covey job continue 1a0c2f9e41b7d305")]
    Continue {
        #[command(flatten)]
        job: OneJob,
        /// Go on only from this pause, which `job show` names. The default is the one that the job is in now
        #[arg(long, value_name = "NAME")]
        pause: Option<String>,
    },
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
        /// Cancel only on the hosts of this set. The job continues on the other hosts
        #[arg(short = 'w', value_name = "SET", conflicts_with = "force")]
        set: Option<String>,
    },
    /// Change the rate limit of a push or a pull that is running
    #[command(after_help = "Example:\n  covey job set 1a0c2f9e41b7d305 --limit-rate 20MB/s")]
    Set {
        #[command(flatten)]
        job: OneJob,
        /// At most this much for each host and direction, like 50MB/s, or `none`
        #[arg(long, value_name = "RATE", value_parser = parse_limit)]
        limit_rate: JobSettings,
    },
}

pub(super) fn parse_limit(text: &str) -> anyhow::Result<JobSettings> {
    anyhow::ensure!(text != "0", "`none` lifts the limit");
    let bytes_per_second = if text == "none" { None } else { Some(parse_rate(text)?) };
    Ok(JobSettings { bytes_per_second })
}

#[derive(clap::Args)]
pub(crate) struct OneJob {
    /// The job's id, the start of it, or `last`
    id: JobReference,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn manage(flags: &ClientFlags, command: JobCommand) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    let find = async |job: OneJob| anyhow::Ok((client.find_job(job.id).await?, job.format));
    match command {
        JobCommand::List(args) => history::list(&client, args).await?,
        JobCommand::Show { job, script: true } => {
            history::print_script(&client, find(job).await?.0).await?
        }
        JobCommand::Show { job, script: false } => show(&client, find(job).await?).await?,
        JobCommand::Replay { id } => {
            return history::print_recording(&client, client.find_job(id).await?).await;
        }
        JobCommand::Watch { job, quiet, show } => {
            let (id, Format { json }) = find(job).await?;
            return watch(flags, client, id, WatchOptions { json, quiet, show }).await;
        }
        JobCommand::Output { job, selection, output } => {
            return print_output(&client, find(job).await?, selection, output).await;
        }
        JobCommand::Retry(args) => return retry(flags, args).await,
        JobCommand::Continue { job, pause } => {
            let (id, format) = find(job).await?;
            let waiting = client.continue_job(id, pause.as_deref()).await?;
            let text = match client.job(id).await?.kind {
                JobKind::Flow => format!("job {id} goes on"),
                _ => format!("job {id} goes on, with {} left to start", host_count(waiting.hosts)),
            };
            format.print(&waiting, text)?;
        }
        JobCommand::Pending(args) => approvals::show(&client, args).await?,
        JobCommand::Approve(OneJob { id, format }) => {
            let approved = client.approve(approvals::find(&client, id).await?).await?;
            format.print(&approved, format_args!("approved {}", approvals::describe(&approved)))?;
        }
        JobCommand::Reject(OneJob { id, format }) => {
            let rejected = client.reject(approvals::find(&client, id).await?).await?;
            format.print(&rejected, format_args!("rejected {}", approvals::describe(&rejected)))?;
        }
        JobCommand::Cancel { job, set: Some(set), .. } => {
            cancel_on(&client, find(job).await?, &set).await?
        }
        JobCommand::Cancel { job, force, set: None } => {
            cancel(&client, find(job).await?, force).await?
        }
        JobCommand::Set { job, limit_rate } => {
            let (id, format) = find(job).await?;
            let affected = client.set_job(id, &limit_rate).await?;
            let limit = limit_rate
                .bytes_per_second
                .map_or("no limit".into(), |rate| format!("a limit of {}/s", DecimalBytes(rate)));
            format.print(
                &affected,
                format_args!("job {id} now has {limit}, on {}", host_count(affected.hosts)),
            )?;
        }
    }
    Ok(Exit::Ok)
}

async fn cancel(client: &Client, (id, format): (JobId, Format), force: bool) -> anyhow::Result<()> {
    let stopped = if force { client.force_cancel(id).await? } else { client.cancel(id).await? };
    let text = if stopped.hosts == 0 {
        format!("job {id} had already ended")
    } else if client.job(id).await.is_ok_and(|job| job.kind == JobKind::Flow) {
        let rest = if force { "" } else { "; any `finally` runs, which --force would stop" };
        format!("cancelling job {id}{rest}")
    } else {
        format!("cancelling job {id} on {}", host_count(stopped.hosts))
    };
    format.print(&stopped, text)
}

async fn cancel_on(
    client: &Client,
    (id, format): (JobId, Format),
    set: &str,
) -> anyhow::Result<()> {
    let stopped = client.cancel_on(id, set).await?;
    let text = match stopped.hosts {
        0 => format!("job {id} has nothing running or waiting on {set}"),
        count => format!("cancelling job {id} on {}", host_count(count)),
    };
    format.print(&stopped, text)
}

/// How `covey job watch` shows a job.
#[derive(Default)]
pub(super) struct WatchOptions {
    pub(super) json: bool,
    pub(super) quiet: bool,
    pub(super) show: ShowFlags,
}

pub(super) async fn watch(
    flags: &ClientFlags,
    client: Client,
    id: JobId,
    WatchOptions { json, quiet, show }: WatchOptions,
) -> anyhow::Result<Exit> {
    let job = client.job(id).await?;
    let lists_results = Style::lists_results_of(job.kind);
    let comparison = comparison_of(&job);
    let style =
        Style { json, quiet, lists_results, comparison, output: show.output, ..Style::default() };
    let subscriber =
        Subscriber::new(client.into(), id, View::open(style)?, json, flags.reconnect_for);
    subscriber.with_largest_code(show.largest_code).follow().await
}

async fn show(client: &Client, (id, format): (JobId, Format)) -> anyhow::Result<()> {
    let job = client.job(id).await?;
    if !format.json {
        let what = covey_report::plain_text(&job.description);
        let resumes = job.resumes.map_or(String::new(), |id| format!(", resuming {id}"));
        let hosts = host_count(job.hosts as usize);
        let state = match &job.pause {
            Some(name) => format!("paused, at the pause {name}"),
            None => history::state_of(&job).into(),
        };
        output::line(format_args!(
            "{what}{resumes}, on {hosts}, by {} at {}: {state}",
            job.user, job.created
        ))?;
    }
    let mut view = View::open(Style {
        json: format.json,
        lists_results: job.kind != JobKind::Flow,
        lists_steps: true,
        comparison: comparison_of(&job),
        ..Style::default()
    })?;
    let request = EventsRequest { follow: false, output: false, ..EventsRequest::default() };
    replay(client, id, &request, &mut view, Some).await?;
    if let Some(set) = job.running.as_ref().filter(|_| !format.json) {
        output::line(format_args!("{set}: running"))?;
    }
    if let Some(set) = job.out_of_contact.as_ref().filter(|_| !format.json) {
        output::line(format_args!("{set}: went offline after the job had started there"))?;
    }
    if let Some(progress) = job.progress {
        format.print(&Event::Transfer(progress), describe_progress(progress))?;
    }
    for waiting in &job.waiting_for {
        let text = covey_report::plain_text(&waiting.message);
        format
            .print(&Event::Waiting(waiting.clone()), format_args!("{}: {text}", waiting.hosts))?;
    }
    if let Some(set) = job.left_out.as_ref().filter(|_| !format.json) {
        output::line(format_args!("{set}: skipped: offline, and left out by --skip-offline"))?;
    }
    for retry in job.retried_by.iter().filter(|_| !format.json) {
        output::line(format_args!("retried as job {retry}"))?;
    }
    for late in &job.late_results {
        view.note(format_args!("late result: {}", view::describe(late)));
    }
    Ok(())
}

async fn print_output(
    client: &Client,
    (id, Format { json }): (JobId, Format),
    selection: SelectionFlags,
    output: OutputFlags,
) -> anyhow::Result<Exit> {
    if client.job(id).await?.summary.is_none() {
        output::note(format_args!(
            "covey: job {id} is still running; this is what has come so far"
        ));
    }
    let mut selection = selection::from_flags(selection)?;
    let names = if selection == Selection::default() {
        None
    } else {
        selection.all |= selection.hosts.is_empty();
        Some(selection::resolve(client, selection).await?)
    };
    let set = names.as_ref().map(|names| covey_hosts::fold(names.iter().map(String::as_str)));
    let request =
        EventsRequest { follow: false, raw: !json, hosts: set, ..EventsRequest::default() };
    let mut view = View::open(Style { json, quiet: true, output, ..Style::default() })?;
    let names = names.as_ref();
    let mut exit = Exit::Ok;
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

/// Shows a job's events so far. `keep` may change each event, or drop it.
async fn replay(
    client: &Client,
    id: JobId,
    request: &EventsRequest,
    view: &mut View,
    mut keep: impl FnMut(Tagged) -> Option<Tagged>,
) -> anyhow::Result<()> {
    let mut events = client.events(id, request).await?;
    loop {
        let slot = view.reserve_slot();
        let (slot, next) = tokio::select! {
            Err(error) = view.ended() => return Err(error),
            next = async { (slot.await, events.next().await) } => next,
        };
        let Ok(Some((event, bytes))) = next else {
            view.finish().await?;
            return next.map(drop).map_err(Into::into);
        };
        if let Some(event) = keep(event) {
            view.show(slot, event, bytes);
        }
    }
}

fn comparison_of(job: &JobInfo) -> Option<Comparison> {
    let request = serde_json::from_value::<JobRequest>(job.request.clone()?).ok()?;
    Comparison::of(request.as_push()?)
}

fn describe_progress(progress: TransferProgress) -> String {
    let TransferProgress { done_bytes, total_bytes, bytes_per_second, seconds_left } = progress;
    let total = total_bytes.map(|bytes| format!(" of {}", DecimalBytes(bytes))).unwrap_or_default();
    let left = seconds_left
        .map(|seconds| format!(", {} left", format_duration(seconds.saturating_mul(1000))));
    format!(
        "on all hosts: {}{total}, at {}/s{}",
        DecimalBytes(done_bytes),
        DecimalBytes(bytes_per_second),
        left.unwrap_or_default()
    )
}
