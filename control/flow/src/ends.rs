//! How a step ended on its hosts, in the little room that a flow keeps for it.

use std::collections::{BTreeMap, BTreeSet};

use covey_report::{Status, Summary};
use covey_types::HostId;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

/// For all of a step's hosts together. More would leave a command's other variables no room.
const MAX_TEXT_BYTES: u64 = 32 << 10;
const TOO_LONG: &str = "it is over 32 KiB";
const MAX_SEARCHED_BYTES: u64 = 16 << 20;

/// Hosts that ended alike share a group. Those that wrote something are in the order of their names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepResults(Vec<(Ending, Vec<HostId>)>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Ending {
    status: Status,
    code: Option<i32>,
    is_started: bool,
    /// Its stdout, or why that is not kept.
    text: Result<String, String>,
    /// A bit for each of the flow's patterns that its stdout matches, if it could be searched.
    matches: Option<u64>,
}

pub struct HostOutcome {
    pub host: HostId,
    pub status: Status,
    pub code: Option<i32>,
    pub is_started: bool,
    /// All of it, or why that cannot be had.
    pub stdout: Result<Vec<u8>, String>,
}

/// What a flow wants to know of one step's output. It does the searching, which may take long.
#[derive(Clone, Default)]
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

    /// The hosts are in the order of their names.
    pub fn summarize(&self, hosts: Vec<HostOutcome>) -> StepResults {
        let size_bytes: usize = hosts.iter().flat_map(|it| &it.stdout).map(Vec::len).sum();
        let (mut ends, mut silent) = (StepResults::default(), BTreeMap::new());
        for HostOutcome { host, status, code, is_started, stdout } in hosts {
            let matches = stdout.as_ref().ok().map(|bytes| {
                let bytes = bytes.trim_ascii_end();
                let found =
                    self.patterns.iter().filter(|(_, regex)| is_started && regex.is_match(bytes));
                found.fold(0, |bits, (index, _)| bits | 1 << index)
            });
            let text = stdout.and_then(|bytes| match String::from_utf8(bytes) {
                _ if size_bytes as u64 > MAX_TEXT_BYTES => Err(TOO_LONG.into()),
                Ok(text) if !text.contains('\0') => {
                    Ok(text.trim_end_matches(['\n', '\r']).to_owned())
                }
                _ => Err("it is not text".into()),
            });
            let (ending, next) = (Ending { status, code, is_started, text, matches }, ends.0.len());
            let is_silent = !ending.text.as_ref().is_ok_and(|it| !it.is_empty());
            let group =
                if is_silent { *silent.entry(ending.clone()).or_insert(next) } else { next };
            if group == next {
                ends.0.push((ending, Vec::new()));
            }
            ends.0[group].1.push(host);
        }
        ends
    }
}

impl StepResults {
    /// For the hosts of an `each`.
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

    /// With what another try has made of some of its hosts.
    pub(crate) fn merged(mut self, later: Self) -> Self {
        let again = BTreeSet::from_iter(later.hosts(|_| true));
        let ran = BTreeSet::from_iter(self.started());
        self.retain(|host| !again.contains(&host));
        for (ending, hosts) in later.0 {
            let (before, rest) =
                hosts.into_iter().partition(|it| !ending.is_started && ran.contains(it));
            self.0
                .extend([(Ending { is_started: true, ..ending.clone() }, before), (ending, rest)]);
        }
        self.retain(|_| true);
        self
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(HostId) -> bool) {
        self.0.iter_mut().for_each(|(_, hosts)| hosts.retain(|&host| keep(host)));
        self.0.retain(|(_, hosts)| !hosts.is_empty());
    }

    /// Those that may have run the step, in any try.
    pub(crate) fn started(&self) -> impl Iterator<Item = HostId> {
        self.0.iter().filter(|(it, _)| it.is_started).flat_map(|(_, hosts)| hosts).copied()
    }

    pub(crate) fn hosts(&self, keep: impl Fn(Status) -> bool) -> impl Iterator<Item = HostId> {
        let kept = self.0.iter().filter(move |(it, _)| keep(it.status));
        kept.flat_map(|(_, hosts)| hosts).copied()
    }

    pub(crate) fn counts(&self) -> Summary {
        let mut counts = Summary::default();
        for (ending, hosts) in &self.0 {
            hosts.iter().for_each(|_| counts.add(ending.status));
        }
        counts
    }

    pub(crate) fn are_ok(&self) -> bool {
        self.0.iter().all(|(it, _)| it.status == Status::Ok)
    }

    /// The largest among the hosts that were not held back, with 255 for one that has none.
    pub(crate) fn code(&self) -> Option<i32> {
        let ran = self.0.iter().filter(|(it, _)| it.status != Status::Skipped);
        ran.map(|(it, _)| it.code.unwrap_or(255)).max()
    }

    pub(crate) fn text(&self) -> Result<String, String> {
        let texts = self.0.iter().map(|(it, _)| it.text.clone()).collect::<Result<Vec<_>, _>>()?;
        Ok(Vec::from_iter(texts.into_iter().filter(|text| !text.is_empty())).join("\n"))
    }

    /// Whether any host's stdout matches.
    pub(crate) fn matches(&self, pattern: usize) -> Result<bool, String> {
        let mut endings = self.0.iter().map(|(it, _)| it);
        if endings.clone().any(|it| it.matches.is_some_and(|bits| bits & 1 << pattern != 0)) {
            return Ok(true);
        }
        endings
            .find(|it| it.matches.is_none())
            .map_or(Ok(false), |it| it.text.clone().map(|_| false))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
