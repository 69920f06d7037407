//! Where a book keeps its pages: all of them, or a stream's latest.

use std::collections::BTreeMap;
use std::sync::{OnceLock, RwLock};

use covey_chunking::PieceHash;

use super::Signed;

pub(super) enum Page {
    Signed {
        signed: Signed,
        hashes: Box<[PieceHash]>,
    },
    /// Hashes that lead to the root of a summary.
    Proved(Box<[PieceHash]>),
}

pub(super) enum Pages {
    /// Each page is written once, so links read hashes without a lock.
    All(Box<[OnceLock<Page>]>),
    /// The highest page, and those that are at most `depth` below it.
    Latest { depth: u32, pages: RwLock<BTreeMap<u32, Page>> },
}

impl Pages {
    pub(super) fn with<T>(&self, number: u32, read: impl FnOnce(&Page) -> T) -> Option<T> {
        match self {
            Self::All(pages) => pages.get(number as usize)?.get().map(read),
            Self::Latest { pages, .. } => {
                pages.read().expect("no holder panics").get(&number).map(read)
            }
        }
    }

    /// A page that is already here stays as it is.
    pub(super) fn keep(&self, number: u32, page: Page) {
        match self {
            Self::All(pages) => _ = pages[number as usize].set(page),
            Self::Latest { depth, pages } => {
                let mut pages = pages.write().expect("no holder panics");
                pages.entry(number).or_insert(page);
                let first = first_of(&pages, *depth);
                pages.retain(|&number, _| number >= first);
            }
        }
    }

    /// The pages below this one have been forgotten.
    pub(super) fn first(&self) -> u32 {
        match self {
            Self::All(_) => 0,
            Self::Latest { depth, pages } => {
                first_of(&pages.read().expect("no holder panics"), *depth)
            }
        }
    }
}

fn first_of(pages: &BTreeMap<u32, Page>, depth: u32) -> u32 {
    pages.last_key_value().map_or(0, |(highest, _)| highest.saturating_sub(depth))
}
