//! Times and names as they appear in answers, alerts and the audit log.

use covey_types::Timestamp;

/// A time in RFC 3339's form, to the second.
pub fn rfc3339(time: Timestamp) -> String {
    let seconds = (time.as_ms() / 1000) as i64;
    jiff::Timestamp::from_second(seconds).unwrap_or(jiff::Timestamp::MAX).to_string()
}

/// The audit log's actor for what the master does of its own accord.
pub(crate) const THE_MASTER: &str = "the master";

/// A host as the actor of an audit record, or as the subject of an alert.
pub(crate) fn host_actor(name: &str) -> String {
    format!("host {name}")
}
