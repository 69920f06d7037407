//! Sending less: content that a host has, older versions, compression, and resuming.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use crate::support::*;

const SIZE: usize = 16 * MIB;

#[track_caller]
fn received(ended: &Ended, host: &str) -> usize {
    ended.results()[host]["received_bytes"].as_u64().unwrap() as usize
}

fn put(fleet: &Fleet, host: u8, name: &str, bytes: &[u8]) {
    fs::create_dir_all(fleet.workdir(host)).unwrap();
    fs::write(fleet.workdir(host).join(name), bytes).unwrap();
}

/// Waits until half of the payload has passed the first host's gate, and holds the rest.
fn start_and_hold(fleet: &Fleet, args: &[&str]) -> Process {
    fleet.gate(1).allow(SIZE / 2);
    let transfer = fleet.spawn(&[args, &["--json", "--lost-after", "5m"]].concat());
    fleet.gate(1).wait_until_shut();
    let done =
        |line: &str| serde_json::from_str::<serde_json::Value>(line).ok()?["done_bytes"].as_u64();
    wait_for("progress", || {
        transfer.stdout().lines().filter_map(done).find(|&it| it as usize > SIZE * 2 / 5)
    });
    transfer
}

#[test]
fn a_host_that_has_the_content_receives_nothing_and_serves_the_others() {
    let fleet = Fleet::start(2);
    let bytes = fleet.write_source(4 * MIB);
    put(&fleet, 1, "copy", &bytes);
    let inode = || fleet.workdir(1).join("copy").metadata().unwrap().ino();
    let before = inode();
    fleet.gate(2).allow(0);
    let push = fleet.push(&[]).wait().exits(0);
    assert_eq!(["h1", "h2"].map(|host| push.results()[host]["changed"].clone()), [false, true]);
    assert_eq!((received(&push, "h1"), inode()), (0, before));
    assert_eq!(push.results()["h1"]["blake3"], blake3::hash(&bytes).to_string());
    for host in 1..=2 {
        fleet.assert_holds(host, &bytes);
    }
}

#[test]
fn a_large_older_file_is_read_once_after_an_insertion_or_a_deletion() {
    let fleet = Fleet::start(1);
    let new = fleet.write_source(80 * MIB);
    let edit_at = 3 * MIB + 1000;
    let shorter = [&new[..edit_at], &new[edit_at + 8..]].concat();
    let longer = [&new[..edit_at], b"deleted", &new[edit_at..]].concat();
    for old in [shorter, longer] {
        put(&fleet, 1, "copy", &old);
        let before = fleet.agent_process(1).bytes_read();
        let push = fleet.push(&[]).wait().exits(0);
        let read = fleet.agent_process(1).bytes_read() - before;
        assert!(read < 82 * MIB && received(&push, "h1") < MIB / 4, "{read} {}", push.stdout);
        fleet.assert_holds(1, &new);
    }

    // Between two edits, bytes are at neither their old place nor their old distance from the end.
    let twice = [&new[..edit_at], &new[edit_at + 8..60 * MIB], &new[60 * MIB + 5..]].concat();
    put(&fleet, 1, "copy", &twice);
    assert!(received(&fleet.push(&[]).wait().exits(0), "h1") < MIB);
    fleet.assert_holds(1, &new);
}

#[test]
fn only_what_differs_from_an_older_version_is_received() {
    let fleet = Fleet::start(5);
    let new = fleet.write_source(SIZE);
    let mut in_place = new.clone();
    for at in 1..16 {
        in_place[at * MIB + 5000..][..4096].fill(0);
    }
    put(&fleet, 1, "copy", &in_place);
    put(&fleet, 2, "copy", &[&new[..1000], &new[1100..]].concat());
    put(&fleet, 3, "copy", &[&new[SIZE / 2 + 1..], &new[..SIZE / 2 + 1]].concat());
    put(&fleet, 4, "night-2", &new[7..]);
    put(&fleet, 5, "copy", &random_bytes(SIZE + 1));
    let push = fleet.push(&["--basis", "night-*"]).wait().exits(0);
    fs::remove_file(fleet.workdir(4).join("night-2")).unwrap();
    for host in 1..=5 {
        fleet.assert_holds(host, &new);
    }
    for host in ["h1", "h2", "h3", "h4"] {
        assert!(received(&push, host) < SIZE / 40, "{host} received {}", received(&push, host));
    }
}

#[test]
fn text_is_compressed_once_and_passed_on_so() {
    let fleet = Fleet::start(2);
    let text = String::from_iter((0..100_000).map(|line| format!("line {line} of a log\n")));
    fs::write(fleet.path("source"), &text).unwrap();
    fleet.gate(2).allow(0);
    let push = fleet.push(&["--limit-rate", "1MB/s"]).wait().exits(0);
    assert!(received(&push, "h1") < text.len() / 4 && received(&push, "h2") < text.len() / 4);
    fleet.assert_holds(2, text.as_bytes());
}

#[test]
fn a_push_resumes_after_the_death_of_its_target_or_its_client() {
    let mut fleet = Fleet::start(1);
    let bytes = fleet.write_source(SIZE);
    let args = ["push", "-w", "h1", "source", "copy"];
    for kills_target in [true, false] {
        let mut push = start_and_hold(&fleet, &args);
        if kills_target {
            fleet.restart_agent(1, &[]);
            fleet.open_gates();
        } else {
            drop(push);
            fleet.open_gates();
            push = fleet.spawn(&[&args[..], &["--json", "--limit-rate", "1GB/s"]].concat());
        }
        assert!(received(&push.wait().exits(0), "h1") < SIZE * 2 / 3);
        fleet.assert_holds(1, &bytes);
        fs::remove_file(fleet.workdir(1).join("copy")).unwrap();
    }
    assert_eq!(fleet.run(&["status", "--json"]).json()[0]["running_jobs"], 0);
}

#[test]
fn a_folder_resumes_after_the_death_of_a_source_host_or_of_a_pulling_client() {
    let mut fleet = Fleet::start(2);
    let bytes = random_bytes(SIZE);
    fs::create_dir_all(fleet.workdir(2).join("d")).unwrap();
    let parts = bytes[..SIZE / 4].chunks(20_000).chain([&bytes[SIZE / 4..]]);
    for (at, part) in parts.enumerate() {
        put(&fleet, 2, &format!("d/{at:04}"), part);
    }
    let expected = describe_folder(&fleet.workdir(2));

    let push = start_and_hold(&fleet, &["push", "-w", "h1", "h2:d", "."]);
    fleet.restart_agent(2, &[]);
    fleet.open_gates();
    assert!(received(&push.wait().exits(0), "h1") < SIZE * 5 / 4);
    assert!(describe_folder(&fleet.workdir(1)) == expected);

    let args = ["pull", "-w", "h1", "d", "out"];
    drop(start_and_hold(&fleet, &args));
    fleet.open_gates();
    assert!(
        received(
            &fleet.run(&[&args[..], &["--json", "--lost-after", "5m"]].concat()).exits(0),
            "h1"
        ) < SIZE * 2 / 3
    );
    assert!(describe_folder(&fleet.path("out/h1")) == expected);
}

#[test]
fn staging_that_is_never_resumed_is_removed_and_stale_bytes_in_it_are_not_trusted() {
    let mut fleet = Fleet::start(1);
    let interrupt = |fleet: &Fleet| {
        let push = start_and_hold(fleet, &["push", "-a", "source", "copy"]);
        push.signal(rustix::process::Signal::TERM);
        push.wait().exits(130);
        fleet.open_gates();
        assert_eq!(names_in(&fleet.workdir(1)).len(), 1);
    };
    let mut bytes = fleet.write_source(SIZE);
    interrupt(&fleet);
    fleet.restart_agent(1, &["--staging-keep", "0"]);
    wait_for("the staging to go", || names_in(&fleet.workdir(1)).is_empty().then_some(()));

    fleet.restart_agent(1, &[]);
    interrupt(&fleet);
    // A rerun that ends before it has looked through the staging must not take it away.
    fleet.gate(1).allow(64 << 10);
    let rerun = fleet.run(&["push", "-a", "-u", "0.5", "--limit-rate", "1kB/s", "source", "copy"]);
    fleet.open_gates();
    assert_eq!(
        (rerun.exits(1).stdout.contains("not done"), names_in(&fleet.workdir(1)).len()),
        (true, 1)
    );
    bytes[5] ^= 1;
    fs::write(fleet.path("source"), &bytes).unwrap();
    fleet.push(&[]).wait().exits(0);
    fleet.assert_holds(1, &bytes);
}

/// This tests only that a limited transfer cannot be fast. A benchmark measures how near it comes to the limit.
#[test]
fn a_jobs_limit_and_an_agents_cap_each_hold_a_transfer_back() {
    let mut fleet = Fleet::start(1);
    fleet.write_source(1_000_000);
    for (agent, job) in
        [(&[][..], &["--limit-rate", "1MB/s"][..]), (&["--limit-rate", "1MB/s"], &[])]
    {
        _ = fs::remove_file(fleet.workdir(1).join("copy"));
        fleet.restart_agent(1, agent);
        let began = Instant::now();
        fleet.push(job).wait().exits(0);
        assert!(began.elapsed().as_secs_f64() > 0.95);
    }
}

#[test]
fn a_huge_file_leaves_the_page_cache_as_it_found_it() {
    let fleet = Fleet::start(1);
    let cached_mib = |path: std::path::PathBuf| {
        let bytes = std::process::Command::new("fincore")
            .args(["-nbo", "RES"])
            .arg(path)
            .output()
            .unwrap()
            .stdout;
        str::from_utf8(&bytes).unwrap().trim().parse::<usize>().unwrap() / MIB
    };
    // This leaves only the first 40 MiB of a file in the cache.
    let load = |name: &str, size_mib: usize| {
        fs::write(fleet.path(name), random_bytes(size_mib * MIB)).unwrap();
        let file = fs::File::open(fleet.path(name)).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 40 << 20, None, rustix::fs::Advice::DontNeed).unwrap();
    };
    // The kernel may reclaim a few pages of its own accord.
    let is_as_loaded = |mib| (30..=40).contains(&mib);
    load("bystander", 50);
    if !needs("a temporary folder on a disk", cached_mib(fleet.path("bystander")) <= 40) {
        return;
    }
    // If a file that the push never touches has left the cache too, the kernel was short of memory.
    let [source, copy] = wait_for("a push during which the kernel kept its cache", || {
        let copy = fleet.workdir(1).join("copy");
        _ = fs::remove_file(&copy);
        load("bystander", 50);
        load("source", 160);
        fleet.push(&[]).wait().exits(0);
        let cached = [fleet.path("source"), copy].map(cached_mib);
        is_as_loaded(cached_mib(fleet.path("bystander"))).then_some(cached)
    });
    assert!(is_as_loaded(source) && copy == 0, "{source} and {copy} MiB are cached");
}
