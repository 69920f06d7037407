//! Gets a subtree of cgroups from systemd, which otherwise undoes what it did not set up itself.
//!
//! The agent's own unit cannot be that subtree. In v2, a cgroup that passes controllers to its children
//! may hold no process, and systemd starts a unit's program in the unit's top cgroup. While a
//! limited task ran, the agent's restart would fail with 219/CGROUP. So the subtree is a transient
//! unit of its own, which never restarts, and is started when a task first needs it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

/// The cgroup of the unit's one process, which keeps the unit active between tasks.
const KEEPER: &str = "keeper";
/// With `Type=forking`, systemd has put the keeper in place by the time that the start returns.
/// Without a main process, the unit lasts for as long as any task does, even if the keeper is killed.
const PROPERTIES: [&str; 6] = [
    "Type=forking",
    "GuessMainPID=no",
    "Delegate=cpu memory pids",
    "TasksMax=infinity",
    // A tool that restarts services after a library's update must not end the tasks.
    "RefuseManualStop=yes",
    // At a shutdown, limited tasks end together with their supervisors, as all others do.
    "DefaultDependencies=no",
];
const KEEPER_COMMAND: [&str; 3] = ["/bin/sh", "-c", "sleep 2147483647 &"];

/// The units that tasks run in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subtree {
    Tasks,
    /// Commands with `--priority batch`.
    Batch,
    /// The tasks of preemptible workloads, which get only the CPU time that nothing else wants.
    Idle,
}

/// The systemd that manages the agent's cgroup.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Manager {
    /// The top of the cgroups that this systemd manages.
    root: PathBuf,
    /// The user whose own systemd this is. `None` for the system's.
    user: Option<u32>,
}

impl Manager {
    /// `own` and `init` are the cgroups of this process and of process 1. `None` for an agent that
    /// is not root and runs outside its user's systemd: no manager would give it anything.
    pub(super) fn find(own: &Path, init: Option<&Path>, uid: u32) -> Option<Self> {
        if uid == 0 {
            let root = init.filter(|it| it.ends_with("init.scope"))?.parent()?;
            return Some(Self { root: root.into(), user: None });
        }
        let unit = format!("user@{uid}.service");
        let root = own.ancestors().find(|it| it.ends_with(&unit))?;
        Some(Self { root: root.into(), user: Some(uid) })
    }

    /// Returns a cgroup that holds no process, and in which systemd changes nothing.
    pub(super) fn subtree(&self, subtree: Subtree) -> anyhow::Result<PathBuf> {
        let unit = self.unit(subtree);
        let folder = self.folder_of(&unit);
        let keeper = folder.join(KEEPER);
        if !keeper.exists() {
            // Before version 252, systemd knows no idle weight.
            let plain = Unit {
                properties: &["Description=Covey preemptible tasks", "CPUWeight=1"],
                ..unit
            };
            let started = self.start(&unit).or_else(|error| {
                if subtree == Subtree::Idle { self.start(&plain) } else { Err(error) }
            });
            started.with_context(|| format!("cannot start {}", unit.name))?;
        }
        // Each supervisor checks this, since another may have made the folder only a moment ago.
        let procs = fs::read_to_string(folder.join("cgroup.procs"))
            .with_context(|| format!("{} has no cgroup at {}", unit.name, folder.display()))?;
        for pid in procs.lines() {
            fs::create_dir_all(&keeper)
                .and_then(|()| fs::write(keeper.join("cgroup.procs"), pid))
                .with_context(|| format!("cannot move a process to {}", keeper.display()))?;
        }
        Ok(folder)
    }

    fn unit(&self, subtree: Subtree) -> Unit {
        match subtree {
            Subtree::Tasks => Unit {
                name: "covey-tasks.service",
                slice: if self.user.is_some() { "app.slice" } else { "system.slice" },
                properties: &["Description=Covey tasks with limits"],
            },
            // A weight counts only among siblings, so this unit is at the top.
            Subtree::Batch => Unit {
                name: "covey-batch.service",
                slice: ROOT_SLICE,
                properties: &["Description=Covey batch tasks", "CPUWeight=1"],
            },
            Subtree::Idle => Unit {
                name: "covey-idle.service",
                slice: ROOT_SLICE,
                properties: &["Description=Covey preemptible tasks", "CPUWeight=idle"],
            },
        }
    }

    fn folder_of(&self, unit: &Unit) -> PathBuf {
        match unit.slice {
            ROOT_SLICE => self.root.join(unit.name),
            slice => self.root.join(slice).join(unit.name),
        }
    }

    fn start(&self, unit: &Unit) -> anyhow::Result<()> {
        let mut words = vec![
            "--collect".to_owned(),
            format!("--unit={}", unit.name),
            format!("--slice={}", unit.slice),
        ];
        words.extend(PROPERTIES.iter().chain(unit.properties).map(|it| format!("--property={it}")));
        words.extend(KEEPER_COMMAND.map(String::from));
        // The unit exists if another supervisor has been quicker, and then this waits for its start.
        self.run("systemd-run", &words)
            .or_else(|error| self.run("systemctl", &["start", unit.name]).map_err(|_| error))
    }

    fn run(&self, program: &str, words: &[impl AsRef<OsStr>]) -> anyhow::Result<()> {
        let mut command = Command::new(program);
        command.env("PATH", crate::os::unix::process::PATH).stdin(Stdio::null());
        if let Some(uid) = self.user {
            command.arg("--user").env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
        }
        let ended =
            command.args(words).output().with_context(|| format!("cannot run {program}"))?;
        ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
        Ok(())
    }
}

const ROOT_SLICE: &str = "-.slice";

struct Unit {
    name: &'static str,
    slice: &'static str,
    properties: &'static [&'static str],
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(own: &str, init: &str, uid: u32) -> Option<[PathBuf; 2]> {
        let manager = Manager::find(own.as_ref(), Some(init.as_ref()), uid)?;
        Some([Subtree::Tasks, Subtree::Batch].map(|it| manager.folder_of(&manager.unit(it))))
    }

    #[test]
    fn root_asks_the_system_and_a_user_their_own_manager() {
        let in_session = "/cg/user.slice/user@7.service/app.slice/a.service";
        assert_eq!(
            folders(in_session, "/cg/init.scope", 0).unwrap(),
            ["/cg/system.slice/covey-tasks.service", "/cg/covey-batch.service"].map(Path::new)
        );
        assert_eq!(
            folders(in_session, "/cg/init.scope", 7).unwrap(),
            [
                "/cg/user.slice/user@7.service/app.slice/covey-tasks.service",
                "/cg/user.slice/user@7.service/covey-batch.service"
            ]
            .map(Path::new)
        );
        assert_eq!(folders("/cg/system.slice/a.service", "/cg/init.scope", 7), None);
        assert_eq!(folders("/cg/a", "/cg", 0), None);
    }
}
