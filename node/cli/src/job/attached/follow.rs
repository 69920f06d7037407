//! Follows a job's events to its end, through lost connections and signals.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_api::{Affected, Client, ClientError, Cursor, Events, EventsRequest};
use covey_report::{Event, HostResult, Paused, Status, Step, StepStatus, Tagged};
use covey_types::JobId;
use tokio::task::JoinHandle;

use super::RETRY_EVERY;
use super::flow_steps::StepServer;
use crate::common::output::{self, StdoutClosed, host_count};
use crate::common::prompt;
use crate::exit::Exit;
use crate::os::{Signals, StopSignal};
use crate::view::View;

/// How long an interrupted command waits for the master to take its hold or its cancel.
const STOP_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to follow a job after its cancel. Every host has a result well within this time, so after it
/// only a slow stdout can be holding the command up.
const AFTER_CANCEL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a command that is leaving early lets its view print.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);
/// How many lines are read for a yes or a no. The end of input must not become a busy loop.
const MAX_ANSWER_LINES: usize = 100;

pub(in crate::job) struct Subscriber {
    client: Arc<Client>,
    id: JobId,
    view: View,
    events: ResumableEvents,
    /// How long the master may be out of reach.
    reconnect_for: Duration,
    /// When the master went out of reach, while it is.
    lost_at: Option<Instant>,
    /// The `job` event has been shown. The master sends it again after each reconnection.
    has_shown_job: bool,
    /// The job is a flow that this command has started.
    is_own_flow: bool,
    /// The largest exit code so far, which is kept only for `-S`.
    largest_code: Option<u8>,
    /// Some output could not be shown, so the exit code is not 0.
    is_cut: bool,
    /// A person is there to answer at a pause.
    is_interactive: bool,
    /// The task that waits for that answer.
    question: Option<JoinHandle<()>>,
    exit: Option<Exit>,
}

/// How far a command has got in stopping the job that it started.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stopping {
    No,
    /// No more hosts start, and those that are running go on.
    Held,
    Cancelled,
}

impl Subscriber {
    pub(in crate::job) fn new(
        client: Arc<Client>,
        id: JobId,
        view: View,
        json: bool,
        reconnect_for: Duration,
    ) -> Self {
        let request = EventsRequest { raw: !json, ..EventsRequest::default() };
        Self {
            events: ResumableEvents::new(client.clone(), id, request),
            client,
            id,
            view,
            reconnect_for,
            lost_at: None,
            has_shown_job: false,
            is_own_flow: false,
            largest_code: None,
            is_cut: false,
            is_interactive: false,
            question: None,
            exit: None,
        }
    }

    pub(in crate::job) fn with_largest_code(self, wanted: bool) -> Self {
        Self { largest_code: wanted.then_some(0), ..self }
    }

    /// Follows a job that this command started, and so stops it when interrupted.
    pub(in crate::job) async fn follow_own_job(
        mut self,
        signals: Signals,
        mut step_server: Option<StepServer>,
    ) -> Exit {
        self.is_interactive = prompt::keyboard().is_some();
        self.is_own_flow = step_server.is_some();
        self.events.request.hold = true;
        let id = self.id;
        let serve_steps = async {
            if let Some(server) = &mut step_server {
                server.serve(id).await;
            }
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = self.follow_or_stop(signals) => exit,
            never = serve_steps => never,
        };
        _ = tokio::time::timeout(LEAVE_TIMEOUT, self.view.finish()).await;
        if let Some(server) = step_server {
            server.stop().await;
        }
        exit
    }

    /// The first Ctrl-C holds back the hosts that have not started, if there are any. The next signal cancels.
    async fn follow_or_stop(&mut self, mut signals: Signals) -> Exit {
        let mut stopping = Stopping::No;
        loop {
            // A cancelled flow has its `finally` still to run, which may take any time.
            let has_deadline = stopping == Stopping::Cancelled && !self.is_own_flow;
            let signal = tokio::select! {
                signal = signals.next() => signal,
                () = tokio::time::sleep(AFTER_CANCEL_TIMEOUT), if has_deadline => return Exit::Interrupted,
                ended = self.follow() => return self.conclude(ended, stopping).await,
            };
            match self.handle_signal(signal, stopping).await {
                Some(next) => stopping = next,
                None => return Exit::Interrupted,
            }
        }
    }

    /// Takes the next step in stopping the job. `None` if the command should leave at once.
    async fn handle_signal(&self, signal: StopSignal, stopping: Stopping) -> Option<Stopping> {
        let id = self.id;
        if stopping == Stopping::Cancelled {
            if self.is_own_flow {
                self.view.note(format_args!(
                    "covey: any `finally` goes on; `covey job cancel --force {id}` stops that too"
                ));
            }
            return None;
        }
        if stopping == Stopping::No && signal == StopSignal::CtrlC {
            let held = self.request_stop(self.client.hold(id)).await?;
            if held > 0 {
                let held = host_count(held);
                self.view
                    .note(format_args!("covey: held back {held}; Ctrl-C again cancels the rest"));
                return Some(Stopping::Held);
            }
        }
        self.request_stop(self.client.cancel(id)).await?;
        self.view.note(format_args!("covey: cancelling job {id}"));
        Some(Stopping::Cancelled)
    }

    /// Decides how to exit once the job has ended, or the view has failed.
    async fn conclude(&self, ended: anyhow::Result<Exit>, stopping: Stopping) -> Exit {
        let id = self.id;
        match ended {
            Ok(exit) if stopping == Stopping::No || exit == Exit::MasterLost => return exit,
            Ok(_) => {}
            // Ctrl-C has also ended the program that stdout went to.
            Err(_) if stopping == Stopping::Held => {
                self.view.note(format_args!(
                    "covey: the running hosts go on; see `covey job watch {id}`"
                ));
            }
            Err(error) => {
                if !error.is::<StdoutClosed>() {
                    self.view.note(format_args!("covey: {error:#}; cancelling job {id}"));
                }
                self.request_stop(self.client.cancel(id)).await;
            }
        }
        Exit::Interrupted
    }

    /// Shows each event once, and ends with the job. Cancel-safe.
    pub(in crate::job) async fn follow(&mut self) -> anyhow::Result<Exit> {
        loop {
            if let Some(exit) = self.exit {
                self.view.finish().await?;
                return Ok(exit);
            }
            let slot = self.view.reserve_slot();
            let (slot, next) = tokio::select! {
                biased;
                Err(error) = self.view.ended() => return Err(error),
                next = async { (slot.await, self.events.next().await) } => next,
            };
            let (event, bytes) = match next {
                Ok(next) => next,
                Err(error) => {
                    self.handle_loss(&error).await;
                    continue;
                }
            };
            self.lost_at = None;
            if matches!(event.event, Event::Job { .. }) {
                if self.has_shown_job {
                    continue;
                }
                self.has_shown_job = true;
            }
            let awaits_continue = matches!(
                event.event,
                Event::Paused(Paused { seconds: None, .. })
                    | Event::Step(Step { status: StepStatus::Paused, .. })
            );
            self.update_exit(&event.event);
            self.view.show(slot, event, bytes);
            if awaits_continue && self.is_interactive {
                self.ask_whether_to_continue();
            }
        }
    }

    /// Keeps what an event means for the exit code.
    fn update_exit(&mut self, event: &Event) {
        match event {
            Event::Result(HostResult { outcome, .. }) => {
                let code =
                    outcome.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX);
                let least = u8::from(outcome.status != Status::Ok);
                self.largest_code = self.largest_code.map(|largest| largest.max(code).max(least));
            }
            Event::Cut(_) => {
                self.is_cut = true;
                self.largest_code = self.largest_code.map(|largest| largest.max(1));
            }
            Event::Summary { counts, flow_outcome, .. } => {
                let is_ok = match flow_outcome {
                    Some(flow_outcome) => flow_outcome.flow == StepStatus::Ok,
                    None => counts.ok == counts.total(),
                };
                self.exit = Some(match self.largest_code {
                    Some(code) if flow_outcome.is_none() => Exit::Remote(code),
                    _ if is_ok && !self.is_cut => Exit::Ok,
                    _ => Exit::SomeNotOk,
                });
            }
            _ => {}
        }
    }

    async fn handle_loss(&mut self, error: &ClientError) {
        let lost_for = self.lost_at.get_or_insert_with(Instant::now).elapsed();
        if error.is_retryable() && lost_for <= self.reconnect_for {
            return tokio::time::sleep(RETRY_EVERY).await;
        }
        let id = self.id;
        self.view.note(format_args!(
            "covey: {error}\ncovey: job {id} was accepted; see `covey job watch {id}`"
        ));
        self.exit = Some(Exit::MasterLost);
    }

    fn ask_whether_to_continue(&mut self) {
        let effect = if self.is_own_flow {
            "cancels the flow"
        } else {
            "ends the job, skipping the hosts that have not started"
        };
        self.view.note(format_args!("covey: or answer here: y goes on, and n {effect}"));
        if self.question.as_ref().is_none_or(JoinHandle::is_finished) {
            let answer = act_on_answer(self.client.clone(), self.id, self.is_own_flow);
            self.question = Some(tokio::spawn(answer));
        }
    }

    /// Waits for a hold or a cancel, and gives how many hosts it acted on. If it fails, the user is told.
    async fn request_stop(
        &self,
        request: impl Future<Output = Result<Affected, ClientError>>,
    ) -> Option<usize> {
        if let Ok(Ok(affected)) = tokio::time::timeout(STOP_REQUEST_TIMEOUT, request).await {
            return Some(affected.hosts);
        }
        self.view.note(format_args!(
            "covey: no master answers, so the job goes on; try `covey job cancel {}`",
            self.id
        ));
        None
    }
}

/// Waits for a yes or a no at a pause, and continues or stops the job.
async fn act_on_answer(client: Arc<Client>, id: JobId, is_flow: bool) {
    for _ in 0..MAX_ANSWER_LINES {
        let acted = match prompt::read_answer().await {
            Some(true) => client.continue_job(id, None).await,
            Some(false) if is_flow => client.cancel(id).await,
            Some(false) => client.hold(id).await,
            // A stray key is no answer.
            None => continue,
        };
        if let Err(error) = acted {
            output::note(format_args!("covey: {error}"));
        }
        return;
    }
}

/// A job's events. After an error, the next call opens them again from where they broke off.
pub(super) struct ResumableEvents {
    client: Arc<Client>,
    id: JobId,
    request: EventsRequest,
    cursor: Cursor,
    open: Option<Events>,
}

impl ResumableEvents {
    pub(super) fn new(client: Arc<Client>, id: JobId, request: EventsRequest) -> Self {
        Self { client, id, request, cursor: Cursor::default(), open: None }
    }

    /// The next event and, if it is output, its bytes. Cancel-safe.
    pub(super) async fn next(&mut self) -> Result<(Tagged, Bytes), ClientError> {
        let events = match &mut self.open {
            Some(events) => events,
            None => {
                self.cursor.apply(&mut self.request);
                self.open.insert(self.client.events(self.id, &self.request).await?)
            }
        };
        let error = match events.next().await {
            Ok(Some((event, bytes))) => {
                self.cursor.note(&event, bytes.len() as u64);
                return Ok((event, bytes));
            }
            Ok(None) => ClientError::Broken("the events ended early".into()),
            Err(error) => error,
        };
        self.open = None;
        Err(error)
    }
}
