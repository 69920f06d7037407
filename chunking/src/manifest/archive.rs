//! What `--archive` adds to a manifest: each entry's owner, group and extended attributes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use super::records::{append, records, take};
use super::{BadManifest, EntryId, Manifest, demand};

/// Linux's limits.
const MAX_KEY_BYTES: usize = 255;
const MAX_KEYS_BYTES: usize = 64 << 10;
const MAX_VALUE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 256;
/// A receiver looks each name up, perhaps in a directory service.
const MAX_NAMES: usize = 100_000;

/// An owner, a group and extended attributes, which include ACLs and capabilities.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rights {
    pub uid: u32,
    pub gid: u32,
    /// A postcard record for each attribute, in the order of their keys. In this form they take no more memory than on the wire.
    #[serde(with = "serde_bytes")]
    attributes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Account {
    User(u32),
    Group(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Archive {
    /// Most trees have only a few different rights.
    distinct: Vec<Rights>,
    /// For each entry, an index into `distinct`.
    indexes: Vec<u32>,
    /// What the source calls its users and groups. One that has no name here keeps its number.
    names: BTreeMap<Account, String>,
}

impl Rights {
    pub fn new(uid: u32, gid: u32, attributes: &BTreeMap<Vec<u8>, Vec<u8>>) -> Self {
        let mut encoded = Vec::new();
        for (key, value) in attributes {
            append(&mut encoded, &(Bytes::new(key), Bytes::new(value)));
        }
        Self { uid, gid, attributes: encoded }
    }

    /// Each attribute's key and value.
    pub fn attributes(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        records(&self.attributes).map_while(Result::ok)
    }

    fn check(&self) -> Result<(), BadManifest> {
        // To `chown`, that number means "leave it as it is".
        demand(self.uid != u32::MAX && self.gid != u32::MAX, "an owner")?;
        let mut last: &[u8] = b"";
        let mut keys_bytes = 0;
        for attribute in records(&self.attributes) {
            let (key, value): (&[u8], &[u8]) = attribute?;
            keys_bytes += key.len() + 1;
            let fits = keys_bytes <= MAX_KEYS_BYTES
                && key.len() <= MAX_KEY_BYTES
                && value.len() <= MAX_VALUE_BYTES;
            demand(fits && key > last && !key.contains(&0), "an attribute")?;
            last = key;
        }
        Ok(())
    }
}

impl Archive {
    pub fn distinct(&self) -> &[Rights] {
        &self.distinct
    }

    pub fn rights(&self, id: EntryId) -> &Rights {
        &self.distinct[self.indexes[id as usize] as usize]
    }

    pub fn names(&self) -> &BTreeMap<Account, String> {
        &self.names
    }

    pub fn add_name(&mut self, account: Account, name: &str) -> Result<(), BadManifest> {
        let is_plain =
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        demand(is_plain, "the name of a user or a group")?;
        demand(self.names.len() < MAX_NAMES, "it has over 100,000 users and groups")?;
        self.names.insert(account, name.into());
        Ok(())
    }

    pub(super) fn entry_count(&self) -> usize {
        self.indexes.len()
    }

    /// Each entry's index. The first use of an index is followed by its rights.
    pub(super) fn encode_rights(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut unwritten = self.distinct.iter().enumerate().peekable();
        for &index in &self.indexes {
            append(&mut bytes, &index);
            if let Some((_, rights)) = unwritten.next_if(|&(next, _)| next == index as usize) {
                append(&mut bytes, rights);
            }
        }
        bytes
    }

    pub(super) fn decode_rights(&mut self, mut bytes: &[u8]) -> Result<(), BadManifest> {
        while !bytes.is_empty() {
            let index: u32 = take(&mut bytes)?;
            if index as usize == self.distinct.len() {
                let rights: Rights = take(&mut bytes)?;
                rights.check()?;
                self.distinct.push(rights);
            }
            demand((index as usize) < self.distinct.len(), "an entry's rights")?;
            if self.indexes.len() == Manifest::MAX_ENTRIES {
                return Err(BadManifest::TooManyEntries);
            }
            self.indexes.push(index);
        }
        Ok(())
    }

    pub(super) fn encode_names(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.names.iter().for_each(|name| append(&mut bytes, &name));
        bytes
    }

    pub(super) fn decode_names(&mut self, bytes: &[u8]) -> Result<(), BadManifest> {
        records(bytes)
            .try_for_each(|name| name.and_then(|(account, name)| self.add_name(account, name)))
    }
}

/// Takes each entry's rights, in the order of the entries.
#[derive(Default)]
pub struct ArchiveBuilder {
    indexes: Vec<u32>,
    distinct: BTreeMap<Rights, u32>,
    attribute_bytes: u64,
}

impl ArchiveBuilder {
    pub fn push(&mut self, rights: Rights) -> Result<(), BadManifest> {
        let next = self.distinct.len() as u32;
        if !self.distinct.contains_key(&rights) {
            rights.check()?;
            self.attribute_bytes += rights.attributes.len() as u64;
        }
        if self.attribute_bytes > Manifest::MAX_BYTES {
            return Err(BadManifest::TooLarge);
        }
        self.indexes.push(*self.distinct.entry(rights).or_insert(next));
        Ok(())
    }

    pub fn finish(self) -> Archive {
        let mut distinct = Vec::from_iter(self.distinct);
        distinct.sort_unstable_by_key(|&(_, index)| index);
        let distinct = distinct.into_iter().map(|(rights, _)| rights).collect();
        Archive { distinct, indexes: self.indexes, names: BTreeMap::new() }
    }
}
