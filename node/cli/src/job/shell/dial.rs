//! Finds the way to a shell's terminal, and notices when there is none to find.

use std::time::Duration;

use covey_api::{Client, ClientError, EventsRequest, TerminalRoute};
use covey_base::frame;
use covey_link::Link;
use covey_report::{Event, Outcome, ProblemCode};
use covey_types::JobId;
use covey_wire::PayloadHello;
use tokio::time::{sleep, timeout};

use crate::job::attached::RETRY_EVERY;

/// How long the master, and each way to the host, may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_RETRY_AFTER: Duration = Duration::from_millis(10);

pub(super) struct Dialler<'a> {
    client: &'a Client,
    id: JobId,
    /// The last route, which may still do while no master leads.
    route: Option<TerminalRoute>,
    /// Why the host could not be reached. `None` while it has yet to start.
    pub(super) last_error: Option<String>,
    /// Since when each try has failed.
    failing_since: Option<tokio::time::Instant>,
}

impl<'a> Dialler<'a> {
    pub(super) fn new(client: &'a Client, id: JobId) -> Self {
        Self { client, id, route: None, last_error: None, failing_since: None }
    }

    pub(super) fn handle_attached(&mut self) {
        self.failing_since = None;
    }

    pub(super) fn handle_failure(&mut self, error: impl ToString) {
        self.failing_since.get_or_insert_with(tokio::time::Instant::now);
        self.last_error = Some(error.to_string());
    }

    /// `None` once every try has failed for `patience`. Waiting for an approval, or for a host, is no failure.
    pub(super) async fn dial(&mut self, patience: Duration) -> Option<Link> {
        let mut pause =
            if self.failing_since.is_some() { FIRST_RETRY_AFTER } else { Duration::ZERO };
        while self.failing_since.is_none_or(|since| since.elapsed() < patience) {
            sleep(pause).await;
            pause = (2 * pause).clamp(FIRST_RETRY_AFTER, RETRY_EVERY);
            match timeout(ANSWER_TIMEOUT, self.client.terminal_route(self.id)).await {
                Ok(Ok(route)) => self.route = Some(route),
                Ok(Err(error)) if error.code() == Some(ProblemCode::Conflict) => {
                    if self.route.is_none() {
                        self.failing_since = None;
                    }
                }
                Ok(Err(error)) => self.handle_failure(error),
                Err(_) => self.handle_failure("the master does not answer"),
            }
            let Some(TerminalRoute { peers, ticket }) = self.route.clone() else { continue };
            for peer in peers {
                let peer = peer.routed_from(&self.client.address());
                let open = async {
                    let route = peer.route.as_ref().map(|route| route.as_slice());
                    let mut link =
                        Link::dial_host(&self.client.identity(), &peer.address, route, peer.id.0)
                            .await?;
                    let hello =
                        PayloadHello::Terminal { job: self.id, ticket: ticket.clone().into() };
                    frame::write(&mut link.stream, &hello).await?;
                    anyhow::Ok(link)
                };
                match timeout(ANSWER_TIMEOUT, open).await {
                    Ok(Ok(link)) => return Some(link),
                    Ok(Err(error)) => self.handle_failure(format!("{error:#}")),
                    Err(_) => self.handle_failure(format!("{} does not answer", peer.address)),
                }
            }
        }
        None
    }
}

/// Waits for the job's one result. Fails only if the master will never give it, as to a user who has been revoked.
pub(super) async fn result_of(client: &Client, id: JobId) -> Result<Outcome, ClientError> {
    let request = EventsRequest { follow: true, output: false, ..EventsRequest::default() };
    loop {
        let follow = async {
            let mut events = client.events(id, &request).await?;
            while let Some((tagged, _)) = events.next().await? {
                if let Event::Result(result) = tagged.event {
                    return Ok(Some(result.outcome));
                }
            }
            Ok::<_, ClientError>(None)
        };
        match follow.await {
            Ok(Some(outcome)) => return Ok(outcome),
            Err(error) if !error.is_retryable() => return Err(error),
            _ => sleep(RETRY_EVERY).await,
        }
    }
}
