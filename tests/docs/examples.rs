//! The flows in `examples/`, and the one that the manual opens with.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;

fn example(name: &str) -> String {
    format!("{}/../../examples/{name}.flow", env!("CARGO_MANIFEST_DIR"))
}

fn params<'a>(pairs: &[&'a str]) -> Vec<&'a str> {
    pairs.iter().flat_map(|pair| ["--param", pair]).collect()
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_release_rolls_out_and_a_bad_one_rolls_back() {
    let fleet = Fleet::start(4);
    fleet.run(&["group", "set", "web", "h[2-4]"]).exits(0);
    ["drain", "undrain"]
        .iter()
        .for_each(|it| fleet.give_program(1, it, &format!("echo {it}:$1 >>../trace")));
    for host in 2..=4 {
        fleet.give_program(host, "restart", "cp current/bad_on running");
        fleet.give_program(host, "healthy", "! grep -q $COVEY_HOST running");
        std::os::unix::fs::symlink("releases/0", fleet.workdir(host).join("current")).unwrap();
    }
    for (version, bad_on, code) in [("1", "none", 0), ("2", "h3", 1)] {
        write(&fleet.workdir(1).join("out/bad_on"), bad_on);
        let mut tar = Command::new("tar");
        assert!(
            tar.args(["cf", &format!("app-{version}.tar"), "bad_on"])
                .current_dir(fleet.workdir(1).join("out"))
                .status()
                .unwrap()
                .success()
        );
        _ = fs::remove_file(fleet.path("trace"));
        let version = format!("version={version}");
        let flags = params(&[&version, "balancer=h1", "builder=h1", "at_once=1", "patience=3"]);
        fleet.run(&[&["run", &example("release")], &flags[..]].concat()).exits(code);
        for host in 2..=4 {
            assert_eq!(
                fs::read_link(fleet.workdir(host).join("current")).unwrap(),
                Path::new("releases/1")
            );
        }
    }
    assert_eq!(
        fleet.trace(),
        "drain:h2 undrain:h2 drain:h3 drain:h2 undrain:h2 drain:h3 undrain:h3"
    );
}

#[test]
fn a_backup_reaches_each_vault_as_a_delta_and_old_ones_go() {
    let fleet = Fleet::start(3);
    let mut data = random_bytes(4 * MIB);
    fleet.give_program(1, "dump", "cp data $1/$COVEY_JOB.sql && echo $COVEY_JOB.sql");
    for night in 0..3 {
        data[night] ^= 1;
        write(&fleet.workdir(1).join("data"), &data);
        let ended = fleet
            .run(
                &[
                    &["run", &example("backup"), "--json"],
                    &params(&["db=h1", "vaults=h[2-3]", "keep=2"])[..],
                ]
                .concat(),
            )
            .exits(0);
        let received: u64 =
            ended.json().iter().filter_map(|it| it["received_bytes"].as_u64()).sum();
        assert_eq!(received < MIB as u64, night > 0, "{received}");
        for vault in [2, 3].map(|host| fleet.workdir(host).join("backups/h1")) {
            assert!(fs::read(vault.join(ended.id() + ".sql")).unwrap() == data);
            assert_eq!(names_in(&vault).len(), (night + 1).min(2));
        }
    }
    assert!(names_in(&fleet.workdir(1).join("dumps")).is_empty());
}

#[test]
fn schedules_pull_logs_and_keep_config_in_sync() {
    let fleet = Fleet::start(3);
    let [logs, store, config] = ["logs", "store", "config"].map(|it| fleet.path(it));
    for name in ["gamesvr1.log", "gamesvr1.log.gz"].iter() {
        write(&logs.join(name), "log");
    }
    let [from, to] =
        [("from", &logs), ("to", &store)].map(|(name, path)| format!("{name}={}", path.display()));
    let add = [
        "schedule",
        "add",
        "logs",
        "--cron",
        "30 2 * * *",
        "--tz",
        "Asia/Shanghai",
        &example("nightly-logs"),
    ];
    fleet.run(&[&add[..], &params(&["hosts=h[2-3]", "store=h1", &from, &to])].concat()).exits(0);
    fleet.run(&["schedule", "run", "logs"]).exits(0);
    let day = store.join(names_in(&store).pop().unwrap());
    for host in ["h2", "h3"].iter() {
        assert_eq!(names_in(&day.join(host)), ["gamesvr1.log"]);
    }

    // These hosts share one disk, so each has the folder in a place of its own.
    let text = fs::read_to_string(example("sync-config"))
        .unwrap()
        .replace("/ /{folder}/", "/ /{folder}-{host}/");
    write(&fleet.path("flow"), text);
    write(&config.join("app.conf"), "new");
    write(&fleet.path("config-h2/stale.conf"), "old");
    let folder = format!("folder={}", config.display());
    fleet
        .run(
            &[
                &["schedule", "add", "config", "--cron", "* * * * * *", "flow"],
                &params(&["hosts=h[1-2]", "origin=h1", &folder])[..],
            ]
            .concat(),
        )
        .exits(0);
    wait_for("the sync", || (names_in(&fleet.path("config-h2")) == ["app.conf"]).then_some(()));
}

#[test]
fn the_manuals_flow_runs_as_it_stands() {
    let manual = include_str!("../../docs/flows.md");
    let text = manual.split("```").nth(1).unwrap();
    let mut fleet = Fleet::empty(&[]);
    let names = ["build1", "lb1", "web1", "web2", "db1", "db2", "game1", "files1"];
    fleet.start_master();
    let token = fleet.token(&["--uses", "8"]);
    for (host, name) in (1..).zip(names) {
        for program in ["drain", "install", "migrate", "check", "rollback"] {
            fleet.give_program(
                host,
                program,
                &format!(
                    "echo {program}:$COVEY_HOST:$1 >>{}\ntest \"$1\" != bad",
                    fleet.path("trace").display()
                ),
            );
        }
        ["out/app-1.4.tar", "out/app-bad.tar", "var/log/game/gamesvr7.log"]
            .iter()
            .for_each(|file| write(&fleet.path(&format!("root{host}/{file}")), name));
        let mut agent = fleet.agent(host);
        agent
            .args(["--name", name, "--token", &token])
            .env("COVEY_ADVERTISE", fleet.address(host, 7442).to_string());
        let Some(mut agent) =
            fleet.with_own_folders(host, &agent, &["out", "srv", "var", "pullback"])
        else {
            return;
        };
        fleet.replace_agent(host, &mut agent);
    }
    [("web", "web*"), ("game", "game*")]
        .iter()
        .for_each(|(name, set)| _ = fleet.run(&["group", "set", name, set]).exits(0));
    fleet.flow(text, &["--param", "version=1.4"]).exits(0);
    assert_eq!(fs::read_to_string(fleet.path("root4/srv/app/app-1.4.tar")).unwrap(), "build1");
    assert!(paths_in(&fleet.path("root8/pullback")).ends_with("/gamesvr7.log"));
    assert_says(&fleet.flow(text, &["--param", "version=bad"]).exits(1).stderr, "rolled back");
    assert!(
        fleet.trace().ends_with("rollback:web1:")
            && fleet.trace().matches("install:web2").count() == 1
    );
}
