//! A hold on an artifact, which may still be arriving. While there is one, the artifact is neither evicted nor given up.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use covey_chunking::PieceIndex;
use covey_report::Outcome;
use covey_spec::ArtifactId;

use super::content::Content;
use super::reader::ArtifactReader;
use super::store::ArtifactStore;

/// A waiter looks this often whether it should stop, and for a page of hashes, which wakes no one.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// How far an artifact has come.
#[derive(Default)]
pub(super) struct Arrivals {
    state: Mutex<Arrived>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct Arrived {
    /// Present once the manifest has come.
    pub(super) content: Option<Arc<Content>>,
    /// The stored pieces of the files, in the order in which they came.
    pub(super) pieces: Vec<PieceIndex>,
    /// How the fetch has ended.
    pub(super) end: Option<Outcome>,
}

/// Why a wait for an artifact has ended without it.
#[derive(Debug, thiserror::Error)]
pub(super) enum Interrupted {
    #[error("{}", .0.error.as_deref().unwrap_or_default())]
    Failed(Box<Outcome>),
    #[error("it was stopped")]
    Stopped,
}

pub struct Lease {
    pub(super) store: ArtifactStore,
    pub(super) id: ArtifactId,
    pub(super) arrivals: Arc<Arrivals>,
}

impl Arrivals {
    pub(super) fn of_whole(content: Arc<Content>) -> Self {
        let pieces = content.payload.data_pieces().collect();
        let end = Some(Outcome { received_bytes: Some(0), ..Outcome::ok() });
        Self {
            state: Arrived { content: Some(content), pieces, end }.into(),
            changed: Condvar::new(),
        }
    }

    pub(super) fn open(&self, content: Arc<Content>) {
        self.lock().content = Some(content);
        self.changed.notify_all();
    }

    pub(super) fn add(&self, piece: PieceIndex) {
        self.lock().pieces.push(piece);
        self.changed.notify_all();
    }

    /// Only the first end counts.
    pub(super) fn end(&self, outcome: Outcome) {
        self.lock().end.get_or_insert(outcome);
        self.changed.notify_all();
    }

    pub(super) fn content(&self) -> Option<Arc<Content>> {
        self.lock().content.clone()
    }

    /// Waits until `look` finds something, which it must once the artifact is whole.
    pub(super) fn wait<T>(
        &self,
        is_stopped: &dyn Fn() -> bool,
        look: impl Fn(&Arrived) -> Option<T>,
    ) -> Result<T, Interrupted> {
        let mut state = self.lock();
        loop {
            if let Some(outcome) =
                state.end.as_ref().filter(|it| it.status != covey_report::Status::Ok)
            {
                return Err(Interrupted::Failed(outcome.clone().into()));
            }
            if is_stopped() {
                return Err(Interrupted::Stopped);
            }
            if let Some(found) = look(&state) {
                return Ok(found);
            }
            state = self.changed.wait_timeout(state, LOOK_EVERY).expect("no holder panics").0;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Arrived> {
        self.state.lock().expect("no holder panics")
    }
}

impl Lease {
    /// Waits for the manifest. A read then waits for its pieces.
    pub fn reader(&self) -> anyhow::Result<ArtifactReader<'_>> {
        Ok(ArtifactReader::new(
            self.arrivals.wait(&|| false, |it| it.content.clone())?,
            &self.arrivals,
        ))
    }

    /// Waits until all of the artifact is in the store.
    pub fn wait_until_whole(&self) -> anyhow::Result<()> {
        Ok(self.wait_for_end(&|| false).map(drop)?)
    }

    pub(super) fn wait_for_end(
        &self,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<Outcome, Interrupted> {
        self.arrivals.wait(is_stopped, |it| it.end.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.store.release(self.id);
    }
}
