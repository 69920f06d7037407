//! A host that comes online: whether its hello is its own, and whether it may link where it has.

use covey_hosts::ROOT_ZONE;
use covey_tree::CloneVerdict;
use covey_types::{HostId, Key};
use covey_wire::tree::MASTER;
use covey_wire::{Down, Hello, HostSecret, HostSecrets};

use super::facts::record_facts;
use super::offline::handle_offline;
use super::{certificates, security};
use crate::context::Context;
use crate::hosts::{Session, check_claims};
use crate::store::StoreId;
use crate::subsystems::Subsystems;

pub(super) const REVOKED: &str = "it has been revoked; enrol it again with an empty data folder";
const NOT_ENROLLED: &str = "it is not enrolled here; enrol it again with an empty data folder";
const COPY: &str = "a second machine holds this host's key, and has been refused; enrol it afresh";

/// Why a hello does not bring its host online.
enum NotAdmitted {
    /// The link ends, after this message if there is one.
    Refused(Option<Box<Down>>),
    /// The host has been asked to prove that it is live, and will say hello again.
    Challenged,
}

impl NotAdmitted {
    fn with(message: Down) -> Self {
        Self::Refused(Some(message.into()))
    }

    fn because(reason: impl Into<String>) -> Self {
        Self::with(Down::Refused { reason: reason.into() })
    }
}

pub(super) fn handle_hello(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    parent: HostId,
    key: Key,
    hello: Hello,
) {
    let checked = authenticate(state, cx, host, parent, key, &hello)
        .and_then(|secret| check_link(state, cx, host, parent, &hello, secret).map(|()| secret));
    let secret = match checked {
        Ok(secret) => secret,
        Err(NotAdmitted::Challenged) => return,
        Err(NotAdmitted::Refused(message)) => {
            return state.hosts.network.refuse(cx, host, parent, message.map(|it| *it).as_slice());
        }
    };

    let (ended, is_admitted) = state.hosts.network.admit(cx, host, parent);
    ended.into_iter().for_each(|offline| handle_offline(state, cx, offline));
    if !is_admitted {
        return;
    }
    tracing::info!("{} is online", state.hosts.name(host));
    let Hello {
        contact,
        facts,
        jobs,
        uplink_digest,
        dialled,
        generation,
        capabilities,
        incarnation,
        ..
    } = hello;
    let session = Session {
        address: contact.address.clone(),
        since: cx.now.steady,
        generation,
        secrets: HostSecrets::new(secret),
        capabilities: capabilities.only_known(),
        incarnation,
    };
    state.hosts.network.begin_session(cx, host, session);
    state.tree_config.handle_online(host, uplink_digest);
    // The time is rounded down, so that hosts which come together share one message.
    cx.send(host, Down::Welcome { now_ms: cx.now.steady.as_ms() / 100 * 100 });
    record_facts(state, cx, host, contact, facts);
    state.hosts.registry.store_lasting_facts(cx, host);
    let (tree_config, view) = state.tree();
    tree_config.update_host(cx, view, host);
    // A relay may have addresses in two networks. Its zone's swarms must dial the one that its hosts use.
    if let Some(address) = dialled
        && view.hosts.network.session(parent).is_some_and(|relay| relay.address != address)
        && view.is_address_of(parent, &address)
    {
        state.hosts.network.set_address(parent, address);
    }
    certificates::renew_if_behind(
        cx,
        &state.hosts,
        &state.cluster,
        host,
        state.hosts.registry.len(),
    );
    state.jobs.handle_online(cx, &state.hosts, host, &jobs);
    state.artifacts.handle_online(cx, StoreId::Host(host));
    state.syncs.handle_online(cx, host, &jobs);
    let (workloads, view) = state.workloads();
    workloads.handle_online(cx, view, host);
}

/// Checks that a hello comes from the one machine that should have this host's key, and returns the host's secret.
fn authenticate(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    parent: HostId,
    key: Key,
    hello: &Hello,
) -> Result<HostSecret, NotAdmitted> {
    // Just after a change of the topology, the parent may be a former relay whose hosts must hear where to go.
    if parent != MASTER
        && !state.hosts.position(parent).is_relay
        && !state.tree_config.is_settling()
    {
        return Err(NotAdmitted::Refused(None));
    }
    if state.hosts.registry.is_revoked(host) {
        return Err(NotAdmitted::because(REVOKED));
    }
    if state.hosts.registry.get(host).is_none_or(|record| record.key != key) {
        return Err(NotAdmitted::because(NOT_ENROLLED));
    }
    let Some(secret) = state.cluster.host_secret(host, hello.generation) else {
        return Err(NotAdmitted::with(Down::Renew { within_ms: 0 }));
    };
    if !secret.verify_hello(parent, hello) {
        security::report_forgery(state, cx, host, parent);
        return Err(NotAdmitted::Refused(None));
    }
    match state.hosts.network.judge_incarnation(cx, host, hello.incarnation) {
        CloneVerdict::Admit => Ok(secret),
        CloneVerdict::AdmitOverCopy => {
            security::raise_alarm(state, cx, host, None, COPY);
            Ok(secret)
        }
        CloneVerdict::Prove(nonce) => {
            state.hosts.network.answer_hello(
                host,
                parent,
                &secret.authenticate_down(&Down::Challenge { nonce }),
            );
            Err(NotAdmitted::Challenged)
        }
        CloneVerdict::Stale => Err(NotAdmitted::Refused(None)),
        CloneVerdict::Copy => {
            security::raise_alarm(
                state,
                cx,
                host,
                None,
                &format!("{COPY}: it is at {}", hello.contact.address),
            );
            Err(NotAdmitted::with(
                secret.authenticate_down(&Down::Fence { incarnation: hello.incarnation }),
            ))
        }
    }
}

/// Checks what an authentic hello claims, and that the topology lets its host link to `parent`.
fn check_link(
    state: &mut Subsystems,
    cx: &mut Context,
    host: HostId,
    parent: HostId,
    hello: &Hello,
    secret: HostSecret,
) -> Result<(), NotAdmitted> {
    check_claims(&hello.contact, &hello.facts).map_err(NotAdmitted::because)?;
    let (_, view) = state.tree();
    let position = view.position_with(view.hosts.name(host), &hello.contact);
    if view.may_link(position, parent) {
        return Ok(());
    }
    // The host's proper parent may have to dial it, and its zone may follow from its addresses.
    if parent == MASTER && !state.hosts.is_online(host) {
        record_facts(state, cx, host, hello.contact.clone(), hello.facts.clone());
    }
    let (tree_config, view) = state.tree();
    Err(match tree_config.uplink_for(view, position) {
        Some(uplink) if uplink.digest != hello.uplink_digest => {
            NotAdmitted::with(secret.authenticate_down(&Down::UplinkConfig(uplink.clone())))
        }
        uplink => {
            let zone = uplink.map_or(ROOT_ZONE, |uplink| &uplink.zone);
            NotAdmitted::because(format!(
                "it is in the zone {zone}, and must come through its relays"
            ))
        }
    })
}

#[cfg(test)]
mod tests {
    use covey_wire::Up;

    use super::*;
    use crate::api::{Input, request};
    use crate::testing::{TestFleet, admin, host, key_of};

    fn online(fleet: &mut TestFleet) -> usize {
        fleet.ask(request::CountFleet { caller: admin() }).unwrap().hosts.online
    }

    #[test]
    fn a_hello_needs_the_hosts_key_and_its_secret() {
        let mut fleet = TestFleet::with_hosts(2);
        fleet.disconnect(host(1));
        fleet.take_sent(host(1));

        let message = fleet.hello(host(1));
        fleet.handle(Input::Message { link: host(1), key: key_of(host(2)), message });
        assert_eq!(fleet.take_sent(host(1)), [Down::Refused { reason: NOT_ENROLLED.into() }]);

        let message = fleet.hello(host(2));
        assert!(matches!(message, Up::Hello(_)));
        fleet.handle(Input::Message { link: host(1), key: key_of(host(1)), message });
        assert_eq!(online(&mut fleet), 1);
        assert_eq!(fleet.ask(request::ReadMetrics {}).unwrap().security_events, 1);

        fleet.connect(host(1));
        assert_eq!(online(&mut fleet), 2);
    }

    #[test]
    fn a_new_link_replaces_the_old_and_leaves_the_host_online() {
        let mut fleet = TestFleet::with_hosts(1);
        fleet.connect(host(1));
        assert_eq!(online(&mut fleet), 1);
    }
}
