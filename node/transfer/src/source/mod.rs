//! The files that a transfer sends.

mod changes;
mod live;
mod look_up;
mod several;
mod walk;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf, is_separator};
use std::sync::Mutex;

use anyhow::{Context, ensure};
use covey_chunking::{
    EntryId, Filter, FilterRules, Kind, Manifest, Payload, PayloadDescriptor, PieceIndex, Segment,
};
use covey_spec::{ReadOptions, WriteOptions};

use self::changes::{Change, Stamp, edge_digest};
use self::live::EarlyCopies;
use self::walk::Walk;
use crate::archive;
use crate::cursor::{Cursor, RootEntry, display_path};
use crate::hash_index::{HashIndex, TreeIndex};
use crate::os::{self, Folder, Stat, Type};
use crate::trailer::FileProblem;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Any change fails the job.
    Push,
    /// A file may grow, and one that otherwise changes fails alone.
    Pull,
    /// Files may change or vanish, and are sent as they are found.
    LivePush,
    /// A file may grow, and one that otherwise changes ends the transfer before any changed byte is sent.
    PullToStdout,
}

impl Purpose {
    fn is_pull(self) -> bool {
        matches!(self, Self::Pull | Self::PullToStdout)
    }
}

pub struct Source {
    /// Empty if there are several sources.
    path: PathBuf,
    /// The first source, by which the hash index knows them all.
    index_path: PathBuf,
    root: Root,
    payload: Payload,
    listing: Vec<u8>,
    stamps: Vec<Stamp>,
    purpose: Purpose,
    rules: FilterRules,
    filter: Filter,
    bad_files: Mutex<BTreeMap<EntryId, FileProblem>>,
    early_copies: EarlyCopies,
}

enum Root {
    /// The file stays open, since it may also be one of the destinations, and be renamed over.
    File(File),
    Folder(RootEntry),
}

impl Root {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let shown = path.display();
        let cannot_read = || format!("cannot read {shown}");
        // Check the kind first, since even opening a device may have an effect.
        let kind = path.metadata().with_context(cannot_read)?;
        ensure!(kind.is_file() || kind.is_dir(), "{shown} is not a regular file or a folder");
        if kind.is_dir() {
            return Ok(Self::Folder(RootEntry::new(
                Folder::open(path).with_context(cannot_read)?,
                b".",
            )));
        }
        let file = os::open_source(path).with_context(cannot_read)?;
        let stat = Stat::of(&file)?;
        // Files under /proc claim to be empty, and would arrive so.
        let understated =
            os::read_at(&file, &mut [0], stat.size_bytes).is_ok() && Stat::of(&file)? == stat;
        ensure!(
            stat.kind == Type::File && !understated,
            "{shown} holds more than its stated size; send a copy of it"
        );
        // Files under /sys claim to have a page of bytes, whatever they hold.
        let overstated = stat.size_bytes > 0
            && os::read_at(&file, &mut [0], stat.size_bytes - 1)
                .is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof)
            && Stat::of(&file)? == stat;
        ensure!(!overstated, "{shown} holds less than its stated size; send a copy of it");
        Ok(Self::File(file))
    }

    fn of_several(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let members = several::gather(paths)?;
        let any_folder = members.folders.first().context("there is no source")?.1.enter(b".")?;
        Ok(Self::Folder(RootEntry { members: Some(members), ..RootEntry::new(any_folder, b".") }))
    }

    fn file(&self) -> &File {
        match self {
            Self::File(file) => file,
            Self::Folder(root_entry) => root_entry.folder.file(),
        }
    }
}

impl Source {
    /// Lists a push's source. As in rsync, a folder with a slash after it stands for its contents.
    pub fn for_push(
        paths: &[PathBuf],
        rules: &FilterRules,
        read_options: ReadOptions,
        write_options: &WriteOptions,
    ) -> anyhow::Result<Self> {
        let purpose = if read_options.live { Purpose::LivePush } else { Purpose::Push };
        let source = Self::open(paths, rules, read_options, purpose)?;
        let manifest = source.manifest();
        let shown = shown(&source.path);
        ensure!(
            !write_options.atomic || !manifest.has_several_sources(),
            "--atomic needs one folder to take DEST's place, and not several sources or a wildcard"
        );
        for (flag, is_given) in
            [("--delete", write_options.delete), ("--link-dest", write_options.link_dest.is_some())]
        {
            ensure!(
                !is_given || !manifest.is_one_file(),
                "{flag} needs a folder, and {shown} is a file"
            );
        }
        ensure!(
            !write_options.removes() || manifest.is_one_file() || has_entries(manifest),
            "{shown} is empty, and would empty the destination; refusing"
        );
        Ok(source)
    }

    /// `paths` has at least one.
    pub(crate) fn open(
        paths: &[PathBuf],
        rules: &FilterRules,
        read_options: ReadOptions,
        purpose: Purpose,
    ) -> anyhow::Result<Self> {
        if read_options.archive {
            archive::check_supported()?;
        }
        let (path, root) = match paths {
            [path] if !several::is_pattern(path) => (path.as_path(), Root::open(path)?),
            _ => (Path::new(""), Root::of_several(paths)?),
        };
        let shown = shown(path);
        let is_folder = matches!(root, Root::Folder(_));
        let name = if is_folder && read_options.contents_only { b"" } else { sent_name(path) };
        let filter = Filter::new(rules)?.in_folder(if is_folder { name } else { b"" })?;
        let walk = Walk::new(path, &filter, read_options, purpose);
        let stat = Stat::of(root.file())?;
        let (manifest, stamps) = match &root {
            Root::File(file) => walk.file(name, file, stat)?,
            Root::Folder(RootEntry { members: Some(members), .. }) => {
                walk.several(members, stat)?
            }
            Root::Folder(RootEntry { folder, .. }) => walk.folder(name, folder, stat)?,
        };
        let taken = if is_folder { has_files(&manifest) } else { filter.takes(name, false) };
        let by_path = rules.matches.iter().any(|rule| rule.contains('/'));
        let hint =
            if by_path { "; a --match with a / must match the whole relative path" } else { "" };
        ensure!(filter.is_empty() || taken, "the filter matches nothing in {shown}{hint}");
        let (payload, listing) =
            Payload::of(manifest).with_context(|| format!("cannot send {shown}"))?;
        let mut source = Self {
            path: path.into(),
            index_path: paths[0].canonicalize().unwrap_or_else(|_| paths[0].clone()),
            root,
            payload,
            listing,
            stamps,
            purpose,
            rules: rules.clone(),
            filter,
            bad_files: Mutex::default(),
            early_copies: EarlyCopies::new(),
        };
        if purpose == Purpose::LivePush {
            source.early_copies = source.copy_small_files();
        }
        Ok(source)
    }

    pub fn descriptor(&self) -> &PayloadDescriptor {
        self.payload.descriptor()
    }

    pub fn manifest(&self) -> &Manifest {
        self.payload.manifest()
    }

    pub(crate) fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub(crate) fn payload(&self) -> &Payload {
        &self.payload
    }

    /// What the index remembers of the files as they were listed.
    pub(crate) fn look_up(&self, index: &HashIndex) -> TreeIndex {
        let tree =
            TreeIndex::new(index, (&self.index_path, self.root.file()), &self.rules, &self.payload);
        for (id, stamp) in self.manifest().ids().zip(&self.stamps) {
            tree.list(id, stamp.version);
        }
        tree.load(&self.payload);
        tree
    }

    /// The files of a pull that have changed or could not be read, or of a live push that have vanished, so far.
    pub(crate) fn bad_files(&self) -> Vec<EntryId> {
        self.bad_files.lock().expect("no holder panics").keys().copied().collect()
    }

    /// Reads a piece, and shows each file to `before_read` first. Returns true if reading the piece a
    /// second time would be costly or unsafe.
    pub(crate) fn read(
        &self,
        piece: PieceIndex,
        bytes: &mut [u8],
        before_read: &dyn Fn(EntryId, &File),
    ) -> anyhow::Result<bool> {
        if piece < self.descriptor().listing_pieces() {
            bytes.copy_from_slice(
                &self.listing[self.descriptor().listing.offset(piece) as usize..][..bytes.len()],
            );
            return Ok(false);
        }
        let mut cursor = self.cursor();
        let mut cold = false;
        for segment @ Segment { entry, .. } in self.payload.segments(piece) {
            let bytes = &mut bytes[segment.within()];
            if self.purpose == Purpose::LivePush {
                self.read_live(&mut cursor, segment, bytes)?;
                continue;
            }
            match (self.read_segment(&mut cursor, segment, bytes, before_read), self.purpose) {
                (Ok((Change::None, was_cold)), _)
                | (Ok((Change::Grew, was_cold)), Purpose::Pull | Purpose::PullToStdout) => {
                    cold |= was_cold
                }
                (read, Purpose::Pull) => {
                    bytes.fill(0);
                    self.mark_bad(
                        entry,
                        if read.is_ok() { FileProblem::Changed } else { FileProblem::Unreadable },
                    );
                }
                (Ok(_), _) => return Err(self.changed(entry)),
                (Err(error), _) => return Err(error).with_context(|| self.cannot_read(entry)),
            }
        }
        Ok(cold || self.purpose.is_pull() || self.payload.range(piece).is_none())
    }

    fn cursor(&self) -> Option<Cursor<'_>> {
        let Root::Folder(root_entry) = &self.root else { return None };
        Some(Cursor::new(root_entry, self.manifest()))
    }

    fn cannot_read(&self, id: EntryId) -> String {
        format!("cannot read the source {}", self.display_path(id).display())
    }

    pub(crate) fn display_path(&self, id: EntryId) -> PathBuf {
        display_path(&self.path, self.manifest(), id)
    }
}

/// The name that a source is sent under. It is empty for one that stands for a folder's contents.
fn sent_name(path: &Path) -> &[u8] {
    let last = path.as_os_str().as_encoded_bytes().rsplit(|&byte| is_separator(byte.into())).next();
    last.filter(|name| !matches!(*name, b"." | b"..")).unwrap_or_default()
}

/// What messages call a source, whose path is empty if there are several.
fn shown(path: &Path) -> String {
    if path.as_os_str().is_empty() {
        "the set of sources".into()
    } else {
        path.display().to_string()
    }
}

fn has_entries(manifest: &Manifest) -> bool {
    contents(manifest).next().is_some()
}

fn has_files(manifest: &Manifest) -> bool {
    contents(manifest).any(|kind| !matches!(kind, Kind::Folder { .. }))
}

/// The kinds of the entries below the root that are sent, or that could not be read.
fn contents(manifest: &Manifest) -> impl Iterator<Item = Kind> {
    let kinds = manifest.ids().skip(1).map(|id| manifest.entry(id).kind);
    kinds.filter(|kind| !matches!(kind, Kind::Skipped(covey_chunking::Skip::Special)))
}
