//! A transfer's destination: what is there already, the staging beside it, and the commit.
//!
//! No file at the destination changes before the commit. A file that is already as it should be
//! is never staged, and its pieces are served from where it is. Everything here runs as the run-as
//! user, so the kernel decides access.

mod commit;
mod compare;
mod delta;
mod diff;
mod dry_run;
mod errors;
mod finish;
mod held;
mod history;
mod in_place;
mod inherit;
mod link_dest;
mod local_scan;
mod location;
mod notices;
mod old_file;
mod permissions;
mod recheck;
mod remove;
mod staging;
mod stream;
mod sync;
mod wanted;
mod written_paths;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, RwLock};

use anyhow::{anyhow, bail, ensure};
use covey_chunking::{
    Anchors, EntryId, Filter, FilterRules, Kind, Manifest, Meta, Payload, PieceIndex, Segment,
    VerifiedPiece,
};
use covey_pki::PublicKey;
use covey_spec::WriteOptions;
use covey_types::JobId;

use self::delta::OldVersions;
pub(crate) use self::delta::RecipeHistory;
use self::held::HeldPieces;
pub use self::history::CommitHistory;
pub(crate) use self::history::HistoryEntry;
use self::location::{Location, Privacy};
pub use self::remove::remove_tree;
use self::staging::Staging;
pub use self::staging::remove_abandoned;
pub(crate) use self::stream::{StreamBasis, StreamFile};
use self::wanted::Wanted;
use crate::archive::{Holder, LocalAccounts};
use crate::cursor::{Cursor, display_path, is_staging};
use crate::hash_index::{HashIndex, TreeIndex};
use crate::os::{self, Folder, Owner, Stat, WriteBehind};
use crate::run_as::UserPaths;

/// The flags that say what is known of an entry.
type State = u32;

/// The destination has this entry: a folder, a regular file, or the very link.
const EXISTS: State = 1;
/// Something of another kind has the entry's name, and a rename cannot replace that.
const BLOCKED: State = 1 << 1;
const SAME_SIZE: State = 1 << 2;
/// The old file may stay, if its bytes turn out to be right.
const KEEPABLE: State = 1 << 3;
/// The old entry's mode, owner or time is not as it should be.
const WRONG_METADATA: State = 1 << 4;
/// The old entry's mode or owner is not as it should be. Unlike a wrong time, that counts as a
/// change.
const WRONG_RIGHTS: State = 1 << 5;
/// The old entry has another owner or group than this user would give a new one.
const OTHER_OWNER: State = 1 << 6;
/// The old folder is sticky, and anyone may write in it.
const SHARED: State = 1 << 7;
/// The old entry may have been planted: it belongs to another user, and is in a shared folder or
/// below another user's folder there. Nothing of it passes to what replaces it.
const PLANTED: State = 1 << 8;
/// The old folder is a planted one, or is below one.
const IN_PLANTED: State = 1 << 9;
/// The old folder is on another file system than the staging.
const OTHER_DEVICE: State = 1 << 10;
/// The flags that comparing an entry with the destination sets: all those above, and `KEEPS_MASK`.
const COMPARED: State = ((1 << 11) - 1) | KEEPS_MASK;
/// The old file's content is not the source's.
const DIFFERS: State = 1 << 11;
/// The entry's older version is in the basis, and not at the destination.
const BASIS: State = 1 << 12;
/// The entry is in staging, from where it is served and then committed.
const STAGED: State = 1 << 13;
/// The staged file began with bytes in it: an earlier transfer's, or a clone of the older version's.
const PREFILLED: State = 1 << 14;
/// The staged file may not be the one that was written to, and must be read again.
const STAGED_TOUCHED: State = 1 << 15;
/// The folder has been made in staging, and is ready for entries.
const MADE: State = 1 << 16;
/// What is created in the staged folder may inherit an ACL or a group.
const PASSES_RIGHTS: State = 1 << 17;
/// The entry is not committed: the source could not send it, or a later job has superseded it.
const LEFT_OUT: State = 1 << 18;
/// A later job has given the folder its mode and time.
const LATER_MODE: State = 1 << 19;
/// A later job has given the folder its owner.
const LATER_OWNER: State = 1 << 20;
/// The old entry has an ACL that gives its group just what the push does, so the ACL's mask stays.
const KEEPS_MASK: State = 1 << 21;
/// The file that may stay is in the snapshot of `--link-dest`, and the destination is to get a hard link to it.
const LINKS: State = 1 << 22;
/// The file is left out, since it was gone from a live source before it had been read.
const VANISHED: State = 1 << 23;
/// The old file is also that of another of the source's files, so writing into it would change both.
const SHARES_INODE: State = 1 << 24;

const BLOCK_BYTES: usize = 4096;
const WRITE_LOCKS: usize = 16;

pub(crate) struct DestinationOptions {
    pub(crate) job: JobId,
    /// The receiver's own key.
    pub(crate) key: PublicKey,
    pub(crate) history: Arc<HistoryEntry>,
    pub(crate) hash_index: HashIndex,
    pub(crate) user_paths: UserPaths,
    pub(crate) dest: String,
    pub(crate) write_options: WriteOptions,
    pub(crate) rules: FilterRules,
    pub(crate) archive: bool,
    pub(crate) is_pull: bool,
    /// For a sync, the paths that its earlier versions have left. They are deleted, and nothing else is.
    pub(crate) stale: Option<BTreeSet<Vec<u8>>>,
    /// Called with the staging's path, once there is one.
    pub(crate) staged_at: Box<dyn Fn(std::path::PathBuf) + Send + Sync>,
}

pub(crate) struct Destination {
    pub(crate) payload: Payload,
    job: JobId,
    write_options: WriteOptions,
    rules: FilterRules,
    filter: Filter,
    /// If present, the only paths that may be deleted.
    stale: Option<BTreeSet<Vec<u8>>>,
    /// The owner that `--owner` gives.
    owner: Owner,
    /// Present if the source has sent an archive.
    archive: Option<LocalAccounts>,
    user: User,
    location: Location,
    history: Arc<HistoryEntry>,
    staging: Staging,
    hash_index: TreeIndex,
    states: Box<[AtomicU32]>,
    marks: Box<[Marks]>,
    making_folder: Mutex<()>,
    /// The kernel lets one thread at a time write to a file, and the others spin. Here they sleep.
    writing: [Mutex<()>; WRITE_LOCKS],
    held: HeldPieces,
    write_behind: WriteBehind,
    anchors: RwLock<HashMap<EntryId, Arc<Anchors>>>,
    recipes: RecipeHistory,
}

/// The ids of the user that the transfer runs as.
#[derive(Clone, Copy)]
struct User {
    uid: u32,
    gid: u32,
}

/// Digests of how a file stood, at the destination and in staging, that show whether it was touched.
#[derive(Default)]
struct Marks {
    old: AtomicU64,
    staged: AtomicU64,
}

/// The name that `--exclude` sees at the start of each path. It is empty for `dir/` and for one
/// file.
fn folder_name(manifest: &Manifest) -> &[u8] {
    if manifest.is_one_file() { b"" } else { manifest.name(0) }
}

/// No honest source sends such a name. An entry that had one would pass for this host's own staging or lock.
fn find_reserved(manifest: &Manifest) -> Option<(EntryId, io::Error)> {
    let id = manifest.ids().find(|&id| is_staging(manifest.name(id)))?;
    Some((id, io::Error::other("names like .covey-*.part are kept for staging")))
}

impl Destination {
    /// Looks at the destination, takes up any earlier staging, and checks for space.
    pub(crate) fn open(payload: Payload, options: DestinationOptions) -> anyhow::Result<Self> {
        let DestinationOptions {
            job,
            key,
            history,
            hash_index,
            user_paths,
            dest,
            mut write_options,
            rules,
            archive,
            is_pull,
            stale,
            staged_at,
        } = options;
        write_options.atomic &= !payload.manifest().is_one_file();
        write_options.delete |=
            !payload.manifest().is_one_file() && stale.as_ref().is_some_and(|it| !it.is_empty());
        ensure!(
            !write_options.atomic || !payload.manifest().has_several_sources(),
            "--atomic needs one folder"
        );
        let filter = Filter::new(&rules)?.in_folder(folder_name(payload.manifest()))?;
        let owner =
            write_options.owner.as_deref().map(Owner::find).transpose()?.unwrap_or_default();
        ensure!(
            os::HAS_MODES || write_options.mode.is_none(),
            "--mode does not apply on Windows, where a file takes its folder's access rules"
        );
        if let Some((id, error)) =
            find_reserved(payload.manifest()).or_else(|| os::find_unfit(payload.manifest()))
        {
            let path = payload.manifest().path(id);
            bail!("cannot write {}: {error}", String::from_utf8_lossy(&path));
        }
        ensure!(
            archive == payload.manifest().archive().is_some(),
            "the source's list of files disagrees with the job about --archive"
        );
        if archive {
            crate::archive::check_supported()?;
        }
        let privacy = if archive && is_pull { Privacy::Required } else { Privacy::Any };
        let archive =
            payload.manifest().archive().map(|it| LocalAccounts::find(it, owner)).transpose()?;
        let location =
            Location::find(&user_paths, &dest, payload.manifest(), &write_options, privacy)?;
        let staging =
            Staging::for_location(&location, payload.manifest(), &write_options, key, staged_at)?;
        let root = (location.real.as_path(), staging.home().file());
        let destination = Self {
            hash_index: TreeIndex::new(&hash_index, root, &rules, &payload),
            staging,
            states: payload.manifest().ids().map(|_| AtomicU32::new(0)).collect(),
            marks: payload.manifest().ids().map(|_| Marks::default()).collect(),
            payload,
            job,
            write_options,
            rules,
            filter,
            stale,
            owner,
            archive,
            user: User { uid: os::own_uid(), gid: os::own_gid() },
            location,
            history,
            making_folder: Mutex::default(),
            writing: Default::default(),
            held: HeldPieces::default(),
            write_behind: WriteBehind::default(),
            anchors: RwLock::default(),
            recipes: RecipeHistory::default(),
        };
        destination.history.set_root(&written_paths::path_names(&destination.location.real));
        destination.check_not_superseded()?;
        if let Err(error) = destination.prepare() {
            destination.close(destination.is_resumed());
            return Err(error);
        }
        Ok(destination)
    }

    /// Where the root lands, with no symlink in the path.
    pub(crate) fn real_path(&self) -> &std::path::Path {
        &self.location.real
    }

    /// Whether the commit removes all that the source lacks, and spares nothing.
    pub(crate) fn removes_all_else(&self) -> bool {
        self.write_options.atomic
            || (self.write_options.delete && self.stale.is_none() && self.filter.is_empty())
    }

    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        if self.write_options.dry_run {
            self.compare_piece(piece);
            return Ok(());
        }
        if let Some(segment) = self.payload.range(piece.index()) {
            return self
                .write_range(segment, piece.bytes())
                .map_err(|error| self.cannot_stage(segment.entry, error));
        }
        let mut old = self.old_versions();
        let mut staged = None;
        for segment @ Segment { entry, .. } in self.payload.segments(piece.index()) {
            let written =
                self.write_small(entry, &piece.bytes()[segment.within()], &mut old, &mut staged);
            written.map_err(|error| self.cannot_stage(entry, error))?;
        }
        Ok(())
    }

    /// Reads a piece that has been written or kept, before, during or after the commit.
    pub(crate) fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        if self.write_options.dry_run && self.held.read(piece, bytes) {
            return Ok(());
        }
        let mut old = self.old_versions();
        let mut staged = self.in_staging();
        for segment @ Segment { entry, .. } in self.payload.segments(piece) {
            ensure!(!self.is(entry, VANISHED), "{} was left out", self.display_path(entry));
            let from_staging = staged
                .as_mut()
                .filter(|_| self.is(entry, STAGED))
                .and_then(|it| it.read(entry).ok());
            let tree =
                if self.is(entry, STAGED) { &mut old.0 } else { self.tree_of_old(entry, &mut old) };
            let file = from_staging.map_or_else(|| tree.read(entry), Ok);
            let read = file.and_then(|file| {
                crate::read_segment(&self.payload, &file, segment, &mut bytes[segment.within()])
            });
            read.map_err(|error| {
                anyhow!("cannot read back {}: {error}", self.display_path(entry))
            })?;
        }
        Ok(())
    }

    /// Removes whatever is still staged or, with `keep`, leaves it if a later transfer could find
    /// it. Returns true if the staging was left.
    pub(crate) fn close(&self, keep: bool) -> bool {
        let keep = self.write_behind.finish().is_ok() && keep && self.staging.is_resumable();
        if keep {
            self.staging.release();
        } else if let Err(error) = self.staging.remove() {
            tracing::warn!("{error:#}");
        }
        keep
    }

    /// Whether this transfer has adopted an earlier one's staging, which may hold far more than has
    /// been found in it so far.
    pub(crate) fn is_resumed(&self) -> bool {
        self.staging.is_adopted()
    }

    fn write_range(&self, Segment { entry, offset, .. }: Segment, bytes: &[u8]) -> io::Result<()> {
        let mut staged = self.in_staging().ok_or(ErrorKind::NotFound)?;
        let file = staged.open_file(entry, Folder::write)?;
        self.check_unfinished(entry, &file)?;
        let turn = self.writing[entry as usize % WRITE_LOCKS].lock();
        self.write_bytes(entry, &file, bytes, offset)?;
        drop(turn);
        if crate::is_huge(&self.payload, entry) {
            self.write_behind.wrote(file, offset, bytes.len() as u64)
        } else {
            os::close(file)
        }
    }

    /// The tree that has the file which may stay: the destination, or else the snapshot of `--link-dest`.
    fn tree_of_old<'a, 'b>(
        &self,
        id: EntryId,
        (dest, basis): &'a mut OldVersions<'b>,
    ) -> &'a mut Cursor<'b> {
        basis.as_mut().filter(|_| self.is(id, LINKS)).unwrap_or(dest)
    }

    /// Opens the file that may stay, in order to compare it with the source's.
    fn open_old(&self, id: EntryId, old: &mut OldVersions) -> Option<File> {
        let file = self.tree_of_old(id, old).read(id).ok()?;
        if self.may_stay(id) {
            self.hash_index.before_read(id, &file);
        } else {
            self.hash_index.distrust(id);
        }
        Some(file)
    }

    /// Whether the destination's file can stay as it is, as far as it has been compared.
    fn may_stay(&self, id: EntryId) -> bool {
        self.is(id, KEEPABLE) && !self.is(id, DIFFERS | STAGED | PREFILLED | LEFT_OUT)
    }

    /// Whether the old file has exactly these bytes.
    fn compare_small(&self, id: EntryId, bytes: &[u8], old: &mut OldVersions) -> bool {
        let mut before = vec![0; if self.is(id, SAME_SIZE) { bytes.len() } else { 0 }];
        let same = before.len() == bytes.len()
            && self
                .open_old(id, old)
                .is_some_and(|file| os::read_at(&file, &mut before, 0).is_ok())
            && before == bytes;
        if !same {
            self.set(id, DIFFERS);
        }
        same
    }

    fn write_small<'a>(
        &'a self,
        id: EntryId,
        bytes: &[u8],
        old: &mut OldVersions,
        staged: &mut Option<Cursor<'a>>,
    ) -> io::Result<()> {
        if self.compare_small(id, bytes, old) && self.is(id, KEEPABLE) && !self.is(id, PREFILLED) {
            return Ok(());
        }
        let staged = match staged {
            Some(staged) => staged,
            None => staged.insert(self.ensure_staging()?),
        };
        // The root is the staging itself, and stays private until the commit.
        if id == 0 {
            let file = staged.open_file(0, Folder::write)?;
            os::write_at(&file, bytes, 0)?;
            self.mark_unfinished(0, &file)?;
            os::close(file)?;
        } else {
            let (folder, name) = self.ensure_parent(id, staged)?;
            if self.is(id, PREFILLED) {
                folder.remove(name)?;
            }
            // The staging is private, so a file can start with its mode, which saves changing it.
            let file =
                folder.create_with_mode(name, (self.wanted().meta(id).mode & 0o777) | 0o600)?;
            self.write_bytes(id, &file, bytes, 0)?;
            if self.manifest().extents(id).is_some() {
                file.set_len(bytes.len() as u64)?;
            }
            let finished = self.finish_file(id, &file, (folder, name))?;
            self.mark_finished(id, finished);
            os::close(file)?;
        }
        self.set(id, STAGED);
        Ok(())
    }

    /// In a sparse file, blocks of zeros are left as holes.
    fn write_bytes(&self, id: EntryId, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        let is_hole = || os::data_in(file, offset..offset + bytes.len() as u64).next().is_none();
        if self.manifest().extents(id).is_none() || (self.is(id, PREFILLED) && !is_hole()) {
            return os::write_at(file, bytes, offset);
        }
        let blank = Vec::from_iter(bytes.chunks(BLOCK_BYTES).map(is_zeros));
        let mut at = 0;
        for run in blank.chunk_by(|a, b| a == b) {
            let end = bytes.len().min(at + run.len() * BLOCK_BYTES);
            if !run[0] {
                os::write_at(file, &bytes[at..end], offset + at as u64)?;
            }
            at = end;
        }
        Ok(())
    }

    /// The owner comes first, since a change of owner clears set-id bits.
    fn finish_file(
        &self,
        id: EntryId,
        file: &File,
        (folder, name): (&Folder, &[u8]),
    ) -> io::Result<Stat> {
        let meta = self.meta_for(id, file)?;
        let owner = self.wanted().owner_of(id);
        os::set_owner(file, owner).map_err(|error| cannot_give_owner(owner, error))?;
        let Some(rights) = self.wanted().archived(id) else {
            return os::finish(file, (folder, name), meta);
        };
        rights.give_attributes(Holder::Open(file), meta.mode)?;
        let finished = os::finish(file, (folder, name), meta)?;
        rights.check_given(&finished, meta.mode).map(|()| finished)
    }

    fn wanted(&self) -> Wanted<'_> {
        Wanted {
            manifest: self.manifest(),
            mode: self.write_options.mode,
            owner: self.owner,
            accounts: self.archive.as_ref(),
            is_root_given: self.location.is_given,
        }
    }

    /// Like [`Wanted::meta`], for an entry that already has the ACL which it is to keep.
    fn meta_for(&self, id: EntryId, file: &File) -> io::Result<Meta> {
        let meta = self.wanted().meta(id);
        if !self.is(id, KEEPS_MASK) {
            return Ok(meta);
        }
        Ok(Meta { mode: os::acl::with_mask_of(meta.mode, Stat::of(file)?.meta.mode), ..meta })
    }

    fn manifest(&self) -> &Manifest {
        self.payload.manifest()
    }

    fn is(&self, id: EntryId, any_of: State) -> bool {
        self.states[id as usize].load(Acquire) & any_of != 0
    }

    fn set(&self, id: EntryId, flags: State) {
        self.states[id as usize].fetch_or(flags, AcqRel);
    }

    fn clear(&self, id: EntryId, flags: State) {
        self.states[id as usize].fetch_and(!flags, AcqRel);
    }

    /// Whether the commit alters anything of this entry but its time.
    fn changes(&self, id: EntryId) -> bool {
        !matches!(self.manifest().entry(id).kind, Kind::Skipped(_))
            && !self.is(id, LEFT_OUT)
            && (!self.is(id, EXISTS) || self.is(id, DIFFERS | WRONG_RIGHTS))
    }

    fn at_dest(&self) -> Cursor<'_> {
        Cursor::new(&self.location.root_entry, self.manifest())
    }

    fn in_staging(&self) -> Option<Cursor<'_>> {
        self.staging.made().map(|root_entry| Cursor::new(root_entry, self.manifest()))
    }

    fn display_path(&self, id: EntryId) -> String {
        display_path(&self.location.path, self.manifest(), id).display().to_string()
    }

    /// An entry's path in a notice: from the root, or else the root's own name.
    fn notice_path(&self, id: EntryId) -> Vec<u8> {
        match self.location.path.file_name() {
            Some(name) if id == 0 => name.as_encoded_bytes().into(),
            _ => self.manifest().path(id),
        }
    }
}

fn cannot_give_owner(Owner { uid, gid }: Owner, error: io::Error) -> io::Error {
    let uid = uid.map(|it| it.to_string()).unwrap_or_default();
    let gid = gid.map(|it| format!(":{it}")).unwrap_or_default();
    io::Error::other(format!("cannot give it the owner {uid}{gid}: {error}"))
}

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK_BYTES).all(|block| *block == [0; BLOCK_BYTES][..block.len()])
}

#[cfg(test)]
mod tests {
    use covey_chunking::{ArchiveBuilder, Builder, Item, Rights, Special};

    use super::*;

    #[test]
    fn a_source_cannot_send_an_archive_that_the_job_has_not_asked_for() {
        assert!(refusal_of_a_disk("disk", false).contains("--archive"));
    }

    #[test]
    fn a_source_cannot_put_a_device_where_the_commit_lock_would_be() {
        assert!(
            refusal_of_a_disk(".covey-063a6f5de091294f.part", true).contains("kept for staging")
        );
    }

    fn refusal_of_a_disk(name: &str, is_archive_wanted: bool) -> String {
        let mut builder = Builder::default();
        let mut archive = ArchiveBuilder::default();
        let disk = Item::Special(Special::Block { major: 8, minor: 0 });
        for (depth, name, item) in [(0, "", Item::Folder), (1, name, disk)] {
            builder.push(depth, name.as_bytes(), Meta::default(), item).unwrap();
            archive.push(Rights::default()).unwrap();
        }
        let (payload, _) =
            Payload::of(builder.finish_with(Some(archive.finish())).unwrap()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let dest = folder.path().join("h1").to_str().unwrap().to_owned();
        let options = DestinationOptions {
            job: JobId(1),
            key: PublicKey([0; 32]),
            history: CommitHistory::default().begin(JobId(1), &dest).into(),
            hash_index: HashIndex::default(),
            user_paths: crate::RunAs::default().assume().unwrap(),
            dest,
            write_options: WriteOptions::default(),
            rules: FilterRules::default(),
            archive: is_archive_wanted,
            is_pull: true,
            stale: None,
            staged_at: Box::new(drop),
        };
        let error = Destination::open(payload, options).err().unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        error.to_string()
    }
}
