//! The thread that opens the target, and then stays ahead of the download, saying which pieces are to be asked for.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};

use covey_chunking::PieceIndex;
use covey_swarm::HashBook;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::PieceStore;
use crate::destination::DestinationOptions;

pub(crate) enum ScanEvent {
    NeedsHashes,
    /// The host does not remember the hashes that a summary of these pages stands for.
    NeedsPages(Range<u32>),
    /// The book has gained the pages of a summary from the hash index.
    FilledSummary,
    /// The scan has looked for every piece below `gate`, and has stored the last `reused` of them.
    Passed {
        gate: PieceIndex,
        reused: u32,
    },
    Ended(anyhow::Result<()>),
}

pub(super) struct ScanThread {
    pub(super) events: mpsc::Receiver<ScanEvent>,
    sender: mpsc::Sender<ScanEvent>,
    options: Option<DestinationOptions>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// The scan's own end of a [`ScanThread`].
pub(crate) struct Scan {
    shared: Arc<Shared>,
    sender: mpsc::Sender<ScanEvent>,
}

#[derive(Default)]
struct Shared {
    stopped: AtomicBool,
    awaits_page: Mutex<bool>,
    page_came: Condvar,
}

impl ScanThread {
    pub(super) fn new(options: DestinationOptions) -> Self {
        let (sender, events) = mpsc::channel(256);
        Self { events, sender, options: Some(options), shared: Arc::default(), thread: None }
    }

    /// Starts the thread. The whole manifest must have arrived.
    pub(super) fn start(&mut self, store: Arc<PieceStore>) {
        let sender = self.sender.clone();
        let shared = self.shared.clone();
        self.thread = self.options.take().map(|options| {
            tokio::task::spawn_blocking(move || {
                let scan = Scan { shared, sender };
                let ended = store.open_target(options).and_then(|target| target.scan(&scan));
                scan.emit(ScanEvent::Ended(ended));
            })
        });
    }

    /// Whether the scan is reading the host's own disk, in which case it is no fault that nothing
    /// arrives.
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
        self.events.close();
        self.wake();
        if let Some(thread) = self.thread.take() {
            _ = thread.await;
        }
    }
}

impl Scan {
    pub(crate) fn emit(&self, event: ScanEvent) {
        _ = self.sender.blocking_send(event);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.shared.stopped.load(Relaxed)
    }

    /// Waits until the book has a piece's hash, or the scan is stopped. Returns early with the pages of
    /// the piece's summary, unless those have been `asked_for`.
    pub(crate) fn wait_for_page(
        &self,
        book: &HashBook,
        piece: PieceIndex,
        asked_for: Option<&Range<u32>>,
    ) -> Option<Range<u32>> {
        let mut awaits_page = self.shared.awaits_page.lock().expect("no holder panics");
        while book.hash(piece).is_none() && !self.is_stopped() {
            let summary = book.unexpanded(book.page_number(piece));
            if summary.is_some() && summary.as_ref() != asked_for {
                return summary;
            }
            *awaits_page = true;
            awaits_page = self.shared.page_came.wait(awaits_page).expect("no holder panics");
            *awaits_page = false;
        }
        None
    }
}
