//! The part of an artifact that a filter takes, as a payload of its own.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::ensure;
use covey_chunking::{
    Builder, EntryId, Filter, FilterRules, Item, Kind, Manifest, Payload, PieceIndex,
};

use super::reader::ArtifactReader;

pub(super) struct Subset {
    pub(super) payload: Payload,
    pub(super) listing: Vec<u8>,
    /// For each entry, the artifact's entry that has its bytes.
    origins: Vec<EntryId>,
}

impl Subset {
    /// `None` if the filter takes all of the artifact.
    pub(super) fn of(whole: &Manifest, rules: &FilterRules) -> anyhow::Result<Option<Self>> {
        let filter = Filter::new(rules)?.in_folder(b"")?;
        if filter.is_empty() {
            return Ok(None);
        }
        let taken = taken_entries(whole, &filter);
        let has_files =
            taken.iter().any(|&id| !matches!(whole.entry(id).kind, Kind::Folder { .. }));
        ensure!(
            has_files && (!whole.is_one_file() || filter.takes(whole.name(0), false)),
            "the filter matches nothing in the artifact"
        );
        if taken.len() == whole.ids().len() {
            return Ok(None);
        }
        let mut builder = Builder::default();
        let mut origins = Vec::new();
        // The new entry that first has each of the artifact's files.
        let mut files = BTreeMap::new();
        for id in taken {
            let origin = if let Kind::HardLink { to } = whole.entry(id).kind { to } else { id };
            let item = match whole.entry(origin).kind {
                _ if let Some(&first) = files.get(&origin) => Item::HardLink(first),
                Kind::File { size_bytes } => {
                    files.insert(origin, origins.len() as EntryId);
                    Item::File { size_bytes, extents: whole.extents(origin).map(Vec::from) }
                }
                Kind::Folder { .. } => Item::Folder,
                Kind::Symlink { .. } => Item::Symlink(whole.target(id)),
                Kind::Skipped(why) => Item::Skipped(why),
                Kind::HardLink { .. } | Kind::Special(_) => continue,
            };
            let depth = std::iter::successors(Some(id), |&id| Some(whole.entry(id).parent))
                .take_while(|&id| id != 0)
                .count();
            builder.push(depth, whole.name(id), whole.entry(origin).meta, item)?;
            origins.push(origin);
        }
        let (payload, listing) = Payload::of(builder.finish()?)?;
        Ok(Some(Self { payload, listing, origins }))
    }

    pub(super) fn read(
        &self,
        reader: &mut ArtifactReader,
        piece: PieceIndex,
        bytes: &mut [u8],
    ) -> anyhow::Result<()> {
        if !self.payload.data_pieces().contains(&piece) {
            bytes.copy_from_slice(
                &self.listing[self.payload.descriptor().listing.offset(piece) as usize..]
                    [..bytes.len()],
            );
        }
        for segment in self.payload.segments(piece) {
            let range = segment.offset..segment.offset + segment.length as u64;
            reader
                .file_range(self.origins[segment.entry as usize], range)
                .read_exact(&mut bytes[segment.within()])?;
        }
        Ok(())
    }
}

/// As at a push's source, a filter that picks files leaves out the folders that have none.
fn taken_entries(whole: &Manifest, filter: &Filter) -> Vec<EntryId> {
    let is_folder = |id| matches!(whole.entry(id).kind, Kind::Folder { .. });
    let mut is_taken = vec![true; whole.ids().len()];
    for id in whole.ids().skip(1) {
        is_taken[id as usize] = is_taken[whole.entry(id).parent as usize]
            && filter.takes(&whole.path(id), is_folder(id));
    }
    for id in whole.ids().skip(1).rev().filter(|&id| filter.picks_files() && is_folder(id)) {
        is_taken[id as usize] &= whole.children(id).any(|child| is_taken[child as usize]);
    }
    whole.ids().filter(|&id| is_taken[id as usize]).collect()
}
