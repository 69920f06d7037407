//! The thread that opens the destination, and then stays ahead of the download, looking for each
//! piece among the host's own bytes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};

use covey_chunking::PieceIndex;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::PieceStore;
use crate::landing::Request;

pub(super) enum Finding {
    NeedsHashes,
    /// It has looked for every piece below `gate`, and stored the last of them if `reused`.
    Passed {
        gate: PieceIndex,
        reused: bool,
    },
    Ended(anyhow::Result<()>),
}

pub(super) struct Survey {
    pub(super) findings: mpsc::Receiver<Finding>,
    sender: mpsc::Sender<Finding>,
    request: Option<Request>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    stopped: AtomicBool,
    awaits_page: Mutex<bool>,
    page_came: Condvar,
}

impl Survey {
    pub(super) fn new(request: Request) -> Self {
        let (sender, findings) = mpsc::channel(256);
        Self { findings, sender, request: Some(request), shared: Arc::default(), thread: None }
    }

    /// Call it once the whole manifest is here.
    pub(super) fn start(&mut self, stock: Arc<PieceStore>) {
        let (sender, shared) = (self.sender.clone(), self.shared.clone());
        self.thread = self.request.take().map(|request| {
            tokio::task::spawn_blocking(move || {
                let tell = |finding| _ = sender.blocking_send(finding);
                tell(Finding::Ended(shared.run(&stock, request, &tell)));
            })
        });
    }

    /// It is at work on the host's own disk, so it is no fault that nothing arrives.
    pub(super) fn is_busy(&self) -> bool {
        let is_running = self.thread.as_ref().is_some_and(|thread| !thread.is_finished());
        is_running && !*self.shared.awaits_page.lock().expect("no holder panics")
    }

    pub(super) fn wake(&self) {
        let _waiter_is_parked = self.shared.awaits_page.lock();
        self.shared.page_came.notify_one();
    }

    pub(super) async fn stop(&mut self) {
        self.shared.stopped.store(true, Relaxed);
        self.findings.close();
        self.wake();
        if let Some(thread) = self.thread.take() {
            _ = thread.await;
        }
    }
}

impl Shared {
    fn run(
        &self,
        stock: &PieceStore,
        request: Request,
        tell: &dyn Fn(Finding),
    ) -> anyhow::Result<()> {
        let (landing, pieces) = (
            stock.open_landing(request)?,
            stock.descriptor.listing_pieces()..stock.descriptor.piece_count,
        );
        let (mut surveyor, mut gate) = (landing.surveyor(&stock.book), None);
        let is_stopped = || self.stopped.load(Relaxed);
        for piece in pieces.clone().filter(|&piece| landing.may_have(piece)) {
            if gate.is_none() {
                tell(Finding::NeedsHashes);
            }
            if gate.replace(piece + 1) != Some(piece) {
                tell(Finding::Passed { gate: piece, reused: false });
            }
            let mut awaits_page = self.awaits_page.lock().expect("no holder panics");
            while stock.book.hash(piece).is_none() && !is_stopped() {
                *awaits_page = true;
                awaits_page = self.page_came.wait(awaits_page).expect("no holder panics");
                *awaits_page = false;
            }
            drop(awaits_page);
            if is_stopped() {
                return Ok(());
            }
            tell(Finding::Passed { gate: piece + 1, reused: surveyor.survey(piece, &is_stopped)? });
        }
        tell(Finding::Passed { gate: pieces.end, reused: false });
        Ok(())
    }
}
