use covey_report::Stream;
use covey_wire::{Down, InputSource};

use super::*;
use crate::testing::*;

const RELEASE: &str = "command ReleaseSupervisor";
const ADOPT: &str = "command AdoptSupervisor";

fn gone(host: &mut Host, remains: Remains) {
    host.command(JOB, CommandEvent::SupervisorGone(remains));
    host.flush_journal();
}

#[test]
fn a_command_runs_only_once_its_record_is_durable_and_keeps_its_supervisor_until_its_result_is() {
    let mut host = Host::new();
    host.reserve_command(JOB);
    host.start(&spec(JOB, exec()));
    host.assert_quiet();
    host.flush_journal();
    host.end_command(JOB, Outcome::ok());
    assert_eq!(host.take(), ["command Run", "result 1 ok"]);
    host.flush_journal();
    assert_eq!(host.take(), [RELEASE]);
}

#[test]
fn no_crash_makes_a_command_run_twice_unless_a_defect_is_planted() {
    for (defect, expected_runs) in [
        (None, 1),
        (Some(Defect::JournalIsLost), 2),
        (Some(Defect::StartsBeforeJournal), 2),
        (Some(Defect::LostCommandsStartOver), 2),
    ] {
        let mut host = Host::with_defect(defect);
        let mut runs = 0;
        for _ in 0..2 {
            host.start(&spec(JOB, exec()));
            host.command(JOB, CommandEvent::Reserved(Ok(RunId::first(1))));
            // The host crashes as soon as the command has started.
            let mut effects = host.take();
            if !effects.contains(&"command Run".into()) {
                host.flush_journal();
                effects = host.take();
            }
            runs += effects.iter().filter(|effect| *effect == "command Run").count();
            host.restart();
            gone(&mut host, Remains::Nothing { output_bytes: [0; 2] });
            host.connect();
        }
        assert_eq!(runs, expected_runs, "{defect:?}");
    }
}

#[test]
fn a_command_that_cannot_be_journalled_does_not_run() {
    let mut host = Host::new();
    host.reserve_command(JOB);
    host.fail_journal();
    assert_eq!(host.take(), ["result 1 lost HostLost", RELEASE]);
}

#[test]
fn a_cancel_ends_a_command_in_each_state() {
    let cancel = || Down::Cancel { job: JOB, discard: false };
    let cancelled = "result 1 cancelled Cancelled";

    let mut host = Host::new();
    host.start(&spec(JOB, exec()));
    host.receive(cancel());
    host.command(JOB, CommandEvent::Reserved(Ok(RunId::first(1))));
    host.flush_journal();
    assert_eq!(host.take(), ["command ReserveSupervisor", RELEASE, cancelled]);

    let mut host = Host::new();
    host.reserve_command(JOB);
    host.receive(cancel());
    host.flush_journal();
    assert_eq!(host.take(), [cancelled, RELEASE]);

    let mut host = Host::new();
    host.run_command(JOB);
    host.receive(cancel());
    assert_eq!(host.take(), ["command Cancel"]);
}

#[test]
fn a_restarted_agent_takes_the_result_that_a_supervisor_left() {
    let mut host = Host::new();
    host.run_command(JOB);
    host.restart();
    gone(&mut host, Remains::Result { outcome: Outcome::ok().into(), tails: vec![output("bye")] });
    assert_eq!(host.take(), [ADOPT, "hello [1]", "output 1 bye", "result 1 ok", RELEASE]);
}

#[test]
fn a_command_that_its_supervisor_never_got_is_asked_for_again() {
    let mut host = Host::new();
    host.run_command(JOB);
    host.restart();
    gone(&mut host, Remains::Unused);
    host.connect();
    assert_eq!(host.take(), [ADOPT, "hello [1]", RELEASE, "Reconnect", "hello []"]);
    host.run_command(JOB);
}

#[test]
fn a_command_whose_supervisor_left_nothing_is_lost_and_the_cause_names_a_reboot() {
    for (boot_id, cause) in [("", "supervisor was killed"), ("another", "the host restarted")] {
        let mut host = Host::new();
        host.run_command(JOB);
        host.config.boot_id = boot_id.into();
        host.restart();
        gone(&mut host, Remains::Nothing { output_bytes: [3, 0] });
        assert_eq!(host.take(), [ADOPT, "hello [1]", "result 1 lost HostLost", RELEASE]);
        assert!(format!("{:?}", host.disk.records.last()).contains(cause));
    }
}

#[test]
fn a_request_for_input_is_repeated_on_a_new_link_and_answered_once() {
    let mut host = Host::new();
    host.run_command(JOB);
    let request = InputRequest { source: InputSource::Stdin, offset: 4 };
    host.command(JOB, CommandEvent::NeedsInput(request));
    host.connect();
    for offset in [0, 4, 4] {
        let request = InputRequest { offset, ..request };
        let chunk = InputChunk { request, bytes: "more".into(), end: None };
        host.receive(Down::Input { job: JOB, chunk });
    }
    host.connect();
    assert_eq!(
        host.take(),
        ["InputRequest", "hello [1]", "InputRequest", "command Input", "hello [1]"]
    );
}

#[test]
fn a_running_command_reports_four_times_before_it_would_be_lost() {
    let mut host = Host::new();
    host.run_command(JOB);
    host.wait(60_000);
    assert_eq!(host.take(), ["progress 1"; 4]);
}

#[test]
fn a_supervisor_hears_of_a_reader_once_for_each_half_segment_or_second() {
    let mut host = Host::new();
    host.run_command(JOB);
    let half = config().spool_segment_bytes / 2;
    let told = [(0, 0), (0, half - 1), (0, half), (1001, half)].map(|(wait_ms, offset)| {
        host.wait(wait_ms);
        let request = ReadRequest { reader: Some(1), stream: Stream::Stdout, offset, length: 1 };
        host.receive(Down::Read { id: 1, job: JOB, request });
        host.take().contains(&"command Reading".into())
    });
    assert_eq!(told, [true, false, true, true]);
}

#[test]
fn a_shell_ends_once_the_master_has_been_silent_for_too_long() {
    let covey_spec::Operation::Exec(plain) = exec() else { unreachable!() };
    let terminal = Some(covey_spec::Terminal { client: [0; 32].into(), size: Default::default() });
    let shell = spec(JOB, covey_spec::Operation::Exec(Exec { terminal, ..plain }));
    let mut host = Host::new();
    host.start(&shell);
    host.command(JOB, CommandEvent::Reserved(Ok(RunId::first(1))));
    host.flush_journal();
    let is_cancelled_within = |host: &mut Host, ms| {
        host.wait(ms);
        host.take().contains(&"command Cancel".into())
    };
    assert!(!is_cancelled_within(&mut host, shell.lost_after_ms - 1));
    host.receive(Down::Heartbeat { now_ms: 1 });
    assert!(!is_cancelled_within(&mut host, shell.lost_after_ms - 1));
    assert!(is_cancelled_within(&mut host, shell.lost_after_ms));
}
