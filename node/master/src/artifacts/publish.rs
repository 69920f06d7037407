//! Takes a new artifact from this master's store to the keepers.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::ArtifactInfo;
use covey_master_core::request::{AbandonPut, BeginPut, CountCopies, FinishPut, OfferPut};
use covey_master_core::{ApiError, Caller, Copies, Input, PutKeys, PutTarget};
use covey_report::ProblemCode;
use covey_spec::ArtifactId;
use covey_transfer::{ArtifactStore, Lease, NewArtifact, Sealed, put_local};

use super::image;
use crate::leader::Leader;
use crate::node::Node;
use crate::store::SealedArtifact;

/// As long as a job waits for an offline host.
const WAIT_FOR_KEEPERS: Duration = Duration::from_secs(15);
/// A put looks at its copies this many times in the time that it has waited so far.
const LOOKS_PER_WAIT: u32 = 20;

/// A put that the core has allowed.
pub(crate) struct Publisher {
    store: ArtifactStore,
    leader: Leader,
    caller: Caller,
    target: PutTarget,
    keys: PutKeys,
}

/// An artifact that has its copies. Dropping it abandons the put, unless that has been finished.
pub(crate) struct Offered {
    publisher: Publisher,
    id: ArtifactId,
    _lease: Lease,
}

impl Publisher {
    pub(crate) async fn begin(
        node: &Node,
        leader: &Leader,
        caller: Caller,
        target: PutTarget,
    ) -> Result<Self, ApiError> {
        let keys = leader.ask(BeginPut { caller: caller.clone(), target: target.clone() }).await?;
        Ok(Self { store: node.artifacts.clone(), leader: leader.clone(), caller, target, keys })
    }

    pub(crate) fn new_artifact(&self) -> NewArtifact {
        let PutKeys { id, family, payload_key } = self.keys;
        NewArtifact { id, family, payload_key }
    }

    /// Like [`Self::replicate`], for a file or a folder on this machine.
    pub(crate) async fn replicate_local(self, path: PathBuf) -> Result<Offered, ApiError> {
        let (store, new) = (self.store.clone(), self.new_artifact());
        self.replicate(move || put_local(&store, &path, new)).await
    }

    /// `seal` makes the artifact whole in this master's store, and may block.
    pub(crate) async fn replicate(
        self,
        seal: impl FnOnce() -> anyhow::Result<Sealed> + Send + 'static,
    ) -> Result<Offered, ApiError> {
        let is_upload = matches!(self.target, PutTarget::Upload { .. });
        let examined = tokio::task::spawn_blocking(move || examine(seal()?, is_upload))
            .await
            .map_err(ApiError::internal)?;
        let (sealed, lease) =
            examined.map_err(|error| ApiError::new(code_of(&error), format_args!("{error:#}")))?;
        let offer = OfferPut { caller: self.caller.clone(), target: self.target.clone(), sealed };
        let mut offered = Offered { id: self.keys.id, publisher: self, _lease: lease };
        offered.id = offered.publisher.leader.ask(offer).await?;
        offered.wait_for_copies(is_upload).await.map(|()| offered)
    }
}

impl Offered {
    pub(crate) fn id(&self) -> ArtifactId {
        self.id
    }

    /// False if the version had this content already.
    pub(crate) fn is_new(&self) -> bool {
        self.id == self.publisher.keys.id
    }

    pub(crate) async fn publish(self) -> Result<ArtifactInfo, ApiError> {
        self.publisher
            .leader
            .ask(FinishPut { caller: self.publisher.caller.clone(), id: self.id })
            .await
    }

    /// An upload makes do with the keepers that are there.
    async fn wait_for_copies(&self, is_upload: bool) -> Result<(), ApiError> {
        let (began, mut last_coming) = (Instant::now(), Instant::now());
        loop {
            match self.publisher.leader.ask(CountCopies { id: self.id }).await? {
                Copies::Enough => return Ok(()),
                Copies::Short { copies: 1.., .. } if is_upload => return Ok(()),
                Copies::Short { cause, is_final: true, .. } => {
                    return Err(ApiError::new(ProblemCode::NoSpace, cause));
                }
                Copies::Short { cause, .. } if last_coming.elapsed() > WAIT_FOR_KEEPERS => {
                    return Err(ApiError::conflict(cause));
                }
                Copies::Short { .. } => {}
                Copies::Coming => last_coming = Instant::now(),
            }
            tokio::time::sleep((began.elapsed() / LOOKS_PER_WAIT).min(Duration::from_millis(200)))
                .await;
        }
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        let request = Box::new(AbandonPut { id: self.publisher.keys.id }.into());
        self.publisher.leader.notify_at_once(Input::Request { id: None, request });
    }
}

fn examine(
    Sealed { content, blake3, size_bytes, file_mode, lease }: Sealed,
    is_upload: bool,
) -> anyhow::Result<(SealedArtifact, Lease)> {
    let mut image = None;
    if file_mode.is_none() && !is_upload {
        let mut reader = lease.reader()?;
        // A sync with --delete would empty every host's folder.
        ensure!(reader.manifest().ids().len() > 1, "the folder is empty");
        image = image::inspect(&mut reader)
            .context("the folder is an OCI image layout, but not a sound one")?;
    }
    Ok((SealedArtifact { content, blake3: blake3.into(), size_bytes, file_mode, image }, lease))
}

fn code_of(error: &anyhow::Error) -> ProblemCode {
    if covey_transfer::is_lack_of_space(error) {
        ProblemCode::NoSpace
    } else {
        ProblemCode::InvalidRequest
    }
}
