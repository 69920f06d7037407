//! What a transfer knows of each entry at its destination.

/// The flags that say what is known of an entry.
pub(super) type State = u32;

/// The destination has this entry: a folder, a regular file, or the very link.
pub(super) const EXISTS: State = 1;
/// Something of another kind has the entry's name, and a rename cannot replace that.
pub(super) const BLOCKED: State = 1 << 1;
pub(super) const SAME_SIZE: State = 1 << 2;
/// The old file may stay, if its bytes turn out to be right.
pub(super) const KEEPABLE: State = 1 << 3;
/// The old entry's mode, owner or time is not as it should be.
pub(super) const WRONG_METADATA: State = 1 << 4;
/// The old entry's mode or owner is not as it should be. Unlike a wrong time, that counts as a
/// change.
pub(super) const WRONG_RIGHTS: State = 1 << 5;
/// The old entry has another owner or group than this user would give a new one.
pub(super) const OTHER_OWNER: State = 1 << 6;
/// The old folder is sticky, and anyone may write in it.
pub(super) const SHARED: State = 1 << 7;
/// The old entry may have been planted: it belongs to another user, and is in a shared folder or
/// below another user's folder there. Nothing of it passes to what replaces it.
pub(super) const PLANTED: State = 1 << 8;
/// The old folder is a planted one, or is below one.
pub(super) const IN_PLANTED: State = 1 << 9;
/// The old folder is on another file system than the staging.
pub(super) const OTHER_DEVICE: State = 1 << 10;
/// The flags that comparing an entry with the destination sets: all those above, and `KEEPS_MASK`.
pub(super) const COMPARED: State = ((1 << 11) - 1) | KEEPS_MASK;
/// The old file's content is not the source's.
pub(super) const DIFFERS: State = 1 << 11;
/// The entry's older version is in the basis, and not at the destination.
pub(super) const BASIS: State = 1 << 12;
/// The entry is in staging, from where it is served and then committed.
pub(super) const STAGED: State = 1 << 13;
/// The staged file began with bytes in it: an earlier transfer's, or a clone of the older version's.
pub(super) const PREFILLED: State = 1 << 14;
/// The staged file may not be the one that was written to, and must be read again.
pub(super) const STAGED_TOUCHED: State = 1 << 15;
/// The folder has been made in staging, and is ready for entries.
pub(super) const MADE: State = 1 << 16;
/// What is created in the staged folder may inherit an ACL or a group.
pub(super) const PASSES_RIGHTS: State = 1 << 17;
/// The entry is not committed: the source could not send it, or a later job has superseded it.
pub(super) const LEFT_OUT: State = 1 << 18;
/// A later job has given the folder its mode and time.
pub(super) const LATER_MODE: State = 1 << 19;
/// A later job has given the folder its owner.
pub(super) const LATER_OWNER: State = 1 << 20;
/// The old entry has an ACL that gives its group just what the push does, so the ACL's mask stays.
pub(super) const KEEPS_MASK: State = 1 << 21;
/// The file that may stay is in the snapshot of `--link-dest`, and the destination is to get a hard link to it.
pub(super) const LINKS: State = 1 << 22;
/// The file is left out, since it was gone from a live source before it had been read.
pub(super) const VANISHED: State = 1 << 23;
/// The old file is also that of another of the source's files, so writing into it would change both.
pub(super) const SHARES_INODE: State = 1 << 24;
