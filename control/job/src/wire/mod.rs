//! The messages on control links. Each role has a closed set, and none going up can create work.

mod host;
mod messages;
mod streams;
#[cfg(test)]
mod tests;
mod transfer;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::host::{Contact, Hello, Life, Load};
pub use self::messages::{Down, Up};
pub use self::streams::{Chunk, Input, InputEnd, Read, Supply, Want};
pub use self::transfer::{FromEnd, PayloadHello, Peer, ToEnd};

/// The largest frame that a host may send.
pub const MAX_UP_BYTES: usize = 64 << 10;
/// The largest frame that a host accepts.
pub const MAX_DOWN_BYTES: usize = 256 << 10;
/// What relays may add to a frame, in either direction.
pub const WRAPPING_BYTES: usize = 16 << 10;
/// The most hosts that one [`Down::For`] or [`Up::From`] names.
pub const MAX_FOLDED_HOSTS: usize = 1024;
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
