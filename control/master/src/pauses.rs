//! Names the pause that a job or a flow is in, so that a request to continue passes that pause and no later one.

use covey_types::{JobId, cbor};

use crate::error::ApiError;
use crate::flows::LiveFlow;
use crate::subsystems::Subsystems;

const NAME_DIGITS: usize = 8;

/// A flow also counts as paused while one of its steps is. The name changes whenever another step comes to a pause, and
/// is the same under a new leader.
pub(crate) fn name_of(state: &Subsystems, id: JobId) -> Option<String> {
    let of_flow = state.flows.get(id).filter(|flow| flow.is_paused()).map(LiveFlow::pauses);
    let of_jobs = Vec::from_iter(state.jobs.within(id).filter_map(|job| {
        let record = job.record();
        Some((record.id, record.is_suspended, job.rollout().paused()?.started))
    }));
    (of_flow.is_some() || !of_jobs.is_empty())
        .then(|| blake3::hash(&cbor::encode(&(of_flow, of_jobs))).to_hex()[..NAME_DIGITS].into())
}

/// Checks that a request to continue is for the pause that the job is in. One that names none is for the job's first.
pub(crate) fn check_answer(
    state: &Subsystems,
    id: JobId,
    answered: Option<&str>,
) -> Result<(), ApiError> {
    let current = name_of(state, id).ok_or_else(|| not_paused(id))?;
    let was_continued = match state.flows.get(id) {
        Some(flow) => flow.record().was_continued,
        None => state.jobs.get(id).is_some_and(|job| job.record().was_continued),
    };
    match answered {
        Some(name) if name != current => Err(ApiError::conflict(format!(
            "job {id} has gone on from the pause {name}, and now waits at the pause {current}"
        ))),
        None if was_continued => Err(ApiError::conflict(format!(
            "job {id} has been continued before, so name the pause that you answer: pause={current}"
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn not_paused(id: JobId) -> ApiError {
    ApiError::conflict(format!("job {id} is not paused"))
}
