use super::*;

const A: HostId = HostId(1);
const B: HostId = HostId(2);

/// A job on two hosts, of which the first is online and has been started.
fn rollout(harmless: bool) -> Rollout {
    let patience = Patience { wait_ms: 15_000, lost_after_ms: 60_000, limit_ms: None, harmless };
    let mut rollout = Rollout::new(0, patience, [A, B]);
    rollout.handle_online(0, [A]);
    assert_eq!(actions(&mut rollout), ["Start([HostId(1)])"]);
    rollout
}

fn actions(rollout: &mut Rollout) -> Vec<String> {
    let describe = |action| match action {
        Action::End { host, outcome, .. } => {
            format!("{host} {}: {}", outcome.status, outcome.error.unwrap_or_default())
        }
        other => format!("{other:?}"),
    };
    std::iter::from_fn(|| rollout.poll_action()).map(describe).collect()
}

/// Jumps the clock from deadline to deadline, and says when the job ended.
fn run_out(rollout: &mut Rollout) -> UnixMs {
    let mut now = 0;
    while let Some(next) = rollout.poll_timeout() {
        now = next.max(now);
        rollout.handle_timeout(now);
    }
    assert!(rollout.is_over());
    now
}

#[test]
fn an_offline_host_starts_if_it_returns_in_time_and_never_afterwards() {
    let mut in_time = rollout(false);
    in_time.handle_online(15_000, [B]);
    assert_eq!(actions(&mut in_time), ["Start([HostId(2)])"]);

    let mut late = rollout(false);
    late.handle_online(15_001, [B]);
    late.handle_timeout(15_001);
    assert_eq!(actions(&mut late), ["2 unreachable: offline, and not back within 15s"]);
}

#[test]
fn silence_counts_from_the_last_word_and_a_late_result_changes_nothing() {
    let mut rollout = rollout(false);
    rollout.handle_heard(10_000, A);
    assert_eq!(run_out(&mut rollout), 70_000);
    rollout.handle_result(70_001, A, Outcome::ok());
    assert_eq!(actions(&mut rollout)[1..], ["1 lost: started, then out of touch for 1m"]);
}

#[test]
fn a_silent_ping_is_unreachable() {
    let mut rollout = rollout(true);
    run_out(&mut rollout);
    assert_eq!(actions(&mut rollout)[0], "1 unreachable: no answer within 15s");
}

#[test]
fn a_host_that_reconnects_hears_again_what_it_may_have_missed() {
    let mut rollout = rollout(false);
    rollout.handle_online(1, [A]);
    assert_eq!(actions(&mut rollout), ["Resend(HostId(1))"]);

    rollout.handle_halt(Halt { status: Status::Failed, error: "the source changed".into() });
    assert_eq!(actions(&mut rollout), ["2 failed: the source changed", "Cancel(HostId(1))"]);
    rollout.handle_online(2, [A, B]);
    rollout.handle_result(3, A, Outcome::not_ok(Status::Cancelled, "cancelled"));
    assert_eq!(actions(&mut rollout), ["Cancel(HostId(1))", "1 failed: the source changed"]);
}

#[test]
fn a_cancel_does_not_wait_long_for_a_silent_host() {
    let mut rollout = rollout(false);
    rollout.handle_halt(Halt { status: Status::Cancelled, error: "cancelled".into() });
    assert_eq!(run_out(&mut rollout), CANCEL_PATIENCE_MS);
}

#[test]
fn a_host_that_keeps_reporting_but_never_stops_is_lost() {
    let (mut cancelled, mut limited) = (rollout(false), rollout(false));
    cancelled.handle_halt(Halt { status: Status::Cancelled, error: "cancelled".into() });
    (limited.patience.limit_ms, limited.check_at) = (Some(1), 0);
    for mut rollout in [cancelled, limited] {
        rollout.handle_heard(5000, A);
        rollout.handle_timeout(5001);
        assert_eq!(
            actions(&mut rollout).pop().unwrap(),
            "1 lost: it should have stopped, and has not said so"
        );
    }
}

#[test]
fn a_host_that_was_never_started_cannot_report() {
    let mut rollout = rollout(false);
    rollout.handle_result(1, B, Outcome::ok());
    assert_eq!(rollout.handle_hold(), 1);
    assert_eq!(actions(&mut rollout), ["2 skipped: held back before it started"]);
}
