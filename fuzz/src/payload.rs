//! Manifests, compressed pieces and recipes.

use std::sync::LazyLock;

use covey_base::frame;
use covey_chunking::*;

static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..1500u32).flat_map(|number| format!("{} ", number * number).into_bytes()).collect()
});

/// Any manifest that decodes stays inside its root, and divides soundly into pieces.
pub fn manifest(bytes: &[u8]) -> bool {
    let Ok(manifest) = Manifest::decode(bytes) else { return false };
    assert_eq!(Manifest::decode(&manifest.encode()).as_ref(), Ok(&manifest));
    for id in manifest.ids().skip(1) {
        assert!(matches!(manifest.entry(manifest.entry(id).parent).kind, Kind::Folder { .. }));
        let path = manifest.path(id);
        assert!(path.split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b"..")));
    }
    // A manifest of terabytes is sound too, and only slow to divide.
    if manifest.ids().all(|id| manifest.data_bytes(id) < 1 << 28) {
        let (payload, _) = Payload::of(manifest).unwrap();
        for piece in payload.data_pieces() {
            let segments = payload.segments(piece);
            assert_eq!(segments.last().unwrap().within().end, payload.length(piece));
            assert!(
                segments
                    .iter()
                    .all(|it| it.offset + it.length as u64 <= payload.manifest().size(it.entry))
            );
        }
    }
    true
}

pub(crate) fn manifest_seed(is_archive: bool) -> Vec<u8> {
    let mut builder = Builder::default();
    let file = |size_bytes, extents| Item::File { size_bytes, extents };
    let items = [
        (0, "r", Item::Folder),
        (1, "a.", Item::Folder),
        (2, ".b", file(70_000, None)),
        (2, "c", file(9, None)),
        (1, "d", Item::Symlink(b"../..")),
        (1, "e", Item::HardLink(3)),
        (1, "f", file(1 << 20, Some(vec![5..9, 90_000..99_000]))),
    ];
    for (depth, name, item) in items {
        builder.push(depth, name.as_bytes(), Meta::default(), item).unwrap();
    }
    let archive = is_archive.then(|| {
        builder
            .push(1, b"g", Meta::default(), Item::Special(Special::Block { major: 8, minor: 1 }))
            .unwrap();
        builder.push(1, b"h", Meta::default(), Item::HardLink(4)).unwrap();
        let mut archive = ArchiveBuilder::default();
        for uid in [0, 0, 5, 5, 0, 6, 6, 5, 0] {
            archive
                .push(Rights::new(uid, 7, &[(b"user.a".into(), vec![1; uid as usize])].into()))
                .unwrap();
        }
        let mut archive = archive.finish();
        archive.add_name(Account::User(5), "games").unwrap();
        archive
    });
    builder.finish_with(archive).unwrap().encode()
}

/// No compressed bytes pass for a piece that they do not expand to.
pub fn compressed(bytes: &[u8]) -> bool {
    let mut builder = Builder::default();
    let mut piece = vec![0; TEXT.len()];
    let file = Item::File { size_bytes: TEXT.len() as u64, extents: None };
    builder.push(0, b"f", Meta::default(), file).unwrap();
    let (payload, _) = Payload::of(builder.finish().unwrap()).unwrap();
    let is_whole = expand(bytes, &mut piece);
    assert_eq!(payload.verify(0, &piece, &payload.hash(0, &TEXT)).is_ok(), piece == *TEXT);
    is_whole
}

pub(crate) fn compressed_seed() -> Vec<u8> {
    Compressor::default().compress(&TEXT).unwrap()
}

/// Any recipe leaves gaps that are in order and inside the piece.
pub fn recipe(bytes: &[u8]) -> bool {
    let Ok(recipe) = frame::decode::<Recipe>(bytes) else { return false };
    let mut piece = vec![0; TEXT.len()];
    let read = |bytes: &mut [u8], from: u64| {
        TEXT.get(from as usize..from as usize + bytes.len())
            .map(|it| bytes.copy_from_slice(it))
            .is_some()
    };
    let filled = recipe.rebuild(&mut piece, 0..TEXT.len(), 0, None, &mut 0, read);
    let mut end = 0;
    for (start, length) in Recipe::missing(TEXT.len(), &filled) {
        assert!(start >= std::mem::replace(&mut end, start + length));
        let gap = start as usize..end as usize;
        piece[gap.clone()].copy_from_slice(&TEXT[gap]);
    }
    // A recipe that is made up may name true chunks in another order, which the piece's hash then shows.
    assert!(
        piece == *TEXT || filled.iter().any(|range| piece[range.clone()] != TEXT[range.clone()])
    );
    true
}

pub(crate) fn recipe_seed() -> Vec<u8> {
    frame::encode(&Chunker::for_pieces_of(0).describe([&TEXT[..]].into_iter()))
}
