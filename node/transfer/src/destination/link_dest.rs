//! `--link-dest`: decides which files may become hard links to those of an earlier snapshot.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_chunking::{EntryId, Kind};

use super::location::{expand, expand_near};
use super::plan::Plan;
use super::state::{BASIS, EXISTS, KEEPABLE, LINKS, SAME_SIZE};
use crate::cursor::{Cursor, RootEntry, is_staging};
use crate::os::{Folder, Stat, Type};
use crate::run_as::UserPaths;
use crate::stat_ahead::StatAhead;

/// ext4 allows a file 65,000 names. A copy starts the count again.
const MAX_LINKS: u64 = 60_000;

/// The root's counterpart in the newest folder that matches. As in rsync, that folder stands for DEST, so a
/// source that is sent under its own name is looked for inside it.
pub(super) fn find_snapshot(
    user_paths: &UserPaths,
    glob: &str,
    root: &Path,
    is_named: bool,
) -> anyhow::Result<Option<RootEntry>> {
    let (dest, name) = match (root.parent(), root.file_name()) {
        (Some(dest), Some(name)) if is_named => (dest, Some(name)),
        _ => (root, None),
    };
    let describe = |folder: PathBuf| {
        let path = name.map_or(folder.clone(), |name| folder.join(name)).canonicalize().ok()?;
        // A push that has failed may have left an empty folder.
        let is_empty =
            path.read_dir().ok()?.flatten().all(|it| is_staging(it.file_name().as_encoded_bytes()));
        let metadata = folder.metadata().ok().filter(|_| !is_empty && path != root)?;
        // A push gives its root the source's time of modification, which says nothing of when the push was.
        Some((metadata.created().or(metadata.modified()).ok()?, path))
    };
    // As in rsync, `../monday` is beside DEST, which need not exist yet.
    let matches = match glob.strip_prefix("../").zip(dest.parent()) {
        Some((rest, beside)) => expand(beside, Path::new(rest)),
        None => expand_near(user_paths, glob, dest),
    };
    let newest = matches.into_iter().filter_map(describe).max();
    let Some((.., path)) = newest else { return Ok(None) };
    let folder =
        Folder::open(&path).with_context(|| format!("cannot link to {}", path.display()))?;
    Ok(Some(RootEntry::new(folder, b".")))
}

/// Marks each file that the destination lacks, and that the snapshot has with the right size, time and rights.
/// The scan then compares its bytes, as it does those of any file that may stay.
pub(super) fn find_linkable(plan: &Plan) -> anyhow::Result<()> {
    let (Some(glob), Some(snapshot)) = (&plan.write_options.link_dest, &plan.location.basis) else {
        return Ok(());
    };
    ensure!(
        Stat::of(snapshot.folder.file())?.id.0 == plan.device,
        "cannot link {} to the newest folder like {glob}: they are on different file systems; give --basis to reuse its bytes",
        plan.display_path(0)
    );
    let manifest = plan.manifest();
    let mut ahead = StatAhead::new(snapshot, manifest);
    let mut cursor = Cursor::new(snapshot, manifest);
    let mut further_names = HashMap::<EntryId, u64>::new();
    for id in manifest.ids() {
        if let Kind::HardLink { to } = manifest.entry(id).kind {
            *further_names.entry(to).or_default() += 1;
        }
    }
    // Two files that were one at the snapshot's time must not become one again.
    let mut claimed = HashSet::new();
    for id in manifest.ids().filter(|&id| !plan.is(id, EXISTS)) {
        if let Ok(Some(old)) = ahead.stat(id)
            && can_link(plan, id, &old, &mut cursor)
            && old.links + further_names.get(&id).unwrap_or(&0) < MAX_LINKS
            && claimed.insert(old.id)
        {
            plan.marks.note_old(id, old);
            plan.set(id, BASIS | LINKS | SAME_SIZE | KEEPABLE);
        }
    }
    Ok(())
}

/// A link shares everything with the snapshot's file, so nothing of that may need changing.
pub(super) fn can_link(plan: &Plan, id: EntryId, old: &Stat, snapshot: &mut Cursor) -> bool {
    let owner = plan.wanted().owner_of(id);
    plan.manifest().entry(id).kind == Kind::File { size_bytes: old.size_bytes }
        && old.kind == Type::File
        && old.meta == plan.wanted().meta(id)
        && [0, old.uid].contains(&plan.user.uid)
        && owner.uid.unwrap_or(plan.user.uid) == old.uid
        && owner.gid.is_none_or(|gid| gid == old.gid)
        && plan.wanted().has_archived_attributes(id, snapshot)
        && (plan.manifest().extents(id).is_none()
            || snapshot.read(id).is_ok_and(|it| plan.has_holes_of(id, &it)))
}
