//! Submits a job, and stays with it for as long as it needs this command.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{Client, ClientError, JobKind, JobRequest, Submitted};
use covey_args::{JobFlags, ShowFlags};
use covey_report::Event;
use covey_spec::{JobOptions, JobSecrets, PullRequest, PushRequest};
use covey_transfer::Source;
use covey_types::{JobId, format_duration};

use super::attached::endpoint::ClientEndpoint;
use super::attached::flow_steps::StepServer;
use super::attached::follow::Subscriber;
use super::attached::{RETRY_EVERY, secrets, stdin};
use super::dry_run;
use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};
use crate::common::prompt::{Interrupted, keyboard, read_answer};
use crate::exit::Exit;
use crate::os::Signals;
use crate::view::{Comparison, Style, View};

/// On a terminal, a change to more hosts than this asks first.
const ASK_ABOVE_HOSTS: u32 = 100;
/// How long a submission may take before a signal ends the wait for it.
const SUBMIT_GRACE: Duration = Duration::from_secs(2);
/// The idempotency key of a request that is only checked. The master keeps no key of a dry run.
pub(super) const DRY_RUN_KEY: &str = "dry run";

/// What this command has to give its job while it runs.
pub(super) enum Attachment {
    None,
    /// The files of a push.
    Source(Box<Source>),
    /// Stdin, as a push's one file.
    Stream,
    /// The folder that a pull writes to, or stdout.
    Sink,
    Stdin,
    /// This terminal, or whatever stdin and stdout are.
    Terminal,
    /// Whatever a flow's steps need. If the flow resumes another, `first_run` is the first of them.
    Flow {
        first_run: Option<JobId>,
    },
}

/// A job that is ready to be submitted.
pub(super) struct Launch {
    client: Arc<Client>,
    request: JobRequest,
    attachment: Attachment,
    show: ShowFlags,
}

pub(super) struct Ended {
    pub(super) exit: Exit,
    /// The job, if this command has followed it.
    pub(super) followed: Option<JobId>,
}

impl From<Exit> for Ended {
    fn from(exit: Exit) -> Self {
        Self { exit, followed: None }
    }
}

impl Launch {
    pub(super) fn new(client: Client, request: JobRequest, attachment: Attachment) -> Self {
        Self { client: client.into(), request, attachment, show: ShowFlags::default() }
    }

    pub(super) fn shown_as(self, show: ShowFlags) -> Self {
        Self { show, ..self }
    }

    pub(super) async fn run(self, flags: &ClientFlags, job: &JobFlags) -> anyhow::Result<Exit> {
        Ok(self.run_to_end(flags, job).await?.exit)
    }

    pub(super) async fn run_to_end(
        mut self,
        flags: &ClientFlags,
        job: &JobFlags,
    ) -> anyhow::Result<Ended> {
        let reconnect_for = flags.reconnect_for;
        self.request = with_flags(self.request, job);
        let secrets = secrets::read(job, &mut self.request).await?;
        let step_server = self.step_server(job, &secrets, reconnect_for).await?;
        if self.is_dry_run_on_hosts() {
            self.check_and_drop_pace().await?;
        }
        if job.detach {
            self.check_detachable()?;
        }
        self.check_standard_streams(job)?;
        let key = self.idempotency_key(job);
        if self.request.dry_run {
            self.print_dry_run(&key, job).await?;
            return Ok(Exit::Ok.into());
        }
        let changes_hosts = self.request.kind() != JobKind::Ping
            && !self.request.as_push().is_some_and(PushRequest::only_compares);
        if changes_hosts && !job.yes {
            confirm_if_large(&self.client, &self.request, &key).await?;
        }
        let has_view = !matches!(self.attachment, Attachment::Terminal);
        let view =
            has_view.then(|| View::open(self.style(job, step_server.as_ref()))).transpose()?;

        let mut signals = Signals::catch()?;
        let has_stdin = matches!(self.attachment, Attachment::Stdin | Attachment::Stream);
        let stdin_signals = if has_stdin { Some(Signals::catch()?) } else { None };
        let submitted = match self.submit(&key, reconnect_for, &mut signals).await? {
            Ok(submitted) => submitted,
            Err(exit) => {
                note(format_args!(
                    "covey: the job may have been accepted; to find out, repeat this with --idempotency-key {key:?}"
                ));
                return Ok(exit.into());
            }
        };
        let id = submitted.id.context("the master gave the job no id")?;
        if self.request.sealed.is_some()
            && step_server.is_none()
            && let Err(exit) = self.send_secrets(id, &secrets, reconnect_for, &mut signals).await
        {
            return Ok(exit.into());
        }
        self.print_notes(&submitted, job);
        if job.detach {
            self.detach(id, &submitted, job).await?;
            return Ok(Exit::Ok.into());
        }
        // The first client has read the source, and a second reading would not give the same bytes.
        if submitted.repeat
            && job.idempotency_key.is_some()
            && self.request.as_push().is_some_and(PushRequest::has_window)
        {
            self.attachment = Attachment::None;
        }
        let Some(view) = view else { return self.attach_terminal(id, reconnect_for).await };
        let subscriber = Subscriber::new(self.client.clone(), id, view, job.json, reconnect_for)
            .with_largest_code(self.show.largest_code);
        let exit =
            self.stay_with(id, subscriber.follow_own_job(signals, step_server), stdin_signals);
        Ok(Ended { exit: exit.await?, followed: Some(id) })
    }

    #[cfg(unix)]
    async fn attach_terminal(&self, id: JobId, reconnect_for: Duration) -> anyhow::Result<Ended> {
        let is_login_shell = matches!(&self.request.action, covey_spec::JobAction::Shell(shell) if shell.command.is_none());
        super::shell::attach(&self.client, id, is_login_shell, reconnect_for).await.map(Ended::from)
    }

    #[cfg(not(unix))]
    async fn attach_terminal(&self, _: JobId, _: Duration) -> anyhow::Result<Ended> {
        unreachable!("`covey shell` refuses to run here")
    }

    /// Prepares to serve the steps of a flow. Any other job needs no such server.
    async fn step_server(
        &mut self,
        job: &JobFlags,
        secrets: &JobSecrets,
        reconnect_for: Duration,
    ) -> anyhow::Result<Option<StepServer>> {
        let Attachment::Flow { first_run } = self.attachment else { return Ok(None) };
        ensure!(
            !job.detach || self.request.sealed.is_none(),
            "a flow with a password or a secret cannot be detached: its client seals them for each step"
        );
        if let Some(flow) = self.request.as_flow_mut() {
            flow.attended = !job.detach;
        }
        let client = self.client.clone();
        StepServer::new(client, &self.request, first_run, secrets, reconnect_for).await.map(Some)
    }

    /// A push that changes nothing needs no waves, but the master still checks the pace that the real one would have.
    async fn check_and_drop_pace(&mut self) -> anyhow::Result<()> {
        let checked = JobRequest { dry_run: true, ..self.request.clone() };
        self.client.submit(&checked, DRY_RUN_KEY).await?;
        self.request.options = JobOptions {
            fanout: None,
            batch: Vec::new(),
            pause: None,
            max_errors: None,
            ..checked.options
        };
        Ok(())
    }

    fn check_detachable(&self) -> anyhow::Result<()> {
        ensure!(
            !matches!(
                self.attachment,
                Attachment::Source(_) | Attachment::Stream | Attachment::Sink
            ),
            "a transfer cannot be detached while its files are at this end; use HOST:PATH, or --from-exec"
        );
        ensure!(
            self.show.output.outdir.is_none(),
            "a detached job saves no output here; give --outdir to `covey job watch` instead"
        );
        Ok(())
    }

    /// Fails if a flag needs stdin or stdout while a transfer has it.
    fn check_standard_streams(&self, job: &JobFlags) -> anyhow::Result<()> {
        if matches!(self.attachment, Attachment::Stream) {
            ensure!(
                !secrets::are_read_from_stdin(job),
                "stdin is the stream, and cannot also hold the password"
            );
        }
        if self.is_pull_to_stdout() {
            ensure!(!job.json, "stdout has the file, and so no room for --json");
            ensure!(
                job.idempotency_key.is_none(),
                "a repeat of a pull to stdout would print nothing, so it takes no --idempotency-key"
            );
        }
        Ok(())
    }

    /// Every submission has a key, so that one whose answer was lost can safely be sent again.
    fn idempotency_key(&self, job: &JobFlags) -> String {
        match &job.idempotency_key {
            // A dry run on the hosts is a job, and must not use up the key of the real push.
            Some(key) if !self.is_dry_run_on_hosts() => key.clone(),
            _ => format!("{:032x}", u128::from_ne_bytes(covey_base::random())),
        }
    }

    async fn print_dry_run(&self, key: &str, job: &JobFlags) -> anyhow::Result<()> {
        let answer = self.client.submit(&self.request, key).await?;
        self.print_notes(&answer, job);
        dry_run::print_answer(answer, Format { json: job.json })
    }

    fn style(&self, job: &JobFlags, step_server: Option<&StepServer>) -> Style {
        let descriptor = self.request.as_push().and_then(|push| push.shape.as_ref());
        Style {
            json: job.json,
            quiet: job.quiet,
            lists_results: Style::lists_results_of(self.request.kind())
                && !self.is_pull_to_stdout(),
            comparison: self.request.as_push().and_then(Comparison::of),
            size_bytes: descriptor
                .filter(|it| !it.is_stream)
                .map(|descriptor| descriptor.data_bytes),
            output: self.show.output.clone(),
            lists_steps: false,
            steps: step_server.map(StepServer::step_styles).unwrap_or_default(),
        }
    }

    /// The inner error is how to exit if the request may have arrived, and no master has said whether it did.
    async fn submit(
        &self,
        key: &str,
        reconnect_for: Duration,
        signals: &mut Signals,
    ) -> Result<Result<Submitted, Exit>, ClientError> {
        // A prompt answer wins, and the signal then waits to cancel the job that the answer names.
        let interrupted = async {
            tokio::time::sleep(SUBMIT_GRACE).await;
            signals.next().await
        };
        tokio::select! {
            answer = submit_with_retries(&self.client, &self.request, key, reconnect_for) => {
                Ok(answer?.ok_or(Exit::MasterLost))
            }
            _ = interrupted => Ok(Err(Exit::Interrupted)),
        }
    }

    /// The error is how to exit.
    async fn send_secrets(
        &self,
        id: JobId,
        secrets: &JobSecrets,
        reconnect_for: Duration,
        signals: &mut Signals,
    ) -> Result<(), Exit> {
        let sent = tokio::select! {
            sent = secrets::seal_for_hosts(&self.client, id, secrets, reconnect_for) => sent,
            _ = signals.next() => {
                _ = tokio::time::timeout(SUBMIT_GRACE, self.client.cancel(id)).await;
                return Err(Exit::Interrupted);
            }
        };
        sent.map_err(|error| {
            note(format_args!("covey: job {id} was accepted, but may lack its secrets: {error}"));
            Exit::MasterLost
        })
    }

    /// Prints what the master has said of the job besides its id.
    fn print_notes(&self, submitted: &Submitted, job: &JobFlags) {
        for warning in &submitted.warnings {
            note(format_args!("covey: warning: {warning}"));
        }
        if submitted.awaits_approval {
            match submitted.id {
                Some(id) => note_awaited_approval(id),
                None => note("covey: it would wait for a second person's approval"),
            }
            if self.sends_stdin() && !job.detach {
                note(
                    "covey: it can be approved once its stdin has ended, which the approver will see; -n sends none",
                );
            }
        }
        if let Some(set) = &submitted.offline {
            note(format_args!("covey: leaving out offline hosts: {set}"));
        }
        if let Some(set) = &submitted.drained {
            note(format_args!("covey: leaving out drained hosts: {set}"));
        }
        if !job.quiet && !job.json {
            if let Some(set) = &submitted.absent {
                let wait_ms = self.request.timeouts().map_or(0, |it| it.wait_ms);
                note(format_args!(
                    "covey: waiting up to {} for offline hosts: {set}",
                    format_duration(wait_ms)
                ));
            }
            if let Some(set) = &submitted.queued {
                note(format_args!(
                    "covey: your jobs that waited for {set} run there before this one"
                ));
            }
        }
        if submitted.repeat && job.idempotency_key.is_some() && !job.quiet {
            note(
                "covey: that idempotency key has been used, so this is the first job, with its input",
            );
        }
    }

    async fn detach(&self, id: JobId, submitted: &Submitted, job: &JobFlags) -> anyhow::Result<()> {
        if self.sends_stdin() && !submitted.repeat {
            note(
                "covey: a detached job is sent no stdin, so a task that reads it will fail; with -n it is empty",
            );
            stdin::abort(&self.client, id).await;
        }
        Format { json: job.json }.print(&Event::Job { id, hosts: submitted.hosts }, id)
    }

    /// Serves the job its files or its stdin until `following` has seen it end.
    async fn stay_with(
        self,
        id: JobId,
        following: impl Future<Output = Exit>,
        stdin_signals: Option<Signals>,
    ) -> anyhow::Result<Exit> {
        let Self { client, request, attachment, .. } = self;
        let mut stdin_signals = stdin_signals.filter(|_| !matches!(attachment, Attachment::None));
        let mut endpoint = match attachment {
            Attachment::Source(source) => {
                let push = request.as_push().context("only a push has a source")?;
                Some(ClientEndpoint::source(client.clone(), id, push, *source))
            }
            Attachment::Stream => {
                let (push, signals) = request
                    .as_push()
                    .zip(stdin_signals.take())
                    .context("only a push has a stream")?;
                Some(ClientEndpoint::stream(client.clone(), id, push, signals))
            }
            Attachment::Sink => {
                let dest = request.client_path().context("a pull needs a dest")?;
                Some(ClientEndpoint::sink(client.clone(), id, id, &request, dest)?)
            }
            Attachment::Flow { .. }
            | Attachment::Stdin
            | Attachment::Terminal
            | Attachment::None => None,
        };
        let serving = async {
            if let Some(endpoint) = &mut endpoint {
                endpoint.serve().await;
            }
            if let Some(signals) = stdin_signals {
                stdin::send(&client, id, signals).await?;
            }
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = following => Ok(exit),
            refused = serving => refused,
        };
        if let Some(endpoint) = endpoint {
            endpoint.stop().await;
        }
        exit
    }

    fn is_dry_run_on_hosts(&self) -> bool {
        self.request.as_push().is_some_and(|push| push.dry_run_on_hosts)
    }

    fn is_pull_to_stdout(&self) -> bool {
        self.request.as_pull().is_some_and(PullRequest::is_to_stdout)
    }

    fn sends_stdin(&self) -> bool {
        self.request.as_exec().is_some_and(|exec| exec.stdin)
    }
}

/// The request, with each flag that was given in place of its own setting.
pub(super) fn with_flags(mut request: JobRequest, job: &JobFlags) -> JobRequest {
    // A resumed flow keeps the dates in its paths.
    let is_resumed = request.as_flow().is_some_and(|flow| flow.resume.is_some());
    if !is_resumed {
        // Finding the time zone takes a millisecond, which only a path with a date is worth.
        request.options.utc_offset_seconds =
            if request.uses_date() { jiff::ZonedDateTime::now().offset().seconds() } else { 0 };
    }
    request.dry_run = job.dry_run && !request.as_push().is_some_and(|push| push.dry_run_on_hosts);
    request.options = job.options_over(request.options);
    request
}

pub(super) fn note_awaited_approval(id: JobId) {
    note(format_args!("covey: waiting for a second person: covey job approve {id}"));
}

/// `None` if the request may have arrived, and no master can say whether it did.
async fn submit_with_retries(
    client: &Client,
    request: &JobRequest,
    key: &str,
    reconnect_for: Duration,
) -> Result<Option<Submitted>, ClientError> {
    let mut lost_at = None;
    loop {
        match client.submit(request, key).await {
            // No try can have been carried out.
            Err(error @ (ClientError::Unreachable(_) | ClientError::Leaderless(_)))
                if lost_at.is_none() =>
            {
                return Err(error);
            }
            Err(error) if error.is_retryable() => {
                if lost_at.get_or_insert_with(Instant::now).elapsed() > reconnect_for {
                    return Ok(None);
                }
                tokio::time::sleep(RETRY_EVERY).await;
            }
            answer => return answer.map(Some),
        }
    }
}

/// Asks a person at the terminal before a job on many hosts, and fails unless they agree.
pub(super) async fn confirm_if_large(
    client: &Client,
    request: &JobRequest,
    key: &str,
) -> anyhow::Result<()> {
    if keyboard().is_none() {
        return Ok(());
    }
    let hosts = client.submit(&JobRequest { dry_run: true, ..request.clone() }, key).await?.hosts;
    if hosts > ASK_ABOVE_HOSTS {
        write!(std::io::stderr(), "This changes {hosts} hosts. Go on? [y/N] ")?;
        let mut signals = Signals::catch()?;
        tokio::select! {
            answer = read_answer() => ensure!(answer == Some(true), "nothing was started"),
            _ = signals.next() => return Err(Interrupted.into()),
        }
    }
    Ok(())
}
