use super::*;
use crate::{DownloaderKind, Subscription};

fn key(seed: u8) -> Keypair {
    Keypair::ed25519_from_bytes([seed; 32]).unwrap()
}

fn empty(job: &[u8], source: &Keypair) -> HashBook {
    HashBook::new(Some(100), 1024, job, source.public())
}

fn signed(job: &[u8], source: &Keypair) -> HashBook {
    let book = HashBook::for_source(Some(100), 1024, job, source.clone());
    for page in 0..2 {
        book.sign_page(page, &Vec::from_iter(book.pieces_of(page).filter_map(hash_of)));
    }
    book.sign_trailer(b"word").unwrap();
    book
}

fn hash_of(piece: PieceIndex) -> Option<PieceHash> {
    Some([piece as u8; 32])
}

fn envelope(book: &HashBook, page: u32) -> Signed {
    match book.page_message(page, Signatures::OfPages) {
        Some(ToDownloader::Hashes { page, .. }) => page,
        other => panic!("{other:?}"),
    }
}

#[test]
fn hashes_are_known_once_their_page_is_here_and_the_trailer_needs_every_page() {
    let source = signed(b"job", &key(1));
    let host = empty(b"job", &key(1));
    host.add_trailer(source.trailer().unwrap().clone()).unwrap();
    host.add_page(envelope(&source, 1)).unwrap();
    assert_eq!([63, 64, 100].map(|piece| host.hash(piece)), [None, Some([64; 32]), None]);
    assert_eq!((host.trailer_body(), host.next_missing_page(0)), (None, 0));

    host.add_page(envelope(&source, 0)).unwrap();
    assert_eq!((host.trailer_body(), host.next_missing_page(0)), (Some(&b"word"[..]), 2));

    let mixed = HashBook::for_source(Some(100), 1024, b"job", key(1));
    mixed.sign_page(0, &[[0; 32]; 64]);
    mixed.add_page(envelope(&source, 1)).unwrap();
    mixed.add_trailer(source.trailer().unwrap().clone()).unwrap();
    assert_eq!(mixed.trailer_body(), None);
}

#[test]
fn another_key_another_job_or_another_kind_is_refused() {
    let host = empty(b"job", &key(1));
    for other in [signed(b"job", &key(2)), signed(b"other job", &key(1))] {
        assert_eq!(host.add_page(envelope(&other, 0)), Err(Violation::Forged));
        assert_eq!(host.add_trailer(other.trailer().unwrap().clone()), Err(Violation::Forged));
    }
    let source = signed(b"job", &key(1));
    assert_eq!(host.add_page(source.trailer().unwrap().clone()), Err(Violation::Forged));
}

#[test]
fn a_page_with_any_byte_changed_or_added_is_refused() {
    let host = empty(b"job", &key(1));
    let page = envelope(&signed(b"job", &key(1)), 1);
    for at in (0..page.0.len()).step_by(13) {
        let mut altered = page.clone();
        altered.0[at] ^= 1;
        assert_eq!(host.add_page(altered), Err(Violation::Forged), "byte {at}");
    }
    let unknown_field = [0x78, 0x01];
    let padded = Signed([&page.0[..], &unknown_field].concat());
    assert_eq!(host.add_page(padded), Err(Violation::Forged));
}

/// A source of `pages` pages, all but the first of which are in one summary, and an empty book for a host.
fn summarized(pages: u32) -> (HashBook, impl Fn() -> HashBook) {
    let piece_count = 64 * pages - 5;
    let source = HashBook::for_source(Some(piece_count), 1024, b"job", key(1));
    source.sign_page(0, &Vec::from_iter((0..64).filter_map(hash_of)));
    source.sign_summary(1..pages, hash_of).unwrap();
    source.sign_trailer(b"word").unwrap();
    (source, move || HashBook::new(Some(piece_count), 1024, b"job", key(1).public()))
}

/// Delivers all that a subscription has for now, and returns how many messages that took.
fn deliver(subscription: &mut Subscription, from: &HashBook, to: &HashBook) -> usize {
    let add = |message| match message {
        ToDownloader::Hashes { page, .. } => to.add_page(page).unwrap(),
        ToDownloader::Summary { summary } => to.add_summary(summary).unwrap(),
        ToDownloader::ProvedHashes(page) => to.add_proved_page(page).unwrap(),
        other => panic!("{other:?}"),
    };
    std::iter::from_fn(|| subscription.poll_message(from)).map(add).count()
}

fn subscribed(takes: Signatures) -> Subscription {
    let mut subscription = Subscription::new(DownloaderKind::Host, takes);
    subscription.subscribe();
    subscription
}

#[test]
fn a_host_that_remembers_a_file_needs_one_message_for_it_and_proves_its_pages_to_peers() {
    let (source, new_host) = summarized(50);
    let mut previous = new_host();
    let mut subscription = subscribed(Signatures::OfPagesAndSummaries);
    assert_eq!(deliver(&mut subscription, &source, &previous), 2);
    assert_eq!((previous.next_missing_page(0), previous.next_unknown_page(0)), (1, 50));
    assert!(!previous.fill_summary(1, |piece| hash_of(piece + u32::from(piece == 3000))));
    assert!(!previous.fill_summary(1, |piece| hash_of(piece).filter(|_| piece != 3000)));
    assert_eq!(previous.unexpanded(7), Some(1..50));
    assert!(previous.fill_summary(7, hash_of));

    for _hop in 0..2 {
        let peer = new_host();
        let mut subscription = subscribed(Signatures::OfPagesAndSummaries);
        subscription.expand(1..50).unwrap();
        assert_eq!(deliver(&mut subscription, &previous, &peer), 51);
        peer.add_trailer(source.trailer().unwrap().clone()).unwrap();
        assert_eq!(peer.trailer_body(), Some(&b"word"[..]));
        previous = peer;
    }
}

#[test]
fn a_downloader_of_version_1_gets_only_signed_pages() {
    let (source, new_host) = summarized(10);
    let old = new_host();
    assert_eq!(deliver(&mut subscribed(Signatures::OfPages), &source, &old), 10);
    assert!(old.summary(5).is_none() && old.next_missing_page(0) == 10);

    let holder = new_host();
    deliver(&mut subscribed(Signatures::OfPagesAndSummaries), &source, &holder);
    assert!(holder.fill_summary(1, hash_of));
    assert_eq!(deliver(&mut subscribed(Signatures::OfPages), &holder, &new_host()), 1);
}

#[test]
fn an_altered_proof_and_a_summary_that_overlaps_or_overruns_are_refused() {
    let (source, new_host) = summarized(10);
    let holder = new_host();
    deliver(&mut subscribed(Signatures::OfPagesAndSummaries), &source, &holder);
    holder.fill_summary(1, hash_of);
    let Some(ToDownloader::ProvedHashes(page)) =
        holder.page_message(4, Signatures::OfPagesAndSummaries)
    else {
        panic!()
    };
    let alterations: [fn(&mut ProvedPage); 6] = [
        |it| it.number += 1,
        |it| it.number = u32::MAX,
        |it| it.hashes[40] ^= 1,
        |it| it.hashes.push(0),
        |it| it.proof[40] ^= 1,
        |it| it.summary.0[60] ^= 1,
    ];
    for alter in alterations {
        let mut altered = page.clone();
        alter(&mut altered);
        let host = new_host();
        assert_eq!(host.add_proved_page(altered), Err(Violation::Forged));
        assert!((0..10).all(|page| !host.has_page(page)));
    }
    for pages in [0..2, 9..10, 10..12] {
        let other = HashBook::for_source(Some(64 * 20), 1024, b"job", key(1));
        other.sign_summary(pages.clone(), hash_of).unwrap();
        let signed = other.summary(pages.start).unwrap().signed.clone();
        assert_eq!(holder.add_summary(signed), Err(Violation::OutOfRange));
    }
}

#[test]
fn a_host_may_run_far_ahead_of_its_uploader_and_a_bridge_may_not() {
    for (kind, is_allowed) in [(DownloaderKind::Host, true), (DownloaderKind::Bridge, false)] {
        let mut subscription = Subscription::new(kind, Signatures::OfPagesAndSummaries);
        assert_eq!((0..5000).all(|page| subscription.expand(page..page + 1).is_ok()), is_allowed);
    }
}
