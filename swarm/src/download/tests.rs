use super::DownloadAction::*;
use super::*;

const A: LinkId = LinkId(0);
const B: LinkId = LinkId(1);

fn ms(ms: u64) -> Time {
    Time::from_millis(ms)
}

/// A download with four peers, so that each has a window of one.
fn download(piece_count: u32) -> Download {
    let mut download = Download::new(ms(0), Some(piece_count), 1);
    for link in 0..4 {
        download.handle_uploader(LinkId(link), UploaderKind::Peer, ms(0));
    }
    download
}

fn actions(download: &mut Download, now: Time) -> Vec<DownloadAction> {
    std::iter::from_fn(|| download.poll_action(now)).collect()
}

fn request(link: LinkId, piece: PieceIndex) -> DownloadAction {
    Request { link, piece, ahead: 0 }
}

#[test]
fn each_uploader_is_asked_for_its_rarest_then_newest_piece() {
    let mut download = download(10);
    download.handle_have(A, &[(1, 2), (7, 2)]).unwrap();
    download.handle_have(B, &[(7, 2)]).unwrap();
    assert_eq!(actions(&mut download, ms(0)), [request(A, 2), request(B, 8)]);
}

#[test]
fn a_stalled_uploader_is_left_for_another() {
    let mut download = download(2);
    download.handle_have(A, &[(0, 1)]).unwrap();
    download.handle_have(B, &[(0, 2)]).unwrap();
    assert_eq!(actions(&mut download, ms(0)), [request(A, 0), request(B, 1)]);
    download.handle_piece(ms(10), B, 1, true);
    assert_eq!(actions(&mut download, ms(10)), []);

    assert_eq!(download.poll_timeout(), Some(ms(200)));
    download.handle_timeout(ms(200));
    assert_eq!(actions(&mut download, ms(200)), [Replace { link: A }, request(B, 0)]);

    download.handle_piece(ms(210), B, 0, true);
    download.handle_piece(ms(900), A, 0, false);
    assert!(!download.is_complete());
    download.handle_trailer(2);
    assert!(download.is_complete());
    assert_eq!(download.poll_timeout(), None);
}

#[test]
fn what_a_closed_link_owed_is_asked_of_another() {
    let mut download = download(1);
    download.handle_have(A, &[(0, 1)]).unwrap();
    download.handle_have(B, &[(0, 1)]).unwrap();
    assert_eq!(actions(&mut download, ms(0)), [request(A, 0)]);
    download.handle_closed(A);
    assert_eq!(actions(&mut download, ms(1)), [request(B, 0)]);
}

#[test]
fn an_offer_is_taken_first_or_declined() {
    let mut download = download(10);
    download.handle_piece(ms(0), B, 3, true);
    download.handle_have(A, &[(9, 1)]).unwrap();
    download.handle_offer(A, 3).unwrap();
    download.handle_offer(A, 4).unwrap();
    assert_eq!(
        actions(&mut download, ms(0)),
        [Decline { link: A, piece: 3, more: 0 }, request(A, 4)]
    );
}

#[test]
fn a_host_that_gets_nothing_keeps_telling_the_tracker() {
    let mut download = download(1);
    for at in [ms(2000), ms(4000)] {
        assert_eq!(download.poll_timeout(), Some(at));
        download.handle_timeout(at);
        assert_eq!(actions(&mut download, at), [Starved]);
    }
}

#[test]
fn uploaders_and_what_they_claim_are_bounded() {
    let mut download = download(10);
    assert_eq!(download.handle_have(A, &[(9, 2)]), Err(Violation::OutOfRange));
    assert_eq!(download.handle_have(A, &[(u32::MAX, u32::MAX)]), Err(Violation::OutOfRange));
    assert_eq!(download.handle_have(B, &[(0, 10), (0, 10)]), Err(Violation::OutOfRange));
    assert_eq!(download.handle_offer(A, 10), Err(Violation::OutOfRange));
    for _ in 0..MAX_WINDOW {
        download.handle_offer(A, 0).unwrap();
    }
    assert_eq!(download.handle_offer(A, 0), Err(Violation::Flood));

    for link in 4..100 {
        download.handle_uploader(LinkId(link), UploaderKind::Peer, ms(0));
    }
    assert_eq!(download.uploaders.len(), MAX_UPLOADERS);
}

#[test]
fn nothing_past_the_gate_is_asked_for_or_declined() {
    let mut download = Download::new(ms(0), Some(3), 1).gated_from(0);
    download.handle_uploader(A, UploaderKind::Source, ms(1));
    for piece in 0..3 {
        download.handle_offer(A, piece).unwrap();
    }
    assert_eq!(actions(&mut download, ms(0)), []);
    download.handle_reused(0);
    download.handle_scanned(ms(0), 2);
    let asked = actions(&mut download, ms(0));
    assert!(matches!(asked[..], [Decline { piece: 0, .. }, Request { piece: 1, .. }]), "{asked:?}");
}

#[test]
fn a_lone_uploader_owes_what_it_serves_in_20_ms() {
    for (service_us, window) in [(100, 32), (1000, 20), (50_000, 6)] {
        let mut download = Download::new(ms(0), Some(100), 1);
        download.handle_uploader(A, UploaderKind::Peer, ms(0));
        download.handle_have(A, &[(0, 100)]).unwrap();
        let first = actions(&mut download, ms(0));
        let [Request { piece, .. }, ..] = first[..] else { panic!("{first:?}") };
        assert_eq!(first.len(), 6);
        let now = Time::from_micros(service_us);
        download.handle_piece(now, A, piece, true);
        assert_eq!(5 + actions(&mut download, now).len(), window);
    }
}

#[test]
fn busy_cores_deepen_a_window_and_a_decline_covers_all_that_follows_and_is_held() {
    for (are_busy, expected) in [(false, 1), (true, 4)] {
        let mut download = download(20);
        download.set_cores_busy(are_busy);
        download.handle_have(A, &[(0, 1)]).unwrap();
        assert_eq!(actions(&mut download, ms(0)), [request(A, 0)]);
        download.handle_piece(ms(10), A, 0, true);
        download.handle_have(A, &[(1, 5)]).unwrap();
        assert_eq!(actions(&mut download, ms(10)).len(), expected);
    }

    let mut download = Download::new(ms(0), Some(20), 1).gated_from(0);
    download.handle_uploader(A, UploaderKind::Source, ms(0));
    (0..20).filter(|&piece| piece != 15).for_each(|piece| download.handle_reused(piece));
    download.handle_scanned(ms(0), 20);
    download.handle_offer(A, 3).unwrap();
    assert_eq!(actions(&mut download, ms(0)), [Decline { link: A, piece: 3, more: 11 }]);
}
