//! One HTTP/2 connection to whichever master answers, which is opened again when it breaks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_link::{DialError, Link, first_to_answer};
use covey_pki::Identity;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::header::{HeaderValue, RETRY_AFTER};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, watch};

use crate::{ClientError, MASTERS_HEADER, Problem, ProblemCode, Profile};

const KEEPALIVE: Duration = Duration::from_secs(5);
/// How often a request is sent while it is over its user's rate limit, and the wait between tries.
const MAX_RATE_LIMITED_TRIES: u32 = 30;
const RATE_LIMITED_DELAY: Duration = Duration::from_secs(1);
/// How long a request waits for the masters to have a leader: two elections' time.
const LEADER_TIMEOUT: Duration = Duration::from_secs(6);
const LEADERLESS_DELAY: Duration = Duration::from_millis(100);
const MAX_BODY_BYTES: usize = 256 << 20;
/// HTTP/2's default of 16 KiB would cut output into four times the frames.
const MAX_FRAME_BYTES: u32 = 256 << 10;
/// Each stream's own window bounds the memory. `h2` ends a connection whose unread small frames outweigh half of this
/// one, at 256 bytes each, which a slow reader of short lines must never reach.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

pub(crate) struct Connection {
    profile: std::sync::Mutex<Profile>,
    identity: Arc<Identity>,
    /// The address of an agent to go through, in place of the profile's masters.
    via: Option<String>,
    /// The address that last answered.
    address: watch::Sender<String>,
    sender: Mutex<Option<SendRequest<Full<Bytes>>>>,
}

impl Connection {
    pub(crate) fn new(profile: &Profile, via: Option<String>) -> anyhow::Result<Self> {
        Ok(Self {
            identity: Arc::new(profile.identity()?),
            profile: profile.clone().into(),
            via,
            address: Default::default(),
            sender: Mutex::new(None),
        })
    }

    pub(crate) fn address(&self) -> String {
        self.address.borrow().clone()
    }

    pub(crate) fn identity(&self) -> Arc<Identity> {
        self.identity.clone()
    }

    /// Sends a request, and sends it again for as long as `Retry-After` says that nothing was done.
    pub(crate) async fn send(
        &self,
        request: Request<Full<Bytes>>,
    ) -> Result<Incoming, ClientError> {
        let began = Instant::now();
        let mut tries = 1;
        loop {
            let response = self.send_once(request.clone()).await?;
            if matches!(response.status(), StatusCode::OK | StatusCode::CREATED) {
                return Ok(response.into_body());
            }
            let has_retry_after = response.headers().contains_key(RETRY_AFTER);
            let problem = read_json::<Problem>(response.into_body()).await?;
            let problem = problem.with_known_code(has_retry_after);
            if has_retry_after && problem.code.is_unavailable() {
                // Another master may be able to take the request.
                *self.sender.lock().await = None;
                if began.elapsed() > LEADER_TIMEOUT {
                    return Err(ClientError::Leaderless(problem.detail));
                }
                tokio::time::sleep(LEADERLESS_DELAY).await;
            } else if has_retry_after && tries < MAX_RATE_LIMITED_TRIES {
                tokio::time::sleep(RATE_LIMITED_DELAY).await;
                tries += 1;
            } else {
                return Err(ClientError::Refused(problem));
            }
        }
    }

    async fn send_once(
        &self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, ClientError> {
        let mut sender = {
            let mut shared = self.sender.lock().await;
            let sender = match shared.take().filter(|sender| !sender.is_closed()) {
                Some(sender) => sender,
                None => self.connect().await?,
            };
            shared.insert(sender).clone()
        };
        let response = sender.send_request(request).await.map_err(ClientError::broken)?;
        if let Some(Ok(masters)) = response.headers().get(MASTERS_HEADER).map(HeaderValue::to_str) {
            let mut profile = self.profile();
            if profile.learn(masters.split(',').map(String::from)) {
                profile.write_back();
            }
        }
        Ok(response)
    }

    fn profile(&self) -> std::sync::MutexGuard<'_, Profile> {
        self.profile.lock().expect("no holder panics")
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>, ClientError> {
        let addresses =
            self.via.clone().map_or_else(|| self.profile().addresses(), |agent| vec![agent]);
        if addresses.is_empty() {
            return Err(ClientError::Malformed("the profile names no master".into()));
        }
        let dial = async |address| match Link::dial_api(&self.identity, address, self.via.is_some())
            .await
        {
            Err(DialError::Failed(_, error)) if self.via.is_some() => {
                Err(DialError::Failed(format!("the agent at {address}"), error))
            }
            dialled => Ok((dialled?, address)),
        };
        let (mut link, address) = first_to_answer(&addresses, dial).await.map_err(|error| {
            ClientError::Unreachable(match error {
                DialError::Failed(first, error) if addresses.len() > 1 => {
                    let others = Vec::from_iter(
                        addresses.iter().filter(|it| **it != first).map(String::as_str),
                    );
                    DialError::Failed(
                        first,
                        std::io::Error::other(format!("{error}; nor to {}", others.join(", "))),
                    )
                }
                error => error,
            })
        })?;
        if link.is_ahead_of(&self.identity) || self.identity.credentials().are_provisional() {
            self.renew(address).await?;
            link = dial(address).await.map_err(ClientError::Unreachable)?.0;
        }
        self.address.send_replace(address.into());
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_frame_size(MAX_FRAME_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE * 2)
            .handshake(TokioIo::new(link.stream))
            .await
            .map_err(ClientError::broken)?;
        tokio::spawn(connection);
        Ok(sender)
    }

    /// Gets a new certificate, after a change of the fleet's CA.
    async fn renew(&self, address: &str) -> Result<(), ClientError> {
        let link = Link::dial_api_to_renew(&self.identity, address, self.via.is_some()).await;
        let reply = link.map_err(ClientError::Unreachable)?.renew(&self.identity).await;
        let failed = |error| ClientError::Unreachable(DialError::Failed(address.into(), error));
        let refused = |detail: String| {
            ClientError::Refused(Problem::new(ProblemCode::Unauthenticated, detail))
        };
        let credentials = reply.map_err(failed)?.map_err(refused)?.credentials;
        let mut profile = self.profile();
        if credentials.generation != profile.credentials.generation {
            profile.credentials = credentials;
            profile.write_back();
        }
        Ok(())
    }
}

pub(crate) async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, ClientError> {
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(ClientError::broken)?;
    serde_json::from_slice(&body.to_bytes()).map_err(ClientError::malformed)
}
