//! The changes that wait for a second person.

use std::collections::BTreeMap;

use covey_types::JobId;

use crate::api::Proposal;
use crate::context::Context;
use crate::error::ApiError;
use crate::store::{PROPOSALS, ProposalRecord, ReadTables, Store, StoreError};

const LAPSES_AFTER_MS: u64 = 86_400_000;
const MAX_PROPOSALS: usize = 100;

pub(crate) struct Proposals(BTreeMap<JobId, ProposalRecord>);

impl Proposals {
    pub(crate) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        store
            .all(PROPOSALS)
            .map(|row| row.map(|record| (record.id, record)))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub(crate) fn get(&self, id: JobId) -> Option<&ProposalRecord> {
        self.0.get(&id)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = JobId> {
        self.0.keys().copied()
    }

    pub(crate) fn add(
        &mut self,
        cx: &mut Context,
        user: &str,
        proposal: Proposal,
    ) -> Result<JobId, ApiError> {
        self.forget_lapsed(cx);
        if self.0.len() >= MAX_PROPOSALS {
            return Err(ApiError::over_quota(format!(
                "{MAX_PROPOSALS} changes already wait for approval"
            )));
        }
        let id = cx.next_job_id();
        let record = ProposalRecord { id, user: user.into(), change: proposal.into() };
        cx.stage(PROPOSALS.put(id, &record));
        self.0.insert(id, record);
        Ok(id)
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, id: JobId) -> Option<ProposalRecord> {
        let record = self.0.remove(&id)?;
        cx.stage(PROPOSALS.delete(id));
        Some(record)
    }

    pub(crate) fn remove_all_of(&mut self, cx: &mut Context, user: &str) {
        self.remove_where(cx, |record| record.user == user);
    }

    pub(crate) fn forget_lapsed(&mut self, cx: &mut Context) {
        let now = cx.now.wall;
        self.remove_where(cx, |record| now.ms_since(record.id.created()) > LAPSES_AFTER_MS);
    }

    fn remove_where(&mut self, cx: &mut Context, is_gone: impl Fn(&ProposalRecord) -> bool) {
        let gone = self.0.extract_if(.., |_, record| is_gone(record));
        cx.stage_all(gone.map(|(id, _)| PROPOSALS.delete(id)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::context;

    #[test]
    fn proposals_are_limited_and_lapse_after_a_day() {
        let mut cx = context();
        let mut proposals = Proposals::load(&*cx.store).unwrap();
        let mut add =
            |cx: &mut Context| proposals.add(cx, "ann", Proposal::RemoveGroup("web".into()));
        for _ in 0..MAX_PROPOSALS {
            add(&mut cx).unwrap();
        }
        assert!(add(&mut cx).is_err());
        cx.now = cx.now.plus_ms(LAPSES_AFTER_MS + 1000);
        let id = add(&mut cx).unwrap();
        assert_eq!(Vec::from_iter(proposals.ids()), [id]);
    }
}
