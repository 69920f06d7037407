//! The bodies by which a job's password and secrets reach the master sealed.

use covey_base::frame;
use covey_pki::{Sealer, SealingKey};
use covey_spec::JobSecrets;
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
    /// Stands for the job.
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

impl Recipients {
    /// `None` if there are no hosts left.
    pub fn seal(&self, secrets: &JobSecrets) -> Option<SealBatch> {
        self.hosts.first()?;
        let sealer = Sealer::new(frame::encode(secrets));
        let seal = |Recipient { host, key }: &Recipient| {
            let key = SealingKey(key.0.as_slice().try_into().unwrap_or_default());
            Seal { host: *host, seal: sealer.seal_for(key, &self.binding.0).into() }
        };
        Some(SealBatch {
            body: sealer.body().to_vec().into(),
            seals: self.hosts.iter().map(seal).collect(),
        })
    }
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
