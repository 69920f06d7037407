//! `covey sync`.

use std::fs;

use crate::support::*;

/// Each run of the command leaves a line in the host's file `runs`.
const NOTE_RUN: &str = "echo $COVEY_VERSION >>runs";

impl Fleet {
    /// Publishes the first version, and adds the sync `app` of its tag `prod`.
    #[track_caller]
    fn add_sync(&self, flags: &str, then: &str) {
        self.put_version("1");
        self.covey("artifact tag app:1 prod").exits(0);
        let add = format!("sync add app artifact://app:prod app {flags} --then");
        self.run(&Vec::from_iter(add.split(' ').chain([then]))).exits(0);
    }

    #[track_caller]
    fn release_version(&self, version: &str) {
        self.put_version(version);
        self.covey(&format!("artifact tag app:{version} prod")).exits(0);
    }

    fn sync_hosts(&self) -> String {
        let hosts = self.covey("sync show app --json").exits(0).json();
        let text = |value: &serde_json::Value| value.as_str().unwrap_or("-").to_owned();
        Vec::from_iter(
            hosts.iter().map(|it| ["host", "version", "state"].map(|key| text(&it[key])).join(" ")),
        )
        .join(", ")
    }

    #[track_caller]
    fn wait_for_sync_hosts(&self, expected: &str) {
        wait_for(expected, || (self.sync_hosts() == expected).then_some(()));
    }

    fn runs_on(&self, host: u8) -> String {
        fs::read_to_string(self.workdir(host).join("runs")).unwrap_or_default().replace('\n', " ")
    }
}

#[test]
fn hosts_that_return_or_gain_the_label_catch_up_and_skip_versions() {
    let mut fleet = Fleet::start(3);
    fleet.covey("hosts label h[1-2] role=web").exits(0);
    fleet.add_sync("--where role=web", NOTE_RUN);
    assert_says(&fleet.covey("sync wait app").exits(0).stdout, "2 of 2 hosts have version 1");
    fs::write(fleet.workdir(2).join("app/own.log"), "").unwrap();
    fleet.kill_agent(2);
    for version in ["2", "3"] {
        fleet.release_version(version);
        fleet.wait_for_sync_hosts(&format!("h1 {version} current, h2 1 offline"));
    }
    fleet.covey("artifact remove app:2").exits(0);
    fleet.covey("artifact remove app:prod").refuses("the sync app follows");
    fleet.start_agent(2);
    fleet.covey("hosts label h3 role=web").exits(0);
    fleet.wait_for_sync_hosts("h1 3 current, h2 3 current, h3 3 current");
    assert_eq!([1, 2, 3].map(|host| fleet.runs_on(host)), ["1 2 3 ", "1 3 ", "3 "]);
    assert_eq!(paths_in(&fleet.workdir(2).join("app")), "lib lib/only-in-3 own.log version");

    fleet.covey("sync pause app").exits(0);
    fleet.covey("artifact tag app:1 prod").exits(0);
    assert_says(&fleet.covey("sync wait app").exits(1).stdout, "is paused");
    fleet.covey("sync resume app").exits(0);
    fleet.covey("sync wait app").exits(0);
    assert_eq!([1, 2, 3].map(|host| fleet.version_on(host)), ["1"; 3]);
    assert_says(&fleet.audited("submit"), "admin: sync app, on 3 hosts");
}

#[test]
fn a_bad_release_stops_at_its_first_wave_and_late_hosts_get_the_one_before() {
    let mut fleet = Fleet::start_with(3, &["--alert-after", "1s"]);
    fleet.covey("hosts drain h3").exits(0);
    fleet.add_sync("-a --atomic --batch 1", &format!("{NOTE_RUN}; [ $COVEY_VERSION != bad ]"));
    fleet.covey("sync wait app").exits(0);
    fleet.release_version("bad");
    let halted = fleet.covey("sync wait app").exits(1);
    assert_says(&halted.stdout, "is halted");
    assert_says(&halted.stderr, "h1: --then: ");
    wait_for("an alert", || fleet.covey("alerts").stdout.contains("app is halted").then_some(()));
    fleet.kill_master();
    fleet.start_master();
    fleet.covey("hosts undrain h3").exits(0);
    fleet.wait_for_sync_hosts("h1 bad failed, h2 1 behind, h3 1 behind");
    fleet.covey("artifact remove app:1").refuses("the sync app uses it");

    fleet.covey("artifact tag app:1 prod").exits(0);
    fleet.covey("sync wait app").exits(0);
    assert_eq!([1, 2, 3].map(|host| fleet.runs_on(host)), ["1 bad 1 ", "1 ", "1 "]);
}

#[test]
fn the_command_runs_once_across_a_crash_of_the_agent_and_of_the_master() {
    let mut fleet = Fleet::start(1);
    fleet.add_sync("-a", &format!("{NOTE_RUN}; {HOLD}"));
    wait_for("the command", || (fleet.runs_on(1) == "1 ").then_some(()));
    fleet.kill_master();
    fleet.restart_agent_alone(1);
    fleet.start_master();
    fleet.wait_for_sync_hosts("h1 1 behind");
    fleet.release();
    fleet.covey("sync wait app").exits(0);
    assert_eq!(fleet.runs_on(1), "1 ");
}

#[test]
fn drift_is_mended_with_the_rights_that_the_owner_has_then() {
    let fleet = Fleet::start(2);
    fleet.add_user("ann", &["--hosts", "h*", "--as", "*", "--can", "push,exec"]);
    fleet.put_version("1");
    fleet.covey("artifact share app --users ann").exits(0);
    fleet
        .run_as(
            "ann",
            &[
                "sync",
                "add",
                "app",
                "-a",
                "artifact://app:1",
                "app",
                "--every",
                "1s",
                "--then",
                NOTE_RUN,
            ],
        )
        .exits(0);
    fleet.covey("sync wait app").exits(0);
    fleet
        .covey("sync add again -w h1 artifact://app:1 app/")
        .refuses("already keeps that destination");
    fleet.covey("sync add again -a --pick 1 artifact://app:1 other").refuses("takes no --pick");
    fleet.covey("sync add again -a build-1 other").refuses("a sync's source is an artifact");

    fleet.covey("user grant ann --replace --hosts h1 --as * --can push,exec").exits(0);
    (1..=2).for_each(|host| fs::write(fleet.workdir(host).join("app/version"), "x").unwrap());
    wait_for("the mending", || (fleet.runs_on(1) == "1 1 ").then_some(()));
    fleet.wait_for_sync_hosts("h1 1 current, h2 1 failed");
    assert_says(&fleet.covey("sync show app").stdout, "ann lacks the right `push`");
    assert_eq!([1, 2].map(|host| fleet.version_on(host)), ["1", "x"]);
}

#[test]
fn a_flow_puts_tags_and_waits() {
    let fleet = Fleet::start(2);
    fleet.add_sync("-a --batch 1", "[ $COVEY_VERSION != 3 ]");
    make_folder(&fleet.path("build"), &[("version", "2")]);
    let flow = "param v\nartifact put app:{v} build\nartifact tag app:{v} prod\nsync wait app -u 1m\nverify -a artifact://app:{v} app";
    assert_eq!(fleet.flow(flow, &["--json", "--param", "v=2"]).exits(0).flow_outcome(), "ok");
    assert_eq!(fleet.version_on(2), "2");
    fs::write(fleet.path("build/version"), "3").unwrap();
    let failed =
        fleet.flow(&flow.replace("sync wait", "try sync wait"), &["--param", "v=3"]).exits(1);
    assert_says(&failed.stderr, "0 of 2 hosts have version 3");
    assert!(!failed.stderr.contains("2 of 2 hosts have version 3"));
    assert_says(&failed.stderr, "app is halted");
    fleet.covey("artifact tag app:2 prod --from 1").refuses("names version 3 and not 1");
    for _ in 0..2 {
        fleet.covey("artifact tag app:2 prod --from 3").exits(0);
    }
}

#[test]
fn a_file_takes_a_folders_name_only_if_the_sync_has_written_all_that_is_in_it() {
    let fleet = Fleet::start(2);
    fleet.add_sync("-a", "true");
    fleet.covey("sync wait app").exits(0);
    fs::write(fleet.workdir(2).join("app/lib/own.db"), "").unwrap();
    make_folder(&fleet.path("flat"), &[("lib", "")]);
    fleet.covey("artifact put app:2 flat").exits(0);
    fleet.covey("artifact tag app:2 prod").exits(0);
    assert_says(&fleet.covey("sync wait app").exits(1).stderr, "a folder has that name");
    assert_eq!(paths_in(&fleet.workdir(1).join("app")), "lib");
    assert_eq!(paths_in(&fleet.workdir(2).join("app")), "lib lib/only-in-1 lib/own.db version");
}

#[test]
fn a_file_with_a_new_name_replaces_the_version_before_it() {
    let fleet = Fleet::start(1);
    make_folder(&fleet.workdir(1).join("app"), &[("own.log", "")]);
    make_folder(&fleet.path("jars"), &[("a-1.jar", "1"), ("a-2.jar", "2")]);
    for version in [1, 2] {
        fleet.covey(&format!("artifact put app:{version} jars/a-{version}.jar")).exits(0);
    }
    fleet.covey("artifact tag app:1 prod").exits(0);
    fleet
        .covey("sync add app -a artifact://app:prod app/ --delete")
        .refuses("--delete needs a folder");
    fleet.covey("sync add app -a artifact://app:prod app/").exits(0);
    fleet.covey("sync wait app").exits(0);
    fleet.covey("artifact tag app:2 prod").exits(0);
    fleet.covey("sync wait app").exits(0);
    assert_eq!(paths_in(&fleet.workdir(1).join("app")), "a-2.jar own.log");
    fleet.put_version("3");
    fleet.covey("artifact tag app:3 prod").refuses("between a file and a folder");
}

#[test]
fn a_failed_command_is_still_owed_after_the_host_or_the_sync_has_been_away() {
    let fleet = Fleet::start(1);
    fleet.covey("hosts label h1 role=web").exits(0);
    let then = format!("{NOTE_RUN}; [ -e mended ]");
    fleet.add_sync("--where role=web", &then);
    fleet.covey("sync wait app").exits(1);
    for role in ["db", "web"] {
        fleet.covey(&format!("hosts label h1 role={role}")).exits(0);
    }
    fleet.covey("sync wait app").exits(1);
    fleet.covey("sync remove app").exits(0);
    fs::write(fleet.workdir(1).join("mended"), "").unwrap();
    fleet
        .run(&["sync", "add", "app", "-a", "artifact://app:prod", "app", "--then", &then])
        .exits(0);
    fleet.covey("sync wait app").exits(0);
    assert_eq!(fleet.runs_on(1), "1 1 1 ");
}

#[test]
fn a_host_that_comes_into_two_syncs_of_one_destination_stays_with_the_first() {
    let fleet = Fleet::start(2);
    fleet.covey("hosts label h2 role=web").exits(0);
    fleet.add_sync("--where role=web", "true");
    fleet.put_version("2");
    fleet.covey("sync add other -w h1 artifact://app:2 ./app").exits(0);
    fleet.covey("sync wait other").exits(0);
    fleet.covey("hosts label h1 role=web").exits(0);
    assert_says(&fleet.covey("sync wait app").exits(1).stderr, "the sync other already keeps");
    let inside = fleet.workdir(1).join("app");
    fleet
        .run(&["sync", "add", "third", "-w", "h1", "artifact://app:1", inside.to_str().unwrap()])
        .exits(0);
    assert_says(&fleet.covey("sync wait third").exits(1).stderr, "the sync other already keeps");
    assert_eq!([1, 2].map(|host| fleet.version_on(host)), ["2", "1"]);
}

#[test]
fn a_release_in_waves_begins_when_the_drain_of_its_hosts_runs_out() {
    let fleet = Fleet::start(1);
    fleet.covey("hosts drain h1 --for 2s").exits(0);
    fleet.add_sync("-w h1 --batch 1", "true");
    fleet.covey("sync wait app -u 20s").exits(0);
}

#[test]
fn an_approver_sees_the_command_and_every_host_of_a_release() {
    let mut fleet = Fleet::start(2);
    fleet
        .add_user("ann", &["--hosts", "h*", "--as", "*", "--can", "push,exec", "--needs-approval"]);
    fleet.put_version("1");
    fleet.covey("artifact share app --users ann").exits(0);
    fleet.kill_agent(2);
    fleet
        .run_as(
            "ann",
            &["sync", "add", "app", "-a", "artifact://app:1", "app", "--then", "touch restarted"],
        )
        .exits(0);
    let shown = wait_for("the release", || {
        Some(fleet.covey("job pending").stdout).filter(|it| !it.is_empty())
    });
    assert_says(&shown, "on h[1-2]");
    assert_says(&shown, "touch restarted");
}

#[test]
fn a_wait_fails_if_someone_moves_the_tag_back() {
    let fleet = Fleet::start(1);
    fleet.add_sync("-a", &format!("[ $COVEY_VERSION = 1 ] || {{ {NOTE_RUN}; {HOLD}; }}"));
    fleet.covey("sync wait app").exits(0);
    fleet.release_version("2");
    let flow = "sync wait app --for 1";
    assert_says(&fleet.flow(flow, &["--json"]).exits(1).stdout, "names version 2 now");
    fleet.covey("artifact tag app:1 prod").exits(0);
    fleet.release();
    assert_says(&fleet.covey("sync wait app --for 2").exits(1).stderr, "names version 1 now");
}
