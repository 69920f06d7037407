//! A stream from a hostile source, which signs whatever it likes.

use std::sync::LazyLock;
use std::time::Duration;

use covey_base::frame;
use covey_chunking::StreamLayout;
use covey_pki::SecretKey;
use covey_swarm::*;

const LINK: LinkId = LinkId(1);
const PIECE_BYTES: u32 = StreamLayout::PIECE_BYTES;

static SOURCE: LazyLock<SecretKey> = LazyLock::new(SecretKey::generate);

/// The bytes of a page, or else of the trailer, and then a run of pieces that the source says it has.
type Step = (bool, Vec<u8>, (u32, u32));

/// A stream's length never changes once it is known, and no piece past it has a hash.
pub fn stream(bytes: &[u8]) -> bool {
    let Ok(steps) = frame::decode::<Vec<Step>>(bytes) else { return false };
    let source = HashBook::for_source(None, PIECE_BYTES, b"job", SOURCE.signer());
    let book = HashBook::new(None, PIECE_BYTES, b"job", SOURCE.signer().public());
    let mut download = Download::new(Duration::ZERO, None, 0);
    let mut upload = Upload::new(None);
    download.handle_uploader(LINK, UploaderKind::Source, Duration::from_millis(1));
    for (now, (is_page, payload, run)) in (1..).map(Duration::from_millis).zip(steps.iter().take(4))
    {
        let known_bytes = book.stream_layout().size_bytes;
        let [page, trailer] = source.sign_unchecked(payload);
        if *is_page {
            _ = book.add_page(page);
        } else if book.add_trailer(trailer).is_ok() {
            download.handle_trailer(book.piece_count());
        }
        let layout = book.stream_layout();
        assert!(known_bytes.is_none() || known_bytes == layout.size_bytes);
        assert!(book.hash(book.piece_count()).is_none());
        _ = download.handle_have(LINK, &[*run]);
        _ = download.handle_offer(LINK, run.0);
        for _ in 0..20 {
            if let Some(DownloadAction::Request { piece, .. }) = download.poll_action(now)
                && book.hash(piece).is_some()
            {
                assert!((1..=PIECE_BYTES as usize).contains(&layout.length(piece)));
                download.handle_piece(now, LINK, piece, true);
                upload.handle_stored(now, piece);
            }
        }
    }
    book.stream_trailer().is_some()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let size_bytes = u64::from(PIECE_BYTES + 1).to_be_bytes();
    let last_page = [&[0; 4][..], &[1; 64], &size_bytes].concat();
    let trailer = [&[1; 32][..], &size_bytes].concat();
    let steps: [Step; 2] = [(true, last_page, (0, 2)), (false, trailer, (1, 1))];
    vec![frame::encode(&steps)]
}
