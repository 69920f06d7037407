//! The messages between the leader and the artifact store of a host or a master. Each may be lost or repeated.

use covey_spec::{ArtifactContent, ArtifactId};
use covey_types::HostId;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{FromEndpoint, Peer, ToEndpoint};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum ToStore {
    /// Forget all orders of an earlier link, and say what the store holds and wants.
    Report,
    /// Fetch this if need be, and hold it durably until told otherwise.
    Keep {
        content: ArtifactContent,
    },
    /// Fetch this into the cache.
    Cache {
        content: ArtifactContent,
    },
    /// This may be evicted.
    Unkeep {
        id: ArtifactId,
    },
    Remove {
        id: ArtifactId,
    },
    /// More daemons to download from, and the signed [`crate::Ticket`] to show them.
    Uploaders {
        id: ArtifactId,
        ticket: ByteBuf,
        uploaders: Vec<Peer>,
    },
    BanPeer {
        id: ArtifactId,
        host: HostId,
    },
    /// With this signed [`crate::BridgeTicket`], be the source of the artifact's swarm.
    Supply {
        id: ArtifactId,
        ticket: ByteBuf,
        order: ToEndpoint,
    },
    /// Answers [`FromStore::Want`]: the fetch cannot succeed.
    Refuse {
        id: ArtifactId,
        error: String,
    },
    /// Answers [`FromStore::FindImage`]. There is no `file` if the host may read none such.
    Image {
        request: u64,
        file: Option<ImageFile>,
    },
    /// Answers [`FromStore::ListImages`] with versions and tags, of those images that the host may read.
    Images {
        request: u64,
        labels: Vec<String>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "t", rename_all = "snake_case")]
pub enum FromStore {
    /// A page of the answer to [`ToStore::Report`].
    Holds {
        copies: Vec<HeldCopy>,
        is_last: bool,
    },
    /// The store is fetching this, and needs uploaders.
    Want {
        id: ArtifactId,
    },
    /// No pieces of what it wants are arriving.
    Starved {
        id: ArtifactId,
        done_bytes: u64,
    },
    /// This uploader is dead, slow or lying.
    Replace {
        id: ArtifactId,
        uploader: HostId,
    },
    Stored(HeldCopy),
    /// The store neither has this nor wants it: it was evicted, or with an `error` is damaged or could not be fetched.
    Lacks {
        id: ArtifactId,
        error: Option<String>,
    },
    /// Answers [`ToStore::Keep`].
    CannotKeep {
        id: ArtifactId,
        error: String,
    },
    /// From the source of the artifact's swarm.
    Supply {
        id: ArtifactId,
        message: FromEndpoint,
    },
    /// Asks for a container image's manifest or blob, by a digest, a version or a tag.
    FindImage {
        request: u64,
        name: String,
        reference: String,
    },
    ListImages {
        request: u64,
        name: String,
    },
    #[serde(other)]
    Unknown,
}

impl FromStore {
    /// This many copies fit one message.
    pub const COPIES_PER_PAGE: usize = 1024;
}

/// A whole copy of an artifact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldCopy {
    pub id: ArtifactId,
    /// It is durable, and is never evicted.
    pub is_kept: bool,
}

/// A manifest or a blob, in an artifact that is an OCI image layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageFile {
    pub content: ArtifactContent,
    /// Like `sha256:…`.
    pub digest: String,
    pub size_bytes: u64,
    /// Present for a manifest or an index.
    pub media_type: Option<String>,
}
