//! The commands that start jobs.

mod bars;
mod follow;
mod manage;
mod source;
mod view;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{Client, ClientError, JobKind, JobRequest, Submitted};
use covey_chunking::Layout;
use covey_job::{JobFlags, SelectionFlags};
use covey_transfer::Source;

use self::follow::{Follower, RETRY_EVERY};
pub(crate) use self::manage::{JobCommand, manage};
use self::view::View;
use crate::connect::ClientFlags;
use crate::output::{Format, host_count, note};
use crate::signals::Signals;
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

#[derive(clap::Args)]
pub(crate) struct PushArgs {
    /// The file to send
    source: PathBuf,
    /// A file, or a folder if it exists or ends with a slash. It may hold {host}, {ip}, {zone},
    /// {job}, {random} and {date}
    dest: String,
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub(crate) async fn ping(flags: &ClientFlags, args: PingArgs) -> anyhow::Result<Exit> {
    run(flags, &args.job, request(JobKind::Ping, args.selection, &args.job)?, None).await
}

pub(crate) async fn push(flags: &ClientFlags, args: PushArgs) -> anyhow::Result<Exit> {
    ensure!(
        !args.job.detach,
        "a push cannot be detached while this command is the one that serves the file"
    );
    let source = Source::open(&args.source)?;
    let request = request(JobKind::Push, args.selection, &args.job)?;
    let request = JobRequest { file: Some(source.describe()), dest: Some(args.dest), ..request };
    run(flags, &args.job, request, Some(source)).await
}

fn request(kind: JobKind, selection: SelectionFlags, job: &JobFlags) -> anyhow::Result<JobRequest> {
    let covey_hosts::Selection { hosts, all, filters, exclude, pick } =
        selection::from_flags(selection)?;
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
    Ok(JobRequest {
        kind,
        hosts,
        all,
        filters,
        exclude,
        pick,
        skip_offline: job.skip_offline,
        dry_run: job.dry_run,
        run_as: job.run_as.clone(),
        wait_seconds: seconds(job.wait),
        lost_after_seconds: seconds(job.lost_after),
        limit_seconds: seconds(job.limit),
        utc_offset_seconds: jiff::ZonedDateTime::now().offset().seconds(),
        file: None,
        dest: None,
    })
}

async fn run(
    flags: &ClientFlags,
    job: &JobFlags,
    request: JobRequest,
    source: Option<Source>,
) -> anyhow::Result<Exit> {
    let client = Arc::new(flags.client()?);
    // With a key of its own, a submission whose answer was lost can safely be sent again.
    let own_key = || format!("{:032x}", u128::from_ne_bytes(covey_link::random()));
    let (key, format) =
        (job.idempotency_key.clone().unwrap_or_else(own_key), Format { json: job.json });
    if job.dry_run {
        let plan = client.submit(&request, &key).await?;
        report_offline(&plan);
        let text = format!(
            "would run on {}: {}",
            host_count(plan.hosts as usize),
            plan.set.as_deref().unwrap_or_default()
        );
        return format.print(&plan, text).map(|()| Exit::Ok);
    }
    if request.kind != JobKind::Ping && !job.yes {
        confirm(&client, &request, &key).await?;
    }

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
    report_offline(&submitted);
    if job.detach {
        return format
            .print(&covey_job::Event::Job { id, hosts: submitted.hosts }, id)
            .map(|()| Exit::Ok);
    }
    let size_bytes = request.file.as_ref().map(|file| file.size_bytes);
    if let Some((source, size_bytes)) = source.zip(size_bytes) {
        let layout = Layout::new(
            size_bytes,
            submitted.piece_bytes.context("the master chose no piece size")?,
        )?;
        tokio::spawn(source::serve(client.clone(), id, source, layout));
    }
    let view = View::new(format, job.quiet, size_bytes);
    Follower::new(&client, id, view, flags.reconnect_for).own(signals).await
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
            Err(error @ ClientError::Unreachable(_)) if lost_at.is_none() => return Err(error),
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
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(());
    }
    let plan = client.submit(&JobRequest { dry_run: true, ..request.clone() }, key).await?;
    if plan.hosts > ASK_ABOVE_HOSTS {
        write!(std::io::stderr(), "This changes {} hosts. Go on? [y/N] ", plan.hosts)?;
        // Off this thread, which must go on answering the master's keep-alives.
        let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?;
        let answer = answer.transpose()?.unwrap_or_default().trim().to_lowercase();
        ensure!(matches!(answer.as_str(), "y" | "yes"), "nothing was started");
    }
    Ok(())
}

fn report_offline(submitted: &Submitted) {
    submitted
        .offline
        .iter()
        .for_each(|set| note(format_args!("covey: leaving out offline hosts: {set}")));
}
