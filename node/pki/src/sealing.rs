//! Seals one text for many hosts, so that nothing on the way, and no store, can read it.
//!
//! The text is encrypted once, under a key that is used for nothing else. That key is sealed to each
//! host with HPKE (RFC 9180: X25519, HKDF-SHA256, ChaCha20-Poly1305), together with the hash of the
//! encrypted text, so that one of the hosts cannot make up another for the rest.

use covey_base::random;
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as X25519;
use hpke::{Deserializable, Kem, OpModeR, OpModeS, Serializable};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

use crate::SecretKey;

const ENCAPSULATED_BYTES: usize = 32;

/// A host's X25519 public key.
#[derive(Clone, Copy)]
pub struct SealingKey(pub [u8; 32]);

pub struct Sealer {
    key: [u8; 32],
    body: Vec<u8>,
    body_hash: blake3::Hash,
}

impl Sealer {
    /// The length of what [`Self::seal_for`] gives.
    pub const SEAL_BYTES: usize = ENCAPSULATED_BYTES + 32 + 16;

    pub fn new(mut text: Vec<u8>) -> Self {
        let key = random();
        let (cipher, nonce) = cipher(&key).expect("the key has the cipher's length");
        cipher
            .seal_in_place_append_tag(nonce, Aad::empty(), &mut text)
            .expect("it is not too long");
        Self { key, body_hash: blake3::hash(&text), body: text }
    }

    /// The encrypted text, which is the same for every host.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Seals the text's key to one host. The seal opens only with the same `binding`. A host that
    /// has given a bad key gets a seal that never opens.
    pub fn seal_for(&self, host: SealingKey, binding: &[u8]) -> Vec<u8> {
        let sealed = Deserializable::from_bytes(&host.0).and_then(|host| {
            let mode = OpModeS::Base;
            let hash = self.body_hash.as_bytes();
            hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, X25519>(
                &mode, &host, binding, &self.key, hash,
            )
        });
        sealed.map_or(vec![0; Self::SEAL_BYTES], |(first, rest)| {
            [&first.to_bytes()[..], &rest].concat()
        })
    }
}

impl SecretKey {
    pub fn sealing_key(&self) -> SealingKey {
        SealingKey(self.sealing_pair().1.to_bytes().into())
    }

    pub fn unseal(&self, seal: &[u8], binding: &[u8], body: &[u8]) -> Option<Vec<u8>> {
        let (first, rest) = seal.split_at_checked(ENCAPSULATED_BYTES)?;
        let key = hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519>(
            &OpModeR::Base,
            &self.sealing_pair().0,
            &Deserializable::from_bytes(first).ok()?,
            binding,
            rest,
            blake3::hash(body).as_bytes(),
        );
        let (cipher, nonce) = cipher(&key.ok()?)?;
        cipher.open_in_place(nonce, Aad::empty(), &mut body.to_vec()).ok().map(|text| text.to_vec())
    }

    fn sealing_pair(&self) -> (<X25519 as Kem>::PrivateKey, <X25519 as Kem>::PublicKey) {
        X25519::derive_keypair(&self.derive("covey sealing key 1"))
    }
}

/// The nonce is fixed, since each key encrypts one text.
fn cipher(key: &[u8]) -> Option<(LessSafeKey, Nonce)> {
    let key = UnboundKey::new(&CHACHA20_POLY1305, key).ok()?;
    Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_opens_only_for_its_host_its_binding_and_its_body() {
        let [host, other] = [(); 2].map(|()| SecretKey::generate());
        let sealer = Sealer::new(b"text".into());
        let seal = sealer.seal_for(host.sealing_key(), b"job");
        assert_eq!(seal.len(), Sealer::SEAL_BYTES);
        assert_eq!(host.unseal(&seal, b"job", sealer.body()).unwrap(), b"text");
        assert_eq!(other.unseal(&seal, b"job", sealer.body()), None);
        assert_eq!(host.unseal(&seal, b"another job", sealer.body()), None);

        // Every host of the job knows the body's key.
        let (cipher, nonce) = cipher(&sealer.key).unwrap();
        let mut made_up = b"lies".to_vec();
        cipher.seal_in_place_append_tag(nonce, Aad::empty(), &mut made_up).unwrap();
        assert_eq!(host.unseal(&seal, b"job", &made_up), None);
        assert_eq!(sealer.seal_for(SealingKey([0; 32]), b"job"), [0; Sealer::SEAL_BYTES]);
    }
}
