//! Works out the hosts of one set, at a cost that is bounded by the fleet's size and not by the set's.

use std::collections::BTreeSet;
use std::net::IpAddr;

use covey_types::HostId;
use wildmatch::WildMatch;

use crate::parse::Term;
use crate::pattern::Pattern;
use crate::{EarlierWork, FleetView, HostSet, Inventory, ROOT_ZONE, SelectError, fold};

pub(crate) const MAX_GROUP_DEPTH: usize = 16;
/// Bounds the names and hosts that one selection may look at, whatever its terms multiply to. No job
/// starts meanwhile, and a million take about a tenth of a second.
const BASE_WORK: u64 = 1_000_000;
const WORK_PER_HOST: u64 = 32;
/// Parsing this much of a set costs about as much as looking at one host.
const BYTES_PER_WORK: usize = 4;
/// What it costs to read an earlier job from the store.
const WORK_PER_JOB: usize = 100;
/// How many unknown names an error lists.
const MAX_UNKNOWN: usize = 1000;
const MAX_UNKNOWN_SETS: usize = 10;

pub(crate) type Resolved = Result<BTreeSet<HostId>, SelectError>;

/// Where a set is written, which decides whether a name or a label that no host has is an error.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Request,
    /// A group that is about to be stored.
    NewGroup,
    /// A schedule's flow, or one that is running.
    Flow,
    Group,
    /// A user's right, which may be given before its hosts enrol.
    Right,
}

impl Source {
    fn outlives_labels(self) -> bool {
        !matches!(self, Self::Request | Self::NewGroup)
    }

    fn outlives_revoked_hosts(self) -> bool {
        self != Self::Request
    }
}

pub(crate) struct Resolver<'a> {
    inventory: &'a Inventory,
    /// `None` for a right's set, and the groups in it.
    view: Option<FleetView<'a>>,
    source: Source,
    work_left: u64,
    depth: usize,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(
        inventory: &'a Inventory,
        view: Option<FleetView<'a>>,
        source: Source,
    ) -> Self {
        let work_left = BASE_WORK + WORK_PER_HOST * inventory.len() as u64;
        Self { inventory, view, source, work_left, depth: 0 }
    }

    pub(crate) fn union(&mut self, sets: &[String]) -> Resolved {
        // A host file is a set for each line, and one error should name all its unknown hosts.
        let mut hosts = BTreeSet::new();
        let mut unknown = Vec::new();
        let mut first_hint = None;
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
        match first_hint {
            Some(nearest) => Err(SelectError::UnknownHosts { names: unknown.join(","), nearest }),
            None => Ok(hosts),
        }
    }

    pub(crate) fn set(&mut self, text: &str) -> Resolved {
        self.spend(1 + text.len() / BYTES_PER_WORK)?;
        text.parse::<HostSet>()?.evaluate(|term| {
            let hosts = self.term(term)?;
            self.spend(hosts.len())?;
            Ok(self.seen(hosts))
        })
    }

    pub(crate) fn named_in(&mut self, sets: &[String]) -> BTreeSet<HostId> {
        let mut named = BTreeSet::new();
        for set in sets.iter().flat_map(|set| set.parse::<HostSet>()) {
            for term in
                set.terms().filter(|term| matches!(term, Term::Names(_) | Term::Step { .. }))
            {
                named.extend(self.term(term).unwrap_or_default());
            }
        }
        named
    }

    pub(crate) fn sees(&self, host: HostId) -> bool {
        self.visible().is_none_or(|visible| visible.contains(&host))
    }

    pub(crate) fn seen(&self, mut hosts: BTreeSet<HostId>) -> BTreeSet<HostId> {
        if let Some(visible) = self.visible() {
            hosts.retain(|host| visible.contains(host));
        }
        hosts
    }

    pub(crate) fn spend(&mut self, work: usize) -> Result<(), SelectError> {
        self.work_left = self.work_left.checked_sub(work as u64).ok_or(SelectError::TooMuchWork)?;
        Ok(())
    }

    pub(crate) fn label(&mut self, key: &str, value: &str) -> Resolved {
        let inventory = self.inventory;
        self.spend(inventory.len())?;
        let mut hosts = self.seen(inventory.matching(|host| host.labels.contains_key(key)));
        // A mistyped key in an exclusion would otherwise spare nothing, silently.
        if hosts.is_empty() && !self.source.outlives_labels() {
            return Err(SelectError::Unknown("label", key.into()));
        }
        hosts.retain(|&id| inventory.get(id).is_some_and(|host| host.labels[key] == value));
        Ok(hosts)
    }

    fn visible(&self) -> Option<&'a BTreeSet<HostId>> {
        self.view?.visible
    }

    fn term(&mut self, term: &Term) -> Resolved {
        let inventory = self.inventory;
        let is_right = self.source == Source::Right;
        match term {
            Term::Names(pattern) if is_right => self.granted_names(pattern),
            Term::Names(pattern)
                if inventory.is_partial
                    && !pattern.may_spell_an_ip()
                    && self.is_quicker_to_scan(pattern) =>
            {
                self.scan(pattern)
            }
            Term::Names(pattern) => self.names(pattern),
            Term::Wildcard(pattern) if self.is_quicker_to_scan(pattern) => self.scan(pattern),
            Term::Wildcard(pattern) => self.each(pattern, Self::wildcard),
            Term::Group(pattern) => self.each(pattern, Self::group),
            Term::Network(_) | Term::Zone(_) if is_right => Err(SelectError::Claimed),
            Term::Network(net) => Ok(inventory.with_ip_in(net.network(), net.broadcast())),
            Term::Label { key, value } => self.label(key, value),
            Term::Zone(name) => {
                self.spend(inventory.len())?;
                let hosts = inventory.matching(|host| host.zone == *name);
                if hosts.is_empty() && name != ROOT_ZONE && !inventory.zones.contains(name) {
                    return Err(SelectError::Unknown("zone", name.clone()));
                }
                Ok(hosts)
            }
            Term::Job { id, status } => self.past(EarlierWork::Job(id), status),
            Term::Step { label, status } => self.past(EarlierWork::Step(label), status),
        }
    }

    fn past(&mut self, work: EarlierWork, status: &str) -> Resolved {
        self.spend(WORK_PER_JOB)?;
        let history = self.view.ok_or(SelectError::Claimed)?.history;
        history(work, status).map_err(SelectError::Job)
    }

    /// Looks up each name of a pattern. This stops once it has enough unknown names, so a huge range is never listed in full.
    fn names(&mut self, pattern: &Pattern) -> Resolved {
        let mut hosts = BTreeSet::new();
        let mut unknown = Vec::new();
        pattern.try_for_each(|name| {
            self.spend(1)?;
            if let Some(host) = self.find(name)? {
                hosts.insert(host);
            } else if !self.may_lack(name) {
                unknown.push(name.to_owned());
            }
            if unknown.len() == MAX_UNKNOWN {
                return Err(self.unknown_hosts(&unknown, " and more"));
            }
            Ok(())
        })?;
        if unknown.is_empty() { Ok(hosts) } else { Err(self.unknown_hosts(&unknown, "")) }
    }

    /// The visible host with this name or IP.
    fn find(&self, name: &str) -> Result<Option<HostId>, SelectError> {
        // DNS writes a full name with a dot at its end.
        let named =
            self.inventory.named(name).or_else(|| self.inventory.named(name.strip_suffix('.')?));
        if let Some(host) = named.filter(|&host| self.sees(host)) {
            return Ok(Some(host));
        }
        let holders = self.seen(self.holders_of(name));
        if holders.len() > 1 {
            let names = holders.iter().filter_map(|&id| self.inventory.get(id));
            let hosts = fold(names.map(|host| host.name.as_str()));
            return Err(SelectError::SharedIp { ip: name.into(), hosts });
        }
        Ok(holders.first().copied())
    }

    fn holders_of(&self, ip: &str) -> BTreeSet<HostId> {
        ip.parse().map(|ip| self.inventory.with_ip_in(ip, ip)).unwrap_or_default()
    }

    /// Whether the set goes on without a name that no visible host has.
    fn may_lack(&self, name: &str) -> bool {
        let is_hidden = self.inventory.named(name).is_some() || !self.holders_of(name).is_empty();
        if self.inventory.is_partial {
            true
        } else if is_hidden {
            self.source == Source::Group
        } else {
            self.source.outlives_revoked_hosts() && self.inventory.was_revoked(name)
        }
    }

    fn unknown_hosts(&self, names: &[String], more: &str) -> SelectError {
        let nearest = self.nearest(&names[0]);
        SelectError::UnknownHosts { names: fold(names.iter().map(String::as_str)) + more, nearest }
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

    fn granted_names(&mut self, pattern: &Pattern) -> Resolved {
        if !pattern.may_spell_an_ip() && self.is_quicker_to_scan(pattern) {
            return self.scan(pattern);
        }
        self.each(pattern, |resolver, name| match resolver.inventory.named(name) {
            None if name.parse::<IpAddr>().is_ok() => Err(SelectError::Claimed),
            host => Ok(host.into_iter().collect()),
        })
    }

    /// Whether testing each host against the pattern beats looking up each of its names.
    fn is_quicker_to_scan(&self, pattern: &Pattern) -> bool {
        let has_leading_wildcard = pattern.head().contains(['*', '?']);
        let scan_cost = self.inventory.len().saturating_mul(pattern.range_count());
        pattern.count() > 1 && (has_leading_wildcard || pattern.count() > scan_cost as u64)
    }

    fn scan(&mut self, pattern: &Pattern) -> Resolved {
        self.matching(pattern.head(), pattern.range_count(), |name| pattern.matches(name))
    }

    fn wildcard(&mut self, glob: &str) -> Resolved {
        let matcher = WildMatch::new(&glob.to_ascii_lowercase());
        self.matching(glob, 1, |name| matcher.matches(name))
    }

    /// Tests, at `cost` each, the names that start as `glob` does.
    fn matching(&mut self, glob: &str, cost: usize, test: impl Fn(&str) -> bool) -> Resolved {
        let prefix = glob.split(['*', '?']).next().unwrap_or_default().to_ascii_lowercase();
        let mut hosts = BTreeSet::new();
        for (name, id) in self.inventory.names_from(&prefix) {
            self.spend(cost)?;
            if test(name) {
                hosts.insert(id);
            }
        }
        Ok(hosts)
    }

    fn each(&mut self, pattern: &Pattern, resolve: fn(&mut Self, &str) -> Resolved) -> Resolved {
        let mut hosts = BTreeSet::new();
        pattern.try_for_each(|name| {
            self.spend(1)?;
            hosts.extend(resolve(self, name)?);
            Ok::<_, SelectError>(())
        })?;
        Ok(hosts)
    }

    fn group(&mut self, name: &str) -> Resolved {
        let set = self.inventory.groups.get(name);
        let set = set.ok_or_else(|| SelectError::Unknown("group", name.into()))?;
        if self.depth == MAX_GROUP_DEPTH {
            return Err(SelectError::GroupLoop(name.into()));
        }
        let outer = self.source;
        if outer != Source::Right {
            self.source = Source::Group;
        }
        self.depth += 1;
        let hosts = self.set(set);
        self.depth -= 1;
        self.source = outer;
        match hosts {
            // Only an admin may read a group's set.
            Err(SelectError::UnknownHosts { .. }) if self.visible().is_some() => {
                Err(SelectError::StaleGroup(name.into()))
            }
            hosts => hosts,
        }
    }
}
