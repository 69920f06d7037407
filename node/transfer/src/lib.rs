//! Moves files: lists and reads them at the source, stages and commits them at the destination, and
//! drives `covey-swarm` over real links.
//!
//! Each transfer has a small runtime of its own, whose threads read and write files directly, as the
//! run-as user. A piece thus stays in one core's cache from the socket to the file, and a slow disk
//! holds up only its own transfer.

mod acceptor;
mod archive;
mod artifacts;
mod bridge;
mod buffer_pool;
mod cursor;
mod destination;
mod download;
mod error;
mod hash_ahead;
mod hash_index;
mod link_end;
mod os;
mod parallel;
#[cfg(test)]
mod parallel_link_tests;
mod piece_cache;
mod pull_sink;
mod rate_limit;
mod receive;
mod run_as;
mod runtime;
mod send;
mod source;
mod stat_ahead;
mod trailer;
mod upload;

use covey_base::frame;
use covey_chunking::{Payload, Segment};
use covey_link::Link;
use covey_pki::Identity;
use covey_wire::{PayloadHello, Peer};

pub use acceptor::PayloadAcceptor;
pub use artifacts::{
    ArtifactReader, ArtifactStore, InstallJob, Lease, NewArtifact, Put, Sealed, StoreLimits,
    SyncOnHost, install, put_local,
};
pub use bridge::{Bridges, CacheLimits};
pub use destination::{CommitHistory, remove_abandoned, remove_tree};
pub use error::is_lack_of_space;
pub use hash_index::HashIndex;
#[cfg(windows)]
pub use os::windows_names::check_name;
pub use pull_sink::{CollectJob, Collector};
pub use rate_limit::RateCap;
pub use receive::{ReceiveJob, Receiver, ReceiverEvent, ReceiverInput, StagingWatch};
pub use run_as::RunAs;
pub use send::{HostSource, PayloadKey, Provider, SendJob, Sender};
pub use source::Source;

/// A payload above this size keeps its large files out of the page cache.
const HUGE_BYTES: u64 = 128 << 20;

fn is_huge(payload: &Payload, entry: covey_chunking::EntryId) -> bool {
    payload.descriptor().data_bytes > HUGE_BYTES && payload.is_large(entry)
}

/// Reads one file's part of a piece. Returns true if the bytes came from the disk and have been
/// left out of the page cache.
fn read_segment(
    payload: &Payload,
    file: &std::fs::File,
    segment: Segment,
    bytes: &mut [u8],
) -> std::io::Result<bool> {
    if is_huge(payload, segment.entry) {
        os::read_quietly(file, bytes, segment.offset)
    } else {
        os::read_at(file, bytes, segment.offset).map(|()| false)
    }
}

async fn dial(
    identity: &Identity,
    peer: &Peer,
    hello: &PayloadHello,
) -> Result<Link, link_end::LinkEnd> {
    let route = peer.route.as_ref().map(|route| route.as_slice());
    let mut link = match hello {
        PayloadHello::Parallel { .. } | PayloadHello::ParallelToBridge { .. } => {
            Link::dial_parallel(identity, &peer.address, route, peer.id.0).await?
        }
        _ => Link::dial_host(identity, &peer.address, route, peer.id.0).await?,
    };
    frame::write(&mut link.stream, hello).await?;
    Ok(link)
}

#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    /// Whether the bytes decode as a source's trailer.
    pub fn read(bytes: &[u8]) -> bool {
        covey_base::frame::decode::<crate::trailer::Trailer>(bytes).is_ok()
    }
}
