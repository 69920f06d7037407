use bytes::Bytes;
use covey_api_types::{RevokeRequest, Seal, SealBatch};
use covey_chunking::{Builder, Item, Meta, Payload, PayloadDescriptor};
use covey_report::{Outcome, Reason, Status, WaitReason};
use covey_spec::{Capabilities, JobRequest};
use covey_types::{JobId, cbor};
use covey_wire::{Down, FromEndpoint, Grant, InputEnd, InputRequest, InputSource, ToEndpoint, Up};
use serde_json::json;

use crate::api::request::{
    AppendInput, AttachEndpoint, ControlJob, ExchangeSeals, RevokeHosts, ShowJob, Submit,
};
use crate::api::{ClientId, Effect, Input, JobControl, JobUpdate};
use crate::store::{LOST, ReadTables};
use crate::testing::{TestFleet, admin, exec, host, request};

const OK: (Status, Option<Reason>) = (Status::Ok, None);

fn payload(size_bytes: u64) -> PayloadDescriptor {
    let mut builder = Builder::default();
    builder.push(0, b"a", Meta::default(), Item::File { size_bytes, extents: None }).unwrap();
    Payload::of(builder.finish().unwrap()).unwrap().0.descriptor().clone()
}

fn push_from_client(hosts: &str) -> JobRequest {
    request(
        json!({"kind": "push", "hosts": [hosts], "source": "a", "dest": "/srv/", "shape": payload(5)}),
    )
}

fn control(fleet: &mut TestFleet, job: JobId, control: JobControl) -> usize {
    fleet.ask(ControlJob { caller: admin(), job, control }).unwrap().hosts
}

fn wait_reasons(fleet: &mut TestFleet, job: JobId) -> Vec<WaitReason> {
    fleet
        .ask(ShowJob { job })
        .unwrap()
        .waiting_for
        .into_iter()
        .map(|waiting| waiting.reason)
        .collect()
}

#[test]
fn no_grant_reply_or_acknowledgement_goes_before_its_commit() {
    let mut fleet = TestFleet::with_hosts(1);
    fleet.hold_commits();
    let submit = Submit {
        caller: admin(),
        request: exec("web1"),
        idempotency_key: None,
        upload_error: None,
    };
    assert!(fleet.try_ask(submit).is_none());
    assert_eq!(fleet.take_sent(host(1)), []);
    fleet.release_commits();
    let [job] = fleet.take_grants(host(1))[..] else { panic!("the host was not granted one job") };

    fleet.hold_commits();
    fleet.finish(host(1), job, Outcome::ok());
    assert_eq!(fleet.take_sent(host(1)), []);
    fleet.release_commits();
    assert_eq!(fleet.take_sent(host(1)), [Down::Recorded { job }]);
    assert!(fleet.record(job).is_ok());
}

#[test]
fn a_repeated_result_is_acknowledged_and_not_recorded() {
    let mut fleet = TestFleet::with_hosts(2);
    let job = fleet.submit(exec("web[1-2]"));
    fleet.finish(host(1), job, Outcome::ok());
    fleet.take_sent(host(1));
    fleet.finish(host(1), job, Outcome::failed("again"));
    assert_eq!(fleet.take_sent(host(1)), [Down::Recorded { job }]);
    assert_eq!(fleet.results(job), [OK]);
}

#[test]
fn a_leader_that_cannot_commit_does_not_acknowledge_the_result_of_a_job_that_it_does_not_know() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = JobId(7);
    fleet.hold_commits();
    fleet.finish(host(1), job, Outcome::ok());
    assert_eq!(fleet.take_sent(host(1)), []);
    fleet.release_commits();
    assert_eq!(fleet.take_sent(host(1)), [Down::Recorded { job }]);
}

#[test]
fn a_new_leader_grants_again_only_where_there_is_no_result() {
    let mut fleet = TestFleet::with_hosts(2);
    let job = fleet.submit(exec("web[1-2]"));
    fleet.finish(host(1), job, Outcome::ok());
    fleet.hold_commits();
    fleet.finish(host(2), job, Outcome::ok());
    fleet.change_leader();
    fleet.connect(host(1));
    fleet.connect(host(2));
    assert_eq!((fleet.take_grants(host(1)), fleet.take_grants(host(2))), (vec![], vec![job]));
    fleet.finish(host(2), job, Outcome::ok());
    assert_eq!(fleet.results(job), [OK, OK]);
}

#[test]
fn a_late_waves_grant_keeps_its_time_when_the_clock_is_set_or_the_leader_changes() {
    let mut fleet = TestFleet::with_hosts(2);
    let job =
        fleet.submit(request(json!({"kind": "exec", "all": true, "command": "true", "fanout": 1})));
    fleet.advance(5000);
    fleet.finish(host(1), job, Outcome::ok());
    let started_at = Some(fleet.now.wall);
    let first_granted_at = |fleet: &mut TestFleet| {
        let grant = |message| {
            if let Down::Start { grant, .. } = message {
                cbor::decode::<Grant>(&grant)
            } else {
                None
            }
        };
        fleet.take_sent(host(2)).into_iter().find_map(grant).unwrap().first_granted_at()
    };
    assert_eq!(first_granted_at(&mut fleet), started_at);
    fleet.now.wall = fleet.now.wall.plus_ms(3000);
    fleet.connect(host(2));
    assert_eq!(first_granted_at(&mut fleet), started_at);
    fleet.change_leader();
    fleet.connect(host(2));
    assert_eq!(first_granted_at(&mut fleet), started_at);
}

#[test]
fn a_lost_hosts_late_result_is_kept_beside_its_first() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = fleet.submit(exec("web1"));
    fleet.disconnect(host(1));
    fleet.advance(120_000);
    assert_eq!(fleet.results(job), [(Status::Lost, Some(Reason::HostLost))]);
    fleet.connect(host(1));
    assert_eq!(control(&mut fleet, job, JobControl::Cancel { force: false }), 1);
    fleet.finish(host(1), job, Outcome::ok());
    let late = fleet.store.get(LOST, (job, host(1))).unwrap().unwrap().late.unwrap();
    assert_eq!(late.outcome.status, Status::Ok);
    assert_eq!(control(&mut fleet, job, JobControl::Cancel { force: false }), 0);
}

#[test]
fn jobs_that_waited_for_a_host_run_there_in_their_order() {
    let mut fleet = TestFleet::with_hosts(1);
    fleet.disconnect(host(1));
    let jobs = [fleet.submit(exec("web1")), fleet.submit(exec("web1"))];
    fleet.connect(host(1));
    assert_eq!(fleet.take_grants(host(1)), [jobs[0]]);
    assert_eq!(wait_reasons(&mut fleet, jobs[1]), [WaitReason::EarlierJob]);
    fleet.finish(host(1), jobs[0], Outcome::ok());
    assert_eq!(fleet.take_grants(host(1)), [jobs[1]]);
}

#[test]
fn subscribers_hear_of_a_pause_only_with_the_results_that_led_to_it() {
    let mut fleet = TestFleet::with_hosts(3);
    let job = fleet.submit(request(
        json!({"kind": "exec", "all": true, "command": "true", "batch": [2], "pause": "confirm"}),
    ));
    fleet.take_effects();
    fleet.hold_commits();
    fleet.finish(host(1), job, Outcome::ok());
    fleet.finish(host(2), job, Outcome::ok());
    fleet.release_commits();
    let pause = |effect| {
        if let Effect::JobUpdate(_, JobUpdate::Recorded { paused }) = effect {
            Some(paused.is_some())
        } else {
            None
        }
    };
    assert_eq!(Vec::from_iter(fleet.take_effects().into_iter().filter_map(pause)), [false, true]);
    assert_eq!(control(&mut fleet, job, JobControl::Continue { pause: None }), 1);
    assert_eq!(fleet.take_grants(host(3)), [job]);
}

#[test]
fn a_host_that_lacks_a_capability_fails_by_name_and_gets_no_grant() {
    let mut fleet = TestFleet::with_hosts(2);
    fleet.capabilities = Capabilities::default();
    fleet.connect(host(2));
    let mut dry_run = push_from_client("web[1-2]");
    dry_run.as_push_mut().unwrap().dry_run_on_hosts = true;
    let job = fleet.submit(dry_run);
    assert_eq!((fleet.take_grants(host(1)), fleet.take_grants(host(2))), (vec![job], vec![]));
    assert_eq!(fleet.results(job), [(Status::Failed, Some(Reason::Unsupported))]);
}

#[test]
fn a_revoked_host_is_lost_at_once_and_is_not_heard_again() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = fleet.submit(exec("web1"));
    fleet
        .ask(RevokeHosts {
            caller: admin(),
            request: RevokeRequest { hosts: "web1".into(), dry_run: false },
        })
        .unwrap();
    assert!(fleet.take_sent(host(1)).contains(&Down::Cancel { job, discard: false }));
    fleet.connect(host(1));
    fleet.finish(host(1), job, Outcome::ok());
    assert_eq!(fleet.results(job), [(Status::Lost, Some(Reason::Revoked))]);
    assert!(fleet.store.get(LOST, (job, host(1))).unwrap().unwrap().late.is_none());
}

#[test]
fn a_job_with_secrets_waits_for_every_seal_and_fails_without_them() {
    let mut fleet = TestFleet::with_hosts(2);
    let sealed = request(
        json!({"kind": "exec", "all": true, "command": "true", "sealed": {"password": true}}),
    );
    let seal = |fleet: &mut TestFleet, job, number| {
        let batch = SealBatch {
            body: vec![1].into(),
            seals: vec![Seal { host: host(number), seal: vec![2].into() }],
        };
        fleet.ask(ExchangeSeals { caller: admin(), job, batch: Some(batch) }).unwrap().hosts.len()
    };
    let (job, abandoned) = (fleet.submit(sealed.clone()), fleet.submit(sealed));
    assert_eq!(seal(&mut fleet, job, 1), 1);
    assert_eq!(fleet.take_sent(host(1)), []);
    assert_eq!(seal(&mut fleet, job, 2), 0);
    assert!(matches!(
        fleet.take_sent(host(1))[..],
        [Down::Seal { .. }, Down::Sealed { .. }, Down::Start { .. }]
    ));
    fleet.advance(60_000);
    assert_eq!(fleet.results(abandoned), [(Status::Failed, Some(Reason::SecretsMissing)); 2]);
}

#[test]
fn stdin_reaches_a_host_only_once_durable_and_never_ends_if_its_client_goes_silent() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = fleet.submit(request(json!({"kind": "exec", "all": true, "command": "cat", "stdin": true, "lost_after_seconds": 10})));
    let ask = |fleet: &mut TestFleet, offset| {
        fleet.say(
            host(1),
            Up::InputRequest { job, request: InputRequest { source: InputSource::Stdin, offset } },
        )
    };
    let received = |fleet: &mut TestFleet| {
        let chunk = |message| {
            if let Down::Input { chunk, .. } = message {
                Some((chunk.bytes, chunk.end))
            } else {
                None
            }
        };
        Vec::from_iter(fleet.take_sent(host(1)).into_iter().filter_map(chunk))
    };
    ask(&mut fleet, 0);
    fleet.hold_commits();
    fleet.try_ask(AppendInput { job, offset: 0, bytes: Bytes::from("abc"), end: None });
    assert_eq!(received(&mut fleet), []);
    fleet.release_commits();
    assert_eq!(received(&mut fleet), [(Bytes::from("abc"), None)]);

    ask(&mut fleet, 3);
    fleet.advance(5000);
    fleet.say(host(1), Up::Progress { job, done_bytes: 0, total_bytes: 0 });
    fleet.advance(5000);
    assert!(matches!(received(&mut fleet)[..], [(_, Some(InputEnd::Cut(_)))]));
}

#[test]
fn a_push_from_a_host_starts_when_the_source_has_listed_and_fails_if_that_changes() {
    let mut fleet = TestFleet::with_hosts(2);
    let job = fleet.submit(request(
        json!({"kind": "push", "hosts": ["web2"], "source": "web1:a", "dest": "/srv/"}),
    ));
    assert!(matches!(fleet.take_sent(host(1))[..], [Down::StartEndpoint { .. }]));
    assert_eq!(wait_reasons(&mut fleet, job), [WaitReason::Source]);
    let ready = |shape| Up::Endpoint { job, message: FromEndpoint::Ready { shape } };
    fleet.say(host(2), ready(payload(5)));
    assert_eq!(fleet.take_grants(host(2)), []);
    fleet.say(host(1), ready(payload(5)));
    assert_eq!(fleet.take_grants(host(2)), [job]);
    assert!(matches!(
        fleet.take_sent(host(1))[..],
        [Down::Endpoint { message: ToEndpoint::UploadTo(_), .. }]
    ));

    fleet.change_leader();
    fleet.connect(host(1));
    fleet.say(host(1), ready(payload(6)));
    assert_eq!(fleet.record(job).stop.unwrap().error, "web1: the source changed during the push");
}

#[test]
fn a_push_is_superseded_only_once_its_client_has_gone() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = fleet.submit(push_from_client("web1"));
    let attach = |fleet: &mut TestFleet, client| {
        fleet.ask(AttachEndpoint { caller: admin(), job, client: ClientId(client) }).is_ok()
    };
    assert!(attach(&mut fleet, 1));
    assert!(!attach(&mut fleet, 2));
    fleet.handle(Input::EndpointDetached { job, client: ClientId(2) });
    fleet.submit(push_from_client("web1"));
    assert_eq!(fleet.record(job).stop, None);
    fleet.handle(Input::EndpointDetached { job, client: ClientId(1) });
    fleet.submit(push_from_client("web1"));
    assert_eq!(fleet.record(job).stop.unwrap().code, Some(Reason::Superseded));
}

#[test]
fn ended_jobs_leave_nothing_in_memory() {
    let mut fleet = TestFleet::with_hosts(3);
    fleet.disconnect(host(3));
    for request in [exec("web[1-3]"), push_from_client("web[1-3]")] {
        let job = fleet.submit(request);
        fleet.finish(host(1), job, Outcome::ok());
        fleet.finish(host(2), job, Outcome::failed("no"));
        fleet.advance(20_000);
        assert_eq!(
            fleet.results(job).last(),
            Some(&(Status::Unreachable, Some(Reason::HostOffline)))
        );
    }
    assert!(fleet.master.subsystems().jobs.is_empty());
    assert_eq!(fleet.master.poll_timeout(), None);
}

#[test]
fn a_quiet_command_that_reports_progress_is_never_lost() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = fleet.submit(exec("web1"));
    for _ in 0..20 {
        fleet.advance(10_000);
        fleet.say(host(1), Up::Progress { job, done_bytes: 0, total_bytes: 0 });
    }
    assert_eq!(fleet.results(job), []);
}

#[test]
fn a_cancel_reaches_a_host_that_has_only_just_been_given_up() {
    let mut fleet = TestFleet::with_hosts(1);
    let job = fleet.submit(exec("web1"));
    fleet.hold_commits();
    fleet.advance(120_000);
    fleet.take_sent(host(1));
    fleet.try_ask(ControlJob {
        caller: admin(),
        job,
        control: JobControl::Cancel { force: false },
    });
    assert_eq!(fleet.take_sent(host(1)), [], "the next leader may not have the host as lost");
    fleet.release_commits();
    assert_eq!(fleet.take_sent(host(1)), [Down::Cancel { job, discard: false }]);
    assert!(fleet.record(job).stop.is_some());
}

#[test]
fn a_started_host_that_comes_back_without_a_capability_is_lost_by_name() {
    let mut fleet = TestFleet::with_hosts(1);
    let mut dry_run = push_from_client("web1");
    dry_run.as_push_mut().unwrap().dry_run_on_hosts = true;
    let job = fleet.submit(dry_run);
    fleet.take_sent(host(1));
    fleet.capabilities = Capabilities::default();
    fleet.connect(host(1));
    assert_eq!(fleet.take_grants(host(1)), []);
    assert_eq!(fleet.results(job), [(Status::Lost, Some(Reason::Unsupported))]);
}

#[test]
fn a_retry_refuses_a_changed_source_also_if_the_leader_changed_during_the_push() {
    let mut fleet = TestFleet::with_hosts(3);
    let job = fleet.submit(request(
        json!({"kind": "push", "hosts": ["web[2-3]"], "source": "web1:a", "dest": "/srv/"}),
    ));
    let ready =
        |job, size| Up::Endpoint { job, message: FromEndpoint::Ready { shape: payload(size) } };
    fleet.say(host(1), ready(job, 5));
    fleet.change_leader();
    (1..=3).for_each(|number| fleet.connect(host(number)));
    fleet.finish(host(2), job, Outcome::ok());
    fleet.finish(host(3), job, Outcome::failed("no"));
    let retry = fleet
        .submit(crate::retry_request(&fleet.store, &admin(), job, Default::default()).unwrap());
    fleet.say(host(1), ready(retry, 6));
    assert!(fleet.record(retry).stop.unwrap().error.contains("the source has changed since"));
}
