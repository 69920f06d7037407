//! The hash index: what has not changed is not read, and nothing that has changed is missed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::support::*;

const LARGE: usize = 4 * MIB;
const SMALL: usize = 10_000;
const SMALL_FILES: usize = 400;
const TOTAL: usize = 2 * LARGE + SMALL_FILES * SMALL;
/// More than an agent reads besides the files, such as its index.
const OVERHEAD: usize = MIB / 2;

/// Two hosts on a file system that keeps ctime. `h1` has the folder `tree`, and `h2` gets `copy`.
struct Hosts {
    fleet: Fleet,
    mount: Mount,
}

impl Hosts {
    fn on_ext4() -> Option<Self> {
        Self::on(|fleet| Mount::image(fleet.path("disk"), &["mkfs.ext4"], &fleet.path("image")))
    }

    fn on(mount: impl FnOnce(&Fleet) -> Option<Mount>) -> Option<Self> {
        let fleet = Fleet::start(2);
        let hosts = Self { mount: mount(&fleet)?, fleet };
        fs::create_dir_all(hosts.path("tree/small")).unwrap();
        for name in ["a", "b"] {
            fs::write(hosts.path("tree").join(name), new_bytes(LARGE)).unwrap();
        }
        for number in 0..SMALL_FILES {
            fs::write(hosts.path(&format!("tree/small/{number}")), new_bytes(SMALL)).unwrap();
        }
        Some(hosts)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.mount.0.join(name)
    }

    /// The path as an argument.
    fn at(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    fn start_push(&self, flags: &[&str]) -> Process {
        let source = format!("h1:{}", self.at("tree/"));
        self.fleet
            .spawn(&[&["push", "--json", "-w", "h2", &source, &self.at("copy")], flags].concat())
    }

    /// Returns whether the copy changed, which must then be true to the source.
    #[track_caller]
    fn push(&self, flags: &[&str]) -> bool {
        let ended = self.start_push(flags).wait().exits(0);
        assert!(describe_folder(&self.path("tree")) == describe_folder(&self.path("copy")));
        ended.results()["h2"]["changed"].as_bool().unwrap()
    }

    /// How many bytes each agent reads from files during `work`.
    fn bytes_read(&self, work: impl FnOnce()) -> [usize; 2] {
        let count = |host| self.fleet.agent_process(host).bytes_read();
        let before = [1, 2].map(count);
        work();
        [count(1) - before[0], count(2) - before[1]]
    }

    #[track_caller]
    fn assert_push_reads_nothing(&self) {
        let read = self.bytes_read(|| assert!(!self.push(&[])));
        assert!(read.iter().all(|&bytes| bytes < OVERHEAD), "{read:?}");
    }
}

/// Bytes that no earlier call has given.
fn new_bytes(size: usize) -> Vec<u8> {
    static SEED: AtomicU64 = AtomicU64::new(0);
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(SEED.fetch_add(1, Ordering::Relaxed)).fill(&mut bytes);
    bytes
}

/// Does `change` to a file, and then puts its time of modification back if that has moved.
fn behind_its_time(path: &Path, change: impl FnOnce()) {
    let modified = || path.metadata().unwrap().modified().unwrap();
    let before = modified();
    change();
    if modified() != before {
        File::open(path).unwrap().set_modified(before).unwrap();
    }
}

fn overwrite_unseen(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    behind_its_time(path, || file.write_all_at(&new_bytes(16), 5000).unwrap());
}

#[test]
fn an_unchanged_push_reads_nothing_at_either_end_unless_it_is_told_to_rehash() {
    for mkfs in ["mkfs.ext4", "mkfs.xfs"] {
        let mount = |fleet: &Fleet| Mount::image(fleet.path("disk"), &[mkfs], &fleet.path("image"));
        let Some(hosts) = Hosts::on(mount) else { return };
        assert!(hosts.push(&[]));
        hosts.assert_push_reads_nothing();

        fs::write(hosts.path("tree/new"), new_bytes(LARGE)).unwrap();
        let [source, dest] = hosts.bytes_read(|| assert!(hosts.push(&[])));
        // The source reads a piece once to hash it, and once to send it.
        assert!(source < 2 * LARGE + OVERHEAD && dest < OVERHEAD, "{source} {dest}");
        hosts.assert_push_reads_nothing();

        let read = hosts.bytes_read(|| assert!(!hosts.push(&["--rehash"])));
        assert!(read.iter().all(|&bytes| bytes >= TOTAL + LARGE), "{read:?}");
        hosts.assert_push_reads_nothing();

        // This dry run could find a wrong hash, and saves none in its place.
        hosts.start_push(&["--rehash", "--delete", "--dry-run"]).wait().exits(0);
        assert!(hosts.bytes_read(|| assert!(!hosts.push(&[])))[1] >= TOTAL);
    }
}

#[test]
fn a_pull_uses_the_index_at_both_ends() {
    let Some(hosts) = Hosts::on_ext4() else { return };
    let sink = format!("h2:{}/", hosts.at("{host}"));
    let pull = |flags: &[&str]| {
        hosts
            .fleet
            .run(&[&["pull", "-w", "h1", &hosts.at("tree/"), &sink], flags].concat())
            .exits(0);
        assert!(describe_folder(&hosts.path("tree")) == describe_folder(&hosts.path("h1")));
    };
    pull(&[]);
    let read = hosts.bytes_read(|| pull(&[]));
    assert!(read.iter().all(|&bytes| bytes < OVERHEAD), "{read:?}");
    assert!(hosts.bytes_read(|| pull(&["--rehash"])).iter().all(|&bytes| bytes >= TOTAL));
    for path in ["tree/a", "h1/b", "tree/small/7", "h1/small/300"] {
        overwrite_unseen(&hosts.path(path));
    }
    pull(&[]);
}

#[test]
fn a_remembered_file_that_goes_during_a_pull_spoils_no_other() {
    let Some(hosts) = Hosts::on_ext4() else { return };
    let pull = |dest| hosts.fleet.spawn(&["pull", "-w", "h1", &hosts.at("tree/"), &hosts.at(dest)]);
    pull("first").wait().exits(0);
    hosts.fleet.gate(1).allow(MIB);
    let second = pull("second");
    hosts.fleet.gate(1).wait_until_shut();
    fs::remove_file(hosts.path("tree/small/99")).unwrap();
    hosts.fleet.open_gates();
    // The pull names the file, unless it has listed the folder again.
    second.wait();
    let copy = describe_folder(&hosts.path("second/h1"));
    let differs = |(path, entry): &(PathBuf, String)| copy.get(path) != Some(entry);
    let differing = describe_folder(&hosts.path("tree")).into_iter().filter(differs);
    assert_eq!(Vec::from_iter(differing.filter(|(path, _)| *path != *"small")), []);
}

#[test]
fn a_client_keeps_an_index_of_its_own_and_notices_bytes_that_have_rotted() {
    let Some(hosts) = Hosts::on_ext4() else { return };
    let marker = b"these bytes are about to rot on the disk";
    fs::write(hosts.path("file"), [&marker[..], &new_bytes(LARGE)].concat()).unwrap();
    let file = File::open(hosts.path("file")).unwrap();
    file.sync_all().unwrap();
    let push =
        |dest| hosts.fleet.run(&["push", "--json", "-w", "h2", &hosts.at("file"), &hosts.at(dest)]);
    push("first").exits(0);
    assert_eq!(names_in(&hosts.fleet.path("cache/covey/hash-index")).len(), 1);

    // The image has the marker twice, so both the source and its copy rot.
    let image = File::options().write(true).open(hosts.fleet.path("image")).unwrap();
    let blocks = fs::read(hosts.fleet.path("image")).unwrap();
    for (number, _) in blocks.chunks(1024).enumerate().filter(|(_, it)| it.starts_with(marker)) {
        image.write_all_at(b"rotten", number as u64 * 1024).unwrap();
    }
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    assert!(fs::read(hosts.path("file")).unwrap().starts_with(b"rotten"));

    let failed = push("second").exits(1);
    assert_says(&failed.stdout, "has other bytes than when it was last sent");
    assert!(!hosts.path("second").exists());
    push("second").exits(0);
    assert!(fs::read(hosts.path("second")).unwrap() == fs::read(hosts.path("file")).unwrap());
}

#[test]
fn a_change_that_restores_the_size_and_the_time_is_caught_at_either_end() {
    let Some(hosts) = Hosts::on_ext4() else { return };
    hosts.push(&[]);
    for path in ["tree/a", "copy/b", "tree/small/7", "copy/small/300"] {
        hosts.push(&[]);
        overwrite_unseen(&hosts.path(path));
        assert!(hosts.push(&[]), "{path}");
    }
}

#[test]
fn a_new_file_in_an_old_ones_inode_is_not_taken_for_it() {
    let Some(hosts) = Hosts::on_ext4() else { return };
    hosts.push(&[]);
    for path in ["tree/a", "copy/b"].map(|it| hosts.path(it)) {
        let inode = path.metadata().unwrap().ino();
        let spare = hosts.path("spare");
        behind_its_time(&path, || {
            fs::remove_file(&path).unwrap();
            // Other free inodes may be handed out first.
            let is_in_old_inode = |number: &u32| {
                let new = path.with_extension(number.to_string());
                fs::write(&new, "").unwrap();
                let is_old = new.metadata().unwrap().ino() == inode;
                let to =
                    if is_old { path.clone() } else { spare.with_extension(number.to_string()) };
                fs::rename(new, to).unwrap();
                is_old
            };
            (0..1000).find(is_in_old_inode).expect("ext4 reuses inodes");
            fs::write(&path, new_bytes(LARGE)).unwrap();
        });
        assert!(hosts.push(&[]), "{path:?}");
    }
}

#[test]
fn a_second_write_to_a_mapped_page_is_caught_at_either_end() {
    let script = "import mmap, sys\n\
        file = open(sys.argv[1], 'r+b')\n\
        page = mmap.mmap(file.fileno(), 4096)\n\
        for line in sys.stdin: page[:4] = line.encode()[:4]; print(flush=True)";
    let Some(hosts) = Hosts::on_ext4() else { return };
    let start = File::options().write(true).open(hosts.path("tree/a")).unwrap();
    start.write_all_at(b"same", 0).unwrap();
    hosts.push(&[]);
    for path in ["copy/a", "tree/a"].map(|it| hosts.path(it)) {
        let Some(mut python) = tool("python3") else { return };
        python.args(["-c", script]).arg(&path).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut writer = python.spawn().unwrap();
        let mut said = BufReader::new(writer.stdout.take().unwrap());
        let mut write = |bytes: &str| {
            writeln!(writer.stdin.as_mut().unwrap(), "{bytes}").unwrap();
            assert_eq!(said.read_line(&mut String::new()).unwrap(), 1);
        };
        // This leaves the page dirty, so that the next write would move no time by itself.
        behind_its_time(&path, || write("same"));
        assert!(!hosts.push(&[]));
        behind_its_time(&path, || write("else"));
        assert!(hosts.push(&[]), "{path:?}");
        drop(writer.stdin.take());
        writer.wait().unwrap();
    }
}

#[test]
fn a_write_in_the_instant_after_the_commit_is_caught() {
    let Some(hosts) = Hosts::on_ext4() else { return };
    hosts.push(&[]);
    let copy = hosts.path("copy/a");
    for _ in 0..5 {
        let old_inode = copy.metadata().unwrap().ino();
        fs::write(hosts.path("tree/a"), new_bytes(LARGE)).unwrap();
        let push = hosts.start_push(&[]);
        let began = std::time::Instant::now();
        while copy.metadata().unwrap().ino() == old_inode {
            assert!(began.elapsed().as_secs() < 90, "the push never committed");
            std::thread::yield_now();
        }
        overwrite_unseen(&copy);
        push.wait().exits(0);
        assert!(hosts.push(&[]));
    }
}

#[test]
fn a_file_system_that_does_not_keep_ctime_is_always_read() {
    let Some(hosts) = Hosts::on(|fleet| Mount::tmpfs(fleet.path("disk"), "64m")) else { return };
    hosts.push(&[]);
    assert!(hosts.bytes_read(|| assert!(!hosts.push(&[]))).iter().all(|&bytes| bytes >= TOTAL));
}

#[test]
fn each_user_has_an_index_that_only_the_agent_can_read() {
    let Some(mut hosts) = Hosts::on_ext4() else { return };
    if !hosts.fleet.give_accounts(1, "auth = \"fleet\"") {
        return;
    }
    // Only its owner can find out that a file which has just been written has no writer.
    let mut chown = std::process::Command::new("chown");
    assert!(chown.args(["-R", "61000", &hosts.at("tree")]).status().unwrap().success());
    hosts.push(&[]);
    let as_user = ["--source-user", "user00"];
    assert!(hosts.bytes_read(|| assert!(!hosts.push(&as_user)))[0] >= TOTAL);
    assert!(hosts.bytes_read(|| assert!(!hosts.push(&as_user)))[0] < OVERHEAD);
    let folder = hosts.fleet.path("data1/hash-index");
    let rights = |path: PathBuf| path.metadata().map(|it| (it.uid(), it.mode() & 0o777)).unwrap();
    let files = Vec::from_iter(names_in(&folder).iter().map(|name| rights(folder.join(name))));
    assert_eq!((rights(folder), files), ((0, 0o700), vec![(0, 0o600); 2]));
}

#[test]
fn an_unchanged_file_costs_no_traffic_for_its_pieces_and_its_holders_can_still_serve_it() {
    let machines: [(_, &[u8]); 6] = [
        ("master", &[1]),
        ("near", &[1]),
        ("relay", &[1, 2]),
        ("far1", &[2]),
        ("far2", &[2]),
        ("far3", &[2]),
    ];
    let Some(mut net) = Network::start(&machines) else { return };
    let folder = net.folder.path().to_owned();
    let Some(mount) = Mount::image(folder.join("disk"), &["mkfs.ext4"], &folder.join("image"))
    else {
        return;
    };
    fs::write(folder.join("zones.toml"), "[zone.far]\nrelays = 'relay'\nhosts = 'far[1-3]'")
        .unwrap();
    net.run(&["topology", "apply", "zones.toml"]).exits(0);
    for (name, upstream, on) in [
        ("near", "master", 1),
        ("relay", "master", 1),
        ("far1", "relay", 2),
        ("far2", "relay", 2),
        ("far3", "relay", 2),
    ] {
        net.start_agent(name, &["--join", &net.address(upstream, on)]);
    }
    net.wait_until_online();
    // 1,000 pieces, whose hashes alone are 32 kB.
    let bytes = new_bytes(1000 * (32 << 10));
    let source = mount.0.join("file");
    fs::write(&source, &bytes).unwrap();
    let push = |hosts| {
        let [source, dest] = [&source, &mount.0.join("{host}")].map(|it| it.display().to_string());
        net.run(&["push", "--json", "-w", hosts, &source, &dest]).exits(0).results()
    };
    push("near,far[1-2]");

    for (hosts, machine) in [("near", "near"), ("far[1-2]", "relay")] {
        let before = net.traffic(machine, 1);
        assert!(push(hosts).values().all(|result| result["changed"] == false));
        let traffic = net.traffic(machine, 1) - before;
        assert!(traffic < 32_000, "{machine}: {traffic}");
    }

    overwrite_unseen(&mount.0.join("far2"));
    let results = push("near,far[1-3]");
    for (host, has_changed) in [("near", false), ("far1", false), ("far2", true), ("far3", true)] {
        assert_eq!(results[host]["changed"], has_changed, "{host}");
        assert!(fs::read(mount.0.join(host)).unwrap() == bytes, "{host}");
    }
    assert!(results["far3"]["peer_bytes"].as_u64() > Some(0), "{results:?}");
}
