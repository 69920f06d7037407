//! One artifact's payload, signed hashes and packs, and the index file that has all but the packs' bytes.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, anyhow, ensure};
use covey_chunking::{Payload, PieceIndex, Segment, VerifiedPiece};
use covey_pki::PublicKey;
use covey_spec::ArtifactContent;
use covey_swarm::{HashBook, Signed};
use covey_types::cbor;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::packs::{PackIndex, Packs};
use crate::piece_cache::PieceSource;

/// The index of an artifact that is whole.
pub(super) const INDEX_FILE: &str = "index";
/// The index of one that is still arriving, or is damaged.
pub(super) const PARTIAL_FILE: &str = "partial";
const FIRST_LINE: &[u8] = b"covey artifact 1\n";

/// An index file is [`FIRST_LINE`], the CBOR of this, and the BLAKE3 of both.
#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub(super) packs: PackIndex,
    /// Absent while the artifact is arriving.
    pub(super) signed: Option<SignedPart>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SignedPart {
    content: ArtifactContent,
    listing: ByteBuf,
    pages: Vec<Signed>,
    trailer: Signed,
}

pub(super) struct Content {
    pub(super) payload: Payload,
    pub(super) listing: Vec<u8>,
    pub(super) book: Arc<HashBook>,
    pub(super) packs: Packs,
    is_damaged: AtomicBool,
    on_damage: OnceLock<Box<dyn Fn(String) + Send + Sync>>,
}

impl Index {
    pub(super) fn read(path: &Path) -> io::Result<Self> {
        let bytes = std::fs::read(path)?;
        let checked = bytes.split_last_chunk().filter(|(body, hash)| blake3::hash(body) == **hash);
        let index = checked.and_then(|(body, _)| cbor::decode(body.strip_prefix(FIRST_LINE)?));
        index.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "its index is damaged"))
    }

    /// The file is replaced at once, and is not synced.
    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let mut bytes = FIRST_LINE.to_vec();
        cbor::append(&mut bytes, self);
        bytes.extend(blake3::hash(&bytes).as_bytes());
        let new = path.with_extension("new");
        std::fs::write(&new, bytes).and_then(|()| std::fs::rename(&new, path))
    }
}

impl Content {
    pub(super) fn new(
        payload: Payload,
        listing: Vec<u8>,
        book: Arc<HashBook>,
        packs: Packs,
    ) -> Self {
        Self { payload, listing, book, packs, is_damaged: false.into(), on_damage: OnceLock::new() }
    }

    pub(super) fn load(folder: &Path) -> anyhow::Result<Self> {
        let Index { packs, signed } = Index::read(&folder.join(INDEX_FILE))?;
        let SignedPart { content, listing, pages, trailer } =
            signed.context("its index has no hashes")?;
        let ArtifactContent { id, shape, signer, payload_key, .. } = content;
        let verifier = PublicKey(*signer).verifier().context("its signer's key is not valid")?;
        let book = HashBook::new(
            shape.known_piece_count(),
            shape.listing.piece_bytes(),
            &id.0.to_be_bytes(),
            verifier,
        )
        .with_payload_key(Some(payload_key));
        pages.into_iter().try_for_each(|page| book.add_page(page))?;
        book.add_trailer(trailer)?;
        ensure!(book.trailer_body().is_some(), "its index lacks some hashes");
        let payload = Payload::from_listing(&shape, &listing)?;
        Ok(Self::new(payload, listing.into_vec(), book.into(), Packs::open(folder, packs)?))
    }

    /// Writes the index of a whole artifact. `book` has the signatures that `content` names.
    pub(super) fn save(
        &self,
        folder: &Path,
        content: ArtifactContent,
        book: &HashBook,
    ) -> anyhow::Result<()> {
        let (pages, trailer) = book
            .signed_pages()
            .zip(book.trailer().cloned())
            .context("some of its hashes are missing")?;
        let signed =
            Some(SignedPart { content, listing: self.listing.clone().into(), pages, trailer });
        Index { packs: self.packs.to_index(), signed }.write(&folder.join(INDEX_FILE))?;
        _ = std::fs::remove_file(folder.join(PARTIAL_FILE));
        for (pack, _) in
            self.packs.packs.iter().zip(self.packs.used_bytes()).filter(|&(_, used)| used == 0)
        {
            _ = std::fs::remove_file(folder.join(&pack.name));
        }
        Ok(())
    }

    /// `report` is called once, with the cause, if a piece turns out not to be as it was stored.
    pub(super) fn on_damage(&self, report: impl Fn(String) + Send + Sync + 'static) {
        _ = self.on_damage.set(Box::new(report));
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Relaxed)
    }

    /// Reads a piece of the files that has been stored. `bytes` must have its length.
    pub(super) fn read_verified<'a>(
        &self,
        piece: PieceIndex,
        bytes: &'a mut [u8],
    ) -> anyhow::Result<VerifiedPiece<'a>> {
        let expected = self.book.hash(piece).context("a piece has no hash")?;
        let cause = match self
            .packs
            .read_piece(piece, bytes)
            .map(|()| self.payload.verify(piece, bytes, &expected))
        {
            Ok(Ok(verified)) => return Ok(verified),
            Ok(Err(bad)) => bad.to_string(),
            Err(error) => format!("cannot read piece {piece}: {error}"),
        };
        if !self.is_damaged.swap(true, Relaxed)
            && let Some(report) = self.on_damage.get()
        {
            report(cause.clone());
        }
        Err(anyhow!("the stored artifact is damaged: {cause}"))
    }
}

impl PieceSource for Content {
    fn length(&self, piece: PieceIndex) -> usize {
        self.payload.length(piece)
    }

    fn segments(&self, piece: PieceIndex) -> Vec<Segment> {
        self.payload.segments(piece)
    }

    fn read(&self, piece: PieceIndex, bytes: &mut [u8]) -> anyhow::Result<()> {
        if self.payload.data_pieces().contains(&piece) {
            return self.read_verified(piece, bytes).map(drop);
        }
        let offset = self.payload.descriptor().listing.offset(piece) as usize;
        bytes.copy_from_slice(&self.listing[offset..][..bytes.len()]);
        Ok(())
    }
}
