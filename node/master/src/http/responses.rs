//! The kinds of response that are not one JSON value with a 200. Each describes itself for the OpenAPI document.

use std::convert::Infallible;
use std::marker::PhantomData;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use schemars::JsonSchema;
use serde::Serialize;

use super::openapi::{HandlerOutput, Operation};
use crate::follow::append_line;
use crate::store::{Database, FileId, read_file};

pub(crate) const JSON: &str = "application/json";
pub(crate) const OCTETS: &str = "application/octet-stream";
const LINES_PER_FRAME: usize = 256;
const JSON_LINES: &str = "application/x-ndjson";

pub(crate) struct Created<T>(pub(super) T);

/// The answer to a submission: a new job, or what a dry run has found.
pub(crate) struct Started(pub(super) covey_api::Submitted);

/// The answer to a change that may need a second person. `T` is its type in the OpenAPI document.
pub(crate) struct Changed<T>(serde_json::Value, PhantomData<T>);

impl<T> Changed<T> {
    pub(crate) fn new(answer: serde_json::Value) -> Self {
        Self(answer, PhantomData)
    }
}

/// A stream of JSON values, one on each line.
pub(crate) struct Lines<T> {
    body: Body,
    content_type: &'static str,
    item: PhantomData<T>,
}

pub(crate) struct Download(pub(super) Body);

pub(crate) struct Scrape(pub(super) String);

impl<T: Serialize + Send + 'static> Lines<T> {
    pub(crate) fn of(values: impl Stream<Item = T> + Send + 'static) -> Self {
        let body = values.ready_chunks(LINES_PER_FRAME).map(|values| {
            let mut lines = Vec::new();
            values.iter().for_each(|value| append_line(&mut lines, value));
            Ok::<_, Infallible>(lines)
        });
        Self::encoded(Body::from_stream(body))
    }

    pub(crate) fn encoded(body: Body) -> Self {
        Self { body, content_type: JSON_LINES, item: PhantomData }
    }

    /// Bytes that are not JSON follow some of the lines in `body`.
    pub(crate) fn with_raw_output(body: Body) -> Self {
        Self { body, content_type: OCTETS, item: PhantomData }
    }
}

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl<T: JsonSchema> HandlerOutput for Created<T> {
    fn describe(operation: &mut Operation) {
        operation.gives::<T>("201", JSON, "It has been made.");
    }
}

impl IntoResponse for Started {
    fn into_response(self) -> Response {
        let status = if self.0.id.is_some() { StatusCode::CREATED } else { StatusCode::OK };
        (status, Json(self.0)).into_response()
    }
}

impl HandlerOutput for Started {
    fn describe(operation: &mut Operation) {
        operation.gives::<covey_api::Submitted>("200", JSON, "What a dry run has found.");
        operation.gives::<covey_api::Submitted>("201", JSON, "The job is durable.");
    }
}

impl<T> IntoResponse for Changed<T> {
    fn into_response(self) -> Response {
        Json(self.0).into_response()
    }
}

impl<T: JsonSchema> HandlerOutput for Changed<T> {
    fn describe(operation: &mut Operation) {
        operation.gives::<T>("200", JSON, "The change is made.");
        operation.gives::<covey_api::Problem>(
            "202",
            super::error::PROBLEM_JSON,
            "It waits for a second person, under the id in `pending`.",
        );
    }
}

impl<T> IntoResponse for Lines<T> {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, self.content_type)], self.body).into_response()
    }
}

impl<T: JsonSchema> HandlerOutput for Lines<T> {
    fn describe(operation: &mut Operation) {
        operation.gives::<T>("200", JSON_LINES, "One such value a line, as they come.");
        if T::schema_name() == covey_report::Tagged::schema_name() {
            operation.gives_bytes(
                OCTETS,
                "One such value a line. With `raw`, output's bytes follow their line.",
            );
        }
    }
}

impl IntoResponse for Download {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, OCTETS), (CONTENT_DISPOSITION, "attachment")], self.0).into_response()
    }
}

impl HandlerOutput for Download {
    fn describe(operation: &mut Operation) {
        operation.gives_bytes(OCTETS, "Its bytes.");
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, covey_metrics::MEDIA_TYPE)], self.0).into_response()
    }
}

impl HandlerOutput for Scrape {
    fn describe(operation: &mut Operation) {
        operation.gives_bytes("text/plain", "Prometheus's text format.");
    }
}

const DOWNLOAD_BYTES: usize = 256 << 10;

impl Download {
    /// A script or an input.
    pub(crate) fn of_stored(store: Database, file: FileId, size_bytes: u64) -> Self {
        let read = move |offset| {
            tokio::task::block_in_place(|| read_file(&store, file, offset, DOWNLOAD_BYTES))
        };
        Self(Body::from_stream(futures_util::stream::iter(
            (0..size_bytes).step_by(DOWNLOAD_BYTES).map(read),
        )))
    }
}
