//! An archive's rights with this machine's numbers for its users and groups, and the giving of them.

use std::collections::BTreeMap;
use std::io;

use anyhow::Context;
use covey_chunking::{Account, Archive};

use super::attributes::{Attributes, Holder, is_archived};
use super::{kind_of, number_of};
use crate::os::{self, Owner, Stat, Type, acl};

pub(crate) struct LocalArchive {
    /// In the order of [`Archive::distinct`].
    pub(crate) distinct: Vec<LocalRights>,
    /// The users and groups that this machine does not know, as `user postgres`, with the numbers that they keep.
    pub(crate) unknown: Vec<(String, u32)>,
}

pub(crate) struct LocalRights {
    pub(crate) owner: Owner,
    attributes: Attributes,
}

impl LocalArchive {
    /// Whatever `given` has takes the place of the archive's owner or group.
    pub(crate) fn new(archive: &Archive, given: Owner) -> anyhow::Result<Self> {
        let mut numbers = BTreeMap::new();
        let mut unknown = Vec::new();
        for (&account, name) in archive.names() {
            let described = format!("{} {name}", kind_of(account));
            let found = os::number_named(account, name);
            match found.with_context(|| format!("cannot look up the {described}"))? {
                Some(number) => _ = numbers.insert(account, number),
                None => unknown.push((described, number_of(account))),
            }
        }
        let local = |account| numbers.get(&account).copied().unwrap_or(number_of(account));
        let localize = |(key, value): (&[u8], &[u8])| {
            (
                key.into(),
                if acl::is_acl(key) { acl::renumbered(value, local) } else { value.into() },
            )
        };
        let distinct = archive.distinct().iter().map(|rights| LocalRights {
            owner: Owner {
                uid: given.uid.or(Some(local(Account::User(rights.uid)))),
                gid: given.gid.or(Some(local(Account::Group(rights.gid)))),
            },
            attributes: rights
                .attributes()
                .filter(|(key, _)| is_archived(key))
                .map(localize)
                .collect(),
        });
        Ok(Self { distinct: distinct.collect(), unknown })
    }
}

impl LocalRights {
    /// Whether an entry that is to have this mode has just these attributes.
    pub(crate) fn are_attributes_of(&self, holder: Holder, mode: u16) -> bool {
        holder.read_all().is_ok_and(|present| self.changes(&present, mode).is_empty())
    }

    /// Gives an entry these attributes and no others. Its owner must be set first, since that drops capabilities, and its mode afterwards.
    pub(crate) fn give_attributes(&self, holder: Holder, mode: u16) -> io::Result<()> {
        let changes = self.changes(&holder.read_all()?, mode);
        // Only a user who may write an entry may change its attributes.
        if let (Holder::Open(file), false) = (holder, changes.is_empty())
            && let now = Stat::of(file)?.meta.mode
            && now & 0o200 == 0
        {
            os::set_mode(file, now | 0o200)?;
        }
        for (key, value) in changes {
            holder.set(&key, value.as_deref()).map_err(|error| {
                let what = match &key[..] {
                    key if acl::is_acl(key) => "ACL".into(),
                    CAPABILITIES => "capabilities".into(),
                    key => format!("attribute {}", String::from_utf8_lossy(key)),
                };
                let verb = if value.is_some() { "give it the" } else { "remove its" };
                io::Error::other(format!("cannot {verb} {what}: {error}"))
            })?;
        }
        Ok(())
    }

    /// Some file systems ignore an owner or a mode, and the kernel drops the setgid bit for a user outside the group.
    pub(crate) fn check_given(&self, now: &Stat, mode: u16) -> io::Result<()> {
        let Owner { uid, gid } = self.owner;
        if (uid, gid) != (Some(now.uid), Some(now.gid)) {
            return Err(io::Error::other("its file system does not keep its owner and group"));
        }
        if now.kind != Type::Symlink && now.meta.mode != mode {
            let kept = now.meta.mode;
            return Err(io::Error::other(format!(
                "cannot give it the mode {mode:o}: it became {kept:o}"
            )));
        }
        Ok(())
    }

    /// What to set, and with no value what to remove. The ACL is last, since it sets the mode too.
    fn changes(&self, present: &Attributes, mode: u16) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let is_extra = |key: &&Vec<u8>| !self.attributes.contains_key(*key) && !is_label(key);
        let removed = present.keys().filter(is_extra).map(|key| (key.clone(), None));
        let wanted = self.attributes.iter().map(|(key, value)| {
            (
                key.clone(),
                if key == acl::ACCESS { acl::with_mode(value, mode) } else { value.clone() },
            )
        });
        let set = wanted.filter(|(key, value)| present.get(key) != Some(value));
        let mut changes = Vec::from_iter(removed.chain(set.map(|(key, value)| (key, Some(value)))));
        changes.sort_by_key(|(key, _)| key == acl::ACCESS);
        changes
    }
}

const CAPABILITIES: &[u8] = b"security.capability";

/// A security module gives every entry its label, and lets none be without.
fn is_label(key: &[u8]) -> bool {
    key.starts_with(b"security.") && key != CAPABILITIES
}
