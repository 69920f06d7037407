//! The file that has the host's assignment. It is encrypted, since that has the tasks' secrets.

use std::io::ErrorKind;

use anyhow::{Context, ensure};
use covey_agent_core::StoredWorkloads;
use covey_base::disk;
use covey_pki::SecretKey;
use covey_types::{CipherKey, cbor};

use super::layout::Layout;

const NAME: &[u8] = b"covey-workloads ";
const FIRST_LINE: &[u8] = b"covey-workloads 1\n";

pub(super) fn key_of(host: &SecretKey) -> CipherKey {
    CipherKey::new(host.derive("covey workloads' state 1"))
}

/// A damaged file counts as none, since the master sends the assignment again.
pub(super) fn read(layout: &Layout, key: &CipherKey) -> anyhow::Result<StoredWorkloads> {
    let path = layout.state();
    let bytes = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredWorkloads::default()),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    ensure!(
        bytes.starts_with(FIRST_LINE) || !bytes.starts_with(NAME),
        "{} was written by a newer covey",
        path.display()
    );
    let decrypt = |rest: &[u8]| {
        let (body, &tag) = rest.split_last_chunk()?;
        let mut body = body.to_vec();
        key.decrypt(FIRST_LINE, &mut body, &tag.into()).then(|| cbor::decode(&body))?
    };
    Ok(bytes.strip_prefix(FIRST_LINE).and_then(decrypt).unwrap_or_else(|| {
        tracing::error!("{} is damaged, so this host's instances start anew once the master has assigned them again", path.display());
        StoredWorkloads::default()
    }))
}

pub(super) fn write(
    layout: &Layout,
    key: &CipherKey,
    stored: &StoredWorkloads,
) -> anyhow::Result<()> {
    let mut bytes = FIRST_LINE.to_vec();
    cbor::append(&mut bytes, stored);
    let tag = key.encrypt(FIRST_LINE, &mut bytes[FIRST_LINE.len()..]);
    bytes.extend(*tag);
    disk::create_private_folder(&layout.root)?;
    disk::replace(&layout.state(), &bytes, 0o600).map(drop)
}
