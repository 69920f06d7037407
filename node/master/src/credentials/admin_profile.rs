//! Writes the files by which an admin reaches the fleet: `admin.toml` and `ca.pem`.

use std::path::Path;

use anyhow::ensure;
use covey_api::Profile;
use covey_base::disk;
use covey_link::MasterContact;
use covey_pki::{Authority, Principal, SecretKey};

use super::{ADMIN_PROFILE, load_authority};
use crate::store::{ADMIN_ID, ADMIN_NAME, ClusterMeta, FIRST_MASTER};

pub(super) fn write(
    data: &Path,
    meta: &ClusterMeta,
    own: &MasterContact,
    others: &[MasterContact],
) -> anyhow::Result<()> {
    let path = data.join(ADMIN_PROFILE);
    let key = SecretKey::from_pem(&meta.admin_key)?;
    let authority = load_authority(&meta.authority)?;
    if path.exists() && !authority.has_issued(&Profile::load(&path)?.credentials) {
        // Only one of several masters can have missed a whole change of the CA.
        ensure!(
            meta.last_master > FIRST_MASTER,
            "{} belongs to another fleet than the store beside it; restore that store, or move the \
             profile away to go on with a new fleet",
            path.display()
        );
        std::fs::rename(&path, path.with_extension("toml.old"))?;
        tracing::warn!("admin.toml was not from this fleet's CA, and is now admin.toml.old");
    }
    disk::replace(&data.join("ca.pem"), authority.trusted().as_bytes(), 0o644)?;
    let admin = Principal::User(ADMIN_ID);
    let credentials = authority.issue(
        admin,
        ADMIN_NAME,
        key.public(),
        Authority::LONG,
        covey_base::wall_time(),
    )?;
    let mut profile = Profile::new(ADMIN_NAME, &key, credentials);
    profile.masters.clone_from(&own.api);
    profile.learn(others.iter().flat_map(|it| it.api.first()).cloned());
    profile.save(&path)
}
