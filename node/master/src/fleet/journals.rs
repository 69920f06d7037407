//! Asks hosts for their journals, and records what does not match.

use std::collections::{BTreeSet, HashMap};

use covey_api::Mismatch;
use covey_hosts::Selection;
use covey_types::{HostId, JobId, Key};
use covey_wire::Down;
use serde_bytes::ByteBuf;
use tokio::sync::oneshot;

use super::alerts::Trouble;
use super::{Failure, Fleet, random_u64};
use crate::store::MISMATCHES;

pub(crate) const OFFLINE: &str = "it is offline";
/// For one host in one pass. The rest wait for the next.
const MAX_NEW_MISMATCHES: usize = 100;

/// An encoded extract, and the host's signature.
type Signed = (ByteBuf, ByteBuf);
pub(super) type Requests = HashMap<(HostId, u64), oneshot::Sender<Signed>>;

/// A request for one page, and how things stood when it was sent.
pub(crate) struct Asked {
    pub(crate) id: u64,
    pub(crate) key: Key,
    pub(crate) answer: oneshot::Receiver<Signed>,
    /// The jobs that had not ended.
    pub(crate) open: BTreeSet<JobId>,
    pub(crate) last_job: Option<JobId>,
}

impl Fleet {
    /// With no set, all hosts.
    pub(crate) fn hosts_to_reconcile(
        &self,
        set: Option<String>,
    ) -> Result<Vec<(HostId, String)>, Failure> {
        let hosts = match set {
            Some(set) => self.select(&Selection::of(set))?,
            None => self.hosts.keys().copied().collect(),
        };
        Ok(hosts.into_iter().map(|host| (host, self.host_name(host).into())).collect())
    }

    /// `None` for a host that is offline.
    pub(crate) fn ask_for_journal(&mut self, host: HostId, after: JobId) -> Option<Asked> {
        let (key, id, (reply, answer)) =
            (self.tree.member(host)?.key, random_u64(), oneshot::channel());
        self.journal_requests.retain(|_, reply| !reply.is_closed());
        self.journal_requests.insert((host, id), reply);
        self.tree.send(host, Down::Journal { id, after });
        Some(Asked {
            id,
            key,
            answer,
            open: self.jobs.keys().copied().collect(),
            last_job: self.last_job,
        })
    }

    pub(super) fn handle_journal(&mut self, host: HostId, id: u64, signed: Signed) {
        self.journal_requests.remove(&(host, id)).map(|reply| reply.send(signed));
    }

    /// Each goes in the audit log once, and raises an alert that lasts until a check finds none.
    pub(crate) fn note_mismatches(
        &mut self,
        host: HostId,
        found: &[Mismatch],
    ) -> Result<(), Failure> {
        let actor = format!("host {}", self.host_name(host));
        let mut room = MAX_NEW_MISMATCHES;
        for Mismatch { job, problem } in found {
            if room > 0 && self.state.get(MISMATCHES, (*job, host))?.is_none() {
                self.staged.push(MISMATCHES.put((*job, host), &()));
                self.audit(&actor, "mismatch", Some(*job), problem);
                self.fire_alert(Trouble::Mismatch, &actor, None, &format!("job {job}: {problem}"));
                room -= 1;
            }
        }
        if found.is_empty() {
            self.resolve_alert(Trouble::Mismatch, &actor);
        }
        Ok(())
    }

    /// One that is offline is no news.
    pub(crate) fn note_unchecked(&mut self, host: HostId, error: &str) {
        if self.tree.is_online(host) && error != OFFLINE {
            self.audit_noise(
                &format!("host {}", self.host_name(host)),
                "mismatch",
                None,
                &format!("not checked: {error}"),
            );
        }
    }
}
