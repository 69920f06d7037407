//! Why a payload link ended.

use std::io;

use covey_link::DialError;
use covey_swarm::Violation;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LinkEnd {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Network(#[from] io::Error),
    /// The peer is at fault.
    #[error(transparent)]
    Violation(#[from] Violation),
    /// This end's file is at fault.
    #[error("{0:#}")]
    File(anyhow::Error),
    #[error("closed by this end")]
    Closed,
}
