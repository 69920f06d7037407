//! Hosts, their labels and their groups.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound;

use covey_api::{Affected, Group, HostInfo, HostSearch, LabelRequest, Page};
use covey_dispatch::Scope;
use covey_dispatch::topology::Seat;
use covey_hosts::{Host, HostSet, Past, ROOT_ZONE, SelectError, Selection, check_name};
use covey_job::tree::MASTER;
use covey_job::wire::{Contact, Down, Hello};
use covey_job::{HostId, HostSecret, JobId, JobKind, Key, Secrets, Status};
use covey_link::{steady_ms, unix_ms};
use covey_relay::Member;

use super::flows::StepSets;
use super::{Caller, Failure, Fleet, random_u64};
use crate::store::{GROUPS, HOSTS, HostRecord, JOBS, JobRecord, RESULTS, REVOKED, WAVES};

/// The label by which swarms keep neighbours close.
const RACK: &str = "rack";
const MAX_PAGE: usize = 10_000;
const LOAD_BATCH: usize = 1024;
const MAX_FACTS: usize = 64;

/// Someone who sees only what their rights show.
pub(super) type Viewer<'a> = (&'a Caller, &'a Scope<'a>);

impl Fleet {
    pub(super) fn load_hosts(&mut self) -> anyhow::Result<()> {
        let state = self.state.clone();
        // Decoding takes about as long as indexing, and no job starts until both are done.
        std::thread::scope(|scope| {
            let ((sender, batches), state) = (std::sync::mpsc::sync_channel(16), &state);
            scope.spawn(move || {
                let mut hosts = state.all(HOSTS);
                while let batch = Vec::from_iter(hosts.by_ref().take(LOAD_BATCH))
                    && !batch.is_empty()
                    && sender.send(batch).is_ok()
                {}
            });
            batches
                .into_iter()
                .flatten()
                .try_for_each(|host| host.map(|host| self.index_host(host)))
        })?;
        self.revoked = state.all(REVOKED).collect::<Result<_, _>>()?;
        self.revoked.values().for_each(|name| self.inventory.note_revoked(name));
        state.all(GROUPS).try_for_each(|group| {
            group.map(|group| _ = self.inventory.groups.insert(group.name, group.hosts))
        })
    }

    /// How many hosts there are, how many are online, and how many jobs are running.
    pub(super) fn counts(&self, caller: &Caller) -> (usize, usize, usize) {
        let records =
            self.jobs.values().map(|it| &it.record).chain(self.flows.values().map(|it| &it.record));
        let jobs = records.filter(|it| it.step_of.is_none() && caller.owns(&it.user)).count();
        match self.scope(caller).visible() {
            Some(seen) => {
                (seen.len(), seen.iter().filter(|&&it| self.tree.is_online(it)).count(), jobs)
            }
            None => (self.hosts.len(), self.tree.online_count(), jobs),
        }
    }

    pub(crate) fn search_hosts(
        &self,
        caller: &Caller,
        search: &HostSearch,
    ) -> Result<Page<HostInfo>, Failure> {
        let after = search.after.as_ref().map(|after| after.parse().map(HostId)).transpose();
        let after =
            after.map_err(|_| Failure::Invalid("after must be an earlier page's next".into()))?;
        let limit = search.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
        let (scope, text) =
            (self.scope(caller), search.search.as_ref().map(|it| it.to_ascii_lowercase()));
        let is_found = |id: &HostId| {
            search.online.is_none_or(|it| it == self.tree.is_online(*id))
                && text.as_ref().is_none_or(|text| {
                    self.inventory.get(*id).is_some_and(|host| has_text(host, text))
                })
        };
        let (mut ids, limit) = match &search.selection {
            // Each request would pick anew, so a pick is never split into pages.
            Some(selection) => {
                (self.select_for((caller, &scope), selection)?, selection.pick.unwrap_or(limit))
            }
            None => {
                let rest = self
                    .hosts
                    .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
                let is_seen =
                    |id: &HostId| scope.visible().is_none_or(|visible| visible.contains(id));
                (
                    rest.map(|(&id, _)| id)
                        .filter(is_seen)
                        .filter(is_found)
                        .take(limit + 1)
                        .collect(),
                    limit,
                )
            }
        };
        ids.retain(|id| Some(*id) > after && is_found(id));
        let next = (ids.len() > limit).then(|| ids[limit - 1].to_string());
        Ok(Page {
            items: ids.into_iter().take(limit).filter_map(|id| self.describe_host(id)).collect(),
            next,
        })
    }

    pub(super) fn label(&mut self, request: LabelRequest) -> Result<Affected, Failure> {
        check_labels(&request.labels)?;
        let ids = self.select(&Selection { hosts: vec![request.hosts], ..Selection::default() })?;
        for id in &ids {
            let mut host = self.hosts.remove(id).expect("the inventory lists only recorded hosts");
            host.labels.extend(request.labels.clone());
            host.labels.retain(|_, value| !value.is_empty());
            self.save_host(host);
        }
        Ok(Affected { hosts: ids.len() })
    }

    /// Any but an admin gets the hosts that they can see, and not the set as it was written.
    pub(crate) fn groups(&self, caller: &Caller) -> Vec<Group> {
        let (groups, scope) = (self.inventory.groups.clone().into_iter(), self.scope(caller));
        let show = |(name, hosts): (String, String)| {
            if scope.visible().is_none() {
                return Some(Group { name, hosts });
            }
            let selection = Selection { hosts: vec![hosts], ..Selection::default() };
            Some(Group {
                name,
                hosts: self.fold(self.select_for((caller, &scope), &selection).ok()?)?,
            })
        };
        groups.filter_map(show).collect()
    }

    pub(super) fn set_group(&mut self, group: Group) -> Result<Affected, Failure> {
        check_name("group name", &group.name).map_err(Failure::Invalid)?;
        group.hosts.parse::<HostSet>().map_err(|error| Failure::Invalid(error.to_string()))?;
        // It is tried in place, which is what shows a group that contains itself.
        let old = self.inventory.groups.insert(group.name.clone(), group.hosts.clone());
        let selection =
            Selection { hosts: vec![format!("@{}", group.name)], ..Selection::default() };
        let hosts = match self.resolve(None, &selection, &StepSets::new()) {
            Ok(hosts) => hosts.len(),
            Err(SelectError::Empty) => 0,
            Err(error) => {
                self.inventory.groups.remove(&group.name);
                self.inventory.groups.extend(old.map(|old| (group.name, old)));
                return Err(Failure::Invalid(error.to_string()));
            }
        };
        self.staged.push(GROUPS.put(blake3::hash(group.name.as_bytes()), &group));
        Ok(Affected { hosts })
    }

    pub(super) fn remove_group(&mut self, name: String) -> Result<Group, Failure> {
        let missing = || Failure::NotFound(format!("there is no group named {name}"));
        let hosts = self.inventory.groups.remove(&name).ok_or_else(missing)?;
        self.staged.push(GROUPS.delete(blake3::hash(name.as_bytes())));
        Ok(Group { name, hosts })
    }

    pub(crate) fn host_named(&self, name: &str) -> Option<HostId> {
        self.inventory.named(name)
    }

    /// For what only an admin can ask.
    pub(super) fn select(&self, selection: &Selection) -> Result<Vec<HostId>, Failure> {
        self.resolve(None, selection, &StepSets::new())
            .map_err(|error| Failure::Invalid(error.to_string()))
    }

    pub(crate) fn select_for(
        &self,
        viewer: Viewer,
        selection: &Selection,
    ) -> Result<Vec<HostId>, Failure> {
        self.select_with(viewer, selection, &StepSets::new())
    }

    /// A selection that names earlier steps may come to no hosts.
    pub(super) fn select_with(
        &self,
        viewer: Viewer,
        selection: &Selection,
        steps: &StepSets,
    ) -> Result<Vec<HostId>, Failure> {
        if viewer.1.visible().is_some_and(BTreeSet::is_empty) {
            return Err(Failure::Forbidden(format!(
                "{} has no rights on any host",
                viewer.0.name()
            )));
        }
        let chosen = match self.resolve(Some(viewer), selection, steps) {
            Err(SelectError::Empty) if !steps.is_empty() => Ok(Vec::new()),
            chosen => chosen,
        };
        let hidden = |hosts: &BTreeSet<HostId>| {
            viewer.1.visible().is_some_and(|seen| {
                hosts.iter().any(|it| !seen.contains(it) && self.hosts.contains_key(it))
            })
        };
        // They would else drop out without a word.
        if steps.values().any(hidden) {
            return Err(Failure::Forbidden(format!(
                "{} has lost the rights to hosts of an earlier step",
                viewer.0.name()
            )));
        }
        chosen.map_err(|error| match error {
            SelectError::UnknownHosts { ref names, .. }
                if self.resolve(None, selection, steps).is_ok() =>
            {
                Failure::Invalid(error.to_string()).veiling(format!("no rights on {names}"))
            }
            error => Failure::Invalid(error.to_string()),
        })
    }

    pub(super) fn host_name(&self, id: HostId) -> &str {
        let name = self.hosts.get(&id).map(|host| &host.name).or_else(|| self.revoked.get(&id));
        name.map_or("an unknown host", String::as_str)
    }

    /// The hosts as one set, if there are any.
    pub(super) fn fold(&self, hosts: impl IntoIterator<Item = HostId>) -> Option<String> {
        let set = covey_hosts::fold(hosts.into_iter().map(|host| self.host_name(host)));
        (!set.is_empty()).then_some(set)
    }

    pub(super) fn handle_hello(&mut self, id: HostId, parent: HostId, key: Key, hello: Hello) {
        let (name, seat, secret) = match self.check_hello(id, parent, key, &hello) {
            Ok(Some(checked)) => checked,
            Ok(None) => return,
            Err(words) => return self.tree.turn_away(id, parent, &words),
        };
        let has_way = self.tree.admit(id, parent);
        self.handle_notices();
        if !has_way {
            return;
        }
        tracing::info!("{name} is online");
        let Hello { contact, facts, jobs, place, dialled, edition, .. } = hello;
        let mut member = Member {
            name,
            key,
            address: contact.address.clone(),
            zone: seat.zone,
            rack: None,
            place,
            since_ms: steady_ms(),
            edition,
            secrets: Secrets::new(secret),
        };
        member.set_rack(self.hosts[&id].labels.get(RACK).map(String::as_str));
        self.tree.seat(id, member);
        self.offline_since.remove(&id);
        // Rounded down, so that hosts which come together share one message.
        self.tree.send(id, Down::Welcome { now_ms: steady_ms() / 100 * 100 });
        self.handle_facts(id, contact, facts);
        self.brief_host(id);
        self.prompt_renewal(&[id], self.hosts.len());
        self.note_way_in(parent, dialled);
        self.handle_online(id, &jobs);
    }

    /// Gives the host's name, seat and secret, or else what to tell it.
    fn check_hello(
        &mut self,
        id: HostId,
        parent: HostId,
        key: Key,
        hello: &Hello,
    ) -> Result<Option<(String, Seat, HostSecret)>, Vec<Down>> {
        let refusal = |reason: String| vec![Down::Refused { reason }];
        // Just after a change it may be a former relay, whose hosts must still hear where to go.
        if parent != MASTER && !self.seat_of(parent).is_relay && self.zones.settle_at.is_none() {
            return Err(Vec::new());
        }
        if self.revoked.contains_key(&id) {
            return Err(vec![super::identities::revoked()]);
        }
        let stranger =
            || refusal("it is not enrolled here; enrol it again with an empty data folder".into());
        self.hosts.get(&id).filter(|host| host.key == key).ok_or_else(stranger)?;
        let Some(secret) = self.check_holder(id, parent, hello)? else { return Ok(None) };
        let host = &self.hosts[&id];
        check_claims(&hello.contact, &hello.facts).map_err(refusal)?;
        let (name, seat) =
            (host.name.clone(), self.zones.topology.seat(&host.name, &ips_of(&hello.contact)));
        if self.may_hang_from(seat, parent) {
            return Ok(Some((name, seat, secret)));
        }
        // Its parent may have to dial it, and its zone may follow from its addresses.
        if parent == MASTER && !self.tree.is_online(id) {
            self.handle_facts(id, hello.contact.clone(), hello.facts.clone());
        }
        Err(match self.place_for(seat) {
            Some(place) if place.digest != hello.place => {
                vec![secret.vouch_down(&Down::Place(place.clone()))]
            }
            place => refusal(format!(
                "it is in the zone {}, and must come through its relays",
                place.map_or(ROOT_ZONE, |place| &place.zone)
            )),
        })
    }

    /// A relay with a leg in two networks is dialled by its zone's swarms where its hosts reach it.
    fn note_way_in(&mut self, relay: HostId, dialled: Option<String>) {
        let Some(address) =
            dialled.filter(|it| self.tree.member(relay).is_some_and(|known| known.address != *it))
        else {
            return;
        };
        let mut relays = self.zones.topology.zones()[self.seat_of(relay).zone].relays.iter();
        let declared = relays.find(|it| it.name.eq_ignore_ascii_case(self.host_name(relay)));
        if declared.is_some_and(|it| self.addresses_of(it).contains(&address))
            && let Some(member) = self.tree.member(relay)
        {
            member.address = address;
        }
    }

    pub(super) fn handle_facts(
        &mut self,
        id: HostId,
        contact: Contact,
        mut facts: BTreeMap<String, String>,
    ) {
        if let Err(reason) = check_claims(&contact, &facts) {
            let parent = self.tree.roster().parent(id).unwrap_or(MASTER);
            return self.tree.turn_away(id, parent, &[Down::Refused { reason }]);
        }
        if self.hosts.get(&id).is_some_and(|host| host.contact.as_ref() != Some(&contact)) {
            let host = self.hosts.remove(&id).expect("it was just found");
            self.save_host(HostRecord { contact: Some(contact), ..host });
            self.brief_host(id);
        }
        if let Some(Ok(clock_ms)) = facts.remove("clock_ms").map(|text| text.parse::<i64>()) {
            let skew = clock_ms.saturating_sub(unix_ms() as i64) / 1000;
            facts.insert("clock_skew_seconds".into(), skew.to_string());
        }
        self.note_disk(id, &facts);
        self.inventory.set_facts(id, facts);
    }

    pub(super) fn save_host(&mut self, host: HostRecord) {
        self.staged.push(HOSTS.put(host.id, &host));
        self.index_host(host);
    }

    fn index_host(&mut self, host: HostRecord) {
        let ips = host.contact.as_ref().map(ips_of).unwrap_or_default();
        let facts =
            self.inventory.get(host.id).map(|known| known.facts.clone()).unwrap_or_default();
        let (name, labels) = (host.name.clone(), host.labels.clone());
        let seat = self.zones.topology.seat(&name, &ips);
        let zone = self.zones.topology.zones()[seat.zone].name.clone();
        self.zones.is_stale |= seat.is_relay;
        self.inventory.insert(host.id, Host { name, ips, zone, labels, facts });
        if let Some(member) = self.tree.member(host.id) {
            member.zone = seat.zone;
            member.set_rack(host.labels.get(RACK).map(String::as_str));
        }
        self.hosts.insert(host.id, host);
    }

    fn describe_host(&self, id: HostId) -> Option<HostInfo> {
        let Host { name, ips, zone, labels, facts } = self.inventory.get(id)?.clone();
        let version = self.hosts.get(&id)?.contact.as_ref().map(|contact| contact.version.clone());
        let (ip, online) = (ips.first().map(ToString::to_string), self.tree.is_online(id));
        Some(HostInfo { host: name, ip, zone, online, version, labels, facts })
    }

    fn resolve(
        &self,
        viewer: Option<Viewer>,
        selection: &Selection,
        steps: &StepSets,
    ) -> Result<Vec<HostId>, SelectError> {
        let history = |past: Past, status: &str| match past {
            Past::Job(job) => self
                .hosts_of_job(viewer.map(|it| it.0), job, status)
                .map_err(|error| format!("{error:#}")),
            Past::Step(label) => {
                let hosts = steps
                    .get(&(label.into(), status.into()))
                    .ok_or("@step: has a meaning only in a flow")?;
                Ok(hosts.iter().copied().filter(|it| self.hosts.contains_key(it)).collect())
            }
        };
        self.inventory.select_among(
            viewer.and_then(|it| it.1.visible()),
            selection,
            &history,
            random_u64(),
        )
    }

    fn hosts_of_job(
        &self,
        caller: Option<&Caller>,
        job: &str,
        status: &str,
    ) -> anyhow::Result<BTreeSet<HostId>> {
        let job: JobId = job.parse().map_err(anyhow::Error::msg)?;
        let is_seen = |record: &JobRecord| caller.is_none_or(|caller| caller.owns(&record.user));
        let record = self
            .state
            .get(JOBS, job)?
            .filter(is_seen)
            .ok_or_else(|| anyhow::anyhow!("there is no job {job}"))?;
        anyhow::ensure!(
            record.kind != JobKind::Flow,
            "{job} is a flow; name the job of one of its steps, which `covey job show --json` gives"
        );
        let mut hosts = BTreeSet::new();
        if status == "started" {
            for wave in self.state.rows_of(WAVES, job, HostId(0)) {
                hosts.extend(wave?.hosts.into_iter().filter(|it| self.hosts.contains_key(it)));
            }
            return Ok(hosts);
        }
        let statuses = Status::ALL.map(|status| status.to_string());
        anyhow::ensure!(
            statuses.iter().any(|known| known == status),
            "`{status}` is not a status; there are {} and started",
            statuses.join(", ")
        );
        for record in self.state.rows_of(RESULTS, job, 0) {
            let record = record?;
            let fits = record.result.outcome.status.to_string() == status;
            hosts.extend(Some(record.id).filter(|it| fits && self.hosts.contains_key(it)));
        }
        Ok(hosts)
    }
}

/// `text` is in small letters.
fn has_text(Host { name, ips, .. }: &Host, text: &str) -> bool {
    let is_in_name = text.is_empty()
        || name.as_bytes().windows(text.len()).any(|it| it.eq_ignore_ascii_case(text.as_bytes()));
    is_in_name
        || (text.contains(['.', ':']) && ips.iter().any(|ip| ip.to_string().starts_with(text)))
}

pub(super) fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Failure> {
    for (key, value) in labels {
        check_name("label key", key).map_err(Failure::Invalid)?;
        if matches!(key.as_str(), "zone" | "job" | "step") {
            return Err(Failure::Invalid(format!(
                "`{key}` cannot be a label: @{key}: has its own meaning in a set"
            )));
        }
        if !Hello::is_plain(value) {
            return Err(Failure::Invalid(format!(
                "the label {key} must be at most {} bytes, with no control characters",
                Hello::MAX_TEXT_BYTES
            )));
        }
    }
    Ok(())
}

pub(super) fn ips_of(contact: &Contact) -> Vec<IpAddr> {
    contact.ips.iter().filter_map(|ip| ip.parse().ok()).collect()
}

/// What a host says of itself is kept and shown, so it must be small and be text.
fn check_claims(contact: &Contact, facts: &BTreeMap<String, String>) -> Result<(), String> {
    covey_link::with_port(&contact.address, 0)?;
    let mut texts = facts
        .keys()
        .chain(facts.values())
        .chain(&contact.ips)
        .chain([&contact.version, &contact.address]);
    let small = facts.len() <= MAX_FACTS && contact.ips.len() <= Contact::MAX_IPS;
    (small && texts.all(|text| Hello::is_plain(text)))
        .then_some(())
        .ok_or_else(|| "its facts are too large, or are not text".into())
}
