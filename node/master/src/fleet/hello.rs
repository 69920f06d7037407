//! A host that comes online: whether its hello is its own, where it may link, and what it says of itself.

use std::collections::BTreeMap;

use covey_base::{steady_ms, unix_ms};
use covey_hosts::ROOT_ZONE;
use covey_relay::Member;
use covey_tree::CloneVerdict;
use covey_tree::topology::TreePosition;
use covey_types::{HostId, Key};
use covey_wire::tree::MASTER;
use covey_wire::{Contact, Down, Hello, HostSecret, HostSecrets};

use super::Fleet;
use super::hosts::{RACK, ips_of};
use crate::store::HostRecord;

const MAX_FACTS: usize = 64;
const COPY: &str = "a second machine holds this host's key, and has been refused; enrol it afresh";

impl Fleet {
    pub(super) fn handle_hello(&mut self, id: HostId, parent: HostId, key: Key, hello: Hello) {
        let (name, seat, secret) = match self.check_hello(id, parent, key, &hello) {
            Ok(Some(checked)) => checked,
            Ok(None) => return,
            Err(words) => return self.tree.refuse(id, parent, &words),
        };
        let has_way = self.tree.admit(id, parent);
        self.handle_notices();
        if !has_way {
            return;
        }
        tracing::info!("{name} is online");
        let Hello { contact, facts, jobs, uplink_digest: place, dialled, generation, .. } = hello;
        let mut member = Member {
            name,
            key,
            address: contact.address.clone(),
            zone: seat.zone,
            rack: None,
            place,
            since_ms: steady_ms(),
            generation,
            secrets: HostSecrets::new(secret),
        };
        member.set_rack(self.hosts[&id].labels.get(RACK).map(String::as_str));
        self.tree.seat(id, member);
        self.offline_since.remove(&id);
        // Rounded down, so that hosts which come together share one message.
        self.tree.send(id, Down::Welcome { now_ms: steady_ms() / 100 * 100 });
        self.handle_facts(id, contact, facts);
        self.store_lasting_facts(id);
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
    ) -> Result<Option<(String, TreePosition, HostSecret)>, Vec<Down>> {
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
            Some(place) if place.digest != hello.uplink_digest => {
                vec![secret.authenticate_down(&Down::UplinkConfig(place.clone()))]
            }
            place => refusal(format!(
                "it is in the zone {}, and must come through its relays",
                place.map_or(ROOT_ZONE, |place| &place.zone)
            )),
        })
    }

    /// The error is what to tell it before its link is ended. Without a secret, it has been asked for more.
    fn check_holder(
        &mut self,
        host: HostId,
        parent: HostId,
        hello: &Hello,
    ) -> Result<Option<HostSecret>, Vec<Down>> {
        let secret =
            self.secret_of(host, hello.generation).ok_or(vec![Down::Renew { within_ms: 0 }])?;
        if !secret.verify_hello(parent, hello) {
            self.handle_forgery(host, parent);
            return Err(Vec::new());
        }
        match self.holders.entry(host).or_default().judge(hello.incarnation, super::random_u64) {
            CloneVerdict::Prove(nonce) => {
                self.tree.answer(
                    host,
                    parent,
                    &secret.authenticate_down(&Down::Challenge { nonce }),
                );
                return Ok(None);
            }
            CloneVerdict::Admit => {}
            CloneVerdict::AdmitOverCopy => self.raise_alarm(host, None, COPY),
            CloneVerdict::Stale => return Err(Vec::new()),
            CloneVerdict::Copy => {
                self.raise_alarm(
                    host,
                    None,
                    &format!("{COPY}: it is at {}", hello.contact.address),
                );
                return Err(vec![
                    secret.authenticate_down(&Down::Fence { incarnation: hello.incarnation }),
                ]);
            }
        }
        Ok(Some(secret))
    }

    /// Any relay on the way may be the one, so it is told of the nearest.
    pub(super) fn handle_forgery(&mut self, host: HostId, parent: HostId) {
        let reason =
            format!("passed on a message that {} has not vouched for", self.host_name(host));
        self.raise_alarm(if parent == MASTER { host } else { parent }, None, &reason);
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
            let parent = self.tree.routing_table().parent(id).unwrap_or(MASTER);
            return self.tree.refuse(id, parent, &[Down::Refused { reason }]);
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
}

/// What a host says of itself is kept and shown, so it must be small and be text.
fn check_claims(contact: &Contact, facts: &BTreeMap<String, String>) -> Result<(), String> {
    covey_hosts::with_port(&contact.address, 0).map_err(|error| error.to_string())?;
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
