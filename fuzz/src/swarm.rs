//! Payload links, in each direction.

use std::sync::LazyLock;
use std::time::Duration;

use covey_pki::SecretKey;
use covey_swarm::*;

const PIECES: u32 = 40;
const LINK: LinkId = LinkId(1);

static SOURCE: LazyLock<SecretKey> = LazyLock::new(SecretKey::generate);

/// What a downloader says, to a host, a source and a bridge.
pub fn to_uploader(bytes: &[u8]) -> bool {
    let messages = crate::frames::<ToUploader>(bytes);
    for kind in [DownloaderKind::Host, DownloaderKind::Bridge] {
        let mut upload = Upload::new(Some(PIECES));
        let mut seed = Seed::new(Some(PIECES));
        let mut bridge = Bridge::new(
            Span { piece_count: Some(PIECES), listing_pieces: 0, piece_bytes: 1 << 15 },
            8,
        );
        for piece in 0..PIECES / 2 {
            upload.handle_stored(Duration::ZERO, piece);
        }
        seed.handle_hashed(PIECES / 2);
        bridge.handle_supply(Duration::ZERO, true);
        bridge.handle_hashed(PIECES / 2);
        for uploader in [&mut upload as &mut dyn Serve, &mut seed, &mut bridge] {
            uploader.handle_downloader(Duration::ZERO, LINK, kind);
            for (now, (message, _)) in (1..).map(Duration::from_secs).zip(&messages) {
                while let Some((link, batch)) = uploader.poll_batch() {
                    assert!(batch.piece.is_none_or(|request| request.piece < PIECES));
                    uploader.handle_sent(now, link);
                }
                if uploader.handle_message(now, LINK, message.clone()).is_err() {
                    break;
                }
                uploader.handle_timeout(now);
            }
        }
        std::iter::from_fn(|| bridge.poll_message(Duration::from_secs(1 << 20))).for_each(drop);
    }
    !messages.is_empty()
}

/// What an uploader says. It does not have the source's key.
pub fn to_downloader(bytes: &[u8]) -> bool {
    let messages = crate::frames::<ToDownloader>(bytes);
    let mut download = Download::new(Duration::ZERO, Some(PIECES), 0);
    let book = HashBook::new(Some(PIECES), 1 << 15, b"job", SOURCE.signer().public());
    download.handle_uploader(LINK, UploaderKind::Source, Duration::from_millis(1));
    for (now, (message, _)) in (1..).map(Duration::from_millis).zip(&messages) {
        match message.clone() {
            ToDownloader::Have { runs } => _ = download.handle_have(LINK, &runs),
            ToDownloader::Offer { piece } => _ = download.handle_offer(LINK, piece),
            ToDownloader::Distance { ms } => {
                download.handle_distance(LINK, Duration::from_millis(ms.into()))
            }
            ToDownloader::Hashes { page, .. } => assert!(book.add_page(page).is_err()),
            ToDownloader::Summary { summary } => assert!(book.add_summary(summary).is_err()),
            ToDownloader::ProvedHashes(page) => assert!(book.add_proved_page(page).is_err()),
            ToDownloader::Trailer { trailer } => assert!(book.add_trailer(trailer).is_err()),
            ToDownloader::Piece { .. }
            | ToDownloader::Recipe { .. }
            | ToDownloader::Encrypted { .. }
            | ToDownloader::Unknown => {}
        }
        while let Some(action) = download.poll_action(now) {
            if let DownloadAction::Request { piece, .. } = action {
                assert!(piece < PIECES);
                download.handle_piece(now, LINK, piece, true);
            }
        }
    }
    !messages.is_empty()
}
