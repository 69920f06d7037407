use covey_access::Ability;
use covey_api_types::{DeployRequest, DrainRequest, QuotaRequest};
use covey_types::HostId;
use covey_wire::{Assignment, Down, Goal, Mac, ToWorkloads, Up};
use covey_workload::{Offer, Priority};

use crate::api::request::{Deploy, DrainHosts, ShowWorkload};
use crate::api::{Caller, Proposal};
use crate::store::{INSTANCES, ReadTables};
use crate::testing::*;

fn with_room(hosts: u32) -> TestFleet {
    let mut fleet = TestFleet::with_hosts(hosts);
    for number in 1..=hosts {
        let Up::Hello(hello) = fleet.hello(host(number)) else { unreachable!() };
        let facts = [(Offer::FACT.into(), "cpus=4".into())].into();
        fleet.say(host(number), Up::Facts { contact: hello.contact, facts, mac: Mac::default() });
    }
    fleet
}

fn deploy(caller: &Caller, count: u32) -> Deploy {
    let file = format!(
        "name = 'w'\nhosts = 'web*'\ncount = {count}\nupdate.within = '1h'\ntask.a.command = 'x'"
    );
    Deploy { caller: caller.clone(), request: DeployRequest { file, ..DeployRequest::default() } }
}

impl TestFleet {
    fn take_assignment(&mut self, host: HostId) -> Option<Assignment> {
        self.take_sent(host).into_iter().rev().find_map(|down| match down {
            Down::Workloads { message } if let ToWorkloads::Assign(it) = *message.clone() => {
                Some(it)
            }
            _ => None,
        })
    }

    /// The host of each instance that is to run, in order.
    fn placements(&self) -> Vec<u32> {
        let running = self.store.all(INSTANCES).flatten().filter(|it| it.goal == Goal::Run);
        let mut hosts = Vec::from_iter(running.map(|it| it.host.0));
        hosts.sort_unstable();
        hosts
    }
}

#[test]
fn a_host_hears_of_an_instance_only_once_it_is_stored_and_a_new_leader_keeps_it() {
    let mut fleet = with_room(1);
    fleet.hold_commits();
    assert!(fleet.try_ask(deploy(&admin(), 2)).is_none());
    fleet.advance(100);
    assert_eq!(fleet.take_assignment(host(1)), None);
    fleet.release_commits();
    let first = fleet.take_assignment(host(1)).unwrap();
    assert_eq!(first.instances.len(), 2);

    fleet.change_leader();
    fleet.connect(host(1));
    fleet.advance(100);
    let second = fleet.take_assignment(host(1)).unwrap();
    assert!(second.generation > first.generation);
    assert_eq!(second.instances, first.instances);
}

#[test]
fn silent_hosts_are_given_up_after_a_minute_and_a_few_at_a_time() {
    let mut fleet = with_room(12);
    fleet.ask(deploy(&admin(), 12)).unwrap();
    (1..=5).for_each(|number| fleet.disconnect(host(number)));
    let mut placed_after = |ms| {
        fleet.advance(ms);
        fleet.placements().len() - 12
    };
    assert_eq!([59_900, 200, 3000].map(&mut placed_after), [0, 3, 5]);
}

#[test]
fn half_a_zone_that_falls_silent_is_not_given_up_unless_it_is_drained() {
    let mut fleet = with_room(6);
    fleet.ask(deploy(&admin(), 6)).unwrap();
    (1..=3).for_each(|number| fleet.disconnect(host(number)));
    fleet.advance(600_000);
    assert_eq!(fleet.placements(), [1, 2, 3, 4, 5, 6]);
    let info = fleet.ask(ShowWorkload { caller: admin(), name: "w".into() }).unwrap();
    assert!(info.note.unwrap().contains("with much of its zone"));

    let request = DrainRequest { hosts: "web[1-3]".into(), reason: None, for_seconds: None };
    fleet.ask(DrainHosts { caller: admin(), request }).unwrap();
    fleet.advance(1000);
    assert_eq!(fleet.placements(), [1, 2, 3, 4, 4, 5, 5, 6, 6]);
}

#[test]
fn a_replacement_goes_only_where_its_deployer_may_deploy_by_then() {
    let mut fleet = with_room(3);
    let ann = fleet.add_user("ann", "web*", [Ability::Deploy]);
    let (user, priority) = ("ann".into(), Priority::Production);
    fleet.change(Proposal::Quota(QuotaRequest { user, priority, cpus: None, memory_bytes: None }));
    fleet.ask(deploy(&ann, 3)).unwrap();
    fleet.grant("ann", "web[1-2]", [Ability::Deploy]);
    fleet.disconnect(host(1));
    fleet.advance(61_000);
    assert_eq!(fleet.placements(), [1, 2, 2, 3]);
}
