//! Requests to a master, all over one HTTP/2 connection that is opened again when it breaks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use covey_link::{DialError, Link, first_to_answer};
use covey_pki::Identity;
use covey_types::JobId;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, watch};

use crate::{
    Events, EventsRequest, JobRequest, Lines, MASTERS_HEADER, Page, Problem, ProblemCode, Profile,
    Submitted,
};

const KEEPALIVE: Duration = Duration::from_secs(5);
/// Of a request that is over its user's rate.
const MAX_TRIES: u32 = 30;
/// Two elections' time.
const LEADER_PATIENCE: Duration = Duration::from_secs(6);
const MAX_BODY_BYTES: usize = 256 << 20;
/// HTTP/2's default of 16 KiB would cut output into four times the frames.
const MAX_FRAME_BYTES: u32 = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The request was never sent.
    #[error("no master can be reached: {0}")]
    Unreachable(DialError),
    /// The request was not carried out.
    #[error("{0}")]
    Leaderless(String),
    /// The request may or may not have taken effect.
    #[error("lost the master: {0}")]
    Broken(String),
    #[error(transparent)]
    Refused(Problem),
    #[error("{0}")]
    Malformed(String),
}

impl ClientError {
    /// Whether the same request might succeed later.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Leaderless(_) | Self::Broken(_) => true,
            Self::Refused(problem) => problem.status == 503,
            Self::Malformed(_) => false,
        }
    }

    pub(crate) fn broken(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        let causes = std::iter::successors(Some(&*error as &dyn std::error::Error), |e| e.source());
        Self::Broken(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

pub struct Client {
    profile: std::sync::Mutex<Profile>,
    identity: Arc<Identity>,
    via: Option<String>,
    address: watch::Sender<String>,
    connection: Mutex<Option<SendRequest<Full<Bytes>>>>,
}

impl Client {
    /// With `via`, it goes through the agent at that address, and not to the profile's masters.
    pub fn new(profile: &Profile, via: Option<String>) -> anyhow::Result<Self> {
        let (identity, profile) = (Arc::new(profile.identity()?), profile.clone().into());
        Ok(Self {
            profile,
            identity,
            via,
            address: Default::default(),
            connection: Mutex::new(None),
        })
    }

    /// The address that last answered, at which routes to other zones start.
    pub fn address(&self) -> String {
        self.address.borrow().clone()
    }

    pub fn identity(&self) -> Arc<Identity> {
        self.identity.clone()
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ClientError> {
        parse(self.send(request(Method::GET, path, None::<&()>)?).await?).await
    }

    /// All the pages of a list.
    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, ClientError> {
        let mut page: Page<T> = self.get(path).await?;
        let mut items = std::mem::take(&mut page.items);
        while let Some(next) = page.next {
            let after = String::from_iter(next.bytes().map(|byte| format!("%{byte:02x}")));
            page = self.get(&format!("{path}?after={after}")).await?;
            items.append(&mut page.items);
        }
        Ok(items)
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, ClientError> {
        parse(self.send(request(Method::POST, path, Some(body))?).await?).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T, ClientError> {
        parse(self.send(request(Method::DELETE, path, None::<&()>)?).await?).await
    }

    /// Submits a job. A repeat with the same `key` gives the same job.
    pub async fn submit(&self, job: &JobRequest, key: &str) -> Result<Submitted, ClientError> {
        let mut request = request(Method::POST, "/v1/jobs", Some(&job.to_json()))?;
        let bad_key =
            |_| ClientError::Malformed("an idempotency key cannot hold control characters".into());
        request
            .headers_mut()
            .insert("idempotency-key", HeaderValue::from_str(key).map_err(bad_key)?);
        parse(self.send(request).await?).await
    }

    /// Opens a response of JSON lines.
    pub async fn lines(&self, path: &str) -> Result<Lines, ClientError> {
        let body = self.send(request(Method::GET, path, None::<&()>)?).await?;
        Ok(Lines::new(body))
    }

    pub async fn post_for_lines(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<Lines, ClientError> {
        self.send(request(Method::POST, path, Some(body))?).await.map(Lines::new)
    }

    pub async fn events(&self, id: JobId, which: &EventsRequest) -> Result<Events, ClientError> {
        self.post_for_lines(&format!("/v1/jobs/{id}/events"), which).await.map(Events::new)
    }

    /// Posts bytes as they are.
    pub async fn upload<T: DeserializeOwned>(
        &self,
        path: &str,
        bytes: Bytes,
    ) -> Result<T, ClientError> {
        let mut request = request(Method::POST, path, None::<&()>)?.map(|_| Full::new(bytes));
        request
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        parse(self.send(request).await?).await
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Result<Incoming, ClientError> {
        let (began, mut tries) = (Instant::now(), 1);
        loop {
            let mut sender = {
                let mut connection = self.connection.lock().await;
                let sender = match connection.take().filter(|sender| !sender.is_closed()) {
                    Some(sender) => sender,
                    None => self.connect().await?,
                };
                connection.insert(sender).clone()
            };
            let response =
                sender.send_request(request.clone()).await.map_err(ClientError::broken)?;
            if let Some(Ok(masters)) =
                response.headers().get(MASTERS_HEADER).map(HeaderValue::to_str)
            {
                let mut profile = self.profile();
                profile.learn(masters.split(',').map(String::from)).then(|| profile.keep());
            }
            match (response.status().as_u16(), response.headers().contains_key("retry-after")) {
                (429, true) if tries < MAX_TRIES => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    tries += 1;
                }
                (503, true) => {
                    *self.connection.lock().await = None;
                    let Problem { detail, .. } = parse(response.into_body()).await?;
                    if began.elapsed() > LEADER_PATIENCE {
                        return Err(ClientError::Leaderless(detail));
                    }
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                (200 | 201, _) => return Ok(response.into_body()),
                _ => return Err(ClientError::Refused(parse(response.into_body()).await?)),
            }
        }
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
            .keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE * 2)
            .handshake(TokioIo::new(link.stream))
            .await
            .map_err(ClientError::broken)?;
        tokio::spawn(connection);
        Ok(sender)
    }

    /// Follows a change of the fleet's CA.
    async fn renew(&self, address: &str) -> Result<(), ClientError> {
        let link = Link::dial_api_to_renew(&self.identity, address, self.via.is_some()).await;
        let reply = link.map_err(ClientError::Unreachable)?.renew(&self.identity).await;
        let failed = |error| ClientError::Unreachable(DialError::Failed(address.into(), error));
        let refused = |detail: String| {
            ClientError::Refused(Problem::new(ProblemCode::Unauthenticated, detail))
        };
        let (credentials, mut profile) =
            (reply.map_err(failed)?.map_err(refused)?.credentials, self.profile());
        if credentials.generation != profile.credentials.generation {
            profile.credentials = credentials;
            profile.keep();
        }
        Ok(())
    }
}

fn request(
    method: Method,
    path: &str,
    body: Option<&impl Serialize>,
) -> Result<Request<Full<Bytes>>, ClientError> {
    let body = body.map(serde_json::to_vec).transpose().map_err(malformed)?.unwrap_or_default();
    let builder = Request::builder().method(method).uri(format!("https://covey{path}"));
    builder.header(CONTENT_TYPE, "application/json").body(body.into()).map_err(malformed)
}

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T, ClientError> {
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(ClientError::broken)?;
    serde_json::from_slice(&body.to_bytes()).map_err(malformed)
}

pub(crate) fn malformed(error: impl std::fmt::Display) -> ClientError {
    ClientError::Malformed(format!("malformed API message: {error}"))
}
