//! Finds audit records by host, actor, action, job and time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use covey_api_types::AuditRecord;
use covey_types::{HostId, JobId, Timestamp};

use super::index::{Numbers, Term, merge};
use super::job_search::{Found, MAX_LOOKED_AT, MAX_MERGED_HOSTS, has_ended_on};
use super::{
    AUDIT, AUDIT_HEAD, AUDIT_HOSTS, Direction, HISTORY, JOBS, ReadTables, SearchWords, Store,
    StoreError,
};
use crate::text::rfc3339;

#[derive(Default)]
pub struct AuditFilter {
    /// Only the records of jobs on these hosts, of changes to them, and of what they have reported.
    pub hosts: Option<BTreeMap<HostId, String>>,
    /// A user or a host. `host web1` is only the host.
    pub actor: Option<String>,
    pub action: Option<String>,
    pub job: Option<JobId>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub words: SearchWords,
}

impl AuditFilter {
    /// The records that follow `after`, in this direction.
    pub fn search(
        &self,
        store: &dyn Store,
        after: Option<u64>,
        direction: Direction,
        limit: usize,
    ) -> Result<Found<AuditRecord, u64>, StoreError> {
        let history = store.get(HISTORY, ())?.unwrap_or_default();
        let mut numbers = history.audit_base.records + 1
            ..store.get(AUDIT_HEAD, ())?.unwrap_or_default().records + 1;
        if let Some(time) = self.since {
            numbers.start = first_from(store, numbers.clone(), time)?;
        }
        if let Some(time) = self.until {
            numbers.end = first_from(store, numbers.clone(), time.plus_ms(1000))?;
        }
        match (after, direction) {
            (Some(after), Direction::Up) => {
                numbers.start = numbers.start.max(after.saturating_add(1))
            }
            (Some(after), Direction::Down) => numbers.end = numbers.end.min(after),
            (None, _) => {}
        }
        let unindexed = history.unindexed.map_or(u64::MAX, |it| it.audit_records);
        let ids = BTreeSet::from_iter(self.hosts.iter().flat_map(|hosts| hosts.keys().copied()));
        let names = BTreeSet::from_iter(
            self.hosts.iter().flat_map(|hosts| hosts.values().map(String::as_str)),
        );
        let mut found = Found { items: Vec::new(), next: None };
        for (looked_at, number) in (1..).zip(self.candidates(store, numbers, unindexed, direction))
        {
            let number = number?;
            if let Some(record) = store.get(AUDIT, number)?.filter(|record| self.wants(record))
                && (self.hosts.is_none() || concerns(store, &record, &ids, &names)?)
            {
                found.items.push(record);
            }
            if found.items.len() == limit || looked_at == MAX_LOOKED_AT {
                found.next = Some(number);
                break;
            }
        }
        Ok(found)
    }

    fn wants(&self, record: &AuditRecord) -> bool {
        let name = record.actor.strip_prefix("host ").unwrap_or(&record.actor);
        self.actor.as_ref().is_none_or(|it| *it == record.actor || it == name)
            && self.action.as_ref().is_none_or(|it| *it == record.action)
            && self.job.is_none_or(|it| Some(it) == record.job)
            && self.words.are_in(|| {
                let job = record.job.map(String::from).unwrap_or_default();
                format!("{} {} {job} {}", record.actor, record.action, record.detail)
            })
    }

    /// Terms of which each wanted record has at least one. `None` if any record may be wanted.
    fn terms(&self) -> Option<BTreeSet<Term<'_>>> {
        let of_hosts = || {
            let hosts = self.hosts.as_ref().filter(|hosts| hosts.len() <= MAX_MERGED_HOSTS)?.iter();
            let terms = hosts.flat_map(|(&id, name)| {
                [Term::AboutHost(id), Term::of_block(id), Term::Actor(name)]
            });
            Some(terms.chain([Term::AboutSomeJob]).collect())
        };
        let of_others = || {
            Some(
                [self
                    .actor
                    .as_deref()
                    .map(Term::of_actor)
                    .or(self.action.as_deref().map(Term::Action))?]
                .into(),
            )
        };
        self.job.map(|job| [Term::AboutJob(job)].into()).or_else(of_hosts).or_else(of_others)
    }

    /// The index has no record up to the number `unindexed`.
    fn candidates<'a>(
        &self,
        store: &'a dyn Store,
        numbers: Range<u64>,
        unindexed: u64,
        direction: Direction,
    ) -> Numbers<'a> {
        let all = |numbers: Range<u64>| -> Numbers<'a> {
            match direction {
                Direction::Up => Box::new(numbers.map(Ok)),
                Direction::Down => Box::new(numbers.rev().map(Ok)),
            }
        };
        let Some(terms) = self.terms() else { return all(numbers) };
        let from =
            if direction == Direction::Up { numbers.start } else { numbers.end.saturating_sub(1) };
        let mut lists =
            Vec::from_iter(terms.into_iter().map(|term| term.scan(store, from, direction)));
        lists.push(all(numbers.start..numbers.end.min(unindexed.saturating_add(1))));
        Box::new(
            merge(lists, direction)
                .take_while(move |it| !it.as_ref().is_ok_and(|it| !numbers.contains(it))),
        )
    }
}

/// The first of these records that is from this second or later, or else the end of the range.
fn first_from(
    store: &dyn Store,
    mut numbers: Range<u64>,
    time: Timestamp,
) -> Result<u64, StoreError> {
    let time = rfc3339(time);
    while !numbers.is_empty() {
        let middle = numbers.start.midpoint(numbers.end);
        if store.get(AUDIT, middle)?.is_none_or(|record| record.time < time) {
            numbers.start = middle + 1;
        } else {
            numbers.end = middle;
        }
    }
    Ok(numbers.start)
}

fn concerns(
    store: &dyn Store,
    record: &AuditRecord,
    ids: &BTreeSet<HostId>,
    names: &BTreeSet<&str>,
) -> Result<bool, StoreError> {
    if let Some(name) = record.actor.strip_prefix("host ") {
        return Ok(names.contains(name));
    }
    // A job's first record is its submission, which has its hosts.
    let first = record
        .job
        .and_then(|job| Term::AboutJob(job).scan(store, 0, Direction::Up).next())
        .transpose()?;
    if let Some(hosts) = store.get(AUDIT_HOSTS, first.unwrap_or(record.number))? {
        return Ok(hosts.has_any(ids));
    }
    // Covey 0.1 kept no hosts with a record.
    match record.job.map(|job| store.get(JOBS, job)).transpose()?.flatten() {
        Some(job) => has_ended_on(store, &job, ids),
        None => Ok(false),
    }
}
