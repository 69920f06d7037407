//! CBOR with named fields: the encoding of messages, of signed statements and of stored records.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// No message nests nearly this deep, since what a relay wraps is bytes.
const MAX_DEPTH: usize = 32;

pub fn encode(message: &impl Serialize) -> Bytes {
    let mut bytes = Vec::new();
    ciborium::into_writer(message, &mut bytes).expect("writing to memory cannot fail");
    bytes.into()
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Option<T> {
    ciborium::de::from_reader_with_recursion_limit(frame, MAX_DEPTH).ok()
}
