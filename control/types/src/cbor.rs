//! CBOR with named fields: the encoding of messages, of signed statements and of stored records.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Bytes that are not the CBOR of the expected type.
#[derive(Debug)]
pub struct Malformed(serde_cbor_2::Error);

impl std::fmt::Display for Malformed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "malformed data: {}", self.0)
    }
}

impl std::error::Error for Malformed {}

pub fn encode(message: &impl Serialize) -> Bytes {
    let mut bytes = Vec::new();
    append(&mut bytes, message);
    bytes.into()
}

pub fn append(bytes: &mut Vec<u8>, message: &impl Serialize) {
    ciborium::into_writer(message, bytes).expect("writing to memory cannot fail");
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    try_decode(frame).ok()
}

/// Like [`decode`], and says what is wrong.
pub fn try_decode<T: DeserializeOwned>(frame: &[u8]) -> Result<T, Malformed> {
    // This decoder reads a slice in place, and refuses to nest more than 128 deep.
    T::deserialize(&mut serde_cbor_2::Deserializer::from_slice(frame)).map_err(Malformed)
}
