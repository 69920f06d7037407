//! Takes a version through its waves.

use covey_spec::Pause;
use covey_types::{MonoTime, Now};
use covey_workload::UpdatePolicy;

use crate::store::UpdateRecord;

/// How the indices stand in an update.
#[derive(Default)]
pub(super) struct Tally {
    /// Those that have not had their turn, each with whether it is serving. Those that are not go first.
    pub(super) waiting: Vec<(bool, u32)>,
    /// Of those that have had it: the ones that are not done, not proven, and not even healthy.
    pub(super) busy: u32,
    pub(super) unproven: u32,
    pub(super) unhealthy: u32,
    /// An instance of the new version keeps failing, and another host has not helped or could not be had.
    pub(super) is_hopeless: bool,
}

/// When an update last got further. Each leader starts this clock again.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    fewest_unproven: u32,
    at: MonoTime,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Look again at this time, if not before.
    Wait(Option<MonoTime>),
    BeginPause,
    OpenWave,
    Succeed,
    GiveUp,
    TimeOut,
}

pub(super) fn next_step(
    update: &UpdateRecord,
    policy: &UpdatePolicy,
    tally: &Tally,
    progress: &mut Option<Progress>,
    now: Now,
) -> Step {
    if tally.is_hopeless {
        return Step::GiveUp;
    }
    if tally.unproven > 0 {
        let earlier = progress.filter(|it| it.fewest_unproven <= tally.unproven);
        let Progress { at, .. } = *progress.insert(
            earlier.unwrap_or(Progress { fewest_unproven: tally.unproven, at: now.steady }),
        );
        let deadline = at.plus_ms(
            policy.within_ms + if tally.unhealthy > 0 { 0 } else { policy.healthy_for_ms },
        );
        return if now.steady > deadline {
            Step::TimeOut
        } else {
            Step::Wait(Some(deadline.plus_ms(1)))
        };
    }
    *progress = None;
    match (policy.pause.filter(|_| update.waves > 0 && !update.is_promoted), update.wave_ended_at) {
        _ if tally.busy > 0 => Step::Wait(None),
        _ if tally.waiting.is_empty() => Step::Succeed,
        (None, _) => Step::OpenWave,
        (Some(_), None) => Step::BeginPause,
        (Some(Pause::Confirm), Some(_)) => Step::Wait(None),
        (Some(Pause::Ms(ms)), Some(ended_at)) if now.wall < ended_at.plus_ms(ms) => {
            Step::Wait(Some(now.to_steady(ended_at.plus_ms(ms))))
        }
        (Some(Pause::Ms(_)), Some(_)) => Step::OpenWave,
    }
}

/// `count` is that of all the workload's indices.
pub(super) fn open_wave(
    update: &mut UpdateRecord,
    policy: &UpdatePolicy,
    mut waiting: Vec<(bool, u32)>,
    count: u32,
) {
    waiting.sort_unstable();
    update.wave = waiting
        .into_iter()
        .take(policy.wave_size(update.waves, count) as usize)
        .map(|(_, index)| index)
        .collect();
    (update.waves, update.wave_ended_at, update.is_promoted) = (update.waves + 1, None, false);
}

/// How many indices may be without a healthy instance because Covey has taken it down.
pub(super) fn allowed_down(
    update: Option<&UpdateRecord>,
    policy: &UpdatePolicy,
    count: u32,
) -> u32 {
    let wave = update.filter(|it| it.has_waves).map_or(u32::MAX, |it| it.waves.saturating_sub(1));
    policy.wave_size(wave, count)
}
