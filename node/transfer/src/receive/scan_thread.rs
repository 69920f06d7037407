//! The thread that opens the destination, and then stays ahead of the download, looking for each
//! piece among the host's own bytes.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};

use covey_chunking::PieceIndex;
use covey_swarm::HashBook;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::PieceStore;
use crate::destination::{Destination, DestinationOptions};

pub(super) enum ScanEvent {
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
        let is_stopped = || self.stopped.load(Relaxed);
        let mut wanted = pieces.clone().filter(|&piece| destination.may_have(piece)).peekable();
        if wanted.peek().is_some() {
            emit(ScanEvent::NeedsHashes);
        }
        let mut gate = pieces.start;
        let mut asked_for = None;
        while let Some(first) = wanted.next() {
            if first != gate {
                emit(ScanEvent::Passed { gate: first, reused: 0 });
            }
            while let Some(pages) = self.wait_for_page(&store.book, first, asked_for.as_ref()) {
                emit(take_summary(destination, &store.book, pages.clone()));
                asked_for = Some(pages);
            }
            if is_stopped() {
                return Ok(());
            }
            gate = first + 1;
            if !local_scan.scan(first, &is_stopped)? {
                emit(ScanEvent::Passed { gate, reused: 0 });
                continue;
            }
            // Pieces that need no reading share one event, and so one message to each peer.
            while wanted.next_if(|&next| next == gate && local_scan.take_remembered(next)).is_some()
            {
                gate += 1;
            }
            emit(ScanEvent::Passed { gate, reused: gate - first });
        }
        emit(ScanEvent::Passed { gate: pieces.end, reused: 0 });
        Ok(())
    }

    /// Waits until the book has a piece's hash, or the scan is stopped. Returns early with the pages of
    /// the piece's summary, unless those have been `asked_for`.
    fn wait_for_page(
        &self,
        book: &HashBook,
        piece: PieceIndex,
        asked_for: Option<&Range<u32>>,
    ) -> Option<Range<u32>> {
        let mut awaits_page = self.awaits_page.lock().expect("no holder panics");
        while book.hash(piece).is_none() && !self.stopped.load(Relaxed) {
            let summary = book.unexpanded(book.page_number(piece));
            if summary.is_some() && summary.as_ref() != asked_for {
                return summary;
            }
            *awaits_page = true;
            awaits_page = self.page_came.wait(awaits_page).expect("no holder panics");
            *awaits_page = false;
        }
        None
    }
}

fn take_summary(destination: &Destination, book: &HashBook, pages: Range<u32>) -> ScanEvent {
    if book.fill_summary(pages.start, |piece| destination.remembered(piece)) {
        ScanEvent::FilledSummary
    } else {
        ScanEvent::NeedsPages(pages)
    }
}
