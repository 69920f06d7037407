//! The extended attributes that an archive has, on an entry of any kind.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use crate::os::{self, Folder, acl};

pub(crate) type Attributes = BTreeMap<Vec<u8>, Vec<u8>>;

/// An entry that may have attributes.
#[derive(Clone, Copy)]
pub(crate) enum Holder<'a> {
    Open(&'a File),
    /// For what cannot be opened, or need not be. A symlink is not followed.
    Named(&'a Folder, &'a [u8]),
}

impl Holder<'_> {
    /// The keys of the attributes that belong in an archive.
    pub(crate) fn keys(self) -> io::Result<Vec<Vec<u8>>> {
        let mut keys = match self {
            Self::Open(file) => os::attribute_names_of(file)?,
            Self::Named(folder, name) => os::attribute_names(folder, name)?,
        };
        keys.retain(|key| is_archived(key));
        Ok(keys)
    }

    pub(crate) fn read_all(self) -> io::Result<Attributes> {
        let mut attributes = Attributes::new();
        for key in self.keys()? {
            let value = match self {
                Self::Open(file) => os::attribute_of(file, &key)?,
                Self::Named(folder, name) => os::attribute(folder, name, &key)?,
            };
            attributes.extend(value.map(|value| (key, value)));
        }
        Ok(attributes)
    }

    /// With no value, the attribute is removed.
    pub(super) fn set(self, key: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        match self {
            Self::Open(file) => os::set_attribute(file, key, value),
            Self::Named(folder, name) => os::set_attribute_at(folder, name, key, value),
        }
    }
}

/// EVM signs an inode, and XFS shows ACLs a second time, under names of its own. Any other attribute under `system.` is
/// one file system's view of the mode or of its own layout.
pub(super) fn is_archived(key: &[u8]) -> bool {
    acl::is_acl(key)
        || !(key.starts_with(b"system.")
            || key.starts_with(b"trusted.SGI_ACL_")
            || key == b"security.evm")
}
