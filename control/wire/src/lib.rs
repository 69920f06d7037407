//! The messages on control links, the grants and MACs that authenticate them, and their encryption.

mod artifacts;
mod encryption;
mod grant;
mod host;
mod journal;
mod limits;
mod mac;
mod messages;
mod streams;
mod terminal;
#[cfg(test)]
mod tests;
mod transfer;
pub mod tree;
mod workloads;

pub use artifacts::{FromStore, HeldCopy, ImageFile, ToStore};
pub use encryption::{SendingKey, decrypt_start, encrypt_start};
pub use grant::{
    BRIDGE_TICKET_PURPOSE, BridgeTicket, CheckedJob, GRANT_PURPOSE, GRANT_VALID_MS, Grant,
    GrantError, TICKET_PURPOSE, Ticket,
};
pub use host::{Contact, Hello, Incarnation, RelayLoad};
pub use journal::{JOURNAL_PAGE_PURPOSE, JournalEntry, JournalPage, OutcomeDigest};
pub use limits::{MAX_COALESCED_HOSTS, MAX_DOWN_BYTES, MAX_UP_BYTES, WRAPPING_BYTES};
pub use mac::{HostSecret, HostSecrets, Mac};
pub use messages::{Down, Up};
pub use streams::{InputChunk, InputEnd, InputRequest, InputSource, ReadReply, ReadRequest};
pub use terminal::{OutOfStep, TerminalChannel, TerminalMessage};
pub use transfer::{FromEndpoint, PayloadHello, Peer, ToEndpoint};
pub use workloads::{
    Assigned, Assignment, FromWorkloads, Generation, Goal, LogChunk, LogRequest, LogStart,
    NameChange, NameChanges, PreemptionRole, Report, Revision, ToWorkloads,
};
