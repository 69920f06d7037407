//! A user's limit on the tasks that run at once.

use crate::error::ApiError;
use crate::jobs::{Job, Jobs};
use crate::store::UserRecord;

/// Each job that has not ended counts as many tasks as it could run at once.
pub(crate) fn check_quota(jobs: &Jobs, user: &UserRecord, new_tasks: u32) -> Result<(), ApiError> {
    let Some(most) = user.limits.max_tasks else { return Ok(()) };
    let taken: u32 = jobs.of_user(&user.name).map(Job::max_tasks).sum();
    let advice = match most.saturating_sub(taken) {
        room if new_tasks <= room => return Ok(()),
        0 => "wait for a job to end".into(),
        room => format!("give -f {room}"),
    };
    let unit = if most == 1 { "host" } else { "hosts" };
    Err(ApiError::over_quota(format!(
        "{} may run on {most} {unit} at once, and this would make {}; {advice}",
        user.name,
        taken + new_tasks
    )))
}
