//! An upgrade: each agent restarts into the program that an earlier push has left with it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::{JobRequest, JobTimeouts, RequestError};
use crate::{Amount, Pace, Upgrade};

const DEFAULT_HEALTHY_SECONDS: f64 = 30.0;
const DEFAULT_BATCH: [Amount; 3] = [Amount::Hosts(1), Amount::Percent(10.0), Amount::Percent(25.0)];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UpgradeRequest {
    /// The hash of the new program, in hex.
    pub blake3: Option<String>,
    /// The text of the new program's `.minisig` file.
    pub signature: Option<String>,
    /// How long the new program has to show that it works, before the old one is put back. The default is 30.
    pub healthy_seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UpgradeRequestError {
    #[error("an upgrade needs blake3: the program's hash, in 64 hex digits")]
    Hash,
    #[error("the time to come back healthy (healthy_seconds) must be from 5s to 1h")]
    HealthySeconds,
    #[error("the signature is too long to be minisign's")]
    SignatureTooLong,
    #[error("an upgrade takes no limit on its task, but a time to come back healthy")]
    TimeLimit,
}

impl UpgradeRequest {
    /// What hosts receive.
    pub fn to_upgrade(&self) -> Result<Upgrade, UpgradeRequestError> {
        let hash = self.blake3.as_ref().and_then(|hex| blake3::Hash::from_hex(hex).ok());
        let hash = hash.ok_or(UpgradeRequestError::Hash)?;
        let healthy_ms = self.healthy_ms()?;
        if self.signature.as_ref().is_some_and(|text| text.len() > Upgrade::MAX_SIGNATURE_BYTES) {
            return Err(UpgradeRequestError::SignatureTooLong);
        }
        Ok(Upgrade {
            blake3: (*hash.as_bytes()).into(),
            signature: self.signature.clone(),
            healthy_ms,
        })
    }

    fn healthy_ms(&self) -> Result<u64, UpgradeRequestError> {
        let seconds = self.healthy_seconds.unwrap_or(DEFAULT_HEALTHY_SECONDS);
        if !(5.0..=3600.0).contains(&seconds) {
            return Err(UpgradeRequestError::HealthySeconds);
        }
        Ok((seconds * 1000.0) as u64)
    }
}

impl KindRules for UpgradeRequest {
    fn describe(&self) -> String {
        format!("upgrade to {}", self.blake3.as_deref().unwrap_or_default().to_ascii_lowercase())
    }

    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        if request.options.run_as.is_some() {
            return Some("run_as");
        }
        request.secret_or_password_field()
    }

    fn check(&self, request: &JobRequest) -> Result<(), RequestError> {
        self.to_upgrade()?;
        if request.options.limit_seconds.is_some() {
            return Err(UpgradeRequestError::TimeLimit.into());
        }
        Ok(())
    }

    fn adjust_pace(&self, pace: &mut Pace) {
        if pace.batch.is_empty() {
            pace.batch = DEFAULT_BATCH.into();
        }
        pace.fixed_waves = true;
    }

    fn default_lost_after_ms(&self) -> u64 {
        JobTimeouts::DEFAULT_LOST_AFTER_MS + self.healthy_ms().unwrap_or_default()
    }
}
