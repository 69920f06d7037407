//! Turns a user's choice of hosts into hosts of the fleet.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::filter::Filter;
use crate::parse::{MAX_NAMES, Term};
use crate::pattern::Pattern;
use crate::{HostId, HostSet, Inventory, ROOT_ZONE, SetError, fold};

const MAX_GROUP_DEPTH: usize = 16;
/// Bounds the hosts that one selection may look at, whatever its wildcards and groups multiply to.
const MAX_WORK: u64 = 8 * MAX_NAMES;
/// How many unknown names an error lists.
const MAX_UNKNOWN: usize = 1000;
const MAX_UNKNOWN_SETS: usize = 10;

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
pub enum Past<'a> {
    Job(&'a str),
    /// Of the flow that the set is in.
    Step(&'a str),
}

/// The hosts that ended earlier work with a status, or why that can't be said.
pub type JobHistory<'a> = &'a dyn Fn(Past, &str) -> Result<BTreeSet<HostId>, String>;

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
    #[error("{ip} belongs to more than one host ({hosts}); use a name")]
    SharedIp { ip: String, hosts: String },
    #[error("there is no {0} named {1}")]
    Unknown(&'static str, String),
    #[error("group {0} contains itself, or groups nest more than {MAX_GROUP_DEPTH} deep")]
    GroupLoop(String),
    #[error("`{0}` is not a filter like KEY=VALUE, KEY!=VALUE or KEY>=NUMBER")]
    BadFilter(String),
    #[error("the selection is too large to work out; use fewer wildcards or groups")]
    TooMuchWork,
    #[error(
        "a right's hosts must be names, wildcards, groups or labels: a host can claim any IP, and so any zone"
    )]
    Claimed,
    #[error("{0}")]
    Job(String),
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
        self.select_among(None, selection, history, seed)
    }

    /// The hosts of a right's set. Names and labels that no host has yet are no error.
    pub fn granted(&self, set: &str) -> Resolved {
        Resolver { inventory: self, visible: None, history: None, work: 0, depth: 0 }.set(set)
    }

    /// Like [`Self::select`], in a fleet that seems to have only the `visible` hosts.
    pub fn select_among(
        &self,
        visible: Option<&BTreeSet<HostId>>,
        selection: &Selection,
        history: JobHistory,
        seed: u64,
    ) -> Result<Vec<HostId>, SelectError> {
        let mut resolver =
            Resolver { inventory: self, visible, history: Some(history), work: 0, depth: 0 };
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
            resolver.spend(hosts.len())?;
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

struct Resolver<'a> {
    inventory: &'a Inventory,
    visible: Option<&'a BTreeSet<HostId>>,
    /// `None` for a right's set.
    history: Option<JobHistory<'a>>,
    work: u64,
    depth: usize,
}

type Resolved = Result<BTreeSet<HostId>, SelectError>;

impl Resolver<'_> {
    fn union(&mut self, sets: &[String]) -> Resolved {
        // A host file is a set for each line, and one error should name all its unknown hosts.
        let (mut hosts, mut unknown, mut first_hint) = (BTreeSet::new(), Vec::new(), None);
        for set in sets {
            match self.set(set) {
                Err(SelectError::UnknownHosts { names, nearest }) => {
                    unknown.push(names);
                    first_hint.get_or_insert(nearest);
                }
                found => hosts.extend(found?),
            }
            if unknown.len() == MAX_UNKNOWN_SETS {
                break;
            }
        }
        let error = |nearest| Err(SelectError::UnknownHosts { names: unknown.join(","), nearest });
        first_hint.map_or(Ok(hosts), error)
    }

    fn set(&mut self, text: &str) -> Resolved {
        let set: HostSet = text.parse()?;
        self.spend(set.name_count() as usize)?;
        set.evaluate(|term| {
            let hosts = self.term(term)?;
            self.spend(hosts.len())?;
            Ok(self.seen(hosts))
        })
    }

    fn sees(&self, host: HostId) -> bool {
        self.visible.is_none_or(|visible| visible.contains(&host))
    }

    fn seen(&self, mut hosts: BTreeSet<HostId>) -> BTreeSet<HostId> {
        self.visible.inspect(|visible| hosts.retain(|host| visible.contains(host)));
        hosts
    }

    fn term(&mut self, term: &Term) -> Resolved {
        let inventory = self.inventory;
        match term {
            Term::Names(pattern) => self.names(pattern),
            Term::Wildcard(pattern) => self.each(pattern, Self::wildcard),
            Term::Group(pattern) => self.each(pattern, Self::group),
            Term::Network(_) | Term::Zone(_) if self.history.is_none() => Err(SelectError::Claimed),
            Term::Network(net) => Ok(inventory.with_ip_in(net.network(), net.broadcast())),
            Term::Label { key, value } => {
                // A mistyped key in an exclusion would otherwise spare nothing, silently.
                let mut hosts = self.seen(inventory.matching(|host| host.labels.contains_key(key)));
                if hosts.is_empty() && self.history.is_some() {
                    return Err(SelectError::Unknown("label", key.clone()));
                }
                self.spend(hosts.len())?;
                hosts.retain(|&id| inventory.get(id).is_some_and(|h| h.labels[key] == *value));
                Ok(hosts)
            }
            Term::Zone(name) => match inventory.matching(|host| host.zone == *name) {
                hosts
                    if hosts.is_empty() && name != ROOT_ZONE && !inventory.zones.contains(name) =>
                {
                    Err(SelectError::Unknown("zone", name.clone()))
                }
                hosts => Ok(hosts),
            },
            Term::Job { id, status } => self.past(Past::Job(id), status),
            Term::Step { label, status } => self.past(Past::Step(label), status),
        }
    }

    fn past(&self, work: Past, status: &str) -> Resolved {
        self.history.ok_or(SelectError::Claimed)?(work, status).map_err(SelectError::Job)
    }

    fn names(&self, pattern: &Pattern) -> Resolved {
        let (mut hosts, mut unknown, mut shared) = (BTreeSet::new(), Vec::new(), None);
        let mut has_ip = false;
        pattern.for_each(|name| {
            if let Some(id) = self.inventory.named(name).filter(|&id| self.sees(id)) {
                hosts.insert(id);
                return;
            }
            let holders = name.parse().map(|ip| self.seen(self.inventory.with_ip_in(ip, ip)));
            has_ip |= holders.is_ok();
            match holders.unwrap_or_default() {
                holders if holders.len() == 1 => hosts.extend(holders),
                holders if holders.len() > 1 => shared = Some((name.to_owned(), holders)),
                _ if self.depth > 0
                    && self.inventory.revoked.contains(&name.to_ascii_lowercase()) => {}
                _ if unknown.len() < MAX_UNKNOWN => unknown.push(name.to_owned()),
                _ => {}
            }
        });
        if self.history.is_none() {
            return if has_ip { Err(SelectError::Claimed) } else { Ok(hosts) };
        }
        if let Some((ip, holders)) = shared {
            let names = holders.iter().filter_map(|&id| self.inventory.get(id));
            return Err(SelectError::SharedIp { ip, hosts: fold(names.map(|h| h.name.as_str())) });
        }
        let Some(first) = unknown.first() else { return Ok(hosts) };
        let more = if unknown.len() == MAX_UNKNOWN { " and more" } else { "" };
        let names = fold(unknown.iter().map(String::as_str)) + more;
        Err(SelectError::UnknownHosts { names, nearest: self.nearest(first) })
    }

    fn nearest(&self, name: &str) -> Option<String> {
        let name = name.to_ascii_lowercase();
        let known = self
            .inventory
            .names_from("")
            .filter(|&(k, id)| k.len().abs_diff(name.len()) < 3 && self.sees(id));
        let (distance, id) = known.map(|(k, id)| (strsim::osa_distance(k, &name), id)).min()?;
        Some(self.inventory.get(id).filter(|_| distance <= 2)?.name.clone())
    }

    fn each(&mut self, pattern: &Pattern, resolve: fn(&mut Self, &str) -> Resolved) -> Resolved {
        let mut hosts = Ok(BTreeSet::new());
        pattern.for_each(|name| {
            if let Ok(found) = &mut hosts {
                match resolve(self, name) {
                    Ok(more) => found.extend(more),
                    Err(error) => hosts = Err(error),
                }
            }
        });
        hosts
    }

    fn wildcard(&mut self, glob: &str) -> Resolved {
        let glob = glob.to_ascii_lowercase();
        let (matcher, mut hosts) = (WildMatch::new(&glob), BTreeSet::new());
        let prefix = glob.split(['*', '?']).next().unwrap_or_default();
        for (name, id) in self.inventory.names_from(prefix) {
            self.spend(1)?;
            hosts.extend(matcher.matches(name).then_some(id));
        }
        Ok(hosts)
    }

    fn group(&mut self, name: &str) -> Resolved {
        let set = self.inventory.groups.get(name);
        let set = set.ok_or_else(|| SelectError::Unknown("group", name.into()))?;
        if self.depth == MAX_GROUP_DEPTH {
            return Err(SelectError::GroupLoop(name.into()));
        }
        self.depth += 1;
        let hosts = self.set(set);
        self.depth -= 1;
        hosts
    }

    fn spend(&mut self, work: usize) -> Result<(), SelectError> {
        self.work += work as u64;
        if self.work > MAX_WORK { Err(SelectError::TooMuchWork) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Host;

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
        let (mut selection, mut words) = (Selection::default(), flags.split_whitespace());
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
        let history = |id: Past, status: &str| match (id, status) {
            (Past::Job("7"), "failed") => Ok([HostId(2)].into()),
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
}
