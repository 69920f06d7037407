//! The restart of an agent into the program that an earlier push has left with it.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upgrade {
    pub blake3: ByteArray<32>,
    /// The text of the new program's `.minisig` file.
    pub signature: Option<String>,
    /// How long the new program has to show that it works.
    pub healthy_ms: u64,
}

impl Upgrade {
    pub const MAX_SIGNATURE_BYTES: usize = 16 << 10;
}
