//! What a payload costs each border, by the kernel's counters.

use std::fs;
use std::time::Instant;

use crate::support::*;

/// Over TCP, since UDP is dropped and sent again whenever the machine is busy.
const ZONES: &str = r#"
[zone.a]
relays = "ra"
hosts = "a[1-2]"
transport = "tcp"

[zone.deep]
parent = "a"
relays = "rd[1-2]"
hosts = "d[1-3]"
transport = "tcp"

[zone.b]
relays = "rb"
hosts = "b[1-2]"
transport = "tcp"
"#;
const HOSTS: &str = "a[1-2],b[1-2],d[1-3]";

struct Sites(Network);

impl Sites {
    /// No relay has any disk for pieces.
    fn start(zones: &str) -> Option<Self> {
        Self::with_relay_cache(zones, "0")
    }

    /// Each border has a network of its own.
    fn with_relay_cache(zones: &str, size: &str) -> Option<Self> {
        let machines: [(_, &[u8], _); 12] = [
            ("master", &[1], ""),
            ("ra", &[1, 2, 3], "master"),
            ("rb", &[1, 5], "master"),
            ("rd1", &[3, 4], "ra"),
            ("rd2", &[3, 4], "ra"),
            ("a1", &[2], "ra"),
            ("a2", &[2], "ra"),
            ("b1", &[5], "rb"),
            ("b2", &[5], "rb"),
            ("d1", &[4], "rd1"),
            ("d2", &[4], "rd1"),
            ("d3", &[4], "rd2"),
        ];
        let mut sites = Self(Network::start(&machines.map(|(name, nets, _)| (name, nets)))?);
        sites.apply(zones);
        for (name, nets, upstream) in &machines[1..] {
            let join = sites.0.address(upstream, nets[0]);
            sites.0.start_agent(name, &["--join", &join, "--relay-cache", size]);
        }
        sites.0.wait_until_online();
        Some(sites)
    }

    fn apply(&self, zones: &str) {
        self.write("zones.toml", zones.as_bytes());
        self.0.run(&["topology", "apply", "zones.toml"]).exits(0);
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.folder.path().join(name), bytes).unwrap();
    }

    /// The bytes that have crossed the borders of a, b and deep.
    fn crossed(&self) -> [u64; 3] {
        let Self(net) = self;
        [net.traffic("ra", 1), net.traffic("rb", 1), net.traffic("ra", 3)]
    }

    /// Runs a command, and gives what it cost each border as a share of `size`.
    #[track_caller]
    fn cost(&self, size: usize, args: &[&str]) -> [f64; 3] {
        let before = self.crossed();
        self.0.run(args).exits(0);
        let after = self.crossed();
        [0, 1, 2].map(|at| (after[at] - before[at]) as f64 / size as f64)
    }

    #[track_caller]
    fn assert_all_hold(&self, hosts: &[&str], name: &str, bytes: &[u8]) {
        for host in hosts {
            assert!(
                fs::read(self.0.folder.path().join(host).join(name)).unwrap() == bytes,
                "{host}"
            );
        }
    }
}

#[track_caller]
fn assert_within(range: std::ops::Range<f64>, costs: &[f64]) {
    assert!(costs.iter().all(|cost| range.contains(cost)), "{costs:?}");
}

#[test]
fn a_stream_crosses_each_border_once() {
    // A bridge's memory holds less than the source's window, so a host that stalls needs its disk.
    let Some(sites) = Sites::with_relay_cache(ZONES, "1GB") else { return };
    // More than the source's window.
    let bytes = random_bytes(64 * MIB);
    sites.write("dump", &bytes);
    let push = ["push", "-w", HOSTS, "--from-exec", "b1:cat ../dump", "copy"];
    assert_within(1.0..1.1, &sites.cost(bytes.len(), &push));
    sites.assert_all_hold(&["a1", "a2", "b1", "b2", "d1", "d2", "d3"], "copy", &bytes);
}

#[test]
fn a_payload_crosses_each_border_once_and_a_change_costs_only_its_size() {
    let Some(sites) = Sites::start(ZONES) else { return };
    // More than a bridge's memory holds.
    let size = 48 * MIB;
    let all = ["a1", "a2", "b1", "b2", "d1", "d2", "d3"];
    let mut bytes = random_bytes(size);
    sites.write("file", &bytes);
    assert_within(1.0..1.1, &sites.cost(size, &["push", "-w", HOSTS, "file", "./"]));
    sites.assert_all_hold(&all, "file", &bytes);

    bytes.splice(size / 2..size / 2, random_bytes(100));
    sites.write("file", &bytes);
    assert_within(0.0..0.05, &sites.cost(size, &["push", "-w", HOSTS, "file", "./"]));
    sites.assert_all_hold(&all, "file", &bytes);

    // Upwards, to relays too, and with older files of no use in one zone.
    let size = 12 * MIB;
    let bytes = random_bytes(12 * MIB);
    sites.write("d1/other", &bytes);
    for old in ["b1/copy", "b2/copy"].iter() {
        sites.write(old, &random_bytes(size + 1));
    }
    assert_within(1.0..1.1, &sites.cost(size, &["push", "-a", "d1:other", "copy"]));
    sites.assert_all_hold(&[&all[..], &["ra", "rb", "rd1", "rd2"]].concat(), "copy", &bytes);

    // From a zone with two neighbours, to a relay that no host may hang from.
    assert_within(
        1.0..1.1,
        &sites.cost(size, &["push", "-w", "b1,d1,rd1,rd2", "a1:copy", "forked"]),
    );

    let one_by_one = ["push", "-w", "a1,d[2-3]", "-f", "1", "b1:copy", "later"];
    assert_within(1.0..1.1, &sites.cost(size, &one_by_one));
    sites.assert_all_hold(&["a1", "d2", "d3"], "later", &bytes);
}

#[test]
fn a_rate_holds_for_all_jobs_together_and_a_push_outlives_its_bridge() {
    let capped =
        |rate| ZONES.replace("3]\"\ntransport = \"tcp\"", &format!("3]\"\nrate = '{rate}'"));
    let Some(mut sites) = Sites::start(&capped("2MB/s")) else { return };
    let bytes = random_bytes(2_000_000);
    sites.write("file", &bytes);
    let together = |sites: &Sites, jobs: [&[&str]; 2]| {
        let began = Instant::now();
        let jobs = jobs.map(|args| Process::spawn(&mut sites.0.command("master", args)));
        for job in jobs {
            _ = job.wait().exits(0);
        }
        began.elapsed().as_secs_f64()
    };
    let pushes: [&[_]; 2] =
        [&["push", "-w", "d[1-3]", "file", "./"], &["push", "-w", "rd2", "file", "./"]];
    assert!(together(&sites, pushes) > 1.8);
    let pulls: [&[_]; 2] =
        [&["pull", "-w", "rd2", "file", "one"], &["pull", "-w", "d1", "file", "two"]];
    assert!(together(&sites, pulls) > 1.8);

    // At this rate it would take 20 minutes.
    sites.apply(&capped("10kB/s"));
    let bytes = random_bytes(12 * MIB);
    sites.write("large", &bytes);
    let before = [sites.0.traffic("rd1", 3), sites.0.traffic("rd2", 3)];
    let push =
        Process::spawn(&mut sites.0.command("master", &["push", "-w", "d[1-3]", "large", "./"]));
    let lead = wait_for("the payload to flow", || {
        (1..=2)
            .map(|it| format!("rd{it}"))
            .zip(before)
            .find(|(it, was)| sites.0.traffic(it, 3) > was + 60_000)
    });
    sites.0.kill(&lead.0);
    sites.apply(&capped("1GB/s"));
    push.wait().exits(0);
    sites.assert_all_hold(&["d1", "d2", "d3"], "large", &bytes);
}
