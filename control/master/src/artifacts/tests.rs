use covey_chunking::{Builder, Item, Meta, Payload};
use covey_report::Outcome;
use covey_spec::{ArtifactContent, ArtifactId};
use covey_types::{CipherKey, HostId, JobId};
use covey_wire::{Down, FromStore, HeldCopy, ToStore, Up};
use serde_json::json;

use crate::api::request::{CountCopies, FinishPut, OfferPut, SetKeepers};
use crate::api::{Copies, PutTarget};
use crate::store::SealedArtifact;
use crate::testing::*;

const KEEPERS: [HostId; 3] = [host(1), host(2), host(3)];

impl TestFleet {
    /// Returns the id of `app:VERSION`, which awaits its copies.
    fn offer(&mut self, version: u8, id: ArtifactId) -> ArtifactId {
        let mut builder = Builder::default();
        builder
            .push(0, b"app", Meta::default(), Item::File { size_bytes: 1, extents: None })
            .unwrap();
        let (payload, _) = Payload::of(builder.finish().unwrap()).unwrap();
        let content = ArtifactContent {
            id,
            family: 1,
            shape: payload.descriptor().clone(),
            signer: [0; 32].into(),
            payload_key: CipherKey::new([0; 32]),
        };
        let sealed = SealedArtifact {
            content,
            blake3: [version; 32].into(),
            size_bytes: 1,
            file_mode: Some(0o644),
            image: None,
        };
        let target = PutTarget::Version { reference: format!("app:{version}"), copies: None };
        self.ask(OfferPut { caller: admin(), target, sealed }).unwrap()
    }

    pub(crate) fn put(&mut self, version: u8) -> ArtifactId {
        self.put_as(version, JobId(version.into()))
    }

    pub(crate) fn put_as(&mut self, version: u8, id: ArtifactId) -> ArtifactId {
        let id = self.offer(version, id);
        self.ask(FinishPut { caller: admin(), id }).unwrap();
        id
    }

    fn store_says(&mut self, host: HostId, message: FromStore) {
        self.say(host, Up::Store { message: message.into() });
    }

    fn take_store_orders(&mut self, host: HostId) -> Vec<ToStore> {
        let order = |down| if let Down::Store { message } = down { Some(*message) } else { None };
        self.take_sent(host).into_iter().filter_map(order).collect()
    }

    /// Returns the keepers that have been sent such an order.
    fn ordered(&mut self, is_it: fn(&ToStore) -> bool) -> Vec<HostId> {
        KEEPERS.into_iter().filter(|&host| self.take_store_orders(host).iter().any(is_it)).collect()
    }

    fn ordered_to_keep(&mut self) -> Vec<HostId> {
        self.ordered(|it| matches!(it, ToStore::Keep { .. }))
    }

    fn keep(&mut self, host: HostId, id: ArtifactId) {
        self.store_says(host, FromStore::Stored(HeldCopy { id, is_kept: true }));
    }
}

fn with_keepers() -> TestFleet {
    let mut fleet = TestFleet::with_hosts(4);
    fleet.ask(SetKeepers { caller: admin(), set: Some("web[1-3]".into()) }).unwrap();
    for host in KEEPERS {
        fleet.store_says(host, FromStore::Holds { copies: Vec::new(), is_last: true });
    }
    fleet
}

#[test]
fn a_put_has_enough_copies_only_once_two_keepers_have_it_and_a_full_one_is_passed_over() {
    let mut fleet = with_keepers();
    let id = fleet.offer(1, JobId(1));
    let [first, full] = fleet.ordered_to_keep()[..] else { panic!("two keepers are asked") };
    fleet.keep(first, id);
    fleet.store_says(full, FromStore::CannotKeep { id, error: "it is full".into() });
    assert!(matches!(fleet.ask(CountCopies { id }).unwrap(), Copies::Coming));
    let [third] = fleet.ordered_to_keep()[..] else { panic!("one more is asked") };
    assert!(third != first && third != full);
    fleet.keep(third, id);
    assert!(matches!(fleet.ask(CountCopies { id }).unwrap(), Copies::Enough));
}

#[test]
fn a_spare_copy_is_let_go_only_after_a_commit() {
    let mut fleet = with_keepers();
    let id = fleet.put(1);
    fleet.hold_commits();
    KEEPERS.into_iter().for_each(|host| fleet.keep(host, id));
    let is_release = |order: &ToStore| matches!(order, ToStore::Unkeep { .. });
    assert_eq!(fleet.ordered(is_release), []);
    fleet.release_commits();
    assert_eq!(fleet.ordered(is_release).len(), 1);
}

#[test]
fn a_host_may_fetch_only_while_it_runs_a_job_that_names_the_version() {
    let mut fleet = with_keepers();
    let (named, other) = (fleet.put(1), fleet.put(2));
    let is_refused = |fleet: &mut TestFleet, id| {
        fleet.store_says(host(4), FromStore::Want { id });
        fleet.take_store_orders(host(4)).iter().any(|it| matches!(it, ToStore::Refuse { .. }))
    };
    assert!(is_refused(&mut fleet, named));
    let push =
        json!({"kind": "push", "hosts": ["web4"], "source": "artifact://app:1", "dest": "/srv"});
    let job = fleet.submit(request(push));
    assert!(!is_refused(&mut fleet, named));
    assert!(is_refused(&mut fleet, other));
    fleet.finish(host(4), job, Outcome::ok());
    assert!(is_refused(&mut fleet, named));
}
