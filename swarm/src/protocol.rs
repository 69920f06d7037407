//! The messages between an uploader and a downloader.

use covey_chunking::{BadPiece, PieceIndex, Recipe};
use covey_types::Tag;
use serde::{Deserialize, Serialize};

use crate::Signed;

/// The largest message, not counting the bytes that follow a [`ToDownloader::Piece`].
pub const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// The most requests that a downloader may have unanswered on one link.
pub const MAX_WINDOW: usize = 64;
/// The most requests that a bridge may have unanswered, since it asks for a whole zone.
pub(crate) const MAX_BRIDGE_WINDOW: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum ToDownloader {
    /// The uploader holds these runs of pieces, each a start and a length.
    Have { runs: Vec<(PieceIndex, u32)> },
    /// The source gives this piece to this downloader alone, which must request or decline it.
    Offer { piece: PieceIndex },
    /// A page of piece hashes: ahead of a piece that was requested with `hashes`, or for a subscriber.
    Hashes { number: u32, page: Signed },
    /// For a subscriber: stands for a run of pages, which are sent only after [`ToUploader::Expand`].
    Summary { summary: Signed },
    /// Like `Hashes`, from a host that has the source's signature only for the page's summary.
    ProvedHashes(ProvedPage),
    /// Answers the oldest request. The bytes that it asked for follow, outside the frame.
    Piece {
        piece: PieceIndex,
        length: u32,
        #[serde(default, skip_serializing_if = "is_default")]
        #[serde(rename = "is_squeezed")]
        is_compressed: bool,
    },
    /// Answers the oldest request, if that was for [`Form::Recipe`].
    Recipe { piece: PieceIndex, recipe: Recipe },
    /// In place of `Piece` or `Recipe`, by way of bridges. The ciphertext follows, outside the frame.
    Encrypted { answer: EncryptedAnswer, tag: Tag },
    /// The source's signed statement that the payload was whole and unchanged, which allows the
    /// commit.
    #[serde(rename = "seal")]
    Trailer {
        #[serde(rename = "seal")]
        trailer: Signed,
    },
    /// From a bridge: an answer that it must fetch takes this much longer.
    Distance { ms: u32 },
    /// A message from a newer version, which is ignored.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum ToUploader {
    #[serde(rename = "get")]
    Request(Request),
    /// The downloader has no use for an offered piece.
    Decline {
        piece: PieceIndex,
        /// The downloader also holds this many of the pieces that follow.
        #[serde(default, skip_serializing_if = "is_default")]
        more: u32,
    },
    /// The downloader has older files to compare, and so wants every page of hashes, or its summary, as
    /// soon as may be.
    Subscribe,
    /// The downloader wants these pages of a summary.
    Expand { from: u32, until: u32 },
    /// The downloader is fast enough to use one more link, and asks the end that dialled to open it.
    DialAgain,
    /// From a bridge: it expects to ask for nothing before `from`, and needs hashes up to `until`.
    Reach { from: PieceIndex, until: PieceIndex },
    /// A message from a newer version, which is ignored.
    #[serde(other)]
    Unknown,
}

/// What a bridge may know of an answer that is encrypted. The tag covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncryptedAnswer {
    pub piece: PieceIndex,
    pub length: u32,
    pub content: Content,
    pub is_compressed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// This also answers a request for ranges, which a bridge cannot cut from it.
    WholePiece,
    Ranges,
    Recipe,
}

impl EncryptedAnswer {
    /// The context in which the bytes are encrypted.
    pub fn context(&self) -> [u8; 6] {
        let [a, b, c, d] = self.piece.to_be_bytes();
        [a, b, c, d, self.content as u8, self.is_compressed.into()]
    }
}

/// A page's hashes, and the Merkle proof that leads from them to the root of a summary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProvedPage {
    pub number: u32,
    #[serde(with = "serde_bytes")]
    pub(crate) hashes: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub(crate) proof: Vec<u8>,
    pub(crate) summary: Signed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub piece: PieceIndex,
    /// The downloader lacks the page that holds this piece's hash.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hashes: bool,
    /// How many offers beyond one the downloader needs in flight to keep this link full.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ahead: u8,
    #[serde(default, skip_serializing_if = "is_default")]
    pub form: Form,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// Whole, and compressed if the uploader sees fit.
    #[default]
    Any,
    /// Whole and as it is, so that the downloader knows how much to wait for.
    Plain,
    Recipe,
    /// What a recipe left missing: starts and lengths, in order.
    Ranges(Vec<(u32, u32)>),
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Something that no honest peer sends. The link ends, and that peer is not used again.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error(transparent)]
    BadPiece(#[from] BadPiece),
    #[error("it named a piece or a range that is past the end")]
    OutOfRange,
    #[error("it asked for piece {0}, which it was not told of")]
    NotAnnounced(PieceIndex),
    #[error("it sent piece {0}, which was not asked for")]
    NotRequested(PieceIndex),
    #[error("it sent piece {0} without its hash")]
    NoHash(PieceIndex),
    #[error("it has too many requests or offers open")]
    Flood,
    #[error("it sent piece {0} in a form that cannot be read")]
    Garbled(PieceIndex),
    #[error("it sent hashes that the source did not sign for this job")]
    Forged,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cbor_hex(message: &impl Serialize) -> String {
        let mut bytes = Vec::new();
        ciborium::into_writer(message, &mut bytes).unwrap();
        data_encoding::HEXLOWER.encode(&bytes)
    }

    #[test]
    fn wire_bytes_are_pinned() {
        let signed = Signed(vec![1, 2]);
        let lines = [
            cbor_hex(&ToDownloader::Have { runs: vec![(3, 2)] }),
            cbor_hex(&ToDownloader::Offer { piece: 7 }),
            cbor_hex(&ToDownloader::Hashes { number: 1, page: signed.clone() }),
            cbor_hex(&ToDownloader::Piece { piece: 7, length: 9, is_compressed: true }),
            cbor_hex(&ToDownloader::Trailer { trailer: signed.clone() }),
            cbor_hex(&ToUploader::Request(Request { piece: 7, ..Request::default() })),
            cbor_hex(&ToUploader::Request(Request {
                piece: 7,
                hashes: true,
                ahead: 2,
                form: Form::Ranges(vec![(1, 2)]),
            })),
            cbor_hex(&ToUploader::Subscribe),
            cbor_hex(&ToUploader::Decline { piece: 7, more: 0 }),
            cbor_hex(&ToDownloader::Distance { ms: 100 }),
            cbor_hex(&ToUploader::Reach { from: 1, until: 2 }),
            cbor_hex(&ToUploader::Decline { piece: 7, more: 3 }),
            cbor_hex(&ToUploader::Expand { from: 1, until: 2 }),
            cbor_hex(&ToUploader::DialAgain),
            cbor_hex(&ToDownloader::Summary { summary: signed.clone() }),
            cbor_hex(&ToDownloader::ProvedHashes(ProvedPage {
                number: 1,
                hashes: vec![3],
                proof: vec![4],
                summary: signed,
            })),
        ];
        insta::assert_snapshot!(lines.join("\n"));
    }

    #[test]
    fn a_newer_versions_message_reads_as_unknown() {
        let mut bytes = Vec::new();
        let newer = std::collections::BTreeMap::from([("t", "withdraw"), ("why", "full")]);
        ciborium::into_writer(&newer, &mut bytes).unwrap();
        assert_eq!(
            ciborium::from_reader::<ToDownloader, _>(&bytes[..]).unwrap(),
            ToDownloader::Unknown
        );
    }
}
