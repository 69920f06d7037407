//! Runs a job again for a caller who will not stay to serve it.

use covey_api::{RetryRequest, Submitted};
use covey_spec::JobKind;
use covey_types::JobId;

use super::{Caller, Failure, Fleet};
use crate::store::{LEFT_OUT, REQUESTS};

impl Fleet {
    /// It is a new job of the caller's, with the caller's rights.
    pub(crate) fn retry(
        &mut self,
        caller: &Caller,
        id: JobId,
        RetryRequest { include_lost }: RetryRequest,
        key: Option<&[u8]>,
    ) -> Result<Submitted, Failure> {
        let refuse = |why: &str| Failure::Conflict(format!("job {id} {why}"));
        let (record, old) = (self.state.job(id)?, self.state.get(REQUESTS, id)?);
        let counts =
            record.summary.ok_or_else(|| refuse("is still running; let it end, or cancel it"))?;
        let old = old.ok_or_else(|| refuse("has been forgotten"))?.parse()?;
        let has_client = old.client_path().is_some();
        let is_left_out = self.state.get(LEFT_OUT, id)?.is_some();
        let request = match record.step_of {
            Some(flow) if !is_left_out => {
                return Err(refuse(&format!("is a step; retry its flow, {flow}")));
            }
            _ if has_client || old.sealed.is_some() => {
                return Err(refuse("needs its client's files or secrets; use `covey job retry`"));
            }
            _ if old.is_on_master()
                && old.kind() == JobKind::Push
                && record.user != caller.name() =>
            {
                return Err(refuse(&format!(
                    "sends an upload of {}, who alone can retry it",
                    record.user
                )));
            }
            _ if old.kind() == JobKind::Flow => old.into_retry(id, include_lost),
            _ if counts.to_retry(include_lost) == 0 && !is_left_out => {
                return Err(refuse(if counts.lost > 0 {
                    "has only lost hosts left, where it may have run; give include_lost"
                } else {
                    "was ok on every host"
                }));
            }
            _ => old.into_retry(id, include_lost),
        };
        self.submit(caller, &request, key)
    }
}
