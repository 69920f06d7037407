//! The index of history: for each term, the jobs or the audit records that have it, in order.
//!
//! A term is stored as a hash, so a search checks each row that it is led to.

use std::collections::{BTreeSet, BinaryHeap};

use covey_api_types::AuditRecord;
use covey_types::{HostId, JobId, cbor};
use serde::Serialize;

use super::{
    AUDIT, AUDIT_HOSTS, AuditedHosts, Change, Direction, INDEX, JobRecord, ReadTables, Store,
    StoreError,
};

/// A record about more hosts than this is filed under their blocks, so that a million hosts take 4,000 rows.
const MAX_HOST_TERMS: usize = 16;
const HOSTS_PER_BLOCK: u32 = 256;
pub(super) const HOUR_MS: u64 = 3_600_000;
/// A year of hours, which bounds the rows of a job across which the clock has jumped.
const MAX_HOURS: usize = 366 * 24;

/// The variants' names are stored, in their hashes.
#[derive(Clone, Copy, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Term<'a> {
    JobOfUser(&'a str),
    EndedJob {
        is_ok: bool,
    },
    /// A job that was submitted before this hour of Unix time began, and ended after that.
    RunningAtHour(u64),
    /// A user's or a host's name.
    Actor(&'a str),
    Action(&'a str),
    AboutJob(JobId),
    /// About a job, and with no hosts of its own, as a cancel is.
    AboutSomeJob,
    AboutHost(HostId),
    AboutBlock(u32),
}

/// Ids of jobs or numbers of records, in order.
pub(super) type Numbers<'a> = Box<dyn Iterator<Item = Result<u64, StoreError>> + 'a>;

impl<'a> Term<'a> {
    pub(super) fn of_actor(actor: &'a str) -> Self {
        Self::Actor(actor.strip_prefix("host ").unwrap_or(actor))
    }

    pub(super) fn of_block(host: HostId) -> Self {
        Self::AboutBlock(host.0 / HOSTS_PER_BLOCK)
    }

    pub(super) fn scan(self, store: &dyn Store, from: u64, direction: Direction) -> Numbers<'_> {
        match direction {
            Direction::Up => Box::new(store.rows_of(INDEX, self.hash(), from)),
            Direction::Down => Box::new(store.rows_down_of(INDEX, self.hash(), from)),
        }
    }

    fn hash(self) -> u64 {
        let hash = blake3::hash(&cbor::encode(&self));
        u64::from_be_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }
}

/// The index's keys for a job that has ended. A step has none for its user or its state, since only a search by host lists it.
pub fn job_keys(job: &JobRecord) -> impl Iterator<Item = (u64, u64)> {
    let terms = [Term::JobOfUser(&job.user), Term::EndedJob { is_ok: job.is_ok() }];
    let [first, last] =
        [job.created_at, job.ended_at.unwrap_or(job.created_at)].map(|time| time.as_ms() / HOUR_MS);
    let hours = (first + 1..=last).take(MAX_HOURS).map(Term::RunningAtHour);
    terms
        .into_iter()
        .filter(|_| job.step_of.is_none())
        .chain(hours)
        .map(|term| (term.hash(), job.id.0))
}

pub fn audit_keys(record: &AuditRecord, hosts: Option<&AuditedHosts>) -> Vec<(u64, u64)> {
    let mut terms = BTreeSet::from([Term::of_actor(&record.actor), Term::Action(&record.action)]);
    terms.extend(record.job.map(Term::AboutJob));
    match hosts {
        Some(hosts) if hosts.iter().nth(MAX_HOST_TERMS).is_some() => {
            terms.extend(hosts.iter().map(Term::of_block))
        }
        Some(hosts) => terms.extend(hosts.iter().map(Term::AboutHost)),
        None => terms.extend(record.job.map(|_| Term::AboutSomeJob)),
    }
    terms.into_iter().map(|term| (term.hash(), record.number)).collect()
}

pub fn index_rows(keys: impl IntoIterator<Item = (u64, u64)>) -> impl Iterator<Item = Change> {
    keys.into_iter().map(|key| INDEX.put(key, &key.1))
}

/// All the rows of an audit record.
pub fn audit_rows(record: &AuditRecord, hosts: Option<&AuditedHosts>) -> Vec<Change> {
    let mut rows = vec![AUDIT.put(record.number, record)];
    rows.extend(hosts.map(|hosts| AUDIT_HOSTS.put(record.number, hosts)));
    rows.extend(index_rows(audit_keys(record, hosts)));
    rows
}

/// Merges lists that are each in the order of `direction`, and gives each number once.
pub(super) fn merge<'a>(mut lists: Vec<Numbers<'a>>, direction: Direction) -> Numbers<'a> {
    // The heap gives its greatest first.
    let rank = move |number: u64| if direction == Direction::Down { number } else { !number };
    let mut heads = BinaryHeap::new();
    let mut to_advance = Vec::from_iter(0..lists.len());
    Box::new(std::iter::from_fn(move || {
        for list in to_advance.drain(..) {
            match lists[list].next() {
                Some(Ok(number)) => heads.push((rank(number), list)),
                Some(Err(error)) => return Some(Err(error)),
                None => {}
            }
        }
        let &(first, _) = heads.peek()?;
        while heads.peek().is_some_and(|&(head, _)| head == first) {
            to_advance.extend(heads.pop().map(|(_, list)| list));
        }
        Some(Ok(rank(first)))
    }))
}
