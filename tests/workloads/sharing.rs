//! Quotas, preemption, reservations, and batch work in what production leaves idle.

use super::*;

const IDLE: &str = "command = 'exec sleep 1000'";

/// A shell's text that holds this many megabytes.
fn hold(megabytes: u32) -> String {
    format!("exec python3 -c \"import time; held = b'x' * {megabytes}_000_000; time.sleep(1000)\"")
}

#[test]
fn a_quota_is_checked_at_admission_and_a_refusal_gives_the_figures() {
    let fleet = Fleet::for_batches(1, &[]);
    fleet.add_user("ann", &["--can", "deploy", "--hosts", "h*", "--as", "*"]);
    let ann = |words: &str| fleet.run_as("ann", &Vec::from_iter(words.split(' ')));
    fleet.write_workload("w", "count = 2", &format!("{IDLE}\ncpus = 1"), "");
    ann("deploy w.toml").refuses("ann has no quota for production, and w asks for 2 CPUs");
    ann("batch -a --cpus 1 --count 9 --priority best-effort -- true").exits(0);
    ann("quota set ann --priority production").refuses("admin");
    fleet.covey("quota set ann --priority best-effort --cpus 1").refuses("needs no quota");
    fleet.covey("quota set ann --priority production --cpus 2.5").exits(0);
    ann("deploy w.toml").exits(0);
    fleet.covey("workload scale w 3").refuses("ann's quota for production is 2.5 CPUs; other workloads have 0 CPUs, and w asks for 3 CPUs");
    ann("batch -a --priority production --cpus 1 -- true").refuses("other workloads have 2 CPUs");
    ann("batch -a --priority production -- true").refuses("must say what it needs, by `cpus`");
    for _ in 0..2 {
        ann("batch -a --priority production --cpus 0.5 -- true").exits(0);
    }
    assert_says(&ann("quota list").stdout, "2 of 2.5");
    fleet.covey("quota remove ann --priority production").exits(0);
    ann("workload scale w 1 --wait").exits(0);
    ann("workload scale w 2").refuses("no quota");
}

#[test]
fn production_preempts_the_least_from_the_lowest_band_and_the_victims_run_again_with_no_retry() {
    let fleet = Fleet::for_batches(1, &[]);
    let task = "command = '''trap 'sleep 0.3; echo $COVEY_WORKLOAD >>$FLEET/order; exit 1' TERM; echo x 0 $$ >>$FLEET/starts; until [ -e $FLEET/go ]; do sleep 0.05; done'''\ncpus = 1";
    for (name, top) in [("b", "count = 3"), ("e", "priority = 'best-effort'")] {
        fleet.write_workload(name, &format!("kind = 'batch'\nretries = 0\n{top}"), task, "");
        fleet.covey(&format!("deploy {name}.toml --detach")).exits(0);
    }
    fleet.pids(4);
    fleet.write_workload(
        "w",
        "",
        "command = 'echo w >>$FLEET/order; exec sleep 1000'\ncpus = 2",
        "",
    );
    let plan = fleet.covey("deploy w.toml --dry-run").exits(0).stdout;
    assert!(
        plan.contains("preempt e/0 (best-effort) on h1") && plan.matches("preempt b/").count() == 1,
        "{plan}"
    );
    fleet.covey("deploy w.toml").exits(0);
    let order = fs::read_to_string(fleet.path("order")).unwrap();
    assert!(["b\ne\nw\n", "e\nb\nw\n"].contains(&&*order), "{order}");
    fleet.wait_to_show("e", "state reason", "pending preempted");

    fleet.write_workload("m", "priority = 'monitoring'", &format!("{IDLE}\ncpus = 3"), "");
    assert!(!fleet.covey("deploy m.toml --dry-run").stdout.contains("preempt"));
    fs::write(fleet.path("go"), "").unwrap();
    assert_says(&fleet.covey("deploy b.toml").exits(0).stdout, "3 of 3 finished, 1 preemption");
    fleet.wait_to_show("e", "state restarts", "finished 0");
}

#[test]
fn a_reservation_holds_room_for_its_owners_workloads_alone() {
    let fleet = Fleet::for_batches(2, &["--reclaim-after", "100ms"]);
    fleet.deploy("pool", "kind = 'reservation'\ncount = 2", "cpus = 3").exits(0);
    assert!(
        fleet
            .covey("hosts --json")
            .json()
            .iter()
            .all(|it| it["capacity"]["requested"]["cpus"] == 3.0)
    );
    fleet.batch("--name outside --cpus 2 --detach", "true").exits(0);
    fleet.deploy("w", "inside = 'pool'\ncount = 2", &format!("{IDLE}\ncpus = 2")).exits(0);
    fleet.batch("--inside pool --cpus 1 --count 5", "true").exits(0);
    fleet.batch("--inside pool --cpus 4", "true").refuses("pool holds 3 CPUs");
    fleet.add_user("ann", &["--can", "deploy", "--hosts", "h*", "--as", "*"]);
    fleet
        .run_as("ann", &batch_words("--inside pool", "true"))
        .refuses("ann has no reservation named pool");
    fleet.covey("workload stop pool").refuses("while w runs inside it");
    fleet.covey("workload scale pool 1").refuses("cannot shrink");

    let before = fleet.shown("w", "id");
    fleet.deploy("pool", "kind = 'reservation'\ncount = 2", "cpus = 3.5").exits(0);
    assert_eq!((fleet.shown("w", "id"), &*fleet.shown("outside", "state")), (before, "pending"));
    fleet.covey("workload stop w").exits(0);
    fleet.covey("workload stop pool").exits(0);
    fleet.wait_to_show("outside", "state", "finished");
}

#[test]
fn batch_work_borrows_what_production_leaves_idle_and_is_evicted_when_production_needs_it() {
    let fleet = Fleet::for_batches(1, &["--resource", "memory=400MB", "--reclaim-after", "200ms"]);
    if !needs(
        "cgroups that it can write",
        !fleet.covey("hosts --json").stdout.contains("no-cgroups"),
    ) {
        return;
    }
    let task = format!(
        "command = '''until [ -e $FLEET/rise ]; do sleep 0.1; done; {}'''\ncpus = 4\nmemory = '400MB'",
        hold(250)
    );
    fleet.deploy("w", "", &task).exits(0);
    fleet
        .batch("--name b --count 2 --cpus 1 --memory 150MB --retries 0 --detach", &hold(100))
        .exits(0);
    fleet.wait_to_show("b", "state", "running, running");
    let capacity = || fleet.covey("hosts --json").json().remove(0)["capacity"].take();
    wait_for("their use", || {
        (capacity()["used"]["memory_bytes"].as_u64()? > 200_000_000).then_some(())
    });
    assert_eq!(
        (&capacity()["requested"]["cpus"], &capacity()["lent"]["memory_bytes"]),
        (&6.0.into(), &300_000_000.into())
    );
    assert_says(&fleet.covey("hosts").stdout, "LENT");
    assert_says(&fleet.covey("stats").stdout, "2 CPUs, 300.00 MB");
    assert_says(&fleet.covey("workload show w").stdout, "Suggested: cpus = 0.");

    fs::write(fleet.path("rise"), "").unwrap();
    fleet.wait_to_show("b", "state reason", "running null, pending preempted");
    assert_eq!(fleet.shown("w", "healthy restarts"), "true 0");
}

#[test]
fn a_quota_counts_what_is_stopping_and_what_more_retries_would_run_again() {
    let fleet = Fleet::for_batches(1, &[]);
    fleet.covey("quota set admin --priority batch --cpus 2").exits(0);
    fleet.deploy("failed", "kind = 'batch'\nretries = 0", "command = 'false'\ncpus = 2").exits(1);
    let deaf = "command = \"trap '' TERM; echo x 0 $$ >>$FLEET/starts; exec sleep 1000\"\ncpus = 2\nstop_within = '2m'";
    fleet.deploy("deaf", "priority = 'batch'", deaf).exits(0);
    let pid = fleet.pids(1).remove(0);
    let more_retries =
        || fleet.deploy("failed", "kind = 'batch'\nretries = 1", "command = 'false'\ncpus = 2");
    more_retries().refuses("other workloads have 2 CPUs");
    let stop = fleet.spawn(&["workload", "stop", "deaf"]);
    fleet.wait_to_show("deaf", "state", "stopping");
    more_retries().refuses("other workloads have 2 CPUs");
    kill(&pid);
    stop.wait().exits(0);
    more_retries().exits(1);
}

#[test]
fn a_reservation_takes_nothing_new_while_it_may_yet_shrink_back() {
    let fleet = Fleet::for_batches(1, &[]);
    fleet.deploy("pool", "kind = 'reservation'", "cpus = 1").exits(0);
    fleet.write_workload("pool", "kind = 'reservation'\ncount = 3", "cpus = 2", "");
    fleet.covey("deploy pool.toml --detach").exits(0);
    fleet.batch("--inside pool --cpus 2", "true").refuses("has yet to get its new room");
}
