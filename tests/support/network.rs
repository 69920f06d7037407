//! Machines in network namespaces. Each network is a bridge, and nothing routes between them.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use super::{Ended, Process, covey, is_root, needs, wait_for};

const SWITCH: &str = "switch";

pub(crate) struct Network {
    prefix: String,
    /// Each machine's number, which ends its address on every network that it is on.
    pub(super) machines: BTreeMap<String, usize>,
    daemons: BTreeMap<String, Process>,
    token: String,
    pub(crate) folder: TempDir,
}

impl Network {
    /// Takes each machine's name and networks, and starts the one named `master`. `None` if the test
    /// must be skipped.
    pub(crate) fn start(machines: &[(&str, &[u8])]) -> Option<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let prefix =
            format!("covey-test-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let made =
            Command::new("ip").args(["netns", "add", &format!("{prefix}-{SWITCH}")]).output();
        needs("network namespaces", is_root() && made.is_ok_and(|it| it.status.success()))
            .then_some(())?;
        let (folder, (names, daemons, token)) = (tempfile::tempdir().unwrap(), Default::default());
        let mut network = Self { prefix, machines: names, daemons, token, folder };
        let bridges = std::collections::BTreeSet::from_iter(machines.iter().flat_map(|it| it.1));
        bridges
            .iter()
            .for_each(|net| network.ip(SWITCH, &format!("link add net{net} up type bridge")));
        for (number, &(name, nets)) in (1..).zip(machines) {
            let space = format!("{}-{name}", network.prefix);
            network.machines.insert(name.into(), number);
            network.ip(SWITCH, &format!("netns add {space}"));
            network.ip(name, "link set lo up");
            for net in nets {
                let peer = format!("peer name eth{net} netns {space}");
                network.ip(
                    SWITCH,
                    &format!("link add m{number}n{net} master net{net} up type veth {peer}"),
                );
                network.ip(name, &format!("address add 10.{net}.0.{number}/24 dev eth{net}"));
                network.ip(name, &format!("link set eth{net} up"));
            }
        }
        network.start_master("master", &[]);
        network.daemons["master"].wait_until_it_says("the API is at");
        network.token =
            network.run(&["token", "create", "--uses", "100"]).exits(0).stdout.trim().into();
        Some(network)
    }

    pub(crate) fn address(&self, machine: &str, net: u8) -> String {
        format!("10.{net}.0.{}", self.machines[machine])
    }

    pub(crate) fn start_agent(&mut self, name: &str, flags: &[&str]) {
        let own = [
            "agent",
            "--name",
            name,
            "--data",
            &format!("data-{name}"),
            "--workdir",
            name,
            "--token",
            &self.token,
        ];
        let agent = Process::spawn(&mut self.command(name, &[&own, flags].concat()));
        self.daemons.insert(name.into(), agent);
    }

    /// The data folder is named after the machine.
    pub(crate) fn start_master(&mut self, name: &str, flags: &[&str]) {
        self.daemons.remove(name);
        let own = ["master", "--data", name, "--name", name];
        let master = Process::spawn(&mut self.command(name, &[&own, flags].concat()));
        self.daemons.insert(name.into(), master);
    }

    /// Unplugs a machine at the switch, so that neither it nor any other is told.
    pub(crate) fn set_plugged(&self, machine: &str, net: u8, is_plugged: bool) {
        let bridge = if is_plugged { format!("master net{net}") } else { "nomaster".into() };
        self.ip(SWITCH, &format!("link set m{}n{net} {bridge}", self.machines[machine]));
    }

    /// `kill -9`.
    pub(crate) fn kill(&mut self, name: &str) {
        self.daemons.remove(name);
    }

    /// What a machine has received and sent on one network, by the kernel's count.
    pub(crate) fn traffic(&self, machine: &str, net: u8) -> u64 {
        let space = format!("{}-{machine}", self.prefix);
        let device = format!("eth{net}");
        let shown =
            Command::new("ip").args(["-n", &space, "-s", "-j", "link", "show", &device]).output();
        let link: serde_json::Value = serde_json::from_slice(&shown.unwrap().stdout).unwrap();
        ["rx", "tx"].iter().map(|way| link[0]["stats64"][way]["bytes"].as_u64().unwrap()).sum()
    }

    pub(crate) fn wait_until_online(&self) {
        let online = || {
            self.run(&["status", "--json"]).exits(0).json()[0]["online"] == self.daemons.len() - 1
        };
        wait_for("hosts to be online", || online().then_some(()));
    }

    /// A client on the master's machine.
    #[track_caller]
    pub(crate) fn run(&self, args: &[&str]) -> Ended {
        Process::spawn(&mut self.command("master", args)).wait()
    }

    pub(crate) fn command(&self, machine: &str, args: &[&str]) -> Command {
        let mut command = self.enter(machine);
        command.arg(covey(&[]).get_program()).args(args);
        command
    }

    /// A command that runs, on this machine of the network, the words that are added to it.
    pub(crate) fn enter(&self, machine: &str) -> Command {
        let mut command = Command::new("/usr/bin/nsenter");
        command.arg(format!("--net=/run/netns/{}-{machine}", self.prefix));
        command.env_clear().env("COVEY_PROFILE", "master/admin.toml");
        command.env("XDG_CACHE_HOME", self.folder.path().join("cache"));
        command.current_dir(&self.folder).stdin(std::process::Stdio::null());
        command
    }

    #[track_caller]
    pub(crate) fn ip(&self, machine: &str, words: &str) {
        let space = format!("{}-{machine}", self.prefix);
        let adds = words.starts_with("netns");
        let within = ["-n", &space].into_iter().filter(|_| !adds);
        let status = Command::new("ip").args(within).args(words.split(' ')).status();
        assert!(status.unwrap().success(), "ip {words}");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.daemons.clear();
        for name in self.machines.keys().map(String::as_str).chain([SWITCH]) {
            _ = Command::new("ip")
                .args(["netns", "delete", &format!("{}-{name}", self.prefix)])
                .status();
        }
    }
}
