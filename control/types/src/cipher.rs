//! Authenticated encryption, by AES-256-GCM.
//!
//! No nonce is ever used twice under a key, because no key is used twice: each message has a key of its own, which
//! BLAKE3 derives from the [`CipherKey`] and a salt of 128 bits. The salt is either random, or a keyed hash of the
//! message, so that two messages share one only if they are the same. Neither way has a counter to lose in a crash.

use std::fmt;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

/// A message's salt, and then its GCM tag.
pub type Tag = ByteArray<32>;
pub type Salt = [u8; 16];

/// The last byte of each keyed hash's input, so that no salt can be a message's key.
const FOR_SALT: u8 = 0;
const FOR_KEY: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CipherKey(ByteArray<32>);

crate::schema_of!(CipherKey, {"type": "array", "items": {"type": "integer"}});

impl CipherKey {
    pub fn new(secret: [u8; 32]) -> Self {
        Self(secret.into())
    }

    /// Encrypts `bytes` in place. They decrypt only with the same `context`, which is not itself hidden.
    pub fn encrypt(&self, context: &[u8], bytes: &mut [u8]) -> Tag {
        let mut salt = Salt::default();
        blake3::Hasher::new_keyed(&self.0)
            .update(bytes)
            .update(context)
            .update(&(context.len() as u64).to_be_bytes())
            .update(&[FOR_SALT])
            .finalize_xof()
            .fill(&mut salt);
        self.encrypt_with_salt(salt, context, bytes)
    }

    /// Like [`Self::encrypt`], with one pass over the bytes less. `salt` must be random.
    pub fn encrypt_with_salt(&self, salt: Salt, context: &[u8], bytes: &mut [u8]) -> Tag {
        let sealed =
            self.key_for(&salt).seal_in_place_separate_tag(only_nonce(), Aad::from(context), bytes);
        let mut tag = Tag::default();
        tag[..salt.len()].copy_from_slice(&salt);
        tag[salt.len()..].copy_from_slice(sealed.expect("no message has 64 GiB").as_ref());
        tag
    }

    /// Decrypts `bytes` in place. Returns false, and leaves them useless, unless they are as this key encrypted them.
    #[must_use]
    pub fn decrypt(&self, context: &[u8], bytes: &mut [u8], tag: &Tag) -> bool {
        let (salt, gcm_tag) = tag.split_at(size_of::<Salt>());
        let gcm_tag = gcm_tag.try_into().expect("it has 16 bytes");
        self.key_for(salt)
            .open_in_place_separate_tag(only_nonce(), Aad::from(context), gcm_tag, bytes, 0..)
            .is_ok()
    }

    fn key_for(&self, salt: &[u8]) -> LessSafeKey {
        let key = blake3::Hasher::new_keyed(&self.0).update(salt).update(&[FOR_KEY]).finalize();
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.as_bytes()).expect("it has 32 bytes"))
    }
}

fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

impl fmt::Debug for CipherKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_context_and_bytes_decrypt() {
        let key = CipherKey::new([1; 32]);
        let mut encrypted = *b"rm -r /srv/old";
        let tag = key.encrypt(b"job 1", &mut encrypted);
        assert_ne!(&encrypted, b"rm -r /srv/old");
        let open = |key: CipherKey, context: &[u8], mut bytes: [u8; 14], tag| {
            key.decrypt(context, &mut bytes, &tag).then_some(bytes)
        };
        assert_eq!(open(key, b"job 1", encrypted, tag), Some(*b"rm -r /srv/old"));
        assert_eq!(open(CipherKey::new([2; 32]), b"job 1", encrypted, tag), None);
        assert_eq!(open(key, b"job 2", encrypted, tag), None);
        assert_eq!(open(key, b"job 1", encrypted.map(|byte| byte ^ 1), tag), None);
        for at in [0, 31] {
            let mut other = tag;
            other[at] ^= 1;
            assert_eq!(open(key, b"job 1", encrypted, other), None);
        }
    }

    #[test]
    fn messages_that_differ_in_any_way_have_different_salts() {
        let key = CipherKey::new([1; 32]);
        let salt = |context: &str, text: &str| {
            key.encrypt(context.as_bytes(), &mut Vec::from(text))[..16].to_vec()
        };
        let salts = [salt("a", "bc"), salt("a", "bd"), salt("b", "bc"), salt("ca", "b")];
        assert_eq!(std::collections::BTreeSet::from(salts).len(), 4);
    }
}
