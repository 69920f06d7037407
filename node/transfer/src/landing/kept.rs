//! Makes sure that the files which stay as they are have not changed since their bytes were verified.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::ensure;
use covey_chunking::EntryId;
use covey_swarm::HashBook;

use super::{KEEPABLE, Landing, RETOUCH, STAGED};
use crate::os::Stat;

impl Landing {
    pub(super) fn mark(&self, id: EntryId, stat: Stat) {
        self.marks[id as usize].store(digest(stat), Relaxed);
    }

    /// A file that was touched is read again, since another push of the same bytes is no fault.
    pub(super) fn recheck_kept(&self, book: &HashBook) -> anyhow::Result<()> {
        let (mut dest, mut touched, mut bytes) = (self.at_dest(), BTreeSet::new(), Vec::new());
        let changed =
            |id| format!("{} was changed on the host during the transfer", self.shown(id));
        for id in self.manifest().ids().filter(|&id| self.is(id, KEEPABLE) && !self.is(id, STAGED))
        {
            let now = dest.stat(id).ok().flatten().map(digest);
            if now != Some(self.marks[id as usize].load(Relaxed)) {
                let state = self.compare(id, &mut dest).unwrap_or(0);
                ensure!(state & KEEPABLE != 0, changed(id));
                self.set(id, state & RETOUCH);
                touched.insert(id);
            }
        }
        for piece in self.payload.data_pieces().take_while(|_| !touched.is_empty()) {
            let mut entries = self.payload.segments(piece).into_iter().map(|it| it.entry);
            if let Some(id) = entries.find(|id| touched.contains(id)) {
                bytes.resize(self.payload.length(piece), 0);
                let read = self.read(piece, &mut bytes).ok();
                let hash = read.map(|()| self.payload.hash(piece, &bytes));
                ensure!(hash == book.hash(piece), changed(id));
            }
        }
        Ok(())
    }
}

fn digest(stat: Stat) -> u64 {
    let seen = (stat.id, stat.size_bytes, stat.changed_ns);
    BuildHasherDefault::<DefaultHasher>::default().hash_one(seen)
}
