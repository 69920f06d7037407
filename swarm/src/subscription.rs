//! Which hashes one downloader has yet to be sent, apart from those that go with its pieces.

use std::ops::Range;

use crate::{DownloaderKind, HashBook, Signatures, ToDownloader, Violation};

/// An honest bridge waits for far fewer runs of pages.
const MAX_EXPANSIONS: usize = 1024;

pub struct Subscription {
    kind: DownloaderKind,
    takes: Signatures,
    /// The first page that the downloader has had no word of, once it has subscribed.
    next: Option<u32>,
    /// The pages that the downloader wants although it has their summary.
    expansions: Vec<Range<u32>>,
}

impl Subscription {
    /// A bridge is subscribed from the start.
    pub fn new(kind: DownloaderKind, takes: Signatures) -> Self {
        Self {
            kind,
            takes,
            next: (kind == DownloaderKind::Bridge).then_some(0),
            expansions: Vec::new(),
        }
    }

    pub fn subscribe(&mut self) {
        self.next.get_or_insert(0);
    }

    pub fn expand(&mut self, pages: Range<u32>) -> Result<(), Violation> {
        // A host goes through its files in order, and so has the earlier pages by now.
        if self.kind == DownloaderKind::Host {
            self.expansions.clear();
        }
        if self.expansions.len() >= MAX_EXPANSIONS {
            return Err(Violation::Flood);
        }
        if !pages.is_empty() {
            self.expansions.push(pages);
        }
        Ok(())
    }

    pub fn poll_message(&mut self, book: &HashBook) -> Option<ToDownloader> {
        self.next_in_order(book).or_else(|| self.next_expanded(book))
    }

    /// The pages that are due next, once the book has them.
    pub fn awaited(&self) -> impl Iterator<Item = u32> {
        self.next.into_iter().chain(self.expansions.iter().map(|pages| pages.start))
    }

    fn next_in_order(&mut self, book: &HashBook) -> Option<ToDownloader> {
        let next = self.next.as_mut()?;
        *next = book.first_page().max(*next);
        if self.takes == Signatures::OfPagesAndSummaries
            && let Some(summary) = book.summary(*next)
        {
            *next = summary.pages.end;
            return Some(ToDownloader::Summary { summary: summary.signed.clone() });
        }
        book.page_message(*next, self.takes).inspect(|_| *next += 1)
    }

    fn next_expanded(&mut self, book: &HashBook) -> Option<ToDownloader> {
        let message = self.expansions.iter_mut().find_map(|pages| {
            book.page_message(pages.start, self.takes).inspect(|_| pages.start += 1)
        });
        self.expansions.retain(|pages| !pages.is_empty());
        message
    }
}
