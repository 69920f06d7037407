//! How a command's output gets from a host's spool to a client.

mod backpressure;
mod mask;
mod reader;
mod recording;
mod reporter;

pub use backpressure::Backpressure;
pub use mask::SecretMask;
pub use reader::{Fetch, FetchReply, OutputReader, ReaderEvent};
pub use recording::{MAX_RECORDING_BYTES, Recording};
pub use reporter::OutputReporter;
