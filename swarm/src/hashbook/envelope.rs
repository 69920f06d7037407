//! The source's signatures, each of which is bound to one job and one kind of statement.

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
}

pub(super) struct Envelopes {
    pub(super) job: Vec<u8>,
    pub(super) source: PublicKey,
    /// Present only at the source.
    pub(super) key: Option<Keypair>,
}

impl Envelopes {
    pub(super) fn sign(&self, kind: Kind, payload: Vec<u8>) -> Signed {
        let key = self.key.as_ref().expect("only the source signs");
        let envelope = SignedEnvelope::new(key, DOMAIN.into(), self.payload_type(kind), payload);
        Signed(envelope.expect("Ed25519 signing cannot fail").into_protobuf_encoding())
    }

    pub(super) fn open(&self, signed: &Signed, kind: Kind) -> Result<Vec<u8>, Violation> {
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

    fn payload_type(&self, kind: Kind) -> Vec<u8> {
        let name = match kind {
            Kind::Page => "page",
            Kind::Summary => "summary",
            Kind::Trailer => "seal",
        };
        [name.as_bytes(), &self.job].concat()
    }
}
