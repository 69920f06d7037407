//! A transfer's destination: what is there already, the staging beside it, and the commit.
//!
//! No file at the destination changes before the commit. A file that is already as it should be
//! is never staged, and its pieces are served from where it is. Everything here runs as the run-as
//! user, so the kernel decides access.
//!
//! There are three layers, and each function takes the lowest that it needs. A [`Plan`] says what is to be
//! written, and knows nothing of the staging. A [`StagedTree`] adds the staging. A [`Destination`] adds the
//! hash index and the history of commits, and stores and serves pieces.

mod commit;
mod compare;
mod delta;
mod diff;
mod dry_run;
mod errors;
mod extras;
mod finish;
mod held;
mod history;
mod in_place;
mod inherit;
mod left_out;
mod link_dest;
mod local_scan;
mod location;
mod marks;
mod metadata;
mod notices;
mod old_file;
mod permissions;
mod pieces;
mod plan;
mod prepare;
mod recheck;
mod remove;
mod rename;
mod staging;
mod state;
mod stream;
mod sync;
mod wanted;
mod written_paths;

use std::collections::BTreeSet;
use std::io::{self};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use anyhow::{bail, ensure};
use covey_chunking::{
    EntryId, Filter, FilterRules, Manifest, Payload, PieceHash, PieceIndex, Recipe, VerifiedPiece,
};
use covey_pki::PublicKey;
use covey_spec::WriteOptions;
use covey_types::JobId;

pub(crate) use self::commit::commit;
use self::delta::Delta;
pub(crate) use self::delta::RecipeHistory;
pub(crate) use self::dry_run::{compare_recipe, dry_run};
use self::held::HeldPieces;
pub use self::history::CommitHistory;
pub(crate) use self::history::HistoryEntry;
use self::inherit::StagedTree;
pub(crate) use self::local_scan::LocalScan;
use self::location::{Location, Privacy};
use self::marks::Marks;
use self::plan::{Plan, User};
pub use self::remove::remove_tree;
use self::staging::Staging;
pub use self::staging::remove_abandoned;
use self::state::{BASIS, EXISTS, PREFILLED};
pub(crate) use self::stream::{StreamBasis, StreamFile};
use self::written_paths::{WrittenPaths, path_names};
use crate::archive::LocalAccounts;
use crate::cursor::is_staging;
use crate::error::TransferError;
use crate::hash_index::HashIndex;
use crate::hash_index::TreeIndex;
use crate::os::{self, Owner, WriteBehind};
use crate::run_as::UserPaths;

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
    plan: Plan,
    staging: Staging,
    job: JobId,
    history: Arc<HistoryEntry>,
    hash_index: TreeIndex,
    delta: Delta,
    /// The kernel lets one thread at a time write to a file, and the others spin. Here they sleep.
    writing: [Mutex<()>; WRITE_LOCKS],
    held: HeldPieces,
    write_behind: WriteBehind,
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
        let hash_index = TreeIndex::new(&hash_index, root, &rules, &payload);
        let plan = Plan {
            states: payload.manifest().ids().map(|_| AtomicU32::new(0)).collect(),
            marks: Marks::new(payload.manifest()),
            device: staging.device(),
            payload,
            write_options,
            rules,
            filter,
            stale,
            owner,
            archive,
            user: User { uid: os::own_uid(), gid: os::own_gid() },
            location,
        };
        let destination = Self {
            plan,
            staging,
            job,
            history,
            hash_index,
            delta: Delta::default(),
            writing: Default::default(),
            held: HeldPieces::default(),
            write_behind: WriteBehind::default(),
        };
        destination.history.set_root(&path_names(&destination.plan.location.real));
        destination.check_not_superseded()?;
        if let Err(error) = prepare::prepare(&destination) {
            destination.close(destination.is_resumed());
            return Err(error);
        }
        Ok(destination)
    }

    pub(crate) fn payload(&self) -> &Payload {
        &self.plan.payload
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.plan.is_dry_run()
    }

    pub(crate) fn removes_all_else(&self) -> bool {
        self.plan.removes_all_else()
    }

    /// Where the root lands, with no symlink in the path.
    pub(crate) fn real_path(&self) -> &std::path::Path {
        &self.plan.location.real
    }

    /// Whether this transfer has adopted an earlier one's staging, which may hold far more than has
    /// been found in it so far.
    pub(crate) fn is_resumed(&self) -> bool {
        self.staging.is_adopted()
    }

    /// Fails if a later job has left this one nothing to do.
    pub(crate) fn check_not_superseded(&self) -> Result<(), TransferError> {
        let later = self.history.later();
        if later.is_empty() {
            return Ok(());
        }
        let own = self.written();
        match later.iter().find(|later| own.yields_to(later, self.plan.manifest())) {
            Some(later) => Err(TransferError::Superseded(format!(
                "left {} as it is: the later job {} has already written it",
                self.plan.display_path(0),
                later.job
            ))),
            None => Ok(()),
        }
    }

    /// The hash that the index has for the bytes which are in a piece's place.
    pub(crate) fn remembered(&self, piece: PieceIndex) -> Option<PieceHash> {
        self.hash_index.remembered(piece)
    }

    /// Whether this host has anything that a piece might be made from. A dry run scans every piece,
    /// so as to fetch none that it does not need.
    pub(crate) fn may_have(&self, piece: PieceIndex) -> bool {
        self.plan.write_options.dry_run
            || self
                .plan
                .payload
                .segments(piece)
                .iter()
                .any(|it| self.plan.is(it.entry, EXISTS | BASIS | PREFILLED))
    }

    /// Whether a piece that counts as stored can be served. A dry run passes over those that it lacks.
    pub(crate) fn can_serve(&self, piece: PieceIndex) -> bool {
        !self.plan.is_dry_run()
            || self.held.has(piece)
            || self.plan.payload.segments(piece).iter().all(|it| self.plan.may_match(it.entry))
    }

    pub(crate) fn held_recipe(&self, piece: PieceIndex) -> Option<Recipe> {
        self.held.recipe(piece)
    }

    pub(crate) fn wants_recipe(&self, piece: PieceIndex) -> bool {
        self.delta.wants_recipe(&self.plan, piece)
    }

    /// Fills what it can of a piece from older files, and gives the ranges that are still missing.
    pub(crate) fn rebuild(
        &self,
        piece: PieceIndex,
        recipe: &Recipe,
        bytes: &mut [u8],
    ) -> Vec<(u32, u32)> {
        self.delta.rebuild(&self.plan, piece, recipe, bytes)
    }

    pub(crate) fn write(&self, piece: &VerifiedPiece) -> anyhow::Result<()> {
        pieces::write(self, piece)
    }

    /// Reads a piece that has been written or kept, before, during or after the commit.
    pub(crate) fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        pieces::read(self, piece, bytes)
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

    fn staged_tree(&self) -> StagedTree<'_> {
        StagedTree { plan: &self.plan, staging: &self.staging }
    }

    fn written(&self) -> WrittenPaths {
        let root = path_names(&self.plan.location.real);
        WrittenPaths::new(
            self.job,
            root,
            self.plan.manifest(),
            &self.plan.write_options,
            &self.plan.rules,
        )
    }
}

#[cfg(test)]
mod tests {
    use covey_chunking::{ArchiveBuilder, Builder, Item, Meta, Rights, Special};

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
