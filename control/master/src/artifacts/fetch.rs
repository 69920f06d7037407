//! One artifact's swarm, which lasts while any store wants the artifact, whichever jobs have made them want it.
//!
//! Hosts download from each other, and from the hosts of their zone that hold it. One holder is the source, for the zones
//! that have none. A follower downloads from the leader, and the leader from whoever has it.

use std::collections::{BTreeMap, BTreeSet};

use covey_spec::ArtifactContent;
use covey_types::{HostId, MonoTime};
use covey_wire::tree::MASTER;
use covey_wire::{FromEndpoint, Peer, Ticket, ToEndpoint, ToStore};

use super::stores::{self, Stores};
use crate::config::Statement;
use crate::context::{Context, RECONNECT_MS, Timer};
use crate::hosts::{Hosts, Routes};
use crate::store::{ArtifactRecord, StoreId};
use crate::swarm::{Swarm, SwarmMessage, SwarmNotice};

/// Hosts that ask within this time join together, which gives a more even swarm.
const JOIN_WITHIN_MS: u64 = 10;
const CHECK_EVERY_MS: u64 = 500;
/// Holders may still be finding a new leader.
const WAIT_FOR_HOLDER_MS: u64 = RECONNECT_MS + 5000;
/// How many of a zone's holders join the swarm.
const HOLDERS_PER_ZONE: usize = 16;
/// How many hosts the leader downloads from.
const UPLOADERS_OF_LEADER: usize = 3;

pub(super) struct Fetch {
    content: ArtifactContent,
    /// `NAME:VERSION`, for messages.
    reference: String,
    swarm: Swarm,
    wanting: BTreeSet<HostId>,
    /// Those of `wanting` that have yet to join the swarm.
    joining: BTreeSet<HostId>,
    /// The masters that want it, each with whether it has been given uploaders.
    masters: BTreeMap<u32, bool>,
    /// The zones whose holders have joined, and those holders.
    zones_with_holders: BTreeSet<usize>,
    joined_holders: BTreeSet<HostId>,
    /// [`MASTER`] stands for the leader.
    source: Option<HostId>,
    last_had_holder: MonoTime,
}

#[derive(Clone, Copy)]
pub(super) struct FetchView<'a> {
    pub(super) hosts: &'a Hosts,
    pub(super) stores: &'a Stores,
}

impl<'a> FetchView<'a> {
    fn routes(self) -> Routes<'a> {
        Routes(self.hosts)
    }
}

impl Fetch {
    pub(super) fn new(cx: &Context, record: &ArtifactRecord) -> Self {
        Self {
            content: record.sealed.content.clone(),
            reference: if record.is_upload() {
                "it".into()
            } else {
                format!("{}:{}", record.name, record.version)
            },
            swarm: Swarm::of_artifact(&record.sealed.content),
            wanting: BTreeSet::new(),
            joining: BTreeSet::new(),
            masters: BTreeMap::new(),
            zones_with_holders: BTreeSet::new(),
            joined_holders: BTreeSet::new(),
            source: None,
            last_had_holder: cx.now.steady,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.wanting.is_empty() && self.masters.is_empty()
    }

    pub(super) fn handle_want(&mut self, cx: &mut Context, view: FetchView, from: StoreId) {
        self.handle_gone(cx, view, from);
        match from {
            StoreId::Host(host) => {
                self.wanting.insert(host);
                self.joining.insert(host);
            }
            StoreId::Master(number) => _ = self.masters.insert(number, false),
        }
        cx.wake_within(Timer::Fetch(self.content.id), JOIN_WITHIN_MS);
    }

    pub(super) fn handle_held(&mut self, cx: &mut Context, view: FetchView, from: StoreId) {
        match from {
            StoreId::Host(host) if self.wanting.remove(&host) => {
                self.joining.remove(&host);
                self.swarm.join(cx, view.routes(), &[host], true);
                return;
            }
            // This holder may be the first of its zone.
            StoreId::Host(host) => {
                _ = self.zones_with_holders.remove(&view.hosts.position(host).zone)
            }
            StoreId::Master(number) => _ = self.masters.remove(&number),
        }
        cx.wake_within(Timer::Fetch(self.content.id), JOIN_WITHIN_MS);
    }

    /// A store neither holds the artifact nor wants it.
    pub(super) fn handle_gone(&mut self, cx: &mut Context, view: FetchView, from: StoreId) {
        self.source.take_if(|&mut source| store_of(cx, source) == from);
        match from {
            StoreId::Host(host) => {
                self.wanting.remove(&host);
                self.joining.remove(&host);
                if self.joined_holders.remove(&host) {
                    self.zones_with_holders.remove(&view.hosts.position(host).zone);
                }
                self.swarm.leave(cx, view.routes(), host);
            }
            StoreId::Master(number) => _ = self.masters.remove(&number),
        }
    }

    pub(super) fn handle_offline(&mut self, cx: &mut Context, view: FetchView, store: StoreId) {
        if let StoreId::Host(host) = store {
            self.swarm.handle_offline(cx, view.routes(), host);
        }
        self.handle_gone(cx, view, store);
    }

    /// A store that has reported has forgotten its orders.
    pub(super) fn handle_restarted(&mut self, cx: &mut Context, view: FetchView, store: StoreId) {
        if let Some(source) = self.source.filter(|&source| store_of(cx, source) == store) {
            self.swarm.attach_source(cx, view.routes(), source);
        }
    }

    pub(super) fn handle_swarm(
        &mut self,
        cx: &mut Context,
        view: FetchView,
        from: StoreId,
        message: SwarmMessage,
    ) {
        match from {
            StoreId::Host(host) => self.swarm.handle_message(cx, view.routes(), host, message),
            StoreId::Master(number) => {
                _ = self.masters.entry(number).and_modify(|has_uploaders| *has_uploaders = false)
            }
        }
    }

    pub(super) fn handle_source(
        &mut self,
        cx: &mut Context,
        view: FetchView,
        from: StoreId,
        message: FromEndpoint,
    ) {
        if self.source.is_none_or(|source| store_of(cx, source) != from) {
            return;
        }
        if let FromEndpoint::Failed { .. } = message {
            self.order_source(cx, view, ToEndpoint::Stop);
            self.source = None;
        } else {
            self.swarm.handle_source(cx, view.routes(), message);
        }
    }

    pub(super) fn ban(&mut self, cx: &mut Context, view: FetchView, host: HostId) {
        self.swarm.ban(cx, view.routes(), host);
    }

    pub(super) fn regroup(&mut self, cx: &mut Context, view: FetchView) {
        self.zones_with_holders.clear();
        self.swarm.regroup(cx, view.routes());
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context, view: FetchView) {
        let id = self.content.id;
        cx.wake_within(Timer::Fetch(id), CHECK_EVERY_MS);
        if view.stores.holders(id).next().is_some() {
            self.last_had_holder = cx.now.steady;
        } else if cx.now.steady.ms_since(self.last_had_holder) > WAIT_FOR_HOLDER_MS {
            let error =
                format!("no keeper or host that is online has a copy of {}", self.reference);
            return self.refuse_all(cx, view, &error);
        }
        if !self.wanting.is_empty() {
            self.choose_source(cx, view);
            self.add_holders(cx, view);
            self.swarm.join(
                cx,
                view.routes(),
                &Vec::from_iter(std::mem::take(&mut self.joining)),
                false,
            );
            self.swarm.tick(cx, view.routes());
        }
        for number in Vec::from_iter(
            self.masters
                .iter()
                .filter(|(_, has_uploaders)| !**has_uploaders)
                .map(|(&number, _)| number),
        ) {
            self.introduce_master(cx, view, number);
        }
    }

    pub(super) fn refuse_all(&mut self, cx: &mut Context, view: FetchView, error: &str) {
        let hosts = self.wanting.iter().map(|&host| StoreId::Host(host));
        for store in
            Vec::from_iter(hosts.chain(self.masters.keys().map(|&number| StoreId::Master(number))))
        {
            self.refuse(cx, view, store, error.into());
        }
    }

    pub(super) fn carry_out_notices(&mut self, cx: &mut Context, view: FetchView) {
        while let Some(notice) = self.swarm.poll_notice() {
            match notice {
                SwarmNotice::ForSource(order) => self.order_source(cx, view, order),
                SwarmNotice::CutOff { host, error } => {
                    let error = format!(
                        "no peer has the pieces, and the artifact's source cannot reach this host: {error}"
                    );
                    self.refuse(cx, view, StoreId::Host(host), error);
                }
            }
        }
    }

    pub(super) fn close(self, cx: &mut Context, view: FetchView) {
        self.order_source(cx, view, ToEndpoint::Stop);
        self.swarm.close(cx, view.routes());
    }

    fn refuse(&mut self, cx: &mut Context, view: FetchView, store: StoreId, error: String) {
        stores::send(cx, store, ToStore::Refuse { id: self.content.id, error });
        self.handle_gone(cx, view, store);
    }

    fn order_source(&self, cx: &mut Context, view: FetchView, order: ToEndpoint) {
        let Some(source) = self.source else { return };
        let key = if source == MASTER {
            Some(cx.config.key)
        } else {
            view.hosts.registry.get(source).map(|it| it.key)
        };
        if let Some(ticket) = key.and_then(|key| self.swarm.ticket_for_source(cx, key)) {
            stores::send(
                cx,
                store_of(cx, source),
                ToStore::Supply { id: self.content.id, ticket, order },
            );
        }
    }

    /// The source is in a zone that wants the artifact if it can be, and is otherwise a keeper or the leader.
    fn choose_source(&mut self, cx: &mut Context, view: FetchView) {
        if self.source.is_some() {
            return;
        }
        let zones = self.wanting_zones(view);
        let (leader, salt) = (StoreId::Master(cx.config.number), cx.random() as u32);
        let candidates = view.stores.holders(self.content.id).filter_map(|store| match store {
            StoreId::Host(host) => Some((host, store)),
            StoreId::Master(_) => (store == leader).then_some((MASTER, store)),
        });
        let rank = |&(host, store): &(HostId, StoreId)| {
            let is_near = host != MASTER && zones.contains(&view.hosts.position(host).zone);
            (is_near, host != MASTER && view.stores.is_keeper(store), host == MASTER, host.0 ^ salt)
        };
        self.source = candidates.max_by_key(rank).map(|(host, _)| host);
        match self.source {
            Some(source) => self.swarm.attach_source(cx, view.routes(), source),
            None => self.bring_to_leader(cx, view),
        }
    }

    /// A keeper joins only in a zone with no other holder, and where it is not the source.
    fn add_holders(&mut self, cx: &mut Context, view: FetchView) {
        let new_zones = &self.wanting_zones(view) - &self.zones_with_holders;
        if new_zones.is_empty() {
            return;
        }
        let mut by_zone = BTreeMap::<usize, [Vec<HostId>; 2]>::new();
        for store in view.stores.holders(self.content.id) {
            if let StoreId::Host(host) = store
                && let Some(zone) =
                    view.routes().zone_of(host).filter(|zone| new_zones.contains(zone))
            {
                by_zone.entry(zone).or_default()[usize::from(view.stores.is_keeper(store))]
                    .push(host);
            }
        }
        for [others, mut keepers] in by_zone.into_values() {
            if keepers.iter().any(|&keeper| Some(keeper) == self.source) {
                keepers.clear();
            }
            let mut chosen = if others.is_empty() { keepers } else { others };
            covey_hosts::pick(&mut chosen, HOLDERS_PER_ZONE, cx.random());
            self.swarm.join(cx, view.routes(), &chosen, true);
            self.joined_holders.extend(chosen);
        }
        self.zones_with_holders.extend(new_zones);
    }

    fn wanting_zones(&self, view: FetchView) -> BTreeSet<usize> {
        self.wanting.iter().map(|&host| view.hosts.position(host).zone).collect()
    }

    fn bring_to_leader(&self, cx: &mut Context, view: FetchView) {
        if !self.masters.contains_key(&cx.config.number)
            && view.stores.holders(self.content.id).next().is_some()
        {
            stores::send(
                cx,
                StoreId::Master(cx.config.number),
                ToStore::Cache { content: self.content.clone() },
            );
        }
    }

    fn introduce_master(&mut self, cx: &mut Context, view: FetchView, number: u32) {
        let (id, leader) = (self.content.id, cx.config.number);
        let master = |number| {
            let record = view.stores.master(number)?;
            Some(Peer {
                id: MASTER,
                name: record.name.clone(),
                address: record.contact.join.clone(),
                route: None,
            })
        };
        let uploaders = if number == leader {
            let mut holders = Vec::from_iter(view.stores.holders(id));
            let first = cx.random() as usize % holders.len().max(1);
            holders.rotate_left(first);
            let peers = holders.into_iter().filter_map(|store| match store {
                StoreId::Master(other) => master(other),
                StoreId::Host(host) => view.routes().peer(cx, MASTER, host),
            });
            // Masters share one number on payload links, so only one can be an uploader at a time.
            let by_id =
                BTreeMap::from_iter(peers.take(UPLOADERS_OF_LEADER).map(|peer| (peer.id, peer)));
            by_id.into_values().collect()
        } else if view.stores.holds(id, StoreId::Master(leader)) {
            Vec::from_iter(master(leader))
        } else {
            return self.bring_to_leader(cx, view);
        };
        if let Some(record) = view.stores.master(number).filter(|_| !uploaders.is_empty()) {
            let ticket =
                cx.signer.sign(Statement::Ticket(&Ticket::new(cx.now.wall, id, record.key)));
            stores::send(cx, StoreId::Master(number), ToStore::Uploaders { id, ticket, uploaders });
            self.masters.insert(number, true);
        }
    }
}

fn store_of(cx: &Context, source: HostId) -> StoreId {
    if source == MASTER { StoreId::Master(cx.config.number) } else { StoreId::Host(source) }
}
