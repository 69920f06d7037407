//! A user's limit on the tasks that run at once.

use crate::error::ApiError;
use crate::jobs::{Job, Jobs};
use crate::store::UserRecord;

/// Each job that has not ended counts as many tasks as it could run at once.
pub(crate) fn check_quota(jobs: &Jobs, user: &UserRecord, new_tasks: u32) -> Result<(), ApiError> {
    let Some(most) = user.limits.max_tasks else { return Ok(()) };
    let taken = count_tasks(jobs, user);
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

/// How many more tasks the user may run at once. `None` if there is no limit.
pub(crate) fn room_in_quota(jobs: &Jobs, user: &UserRecord) -> Option<u32> {
    Some(user.limits.max_tasks?.saturating_sub(count_tasks(jobs, user)))
}

fn count_tasks(jobs: &Jobs, user: &UserRecord) -> u32 {
    jobs.of_user(&user.name).map(Job::max_tasks).sum()
}
