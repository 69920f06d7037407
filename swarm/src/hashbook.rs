//! The hashes that the source has signed, a page at a time, and its closing seal.

use std::ops::Range;
use std::sync::OnceLock;

use covey_chunking::{FileHash, Layout, PieceHash, PieceIndex, VerifiedPiece};
use libp2p_core::SignedEnvelope;
use libp2p_identity::{Keypair, PublicKey};
use serde::{Deserialize, Serialize};

use crate::Violation;

const DOMAIN: &str = "covey-payload-1";
/// A page covers at most this much of the file, so that the first is ready within milliseconds.
const PAGE_SPAN_BYTES: u32 = 16 << 20;
const MAX_PAGE_HASHES: u32 = 64;

/// An envelope signed by the source, which any peer may pass on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed(#[serde(with = "serde_bytes")] pub(crate) Vec<u8>);

/// What one job's source has vouched for. Entries are written once, so links share it unlocked.
pub struct HashBook {
    layout: Layout,
    job: Vec<u8>,
    source: PublicKey,
    pages: Box<[OnceLock<Page>]>,
    seal: OnceLock<(FileHash, Signed)>,
}

struct Page {
    signed: Signed,
    /// Where the hashes start within `signed`, which spares keeping them twice.
    hashes_at: usize,
}

impl HashBook {
    /// `job` is bound into every signature, so that nothing signed for one job serves another.
    pub fn new(layout: Layout, job: &[u8], source: PublicKey) -> Self {
        let page_count = layout.piece_count().div_ceil(page_hashes(layout));
        let pages = (0..page_count).map(|_| OnceLock::new()).collect();
        Self { layout, job: job.to_vec(), source, pages, seal: OnceLock::new() }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The pieces that each page covers, in order.
    pub fn page_spans(&self) -> impl Iterator<Item = Range<PieceIndex>> {
        (0..self.pages.len() as u32).map(|page| self.span(page))
    }

    /// Signs and keeps the hashes of the page that starts at piece `first`.
    pub fn sign_page(&self, key: &Keypair, first: PieceIndex, hashes: &[PieceHash]) {
        let page = self.page_number(first);
        let payload = [&page.to_be_bytes()[..], hashes.as_flattened()].concat();
        let signed = self.sign(key, "page", payload);
        self.add_page(signed).expect("the source signs whole pages, with the job's key");
    }

    /// Signs and keeps the seal. `None` while a page is missing.
    pub fn sign_seal(&self, key: &Keypair) -> Option<FileHash> {
        let hash = self.fold()?;
        self.seal.get_or_init(|| (hash, self.sign(key, "seal", hash.0.to_vec())));
        Some(hash)
    }

    pub fn add_page(&self, signed: Signed) -> Result<(), Violation> {
        let payload = self.open(&signed, "page")?;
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

    pub fn add_seal(&self, signed: Signed) -> Result<(), Violation> {
        if self.seal.get().is_none() {
            let hash = self.open(&signed, "seal")?.try_into().map_err(|_| Violation::Forged)?;
            self.seal.get_or_init(|| (FileHash(hash), signed));
        }
        Ok(())
    }

    pub fn page_number(&self, piece: PieceIndex) -> u32 {
        piece / page_hashes(self.layout)
    }

    /// The page that holds a piece's hash.
    pub fn page_of(&self, piece: PieceIndex) -> Option<&Signed> {
        self.page(piece).map(|page| &page.signed)
    }

    pub fn seal(&self) -> Option<&Signed> {
        self.seal.get().map(|(_, signed)| signed)
    }

    pub fn verify<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a [u8],
    ) -> Result<VerifiedPiece<'a>, Violation> {
        let expected = self.hash(piece).ok_or(Violation::NoHash(piece))?;
        Ok(self.layout.verify(piece, bytes, &expected)?)
    }

    /// The file's hash, if every page is here and they fold to what the seal says.
    pub fn sealed_hash(&self) -> Option<FileHash> {
        let (sealed, _) = self.seal.get()?;
        self.fold().filter(|folded| folded == sealed)
    }

    fn fold(&self) -> Option<FileHash> {
        self.layout.fold((0..self.layout.piece_count()).map_while(|piece| self.hash(piece)))
    }

    fn hash(&self, piece: PieceIndex) -> Option<PieceHash> {
        let page = self.page(piece)?;
        let hashes = page.signed.0[page.hashes_at..].as_chunks().0;
        hashes.get((piece % page_hashes(self.layout)) as usize).copied()
    }

    fn page(&self, piece: PieceIndex) -> Option<&Page> {
        self.pages.get(self.page_number(piece) as usize)?.get()
    }

    fn span(&self, page: u32) -> Range<PieceIndex> {
        let first = page * page_hashes(self.layout);
        first..(first + page_hashes(self.layout)).min(self.layout.piece_count())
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

fn page_hashes(layout: Layout) -> u32 {
    (PAGE_SPAN_BYTES / layout.piece_bytes()).min(MAX_PAGE_HASHES)
}

#[cfg(test)]
mod tests {
    use covey_chunking::BadPiece;

    use super::*;

    const PIECE: [u8; 1024] = [7; 1024];

    fn key(seed: u8) -> Keypair {
        Keypair::ed25519_from_bytes([seed; 32]).unwrap()
    }

    fn empty(job: &[u8], source: &Keypair) -> HashBook {
        HashBook::new(Layout::new(100 * 1024, 1024).unwrap(), job, source.public())
    }

    fn signed(job: &[u8], source: &Keypair) -> HashBook {
        let book = empty(job, source);
        for span in book.page_spans() {
            let hashes: Vec<_> = span.clone().map(|i| book.layout.hash(i, &PIECE)).collect();
            book.sign_page(source, span.start, &hashes);
        }
        book.sign_seal(source).unwrap();
        book
    }

    #[test]
    fn pieces_verify_once_their_page_is_here_and_the_seal_needs_every_page() {
        let (source, host) = (signed(b"job", &key(1)), empty(b"job", &key(1)));
        host.add_seal(source.seal().unwrap().clone()).unwrap();
        host.add_page(source.page_of(99).unwrap().clone()).unwrap();
        assert!(host.verify(64, &PIECE).is_ok());
        assert_eq!(host.verify(64, &[0; 1024]).unwrap_err(), BadPiece(64).into());
        assert_eq!(host.verify(63, &PIECE).unwrap_err(), Violation::NoHash(63));
        assert_eq!(host.sealed_hash(), None);

        host.add_page(source.page_of(0).unwrap().clone()).unwrap();
        assert!(host.sealed_hash().is_some());
        assert_eq!(host.sealed_hash(), source.sealed_hash());
    }

    #[test]
    fn another_key_another_job_or_another_kind_is_refused() {
        let host = empty(b"job", &key(1));
        for other in [signed(b"job", &key(2)), signed(b"other job", &key(1))] {
            assert_eq!(host.add_page(other.page_of(0).unwrap().clone()), Err(Violation::Forged));
            assert_eq!(host.add_seal(other.seal().unwrap().clone()), Err(Violation::Forged));
        }
        let source = signed(b"job", &key(1));
        assert_eq!(host.add_page(source.seal().unwrap().clone()), Err(Violation::Forged));
    }

    #[test]
    fn a_page_with_any_byte_changed_or_added_is_refused() {
        let host = empty(b"job", &key(1));
        let page = signed(b"job", &key(1)).page_of(99).unwrap().clone();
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
