//! The piece hashes that the source has signed, a page or a summary at a time, and its closing trailer.

mod envelope;
mod pages;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, RwLock};

use covey_chunking::{FileHash, PieceHash, PieceIndex, StreamLayout};
use covey_types::CipherKey;
use libp2p_identity::{Keypair, PublicKey};

pub use self::envelope::Signed;
use self::envelope::{Envelopes, Kind};
use self::pages::{Page, Pages};
use self::summary::{Summary, tree_over};
use crate::{ProvedPage, ToDownloader, Violation, Window};

/// A page covers about this much of the payload, so that the first is ready within milliseconds.
const PAGE_SPAN_BYTES: u32 = 4 << 20;
const MIN_PAGE_HASHES: u32 = 8;
const MAX_PAGE_HASHES: u32 = 64;

/// The signatures that a downloader can check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signatures {
    /// As in version 1 of the protocol.
    OfPages,
    OfPagesAndSummaries,
}

/// What one job's source has signed.
pub struct HashBook {
    /// `None` for a stream.
    piece_count: Option<u32>,
    /// A stream's length, once its last page or its trailer has come.
    stream_bytes: OnceLock<u64>,
    page_hashes: u32,
    envelopes: Envelopes,
    pages: Pages,
    /// By their first page. None overlaps another.
    summaries: RwLock<BTreeMap<u32, Arc<Summary>>>,
    trailer: OnceLock<(Vec<u8>, Signed)>,
}

impl HashBook {
    /// `job` is bound into every signature, so that nothing signed for one job serves another.
    /// `piece_count` is `None` for a stream.
    pub fn new(piece_count: Option<u32>, piece_bytes: u32, job: &[u8], source: PublicKey) -> Self {
        let page_hashes = (PAGE_SPAN_BYTES / piece_bytes).clamp(MIN_PAGE_HASHES, MAX_PAGE_HASHES);
        let pages = match piece_count {
            Some(count) => {
                Pages::All((0..count.div_ceil(page_hashes)).map(|_| OnceLock::new()).collect())
            }
            None => {
                let depth = 3 * Window::OF_STREAM.pieces / page_hashes;
                Pages::Latest { depth, pages: RwLock::default() }
            }
        };
        Self {
            piece_count,
            stream_bytes: OnceLock::new(),
            page_hashes,
            envelopes: Envelopes { job: job.to_vec(), source, key: None, payload_key: None },
            pages,
            summaries: RwLock::default(),
            trailer: OnceLock::new(),
        }
    }

    /// The source's own book, which alone can sign.
    pub fn for_source(
        piece_count: Option<u32>,
        piece_bytes: u32,
        job: &[u8],
        key: Keypair,
    ) -> Self {
        let mut book = Self::new(piece_count, piece_bytes, job, key.public());
        book.envelopes.key = Some(key);
        book
    }

    /// With a key, what the book signs is encrypted, and what it takes is decrypted.
    pub fn with_payload_key(mut self, key: Option<CipherKey>) -> Self {
        self.envelopes.payload_key = key;
        self
    }

    pub fn payload_key(&self) -> Option<&CipherKey> {
        self.envelopes.payload_key.as_ref()
    }

    /// The largest number, until a stream's length is known.
    pub fn piece_count(&self) -> u32 {
        self.piece_count.or(self.stream_layout().piece_count()).unwrap_or(PieceIndex::MAX)
    }

    /// What is known of a stream's length. That is enough for each piece whose page has come.
    pub fn stream_layout(&self) -> StreamLayout {
        StreamLayout { size_bytes: self.stream_bytes.get().copied() }
    }

    /// The pages below this one have been forgotten, as a stream's are.
    pub fn first_page(&self) -> u32 {
        self.pages.first()
    }

    pub fn page_number(&self, piece: PieceIndex) -> u32 {
        piece / self.page_hashes
    }

    /// The pieces whose hashes are on a page.
    pub fn pieces_of(&self, page: u32) -> Range<PieceIndex> {
        self.pieces_in(page)..self.pieces_in(page.saturating_add(1))
    }

    /// How many pieces the first `pages` pages cover.
    pub fn pieces_in(&self, pages: u32) -> u32 {
        pages.saturating_mul(self.page_hashes).min(self.piece_count())
    }

    pub fn sign_page(&self, page: u32, hashes: &[PieceHash]) {
        let (payload, signed) = self.signed_page(page, hashes);
        self.keep_page(&payload, signed).expect("the source signs whole pages");
    }

    /// Signs the page in which a stream ends, and which therefore has the stream's length too.
    pub fn sign_last_page(&self, page: u32, hashes: &[PieceHash], size_bytes: u64) {
        let payload =
            [&page.to_be_bytes()[..], hashes.as_flattened(), &size_bytes.to_be_bytes()].concat();
        let signed = self.envelopes.sign(Kind::Page, payload.clone());
        self.keep_page(&payload, signed).expect("the source signs whole pages");
    }

    /// Signs and keeps a stream's trailer, which has its hash and its length.
    pub fn sign_stream_trailer(&self, hash: FileHash, size_bytes: u64) {
        let payload = [&hash.0[..], &size_bytes.to_be_bytes()].concat();
        self.add_trailer(self.envelopes.sign(Kind::StreamTrailer, payload)).expect("it is its own");
    }

    /// The hash and the length that a stream's trailer gives.
    pub fn stream_trailer(&self) -> Option<(FileHash, u64)> {
        parse_stream_trailer(&self.trailer.get()?.0)
    }

    /// Signs one summary for these pages. `None` if a hash is missing.
    pub fn sign_summary(
        &self,
        pages: Range<u32>,
        hash_of: impl Fn(PieceIndex) -> Option<PieceHash>,
    ) -> Option<()> {
        let hashes = self.collect_pages(pages.clone(), hash_of)?;
        let root = *tree_over(&hashes).get(1)?;
        let payload = [&pages.start.to_be_bytes()[..], &pages.end.to_be_bytes(), &root].concat();
        let signed = self.envelopes.sign(Kind::Summary, payload);
        // The summary comes first, or a subscriber could be sent the pages themselves.
        self.keep_summary(Summary::new(pages.clone(), root, signed)).ok()?;
        self.keep_proved(pages, hashes);
        Some(())
    }

    /// Signs and keeps the trailer: a digest of all the hashes, and then `body`. `None` while a
    /// page is missing.
    pub fn sign_trailer(&self, body: &[u8]) -> Option<()> {
        let payload = [self.digest()?.as_bytes(), body].concat();
        self.trailer.get_or_init(|| (payload.clone(), self.envelopes.sign(Kind::Trailer, payload)));
        Some(())
    }

    /// Signs any bytes as a page and as a trailer, as a hostile source could.
    #[cfg(feature = "fuzzing")]
    pub fn sign_unchecked(&self, payload: &[u8]) -> [Signed; 2] {
        [Kind::Page, Kind::Trailer].map(|kind| self.envelopes.sign(kind, payload.into()))
    }

    pub fn add_page(&self, signed: Signed) -> Result<(), Violation> {
        self.keep_page(&self.envelopes.open(&signed, Kind::Page)?, signed)
    }

    pub fn add_summary(&self, signed: Signed) -> Result<(), Violation> {
        let payload = self.envelopes.open(&signed, Kind::Summary)?;
        let parse = || {
            let (&start, rest) = payload.split_first_chunk()?;
            let (&end, root) = rest.split_first_chunk()?;
            Some((u32::from_be_bytes(start)..u32::from_be_bytes(end), root.try_into().ok()?))
        };
        let (pages, root): (Range<u32>, _) = parse().ok_or(Violation::Forged)?;
        if pages.is_empty() || pages.end > self.piece_count.unwrap_or(0).div_ceil(self.page_hashes)
        {
            return Err(Violation::OutOfRange);
        }
        if self.summary(pages.start).is_some_and(|known| known.pages == pages) {
            return Ok(());
        }
        self.keep_summary(Summary::new(pages, root, signed))
    }

    pub fn add_proved_page(&self, page: ProvedPage) -> Result<(), Violation> {
        let ProvedPage { number, hashes, proof, summary } = page;
        if self.summary(number).is_none() {
            self.add_summary(summary)?;
        }
        let ((hashes, []), (proof, [])) = (hashes.as_chunks(), proof.as_chunks()) else {
            return Err(Violation::Forged);
        };
        let is_proved = hashes.len() == self.pieces_of(number).len()
            && self.summary(number).is_some_and(|it| it.accept_proof(number, hashes, proof));
        if !is_proved {
            return Err(Violation::Forged);
        }
        self.keep_proved(number..number + 1, vec![hashes.into()]);
        Ok(())
    }

    /// Takes the hashes that a host remembers for all the pages of this page's summary, if they lead to
    /// its root. Returns whether they do.
    pub fn fill_summary(
        &self,
        page: u32,
        hash_of: impl Fn(PieceIndex) -> Option<PieceHash>,
    ) -> bool {
        let Some(summary) = self.summary(page) else { return false };
        let hashes = self.collect_pages(summary.pages.clone(), hash_of);
        let Some(hashes) = hashes.filter(|it| summary.accept_tree(tree_over(it))) else {
            return false;
        };
        self.keep_proved(summary.pages.clone(), hashes);
        true
    }

    pub fn add_trailer(&self, signed: Signed) -> Result<(), Violation> {
        if self.trailer.get().is_none() {
            let kind = if self.piece_count.is_some() { Kind::Trailer } else { Kind::StreamTrailer };
            let payload = self.envelopes.open(&signed, kind)?;
            if self.piece_count.is_none() {
                self.end_stream(parse_stream_trailer(&payload).ok_or(Violation::Forged)?.1)?;
            }
            self.trailer.get_or_init(|| (payload, signed));
        }
        Ok(())
    }

    /// Every page as it was signed, for a book that is to be stored. `None` if one is missing, or came with a summary.
    pub fn signed_pages(&self) -> Option<Vec<Signed>> {
        let signed = |page: &Page| {
            if let Page::Signed { signed, .. } = page { Some(signed.clone()) } else { None }
        };
        (0..self.piece_count?.div_ceil(self.page_hashes))
            .map(|number| self.pages.with(number, signed)?)
            .collect()
    }

    pub fn has_page(&self, number: u32) -> bool {
        self.pages.with(number, |_| ()).is_some()
    }

    /// The message that carries a page. `None` if the page is missing, or the downloader could not check it.
    pub fn page_message(&self, number: u32, takes: Signatures) -> Option<ToDownloader> {
        self.pages.with(number, |page| match page {
            Page::Signed { signed, .. } => {
                Some(ToDownloader::Hashes { number, page: signed.clone() })
            }
            // Any downloader can check a signed page, and a bridge can pass one on to any other.
            Page::Proved(hashes) if self.envelopes.key.is_some() => {
                Some(ToDownloader::Hashes { number, page: self.signed_page(number, hashes).1 })
            }
            Page::Proved(_) if takes == Signatures::OfPages => None,
            Page::Proved(hashes) => {
                let summary = self.summary(number)?;
                Some(ToDownloader::ProvedHashes(ProvedPage {
                    number,
                    hashes: hashes.as_flattened().into(),
                    proof: summary.proof(number)?.into_flattened(),
                    summary: summary.signed.clone(),
                }))
            }
        })?
    }

    /// If only a summary of this page is here, all the pages of that summary.
    pub fn unexpanded(&self, page: u32) -> Option<Range<u32>> {
        if self.has_page(page) { None } else { Some(self.summary(page)?.pages.clone()) }
    }

    /// The first page, from `number` on, that is neither here nor forgotten.
    pub fn next_missing_page(&self, number: u32) -> u32 {
        (number.max(self.first_page())..).find(|&number| !self.has_page(number)).unwrap_or(number)
    }

    /// The first page, from `number` on, that is neither here nor in a summary.
    pub fn next_unknown_page(&self, number: u32) -> u32 {
        let mut missing = self.next_missing_page(number);
        while let Some(summary) = self.summary(missing) {
            missing = self.next_missing_page(summary.pages.end);
        }
        missing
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
        let hash = self.pages.with(self.page_number(piece), |page| {
            let (Page::Signed { hashes, .. } | Page::Proved(hashes)) = page;
            hashes.get((piece % self.page_hashes) as usize).copied()
        });
        hash?.filter(|_| piece < self.piece_count())
    }

    /// The summary that covers a page.
    pub(crate) fn summary(&self, page: u32) -> Option<Arc<Summary>> {
        let summaries = self.summaries.read().expect("no holder panics");
        let (_, summary) = summaries.range(..=page).next_back()?;
        summary.pages.contains(&page).then(|| summary.clone())
    }

    /// Fails for a length that is too great, or is not the one that the source has given before.
    fn end_stream(&self, size_bytes: u64) -> Result<(), Violation> {
        if size_bytes > StreamLayout::MAX_BYTES {
            return Err(Violation::OutOfRange);
        }
        let is_same = *self.stream_bytes.get_or_init(|| size_bytes) == size_bytes;
        if is_same { Ok(()) } else { Err(Violation::Forged) }
    }

    /// A page's payload, and its envelope.
    fn signed_page(&self, page: u32, hashes: &[PieceHash]) -> (Vec<u8>, Signed) {
        let payload = [&page.to_be_bytes()[..], hashes.as_flattened()].concat();
        (payload.clone(), self.envelopes.sign(Kind::Page, payload))
    }

    fn collect_pages(
        &self,
        pages: Range<u32>,
        hash_of: impl Fn(PieceIndex) -> Option<PieceHash>,
    ) -> Option<Vec<Box<[PieceHash]>>> {
        pages.map(|page| self.pieces_of(page).map(&hash_of).collect()).collect()
    }

    fn keep_page(&self, payload: &[u8], signed: Signed) -> Result<(), Violation> {
        let (page, mut hashes) = payload.split_first_chunk().ok_or(Violation::Forged)?;
        let page = u32::from_be_bytes(*page);
        if self.piece_count.is_none()
            && let (whole, rest) = hashes.as_chunks::<{ size_of::<PieceHash>() }>()
            && let Ok(size_bytes) = rest.try_into()
        {
            self.end_stream(u64::from_be_bytes(size_bytes))?;
            hashes = whole.as_flattened();
        }
        if self.pieces_of(page).is_empty() {
            return Err(Violation::OutOfRange);
        }
        if hashes.len() != self.pieces_of(page).len() * size_of::<PieceHash>() {
            return Err(Violation::Forged);
        }
        self.pages.keep(page, Page::Signed { signed, hashes: hashes.as_chunks().0.into() });
        Ok(())
    }

    fn keep_proved(&self, pages: Range<u32>, hashes: Vec<Box<[PieceHash]>>) {
        for (page, hashes) in pages.zip(hashes) {
            self.pages.keep(page, Page::Proved(hashes));
        }
    }

    /// Refuses an overlap, by which a source could make hosts keep many trees for each page.
    fn keep_summary(&self, summary: Summary) -> Result<(), Violation> {
        let mut summaries = self.summaries.write().expect("no holder panics");
        match summaries.range(..summary.pages.end).next_back() {
            Some((_, known)) if known.pages == summary.pages => {}
            Some((_, known)) if known.pages.end > summary.pages.start => {
                return Err(Violation::OutOfRange);
            }
            _ => _ = summaries.insert(summary.pages.start, summary.into()),
        }
        Ok(())
    }

    fn digest(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for piece in 0..self.piece_count? {
            hasher.update(&self.hash(piece)?);
        }
        Some(hasher.finalize())
    }
}

fn parse_stream_trailer(payload: &[u8]) -> Option<(FileHash, u64)> {
    let (&hash, size_bytes) = payload.split_first_chunk()?;
    Some((FileHash(hash), u64::from_be_bytes(size_bytes.try_into().ok()?)))
}
