//! A request in the master's store, which another version of the master may have written.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{JobRequest, RequestError, flat};

/// A request's fields, not yet checked. Any CBOR decodes as this, so a kind or a field that a later
/// version added fails only the retry or the run that needs the request, and not the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoredRequest(ciborium::Value);

impl StoredRequest {
    /// Fails if the request sets a field that this version does not know, which must not be ignored.
    pub fn parse(&self) -> Result<JobRequest, RequestError> {
        JobRequest::deserialize(self.to_json())
            .map_err(|error| RequestError::Unreadable(error.to_string()))
    }

    /// A flow's stored scripts, which must be kept even while its request cannot be parsed.
    pub fn flow_scripts(&self) -> BTreeMap<String, String> {
        BTreeMap::deserialize(&self.to_json()["scripts"]).unwrap_or_default()
    }

    /// Like [`JobRequest::to_json`], with the fields that this version does not know too.
    pub fn to_json(&self) -> Value {
        flat::without_unset_fields(serde_json::to_value(&self.0).unwrap_or(json!({})))
    }
}

impl From<&JobRequest> for StoredRequest {
    fn from(request: &JobRequest) -> Self {
        let mut stored =
            ciborium::Value::serialized(request).expect("a request has only plain values");
        // An older master refuses a field that it does not know, even one that is unset.
        let set_fields = request.to_json();
        if let Some(fields) = stored.as_map_mut() {
            fields.retain(|(name, _)| name.as_text().and_then(|it| set_fields.get(it)).is_some());
        }
        Self(stored)
    }
}
