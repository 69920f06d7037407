//! Requests for a command's output, which the master sends, and for its input, which the host sends.

use bytes::Bytes;
use covey_report::Stream;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadRequest {
    /// Identifies a client that follows the output, and that a full spool should wait for.
    pub reader: Option<u64>,
    pub stream: Stream,
    pub offset: u64,
    pub length: u32,
}

impl ReadRequest {
    /// Leaves room in a frame of [`super::MAX_UP_BYTES`].
    pub const MAX_BYTES: u32 = 60 << 10;
    /// How many reads of one stream a reader may have unanswered.
    pub const MAX_AHEAD: u32 = 16;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadReply {
    /// At least one byte, and fewer than were asked for only where a gap follows.
    Bytes(Bytes),
    /// The spool has nothing from the offset that was asked for up to `until`.
    Gone { until: u64, reason: String },
    /// Ask again later.
    Busy,
}

/// What a command reads from the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSource {
    Script,
    Stdin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputRequest {
    #[serde(rename = "supply")]
    pub source: InputSource,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputChunk {
    /// The request that this chunk answers.
    #[serde(rename = "want")]
    pub request: InputRequest,
    pub bytes: Bytes,
    /// Present if nothing follows these bytes.
    pub end: Option<InputEnd>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputEnd {
    #[serde(rename = "whole")]
    Complete,
    /// The rest will never come, for this reason.
    Cut(String),
}
