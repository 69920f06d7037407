//! One tree's remembered hashes, as bytes.
//!
//! The bytes are a header, the id of the boot in which they were written, the records, and the BLAKE3
//! of all that. A record has the hashes of one large file's pieces, or the hash of one pack of small files.

use std::collections::HashMap;
use std::ops::Range;

use covey_chunking::{EntryId, Payload, PieceHash, PieceIndex};

use crate::os::Stat;

const HEADER: &[u8] = b"covey hash index 1\n";

pub(super) type BootId = [u8; 16];
type Key = [u8; 16];

/// One state of one file. No write, and no other file, gives the same inode and ctime again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Version([u8; 8]);

impl Version {
    pub(crate) fn of(stat: &Stat) -> Self {
        let fields = [
            stat.id.0,
            stat.id.1,
            stat.size_bytes,
            stat.meta.modified_seconds as u64,
            stat.meta.modified_nanos.into(),
            stat.changed_ns as u64,
        ];
        let hash = blake3::hash(fields.map(u64::to_le_bytes).as_flattened());
        Self(hash.as_bytes().as_chunks().0[0])
    }
}

/// The pieces of one large file, or one pack, whose files all have a version.
struct Run {
    pieces: Range<PieceIndex>,
    key: Key,
}

fn runs(
    payload: &Payload,
    version_of: impl Fn(EntryId) -> Option<Version>,
) -> impl Iterator<Item = Run> {
    let large_file = |piece| payload.range(piece).map(|range| range.entry);
    let mut rest = payload.data_pieces();
    let next_pieces = move || {
        let first = rest.next()?;
        let file = large_file(first);
        rest.start +=
            rest.clone().take_while(|&it| file.is_some() && large_file(it) == file).count()
                as PieceIndex;
        Some(first..rest.start)
    };
    std::iter::from_fn(next_pieces).filter_map(move |pieces| {
        let mut key = blake3::Hasher::new();
        for segment in payload.segments(pieces.start) {
            key.update(&version_of(segment.entry)?.0);
            key.update(&payload.manifest().size(segment.entry).to_le_bytes());
        }
        // Which bytes a large file's pieces have depends on their size, and on the file's holes.
        if let Some(file) = large_file(pieces.start) {
            key.update(&payload.descriptor().listing.piece_bytes().to_le_bytes());
            for extent in payload.manifest().extents(file).unwrap_or_default() {
                key.update([extent.start, extent.end].map(u64::to_le_bytes).as_flattened());
            }
        }
        Some(Run { pieces, key: *key.finalize().as_bytes().first_chunk()? })
    })
}

/// Encodes the hashes of the pieces whose files all have a version. `None` if a hash is missing.
pub(super) fn encode(
    payload: &Payload,
    boot: BootId,
    version_of: impl Fn(EntryId) -> Option<Version>,
    hash_of: impl Fn(PieceIndex) -> Option<PieceHash>,
) -> Option<Vec<u8>> {
    let mut bytes = [HEADER, &boot].concat();
    for Run { pieces, key } in runs(payload, version_of) {
        bytes.extend(key);
        bytes.extend((pieces.len() as u32).to_le_bytes());
        for piece in pieces {
            bytes.extend(hash_of(piece)?);
        }
    }
    bytes.extend(<[u8; 32]>::from(blake3::hash(&bytes)));
    Some(bytes)
}

/// Where each record's hashes are in `bytes`. `None` if those are damaged, or of another format or boot.
fn decode(bytes: &[u8], boot: BootId) -> Option<HashMap<Key, Range<usize>>> {
    let (body, checksum) = bytes.split_last_chunk::<32>()?;
    if blake3::hash(body) != *checksum {
        return None;
    }
    // A crash can keep a write and lose its ctime, or the other way round.
    let mut rest = body.strip_prefix(HEADER)?.strip_prefix(&boot)?;
    let mut records = HashMap::new();
    while let Some((&key, after_key)) = rest.split_first_chunk() {
        let (&count, hashes) = after_key.split_first_chunk()?;
        let length = (u32::from_le_bytes(count) as usize).checked_mul(size_of::<PieceHash>())?;
        rest = hashes.get(length..)?;
        records.insert(key, body.len() - hashes.len()..body.len() - rest.len());
    }
    Some(records)
}

/// The remembered hashes that still hold for a payload.
#[derive(Default)]
pub(super) struct Table {
    bytes: Vec<u8>,
    /// Runs of pieces, in order, each with where its hashes start in `bytes`.
    runs: Vec<(Range<PieceIndex>, usize)>,
}

impl Table {
    pub(super) fn new(
        bytes: Vec<u8>,
        payload: &Payload,
        boot: BootId,
        version_of: impl Fn(EntryId) -> Option<Version>,
    ) -> Self {
        let Some(records) = decode(&bytes, boot) else { return Self::default() };
        let runs = runs(payload, version_of).filter_map(|Run { pieces, key }| {
            let hashes = records.get(&key)?;
            (hashes.len() == pieces.len() * size_of::<PieceHash>())
                .then_some((pieces, hashes.start))
        });
        Self { runs: runs.collect(), bytes }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn hash(&self, piece: PieceIndex) -> Option<PieceHash> {
        let (pieces, at) = self.run(piece)?;
        self.bytes[*at..].as_chunks().0.get((piece - pieces.start) as usize).copied()
    }

    pub(super) fn run(&self, piece: PieceIndex) -> Option<&(Range<PieceIndex>, usize)> {
        let at = self.runs.partition_point(|(pieces, _)| pieces.end <= piece);
        self.runs.get(at).filter(|(pieces, _)| pieces.contains(&piece))
    }
}

#[cfg(test)]
mod tests {
    use covey_chunking::{Builder, Item, Meta};

    use super::*;
    use crate::os::Type;

    const BOOT: BootId = [1; 16];
    /// Two large files of 3 and 2 pieces, and then a pack of two small files.
    const SIZES: [u64; 4] = [70_000, 40_000, 10, 20];

    fn payload(sizes: &[u64], extents: Option<Range<u64>>) -> Payload {
        let mut builder = Builder::default();
        builder.push(0, b"", Meta::default(), Item::Folder).unwrap();
        let mut extents = extents.map(|extent| vec![extent]);
        for (name, &size_bytes) in (b'a'..).zip(sizes) {
            let file = Item::File { size_bytes, extents: extents.take() };
            builder.push(1, &[name], Meta::default(), file).unwrap();
        }
        Payload::of(builder.finish().unwrap()).unwrap().0
    }

    fn stat(id: EntryId) -> Stat {
        Stat {
            kind: Type::File,
            meta: Meta::default(),
            size_bytes: SIZES[(id as usize - 1) % SIZES.len()],
            allocated_bytes: 0,
            uid: 0,
            gid: 0,
            links: 1,
            id: (7, id.into()),
            changed_ns: 5,
        }
    }

    fn unchanged(id: EntryId) -> Option<Version> {
        Some(Version::of(&stat(id)))
    }

    fn saved(version_of: impl Fn(EntryId) -> Option<Version>) -> Vec<u8> {
        encode(&payload(&SIZES, None), BOOT, version_of, |piece| Some([piece as u8; 32])).unwrap()
    }

    /// The pieces that have a hash, each of which must be the one that was saved.
    fn remembered(
        bytes: Vec<u8>,
        payload: &Payload,
        boot: BootId,
        version_of: impl Fn(EntryId) -> Option<Version>,
    ) -> Vec<u8> {
        let table = Table::new(bytes, payload, boot, version_of);
        Vec::from_iter(payload.data_pieces().filter_map(|piece| Some(table.hash(piece)?[0])))
    }

    #[test]
    fn any_change_of_a_version_forgets_that_file_and_its_pack_alone() {
        let payload = payload(&SIZES, None);
        assert_eq!(remembered(saved(unchanged), &payload, BOOT, unchanged), [0, 1, 2, 3, 4, 5]);
        let changes: [fn(&mut Stat); 6] = [
            |it| it.id.0 += 1,
            |it| it.id.1 += 100,
            |it| it.size_bytes += 1,
            |it| it.meta.modified_seconds += 1,
            |it| it.meta.modified_nanos += 1,
            |it| it.changed_ns += 1,
        ];
        for change in changes {
            let version_of = |id| {
                let mut stat = stat(id);
                if id == 1 || id == 4 {
                    change(&mut stat);
                }
                Some(Version::of(&stat))
            };
            assert_eq!(remembered(saved(unchanged), &payload, BOOT, version_of), [3, 4]);
        }
    }

    #[test]
    fn a_file_that_is_not_trusted_keeps_its_whole_pack_out() {
        let bytes = saved(|id| unchanged(id).filter(|_| id != 3));
        assert_eq!(remembered(bytes, &payload(&SIZES, None), BOOT, unchanged), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn hashes_follow_their_file_when_others_come_before_it() {
        let payload = payload(&[[100_000].as_slice(), &SIZES].concat(), None);
        let version_of = |id| if id == 1 { None } else { unchanged(id - 1) };
        let table = Table::new(saved(unchanged), &payload, BOOT, version_of);
        assert_eq!([3, 4, 9].map(|piece| table.hash(piece)), [None, Some([0; 32]), Some([5; 32])]);
        assert_eq!(table.run(5).unwrap().0, 4..7);
    }

    #[test]
    fn other_holes_or_another_size_of_piece_forget_a_large_file() {
        let sparse = payload(&SIZES, Some(9..70_000));
        assert_eq!(remembered(saved(unchanged), &sparse, BOOT, unchanged), [3, 4, 5]);
        let larger = payload(&[SIZES.as_slice(), &[40 << 20]].concat(), None);
        assert_eq!(remembered(saved(unchanged), &larger, BOOT, unchanged), [0; 0]);
    }

    #[test]
    fn a_reboot_forgets_everything() {
        assert_eq!(
            remembered(saved(unchanged), &payload(&SIZES, None), [2; 16], unchanged),
            [0; 0]
        );
    }

    #[test]
    fn a_damaged_or_short_table_remembers_nothing() {
        let payload = payload(&SIZES, None);
        let whole = saved(unchanged);
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            for bytes in [damaged, whole[..at].to_vec()] {
                assert_eq!(remembered(bytes, &payload, BOOT, unchanged), [0; 0], "byte {at}");
            }
        }
    }
}
