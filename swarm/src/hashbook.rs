//! The piece hashes that the source has signed, a page at a time, and its closing trailer.

use std::ops::Range;
use std::sync::OnceLock;

use covey_chunking::{PieceHash, PieceIndex};
use libp2p_core::SignedEnvelope;
use libp2p_identity::{Keypair, PublicKey};
use serde::{Deserialize, Serialize};

use crate::Violation;

const DOMAIN: &str = "covey-payload-1";
/// A page covers about this much of the payload, so that the first is ready within milliseconds.
const PAGE_SPAN_BYTES: u32 = 4 << 20;
const MIN_PAGE_HASHES: u32 = 8;
const MAX_PAGE_HASHES: u32 = 64;

/// An envelope signed by the source, which any peer may pass on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed(#[serde(with = "serde_bytes")] pub(crate) Vec<u8>);

/// What one job's source has signed. Entries are written once, so links share the book without a
/// lock.
pub struct HashBook {
    piece_count: u32,
    page_hashes: u32,
    job: Vec<u8>,
    source: PublicKey,
    pages: Box<[OnceLock<Page>]>,
    trailer: OnceLock<(Vec<u8>, Signed)>,
}

struct Page {
    signed: Signed,
    /// Where the hashes start within `signed`, which spares keeping them twice.
    hashes_at: usize,
}

impl HashBook {
    /// `job` is bound into every signature, so that nothing signed for one job serves another.
    pub fn new(piece_count: u32, piece_bytes: u32, job: &[u8], source: PublicKey) -> Self {
        let page_hashes = (PAGE_SPAN_BYTES / piece_bytes).clamp(MIN_PAGE_HASHES, MAX_PAGE_HASHES);
        let pages = (0..piece_count.div_ceil(page_hashes)).map(|_| OnceLock::new()).collect();
        Self {
            piece_count,
            page_hashes,
            job: job.to_vec(),
            source,
            pages,
            trailer: OnceLock::new(),
        }
    }

    /// The pieces that each page covers, in order.
    pub fn page_spans(&self) -> impl Iterator<Item = Range<PieceIndex>> {
        (0..self.pages.len() as u32).map(|page| self.span(page))
    }

    /// Signs and keeps the hashes of the page that starts at piece `first`.
    pub fn sign_page(&self, key: &Keypair, first: PieceIndex, hashes: &[PieceHash]) {
        let page = self.page_number(first);
        let payload = [&page.to_be_bytes()[..], hashes.as_flattened()].concat();
        let signed = self.sign(key, "page", payload.clone());
        self.keep_page(&payload, signed).expect("the source signs whole pages");
    }

    /// Signs and keeps the trailer: a digest of all the hashes, and then `body`. `None` while a
    /// page is missing.
    pub fn sign_trailer(&self, key: &Keypair, body: &[u8]) -> Option<()> {
        let payload = [self.digest()?.as_bytes(), body].concat();
        self.trailer.get_or_init(|| (payload.clone(), self.sign(key, "seal", payload)));
        Some(())
    }

    pub fn add_page(&self, signed: Signed) -> Result<(), Violation> {
        self.keep_page(&self.open(&signed, "page")?, signed)
    }

    fn keep_page(&self, payload: &[u8], signed: Signed) -> Result<(), Violation> {
        let (page, hashes) = payload.split_first_chunk().ok_or(Violation::Forged)?;
        let page = u32::from_be_bytes(*page);
        let slot = self.pages.get(page as usize).ok_or(Violation::OutOfRange)?;
        if hashes.len() != self.span(page).len() * size_of::<PieceHash>() {
            return Err(Violation::Forged);
        }
        let hashes_at = signed.0.windows(hashes.len()).position(|window| window == hashes);
        let hashes_at = hashes_at.ok_or(Violation::Forged)?;
        slot.get_or_init(|| Page { signed, hashes_at });
        Ok(())
    }

    pub fn add_trailer(&self, signed: Signed) -> Result<(), Violation> {
        if self.trailer.get().is_none() {
            let payload = self.open(&signed, "seal")?;
            self.trailer.get_or_init(|| (payload, signed));
        }
        Ok(())
    }

    pub fn page_number(&self, piece: PieceIndex) -> u32 {
        piece / self.page_hashes
    }

    /// How many pieces the first `pages` pages cover.
    pub fn pieces_in(&self, pages: u32) -> u32 {
        self.span(pages).start.min(self.piece_count)
    }

    pub fn page(&self, number: u32) -> Option<&Signed> {
        self.pages.get(number as usize)?.get().map(|page| &page.signed)
    }

    /// The first page, from `number` on, that is not here.
    pub fn next_missing_page(&self, number: u32) -> u32 {
        (number..).find(|&number| self.page(number).is_none()).unwrap_or(number)
    }

    pub fn trailer(&self) -> Option<&Signed> {
        self.trailer.get().map(|(_, signed)| signed)
    }

    /// The trailer's body, if every page is here and the pages match the trailer's digest. A source
    /// that has restarted may have signed a page twice.
    pub fn trailer_body(&self) -> Option<&[u8]> {
        self.trailer.get()?.0.strip_prefix(self.digest()?.as_bytes())
    }

    pub fn hash(&self, piece: PieceIndex) -> Option<PieceHash> {
        let page = self.pages.get(self.page_number(piece) as usize)?.get()?;
        let hashes = page.signed.0[page.hashes_at..].as_chunks().0;
        hashes
            .get((piece % self.page_hashes) as usize)
            .copied()
            .filter(|_| piece < self.piece_count)
    }

    fn digest(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for piece in 0..self.piece_count {
            hasher.update(&self.hash(piece)?);
        }
        Some(hasher.finalize())
    }

    fn span(&self, page: u32) -> Range<PieceIndex> {
        let first = page * self.page_hashes;
        first..(first + self.page_hashes).min(self.piece_count)
    }

    fn sign(&self, key: &Keypair, kind: &str, payload: Vec<u8>) -> Signed {
        let envelope = SignedEnvelope::new(key, DOMAIN.into(), self.payload_type(kind), payload);
        Signed(envelope.expect("Ed25519 signing cannot fail").into_protobuf_encoding())
    }

    fn open(&self, signed: &Signed, kind: &str) -> Result<Vec<u8>, Violation> {
        let envelope =
            SignedEnvelope::from_protobuf_encoding(&signed.0).map_err(|_| Violation::Forged)?;
        let opened = envelope.payload_and_signing_key(DOMAIN.into(), &self.payload_type(kind));
        let payload = match opened {
            Ok((payload, signer)) if *signer == self.source => payload.to_vec(),
            _ => return Err(Violation::Forged),
        };
        // Protobuf skips unknown fields, with which a peer could pad what every host then keeps.
        if envelope.into_protobuf_encoding() != signed.0 {
            return Err(Violation::Forged);
        }
        Ok(payload)
    }

    fn payload_type(&self, kind: &str) -> Vec<u8> {
        [kind.as_bytes(), &self.job].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(seed: u8) -> Keypair {
        Keypair::ed25519_from_bytes([seed; 32]).unwrap()
    }

    fn empty(job: &[u8], source: &Keypair) -> HashBook {
        HashBook::new(100, 1024, job, source.public())
    }

    fn signed(job: &[u8], source: &Keypair) -> HashBook {
        let book = empty(job, source);
        for span in book.page_spans() {
            let hashes: Vec<_> = span.clone().map(|i| [i as u8; 32]).collect();
            book.sign_page(source, span.start, &hashes);
        }
        book.sign_trailer(source, b"word").unwrap();
        book
    }

    #[test]
    fn hashes_are_known_once_their_page_is_here_and_the_trailer_needs_every_page() {
        let source = signed(b"job", &key(1));
        let host = empty(b"job", &key(1));
        host.add_trailer(source.trailer().unwrap().clone()).unwrap();
        host.add_page(source.page(1).unwrap().clone()).unwrap();
        assert_eq!([63, 64, 100].map(|piece| host.hash(piece)), [None, Some([64; 32]), None]);
        assert_eq!((host.trailer_body(), host.next_missing_page(0)), (None, 0));

        host.add_page(source.page(0).unwrap().clone()).unwrap();
        assert_eq!((host.trailer_body(), host.next_missing_page(0)), (Some(&b"word"[..]), 2));

        let mixed = empty(b"job", &key(1));
        mixed.sign_page(&key(1), 0, &[[0; 32]; 64]);
        mixed.add_page(source.page(1).unwrap().clone()).unwrap();
        mixed.add_trailer(source.trailer().unwrap().clone()).unwrap();
        assert_eq!(mixed.trailer_body(), None);
    }

    #[test]
    fn another_key_another_job_or_another_kind_is_refused() {
        let host = empty(b"job", &key(1));
        for other in [signed(b"job", &key(2)), signed(b"other job", &key(1))] {
            assert_eq!(host.add_page(other.page(0).unwrap().clone()), Err(Violation::Forged));
            assert_eq!(host.add_trailer(other.trailer().unwrap().clone()), Err(Violation::Forged));
        }
        let source = signed(b"job", &key(1));
        assert_eq!(host.add_page(source.trailer().unwrap().clone()), Err(Violation::Forged));
    }

    #[test]
    fn a_page_with_any_byte_changed_or_added_is_refused() {
        let host = empty(b"job", &key(1));
        let page = signed(b"job", &key(1)).page(1).unwrap().clone();
        for at in (0..page.0.len()).step_by(13) {
            let mut altered = page.clone();
            altered.0[at] ^= 1;
            assert_eq!(host.add_page(altered), Err(Violation::Forged), "byte {at}");
        }
        let unknown_field = [0x78, 0x01];
        let padded = Signed([&page.0[..], &unknown_field].concat());
        assert_eq!(host.add_page(padded), Err(Violation::Forged));
    }
}
