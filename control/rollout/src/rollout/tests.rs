use super::running::STOP_TIMEOUT_MS;
use super::*;

fn at(ms: u64) -> MonoTime {
    MonoTime::from_ms(ms)
}

const A: HostId = HostId(1);
const B: HostId = HostId(2);
const TIMEOUTS: Timeouts =
    Timeouts { wait_ms: 15_000, lost_after_ms: 60_000, limit_ms: None, read_only: false };

/// A job on two hosts, of which the first is online and has been started.
fn rollout_with(timeouts: Timeouts) -> Rollout {
    let mut rollout = Rollout::new(at(0), timeouts, Pace::default(), [(A, true), (B, false)]);
    rollout.handle_online(at(0), [A]);
    assert_eq!(actions(&mut rollout), ["start 1"]);
    rollout
}

fn rollout(read_only: bool) -> Rollout {
    rollout_with(Timeouts { read_only, ..TIMEOUTS })
}

fn pace(batch: &str, max_errors: Option<&str>) -> Pace {
    let batch = batch.split_terminator(',').map(|size| size.parse().unwrap()).collect();
    let max_errors = max_errors.map(|limit| limit.parse().unwrap());
    Pace { batch, max_errors, ..Pace::default() }.validated().unwrap()
}

/// A job on hosts 1 to `hosts`, all online.
fn paced(pace: Pace, hosts: u32) -> Rollout {
    let mut rollout = Rollout::new(at(0), TIMEOUTS, pace, (1..=hosts).map(|it| (HostId(it), true)));
    rollout.handle_online(at(0), (1..=hosts).map(HostId));
    rollout
}

/// Ends the running hosts one by one, and gives what started or was held back.
fn play(rollout: &mut Rollout, failing: &[u32]) -> Vec<String> {
    while let Some(&host) = rollout.running.keys().next() {
        let status = if failing.contains(&host.0) { Status::Failed } else { Status::Ok };
        rollout.handle_result(at(0), host, Outcome::not_ok(status, ""));
    }
    actions(rollout).into_iter().filter(|action| !action.ends_with(": ")).collect()
}

fn cancel() -> StopReason {
    StopReason::cancelled(Reason::Cancelled, "cancelled")
}

fn actions(rollout: &mut Rollout) -> Vec<String> {
    let describe = |action| match action {
        RolloutAction::End { host, outcome, .. } => {
            format!("{host} {}: {}", outcome.status, outcome.error.unwrap_or_default())
        }
        RolloutAction::Start(hosts) => {
            hosts.iter().fold("start".into(), |all, it| format!("{all} {it}"))
        }
        other => format!("{other:?}"),
    };
    std::iter::from_fn(|| rollout.poll_action()).map(describe).collect()
}

/// Jumps the clock from deadline to deadline, and says when the job ended.
fn run_out(rollout: &mut Rollout) -> u64 {
    let mut now = at(0);
    while let Some(next) = rollout.poll_timeout() {
        now = next.max(now);
        rollout.handle_timeout(now);
    }
    assert!(rollout.running.is_empty() && rollout.waiting.len() == 0);
    now.as_ms()
}

#[test]
fn an_offline_host_starts_if_it_returns_in_time_and_never_afterwards() {
    let mut in_time = rollout(false);
    in_time.handle_online(at(15_000), [B]);
    assert_eq!(actions(&mut in_time), ["start 2"]);

    let mut late = rollout(false);
    late.handle_online(at(15_001), [B]);
    late.handle_timeout(at(15_001));
    assert_eq!(actions(&mut late), ["2 unreachable: offline, and not back within 15s"]);
}

#[test]
fn silence_counts_from_the_last_word_and_a_late_result_changes_nothing() {
    let mut rollout = rollout(false);
    rollout.handle_heard(at(10_000), A);
    assert_eq!(run_out(&mut rollout), 70_000);
    rollout.handle_result(at(70_001), A, Outcome::ok());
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
    rollout.handle_online(at(1), [A]);
    assert_eq!(actions(&mut rollout), ["Resend(HostId(1))"]);

    rollout.handle_stop(at(1), &StopReason::failed(Reason::SourceFailed, "the source changed"));
    assert_eq!(actions(&mut rollout), ["2 failed: the source changed", "Cancel(HostId(1))"]);
    rollout.handle_online(at(2), [A, B]);
    rollout.handle_result(at(3), A, Outcome::cancelled());
    assert_eq!(actions(&mut rollout), ["Cancel(HostId(1))", "1 failed: the source changed"]);
}

#[test]
fn a_grant_that_never_arrived_is_not_sent_again_after_the_wait() {
    let (mut missed, mut had) = (rollout(false), rollout(false));
    had.handle_heard(at(15_001), A);
    had.handle_online(at(15_001), [A]);
    assert_eq!(actions(&mut had)[1..], ["Resend(HostId(1))"]);
    missed.handle_online(at(15_001), [A]);
    missed.handle_result(at(15_002), A, Outcome::cancelled());
    assert_eq!(
        actions(&mut missed)[1..],
        ["Cancel(HostId(1))", "1 unreachable: offline, and not back within 15s"]
    );
}

#[test]
fn a_host_whose_grant_overtakes_its_cancel_is_not_reported_as_never_started() {
    let mut rollout = rollout(false);
    rollout.handle_online(at(15_001), [A]);
    rollout.handle_result(at(15_002), A, Outcome::cancelled().with_output_bytes([0, 0]));
    assert_eq!(
        actions(&mut rollout)[2],
        "1 cancelled: its grant came late, and it was stopped after it had started"
    );
}

#[test]
fn a_cancel_does_not_wait_long_for_a_silent_host() {
    let mut rollout = rollout(false);
    rollout.handle_stop(at(14_000), &cancel());
    assert_eq!(run_out(&mut rollout), 14_000 + STOP_TIMEOUT_MS);
}

#[test]
fn a_host_that_keeps_reporting_but_never_stops_is_lost() {
    let mut cancelled = rollout(false);
    cancelled.handle_stop(at(0), &cancel());
    for mut rollout in [cancelled, rollout_with(Timeouts { limit_ms: Some(1), ..TIMEOUTS })] {
        rollout.handle_heard(at(STOP_TIMEOUT_MS), A);
        rollout.handle_timeout(at(STOP_TIMEOUT_MS + 1));
        assert_eq!(
            actions(&mut rollout).pop().unwrap(),
            "1 lost: it was told to stop, and has not confirmed that"
        );
    }
}

#[test]
fn a_limit_does_not_shorten_the_wait_for_an_offline_hosts_result() {
    let mut rollout = rollout_with(Timeouts { limit_ms: Some(1), ..TIMEOUTS });
    rollout.handle_offline(at(0), A);
    assert_eq!(run_out(&mut rollout), 60_000);
}

#[test]
fn a_host_that_was_never_started_cannot_report() {
    let mut rollout = rollout(false);
    rollout.handle_result(at(1), B, Outcome::ok());
    assert_eq!(rollout.handle_hold(), 1);
    assert_eq!(actions(&mut rollout), ["2 skipped: held back before it started"]);
}

#[test]
fn waves_follow_their_sizes_and_the_fanout_slides() {
    assert_eq!(
        play(&mut paced(pace("1,25%", None), 9), &[]),
        ["start 1", "start 2 3 4", "start 5 6 7", "start 8 9"]
    );
    let narrow = Pace { fanout: Some(2), ..pace("3", None) };
    assert_eq!(play(&mut paced(narrow, 6), &[]), ["start 1 2", "start 3", "start 4 5", "start 6"]);
}

#[test]
fn errors_past_the_limit_hold_back_the_rest() {
    for limit in [None, Some("99%")] {
        let played = play(&mut paced(pace("1,100%", limit), 2), &[1]);
        assert!(played[1].starts_with("2 skipped: the rollout stopped with 1 of 1"), "{played:?}");
    }
    for limit in ["1", "50%"] {
        let played = play(&mut paced(pace("2,1", Some(limit)), 4), &[1, 3]);
        assert_eq!(played[..2], ["start 1 2", "start 3"]);
        assert!(played[2].starts_with("4 skipped: the rollout stopped with 2 of 3"), "{played:?}");
    }
    let unlimited = Pace { fanout: Some(1), ..Pace::default() };
    assert_eq!(play(&mut paced(unlimited, 2), &[1]), ["start 1", "start 2"]);
}

#[test]
fn a_pause_waits_for_its_time_or_for_a_person() {
    let with = |pause| paced(Pace { pause: Some(pause), ..pace("1", None) }, 2);
    let (mut timed, mut confirmed) = (with(Pause::Ms(500)), with(Pause::Confirm));
    assert_eq!(confirmed.handle_continue(at(0)), None);
    assert_eq!([play(&mut timed, &[]), play(&mut confirmed, &[])], [["start 1"]; 2]);
    assert_eq!([timed.poll_timeout(), confirmed.poll_timeout()], [Some(at(500)), None]);
    timed.handle_timeout(at(500));
    assert_eq!(confirmed.handle_continue(at(0)), Some(1));
    for mut rollout in [timed, confirmed] {
        assert_eq!((play(&mut rollout, &[]), rollout.paused()), (vec!["start 2".into()], None));
    }
}

/// Of three hosts that go one at a time, the first had started.
fn inherited(pause: Option<Pause>) -> Rollout {
    let mut rollout = Rollout::new(
        at(0),
        TIMEOUTS,
        Pace { pause, ..pace("1", None) },
        (1..=3).map(|it| (HostId(it), true)),
    );
    rollout.inherit(true);
    rollout.restore(at(0), at(0), [(A, at(0))], []);
    rollout.handle_online(at(0), [B, HostId(3)]);
    rollout
}

#[test]
fn an_inherited_rollout_starts_no_host_and_gives_none_up_until_it_is_continued() {
    for mut rollout in [None, Some(Pause::Confirm)].map(inherited) {
        rollout.handle_timeout(at(1_000_000));
        assert_eq!(rollout.poll_timeout(), None);
        rollout.handle_online(at(1_000_000), [A]);
        assert_eq!(play(&mut rollout, &[]), ["Cancel(HostId(1))"]);
        assert_eq!(rollout.handle_continue(at(1_000_000)), Some(2));
        assert_eq!(actions(&mut rollout), ["start 2"]);
    }
}

#[test]
fn a_host_that_an_inherited_rollout_never_asks_may_have_run_it() {
    let mut rollout = inherited(None);
    rollout.handle_hold();
    let statuses = std::iter::from_fn(|| rollout.poll_action()).map(|action| match action {
        RolloutAction::End { outcome, .. } => outcome.status,
        _ => panic!(),
    });
    assert_eq!(Vec::from_iter(statuses), [Status::Lost; 2]);
}

#[test]
fn online_hosts_go_first_and_one_that_drops_out_is_waited_for_from_its_turn() {
    let hosts = [(A, false), (B, true), (HostId(3), true)];
    let mut rollout = Rollout::new(at(0), TIMEOUTS, pace("1", None), hosts);
    rollout.handle_online(at(0), [B, HostId(3)]);
    rollout.handle_online(at(1), [A]);
    rollout.handle_offline(at(2), HostId(3));
    rollout.handle_result(at(30_000), B, Outcome::ok());
    rollout.handle_result(at(40_000), A, Outcome::ok());
    assert_eq!(run_out(&mut rollout), 55_001);
    assert_eq!(
        actions(&mut rollout),
        [
            "start 2",
            "Returned(HostId(1))",
            "2 ok: ",
            "start 1",
            "1 ok: ",
            "3 unreachable: offline, and not back within 15s",
        ]
    );
}

#[test]
fn a_restored_rollout_goes_on_from_its_wave_and_remembers_its_errors() {
    let restored = |second| {
        let hosts = (1..=6).map(|host| (HostId(host), true));
        let mut rollout = Rollout::new(at(0), TIMEOUTS, pace("1,2", None), hosts);
        let started = (1..=3).map(|host| (HostId(host), at(0)));
        rollout.restore(at(99_000), at(109_000), started, [(A, Status::Ok), (B, second)]);
        rollout.handle_heard(at(100_000), HostId(3));
        rollout.handle_online(at(100_000), (1..=6).map(HostId));
        play(&mut rollout, &[])
    };
    assert_eq!(restored(Status::Ok), ["Resend(HostId(3))", "start 4 5", "start 6"]);
    assert!(restored(Status::Failed)[0].starts_with("4 skipped"));
}

#[test]
fn a_restart_neither_reopens_a_wait_nor_ends_one_before_its_turn() {
    let hosts = (1..=3).map(|host| (HostId(host), true));
    let two_at_once = Pace { fanout: Some(2), ..Pace::default() };
    let mut rollout = Rollout::new(at(0), TIMEOUTS, two_at_once, hosts);
    rollout.restore(at(20_000), at(30_000), [(A, at(0))], []);
    rollout.handle_online(at(20_000), [B]);
    rollout.handle_timeout(at(40_000));
    rollout.handle_online(at(40_000), [A]);
    assert_eq!(actions(&mut rollout), ["start 2", "Cancel(HostId(1))"]);
}

#[test]
fn in_fixed_waves_no_host_takes_the_place_of_an_offline_one() {
    let pace = Pace { fixed_waves: true, ..pace("3,1", None) };
    let mut rollout = Rollout::new(at(0), TIMEOUTS, pace, (1..=5).map(|it| (HostId(it), true)));
    rollout.handle_online(at(0), [1, 2, 4, 5].map(HostId));
    assert_eq!(play(&mut rollout, &[]), ["start 1 2"]);
    rollout.handle_timeout(rollout.poll_timeout().unwrap());
    assert_eq!(play(&mut rollout, &[])[1..], ["start 4", "start 5"]);
}

#[test]
fn a_queued_host_waits_past_every_limit_and_then_starts() {
    const DAY: u64 = 86_400_000;
    let mut rollout = rollout(false);
    // One never got its grant, and the other was offline.
    assert!(rollout.has_waited_for(A) && rollout.has_waited_for(B));
    [A, B].into_iter().for_each(|host| rollout.handle_queued(at(1), host));
    rollout.handle_timeout(at(DAY));
    assert_eq!(actions(&mut rollout), ["Returned(HostId(2))"]);
    assert!(rollout.is_queued(A) && rollout.is_queued(B) && !rollout.may_grant(A));
    assert_eq!(rollout.poll_timeout(), None);

    rollout.handle_online(at(DAY), [A, B]);
    assert_eq!(actions(&mut rollout), ["Resend(HostId(1))", "start 2"]);
    assert_eq!(rollout.start_by(A), Some(at(DAY + TIMEOUTS.wait_ms)));
}

#[test]
fn a_queued_host_that_goes_offline_or_is_cancelled_still_ends() {
    let queued = || {
        let mut rollout = rollout(false);
        [A, B].into_iter().for_each(|host| rollout.handle_queued(at(1), host));
        rollout.handle_timeout(at(100_000));
        actions(&mut rollout);
        rollout
    };
    let mut gone = queued();
    [A, B].into_iter().for_each(|host| gone.handle_offline(at(100_000), host));
    assert_eq!(run_out(&mut gone), 100_000 + TIMEOUTS.lost_after_ms);
    assert_eq!(
        actions(&mut gone),
        [
            "2 unreachable: offline, and not back within 15s",
            "1 lost: started, then out of touch for 1m"
        ]
    );
    let mut cancelled = queued();
    cancelled.handle_stop(at(100_000), &cancel());
    assert_eq!(actions(&mut cancelled), ["2 skipped: cancelled", "Cancel(HostId(1))"]);
    assert_eq!(run_out(&mut cancelled), 100_000 + STOP_TIMEOUT_MS);
}
