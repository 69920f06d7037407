//! The kinds of answer that are not one JSON value with a 200. Each says what it is in the OpenAPI document.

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

use super::openapi::{Operation, Output};
use crate::follow::append_line;

pub(super) const JSON: &str = "application/json";
pub(super) const OCTETS: &str = "application/octet-stream";
const JSON_LINES: &str = "application/x-ndjson";

pub(super) struct Created<T>(pub(super) T);

/// A job, or what a dry run makes of it.
pub(super) struct Started(pub(super) covey_api::Submitted);

/// What a change gives, unless it waits for a second person.
pub(super) struct Changed<T>(pub(super) serde_json::Value, pub(super) PhantomData<T>);

/// A value a line, as they come.
pub(super) struct Lines<T> {
    body: Body,
    /// Bytes that are no JSON follow some lines.
    is_raw: bool,
    item: PhantomData<T>,
}

pub(super) struct Download(pub(super) Body);

pub(super) struct Scrape(pub(super) String);

impl<T: Serialize> Lines<T> {
    pub(super) fn of(values: impl Stream<Item = T> + Send + 'static) -> Self {
        let body = values.map(|value| {
            let mut line = Vec::new();
            append_line(&mut line, &value);
            Ok::<_, Infallible>(line)
        });
        Self::encoded(Body::from_stream(body), false)
    }

    pub(super) fn encoded(body: Body, is_raw: bool) -> Self {
        Self { body, is_raw, item: PhantomData }
    }
}

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl<T: JsonSchema> Output for Created<T> {
    fn describe(operation: &mut Operation) {
        operation.gives::<T>("201", JSON, "It has been made.");
    }
}

impl IntoResponse for Started {
    fn into_response(self) -> Response {
        (if self.0.id.is_some() { StatusCode::CREATED } else { StatusCode::OK }, Json(self.0))
            .into_response()
    }
}

impl Output for Started {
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

impl<T: JsonSchema> Output for Changed<T> {
    fn describe(operation: &mut Operation) {
        operation.gives::<T>("200", JSON, "The change is made.");
        operation.gives::<covey_api::Problem>(
            "202",
            super::PROBLEM,
            "It waits for a second person, under the id in `pending`.",
        );
    }
}

impl<T> IntoResponse for Lines<T> {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, if self.is_raw { OCTETS } else { JSON_LINES })], self.body).into_response()
    }
}

impl<T: JsonSchema> Output for Lines<T> {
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

impl Output for Download {
    fn describe(operation: &mut Operation) {
        operation.gives_bytes(OCTETS, "Its bytes.");
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, covey_metrics::MEDIA_TYPE)], self.0).into_response()
    }
}

impl Output for Scrape {
    fn describe(operation: &mut Operation) {
        operation.gives_bytes("text/plain", "Prometheus's text format.");
    }
}
