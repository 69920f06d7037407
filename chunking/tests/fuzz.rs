//! Seeded mutation of everything that a peer can send. `COVEY_FUZZ_ROUNDS` makes it run for longer.

use covey_chunking::*;

fn mutants(original: Vec<u8>) -> impl Iterator<Item = Vec<u8>> {
    let rounds = std::env::var("COVEY_FUZZ_ROUNDS").map_or(20_000, |text| text.parse().unwrap());
    (0..rounds).map(move |seed| {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), original.clone());
        for _ in 0..random.usize(1..4) {
            let (at, from) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            match random.u8(..6) {
                0 => bytes[at] ^= 1 << random.u8(..8),
                1 => bytes[at] = [0, 1, b'.', b'/', 0x7f, 0x80, 0xff][random.usize(..7)],
                2 => _ = bytes.splice(at..at, vec![0xff; random.usize(..9)]),
                3 => {
                    _ = bytes.splice(
                        at..at,
                        original.iter().copied().skip(from).take(random.usize(..20)),
                    )
                }
                4 => bytes.truncate(at + 1),
                _ => _ = bytes.drain(at + 1..(at + random.usize(1..6)).min(bytes.len())),
            }
        }
        bytes
    })
}

fn text() -> Vec<u8> {
    (0..1500u32).flat_map(|number| format!("{} ", number * number).into_bytes()).collect()
}

#[test]
fn any_manifest_that_decodes_stays_inside_its_root_and_divides_soundly() {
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
    let mut accepted = 0;
    for manifest in mutants(builder.finish().unwrap().encode()).flat_map(|it| Manifest::decode(&it))
    {
        accepted += 1;
        assert_eq!(Manifest::decode(&manifest.encode()).as_ref(), Ok(&manifest));
        for id in manifest.ids().skip(1) {
            assert!(matches!(manifest.entry(manifest.entry(id).parent).kind, Kind::Folder { .. }));
            let path = manifest.path(id);
            assert!(
                path.split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."))
            );
        }
        // A manifest of terabytes is sound too, and only slow to divide.
        if manifest.ids().all(|id| manifest.data_bytes(id) < 1 << 28) {
            let (payload, _) = Payload::of(manifest).unwrap();
            for piece in payload.data_pieces() {
                let segments = payload.segments(piece);
                assert_eq!(segments.last().unwrap().within().end, payload.length(piece));
                assert!(segments.iter().all(|it| it.offset + it.length as u64 <= payload.manifest().size(it.entry)));
            }
        }
    }
    assert!(accepted > 100);
}

#[test]
fn no_compressed_piece_passes_for_another() {
    let (text, mut builder) = (text(), Builder::default());
    builder
        .push(0, b"f", Meta::default(), Item::File { size_bytes: text.len() as u64, extents: None })
        .unwrap();
    let (payload, _) = Payload::of(builder.finish().unwrap()).unwrap();
    let (hash, mut piece) = (payload.hash(0, &text), vec![0; text.len()]);
    for squeezed in mutants(Squeezer::default().squeeze(&text).unwrap()) {
        if expand(&squeezed, &mut piece) {
            assert_eq!(payload.verify(0, &piece, &hash).is_ok(), piece == text);
        }
    }
}

#[test]
fn any_recipe_leaves_gaps_that_are_in_order_and_inside_the_piece() {
    let (text, chunker) = (text(), Chunker::for_pieces_of(0));
    let recipe =
        postcard::to_extend(&chunker.describe([&text[..]].into_iter()), Vec::new()).unwrap();
    for recipe in mutants(recipe).flat_map(|bytes| postcard::from_bytes::<Recipe>(&bytes)) {
        let mut piece = vec![0; text.len()];
        let read = |bytes: &mut [u8], from: u64| {
            text.get(from as usize..from as usize + bytes.len())
                .map(|it| bytes.copy_from_slice(it))
                .is_some()
        };
        let filled = recipe.rebuild(&mut piece, (0..text.len(), 0), None, &mut 0, read);
        for (start, length) in Recipe::missing(text.len(), &filled) {
            let gap = start as usize..(start + length) as usize;
            piece[gap.clone()].copy_from_slice(&text[gap]);
        }
        assert!(piece == text);
    }
}
