//! An archive's rights with this machine's numbers for its users and groups, and the giving of them.

use std::collections::BTreeMap;
use std::io;

use anyhow::Context;
use covey_chunking::{Account, Archive, Rights};

use super::attributes::{Attributes, Holder, is_archived};
use super::{kind_of, number_of};
use crate::os::{self, CAPABILITIES, Owner, Stat, Type, acl};

/// What an archive's users and groups are on this machine.
pub(crate) struct LocalAccounts {
    numbers: BTreeMap<Account, u32>,
    /// Takes the place of the archive's owner or group.
    given: Owner,
    /// The users and groups that this machine does not know, as `user postgres`, with the numbers that they keep.
    pub(crate) unknown: Vec<(String, u32)>,
}

#[derive(Clone, Copy)]
pub(crate) struct LocalRights<'a> {
    pub(crate) owner: Owner,
    rights: &'a Rights,
    accounts: &'a LocalAccounts,
}

impl LocalAccounts {
    pub(crate) fn find(archive: &Archive, given: Owner) -> anyhow::Result<Self> {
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
        Ok(Self { numbers, given, unknown })
    }

    pub(crate) fn localize<'a>(&'a self, rights: &'a Rights) -> LocalRights<'a> {
        let uid = self.given.uid.or(Some(self.number(Account::User(rights.uid))));
        let gid = self.given.gid.or(Some(self.number(Account::Group(rights.gid))));
        LocalRights { owner: Owner { uid, gid }, rights, accounts: self }
    }

    fn number(&self, account: Account) -> u32 {
        self.numbers.get(&account).copied().unwrap_or(number_of(account))
    }
}

impl LocalRights<'_> {
    /// A file's mode without the set-id bit of an owner or a group that has been replaced, which the file was never meant to run as.
    pub(crate) fn file_mode(&self, mode: u16) -> u16 {
        let keeps = |given, account| given == Some(self.accounts.number(account));
        let set_user =
            if keeps(self.owner.uid, Account::User(self.rights.uid)) { 0o4000 } else { 0 };
        let set_group =
            if keeps(self.owner.gid, Account::Group(self.rights.gid)) { 0o2000 } else { 0 };
        mode & (0o1777 | set_user | set_group)
    }

    /// Whether an entry that is to have this mode has just these attributes.
    pub(crate) fn match_attributes(&self, holder: Holder, mode: u16) -> bool {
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
        let localize = |(key, value): (&[u8], &[u8])| {
            let renumbered = || acl::renumbered(value, |account| self.accounts.number(account));
            let value = match key {
                acl::ACCESS => acl::with_mode(&renumbered(), mode),
                acl::DEFAULT => renumbered(),
                _ => value.into(),
            };
            (key.to_vec(), value)
        };
        let wanted = Attributes::from_iter(
            self.rights.attributes().filter(|(key, _)| is_archived(key)).map(localize),
        );
        let extra = present.keys().filter(|key| !wanted.contains_key(*key) && !is_label(key));
        let removed = Vec::from_iter(extra.map(|key| (key.clone(), None)));
        let set = wanted.into_iter().filter(|(key, value)| present.get(key) != Some(value));
        let mut changes =
            Vec::from_iter(removed.into_iter().chain(set.map(|(key, value)| (key, Some(value)))));
        changes.sort_by_key(|(key, _)| key == acl::ACCESS);
        changes
    }
}

/// A security module gives every entry its label, and lets none be without.
fn is_label(key: &[u8]) -> bool {
    key.starts_with(b"security.") && key != CAPABILITIES
}
