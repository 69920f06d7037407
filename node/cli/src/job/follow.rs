//! Follows a job's events to its end, through lost connections and signals.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_api::{Affected, Client, ClientError, Cursor, Events, EventsRequest};
use covey_report::{Event, HostResult, Paused, Status, Step, StepStatus, Tagged};
use covey_types::JobId;
use tokio::task::JoinHandle;

use super::attend::Attendant;
use crate::Exit;
use crate::os::{Signals, Stop};
use crate::output::{StdoutClosed, host_count};
use crate::view::View;

pub(super) const RETRY_EVERY: Duration = Duration::from_millis(250);
/// How long an interrupted command waits for the master to take its cancel.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
/// Every host has a result well within this of a cancel. Past it, stdout is what is being waited for.
const CANCELLED_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a command that is leaving early lets its view print.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Follower {
    client: Arc<Client>,
    id: JobId,
    view: View,
    patience: Duration,
    request: EventsRequest,
    events: Option<Events>,
    lost_at: Option<Instant>,
    announced: bool,
    cursor: Cursor,
    /// A flow that this command has started.
    is_flow: bool,
    /// Kept only for `-S`.
    largest_code: Option<u8>,
    /// Some output could not be shown, so the exit code is not 0.
    is_cut: bool,
    /// A person is there to answer at a pause.
    asks: bool,
    question: Option<JoinHandle<()>>,
    exit: Option<Exit>,
}

impl Follower {
    /// `patience` is how long the master may be out of reach.
    pub(super) fn new(
        client: Arc<Client>,
        id: JobId,
        view: View,
        json: bool,
        patience: Duration,
    ) -> Self {
        Self {
            client,
            id,
            view,
            patience,
            request: EventsRequest { raw: !json, ..EventsRequest::default() },
            events: None,
            lost_at: None,
            announced: false,
            cursor: Cursor::default(),
            is_flow: false,
            largest_code: None,
            is_cut: false,
            asks: false,
            question: None,
            exit: None,
        }
    }

    pub(super) fn with_largest_code(self, wanted: bool) -> Self {
        Self { largest_code: wanted.then_some(0), ..self }
    }

    /// Follows a job that this command started, and so stops it when interrupted.
    pub(super) async fn own(
        mut self,
        signals: Signals,
        mut attendant: Option<Attendant>,
    ) -> anyhow::Result<Exit> {
        (self.asks, self.request.hold) = (super::keyboard().is_some(), true);
        self.is_flow = attendant.is_some();
        let id = self.id;
        let attend = async {
            if let Some(attendant) = &mut attendant {
                attendant.attend(id).await;
            }
            std::future::pending().await
        };
        let exit =
            tokio::select! { exit = self.follow_or_stop(signals) => exit, exit = attend => exit };
        _ = tokio::time::timeout(LEAVE_TIMEOUT, self.view.finish()).await;
        if let Some(attendant) = attendant {
            attendant.stop().await;
        }
        Ok(exit)
    }

    async fn follow_or_stop(&mut self, mut signals: Signals) -> Exit {
        // A flow has its `finally` still to run, which may take any time.
        let (mut interrupted, mut cancelled, is_flow) = (false, false, self.is_flow);
        loop {
            let stop = tokio::select! {
                stop = signals.next() => stop,
                () = tokio::time::sleep(CANCELLED_TIMEOUT), if cancelled && !is_flow => return Exit::Interrupted,
                exit = self.follow() => return match exit {
                    Ok(exit) if !interrupted || exit == Exit::MasterLost => exit,
                    Ok(_) => Exit::Interrupted,
                    // Ctrl-C has also ended the program that stdout went to.
                    Err(_) if interrupted && !cancelled => {
                        let id = self.id;
                        self.view.note(format_args!("covey: the running hosts go on; see `covey job watch {id}`"));
                        Exit::Interrupted
                    }
                    Err(error) => {
                        if !error.is::<StdoutClosed>() {
                            self.view.note(format_args!("covey: {error:#}; cancelling job {}", self.id));
                        }
                        self.ask("cancel").await;
                        Exit::Interrupted
                    }
                },
            };
            if cancelled {
                let id = self.id;
                is_flow.then(|| {
                    self.view.note(format_args!(
                        "covey: any `finally` goes on; `covey job cancel --force {id}` stops that too"
                    ))
                });
                return Exit::Interrupted;
            }
            let first_ctrl_c = !std::mem::replace(&mut interrupted, true) && stop == Stop::CtrlC;
            let held = if first_ctrl_c { self.ask("hold").await } else { Some(0) };
            if let Some(held @ 1..) = held {
                self.view.note(format_args!(
                    "covey: held back {}; Ctrl-C again cancels the rest",
                    host_count(held)
                ));
            } else if held.is_some() && self.ask("cancel").await.is_some() {
                self.view.note(format_args!("covey: cancelling job {}", self.id));
                cancelled = true;
            } else {
                return Exit::Interrupted;
            }
        }
    }

    /// Shows each event once, and ends with the job. Cancel-safe.
    pub(super) async fn follow(&mut self) -> anyhow::Result<Exit> {
        loop {
            if let Some(exit) = self.exit {
                return self.view.finish().await.map(|()| exit);
            }
            let room = self.view.room();
            let next = async {
                let room = room.await;
                (
                    room,
                    next_event(
                        &self.client,
                        self.id,
                        &mut self.events,
                        &mut self.request,
                        &self.cursor,
                    )
                    .await,
                )
            };
            let (room, next) = tokio::select! {
                biased;
                Err(error) = self.view.ended() => return Err(error),
                next = next => next,
            };
            match next {
                Ok((Tagged { event: Event::Job { .. }, .. }, _))
                    if std::mem::replace(&mut self.announced, true) =>
                {
                    self.lost_at = None
                }
                Ok((event, bytes)) => {
                    let confirm = matches!(
                        event.event,
                        Event::Paused(Paused { seconds: None, .. })
                            | Event::Step(Step { status: StepStatus::Paused, .. })
                    );
                    self.note_event(&event, bytes.len() as u64);
                    self.view.show(room, event, bytes);
                    if confirm && self.asks {
                        self.ask_to_go_on();
                    }
                }
                Err(error) => self.handle_loss(&error).await,
            }
        }
    }

    fn note_event(&mut self, event: &Tagged, length: u64) {
        self.lost_at = None;
        self.cursor.note(event, length);

        match &event.event {
            Event::Result(HostResult { outcome, .. }) => {
                let code =
                    outcome.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX);
                let code = code.max((outcome.status != Status::Ok).into());
                self.largest_code = self.largest_code.map(|largest| largest.max(code));
            }
            Event::Cut(_) => {
                self.is_cut = true;
                self.largest_code = self.largest_code.map(|largest| largest.max(1));
            }
            Event::Summary { counts, verdict, .. } => {
                let is_ok = match verdict {
                    Some(verdict) => verdict.flow == StepStatus::Ok,
                    None => counts.ok == counts.total(),
                };
                let usual = if is_ok && !self.is_cut { Exit::Ok } else { Exit::SomeNotOk };
                let largest_code = self.largest_code.filter(|_| verdict.is_none());
                self.exit = Some(largest_code.map_or(usual, Exit::Remote));
            }
            _ => {}
        }
    }

    async fn handle_loss(&mut self, error: &ClientError) {
        let (id, lost_for) = (self.id, self.lost_at.get_or_insert_with(Instant::now).elapsed());
        if error.is_retryable() && lost_for <= self.patience {
            return tokio::time::sleep(RETRY_EVERY).await;
        }
        self.view.note(format_args!(
            "covey: {error}\ncovey: job {id} was accepted; see `covey job watch {id}`"
        ));
        self.exit = Some(Exit::MasterLost);
    }

    fn ask_to_go_on(&mut self) {
        let (no, effect) = if self.is_flow {
            ("cancel", "cancels the flow")
        } else {
            ("hold", "holds the rest back")
        };
        self.view.note(format_args!("covey: or answer here: y goes on, and n {effect}"));
        if self.question.as_ref().is_none_or(JoinHandle::is_finished) {
            let (client, id) = (self.client.clone(), self.id);
            self.question = Some(tokio::spawn(async move {
                // A stray key is no answer, and the end of input must not become a busy loop.
                for _ in 0..100 {
                    if let Some(yes) = super::read_answer().await {
                        let path = format!("/v1/jobs/{id}/{}", if yes { "continue" } else { no });
                        if let Err(error) = client.post::<Affected>(&path, &()).await {
                            crate::output::note(format_args!("covey: {error}"));
                        }
                        return;
                    }
                }
            }));
        }
    }

    /// Gives how many hosts the master acted on, or says that it could not be asked.
    async fn ask(&self, verb: &str) -> Option<usize> {
        let (id, path) = (self.id, format!("/v1/jobs/{}/{verb}", self.id));
        let answer =
            tokio::time::timeout(CANCEL_TIMEOUT, self.client.post::<Affected>(&path, &())).await;
        let hosts = answer.ok().and_then(Result::ok).map(|affected| affected.hosts);
        if hosts.is_none() {
            self.view.note(format_args!(
                "covey: no master answers, so the job goes on; try `covey job cancel {id}`"
            ));
        }
        hosts
    }
}

/// Opens the events again, from what has been seen, if they have broken off.
pub(super) async fn next_event(
    client: &Client,
    id: JobId,
    open: &mut Option<Events>,
    request: &mut EventsRequest,
    cursor: &Cursor,
) -> Result<(Tagged, Bytes), ClientError> {
    let events = match open {
        Some(events) => events,
        None => {
            cursor.apply(request);
            open.insert(client.events(id, request).await?)
        }
    };
    let cut_short = || Err(ClientError::Broken("the events ended early".into()));
    events.next().await.transpose().unwrap_or_else(cut_short).inspect_err(|_| *open = None)
}
