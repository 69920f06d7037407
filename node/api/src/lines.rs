//! Responses that are read as they come.

use bytes::{Bytes, BytesMut};
use covey_report::{Event, Tagged};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use crate::ClientError;

const MAX_LINE_BYTES: usize = 1 << 20;

/// JSON, one value a line.
pub struct Lines {
    body: Incoming,
    unread: BytesMut,
}

impl Lines {
    pub(crate) fn new(body: Incoming) -> Self {
        Self { body, unread: BytesMut::new() }
    }

    /// `None` at the end of the response. Cancel-safe.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ClientError> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                return serde_json::from_slice(&self.unread.split_to(end + 1))
                    .map(Some)
                    .map_err(ClientError::malformed);
            }
            if !self.fill().await? {
                return Ok(None);
            }
        }
    }

    /// The next part of a response that is plain bytes, and not lines.
    pub async fn next_bytes(&mut self) -> Result<Option<Bytes>, ClientError> {
        Ok(self.fill().await?.then(|| self.unread.split().freeze()))
    }

    /// Reads more of the response, and says whether there was more.
    async fn fill(&mut self) -> Result<bool, ClientError> {
        if self.unread.len() > MAX_LINE_BYTES {
            return Err(ClientError::malformed("a line is too long"));
        }
        let Some(frame) = self.body.frame().await else { return Ok(false) };
        self.unread.extend_from_slice(
            &frame.map_err(ClientError::broken)?.into_data().unwrap_or_default(),
        );
        Ok(true)
    }
}

/// A job's events.
pub struct Events {
    lines: Lines,
    /// An event whose raw bytes have not all come.
    begun: Option<Tagged>,
}

impl Events {
    pub(crate) fn new(lines: Lines) -> Self {
        Self { lines, begun: None }
    }

    /// The next event and, if it is output, its bytes, however they were sent. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<(Tagged, Bytes)>, ClientError> {
        while self.begun.is_none() {
            let Some(tagged) = self.lines.next::<Tagged>().await? else { return Ok(None) };
            self.begun = Some(tagged).filter(|it| it.event != Event::Keepalive);
        }
        let bytes = match self.begun.as_ref().map(|it| &it.event) {
            Some(Event::Output(output)) => match output.raw {
                Some(length) => {
                    while self.lines.unread.len() < length {
                        if !self.lines.fill().await? {
                            return Ok(None);
                        }
                    }
                    self.lines.unread.split_to(length).freeze()
                }
                None => output
                    .decode()
                    .ok_or_else(|| ClientError::malformed("output has no bytes"))?
                    .into(),
            },
            _ => Bytes::new(),
        };
        Ok(self.begun.take().map(|event| (event, bytes)))
    }
}
