//! Services, system workloads and batches.

mod access;
mod batches;
mod hosts;
mod names;
mod placement;
mod running;
mod sandbox;
mod secrets;
mod sharing;
mod updates;

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::*;

/// A task that leaves a line like `h1 0 4711`, its host, index and pid, in the fleet's file `starts`.
const SLEEP: &str = "command = 'echo $COVEY_HOST $COVEY_INDEX $$ >>$FLEET/starts; exec sleep 1000'";
/// A web server for the instance's folder.
const SERVE: &str = "command = 'exec python3 -m http.server -b $COVEY_IP $COVEY_PORT_HTTP'
    ports = ['http']
    health = { http = '/', every = '100ms' }";

/// A health gate that no task passes before it fails.
const LONG_GATE: &str = "healthy_for = '2m'";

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

    /// Like [`Self::offering`]. Preemptible tasks get no CPU time that anything beside them wants, as other tests do, so
    /// each agent has a cgroup of its own where that is possible.
    fn for_batches(hosts: u8, flags: &[&str]) -> Self {
        let fleet = Self::offering(hosts, flags);
        (1..=hosts).for_each(|host| give_own_cgroup(fleet.agent_process(host)));
        fleet
    }

    /// Runs `covey batch` on all hosts, with these flags.
    #[track_caller]
    fn batch(&self, flags: &str, command: &str) -> Ended {
        self.run(&batch_words(flags, command))
    }

    /// Writes `NAME.toml`. `top` has keys of the workload, `task` those of its one task, and `update` those of its update.
    /// A task that uses `$FLEET`, the fleet's folder, has no sandbox.
    fn write_workload(&self, name: &str, top: &str, task: &str, update: &str) {
        let hosts = if top.contains("hosts =") { "" } else { "hosts = 'h*'" };
        let gate = if update.contains("healthy_for") { "" } else { "healthy_for = '200ms'" };
        let folder = self.path("").display().to_string();
        let isolation = if task.contains("$FLEET") { "isolation = 'none'" } else { "" };
        let text = format!(
            "name = '{name}'\n{hosts}\n{top}\n[task.main]\nenv.FLEET = '{folder}'\n{isolation}\n{task}\n[update]\n{gate}\n{update}"
        );
        fs::write(self.path(&format!("{name}.toml")), text).unwrap();
    }

    #[track_caller]
    fn deploy(&self, name: &str, top: &str, task: &str) -> Ended {
        self.write_workload(name, top, task, "");
        self.covey(&format!("deploy {name}.toml"))
    }

    /// Like [`Self::deploy`], for a task that fails. On a busy machine it may first live long enough to pass a short health gate.
    #[track_caller]
    fn deploy_failing(&self, name: &str, top: &str, task: &str) -> Ended {
        self.write_workload(name, top, task, LONG_GATE);
        self.covey(&format!("deploy {name}.toml")).exits(1)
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

fn batch_words<'a>(flags: &'a str, command: &'a str) -> Vec<&'a str> {
    ["batch", "-a"].into_iter().chain(flags.split_whitespace()).chain(["--", command]).collect()
}

/// The lines that a batch's instances have printed, without their labels.
fn printed(ended: &Ended) -> Vec<&str> {
    ended.stdout.lines().filter_map(|line| Some(line.split_once(" main: ")?.1)).collect()
}

/// Moves a process to a new cgroup in v1's hierarchy for the CPU, and removes those of processes that have ended.
fn give_own_cgroup(process: &Process) {
    fn remove(folder: &Path) {
        fs::read_dir(folder).into_iter().flatten().flatten().for_each(|it| remove(&it.path()));
        _ = fs::remove_dir(folder);
    }
    let (parent, prefix) = (Path::new("/sys/fs/cgroup/cpu"), "covey-test-");
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry
            .file_name()
            .to_string_lossy()
            .strip_prefix(prefix)
            .is_some_and(|pid| !is_alive(pid))
        {
            remove(&entry.path());
        }
    }
    let folder = parent.join(format!("{prefix}{}", process.id()));
    _ = fs::create_dir(&folder)
        .and_then(|()| fs::write(folder.join("cgroup.procs"), process.id().to_string()));
}
