//! Submits a job, and stays with it for as long as it needs this command.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{Client, ClientError, JobKind, JobRequest, Submitted};
use covey_args::{JobFlags, ShowFlags};
use covey_spec::JobOptions;
use covey_transfer::Source;
use covey_types::JobId;

use super::attend::Attendant;
use super::end::End;
use super::follow::{Follower, RETRY_EVERY};
use super::{confide, run, stdin, transfer};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::os::Signals;
use crate::output::{Format, host_count, note};
use crate::prompt::{keyboard, read_answer};
use crate::view::{Style, View};

/// On a terminal, a change to more hosts than this asks first.
const ASK_ABOVE_HOSTS: u32 = 100;
/// How long a submission may take before a signal ends the wait for it.
const SUBMIT_GRACE: Duration = Duration::from_secs(2);

/// What this command has to give its job while it runs.
pub(super) enum Attachment {
    None,
    Source(Box<Source>),
    Sink,
    Stdin,
    /// With the first run of the flow that it resumes.
    Flow(Option<JobId>),
}

pub(super) struct Launch {
    pub(super) client: Client,
    pub(super) request: JobRequest,
    pub(super) attachment: Attachment,
    pub(super) show: ShowFlags,
}

/// The request, with each flag that was given in place of its own setting.
pub(super) fn with_flags(mut request: JobRequest, job: &JobFlags) -> JobRequest {
    let is_resumed = request.as_flow().is_some_and(|flow| flow.resume.is_some());
    if !is_resumed {
        // Finding the time zone takes a millisecond, which only a path with a date is worth.
        request.options.utc_offset_seconds =
            if request.uses_date() { jiff::ZonedDateTime::now().offset().seconds() } else { 0 };
    }
    request.dry_run = job.dry_run && !is_dry_run_on_hosts(&request);
    request.options = job.options_over(request.options);
    request
}

fn is_dry_run_on_hosts(request: &JobRequest) -> bool {
    request.as_push().is_some_and(|push| push.dry_run_on_hosts)
}

fn sends_stdin(request: &JobRequest) -> bool {
    request.as_exec().is_some_and(|exec| exec.stdin)
}

impl Launch {
    pub(super) async fn run(self, flags: &ClientFlags, job: &JobFlags) -> anyhow::Result<Exit> {
        self.run_for_id(flags, job).await.map(|(exit, _)| exit)
    }

    /// Also gives the id of a job that it has followed.
    pub(super) async fn run_for_id(
        self,
        flags: &ClientFlags,
        job: &JobFlags,
    ) -> anyhow::Result<(Exit, Option<JobId>)> {
        let Self { client, request, attachment, show } = self;
        let (client, mut request) = (Arc::new(client), with_flags(request, job));
        let secrets = confide::gather(job, &mut request).await?;
        let mut attendant = None;
        if let Attachment::Flow(_) = attachment {
            ensure!(
                !job.detach || request.sealed.is_none(),
                "a flow with a password or a secret cannot be detached: its client seals them for each step"
            );
            if let Some(flow) = request.as_flow_mut() {
                flow.attended = !job.detach;
            }
            attendant = Some(
                Attendant::new(client.clone(), &request, &secrets, flags.reconnect_for).await?,
            );
        }
        if is_dry_run_on_hosts(&request) {
            client.submit(&JobRequest { dry_run: true, ..request.clone() }, "dry run").await?;
            request.options = JobOptions {
                fanout: None,
                batch: Vec::new(),
                pause: None,
                max_errors: None,
                ..request.options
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
        let own_key = || format!("{:032x}", u128::from_ne_bytes(covey_base::random()));
        let (key, format) = (
            job.idempotency_key
                .clone()
                .filter(|_| !is_dry_run_on_hosts(&request))
                .unwrap_or_else(own_key),
            Format { json: job.json },
        );
        if request.dry_run {
            let plan = client.submit(&request, &key).await?;
            report(&plan, &request, job);
            let (hosts, set) =
                (host_count(plan.hosts as usize), plan.set.as_deref().unwrap_or_default());
            format.print(
                &Submitted { steps: Vec::new(), ..plan.clone() },
                format_args!("would run on {hosts}: {set}"),
            )?;
            run::print_plan(&plan.steps, format)?;
            if let Attachment::Source(source) = &attachment {
                transfer::list(source.manifest(), format)?;
            }
            return Ok((Exit::Ok, None));
        }
        if request.kind() != JobKind::Ping && !is_dry_run_on_hosts(&request) && !job.yes {
            confirm(&client, &request, &key).await?;
        }
        let size_bytes =
            request.as_push().and_then(|push| push.shape.as_ref()).map(|shape| shape.data_bytes);
        let results = !matches!(request.kind(), JobKind::Exec | JobKind::Flow);
        let style = Style {
            json: job.json,
            quiet: job.quiet,
            results,
            rehearsal: is_dry_run_on_hosts(&request),
            size_bytes,
            output: show.output,
            report: false,
            steps: attendant.iter().flat_map(Attendant::styles).collect(),
        };
        let view = View::open(style)?;

        let mut signals = Signals::catch()?;
        let stdin_signals =
            matches!(attachment, Attachment::Stdin).then(Signals::catch).transpose()?;
        let unsure = |exit| {
            note(format_args!(
                "covey: the job may have been accepted; to find out, repeat this with --idempotency-key {key:?}"
            ));
            Ok((exit, None))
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
        if request.sealed.is_some() && attendant.is_none() {
            let delivered = tokio::select! {
                delivered = confide::deliver(&client, id, &secrets, flags.reconnect_for) => delivered,
                _ = signals.next() => {
                    let cancel = format!("/v1/jobs/{id}/cancel");
                    _ = tokio::time::timeout(SUBMIT_GRACE, client.post::<serde_json::Value>(&cancel, &())).await;
                    return Ok((Exit::Interrupted, None));
                }
            };
            if let Err(error) = delivered {
                note(format_args!(
                    "covey: job {id} was accepted, but may lack its secrets: {error}"
                ));
                return Ok((Exit::MasterLost, None));
            }
        }
        report(&submitted, &request, job);
        if job.detach {
            if sends_stdin(&request) && !submitted.repeat {
                note(
                    "covey: a detached job is sent no stdin, so a task that reads it will fail; with -n it is empty",
                );
                stdin::abort(&client, id).await;
            }
            return format
                .print(&covey_report::Event::Job { id, hosts: submitted.hosts }, id)
                .map(|()| (Exit::Ok, None));
        }
        let mut end = match attachment {
            Attachment::Source(source) => {
                let bytes_per_second = request.as_push().and_then(|push| push.bytes_per_second);
                Some(End::source(client.clone(), id, bytes_per_second, *source))
            }
            Attachment::Sink => {
                let dest = request.client_path().context("a pull needs a dest")?;
                Some(End::sink(client.clone(), (id, id), &request, dest)?)
            }
            Attachment::Flow(first) => {
                attendant.iter_mut().for_each(|it| it.whole = first.or(Some(id)));
                None
            }
            Attachment::Stdin | Attachment::None => None,
        };
        let follower = Follower::new(client.clone(), id, view, job.json, flags.reconnect_for);
        let serving = async {
            if let Some(end) = &mut end {
                end.serve().await;
            }
            if let Some(signals) = stdin_signals {
                stdin::send(&client, id, signals).await?;
            }
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = follower.with_largest_code(show.largest_code).own(signals, attendant) => exit,
            refused = serving => refused,
        };
        if let Some(end) = end {
            end.stop().await;
        }
        exit.map(|exit| (exit, Some(id)))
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
            Err(error) if error.is_retryable() => {
                if lost_at.get_or_insert_with(Instant::now).elapsed() > patience {
                    return Ok(None);
                }
                tokio::time::sleep(RETRY_EVERY).await;
            }
            answer => return answer.map(Some),
        }
    }
}

pub(super) async fn confirm(
    client: &Client,
    request: &JobRequest,
    key: &str,
) -> anyhow::Result<()> {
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

fn report(submitted: &Submitted, request: &JobRequest, job: &JobFlags) {
    submitted.warnings.iter().for_each(|warning| note(format_args!("covey: warning: {warning}")));
    match (submitted.awaits_approval, submitted.id) {
        (true, Some(id)) => {
            note(format_args!("covey: waiting for a second person: covey job approve {id}"))
        }
        (true, None) => note("covey: it would wait for a second person's approval"),
        (false, _) => {}
    }
    if submitted.awaits_approval && sends_stdin(request) && !job.detach {
        note(
            "covey: it can be approved once its stdin has ended, which the approver will see; -n sends none",
        );
    }
    if let Some(set) = &submitted.offline {
        note(format_args!("covey: leaving out offline hosts: {set}"));
    }
    if let Some(set) = submitted.absent.as_ref().filter(|_| !job.quiet && !job.json) {
        note(format_args!("covey: offline, and waited for as long as -t allows: {set}"));
    }
    if let Some(set) = submitted.queued.as_ref().filter(|_| !job.quiet && !job.json) {
        note(format_args!("covey: your jobs that waited for {set} run there before this one"));
    }
    if submitted.repeat && job.idempotency_key.is_some() && !job.quiet {
        note("covey: that idempotency key has been used, so this is the first job, with its input");
    }
}
