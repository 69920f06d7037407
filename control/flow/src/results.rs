//! How a step ended on its hosts, in the little room that a flow keeps for it.

use std::collections::{BTreeMap, BTreeSet};

use covey_report::{Status, Summary};
use covey_types::HostId;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

/// The most stdout that is kept of all a step's hosts together. More would leave a command's other variables no room.
const MAX_TEXT_BYTES: u64 = 32 << 10;
const TOO_LONG: &str = "it is over 32 KiB";
const MAX_SEARCHED_BYTES: u64 = 16 << 20;

/// How a step ended on each host. Hosts that wrote nothing and ended in the same way share an entry.
/// The other hosts have one each, in the order of their names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepResults(Vec<(ResultClass, Vec<HostId>)>);

/// All that a flow keeps of a host's result.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ResultClass {
    status: Status,
    code: Option<i32>,
    is_started: bool,
    /// The host's stdout, or why that is not kept.
    text: Result<String, String>,
    /// A bit for each of the flow's patterns that the stdout matches. `None` if it could not be searched.
    matches: Option<u64>,
}

pub struct HostOutcome {
    pub host: HostId,
    pub status: Status,
    pub code: Option<i32>,
    pub is_started: bool,
    /// All of the host's stdout, or why that cannot be had.
    pub stdout: Result<Vec<u8>, String>,
}

/// What a flow wants to know of one step's output. The search may take long, so it is kept apart from the run.
#[derive(Clone, Debug, Default)]
pub struct OutputWatcher {
    pub(crate) keeps_text: bool,
    pub(crate) patterns: Vec<(usize, Regex)>,
}

impl OutputWatcher {
    /// Whether stdout of this size, for all hosts together, should be fetched, or else why not.
    pub fn should_fetch(&self, stdout_bytes: u64) -> Result<(), &'static str> {
        match stdout_bytes {
            _ if !self.keeps_text => Err(""),
            bytes if bytes <= MAX_TEXT_BYTES => Ok(()),
            _ if self.patterns.is_empty() => Err(TOO_LONG),
            ..=MAX_SEARCHED_BYTES => Ok(()),
            _ => Err("it is over 16 MiB"),
        }
    }

    /// Reduces the outcomes to what the flow keeps. `hosts` must be in the order of their names.
    pub fn summarize(&self, hosts: Vec<HostOutcome>) -> StepResults {
        let total_bytes: usize = hosts.iter().flat_map(|it| &it.stdout).map(Vec::len).sum();
        let mut entries = Vec::<(ResultClass, Vec<HostId>)>::new();
        let mut silent_entries = BTreeMap::new();
        for HostOutcome { host, status, code, is_started, stdout } in hosts {
            let matches =
                stdout.as_ref().ok().map(|bytes| if is_started { self.search(bytes) } else { 0 });
            let text = stdout.and_then(|bytes| kept_text(bytes, total_bytes));
            let has_text = text.as_ref().is_ok_and(|text| !text.is_empty());
            let class = ResultClass { status, code, is_started, text, matches };
            let mut index = entries.len();
            if !has_text {
                index = *silent_entries.entry(class.clone()).or_insert(index);
            }
            match entries.get_mut(index) {
                Some((_, hosts)) => hosts.push(host),
                None => entries.push((class, vec![host])),
            }
        }
        StepResults(entries)
    }

    /// A bit for each pattern that one host's stdout matches.
    fn search(&self, stdout: &[u8]) -> u64 {
        let stdout = stdout.trim_ascii_end();
        let found = self.patterns.iter().filter(|(_, regex)| regex.is_match(stdout));
        found.fold(0, |bits, (index, _)| bits | 1 << index)
    }
}

impl StepResults {
    /// The results of an `each`, whose hosts have only a status.
    pub(crate) fn of(hosts: impl Iterator<Item = (HostId, Status)>) -> Self {
        let end = |(host, status)| HostOutcome {
            host,
            status,
            code: None,
            is_started: status != Status::Skipped,
            stdout: Ok(Vec::new()),
        };
        OutputWatcher::default().summarize(hosts.map(end).collect())
    }

    /// Merges in a later try, whose results replace the earlier ones of the same hosts.
    pub(crate) fn merged(mut self, later: Self) -> Self {
        let retried = BTreeSet::from_iter(later.hosts(|_| true));
        let started = BTreeSet::from_iter(self.started());
        self.retain(|host| !retried.contains(&host));
        for (class, hosts) in later.0 {
            // A host that started in an earlier try stays started, even if this try never reached it.
            let (started_earlier, others) =
                hosts.into_iter().partition(|host| !class.is_started && started.contains(host));
            self.0.push((ResultClass { is_started: true, ..class.clone() }, started_earlier));
            self.0.push((class, others));
        }
        self.0.retain(|(_, hosts)| !hosts.is_empty());
        self
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(HostId) -> bool) {
        for (_, hosts) in &mut self.0 {
            hosts.retain(|&host| keep(host));
        }
        self.0.retain(|(_, hosts)| !hosts.is_empty());
    }

    /// The hosts that may have run the step, in any try.
    pub(crate) fn started(&self) -> impl Iterator<Item = HostId> {
        self.0.iter().filter(|(it, _)| it.is_started).flat_map(|(_, hosts)| hosts).copied()
    }

    pub(crate) fn hosts(&self, keep: impl Fn(Status) -> bool) -> impl Iterator<Item = HostId> {
        let kept = self.0.iter().filter(move |(it, _)| keep(it.status));
        kept.flat_map(|(_, hosts)| hosts).copied()
    }

    pub(crate) fn counts(&self) -> Summary {
        let mut counts = Summary::default();
        for (class, hosts) in &self.0 {
            for _ in hosts {
                counts.add(class.status);
            }
        }
        counts
    }

    pub(crate) fn are_ok(&self) -> bool {
        self.0.iter().all(|(it, _)| it.status == Status::Ok)
    }

    /// The largest exit code among the hosts that were not held back, with 255 for one that has none.
    pub(crate) fn code(&self) -> Option<i32> {
        let ran = self.0.iter().filter(|(it, _)| it.status != Status::Skipped);
        ran.map(|(it, _)| it.code.unwrap_or(255)).max()
    }

    pub(crate) fn text(&self) -> Result<String, String> {
        let texts = self.0.iter().map(|(it, _)| it.text.clone()).collect::<Result<Vec<_>, _>>()?;
        Ok(Vec::from_iter(texts.into_iter().filter(|text| !text.is_empty())).join("\n"))
    }

    /// Whether any host's stdout matches. If none does, and one could not be searched, the error says why.
    pub(crate) fn matches(&self, pattern: usize) -> Result<bool, String> {
        let mut classes = self.0.iter().map(|(class, _)| class);
        if classes.clone().any(|class| class.matches.is_some_and(|bits| bits & 1 << pattern != 0)) {
            return Ok(true);
        }
        match classes.find(|class| class.matches.is_none()) {
            Some(ResultClass { text: Err(why), .. }) => Err(why.clone()),
            _ => Ok(false),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One host's stdout as a value. `total_bytes` is the size of all the step's hosts' stdout.
fn kept_text(stdout: Vec<u8>, total_bytes: usize) -> Result<String, String> {
    if total_bytes as u64 > MAX_TEXT_BYTES {
        return Err(TOO_LONG.into());
    }
    match String::from_utf8(stdout) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_end_matches(['\n', '\r']).to_owned()),
        _ => Err("it is not text".into()),
    }
}
