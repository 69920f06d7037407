//! What a dry run or a `verify` has found, with each change once under all the hosts that have it.

use std::collections::{BTreeMap, HashMap};

use covey_hosts::fold;
use covey_report::{Change, ChangeKind, HostResult, Outcome, Stream, plain_text};
use covey_spec::PushRequest;

use super::sink::Sink;
use crate::common::output::check_stdout;

/// Which kind of job compares hosts with a source.
#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    DryRun,
    Verify,
}

impl Comparison {
    pub(crate) fn of(push: &PushRequest) -> Option<Self> {
        push.only_compares().then_some(if push.verify { Self::Verify } else { Self::DryRun })
    }

    fn words(self, kind: ChangeKind) -> &'static str {
        match (self, kind) {
            (Self::DryRun, ChangeKind::Create) => "would create",
            (Self::DryRun, ChangeKind::Content) => "would change",
            (Self::DryRun, ChangeKind::Metadata) => "would change the metadata of",
            (Self::DryRun, ChangeKind::Delete) => "would delete",
            (Self::Verify, ChangeKind::Create) => "missing:",
            (Self::Verify, ChangeKind::Content) => "content differs:",
            (Self::Verify, ChangeKind::Metadata) => "rights differ:",
            (Self::Verify, ChangeKind::Delete) => "not in the source:",
        }
    }
}

pub(super) struct Changes {
    comparison: Comparison,
    /// The stdout of each host whose result has yet to come. It has the whole list, where the result has no room for that.
    lists: HashMap<String, Vec<u8>>,
    /// Each different list, with the hosts that have it.
    groups: HashMap<Vec<Change>, Vec<String>>,
    /// The hosts whose lists are not whole, by how many changes they lack.
    incomplete: BTreeMap<u64, Vec<String>>,
}

impl Changes {
    pub(super) fn new(comparison: Comparison) -> Self {
        Self {
            comparison,
            lists: HashMap::new(),
            groups: HashMap::new(),
            incomplete: BTreeMap::new(),
        }
    }

    pub(super) fn push_stdout(&mut self, host: &str, bytes: &[u8]) {
        self.lists.entry(host.into()).or_default().extend_from_slice(bytes);
    }

    /// Puts a host's whole list in its result, if all of that has come.
    pub(super) fn complete(&mut self, HostResult { host, outcome, .. }: &mut HostResult) {
        let list =
            self.lists.remove(host).filter(|list| Some(list.len() as u64) == outcome.stdout_bytes);
        let parse = |list: Vec<u8>| {
            serde_json::Deserializer::from_slice(&list).into_iter().collect::<Result<_, _>>().ok()
        };
        if let Some(changes) = list.and_then(parse) {
            *outcome = Outcome {
                changes: Some(changes),
                more_changes: None,
                stdout_bytes: None,
                ..outcome.clone()
            };
        }
    }

    pub(super) fn add(&mut self, HostResult { host, outcome, .. }: &HostResult) {
        if let Some(changes) = &outcome.changes {
            self.groups.entry(changes.clone()).or_default().push(host.clone());
        }
        if let Some(count) = outcome.more_changes {
            self.incomplete.entry(count).or_default().push(host.clone());
        }
    }

    /// Prints, by path, all that has been added since the last call.
    pub(super) fn print(&mut self, sink: &mut Sink, is_quiet: bool) -> anyhow::Result<()> {
        let groups = Vec::from_iter(std::mem::take(&mut self.groups));
        let mut by_path = BTreeMap::<_, Vec<usize>>::new();
        for (group, (changes, _)) in groups.iter().enumerate() {
            for Change { path, change, diff } in changes {
                by_path.entry((path, *change, diff)).or_default().push(group);
            }
        }
        let set_of = |members: &[usize]| {
            fold(members.iter().flat_map(|&group| &groups[group].1).map(String::as_str))
        };
        let mut sets = HashMap::new();
        for ((path, kind, diff), members) in by_path {
            let set = sets.entry(members).or_insert_with_key(|members| set_of(members));
            sink.line(&format!("{set}: {} {}", self.comparison.words(kind), plain_text(path)));
            check_stdout(sink.write(
                "",
                Stream::Stdout,
                b"",
                diff.as_deref().unwrap_or_default().as_bytes(),
            ))?;
        }
        for (count, hosts) in std::mem::take(&mut self.incomplete) {
            let set = fold(hosts.iter().map(String::as_str));
            sink.line(&format!(
                "{set}: and {count} more, which `covey job watch` lists while the host keeps them"
            ));
        }
        if let Some(group) =
            groups.iter().position(|(changes, _)| changes.is_empty()).filter(|_| !is_quiet)
        {
            let words = match self.comparison {
                Comparison::DryRun => "would change nothing",
                Comparison::Verify => "ok: identical",
            };
            sink.line(&format!("{}: {words}", set_of(&[group])));
        }
        Ok(())
    }
}
