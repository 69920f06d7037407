//! How a job ends, on one host and on all of them.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::StrDeserializer;
use serde::{Deserialize, Serialize};

use crate::{Change, Reason};

/// An error may quote a user's text of any length, and must still fit a message.
const MAX_ERROR_BYTES: usize = 2000;

/// How a job ended on one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that killed the task, which then has no exit code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// The kind of cause, whenever the status is not `ok`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<Reason>,
    /// The cause, whenever the status is not `ok`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Files' bytes as they came off the network: compressed or not, and with any repeats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received_bytes: Option<u64>,
    /// The part of `received_bytes` that came from other hosts, and so spared the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer_bytes: Option<u64>,
    /// What the files of a transfer that is `ok` come to, without their holes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blake3: Option<String>,
    /// Where a file or folder landed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Whether a transfer altered anything but modification times.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<bool>,
    /// What a dry run or a `verify` has found. If these are not all, or have diffs, the host's stdout has the whole
    /// list, with one change as JSON on each line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    /// How many changes there are besides those in `changes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub more_changes: Option<u64>,
    /// A pulled file grew, and arrived as it was at the start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub grew: bool,
    /// What a transfer skipped or removed, and what else its user should know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
    /// How much a command wrote, whether or not all of it was kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdout_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_bytes: Option<u64>,
}

impl Outcome {
    pub const MAX_NOTICES: usize = 64;

    pub fn ok() -> Self {
        let status = Status::Ok;
        Self {
            status,
            exit_code: Some(0),
            signal: None,
            code: None,
            error: None,
            received_bytes: None,
            peer_bytes: None,
            size_bytes: None,
            blake3: None,
            path: None,
            changed: None,
            changes: None,
            more_changes: None,
            grew: false,
            notices: Vec::new(),
            stdout_bytes: None,
            stderr_bytes: None,
        }
    }

    pub fn not_ok(status: Status, error: impl Into<String>) -> Self {
        Self { status, exit_code: None, error: Some(short_error(error.into())), ..Self::ok() }
    }

    pub fn with_code(self, code: Reason) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Gives a result that is not `ok`, and has no code, the one that its status implies.
    pub fn with_implied_code(self) -> Self {
        let implied = Reason::implied_by(self.status, self.exit_code, self.signal);
        Self { code: implied.map(|implied| self.code.unwrap_or(implied)), ..self }
    }

    /// A failure whose message has the whole chain of the error's causes.
    pub fn failed(error: impl std::fmt::Display) -> Self {
        Self::not_ok(Status::Failed, format!("{error:#}"))
    }

    pub fn cancelled() -> Self {
        Self::not_ok(Status::Cancelled, "cancelled")
    }

    pub fn timed_out(limit_ms: u64) -> Self {
        Self::not_ok(
            Status::Timeout,
            format!("not done within {}", covey_types::format_duration(limit_ms)),
        )
    }

    /// The sizes of stdout and stderr.
    pub fn output_bytes(&self) -> [u64; 2] {
        [self.stdout_bytes, self.stderr_bytes].map(Option::unwrap_or_default)
    }

    pub fn with_output_bytes(self, [stdout, stderr]: [u64; 2]) -> Self {
        Self { stdout_bytes: Some(stdout), stderr_bytes: Some(stderr), ..self }
    }

    /// Makes what a host reported fit to be stored and shown.
    pub fn sanitized(self) -> Self {
        let plain = |text: Option<String>| text.as_deref().map(plain_text);
        let unexplained = (self.status != Status::Ok).then(|| "the host gave no cause".into());
        let error = plain(self.error).or(unexplained);
        let notices =
            self.notices.iter().take(Self::MAX_NOTICES).map(|it| plain_text(it)).collect();
        let changes = self.changes.as_deref().map(Change::inline);
        Self { error, notices, changes, blake3: plain(self.blake3), path: plain(self.path), ..self }
    }
}

/// Bounds an error's length. A long one loses its middle, since its cause comes last.
pub fn short_error(mut error: String) -> String {
    if error.len() > MAX_ERROR_BYTES {
        let ends = [MAX_ERROR_BYTES / 2, error.len() - MAX_ERROR_BYTES / 2];
        let [start, end] = ends.map(|at| error.floor_char_boundary(at));
        error.replace_range(start..end, "…");
    }
    error
}

/// Bounds someone else's text, and escapes whatever a terminal would obey.
pub fn plain_text(text: &str) -> String {
    const MAX_CHARS: usize = 4096;
    let mut plain = String::new();
    for c in text.chars().take(MAX_CHARS) {
        if c.is_control() { plain.extend(c.escape_default()) } else { plain.push(c) }
    }
    plain
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Failed,
    Timeout,
    Cancelled,
    Denied,
    /// The job never started on the host, and never will.
    Unreachable,
    /// The job may have run on the host.
    Lost,
    /// The job was held back from the host.
    Skipped,
}

impl Status {
    pub const ALL: [Self; 8] = [
        Self::Ok,
        Self::Failed,
        Self::Timeout,
        Self::Cancelled,
        Self::Denied,
        Self::Unreachable,
        Self::Lost,
        Self::Skipped,
    ];

    /// The status that has this name in JSON and in host sets.
    pub fn named(name: &str) -> Option<Self> {
        Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(name)).ok()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How many hosts ended in each status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub ok: u32,
    pub failed: u32,
    pub timeout: u32,
    pub cancelled: u32,
    pub denied: u32,
    pub unreachable: u32,
    pub lost: u32,
    pub skipped: u32,
}

impl Summary {
    pub fn add(&mut self, status: Status) {
        *self.count_mut(status) += 1;
    }

    pub fn add_all(&mut self, mut other: Self) {
        for status in Status::ALL {
            let count = self.count_mut(status);
            *count = count.saturating_add(*other.count_mut(status));
        }
    }

    pub fn total(mut self) -> u32 {
        Status::ALL.into_iter().map(|status| *self.count_mut(status)).fold(0, u32::saturating_add)
    }

    /// How many hosts a retry is for.
    pub fn to_retry(self, include_lost: bool) -> u32 {
        self.total() - self.ok - if include_lost { 0 } else { self.lost }
    }

    fn count_mut(&mut self, status: Status) -> &mut u32 {
        match status {
            Status::Ok => &mut self.ok,
            Status::Failed => &mut self.failed,
            Status::Timeout => &mut self.timeout,
            Status::Cancelled => &mut self.cancelled,
            Status::Denied => &mut self.denied,
            Status::Unreachable => &mut self.unreachable,
            Status::Lost => &mut self.lost,
            Status::Skipped => &mut self.skipped,
        }
    }
}

/// The counts in words, like `31 ok, 1 lost`.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = *self;
        write!(f, "{} ok", self.ok)?;
        Status::ALL[1..].iter().try_for_each(|&status| match *counts.count_mut(status) {
            0 => Ok(()),
            count => write!(f, ", {count} {status}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_words_cannot_steer_a_terminal() {
        let outcome = Outcome::not_ok(Status::Failed, "é\x1b[2J\nweb2: ok").sanitized();
        assert_eq!(outcome.error.unwrap(), r"é\u{1b}[2J\nweb2: ok");
    }
}
