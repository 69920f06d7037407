//! The limits on what is said of a host, by itself or in labels, and which of its facts are stored.

use std::collections::BTreeMap;

use covey_hosts::check_name;
use covey_wire::{Contact, Hello};

use crate::error::ApiError;

const MAX_FACTS: usize = 64;

/// The facts that are stored with a host, so that a host which is offline still has them.
const LASTING_FACTS: [&str; 8] =
    ["os", "distro", "arch", "kernel", "cpus", "memory_mb", "disk_mb", "addresses"];
/// An old value of these facts would be worse than none.
const CHANGING_FACTS: [&str; 6] = [
    covey_workload::Offer::FACT,
    covey_workload::Offer::NO_SANDBOX_FACT,
    "load",
    "memory_free_mb",
    "disk_free_mb",
    "clock_skew_seconds",
];

pub(super) type Facts = BTreeMap<String, String>;

/// What a host says of itself is kept and shown, so it must be small, and be text. The error is for the host.
pub(crate) fn check_claims(contact: &Contact, facts: &Facts) -> Result<(), String> {
    covey_hosts::with_port(&contact.address, 0).map_err(|error| error.to_string())?;
    let is_small = facts.len() <= MAX_FACTS && contact.ips.len() <= Contact::MAX_IPS;
    let mut texts = facts
        .keys()
        .chain(facts.values())
        .chain(&contact.ips)
        .chain([&contact.version, &contact.address]);
    if !is_small || !texts.all(|text| Hello::is_plain(text)) {
        return Err("its facts are too large, or are not text".into());
    }
    Ok(())
}

pub(crate) fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), ApiError> {
    for (key, value) in labels {
        check_name("label key", key).map_err(ApiError::invalid)?;
        if matches!(key.as_str(), "zone" | "job" | "step") {
            return Err(ApiError::invalid(format!(
                "`{key}` cannot be a label: @{key}: has its own meaning in a set"
            )));
        }
        if !Hello::is_plain(value) {
            return Err(ApiError::invalid(format!(
                "the label {key} must be at most {} bytes, with no control characters",
                Hello::MAX_TEXT_BYTES
            )));
        }
    }
    Ok(())
}

/// Whether a filter like `load<2` tests a fact that a new leader has only from hosts that have reconnected.
pub(crate) fn is_changing_fact(filter: &str) -> bool {
    let key = filter.split(['=', '!', '<', '>']).next().unwrap_or_default();
    CHANGING_FACTS.contains(&key.trim())
}

/// Returns the lasting facts in the form of a host's record.
pub(super) fn encode_lasting(facts: &Facts) -> String {
    let line = |key: &str| Some(format!("{key}={}\n", facts.get(key)?));
    LASTING_FACTS.into_iter().filter_map(line).collect()
}

pub(super) fn decode_lasting(stored: &str) -> Facts {
    let pairs = stored.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_facts_are_stored() {
        let facts = Facts::from([("kernel".into(), "6.1=x".into()), ("load".into(), "3".into())]);
        assert_eq!(
            decode_lasting(&encode_lasting(&facts)),
            Facts::from([("kernel".into(), "6.1=x".into())])
        );
        assert!(is_changing_fact("load <= 2"));
        assert!(!is_changing_fact("kernel=load"));
    }
}
