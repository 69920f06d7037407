//! Errors as RFC 9457 problem documents.

use axum::Json;
use axum::http::header::{
    CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use covey_api::Problem;
use covey_master_core::ApiError;
use covey_report::ProblemCode;
use covey_spec::RequestError;
use covey_types::JobId;

use crate::store::StoreError;

pub(super) const PROBLEM_JSON: &str = "application/problem+json";
const MAX_REJECTION_BYTES: usize = 64 << 10;

/// An [`ApiError`] that a handler can return. The error is also put among its response's extensions.
#[derive(Debug)]
pub(crate) struct HttpError(ApiError);

impl From<ApiError> for HttpError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl From<StoreError> for HttpError {
    fn from(error: StoreError) -> Self {
        Self(error.into())
    }
}

impl From<RequestError> for HttpError {
    fn from(error: RequestError) -> Self {
        Self(error.into())
    }
}

impl From<anyhow::Error> for HttpError {
    fn from(error: anyhow::Error) -> Self {
        Self(ApiError::internal(error))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let Self(error) = self;
        let status =
            StatusCode::from_u16(error.code().status()).expect("every code has a valid status");
        let mut response = problem(status, error.code(), error.message().into(), error.pending());
        let headers = response.headers_mut();
        match error.code() {
            ProblemCode::Unauthenticated => {
                _ = headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
            }
            ProblemCode::RateLimited => {
                _ = headers.insert(RETRY_AFTER, HeaderValue::from_static("1"))
            }
            _ => {}
        }
        response.extensions_mut().insert(error);
        response
    }
}

/// Answers with this error, and closes the connection. `Retry-After` tells a client that nothing was done.
pub(super) fn try_again(error: ApiError) -> Response {
    ([(RETRY_AFTER, "1"), (CONNECTION, "close")], HttpError(error)).into_response()
}

/// Rewrites axum's own rejections, which are plain text, as problem documents.
pub(super) async fn as_problem(mut response: Response) -> Response {
    let status = response.status();
    let is_problem = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == PROBLEM_JSON);
    if !status.is_success() && !is_problem {
        let text = axum::body::to_bytes(response.into_body(), MAX_REJECTION_BYTES)
            .await
            .unwrap_or_default();
        let detail = if text.is_empty() {
            status.to_string()
        } else {
            String::from_utf8_lossy(&text).into()
        };
        response = problem(status, ProblemCode::implied_by(status.as_u16(), false), detail, None);
    }
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn problem(
    status: StatusCode,
    code: ProblemCode,
    detail: String,
    pending: Option<JobId>,
) -> Response {
    let title = status.canonical_reason().unwrap_or_default().into();
    let body = Problem { status: status.as_u16(), code, title, detail, pending };
    (status, [(CONTENT_TYPE, PROBLEM_JSON)], Json(body)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(response: Response) -> Problem {
        let body =
            axum::body::to_bytes(as_problem(response).await.into_body(), usize::MAX).await.unwrap();
        serde_json::from_slice(&body).unwrap()
    }

    #[tokio::test]
    async fn every_problem_has_its_code_and_a_masked_reason_stays_out_of_it() {
        let masked = ApiError::new(ProblemCode::UnknownHost, "there is no host db1")
            .masking("no rights on db1");
        let problem = read(HttpError(masked).into_response()).await;
        assert_eq!((problem.status, problem.code), (400, ProblemCode::UnknownHost));
        assert_eq!(problem.detail, "there is no host db1");

        let problem = read(StatusCode::METHOD_NOT_ALLOWED.into_response()).await;
        assert_eq!((problem.status, problem.code), (405, ProblemCode::MethodNotAllowed));
    }
}
