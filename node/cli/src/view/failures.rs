//! What went wrong in a job, by cause.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use covey_hosts::fold;
use covey_report::{HostResult, Status};
use indicatif::DecimalBytes;

/// Past this many causes, the hosts of the rarest causes are listed by their status alone.
const MAX_CAUSES: usize = 20;

#[derive(Default)]
pub(crate) struct FailureSummary {
    causes: BTreeMap<(Status, String), Vec<String>>,
    /// The hosts some of whose output could not be shown.
    cut: BTreeSet<String>,
    notices: BTreeMap<String, NoticeHosts>,
}

struct NoticeHosts {
    /// How many other notices came before this one first did.
    order: usize,
    hosts: Vec<String>,
}

impl FailureSummary {
    /// Adds a result, and says whether it is the first of a cause that the summary is likely to list.
    pub(crate) fn add(&mut self, HostResult { host, outcome, .. }: &HostResult) -> bool {
        for notice in &outcome.notices {
            let first = NoticeHosts { order: self.notices.len(), hosts: Vec::new() };
            self.notices.entry(notice.clone()).or_insert(first).hosts.push(host.clone());
        }
        let Some(error) = outcome.error.clone() else { return false };
        let hosts = self.causes.entry((outcome.status, error)).or_default();
        hosts.push(host.clone());
        hosts.len() == 1 && self.causes.len() <= MAX_CAUSES
    }

    pub(super) fn add_cut(&mut self, host: &str) {
        self.cut.insert(host.into());
    }

    /// What transfers skipped or removed, each thing once with its hosts.
    pub(crate) fn notices(&self) -> Vec<String> {
        let mut notices = Vec::from_iter(&self.notices);
        notices.sort_by_key(|(_, given)| given.order);
        let line = |(notice, NoticeHosts { hosts, .. }): (_, &NoticeHosts)| {
            format!("{}: {notice}", fold(hosts.iter().map(String::as_str)))
        };
        notices.into_iter().map(line).collect()
    }

    /// A line for each cause, with its hosts.
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut causes = Vec::from_iter(&self.causes);
        causes.sort_by_key(|(_, hosts)| Reverse(hosts.len()));
        let mut rest = BTreeMap::<_, Vec<&str>>::new();
        for ((status, _), hosts) in causes.split_off(causes.len().min(MAX_CAUSES)) {
            rest.entry(status).or_default().extend(hosts.iter().map(String::as_str));
        }
        causes.sort_by_key(|((status, _), _)| *status);
        let listed = causes.into_iter().map(|((status, error), hosts)| {
            format!("  {status}: {}: {error}", fold(hosts.iter().map(String::as_str)))
        });
        let rest = rest.into_iter().map(|(status, hosts)| {
            format!("  {status}: {}: other causes, which `covey job show` lists", fold(hosts))
        });
        let cut = fold(self.cut.iter().map(String::as_str));
        let cut = (!cut.is_empty()).then(|| format!("  some output was cut: {cut}"));
        listed.chain(rest).chain(cut).collect()
    }
}

pub(crate) fn format_seconds(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.0} ms", seconds * 1000.0) } else { format!("{seconds:.2} s") }
}

/// A host's result in one line.
pub(crate) fn describe(HostResult { host, outcome, seconds }: &HostResult) -> String {
    let time = format_seconds(*seconds);
    match (&outcome.error, &outcome.path, outcome.received_bytes) {
        (Some(error), ..) => format!("{host}: {}: {error}", outcome.status),
        (None, Some(path), Some(bytes)) => {
            let unchanged = if outcome.changed == Some(false) { "unchanged; " } else { "" };
            let grew =
                if outcome.grew { "a file grew, and came as it was at the start; " } else { "" };
            format!("{host}: ok: {path} ({unchanged}{grew}{} in {time})", DecimalBytes(bytes))
        }
        (None, ..) => format!("{host}: ok ({time})"),
    }
}
