use covey_spec::{Capabilities, SecretString};
use covey_types::HostId;
use covey_types::cbor::encode;
use covey_wire::{Down, GRANT_VALID_MS, Grant};

use super::*;
use crate::testing::*;
use crate::{CommandEvent, Config, RunId};

const RESERVE: &str = "command ReserveSupervisor";

fn expired(spec: &JobSpec) -> Down {
    start_with(
        spec,
        &Grant::new(START.wall.minus_ms(GRANT_VALID_MS + 1), 0, &spec.encode(), &[HOST]),
    )
}

#[test]
fn a_ping_is_answered_at_once_whatever_the_policy() {
    let mut host = Host::with_policy("run_as = []");
    host.start(&spec(JOB, Operation::Ping));
    assert_eq!(host.take(), ["result 1 ok"]);
}

#[test]
fn a_grant_that_anyone_could_make_up_raises_an_alarm_and_does_not_block_the_real_one() {
    let mut host = Host::new();
    let job = spec(JOB, exec());
    let other = spec(JobId(2), exec());
    let altered = JobSpec { run_as: Some("root".into()), ..job.clone() };
    let others_grant = encode(&host.grant(&other)).to_vec().into();
    for forged in [
        Down::Start { job: JOB, spec: job.encode().into(), grant: vec![0].into(), by_ms: None },
        Down::Start { job: JOB, spec: other.encode().into(), grant: others_grant, by_ms: None },
        start_with(&altered, &host.grant(&job)),
        start_with(&job, &Grant::new(START.wall, 0, &job.encode(), &[HostId(9)])),
    ] {
        host.receive(forged);
        host.flush_journal();
        assert_eq!(host.take(), ["alarm 1"]);
    }
    host.start(&job);
    assert_eq!(host.take(), [RESERVE]);
}

#[test]
fn a_job_that_was_reported_as_denied_stays_denied_even_after_a_crash() {
    for (defect, stays_denied) in [
        (None, true),
        (Some(Defect::DenialsAreForgotten), false),
        (Some(Defect::RefusalsAreSentEarly), false),
    ] {
        let mut host = Host::with_defect(defect);
        let job = spec(JOB, exec());
        host.receive(expired(&job));
        // The agent crashes as soon as the master has the result.
        if host.take() == ["alarm 1"] {
            host.flush_journal();
            assert_eq!(host.take(), ["result 1 denied BadGrant"]);
        }
        host.restart();
        host.start(&job);
        assert_eq!(!host.take().contains(&RESERVE.into()), stays_denied, "{defect:?}");
    }
}

#[test]
fn a_late_grant_cannot_run_a_job_that_was_refused_and_then_forgotten() {
    let job = spec(JOB, exec());
    let late_grant = |issued_at| {
        let grant = Grant::new(issued_at, 0, &job.encode(), &[HOST]);
        start_with(&job, &grant.with_first_granted_at(Some(START.wall)))
    };
    let expired = late_grant(START.wall.minus_ms(GRANT_VALID_MS + 1));
    for cause in [expired, Down::Cancel { job: JOB, discard: false }] {
        let mut host = Host::with_config(Config { remembered_jobs: 0, ..config() });
        host.receive(cause);
        host.flush_journal();
        host.receive(Down::Recorded { job: JOB });
        host.flush_journal();
        host.restart();
        host.take();
        host.receive(late_grant(START.wall));
        assert_eq!(host.take(), ["alarm 1", "result 1 lost HostLost"]);
    }
}

#[test]
fn a_refusal_that_a_restarted_agent_reads_is_sent_only_once_it_is_certainly_durable() {
    let mut host = Host::new();
    host.receive(expired(&spec(JOB, exec())));
    host.flush_journal();
    host.restart();
    assert_eq!(host.take(), ["hello [1]"]);
    host.flush_journal();
    assert_eq!(host.take(), ["result 1 denied BadGrant"]);
}

#[test]
fn a_grant_from_before_a_restore_is_refused() {
    let mut host = Host::new();
    let ping = spec(JobId(2), Operation::Ping);
    host.receive(start_with(&ping, &Grant::new(START.wall, 1, &ping.encode(), &[HOST])));
    host.flush_journal();
    host.restart();
    host.start(&spec(JOB, exec()));
    host.flush_journal();
    assert_eq!(host.take(), ["hello []", "alarm 1", "result 1 denied BadGrant"]);
}

#[test]
fn a_job_that_requires_an_unknown_capability_fails_by_its_name_in_either_role() {
    let mut host = Host::new();
    let requires = Capabilities::from_names(["dry_run", "xattrs"]);
    let job = JobSpec { requires, ..spec(JOB, push(Some(HOST))) };
    host.start_endpoint(&job);
    host.start(&job);
    host.flush_journal();
    assert_eq!(host.take(), ["endpoint 1 failed", "result 1 failed Unsupported"]);
    assert_eq!(
        Refusal::MissingCapability("xattrs".into()).to_string(),
        format!("covey {VERSION} on this host lacks the capability xattrs")
    );
}

#[test]
fn a_host_applies_no_exclusion_that_spared_more_when_the_job_was_accepted() {
    for (pattern, is_from_first_release, expected) in [
        ("*.{tmp,log}", true, "result 1 failed Unsupported"),
        ("a/**/b", true, "result 1 failed Unsupported"),
        ("a/**/b", false, "push Start"),
        ("/cache", true, "push Start"),
    ] {
        let Operation::Push(mut push) = push(None) else { unreachable!() };
        push.write_options.delete = true;
        push.filter.exclude = vec![pattern.into()];
        let mut job = spec(JOB, Operation::Push(push));
        if is_from_first_release {
            job.requires = Capabilities::default();
        }
        let mut host = Host::new();
        host.start(&job);
        host.flush_journal();
        assert_eq!(host.take(), [expected], "{pattern}");
    }
}

#[test]
fn the_policy_judges_the_agents_own_user_by_name() {
    for (policy, expected) in
        [("run_as = ['root']", RESERVE), ("run_as = ['app']", "result 1 denied PolicyDenied")]
    {
        let mut host = Host::with_policy(policy);
        host.start(&spec(JOB, exec()));
        host.flush_journal();
        assert_eq!(host.take(), [expected]);
    }
}

#[test]
fn a_grant_that_was_held_up_is_too_late_by_the_masters_clock() {
    for (defect, expected) in
        [(None, "result 1 unreachable HostOffline"), (Some(Defect::LatenessIsIgnored), RESERVE)]
    {
        let mut host = Host::with_defect(defect);
        let job = spec(JOB, exec());
        let grant = encode(&host.grant(&job)).to_vec().into();
        let by_ms = Some(START.steady.as_ms() + 15_000);
        host.wait(16_000);
        host.receive(Down::Start { job: JOB, spec: job.encode().into(), grant, by_ms });
        host.flush_journal();
        assert_eq!(host.take(), [expected]);
    }
}

#[test]
fn a_replay_of_a_recorded_job_raises_an_alarm_and_gets_the_stored_result() {
    let mut host = Host::new();
    host.run_command(JOB);
    host.end_command(JOB, Outcome::ok());
    host.receive(Down::Recorded { job: JOB });
    host.flush_journal();
    host.take();
    host.start(&spec(JOB, exec()));
    assert_eq!(host.take(), ["alarm 1", "result 1 ok"]);
}

#[test]
fn a_job_from_before_the_journals_loss_is_lost_and_not_run() {
    for (defect, expected) in [
        (None, &["alarm 1", "result 1 lost HostLost"][..]),
        (Some(Defect::HorizonIsIgnored), &[RESERVE]),
    ] {
        let mut host = Host::with_defect(defect);
        host.disk.is_whole = false;
        host.restart();
        host.take();
        host.start(&spec(JOB, exec()));
        assert_eq!(host.take(), expected);
    }
}

#[test]
fn secrets_must_be_sealed_for_the_very_job() {
    let secrets =
        JobSecrets { password: None, secrets: [("KEY".into(), SecretString("s".into()))].into() };
    let send_sealed = |host: &mut Host, job: &JobSpec, sealed_for: &JobSpec| {
        host.receive(Down::Seal {
            job: job.id,
            seal: binding_of(&sealed_for.encode()).to_vec().into(),
        });
        host.receive(Down::Sealed { job: job.id, body: encode(&secrets).to_vec().into() });
        host.start(job);
    };
    let [first, second] =
        [1, 2].map(|id| JobSpec { sealed: secrets.summary(), ..spec(JobId(id), exec()) });
    let mut host = Host::new();
    // The seal was lost with an earlier link, and the master will send all of it again.
    host.start(&first);
    host.flush_journal();
    host.assert_quiet();

    send_sealed(&mut host, &second, &first);
    host.flush_journal();
    assert_eq!(host.take(), ["alarm 2", "result 2 denied SecretsMissing"]);

    send_sealed(&mut host, &first, &first);
    host.command(JOB, CommandEvent::Reserved(Ok(RunId::first(1))));
    host.flush_journal();
    let Some(crate::Effect::Command { effect: crate::CommandEffect::Run(prepared), .. }) =
        host.effects.pop()
    else {
        panic!("the command has not started");
    };
    assert_eq!(prepared.secrets, secrets);
}

#[test]
fn a_host_encrypts_across_a_restart_and_until_a_master_of_the_first_release_is_back() {
    let mut host = Host::with_policy("run_as = ['deploy']");
    let job = spec(JOB, exec());
    host.receive(start_with(&job, &host.grant(&job).asking_for_encryption()));
    host.flush_journal();
    assert!(host.last_was_encrypted());
    host.restart();
    host.flush_journal();
    assert!(host.last_was_encrypted());
    host.start(&spec(JobId(2), exec()));
    host.flush_journal();
    assert!(!host.last_was_encrypted());
}
