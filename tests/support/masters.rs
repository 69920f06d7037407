//! A fleet's further masters. Master `n` is named `mN`.

use std::path::PathBuf;
use std::process::Command;

use super::fleet::MASTER;
use super::{Fleet, Process, covey, wait_for};

impl Fleet {
    /// Starts a fleet with three masters that vote.
    pub(crate) fn start_cluster(hosts: u8) -> Self {
        let mut fleet = Self::start(hosts);
        for number in [2, 3] {
            fleet.add_master(number, &[]);
        }
        fleet.wait_for_roles("m1 leader, m2 follower, m3 follower");
        fleet
    }

    pub(crate) fn master_address(&self, number: u8, port: u16) -> String {
        self.address(MASTER + 1 - number, port).to_string()
    }

    pub(crate) fn master_folder(&self, number: u8) -> PathBuf {
        self.path(&if number == 1 { "master".into() } else { format!("master{number}") })
    }

    pub(crate) fn nth_master(&self, number: u8) -> Command {
        let [listen, api] = [7440, 7441].map(|port| self.master_address(number, port));
        let mut master = covey(&["master", "--listen", &listen, "--api", &api]);
        master.arg("--data").arg(self.master_folder(number)).args(self.master_flags);
        master.env("COVEY_NAME", format!("m{number}")).current_dir(self.path(""));
        master
    }

    /// Starts a master, first killing it if it is running.
    pub(crate) fn start_nth_master(&mut self, number: u8, flags: &[&str]) -> &Process {
        self.masters.remove(&number);
        let master = Process::spawn(self.nth_master(number).args(flags));
        self.masters.entry(number).or_insert(master)
    }

    /// Dropping it is `kill -9`.
    pub(crate) fn take_master(&mut self, number: u8) -> Process {
        self.masters.remove(&number).unwrap()
    }

    /// Adds a master, which joins at the first master that is running.
    pub(crate) fn add_master(&mut self, number: u8, flags: &[&str]) {
        let join = self.master_address(*self.masters.keys().next().unwrap(), 7440);
        let token = self.token(&["--role", "master"]);
        self.start_nth_master(number, &[&["--join", &join, "--token", &token], flags].concat())
            .wait_until_it_says("agents join at");
    }

    pub(crate) fn leader(&self) -> u8 {
        let status = || self.run(&["status", "--json"]).json().pop();
        wait_for("a leader", status)["leader"].as_str().unwrap()[1..].parse().unwrap()
    }

    /// The roles of the masters that are online and have every commit, like `m1 leader, m2 standby`.
    pub(crate) fn roles(&self) -> String {
        let mut masters = self.run(&["cluster", "list", "--json"]).json();
        masters.retain(|it| it["online"] == true && it["behind"] == 0);
        let role =
            |it: &serde_json::Value| format!("{} {}", it["name"], it["role"]).replace('"', "");
        Vec::from_iter(masters.iter().map(role)).join(", ")
    }

    #[track_caller]
    pub(crate) fn wait_for_roles(&self, expected: &str) {
        wait_for(expected, || (self.roles() == expected).then_some(()));
    }

    #[track_caller]
    pub(crate) fn wait_for_voters(&self, count: usize) {
        let voters =
            |roles: String| roles.matches("leader").chain(roles.matches("follower")).count();
        wait_for("the voters", || (voters(self.roles()) == count).then_some(()));
    }
}
