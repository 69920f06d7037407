//! Limits on the size of control messages.

/// The largest frame that a host may send.
pub const MAX_UP_BYTES: usize = 64 << 10;
/// The largest frame that a host accepts.
pub const MAX_DOWN_BYTES: usize = 256 << 10;
/// What relays may add to a frame, in either direction.
pub const WRAPPING_BYTES: usize = 16 << 10;
/// The most hosts that one [`crate::Down::For`] or [`crate::Up::From`] names.
pub const MAX_COALESCED_HOSTS: usize = 1024;
