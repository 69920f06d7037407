//! What a real relay has of the jobs that pass it, in its memory and on its disk.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::support::*;

const MARKER: &str = "Zq7marker";

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

/// All of a process's writable memory, and of the files that it has open. A bridge's cache has no name.
fn holdings_of(process: &Process) -> [Vec<u8>; 2] {
    let folder = format!("/proc/{}", process.id());
    process.signal(Signal::STOP);
    // A signal takes a moment to reach each thread, and until then memory may be unmapped.
    wait_for("every thread to stop", || {
        let mut threads = fs::read_dir(format!("{folder}/task")).unwrap();
        let status_of = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
        threads
            .all(|thread| status_of(thread.unwrap()).is_ok_and(|it| it.contains("T (stopped)")))
            .then_some(())
    });
    let file = File::open(format!("{folder}/mem")).unwrap();
    let mut memory = Vec::new();
    for line in fs::read_to_string(format!("{folder}/maps"))
        .unwrap()
        .lines()
        .filter(|it| it.contains(" rw"))
    {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
        let mut region = vec![0; (end - start) as usize];
        file.read_exact_at(&mut region, start).unwrap();
        memory.extend(region);
    }
    let open = fs::read_dir(format!("{folder}/fd")).unwrap().map(|entry| entry.unwrap().path());
    let files =
        open.filter(|path| path.is_file()).flat_map(|path| fs::read(path).unwrap()).collect();
    process.signal(Signal::CONT);
    [memory, files]
}

#[test]
fn a_relay_has_nothing_of_a_job_that_only_passes_it() {
    if !needs("root, to read a process's memory", is_root()) {
        return;
    }
    let fleet = Fleet::start(3);
    fleet.apply_zones("[zone.far]\nrelays = 'h1'\nhosts = 'h[2-3]'");
    let relay = fleet.agent_process(1);
    let hash = blake3::hash(b"1234");
    let assert_blind = |what: &str| {
        for held in holdings_of(relay) {
            assert!(
                !contains(&held, MARKER.as_bytes()) && !contains(&held, hash.as_bytes()),
                "{what}"
            );
        }
    };
    let run = |args: &[&str]| fleet.client(&[&args[..1], &["-w", "h[2-3]"], &args[1..]].concat());

    fs::write(
        fleet.path("script"),
        format!("#!/bin/sh\ncat; echo {MARKER} $1 $WORD >&2; yes {MARKER} | head -n 99999"),
    )
    .unwrap();
    let mut exec = run(&["exec", "--env", &format!("WORD={MARKER}"), "--script", "script", MARKER]);
    assert_says(
        &Process::spawn(exec.stdin(File::open(fleet.path("script")).unwrap()))
            .wait()
            .exits(0)
            .stdout,
        MARKER,
    );
    assert_blind("a script");
    Process::spawn(&mut run(&["exec", "--argv", MARKER])).wait().exits(1);
    assert_blind("an error");
    assert_says(&fleet.run(&["shell", "h2", "--", "echo", MARKER]).exits(0).stdout, MARKER);
    assert_blind("a shell");
    fs::write(fleet.path(MARKER), "1234").unwrap();
    Process::spawn(&mut run(&["push", MARKER, "."])).wait().exits(0);
    assert_blind("a small file");

    // Random bytes are not compressed, which would hide the marker. The push is held while the bridge has its cache.
    let mut bytes = random_bytes(48 * MIB);
    bytes
        .chunks_mut(4096)
        .for_each(|block| block[..MARKER.len()].copy_from_slice(MARKER.as_bytes()));
    fs::write(fleet.path("source"), &bytes).unwrap();
    let push =
        Process::spawn(&mut run(&["push", "--json", "--limit-rate", "1MB/s", "source", "copy"]));
    let id = push.job_id();
    wait_for("the bridge's cache", || (holdings_of(relay)[1].len() > 2 * MIB).then_some(()));
    fleet.run(&["job", "set", &id, "--limit-rate", "100kB/s"]).exits(0);
    assert_blind("a large file");
    fleet.run(&["job", "set", &id, "--limit-rate", "none"]).exits(0);
    push.wait().exits(0);
    assert!(fs::read(fleet.path("h3/copy")).unwrap() == bytes);
    assert_eq!(file_containing(&fleet.path("data1"), MARKER.as_bytes(), &[]), None);

    // The search does find what a relay has.
    fleet.run(&["exec", "-w", "h1", "--detach", "sleep 5; echo", MARKER]).exits(0);
    wait_for("the relay's own job", || {
        contains(&holdings_of(relay)[0], MARKER.as_bytes()).then_some(())
    });
}
