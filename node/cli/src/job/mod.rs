//! The commands that start jobs.

mod confide;
mod end;
mod exec;
mod follow;
mod manage;
mod retry;
mod stdin;
mod transfer;

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{Client, ClientError, JobKind, JobRequest, Submitted};
use covey_job::{JobFlags, SelectionFlags};
use covey_transfer::Source;

use self::end::End;
pub(crate) use self::exec::{ExecArgs, exec};
use self::follow::{Follower, RETRY_EVERY};
pub(crate) use self::manage::{JobCommand, manage};
pub(crate) use self::transfer::{PullArgs, PushArgs, pull, push};
use crate::connect::ClientFlags;
use crate::output::{Format, host_count, note};
use crate::signals::Signals;
use crate::view::{OutputFlags, Style, View};
use crate::{Exit, selection};

/// On a terminal, a change to more hosts than this asks first.
const ASK_ABOVE_HOSTS: u32 = 100;
/// How long a submission may take before a signal ends the wait for it.
const SUBMIT_GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct PingArgs {
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    job: JobFlags,
}

/// How a command's job is shown.
#[derive(clap::Args, Default)]
pub(crate) struct ShowFlags {
    #[command(flatten)]
    output: OutputFlags,
    /// Exit with the largest of the hosts' exit codes, and 255 for a host without one
    #[arg(short = 'S', help_heading = "Showing output")]
    largest_code: bool,
}

/// What this command has to give its job while it runs.
enum Attachment {
    None,
    Source(Box<Source>),
    Sink,
    Stdin,
}

struct Launch {
    client: Client,
    request: JobRequest,
    attachment: Attachment,
    show: ShowFlags,
}

pub(crate) async fn ping(flags: &ClientFlags, args: PingArgs) -> anyhow::Result<Exit> {
    let (request, attachment) = (request(JobKind::Ping, args.selection)?, Attachment::None);
    Launch { client: flags.client()?, request, attachment, show: ShowFlags::default() }
        .run(flags, &args.job)
        .await
}

fn request(kind: JobKind, selection: SelectionFlags) -> anyhow::Result<JobRequest> {
    Ok(JobRequest { kind, ..JobRequest::default() }
        .with_selection(selection::from_flags(selection)?))
}

/// The flags that were given take the place of what the request had.
fn with_flags(old: JobRequest, job: &JobFlags) -> JobRequest {
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
    // Finding the time zone takes a millisecond, which only a path with a date is worth.
    let dated = [&old.source, &old.dest, &old.basis, &old.cwd]
        .into_iter()
        .flatten()
        .any(|path| path.contains("{date"));
    JobRequest {
        skip_offline: job.skip_offline,
        dry_run: job.dry_run && !old.rehearse,
        run_as: job.run_as.clone().or(old.run_as),
        wait_seconds: seconds(job.wait).or(old.wait_seconds),
        lost_after_seconds: seconds(job.lost_after).or(old.lost_after_seconds),
        limit_seconds: seconds(job.limit).or(old.limit_seconds),
        fanout: job.fanout.or(old.fanout),
        batch: if job.batch.is_empty() { old.batch } else { job.batch.clone() },
        pause: job.pause.or(old.pause),
        max_errors: job.max_errors.or(old.max_errors),
        utc_offset_seconds: if dated { jiff::ZonedDateTime::now().offset().seconds() } else { 0 },
        ..old
    }
}

impl Launch {
    async fn run(self, flags: &ClientFlags, job: &JobFlags) -> anyhow::Result<Exit> {
        let Self { client, request, attachment, show } = self;
        let (client, mut request) = (Arc::new(client), with_flags(request, job));
        let confided = confide::gather(job, &mut request).await?;
        if request.rehearse {
            client.submit(&JobRequest { dry_run: true, ..request.clone() }, "dry run").await?;
            request = JobRequest {
                fanout: None,
                batch: Vec::new(),
                pause: None,
                max_errors: None,
                ..request
            };
        }
        ensure!(
            !job.detach || !matches!(attachment, Attachment::Source(_) | Attachment::Sink),
            "a transfer cannot be detached while its files are at this end; use HOST:PATH"
        );
        ensure!(
            !job.detach || show.output.outdir.is_none(),
            "a detached job saves no output here; give --outdir to `covey job watch` instead"
        );
        // With a key of its own, a submission whose answer was lost can safely be sent again.
        let own_key = || format!("{:032x}", u128::from_ne_bytes(covey_link::random()));
        let (key, format) = (
            job.idempotency_key.clone().filter(|_| !request.rehearse).unwrap_or_else(own_key),
            Format { json: job.json },
        );
        if request.dry_run {
            let plan = client.submit(&request, &key).await?;
            report(&plan, job);
            let (hosts, set) =
                (host_count(plan.hosts as usize), plan.set.as_deref().unwrap_or_default());
            format.print(&plan, format_args!("would run on {hosts}: {set}"))?;
            if let Attachment::Source(source) = &attachment {
                transfer::list(source.manifest(), format)?;
            }
            return Ok(Exit::Ok);
        }
        if request.kind != JobKind::Ping && !request.rehearse && !job.yes {
            confirm(&client, &request, &key).await?;
        }
        let size_bytes = request.shape.as_ref().map(|shape| shape.data_bytes);
        let results = request.kind != JobKind::Exec;
        let style = Style {
            json: job.json,
            quiet: job.quiet,
            results,
            rehearsal: request.rehearse,
            size_bytes,
            output: show.output,
        };
        let view = View::open(style)?;

        let mut signals = Signals::catch()?;
        let unsure = |exit| {
            note(format_args!(
                "covey: the job may have been accepted; to find out, repeat this with --idempotency-key {key:?}"
            ));
            Ok(exit)
        };
        // A prompt answer wins, and the signal then waits to cancel the job that it names.
        let interrupted = async {
            tokio::time::sleep(SUBMIT_GRACE).await;
            signals.next().await
        };
        let submitted = tokio::select! {
            answer = submit(&client, &request, &key, flags.reconnect_for) => answer?,
            _ = interrupted => return unsure(Exit::Interrupted),
        };
        let Some(submitted) = submitted else { return unsure(Exit::MasterLost) };
        let id = submitted.id.context("the master gave the job no id")?;
        if request.sealed.is_some() {
            let delivered = tokio::select! {
                delivered = confide::deliver(&client, id, &confided, flags.reconnect_for) => delivered,
                _ = signals.next() => {
                    let cancel = format!("/v1/jobs/{id}/cancel");
                    _ = tokio::time::timeout(SUBMIT_GRACE, client.post::<serde_json::Value>(&cancel, &())).await;
                    return Ok(Exit::Interrupted);
                }
            };
            if let Err(error) = delivered {
                note(format_args!(
                    "covey: job {id} was accepted, but may lack its secrets: {error}"
                ));
                return Ok(Exit::MasterLost);
            }
        }
        report(&submitted, job);
        if job.detach {
            return format
                .print(&covey_job::Event::Job { id, hosts: submitted.hosts }, id)
                .map(|()| Exit::Ok);
        }
        let mut end = match attachment {
            Attachment::Source(source) => Some(End::source(client.clone(), id, &request, *source)),
            Attachment::Sink => Some(End::sink(client.clone(), id, &request)?),
            Attachment::Stdin => {
                tokio::spawn(stdin::send(client.clone(), id));
                None
            }
            Attachment::None => None,
        };
        let follower = Follower::new(client, id, view, job.json, flags.reconnect_for);
        let serving = async {
            if let Some(end) = &mut end {
                end.serve().await;
            }
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = follower.with_largest_code(show.largest_code).own(signals) => exit,
            never = serving => never,
        };
        if let Some(end) = end {
            end.stop().await;
        }
        exit
    }
}

/// `None` if the request may have arrived, and no master can say whether it did.
async fn submit(
    client: &Client,
    request: &JobRequest,
    key: &str,
    patience: Duration,
) -> Result<Option<Submitted>, ClientError> {
    let mut lost_at = None;
    loop {
        match client.submit(request, key).await {
            Err(error @ (ClientError::Unreachable(_) | ClientError::Leaderless(_)))
                if lost_at.is_none() =>
            {
                return Err(error);
            }
            Err(error) if error.is_passing() => {
                if lost_at.get_or_insert_with(Instant::now).elapsed() > patience {
                    return Ok(None);
                }
                tokio::time::sleep(RETRY_EVERY).await;
            }
            answer => return answer.map(Some),
        }
    }
}

async fn confirm(client: &Client, request: &JobRequest, key: &str) -> anyhow::Result<()> {
    if keyboard().is_none() {
        return Ok(());
    }
    let plan = client.submit(&JobRequest { dry_run: true, ..request.clone() }, key).await?;
    if plan.hosts > ASK_ABOVE_HOSTS {
        write!(std::io::stderr(), "This changes {} hosts. Go on? [y/N] ", plan.hosts)?;
        let mut signals = Signals::catch()?;
        tokio::select! {
            answer = read_answer() => ensure!(answer == Some(true), "nothing was started"),
            _ = signals.next() => return Err(crate::prompt::Interrupted.into()),
        }
    }
    Ok(())
}

/// Where a person can answer: stdin, or the terminal behind a pipe that is feeding the job.
fn keyboard() -> Option<File> {
    let stdin = std::io::stdin();
    match (std::io::stderr().is_terminal(), stdin.is_terminal()) {
        (true, true) => stdin.as_fd().try_clone_to_owned().ok().map(File::from),
        (true, false) if stdin::is_piped() => File::open("/dev/tty").ok(),
        _ => None,
    }
}

/// Yes, no, or neither. It reads off this thread, which must go on answering the master.
async fn read_answer() -> Option<bool> {
    let ((sender, line), keyboard) = (tokio::sync::oneshot::channel(), keyboard()?);
    std::thread::spawn(|| sender.send(BufReader::new(keyboard).lines().next()));
    match line.await.ok()??.ok()?.trim().to_lowercase().as_str() {
        "y" | "yes" => Some(true),
        "n" | "no" => Some(false),
        _ => None,
    }
}

fn report(submitted: &Submitted, job: &JobFlags) {
    submitted.warnings.iter().for_each(|warning| note(format_args!("covey: warning: {warning}")));
    match (submitted.awaits_approval, submitted.id) {
        (true, Some(id)) => {
            note(format_args!("covey: waiting for a second person: covey job approve {id}"))
        }
        (true, None) => note("covey: it would wait for a second person's approval"),
        (false, _) => {}
    }
    if let Some(set) = &submitted.offline {
        note(format_args!("covey: leaving out offline hosts: {set}"));
    }
    if let Some(set) = submitted.absent.as_ref().filter(|_| !job.quiet && !job.json) {
        note(format_args!("covey: offline, and waited for as long as -t allows: {set}"));
    }
    if submitted.repeat && job.idempotency_key.is_some() && !job.quiet {
        note("covey: that idempotency key has been used, so this is the first job, with its input");
    }
}
