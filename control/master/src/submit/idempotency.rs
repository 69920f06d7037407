//! Idempotency keys: a submission that is repeated with the same key gives the first job.

use std::collections::BTreeMap;

use covey_api_types::Submitted;
use covey_report::ProblemCode;
use covey_spec::JobRequest;

use crate::api::Caller;
use crate::context::{Context, Event};
use crate::defect::Defect;
use crate::error::ApiError;
use crate::store::{ReadTables, SUBMISSIONS, Submission};

/// The submissions that the store does not have yet.
#[derive(Default)]
pub(crate) struct Submissions(BTreeMap<[u8; 32], Submission>);

impl Submissions {
    /// Each user has keys of their own.
    pub(crate) fn key(caller: &Caller, idempotency_key: &[u8]) -> blake3::Hash {
        blake3::hash(&[caller.name().as_bytes(), b"\0", idempotency_key].concat())
    }

    /// Returns the answer that the first use of this key got, if there was one.
    pub(crate) fn find(
        &self,
        cx: &Context,
        key: blake3::Hash,
        request: &JobRequest,
    ) -> Result<Option<Submitted>, ApiError> {
        if cx.defect.is(Defect::ForgetsIdempotencyKeys) {
            return Ok(None);
        }
        let first = match self.0.get(key.as_bytes()) {
            Some(staged) => Some(staged.clone()),
            None => cx.store.get(SUBMISSIONS, key)?,
        };
        let Some(Submission { request_hash, answer }) = first else { return Ok(None) };
        if request.idempotency_hash() != *request_hash {
            return Err(ApiError::new(
                ProblemCode::IdempotencyConflict,
                "that idempotency key was used for a different job",
            ));
        }
        Ok(Some(answer.into()))
    }

    pub(crate) fn record(
        &mut self,
        cx: &mut Context,
        key: blake3::Hash,
        request: &JobRequest,
        answer: Submitted,
    ) {
        let submission = Submission {
            request_hash: (*request.idempotency_hash().as_bytes()).into(),
            answer: answer.into(),
        };
        cx.stage(SUBMISSIONS.put(key, &submission));
        cx.emit_after_commit(Event::SubmissionStored(key));
        self.0.insert(key.into(), submission);
    }

    pub(crate) fn handle_stored(&mut self, key: blake3::Hash) {
        self.0.remove(key.as_bytes());
    }
}
