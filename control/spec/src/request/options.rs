//! The settings that every kind of job has: its OS user, its timeouts and the pace of its rollout.

use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RequestError;
use crate::{Amount, Pace, Pause};

const DEFAULT_WAIT_MS: u64 = 15_000;
const TEN_YEARS_SECONDS: f64 = 3650.0 * 86_400.0;

/// How a job is run, whatever its kind. A flow's options are the defaults for its steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobOptions {
    /// Offline hosts are left out, and not waited for.
    pub skip_offline: bool,
    /// The OS user on each host.
    pub run_as: Option<String>,
    /// How long to wait for an offline host.
    pub wait_seconds: Option<f64>,
    /// How long a host that has started may be out of touch.
    pub lost_after_seconds: Option<f64>,
    /// The time limit on each host. Zero is no limit.
    pub limit_seconds: Option<f64>,
    /// At most this many hosts run at once.
    pub fanout: Option<u32>,
    /// The sizes of successive waves. The last repeats.
    pub batch: Vec<Amount>,
    /// What comes between two waves.
    pub pause: Option<Pause>,
    /// No more hosts start once more than this many of the started ones are not `ok`.
    pub max_errors: Option<Amount>,
    /// The submitter's time zone, for dates in paths.
    pub utc_offset_seconds: i32,
    /// The exclusions were written for rsync's syntax. Without this, one that spared more in covey 0.1 is refused.
    pub rsync_patterns: bool,
    /// The job that this one runs again. Hosts that another retry of it has mended are left out.
    pub retry_of: Option<JobId>,
}

/// A request's timeouts, checked and with their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobTimeouts {
    /// The time limit on each host.
    pub limit_ms: Option<u64>,
    /// How long to wait for an offline host.
    pub wait_ms: u64,
    /// How long a host that has started may be out of touch.
    pub lost_after_ms: u64,
}

impl JobTimeouts {
    pub(super) const DEFAULT_LOST_AFTER_MS: u64 = 60_000;
}

impl JobOptions {
    pub(super) fn check(&self) -> Result<(), RequestError> {
        match jiff::tz::Offset::from_seconds(self.utc_offset_seconds) {
            Ok(_) => Ok(()),
            Err(_) => Err(RequestError::UtcOffset),
        }
    }

    pub(super) fn pace(&self) -> Pace {
        let Self { fanout, pause, max_errors, .. } = *self;
        Pace { fanout, batch: self.batch.clone(), pause, max_errors, fixed_waves: false }
    }

    pub(super) fn timeouts(&self, default_lost_after_ms: u64) -> Result<JobTimeouts, RequestError> {
        let limit_ms = to_ms("the limit on a task (limit_seconds)", self.limit_seconds, 0)?;
        let wait_ms = to_ms("the wait for offline hosts (wait_seconds)", self.wait_seconds, 0)?;
        // A running host reports at most a few times a second, so less than a second would lose every host.
        let lost_after_ms = to_ms(
            "the time before a host is lost (lost_after_seconds)",
            self.lost_after_seconds,
            1,
        )?;
        Ok(JobTimeouts {
            // As in clush, a limit of zero is no limit.
            limit_ms: limit_ms.filter(|&ms| ms > 0),
            wait_ms: wait_ms.unwrap_or(DEFAULT_WAIT_MS),
            lost_after_ms: lost_after_ms.unwrap_or(default_lost_after_ms),
        })
    }
}

fn to_ms(
    field: &'static str,
    seconds: Option<f64>,
    min_seconds: u32,
) -> Result<Option<u64>, RequestError> {
    let Some(seconds) = seconds else { return Ok(None) };
    if !(min_seconds.into()..=TEN_YEARS_SECONDS).contains(&seconds) {
        return Err(RequestError::TimeOutOfRange { field, min_seconds });
    }
    Ok(Some((seconds * 1000.0).round() as u64))
}
