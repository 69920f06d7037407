//! A master and its agents, on loopback addresses that no other test has.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::gate::Gate;
use super::{Ended, Process, clean_command, covey, random_bytes, wait_for};

pub(super) const MASTER: u8 = 254;

/// Agent `n` is named `hN`. Its payload links pass its gate, and its control link does not.
pub(crate) struct Fleet {
    pub(super) masters: BTreeMap<u8, Process>,
    pub(super) master_flags: &'static [&'static str],
    agents: BTreeMap<u8, Process>,
    gates: BTreeMap<u8, Gate>,
    /// The words that start a host's covey, where that is not the one under test.
    programs: BTreeMap<u8, Vec<OsString>>,
    /// Being bound to this claims its /24, for as long as the gates' threads live: until the exit.
    claim: &'static TcpListener,
    folder: TempDir,
}

impl Fleet {
    pub(crate) fn start(hosts: u8) -> Self {
        Self::start_with(hosts, &[])
    }

    /// A fleet in which nothing runs yet.
    pub(crate) fn empty(master_flags: &'static [&'static str]) -> Self {
        let mut networks = (256..u16::MAX).map(u16::to_be_bytes);
        let claim = networks.find_map(|[a, b]| {
            TcpListener::bind(SocketAddr::from(([127, a, b, MASTER], 7439))).ok()
        });
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        Self {
            masters: BTreeMap::new(),
            master_flags,
            agents: BTreeMap::new(),
            gates: BTreeMap::new(),
            programs: BTreeMap::new(),
            claim: Box::leak(claim.unwrap().into()),
            folder,
        }
    }

    pub(crate) fn start_with(hosts: u8, master_flags: &'static [&'static str]) -> Self {
        let mut fleet = Self::empty(master_flags);
        fleet.start_master();
        let token = fleet.token(&["--uses", "100"]);
        for host in 1..=hosts {
            fleet.add_agent(host, vec![covey(&[]).get_program().into()], &token);
        }
        fleet.wait_until_online(hosts);
        fleet
    }

    /// Starts a new agent, without waiting for its host to be online.
    pub(crate) fn add_agent(&mut self, host: u8, program: Vec<OsString>, token: &str) {
        self.programs.insert(host, program);
        self.gates.insert(host, Gate::new(self.address(host, 7443), self.address(host, 7442)));
        self.agents.insert(host, Process::spawn(self.agent(host).args(["--token", token])));
    }

    pub(crate) fn address(&self, machine: u8, port: u16) -> SocketAddr {
        let std::net::IpAddr::V4(ip) = self.claim.local_addr().unwrap().ip() else {
            unreachable!()
        };
        ([127, ip.octets()[1], ip.octets()[2], machine], port).into()
    }

    pub(crate) fn join_address(&self) -> String {
        self.address(MASTER, 7440).to_string()
    }

    pub(crate) fn api_address(&self) -> String {
        self.address(MASTER, 7441).to_string()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Where a host's relative paths start.
    pub(crate) fn workdir(&self, host: u8) -> PathBuf {
        self.path(&format!("h{host}"))
    }

    pub(crate) fn gate(&self, host: u8) -> &Gate {
        &self.gates[&host]
    }

    pub(crate) fn agent_process(&self, host: u8) -> &Process {
        &self.agents[&host]
    }

    pub(crate) fn master_process(&self) -> &Process {
        &self.masters[&1]
    }

    pub(crate) fn master(&self) -> Command {
        self.nth_master(1)
    }

    pub(crate) fn start_master(&mut self) {
        self.start_nth_master(1, &[]).wait_until_it_says("agents join at");
    }

    pub(crate) fn kill_master(&mut self) {
        self.masters.remove(&1);
    }

    /// The command for an agent, without a token. Its variables yield to any flag that a test adds.
    pub(crate) fn agent(&self, host: u8) -> Command {
        let mut agent = self.programs.get(&host).map_or(covey(&[]), |words| clean_command(words));
        agent.args(["agent", "--listen", &self.address(host, 7442).to_string()]);
        agent
            .arg("--data")
            .arg(self.path(&format!("data{host}")))
            .arg("--workdir")
            .arg(self.workdir(host));
        agent.env("COVEY_NAME", format!("h{host}")).env("COVEY_JOIN", self.join_address());
        agent.env("COVEY_ADVERTISE", self.address(host, 7443).to_string());
        agent
    }

    pub(crate) fn start_agent(&mut self, host: u8) {
        self.agents.insert(host, Process::spawn(&mut self.agent(host)));
    }

    /// Kills an agent with SIGKILL, and starts it again with these flags.
    pub(crate) fn restart_agent(&mut self, host: u8, flags: &[&str]) {
        self.replace_agent(host, self.agent(host).args(flags));
    }

    pub(crate) fn replace_agent(&mut self, host: u8, command: &mut Command) {
        self.agents.remove(&host);
        let agent = Process::spawn(command);
        agent.wait_until_it_says("connected to the master");
        self.agents.insert(host, agent);
    }

    /// Restarts an agent under a program that runs the agent in its own place.
    pub(crate) fn restart_agent_under(&mut self, host: u8, mut wrapper: Command) {
        let agent = self.agent(host);
        wrapper.arg(agent.get_program()).args(agent.get_args()).env_clear();
        wrapper.envs(agent.get_envs().filter_map(|(key, value)| Some((key, value?))));
        self.replace_agent(host, &mut wrapper);
    }

    /// Restarts an agent, without waiting for it to reach the master.
    pub(crate) fn restart_agent_alone(&mut self, host: u8) {
        self.stop_agent(host);
        self.start_agent(host);
    }

    pub(crate) fn stop_agent(&mut self, host: u8) {
        self.agents.remove(&host);
    }

    pub(crate) fn stop_agent_gently(&mut self, host: u8) {
        let agent = self.agents.remove(&host).unwrap();
        agent.signal(rustix::process::Signal::TERM);
        agent.wait().exits(0);
    }

    /// The logs of the daemons that are running.
    pub(crate) fn logs(&self) -> String {
        self.masters.values().chain(self.agents.values()).map(Process::stderr).collect()
    }

    /// `kill -9`, and waits until the master knows.
    pub(crate) fn kill_agent(&mut self, host: u8) {
        self.agents.remove(&host);
        self.wait_until_online(self.agents.len() as u8);
    }

    pub(crate) fn wait_until_online(&self, count: u8) {
        let online = || self.run(&["status", "--json"]).exits(0).json()[0]["online"] == count;
        wait_for("hosts to be online", || online().then_some(()));
    }

    /// Returns once every host answers from its new place.
    pub(crate) fn apply_zones(&self, text: &str) {
        fs::write(self.path("zones.toml"), text).unwrap();
        self.run(&["topology", "apply", "zones.toml"]).exits(0);
        self.run(&["ping", "-a"]).exits(0);
    }

    pub(crate) fn token(&self, flags: &[&str]) -> String {
        self.run(&[&["token", "create"], flags].concat()).exits(0).stdout.trim().into()
    }

    pub(crate) fn client(&self, args: &[&str]) -> Command {
        let mut command = covey(args);
        command.current_dir(&self.folder).env("COVEY_PROFILE", self.path("master/admin.toml"));
        command.env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    pub(crate) fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(&mut self.client(args))
    }

    #[track_caller]
    pub(crate) fn run(&self, args: &[&str]) -> Ended {
        self.spawn(args).wait()
    }

    /// Runs a command whose words have no spaces.
    #[track_caller]
    pub(crate) fn covey(&self, words: &str) -> Ended {
        self.run(&Vec::from_iter(words.split(' ')))
    }

    /// Adds a user, whose profile is `NAME.toml`.
    #[track_caller]
    pub(crate) fn add_user(&self, name: &str, flags: &[&str]) {
        self.run(&[&["user", "add", name, "--out", &format!("{name}.toml")], flags].concat())
            .exits(0);
    }

    pub(crate) fn spawn_as(&self, user: &str, args: &[&str]) -> Process {
        Process::spawn(self.client(args).env("COVEY_PROFILE", self.path(&format!("{user}.toml"))))
    }

    #[track_caller]
    pub(crate) fn run_as(&self, user: &str, args: &[&str]) -> Ended {
        self.spawn_as(user, args).wait()
    }

    /// The audit log's records of one action, each as `ACTOR: DETAIL` on a line.
    pub(crate) fn audited(&self, action: &str) -> String {
        let records = self.run(&["audit", "list", "--json", "--action", action]).exits(0).json();
        let text = |it: &serde_json::Value| it.as_str().unwrap().to_owned();
        records
            .iter()
            .map(|it| format!("{}: {}\n", text(&it["actor"]), text(&it["detail"])))
            .collect()
    }

    /// Writes the source that [`Self::push`] sends.
    pub(crate) fn write_source(&self, size: usize) -> Vec<u8> {
        let bytes = random_bytes(size);
        fs::write(self.path("source"), &bytes).unwrap();
        bytes
    }

    /// Starts pushing `source` to `copy` in every host's work folder.
    pub(crate) fn push(&self, flags: &[&str]) -> Process {
        self.spawn(&[&["push", "-a", "--json", "source", "copy"], flags].concat())
    }

    /// Starts a push over an old file on every host, and returns while the gates hold it part way.
    pub(crate) fn push_and_hold(&self, flags: &[&str]) -> (Process, Vec<u8>) {
        let bytes = self.write_source(8 * super::MIB);
        for (&host, gate) in &self.gates {
            fs::create_dir_all(self.workdir(host)).unwrap();
            fs::write(self.workdir(host).join("copy"), "old").unwrap();
            gate.allow(super::MIB / 2);
        }
        let push = self.push(flags);
        for host in self.agents.keys() {
            self.gates[host].wait_until_shut();
        }
        (push, bytes)
    }

    pub(crate) fn open_gates(&self) {
        self.gates.values().for_each(Gate::open);
    }

    /// The host has `copy` with these bytes, and no staging file beside it.
    #[track_caller]
    pub(crate) fn assert_holds(&self, host: u8, bytes: &[u8]) {
        assert!(
            fs::read(self.workdir(host).join("copy")).unwrap() == bytes,
            "h{host} holds other bytes"
        );
        assert_eq!(super::names_in(&self.workdir(host)), ["copy"], "h{host}");
    }
}
