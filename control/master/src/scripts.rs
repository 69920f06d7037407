//! Stores the scripts that users send.

use std::collections::BTreeMap;

use crate::api::request::StoreScript;
use crate::context::Context;
use crate::store::{FileId, FileRecord, StoreError, receipt_of, usable_file, write_file};

/// Remembers the files whose latest use the store may not show yet, each with the number of its commit.
#[derive(Default)]
pub(crate) struct Scripts(BTreeMap<[u8; 32], u64>);

impl Scripts {
    /// All of a script is written each time, in case an old copy is being forgotten at this moment.
    pub(crate) fn store_part(
        &mut self,
        cx: &mut Context,
        part: StoreScript,
    ) -> Result<(), StoreError> {
        let StoreScript { user, file, size_bytes, offset, bytes } = part;
        let receipt = receipt_of(file, user);
        self.0.retain(|_, commit| !cx.is_committed(*commit));
        self.0.extend([file, receipt].map(|id| (id.into(), cx.next_commit())));

        let record = FileRecord::usable(file, size_bytes, cx.now.wall);
        cx.stage_all(write_file(file, offset, &bytes));
        if offset + bytes.len() as u64 >= size_bytes {
            cx.stage_all([record.put(), FileRecord::usable(receipt, 0, cx.now.wall).put()]);
        } else if offset == 0 {
            // With a record, an upload that breaks off is forgotten in time. A whole copy stays usable meanwhile.
            let is_usable = usable_file(&*cx.store, file)?.is_some();
            cx.stage(FileRecord { is_usable, ..record }.put());
        }
        Ok(())
    }

    pub(crate) fn is_being_stored(&self, cx: &Context, file: FileId) -> bool {
        self.0.get(file.as_bytes()).is_some_and(|&commit| !cx.is_committed(commit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::RetentionStep;
    use crate::api::request::ForgetHistory;
    use crate::store::{ADMIN_ID, FILES, ReadTables, read_file};
    use crate::testing::TestFleet;

    #[test]
    fn a_script_that_is_sent_again_just_as_it_is_forgotten_stays() {
        let mut fleet = TestFleet::with_hosts(0);
        let file = blake3::hash(b"true");
        let part =
            StoreScript { user: ADMIN_ID, file, size_bytes: 4, offset: 0, bytes: b"true".into() };
        let forget = |fleet: &TestFleet| {
            let files = fleet.store.all(FILES).map(Result::unwrap).collect();
            ForgetHistory { step: RetentionStep::ForgetFiles(files) }
        };
        fleet.ask(part.clone()).unwrap();
        fleet.advance(1000);
        fleet.hold_commits();
        fleet.try_ask(part);
        fleet.try_ask(forget(&fleet));
        fleet.release_commits();
        assert_eq!(read_file(&fleet.store, file, 0, 9).unwrap(), b"true");
        assert_eq!(fleet.store.all(FILES).count(), 2);

        fleet.ask(forget(&fleet)).unwrap();
        assert_eq!(fleet.store.all(FILES).count(), 0);
    }
}
