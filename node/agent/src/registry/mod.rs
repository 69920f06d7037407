//! The pull side of the OCI distribution API, for this host's container runtime. The images come from the swarm.

mod lookups;
mod request;

use std::convert::Infallible;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use covey_link::Listener;
use covey_spec::{ArtifactReference, oci};
use covey_transfer::{ArtifactStore, Lease};
use covey_wire::{FromStore, ImageFile, ToStore};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};

pub(crate) use self::lookups::Lookups;
use self::request::{Resource, Unsatisfiable, parse_range};

/// Each may hold a thread, which waits for the swarm.
const MAX_CONNECTIONS: usize = 128;
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// An image is held this long after each read, or one that is larger than the cache would be fetched again for each layer.
const HOLD_FOR: Duration = Duration::from_secs(60);
const READ_BYTES: u64 = 256 << 10;
/// That of a SHA-512 digest.
const MAX_REFERENCE_BYTES: usize = 135;

type Body = BoxBody<Bytes, io::Error>;

/// An error as the distribution API gives it.
struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
}

#[derive(Clone)]
struct Registry {
    store: ArtifactStore,
    lookups: Lookups,
}

pub(crate) async fn serve(listener: Listener, store: ArtifactStore, lookups: Lookups) {
    let (registry, slots) =
        (Registry { store, lookups }, Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let ((socket, _), registry) = (listener.accept().await, registry.clone());
        let service = service_fn(move |request| {
            let registry = registry.clone();
            async move {
                Ok::<_, Infallible>(
                    registry.answer(request).await.unwrap_or_else(Refusal::into_response),
                )
            }
        });
        tokio::spawn(async move {
            let _slot = slot;
            _ = Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_LIMIT)
                .serve_connection(TokioIo::new(socket), service)
                .await;
        });
    }
}

impl Registry {
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let message =
                "this registry only serves pulls; publish with `covey artifact put`".into();
            return Err(Refusal {
                status: StatusCode::METHOD_NOT_ALLOWED,
                code: "UNSUPPORTED",
                message,
            });
        }
        match Resource::parse(request.uri().path())
            .ok_or_else(|| Refusal::missing("NAME_UNKNOWN"))?
        {
            Resource::Base => Ok(json_response(StatusCode::OK, &json!({}))),
            Resource::Tags { name } => match self
                .ask(name, |request| FromStore::ListImages { request, name: name.into() })
                .await?
            {
                ToStore::Images { labels, .. } if !labels.is_empty() => {
                    Ok(json_response(StatusCode::OK, &json!({"name": name, "tags": labels})))
                }
                _ => Err(Refusal::missing("NAME_UNKNOWN")),
            },
            Resource::Manifest { name, reference } => {
                let file = self.find(name, reference).await?.filter(|it| it.media_type.is_some());
                self.send(&request, file.ok_or_else(|| Refusal::missing("MANIFEST_UNKNOWN"))?).await
            }
            Resource::Blob { name, digest } => {
                let file = self
                    .find(name, digest)
                    .await?
                    .ok_or_else(|| Refusal::missing("BLOB_UNKNOWN"))?;
                self.send(&request, ImageFile { media_type: None, ..file }).await
            }
        }
    }

    async fn ask(
        &self,
        name: &str,
        question: impl FnOnce(u64) -> FromStore,
    ) -> Result<ToStore, Refusal> {
        name.parse::<ArtifactReference>()
            .ok()
            .filter(|it| it.name == name)
            .ok_or_else(|| Refusal::missing("NAME_UNKNOWN"))?;
        self.lookups
            .ask(question)
            .await
            .ok_or_else(|| Refusal::unavailable("the master does not answer"))
    }

    async fn find(&self, name: &str, reference: &str) -> Result<Option<ImageFile>, Refusal> {
        if reference.len() > MAX_REFERENCE_BYTES {
            return Ok(None);
        }
        let answer = self
            .ask(name, |request| FromStore::FindImage {
                request,
                name: name.into(),
                reference: reference.into(),
            })
            .await?;
        Ok(if let ToStore::Image { file, .. } = answer { file } else { None })
    }

    async fn send(
        &self,
        request: &Request<Incoming>,
        file: ImageFile,
    ) -> Result<Response<Body>, Refusal> {
        let size_bytes = file.size_bytes;
        let head = Response::builder()
            .header("docker-content-digest", &file.digest)
            .header(CONTENT_TYPE, file.media_type.as_deref().unwrap_or("application/octet-stream"))
            .header(ACCEPT_RANGES, "bytes");
        let (head, range) = match request
            .headers()
            .get(RANGE)
            .and_then(|it| parse_range(it.to_str().ok()?, size_bytes))
        {
            None => (head, 0..size_bytes),
            Some(Ok(range)) => {
                let extent = format!("bytes {}-{}/{size_bytes}", range.start, range.end - 1);
                (head.status(StatusCode::PARTIAL_CONTENT).header(CONTENT_RANGE, extent), range)
            }
            Some(Err(Unsatisfiable)) => (
                head.status(StatusCode::RANGE_NOT_SATISFIABLE)
                    .header(CONTENT_RANGE, format!("bytes */{size_bytes}")),
                0..0,
            ),
        };
        let head = head.header(CONTENT_LENGTH, range.end - range.start);
        let body = if request.method() == Method::HEAD || range.is_empty() {
            Body::default()
        } else {
            self.read(file, range).await?
        };
        head.body(body).map_err(Refusal::unavailable)
    }

    /// Waits for the first bytes, so that a fetch which fails gives an error and not an empty body.
    async fn read(&self, file: ImageFile, range: Range<u64>) -> Result<Body, Refusal> {
        // The fetch must go on between the runtime's requests.
        self.store.handle(ToStore::Cache { content: file.content.clone() });
        let (store, (sender, mut parts)) = (self.store.clone(), mpsc::channel(2));
        let reading = tokio::task::spawn_blocking(move || {
            let send = |bytes| sender.blocking_send(Ok(bytes)).is_ok();
            let read = |lease| read_blob(&lease, &file, range, send).map(|()| lease);
            let report = |error: anyhow::Error| {
                sender.blocking_send(Err(io::Error::other(format!("{error:#}"))))
            };
            store.lease(&file.content).and_then(read).map_err(report).ok()
        });
        tokio::spawn(async move {
            if let Ok(Some(_lease)) = reading.await {
                tokio::time::sleep(HOLD_FOR).await;
            }
        });
        let mut first = parts.recv().await.transpose().map_err(Refusal::unavailable)?;
        let all = futures_util::stream::poll_fn(move |task| match first.take() {
            Some(bytes) => Some(Ok(Frame::data(bytes))).into(),
            None => parts.poll_recv(task).map_ok(Frame::data),
        });
        Ok(StreamBody::new(all).boxed())
    }
}

/// `send` returns false once the client has gone.
fn read_blob(
    lease: &Lease,
    file: &ImageFile,
    range: Range<u64>,
    send: impl Fn(Bytes) -> bool,
) -> anyhow::Result<()> {
    let mut reader = lease.reader()?;
    let entry =
        reader.find_file(&oci::blob_path(&file.digest)?).context("the artifact lacks that blob")?;
    let mut blob = reader.file_range(entry, range);
    loop {
        let mut bytes = Vec::with_capacity(READ_BYTES as usize);
        if blob.by_ref().take(READ_BYTES).read_to_end(&mut bytes)? == 0 || !send(bytes.into()) {
            return Ok(());
        }
    }
}

impl Refusal {
    fn missing(code: &'static str) -> Self {
        Self {
            status: StatusCode::NOT_FOUND,
            code,
            message: "no artifact that is shared with this host has it".into(),
        }
    }

    fn unavailable(cause: impl ToString) -> Self {
        Self {
            status: StatusCode::SERVICE_UNAVAILABLE,
            code: "UNAVAILABLE",
            message: cause.to_string(),
        }
    }

    fn into_response(self) -> Response<Body> {
        json_response(
            self.status,
            &json!({"errors": [{"code": self.code, "message": self.message}]}),
        )
    }
}

fn json_response(status: StatusCode, value: &serde_json::Value) -> Response<Body> {
    let head = Response::builder()
        .status(status)
        .header(CONTENT_TYPE, "application/json")
        .header("docker-distribution-api-version", "registry/2.0");
    head.body(Full::from(value.to_string()).map_err(|never| match never {}).boxed())
        .expect("its headers are constants")
}

/// Returns whether the text is a valid path or `Range` header.
#[cfg(feature = "fuzzing")]
pub fn fuzz(text: &str) -> bool {
    const SIZE_BYTES: u64 = 1000;
    let range = request::parse_range(text, SIZE_BYTES);
    if let Some(Ok(range)) = &range {
        assert!(range.start < range.end && range.end <= SIZE_BYTES);
    }
    range.is_some() || request::Resource::parse(text).is_some()
}
