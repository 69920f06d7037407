//! Seals a job's password and secrets for its hosts.

use covey_api_types::{Recipient, Recipients, Seal, SealBatch};
use covey_base::frame;
use covey_pki::{Sealer, SealingKey};
use covey_spec::JobSecrets;

/// Seals the secrets for each recipient. `None` if there are no recipients left.
pub fn seal_secrets(secrets: &JobSecrets, recipients: &Recipients) -> Option<SealBatch> {
    if recipients.hosts.is_empty() {
        return None;
    }
    let sealer = Sealer::new(frame::encode(secrets));
    let seal = |Recipient { host, key }: &Recipient| {
        let key = SealingKey(key.0.as_slice().try_into().unwrap_or_default());
        Seal { host: *host, seal: sealer.seal_for(key, &recipients.binding.0).into() }
    };
    let seals = recipients.hosts.iter().map(seal).collect();
    Some(SealBatch { body: sealer.body().to_vec().into(), seals })
}
