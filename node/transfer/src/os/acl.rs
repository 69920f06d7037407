//! POSIX ACLs, in the form that Linux gives them as extended attributes: a version of four bytes, and
//! then a tag, rights and an id for each entry, all little-endian.

use covey_chunking::Account;

/// The attribute that says who may use a file or a folder.
pub(crate) const ACCESS: &[u8] = b"system.posix_acl_access";
/// The attribute that a folder passes on to what is created in it.
pub(crate) const DEFAULT: &[u8] = b"system.posix_acl_default";

const HEADER_BYTES: usize = 4;
const ENTRY_BYTES: usize = 8;

const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

pub(crate) fn is_acl(key: &[u8]) -> bool {
    key == ACCESS || key == DEFAULT
}

/// The users and groups that an ACL names.
pub(crate) fn accounts(acl: &[u8]) -> impl Iterator<Item = Account> {
    acl.get(HEADER_BYTES..).unwrap_or_default().as_chunks().0.iter().filter_map(account_of)
}

/// The ACL with other numbers for its users and groups, in the order that `setfacl` would give them.
pub(crate) fn renumbered(acl: &[u8], number_of: impl Fn(Account) -> u32) -> Vec<u8> {
    let mut changed = acl.to_vec();
    let (entries, _) = changed.get_mut(HEADER_BYTES..).unwrap_or_default().as_chunks_mut();
    for entry in &mut *entries {
        if let Some(account) = account_of(entry) {
            entry[4..].copy_from_slice(&number_of(account).to_le_bytes());
        }
    }
    entries.sort_by_key(|entry| (entry[0], account_of(entry)));
    changed
}

fn account_of(&[low, high, _, _, a, b, c, d]: &[u8; ENTRY_BYTES]) -> Option<Account> {
    let number = u32::from_le_bytes([a, b, c, d]);
    match u16::from_le_bytes([low, high]) {
        NAMED_USER => Some(Account::User(number)),
        NAMED_GROUP => Some(Account::Group(number)),
        _ => None,
    }
}

/// The mode that grants no more without the ACL than the file granted with it. Where there is an ACL,
/// the group bits of a mode are its mask, which may allow far more than the owning group has.
pub(crate) fn mode_without(acl: &[u8], mode: u16) -> u16 {
    let group = rights_at(acl, OWNING_GROUP).map_or(0, |at| u16::from(acl[at] & 0o7));
    mode & (!0o070 | group << 3)
}

/// A mode with the group bits of another, which has an ACL and so shows its mask there.
pub(crate) fn with_mask_of(mode: u16, other: u16) -> u16 {
    (mode & !0o070) | (other & 0o070)
}

/// The ACL as `chmod` would leave it.
pub(crate) fn with_mode(acl: &[u8], mode: u16) -> Vec<u8> {
    let group_class = rights_at(acl, MASK).or(rights_at(acl, OWNING_GROUP));
    let mut changed = acl.to_vec();
    for (at, shift) in [(rights_at(acl, OWNER), 6), (group_class, 3), (rights_at(acl, OTHERS), 0)] {
        if let Some(at) = at {
            changed[at] = (mode >> shift & 0o7) as u8;
        }
    }
    changed
}

/// The offset of the rights of the first entry with this tag.
fn rights_at(acl: &[u8], tag: u16) -> Option<usize> {
    let (entries, _) = acl.get(HEADER_BYTES..)?.as_chunks::<ENTRY_BYTES>();
    let index = entries.iter().position(|entry| entry.starts_with(&tag.to_le_bytes()))?;
    Some(HEADER_BYTES + index * ENTRY_BYTES + size_of_val(&tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn acl(rights: [u8; 5]) -> Vec<u8> {
        let mut bytes = vec![2, 0, 0, 0];
        for (tag, rights) in [OWNER, NAMED_USER, OWNING_GROUP, MASK, OTHERS].iter().zip(rights) {
            bytes.extend([*tag as u8, 0, rights, 0, 33, 0, 0, 0]);
        }
        bytes
    }

    #[test]
    fn the_group_gets_only_what_both_its_entry_and_the_mask_allow() {
        assert_eq!(mode_without(&acl([6, 6, 0, 6, 0]), 0o660), 0o600);
        assert_eq!(mode_without(&acl([7, 7, 5, 7, 1]), 0o2771), 0o2751);
        assert_eq!(mode_without(&acl([6, 4, 7, 4, 4]), 0o644), 0o644);
        assert_eq!(mode_without(b"\x02", 0o664), 0o604);
    }

    #[test]
    fn only_named_entries_are_renumbered_and_they_stay_in_order() {
        let mut two_users = acl([6, 6, 4, 6, 4]);
        two_users.splice(20..20, [NAMED_USER as u8, 0, 4, 0, 34, 0, 0, 0]);
        let changed = renumbered(&two_users, |it| if it == Account::User(33) { 70 } else { 60 });
        assert_eq!(Vec::from_iter(accounts(&changed)), [Account::User(60), Account::User(70)]);
        assert_eq!((changed[14], changed[22], changed[8]), (4, 6, 33));
    }

    #[test]
    fn a_mode_changes_the_mask_and_leaves_the_groups_own_entry() {
        assert_eq!(with_mode(&acl([6, 6, 4, 6, 4]), 0o510), acl([5, 6, 4, 1, 0]));
    }
}
