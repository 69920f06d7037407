//! Postcard records, one after another.

use serde::{Deserialize, Serialize};

use super::BadManifest;

pub(super) fn append(bytes: &mut Vec<u8>, record: &impl Serialize) {
    *bytes =
        postcard::to_extend(record, std::mem::take(bytes)).expect("writing to memory cannot fail");
}

/// Reads the record that `bytes` start with, and moves past it.
pub(super) fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, BadManifest> {
    let (record, rest) =
        postcard::take_from_bytes(bytes).map_err(|_| BadManifest::Malformed("a record"))?;
    *bytes = rest;
    Ok(record)
}

/// The caller must stop at the first error.
pub(super) fn records<'a, T: Deserialize<'a>>(
    mut bytes: &'a [u8],
) -> impl Iterator<Item = Result<T, BadManifest>> {
    std::iter::from_fn(move || (!bytes.is_empty()).then(|| take(&mut bytes)))
}
