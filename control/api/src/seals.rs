//! The bodies by which a job's password and secrets reach the master sealed.

use covey_types::HostId;
use data_encoding::BASE64;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Base64(pub Vec<u8>);

covey_types::schema_of!(Base64, {"type": "string", "contentEncoding": "base64", "pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?$"});

/// Some of the hosts that a job has no seal for yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Recipients {
    /// The bytes that bind each seal to this job.
    pub binding: Base64,
    pub hosts: Vec<Recipient>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recipient {
    pub host: HostId,
    pub key: Base64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SealBatch {
    pub body: Base64,
    pub seals: Vec<Seal>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Seal {
    pub host: HostId,
    pub seal: Base64,
}

impl From<Vec<u8>> for Base64 {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<Base64> for String {
    fn from(bytes: Base64) -> Self {
        BASE64.encode(&bytes.0)
    }
}

impl TryFrom<String> for Base64 {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64.decode(text.as_bytes()).map(Self).map_err(|_| "it is not base64")
    }
}
