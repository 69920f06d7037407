//! Services and system workloads.

mod access;
mod hosts;
mod names;
mod placement;
mod running;
mod updates;

use std::fs;

use serde_json::Value;

use crate::support::*;

/// A task that leaves a line like `h1 0 4711`, its host, index and pid, in the fleet's file `starts`.
const SLEEP: &str = "command = 'echo $COVEY_HOST $COVEY_INDEX $$ >>$FLEET/starts; exec sleep 1000'";
/// A web server for the instance's folder.
const SERVE: &str = "command = 'exec python3 -m http.server -b $COVEY_IP $COVEY_PORT_HTTP'
    ports = ['http']
    health = { http = '/', every = '100ms' }";

impl Fleet {
    /// Each host offers 4 CPUs and 4 GB, whatever else this machine runs, and has these flags.
    fn offering(hosts: u8, flags: &[&str]) -> Self {
        let mut fleet = Self::start_with(hosts, &["--alert-after", "1s"]);
        (1..=hosts).for_each(|host| fleet.offer(host, flags));
        fleet
    }

    fn offer(&mut self, host: u8, flags: &[&str]) {
        let room = ["--resource", "cpus=4", "--resource", "memory=4GB"];
        self.restart_agent(host, &[&room, flags].concat());
    }

    /// Writes `NAME.toml`. `top` has keys of the workload, `task` those of its one task, and `update` those of its update.
    fn write_workload(&self, name: &str, top: &str, task: &str, update: &str) {
        let hosts = if top.contains("hosts =") { "" } else { "hosts = 'h*'" };
        let gate = if update.contains("healthy_for") { "" } else { "healthy_for = '200ms'" };
        let folder = self.path("").display().to_string();
        let text = format!(
            "name = '{name}'\n{hosts}\n{top}\n[task.main]\nenv.FLEET = '{folder}'\n{task}\n[update]\n{gate}\n{update}"
        );
        fs::write(self.path(&format!("{name}.toml")), text).unwrap();
    }

    #[track_caller]
    fn deploy(&self, name: &str, top: &str, task: &str) -> Ended {
        self.write_workload(name, top, task, "");
        self.covey(&format!("deploy {name}.toml"))
    }

    #[track_caller]
    fn instances(&self, name: &str) -> Vec<Value> {
        self.covey(&format!("workload show {name} --json")).exits(0).json()
    }

    /// These fields of each instance, like `0 h1, 1 h2`.
    #[track_caller]
    fn shown(&self, name: &str, fields: &str) -> String {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
        let row =
            |it: &Value| Vec::from_iter(fields.split(' ').map(|key| text(&it[key]))).join(" ");
        Vec::from_iter(self.instances(name).iter().map(row)).join(", ")
    }

    #[track_caller]
    fn wait_to_show(&self, name: &str, fields: &str, expected: &str) {
        wait_for(expected, || (self.shown(name, fields) == expected).then_some(()));
    }

    /// The pid of each run of [`SLEEP`], once there have been this many.
    #[track_caller]
    fn pids(&self, count: usize) -> Vec<String> {
        let pids = wait_for("tasks to start", || {
            let starts = fs::read_to_string(self.path("starts")).unwrap_or_default();
            let pids = Vec::from_iter(
                starts.lines().flat_map(|it| it.split(' ').nth(2).map(String::from)),
            );
            (pids.len() >= count).then_some(pids)
        });
        assert_eq!(pids.len(), count, "more tasks have started");
        pids
    }

    /// The number of the host of a service's first instance.
    fn host_of(&self, name: &str) -> u8 {
        self.instances(name)[0]["host"].as_str().unwrap()[1..].parse().unwrap()
    }
}

#[track_caller]
fn wait_until_dead(pid: &str) {
    wait_for("a task to end", || (!is_alive(pid)).then_some(()));
}
