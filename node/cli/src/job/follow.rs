//! Follows a job's events to its end, through lost connections and signals.

use std::time::{Duration, Instant};

use covey_api::{Affected, Client, ClientError, Lines};
use covey_job::{Event, JobId};

use super::view::View;
use crate::Exit;
use crate::output::{StdoutClosed, host_count};
use crate::signals::{Signals, Stop};

pub(super) const RETRY_EVERY: Duration = Duration::from_millis(250);
/// How long an interrupted command waits for the master to take its cancel.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Follower<'a> {
    client: &'a Client,
    id: JobId,
    view: View,
    patience: Duration,
    lines: Option<Lines>,
    lost_at: Option<Instant>,
    announced: bool,
    results: u32,
}

impl<'a> Follower<'a> {
    /// `patience` is how long the master may be out of reach.
    pub(super) fn new(client: &'a Client, id: JobId, view: View, patience: Duration) -> Self {
        Self {
            client,
            id,
            view,
            patience,
            lines: None,
            lost_at: None,
            announced: false,
            results: 0,
        }
    }

    /// Follows a job that this command started, and so stops it when interrupted.
    pub(super) async fn own(mut self, mut signals: Signals) -> anyhow::Result<Exit> {
        let (mut interrupted, mut cancelled) = (false, false);
        loop {
            let stop = tokio::select! {
                stop = signals.next() => stop,
                exit = self.follow() => return Ok(match exit {
                    Ok(exit) if !interrupted || exit == Exit::MasterLost => exit,
                    Ok(_) => Exit::Interrupted,
                    Err(error) => {
                        if !error.is::<StdoutClosed>() {
                            self.view.note(format_args!("covey: {error:#}; cancelling job {}", self.id));
                        }
                        self.ask("cancel").await;
                        Exit::Interrupted
                    }
                }),
            };
            if cancelled {
                return Ok(Exit::Interrupted);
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
                return Ok(Exit::Interrupted);
            }
        }
    }

    /// Shows each event once, and ends with the job. Cancel-safe.
    pub(super) async fn follow(&mut self) -> anyhow::Result<Exit> {
        loop {
            let event = match self.next_event().await {
                Ok(event) => event,
                Err(error) => {
                    let id = self.id;
                    let lost_for = self.lost_at.get_or_insert_with(Instant::now).elapsed();
                    if !error.is_passing() || lost_for > self.patience {
                        self.view.note(format_args!("covey: {error}\ncovey: job {id} was accepted; see `covey job watch {id}`"));
                        return Ok(Exit::MasterLost);
                    }
                    tokio::time::sleep(RETRY_EVERY).await;
                    continue;
                }
            };
            self.lost_at = None;
            match event {
                Event::Job { .. } if std::mem::replace(&mut self.announced, true) => continue,
                Event::Result(_) => self.results += 1,
                _ => {}
            }
            self.view.show(&event)?;
            if let Event::Summary { counts, .. } = event {
                return Ok(if counts.ok == counts.total() { Exit::Ok } else { Exit::SomeNotOk });
            }
        }
    }

    async fn next_event(&mut self) -> Result<Event, ClientError> {
        let lines = match &mut self.lines {
            Some(lines) => lines,
            empty => empty.insert(
                self.client
                    .lines(&format!("/v1/jobs/{}/events?after={}", self.id, self.results))
                    .await?,
            ),
        };
        let cut_short = || Err(ClientError::Broken("the events ended early".into()));
        lines.next().await.transpose().unwrap_or_else(cut_short).inspect_err(|_| self.lines = None)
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
