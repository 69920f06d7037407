//! Keeps a slow transfer from putting an old version back over that of a later job.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use covey_job::JobId;

/// Of the jobs that have committed to a place: the latest, and the latest that replaced all of it.
#[derive(Default)]
struct Committed {
    any: Option<JobId>,
    whole: Option<JobId>,
}

/// The places that this process has a transfer open for.
static PLACES: Mutex<BTreeMap<PathBuf, Weak<Mutex<Committed>>>> = Mutex::new(BTreeMap::new());

pub(super) struct Turn {
    job: JobId,
    /// It leaves nothing of what was there. Two jobs that only add to a folder are no rivals.
    is_whole: bool,
    place: Arc<Mutex<Committed>>,
}

impl Turn {
    pub(super) fn new(real_path: PathBuf, job: JobId, is_whole: bool) -> Self {
        let mut places = PLACES.lock().expect("no holder panics");
        places.retain(|_, place| place.strong_count() > 0);
        let known = places.entry(real_path).or_default();
        let place = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&place);
        Self { job, is_whole, place }
    }

    /// Commits to one place go one at a time. Gives the later job instead, if one has come first.
    pub(super) fn take<T, E>(
        &self,
        commit: impl FnOnce() -> Result<T, E>,
    ) -> Result<Result<T, E>, JobId> {
        let mut done = self.place.lock().expect("no holder panics");
        let rival = if self.is_whole { done.any } else { done.whole };
        if let Some(later) = rival.filter(|&rival| rival > self.job) {
            return Err(later);
        }
        Ok(commit().inspect(|_| {
            done.any = done.any.max(Some(self.job));
            done.whole = done.whole.max(self.is_whole.then_some(self.job));
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_job_yields_to_a_later_one_unless_both_only_add() {
        for (first_is_whole, second_is_whole, second_ends, expected) in [
            (true, false, Ok(()), Err(JobId(2))),
            (false, true, Ok(()), Err(JobId(2))),
            (false, false, Ok(()), Ok(Ok(()))),
            (true, true, Err(()), Ok(Ok(()))),
        ] {
            let first = Turn::new("/a".into(), JobId(1), first_is_whole);
            let second = Turn::new("/a".into(), JobId(2), second_is_whole).take(|| second_ends);
            assert_eq!((second, first.take(|| Ok::<_, ()>(()))), (Ok(second_ends), expected));
        }
    }
}
