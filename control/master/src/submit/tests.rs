use covey_access::Ability;
use covey_api_types::GrantRequest;
use covey_report::{Outcome, ProblemCode, Reason, Status};
use serde_json::json;

use super::retry_request;
use crate::api::Proposal;
use crate::api::request::{RevokeUser, Submit};
use crate::testing::{TestFleet, admin, exec, host, request};

#[test]
fn each_refusal_has_its_code() {
    let mut fleet = TestFleet::with_hosts(3);
    let ann = fleet.add_user("ann", "web[1-2]", [Ability::Exec]);
    fleet.disconnect(host(2));
    for (job, code) in [
        (json!({"kind": "ping", "hosts": ["web9"]}), ProblemCode::UnknownHost),
        (json!({"kind": "ping", "hosts": ["web1"], "exclude": ["web1"]}), ProblemCode::NoHosts),
        (
            json!({"kind": "ping", "hosts": ["web2"], "skip_offline": true}),
            ProblemCode::HostsOffline,
        ),
        (
            json!({"kind": "pull", "hosts": ["web1"], "source": "a", "dest": "web2:b/"}),
            ProblemCode::Forbidden,
        ),
        (
            json!({"kind": "exec", "hosts": ["web1"], "command": "rm -rf /"}),
            ProblemCode::DangerousCommand,
        ),
        (json!({"kind": "flow", "flow": "no such step"}), ProblemCode::InvalidFlow),
    ] {
        assert_eq!(fleet.submit_as(&ann, request(job.clone())).unwrap_err().code(), code, "{job}");
    }
}

#[test]
fn a_host_outside_the_callers_rights_looks_unknown_and_is_audited_as_a_refusal() {
    let mut fleet = TestFleet::with_hosts(2);
    let ann = fleet.add_user("ann", "web1", [Ability::Exec]);
    let hidden = fleet.submit_as(&ann, exec("web2")).unwrap_err();
    assert_eq!(
        (hidden.code(), hidden.refusal_reason()),
        (ProblemCode::UnknownHost, Some("no rights on web2"))
    );
    let from_hidden =
        request(json!({"kind": "push", "hosts": ["web1"], "source": "web2:a", "dest": "b"}));
    assert_eq!(
        fleet.submit_as(&ann, from_hidden).unwrap_err().refusal_reason(),
        Some("no rights on web2")
    );
    assert_eq!(fleet.submit_as(&ann, exec("web3")).unwrap_err().refusal_reason(), None);
}

#[test]
fn an_idempotency_key_gives_one_job_before_its_commit_and_under_the_next_leader() {
    let mut fleet = TestFleet::with_hosts(2);
    let submit = |hosts| Submit {
        caller: admin(),
        request: exec(hosts),
        idempotency_key: Some(b"k".into()),
        upload_error: None,
    };
    fleet.hold_commits();
    fleet.try_ask(submit("web1"));
    fleet.try_ask(submit("web1"));
    fleet.release_commits();
    let [job] = fleet.take_grants(host(1))[..] else { panic!("the host was not granted one job") };
    fleet.change_leader();
    let repeat = fleet.ask(submit("web1")).unwrap();
    assert_eq!((repeat.id, repeat.repeat), (Some(job), true));
    assert_eq!(fleet.ask(submit("web2")).unwrap_err().code(), ProblemCode::IdempotencyConflict);
}

#[test]
fn a_quota_counts_the_hosts_that_have_no_result_yet() {
    let mut fleet = TestFleet::with_hosts(3);
    let ann = fleet.add_user("ann", "*", [Ability::Exec]);
    fleet.change(Proposal::Grant {
        user: "ann".into(),
        request: GrantRequest { max_tasks: Some(3), ..GrantRequest::default() },
    });
    let job = fleet.submit_as(&ann, exec("web[1-2]")).unwrap().id.unwrap();
    let refusal = fleet.submit_as(&ann, exec("web[1-2]")).unwrap_err();
    assert_eq!(
        refusal.message(),
        "ann may run on 3 hosts at once, and this would make 4; give -f 1"
    );
    fleet.finish(host(1), job, Outcome::ok());
    assert!(fleet.submit_as(&ann, exec("web[1-2]")).is_ok());
}

#[test]
fn a_job_starts_on_no_more_hosts_once_its_user_has_lost_the_right_or_been_revoked() {
    let mut fleet = TestFleet::with_hosts(2);
    let ann = fleet.add_user("ann", "*", [Ability::Exec]);
    let one_by_one = request(json!({"kind": "exec", "all": true, "command": "true", "fanout": 1}));
    let job = fleet.submit_as(&ann, one_by_one).unwrap().id.unwrap();
    fleet.grant("ann", "web1", [Ability::Exec]);
    assert_eq!(fleet.results(job), [(Status::Skipped, Some(Reason::NotStarted))]);
    fleet.ask(RevokeUser { caller: admin(), name: "ann".into() }).unwrap();
    assert_eq!(fleet.record(job).stop.unwrap().code, Some(Reason::Revoked));
    assert_eq!(fleet.submit_as(&ann, exec("web1")).unwrap_err().code(), ProblemCode::Conflict);
}

#[test]
fn a_retry_runs_only_where_the_job_was_not_ok() {
    let mut fleet = TestFleet::with_hosts(2);
    let job = fleet.submit(exec("web[1-2]"));
    fleet.finish(host(1), job, Outcome::ok());
    assert!(
        retry_request(&fleet.store, &admin(), job, Default::default())
            .unwrap_err()
            .message()
            .contains("still running")
    );
    fleet.finish(host(2), job, Outcome::failed("no"));
    let retry =
        fleet.submit(retry_request(&fleet.store, &admin(), job, Default::default()).unwrap());
    assert_eq!(
        (fleet.take_grants(host(1)), fleet.take_grants(host(2))),
        (vec![job], vec![job, retry])
    );
}

#[test]
fn a_pattern_that_spared_more_in_the_first_release_needs_the_mark_also_in_a_flow() {
    let mut fleet = TestFleet::with_hosts(2);
    let filter = json!({"exclude": ["*.{tmp,log}"]});
    for job in [
        json!({"kind": "push", "hosts": ["web1"], "source": "web2:a/", "dest": "b", "filter": filter}),
        json!({"kind": "pull", "hosts": ["web1"], "source": "a", "dest": "web2:b/", "filter": filter}),
        json!({"kind": "flow", "flow": "push -w web1 web2:a/ b --delete --exclude 'a/**/b'"}),
    ] {
        let mut submit = |request| fleet.submit_as(&admin(), request);
        let error = submit(request(job.clone())).unwrap_err().to_string();
        assert!(error.contains("spares less than it did in covey 0.1"), "{error}");
        submit(request(job).with_rsync_patterns()).unwrap();
    }
}

#[test]
fn no_retry_runs_where_another_has_mended_the_job() {
    let mut fleet = TestFleet::with_hosts(2);
    let retry = |fleet: &mut TestFleet, job| {
        let request = retry_request(&fleet.store, &admin(), job, Default::default()).unwrap();
        fleet.submit_as(&admin(), request).map_err(|error| error.message().to_owned())
    };
    let job = fleet.submit(exec("web[1-2]"));
    fleet.finish(host(1), job, Outcome::failed("no"));
    fleet.finish(host(2), job, Outcome::failed("no"));

    fleet.hold_commits();
    let request = retry_request(&fleet.store, &admin(), job, Default::default()).unwrap();
    let submit = Submit { caller: admin(), request, idempotency_key: None, upload_error: None };
    assert!(fleet.try_ask(submit.clone()).is_none());
    fleet.try_ask(submit);
    fleet.release_commits();
    let [second] = fleet.record(job).retried_by[..] else { panic!("it has not one retry") };
    assert_eq!(
        (fleet.take_grants(host(1)), fleet.record(second).retry_of),
        (vec![job, second], Some(job))
    );
    assert!(retry(&mut fleet, job).unwrap_err().contains("is being retried"));
    fleet.finish(host(1), second, Outcome::ok());
    fleet.finish(host(2), second, Outcome::failed("no"));

    let third = retry(&mut fleet, job).unwrap();
    assert_eq!(third.hosts, 1);
    fleet.finish(host(2), third.id.unwrap(), Outcome::ok());
    for mended in [job, second] {
        assert!(retry(&mut fleet, mended).unwrap_err().contains("has since been ok"));
    }
}
