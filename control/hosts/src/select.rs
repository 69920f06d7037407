//! Turns a user's choice of hosts into hosts of the fleet.

use std::collections::BTreeSet;

use covey_report::ProblemCode;
use covey_types::HostId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::filter::Filter;
use crate::resolve::{MAX_GROUP_DEPTH, Resolved, Resolver, Source};
use crate::{HostSet, Inventory, SetError};

/// A choice of hosts. Sets are joined, then filtered; `exclude` is taken away; `pick` chooses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    pub hosts: Vec<String>,
    pub all: bool,
    /// Each is like `KEY=VALUE` or `KEY<NUMBER`, and tests a label or else a fact.
    #[serde(rename = "where")]
    pub filters: Vec<String>,
    pub exclude: Vec<String>,
    pub pick: Option<usize>,
}

impl Selection {
    pub fn of(set: impl Into<String>) -> Self {
        Self { hosts: vec![set.into()], ..Self::default() }
    }
}

/// Earlier work that a set names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EarlierWork<'a> {
    Job(&'a str),
    /// A labelled step of the flow that the set is in.
    Step(&'a str),
}

/// The hosts that ended earlier work with a status, or why that can't be said.
pub type JobHistory<'a> = &'a dyn Fn(EarlierWork, &str) -> Result<BTreeSet<HostId>, String>;

/// When a selection was written, which decides what counts as a mistake in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectionAge {
    /// A name or a label key that no host has is a typo.
    New,
    /// The set was checked when it was stored. A revoked host, and a label that no host has any more, stand for no hosts.
    Stored,
}

/// For whom a selection is resolved.
#[derive(Clone, Copy)]
pub struct FleetView<'a> {
    /// The fleet seems to have only these hosts. `None` stands for all.
    pub visible: Option<&'a BTreeSet<HostId>>,
    pub history: JobHistory<'a>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectError {
    #[error(transparent)]
    Syntax(#[from] SetError),
    #[error(
        "no hosts were chosen; name them with -w, -g, --hostfile or --where, or use -a for all"
    )]
    NothingChosen,
    #[error("-a chooses all hosts, so it cannot go with -w, -g or --hostfile")]
    AllAndSome,
    #[error("the selection matches no hosts: {0}")]
    Empty(String),
    #[error("unknown host {names}{}", hint(.nearest))]
    UnknownHosts { names: String, nearest: Option<String> },
    #[error(
        "the group {0} names a host or an IP that the fleet does not have; ask an admin to correct it"
    )]
    StaleGroup(String),
    #[error("{ip} belongs to more than one host ({hosts}); use a name")]
    SharedIp { ip: String, hosts: String },
    #[error("there is no {0} named {1}")]
    Unknown(&'static str, String),
    #[error("group {0} contains itself, or groups nest more than {MAX_GROUP_DEPTH} deep")]
    GroupLoop(String),
    #[error("`{0}` is not a filter like KEY=VALUE, KEY!=VALUE or KEY>=NUMBER")]
    BadFilter(String),
    #[error("the selection is too large to work out; use fewer terms, wildcards or groups")]
    TooMuchWork,
    #[error(
        "a right's hosts must be names, wildcards, groups or labels: a host can claim any IP, and so any zone"
    )]
    Claimed,
    #[error("{0}")]
    Job(String),
}

impl SelectError {
    /// The code with which the API reports this error.
    pub fn code(&self) -> ProblemCode {
        match self {
            Self::UnknownHosts { .. } | Self::StaleGroup(_) => ProblemCode::UnknownHost,
            Self::Empty(_) => ProblemCode::NoHosts,
            _ => ProblemCode::InvalidRequest,
        }
    }
}

fn hint(nearest: &Option<String>) -> String {
    nearest.as_ref().map_or(String::new(), |name| format!("; the nearest known name is {name}"))
}

impl Inventory {
    /// Resolves a selection, which must match a host. `seed` drives `pick`.
    pub fn select(
        &self,
        selection: &Selection,
        history: JobHistory,
        seed: u64,
    ) -> Result<Vec<HostId>, SelectError> {
        self.select_for(FleetView { visible: None, history }, selection, SelectionAge::New, seed)
    }

    /// The hosts of a right's set. Names and labels that no host has yet are no error.
    pub fn granted(&self, set: &str) -> Resolved {
        Resolver::new(self, None, Source::Right).set(set)
    }

    /// The hosts that a group would have with this set. It finds typos, which the stored group
    /// could not tell from labels that have gone. `self.groups` must already have it, or a loop is missed.
    pub fn try_group(&self, set: &str, history: JobHistory) -> Resolved {
        Resolver::new(self, Some(FleetView { visible: None, history }), Source::NewGroup).set(set)
    }

    /// The hosts that these sets have by their names or IPs, or from an earlier step of a flow.
    pub fn named_in(&self, sets: &[String], history: JobHistory) -> BTreeSet<HostId> {
        Resolver::new(self, Some(FleetView { visible: None, history }), Source::Flow).named_in(sets)
    }

    /// Finds mistyped label keys, in a selection that cannot be resolved yet.
    pub fn check_labels(&self, view: FleetView, selection: &Selection) -> Result<(), SelectError> {
        let mut resolver = Resolver::new(self, Some(view), Source::Request);
        for set in
            selection.hosts.iter().chain(&selection.exclude).flat_map(|it| it.parse::<HostSet>())
        {
            for key in set.label_keys() {
                resolver.label(key, "")?;
            }
        }
        Ok(())
    }

    /// The hosts that a selection has now, if it was checked when it was stored. It may have none, and it takes no `pick`.
    pub fn members(&self, selection: &Selection) -> Resolved {
        let view = FleetView {
            visible: None,
            history: &|_, _| Err("a selection that follows the fleet cannot name a job".into()),
        };
        let mut resolver = Resolver::new(self, Some(view), Source::Flow);
        let mut hosts = if selection.hosts.is_empty() {
            self.matching(|_| true)
        } else {
            resolver.union(&selection.hosts)?
        };
        for text in &selection.filters {
            let filter = Filter::parse(text)?;
            hosts.retain(|&id| self.get(id).is_some_and(|host| filter.passes(host)));
        }
        Ok(&hosts - &resolver.union(&selection.exclude)?)
    }

    /// Like [`Self::select`], for someone who may not see every host.
    pub fn select_for(
        &self,
        view: FleetView,
        selection: &Selection,
        age: SelectionAge,
        seed: u64,
    ) -> Result<Vec<HostId>, SelectError> {
        let source = match age {
            SelectionAge::New => Source::Request,
            SelectionAge::Stored => Source::Flow,
        };
        let mut resolver = Resolver::new(self, Some(view), source);
        let mut hosts = match (selection.all, selection.hosts.is_empty()) {
            (true, false) => return Err(SelectError::AllAndSome),
            (false, true) if selection.filters.is_empty() => {
                return Err(SelectError::NothingChosen);
            }
            (_, true) => resolver.seen(self.matching(|_| true)),
            (false, false) => resolver.union(&selection.hosts)?,
        };
        // The first step to leave no host. A later one may still have a mistake to report.
        let mut emptied = hosts.is_empty().then(|| match selection.hosts.join(",") {
            all if all.is_empty() => "the fleet has none that you may see".into(),
            named => format!("none is in {named}"),
        });
        for text in &selection.filters {
            let filter = Filter::parse(text)?;
            resolver.spend(self.len())?;
            if !self.any(|id, host| resolver.sees(id) && filter.value_of(host).is_some()) {
                return Err(SelectError::Unknown("label or fact", filter.key.into()));
            }
            hosts.retain(|&id| self.get(id).is_some_and(|host| filter.passes(host)));
            if hosts.is_empty() {
                emptied.get_or_insert_with(|| format!("none is left after --where {text}"));
            }
        }
        let excluded = resolver.union(&selection.exclude)?;
        let mut hosts: Vec<_> = hosts.difference(&excluded).copied().collect();
        if hosts.is_empty() {
            emptied.get_or_insert_with(|| "none is left after -x".into());
        }
        if let Some(count) = selection.pick {
            pick(&mut hosts, count, seed);
        }
        if hosts.is_empty() {
            let cause = emptied.unwrap_or_else(|| "none is left after --pick 0".into());
            return Err(SelectError::Empty(cause));
        }
        Ok(hosts)
    }
}

/// Keeps `count` of the hosts, chosen at random, in order.
pub fn pick(hosts: &mut Vec<HostId>, count: usize, seed: u64) {
    fastrand::Rng::with_seed(seed).shuffle(hosts);
    hosts.truncate(count);
    hosts.sort_unstable();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Host, ROOT_ZONE, fold};

    fn fleet() -> Inventory {
        let mut inventory = Inventory::default();
        for (id, name) in (1..).zip(["web1", "web2", "web3", "DB1"]) {
            let host = Host {
                name: name.into(),
                ips: vec![[10, 0, id as u8 / 4, id as u8].into(), [172, 17, 0, 1].into()],
                zone: ROOT_ZONE.into(),
                labels: [("role".into(), name[..name.len() - 1].to_lowercase())].into(),
                facts: [("cpus".into(), (id % 2 + 1).to_string())].into(),
            };
            inventory.insert(HostId(id), host);
        }
        let groups = [("web", "web*"), ("canary", "@web&web1"), ("loop", "@loop")];
        inventory.groups = groups.map(|(name, set)| (name.into(), set.into())).into();
        inventory
    }

    fn check(flags: &str) -> String {
        let mut selection = Selection::default();
        let mut words = flags.split_whitespace();
        while let Some(flag) = words.next() {
            let mut value = || words.next().unwrap().to_owned();
            match flag {
                "-a" => selection.all = true,
                "-w" => selection.hosts.push(value()),
                "-x" => selection.exclude.push(value()),
                "--where" => selection.filters.push(value()),
                _ => selection.pick = value().parse().ok(),
            }
        }
        let history = |id: EarlierWork, status: &str| match (id, status) {
            (EarlierWork::Job("7"), "failed") => Ok([HostId(2)].into()),
            _ => Err("no such job".into()),
        };
        let fleet = fleet();
        match fleet.select(&selection, &history, 1) {
            Ok(ids) => fold(ids.iter().map(|&id| fleet.get(id).unwrap().name.as_str())),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn selections_resolve_or_say_what_is_wrong() {
        for (flags, expected) in [
            ("-a", "DB1,web[1-3]"),
            ("-w db1 -w WEB[1-2]", "DB1,web[1-2]"),
            ("-w web1. -w [fd00::a]", "unknown host fd00::a"),
            ("-w 10.0.0.[2-3]", "web[2-3]"),
            ("-w 10.0.1.0/24", "DB1"),
            ("-w W?b*!@canary", "web[2-3]"),
            ("-w @zone:root&@role:db", "DB1"),
            ("-w @job:7:failed", "web2"),
            ("--where role=web --where cpus=2", "web[1,3]"),
            ("-w @web -x web[1,3] --pick 1", "web2"),
            ("-w web1 -x web1", "the selection matches no hosts: none is left after -x"),
            (
                "--where cpus>99 --where role=web",
                "the selection matches no hosts: none is left after --where cpus>99",
            ),
            ("-w nope*", "the selection matches no hosts: none is in nope*"),
            ("-a -x wbe1", "unknown host wbe1; the nearest known name is web1"),
            ("-w mail[1-3]", "unknown host mail[1-3]"),
            (
                "-w 172.17.0.1",
                "172.17.0.1 belongs to more than one host (DB1,web[1-3]); use a name",
            ),
            ("-a -x @rol:db", "there is no label named rol"),
            ("-w @nope", "there is no group named nope"),
            ("-w @zone:mars", "there is no zone named mars"),
            ("-w @loop", "group loop contains itself, or groups nest more than 16 deep"),
            ("--where role", "`role` is not a filter like KEY=VALUE, KEY!=VALUE or KEY>=NUMBER"),
        ] {
            assert_eq!(check(flags), expected, "{flags}");
        }
        assert_eq!(check("-a -w web1"), SelectError::AllAndSome.to_string());
        assert_eq!(check("-x web1"), SelectError::NothingChosen.to_string());
    }

    fn resolve(fleet: &Inventory, visible: Option<&[u32]>, age: SelectionAge, set: &str) -> String {
        let visible = visible.map(|ids| ids.iter().copied().map(HostId).collect());
        let view = FleetView { visible: visible.as_ref(), history: &|_, _| Err(String::new()) };
        match fleet.select_for(view, &Selection::of(set), age, 0) {
            Ok(ids) => fold(ids.iter().map(|&id| fleet.get(id).unwrap().name.as_str())),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_group_stands_for_the_hosts_that_a_user_sees_and_names_no_others() {
        let mut fleet = fleet();
        let stale = SelectError::StaleGroup("g".into()).to_string();
        for (group, expected) in [
            ("web[1-3]", "web1"),
            ("10.0.0.[1-3]!web3", "web1"),
            ("web[2-3]", "the selection matches no hosts: none is in @g"),
            ("web1,10.9.9.9", &stale),
            ("172.17.0.1", "web1"),
        ] {
            fleet.groups.insert("g".into(), group.into());
            assert_eq!(resolve(&fleet, Some(&[1]), SelectionAge::New, "@g"), expected, "{group}");
        }
        // A host that she names herself must not drop out without a word.
        for age in [SelectionAge::New, SelectionAge::Stored] {
            assert!(resolve(&fleet, Some(&[1]), age, "web[1-2]").starts_with("unknown host web2"));
        }
    }

    #[test]
    fn a_stored_set_outlives_labels_and_revoked_hosts_and_a_new_one_has_its_typos_found() {
        let mut fleet = fleet();
        fleet.remove(HostId(3));
        for it in ["web3", "10.0.0.3"] {
            fleet.note_revoked(it);
        }
        for set in ["@role:web!@maint:yes", "WEB[1-3]", "10.0.0.[1-3]"] {
            fleet.groups.insert("g".into(), set.into());
            assert_eq!(resolve(&fleet, None, SelectionAge::New, "@g"), "web[1-2]", "{set}");
            assert_eq!(resolve(&fleet, None, SelectionAge::Stored, set), "web[1-2]", "{set}");
            assert_ne!(resolve(&fleet, None, SelectionAge::New, set), "web[1-2]", "{set}");
        }
        for typo in ["@role:web!@mant:yes", "web[1-4]"] {
            assert!(fleet.try_group(typo, &|_, _| Err(String::new())).is_err(), "{typo}");
        }
        // The host that had this IP may have another now, and would no longer be spared.
        assert_eq!(
            resolve(&fleet, None, SelectionAge::Stored, "web*!10.0.0.9"),
            "unknown host 10.0.0.9"
        );
    }

    /// Each would exceed the bound on work if its names were listed.
    #[test]
    fn a_huge_range_costs_no_more_than_the_fleet() {
        let fleet = fleet();
        let select = |set| resolve(&fleet, None, SelectionAge::New, set);
        assert!(select("web[1-3999999]").starts_with("unknown host web[4-1003] and more"));
        assert_eq!(select("w*[2-3999999]"), "web[2-3]");
        assert_eq!(select("web[2-3999999]*"), "web[2-3]");
        assert_eq!(select("@g[1-3999999]"), "there is no group named g1");
        assert_eq!(fleet.granted("WEB[2-3999999]"), Ok([HostId(2), HostId(3)].into()));
        assert_eq!(fleet.granted("10.0.[0-255].[0-255]"), Err(SelectError::Claimed));
    }
}
