//! `--archive`: reads entries' owners and extended attributes at the source, and gives them at the destination.

mod attributes;
mod local_rights;

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use covey_chunking::{Account, Archive, Rights};

pub(crate) use self::attributes::Holder;
pub(crate) use self::local_rights::{LocalAccounts, LocalRights};
use crate::os::{self, acl};

/// Elsewhere no ACL or attribute is read or written, and an archive would lack them without a word.
pub(crate) fn check_supported() -> anyhow::Result<()> {
    ensure!(cfg!(target_os = "linux"), "--archive works only on Linux");
    Ok(())
}

/// Adds this machine's names for the users and groups that an archive has. As in rsync, root is 0 everywhere.
pub(crate) fn add_names(archive: &mut Archive) -> anyhow::Result<()> {
    let accounts = BTreeSet::from_iter(archive.distinct().iter().flat_map(accounts_in));
    for account in accounts.into_iter().filter(|&account| number_of(account) != 0) {
        let name = os::name_of_account(account).with_context(|| {
            format!("cannot look up the {} {}", kind_of(account), number_of(account))
        })?;
        if let Some(name) = name {
            archive.add_name(account, &name)?;
        }
    }
    Ok(())
}

fn accounts_in(rights: &Rights) -> impl Iterator<Item = Account> {
    let acls = rights.attributes().filter(|(key, _)| acl::is_acl(key));
    let named = acls.flat_map(|(_, value)| acl::accounts(value));
    named.chain([Account::User(rights.uid), Account::Group(rights.gid)])
}

fn number_of((Account::User(number) | Account::Group(number)): Account) -> u32 {
    number
}

fn kind_of(account: Account) -> &'static str {
    match account {
        Account::User(_) => "user",
        Account::Group(_) => "group",
    }
}
