//! The thread that opens the destination, and then stays ahead of the download, looking for each
//! piece among the host's own bytes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};

use covey_chunking::PieceIndex;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::PieceStore;
use crate::destination::DestinationOptions;

pub(super) enum ScanEvent {
    NeedsHashes,
    /// The scan has looked for every piece below `gate`, and has stored the last of them if
    /// `reused`.
    Passed {
        gate: PieceIndex,
        reused: bool,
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
                let emit = |event| _ = sender.blocking_send(event);
                emit(ScanEvent::Ended(shared.run(&store, options, &emit)));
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

impl Shared {
    fn run(
        &self,
        store: &PieceStore,
        options: DestinationOptions,
        emit: &dyn Fn(ScanEvent),
    ) -> anyhow::Result<()> {
        let destination = store.open_destination(options)?;
        let pieces = store.descriptor.listing_pieces()..store.descriptor.piece_count;
        let mut local_scan = destination.local_scan(&store.book);
        let mut gate = None;
        let is_stopped = || self.stopped.load(Relaxed);
        for piece in pieces.clone().filter(|&piece| destination.may_have(piece)) {
            if gate.is_none() {
                emit(ScanEvent::NeedsHashes);
            }
            if gate.replace(piece + 1) != Some(piece) {
                emit(ScanEvent::Passed { gate: piece, reused: false });
            }
            let mut awaits_page = self.awaits_page.lock().expect("no holder panics");
            while store.book.hash(piece).is_none() && !is_stopped() {
                *awaits_page = true;
                awaits_page = self.page_came.wait(awaits_page).expect("no holder panics");
                *awaits_page = false;
            }
            drop(awaits_page);
            if is_stopped() {
                return Ok(());
            }
            emit(ScanEvent::Passed {
                gate: piece + 1,
                reused: local_scan.scan(piece, &is_stopped)?,
            });
        }
        emit(ScanEvent::Passed { gate: pieces.end, reused: false });
        Ok(())
    }
}
