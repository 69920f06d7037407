//! The source's signatures, each of which is bound to one job and one kind of statement.
//!
//! A hash would let a bridge test guesses at a file, so with a key the hashes are encrypted where they lie. A bridge
//! checks the signature, and takes the ciphertext for hashes, which it only passes on.

use std::ops::Range;

use covey_types::{CipherKey, Tag};
use libp2p_core::SignedEnvelope;
use libp2p_identity::{Keypair, PublicKey};
use serde::{Deserialize, Serialize};

use crate::Violation;

const DOMAIN: &str = "covey-payload-1";

/// An envelope signed by the source, which any peer may pass on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed(#[serde(with = "serde_bytes")] pub(crate) Vec<u8>);

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Page,
    Summary,
    Trailer,
    StreamTrailer,
}

impl Kind {
    /// The part of a payload that has hashes. A bridge needs the rest: numbers of pages, and a stream's length.
    fn secret_part(self, length: usize) -> Range<usize> {
        let (start, end) = match self {
            Self::Page => (4, 4 + length.saturating_sub(4) / 32 * 32),
            Self::Summary => (8, length),
            Self::Trailer => (0, length),
            Self::StreamTrailer => (0, 32),
        };
        start.min(length)..end.min(length)
    }
}

pub(super) struct Envelopes {
    pub(super) job: Vec<u8>,
    pub(super) source: PublicKey,
    /// Present only at the source.
    pub(super) key: Option<Keypair>,
    /// Absent at a bridge.
    pub(super) payload_key: Option<CipherKey>,
}

impl Envelopes {
    pub(super) fn sign(&self, kind: Kind, mut payload: Vec<u8>) -> Signed {
        let key = self.key.as_ref().expect("only the source signs");
        let payload_type = self.payload_type(kind, self.payload_key.is_some());
        if let Some(payload_key) = &self.payload_key {
            let secret = kind.secret_part(payload.len());
            let context = [&payload_type, &payload[..secret.start]].concat();
            let tag = payload_key.encrypt(&context, &mut payload[secret]);
            payload.extend(*tag);
        }
        let envelope = SignedEnvelope::new(key, DOMAIN.into(), payload_type, payload);
        Signed(envelope.expect("Ed25519 signing cannot fail").into_protobuf_encoding())
    }

    pub(super) fn open(&self, signed: &Signed, kind: Kind) -> Result<Vec<u8>, Violation> {
        let envelope =
            SignedEnvelope::from_protobuf_encoding(&signed.0).map_err(|_| Violation::Forged)?;
        let open_as = |is_encrypted| {
            let payload_type = self.payload_type(kind, is_encrypted);
            let (payload, signer) =
                envelope.payload_and_signing_key(DOMAIN.into(), &payload_type).ok()?;
            (*signer == self.source).then(|| payload.to_vec())
        };
        let decrypted = || self.decrypt(kind, open_as(true)?);
        let payload = open_as(false).or_else(decrypted).ok_or(Violation::Forged)?;
        // Protobuf skips unknown fields, with which a peer could pad what every host then keeps.
        if envelope.into_protobuf_encoding() != signed.0 {
            return Err(Violation::Forged);
        }
        Ok(payload)
    }

    /// Takes off the tag. Without the key, that is all.
    fn decrypt(&self, kind: Kind, mut payload: Vec<u8>) -> Option<Vec<u8>> {
        let tag = Tag::new(*payload.last_chunk()?);
        payload.truncate(payload.len() - tag.len());
        let secret = kind.secret_part(payload.len());
        let context = [&self.payload_type(kind, true), &payload[..secret.start]].concat();
        self.payload_key
            .is_none_or(|key| key.decrypt(&context, &mut payload[secret], &tag))
            .then_some(payload)
    }

    fn payload_type(&self, kind: Kind, is_encrypted: bool) -> Vec<u8> {
        let prefix = if is_encrypted { "encrypted " } else { "" };
        let name = match kind {
            Kind::Page => "page",
            Kind::Summary => "summary",
            Kind::Trailer | Kind::StreamTrailer => "seal",
        };
        [prefix.as_bytes(), name.as_bytes(), &self.job].concat()
    }
}
