//! The file that has the host's assignment.

use std::io::ErrorKind;

use anyhow::{Context, ensure};
use covey_agent_core::StoredWorkloads;
use covey_base::disk;
use covey_types::cbor;

use super::layout::Layout;

const NAME: &[u8] = b"covey-workloads ";
const FIRST_LINE: &[u8] = b"covey-workloads 1\n";

/// A damaged file counts as none, since the master sends the assignment again.
pub(super) fn read(layout: &Layout) -> anyhow::Result<StoredWorkloads> {
    let path = layout.state();
    let bytes = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(StoredWorkloads::default()),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let body = bytes
        .split_last_chunk()
        .filter(|(body, hash)| blake3::hash(body) == **hash)
        .map(|(body, _)| body)
        .unwrap_or_default();
    ensure!(
        body.starts_with(FIRST_LINE) || !body.starts_with(NAME),
        "{} was written by a newer covey",
        path.display()
    );
    Ok(body.strip_prefix(FIRST_LINE).and_then(cbor::decode).unwrap_or_else(|| {
        tracing::error!("{} is damaged, so this host's instances start anew once the master has assigned them again", path.display());
        StoredWorkloads::default()
    }))
}

pub(super) fn write(layout: &Layout, stored: &StoredWorkloads) -> anyhow::Result<()> {
    let mut bytes = FIRST_LINE.to_vec();
    cbor::append(&mut bytes, stored);
    bytes.extend(blake3::hash(&bytes).as_bytes());
    disk::create_private_folder(&layout.root)?;
    disk::replace(&layout.state(), &bytes, 0o600).map(drop)
}
