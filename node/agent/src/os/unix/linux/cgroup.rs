//! Limits on a task, through cgroups v2 or, for a controller that is not there, v1.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use covey_spec::{CpuPriority, Limits};
use rustix::event::EventfdFlags;

use super::delegation::{Manager, Subtree};

const PREFIX: &str = "covey-task-";
/// Where there is no systemd, the parent of the cgroups of preemptible tasks.
const IDLE_PARENT: &str = "covey-idle";
/// One in this many of workloads' tasks looks for abandoned cgroups, since that visits every other task's.
const TASKS_PER_SWEEP: u32 = 16;
/// In place of a controller's name: the v1 hierarchy by which systemd tells a process's unit.
const SYSTEMD_V1: &str = "name=systemd";
/// In place of a controller's name: the v2 hierarchy, whichever controllers it has.
const ANY_V2: &str = "v2";
const V1_OOM_CONTROL: &str = "memory.oom_control";
const PERIOD_US: u64 = 100_000;
/// The share of a workload's task that asks for no CPUs.
const DEFAULT_SHARE_MILLICPUS: u64 = 100;

/// The cgroups of one task. Dropping it removes those that are empty.
#[derive(Default)]
pub(crate) struct Cgroups {
    folders: Vec<PathBuf>,
    /// Becomes readable when the task runs out of memory, on a kernel that does not count its kills.
    oom_alarm: Option<OwnedFd>,
}

#[derive(Clone, Copy)]
struct Controls<'a> {
    limits: Limits,
    task: Option<&'a TaskControls>,
}

/// What the cgroups of a workload's task do.
pub(crate) struct TaskControls {
    /// It ends their names.
    pub(crate) tag: String,
    pub(crate) memory_bytes: Option<u64>,
    /// The task's weight when CPUs are contended. Otherwise it may use all that are idle.
    pub(crate) share_millicpus: u64,
    /// It gets only the CPU time that nothing else wants, which its weight divides between such tasks.
    pub(crate) is_preemptible: bool,
    pub(crate) max_processes: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
struct Hierarchy {
    unified: bool,
    mount: PathBuf,
    /// The cgroup that this process is in.
    own: PathBuf,
    /// The cgroup that process 1 is in, unless that is hidden.
    init: Option<PathBuf>,
}

impl Cgroups {
    /// Makes no cgroup for a command that has nothing to limit.
    pub(crate) fn create(limits: Limits) -> anyhow::Result<Self> {
        Self::create_all(Controls { limits, task: None })
    }

    /// A task goes without if it has no limit on memory and the agent may make none, since its share of the CPUs is no limit.
    pub(crate) fn for_task(task: &TaskControls) -> anyhow::Result<Self> {
        let limits = Limits { memory_bytes: task.memory_bytes, ..Limits::default() };
        match Self::create_all(Controls { limits, task: Some(task) }) {
            Err(_) if task.memory_bytes.is_none() => Ok(Self::default()),
            made => made,
        }
    }

    pub(crate) fn caps_processes(&self) -> bool {
        self.read_each("pids.max").any(|text| text.trim() != "max")
    }

    /// Moves a preemptible task's processes to this process's cgroup, where they get the CPU time that dying takes.
    pub(crate) fn stop_yielding(&self) {
        let Some(folder) = self.folders.first() else { return };
        let ids = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        if let Some(Ok(hierarchy)) = (!ids.is_empty()).then(|| Hierarchy::of("cpu")) {
            ids.lines().for_each(|id| _ = write(&hierarchy.own.join("cgroup.procs"), id));
        }
    }

    /// Whether the task has ever wanted more memory than its own limit allows.
    pub(crate) fn has_reached_its_limit(&self) -> bool {
        let mut v1 = ["memory.failcnt", "memory.memsw.failcnt"]
            .into_iter()
            .flat_map(|file| self.read_each(file));
        let is_counted = |count: &str| count.trim() != "0";
        v1.any(|it| is_counted(&it))
            || self.read_each("memory.events").any(|text| {
                text.lines().filter_map(|line| line.strip_prefix("oom ")).any(is_counted)
            })
    }

    fn read_each(&self, file: &str) -> impl Iterator<Item = String> {
        self.folders.iter().filter_map(move |folder| fs::read_to_string(folder.join(file)).ok())
    }

    pub(crate) fn folders(&self) -> &[PathBuf] {
        &self.folders
    }

    fn create_all(controls @ Controls { limits, task }: Controls) -> anyhow::Result<Self> {
        let cpu =
            limits.millicpus.is_some() || limits.priority == CpuPriority::Batch || task.is_some();
        let memory = limits.memory_bytes.is_some() || task.is_some();
        // In v1, CPU time is counted by a controller of its own.
        let accounting = task.is_some() && Hierarchy::of("cpuacct").is_ok();
        let pids = task.is_some_and(|it| it.max_processes.is_some()) && can_control("pids");
        let mut groups: Vec<(Hierarchy, Vec<&str>)> = Vec::new();
        for (controller, wanted) in
            [("cpu", cpu), ("memory", memory), ("cpuacct", accounting), ("pids", pids)]
        {
            if wanted {
                let hierarchy = Hierarchy::of(controller)?;
                match groups.iter_mut().find(|(known, _)| *known == hierarchy) {
                    Some((_, controllers)) => controllers.push(controller),
                    None => groups.push((hierarchy, vec![controller])),
                }
            }
        }
        let mut made = Self::default();
        let Some((first, _)) = groups.first() else { return Ok(made) };
        let subtree = first.delegated_subtree(controls.subtree())?;
        if subtree.is_some() && !first.unified {
            // systemd moves a process back to the cgroups of the unit in which these two hierarchies have it.
            let tracking = [SYSTEMD_V1, ANY_V2].into_iter().flat_map(Hierarchy::of);
            groups.extend(tracking.map(|hierarchy| (hierarchy, Vec::new())));
        }
        for (hierarchy, controllers) in groups {
            let folder = match &subtree {
                Some(path) => {
                    let parent = hierarchy.mount.join(path);
                    if controls.subtree() == Subtree::Idle && controllers.contains(&"cpu") {
                        hierarchy.make_idle(&parent);
                    }
                    hierarchy.create_in(&parent, &controllers, controls)
                }
                None => hierarchy.create_nearby(&controllers, controls),
            }?;
            made.folders.push(folder.clone());
            // Linux has counted the kills since 4.13.
            let control = fs::read_to_string(folder.join(V1_OOM_CONTROL));
            if control.is_ok_and(|text| oom_kills(&text).is_none()) {
                made.oom_alarm = Some(set_oom_alarm(&folder)?);
            }
        }
        Ok(made)
    }

    /// Whether the kernel has killed any process of the task for want of memory.
    pub(crate) fn saw_oom_kill(&self) -> bool {
        if let Some(alarm) = &self.oom_alarm {
            return rustix::io::read(alarm, &mut [0; 8]).is_ok();
        }
        let counters =
            ["memory.events", V1_OOM_CONTROL].into_iter().flat_map(|file| self.read_each(file));
        counters.filter_map(|text| oom_kills(&text)).any(|kills| kills > 0)
    }
}

impl Controls<'_> {
    fn subtree(self) -> Subtree {
        match self.limits.priority {
            _ if self.task.is_some_and(|it| it.is_preemptible) => Subtree::Idle,
            CpuPriority::Batch => Subtree::Batch,
            CpuPriority::Production => Subtree::Tasks,
        }
    }
}

/// Opens the file of each cgroup to which a process with one thread writes `0` to join it.
/// In v1 that is `tasks`, which spares it the wait for a lock that all cgroups share.
pub(crate) fn open_cgroups(folders: &[PathBuf]) -> anyhow::Result<Vec<File>> {
    folders
        .iter()
        .map(|folder| open(&folder.join("tasks")).or_else(|_| open(&folder.join("cgroup.procs"))))
        .collect()
}

/// Whether this process could limit a task by this controller. Root can wherever it can write to the controller, and anyone else only below a cgroup of their own.
pub(crate) fn can_control(controller: &str) -> bool {
    let is_writable =
        |folder: &Path| rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok();
    Hierarchy::of(controller).is_ok_and(|it| {
        it.own.ancestors().filter(|folder| folder.starts_with(&it.mount)).any(is_writable)
    })
}

/// One CPU weighs what any other cgroup does by default.
fn share(unified: bool, millicpus: u64) -> (&'static str, String, Need) {
    let millicpus = if millicpus == 0 { DEFAULT_SHARE_MILLICPUS } else { millicpus };
    let (file, weight) = if unified {
        ("cpu.weight", (millicpus / 10).clamp(1, 10_000))
    } else {
        ("cpu.shares", (millicpus * 1024 / 1000).clamp(2, 262_144))
    };
    (file, weight.to_string(), Need::Always)
}

fn oom_kills(counters: &str) -> Option<u64> {
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn set_oom_alarm(folder: &Path) -> anyhow::Result<OwnedFd> {
    let alarm = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let control = File::open(folder.join(V1_OOM_CONTROL))?;
    let request = format!("{} {}", alarm.as_raw_fd(), control.as_raw_fd());
    write(&folder.join("cgroup.event_control"), &request).map(|()| alarm)
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for folder in &self.folders {
            _ = fs::remove_dir(folder);
        }
    }
}

impl Hierarchy {
    fn of(controller: &str) -> anyhow::Result<Self> {
        let text =
            |path: &Path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into();
        Self::find(controller, text)
            .with_context(|| format!("this host has no {controller} cgroup controller mounted"))
    }

    fn find(controller: &str, read: impl Fn(&Path) -> String) -> Option<Self> {
        let mounts = read("/proc/self/mountinfo".as_ref());
        let names = |list: &str| list.split([',', ' ', '\n']).any(|name| name == controller);
        // A controller is in one hierarchy at most, so the order of the search does not matter.
        mounts.lines().rev().find_map(|line| {
            let (mount, system) = line.split_once(" - ")?;
            let mut fields = mount.split(' ').skip(3);
            let mut system = system.split(' ');
            let root = fields.next()?;
            let mount = Path::new(fields.next()?);
            let unified = match (system.next()?, system.nth(1)?) {
                ("cgroup2", _) if controller == ANY_V2 => true,
                ("cgroup2", _) if names(&read(&mount.join("cgroup.controllers"))) => true,
                ("cgroup", options) if names(options) => false,
                _ => return None,
            };
            let cgroup_of = |process: &str| {
                let places = read(format!("/proc/{process}/cgroup").as_ref());
                let path = places.lines().find_map(|line| {
                    let (list, path) = line.split_once(':')?.1.split_once(':')?;
                    if unified { list.is_empty() } else { names(list) }.then_some(Path::new(path))
                });
                let inside = path?.strip_prefix(root).ok().filter(|path| !path.starts_with(".."));
                Some(
                    mount
                        .components()
                        .chain(inside.into_iter().flat_map(Path::components))
                        .collect(),
                )
            };
            Some(Self {
                unified,
                mount: mount.into(),
                own: cgroup_of("self")?,
                init: cgroup_of("1"),
            })
        })
    }

    /// The path, from any hierarchy's mount, of a cgroup that systemd has delegated. `None` where
    /// there is no systemd to ask.
    fn delegated_subtree(&self, subtree: Subtree) -> anyhow::Result<Option<PathBuf>> {
        let uid = rustix::process::geteuid().as_raw();
        let ask = |hierarchy: &Self| {
            let manager = Manager::find(&hierarchy.own, hierarchy.init.as_deref(), uid);
            let Some(manager) = manager else { return Ok(None) };
            Ok(Some(manager.subtree(subtree)?.strip_prefix(&hierarchy.mount)?.into()))
        };
        if !Path::new("/run/systemd/system").is_dir() {
            Ok(None)
        } else if self.unified {
            ask(self)
        } else if uid == 0 {
            // A host with v1 may have a systemd that is too old to start such a unit.
            Ok(Self::of(SYSTEMD_V1).and_then(|it| ask(&it)).unwrap_or(None))
        } else {
            Ok(None)
        }
    }

    /// Makes a cgroup as near to the agent's own as it can be, so that any limit on the agent
    /// holds too. A batch task's cgroup goes as high as it can, since a weight counts only among siblings.
    fn create_nearby(&self, controllers: &[&str], controls: Controls) -> anyhow::Result<PathBuf> {
        let mut parents =
            Vec::from_iter(self.own.ancestors().filter(|it| it.starts_with(&self.mount)));
        if controls.limits.priority == CpuPriority::Batch && controllers.contains(&"cpu") {
            parents.reverse();
        }
        let mut failure = anyhow!("this process is in no cgroup");
        for parent in parents {
            let parent = match controls.subtree() {
                Subtree::Idle => self.idle_child_of(parent, controllers),
                Subtree::Tasks | Subtree::Batch => Ok(parent.into()),
            };
            match parent.and_then(|parent| self.create_in(&parent, controllers, controls)) {
                Ok(folder) => return Ok(folder),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn idle_child_of(&self, parent: &Path, controllers: &[&str]) -> anyhow::Result<PathBuf> {
        self.pass_down(parent, controllers)?;
        let folder = parent.join(IDLE_PARENT);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
        if controllers.contains(&"cpu") {
            self.make_idle(&folder);
        }
        Ok(folder)
    }

    /// Whatever else wakes takes the CPU from an idle cgroup at once. Before Linux 5.15, it can only have the least weight.
    fn make_idle(&self, folder: &Path) {
        let idle = folder.join("cpu.idle");
        if fs::read(&idle).is_ok_and(|text| text == b"1\n") || write(&idle, "1").is_ok() {
            return;
        }
        let (file, least, _) = share(self.unified, 1);
        _ = write(&folder.join(file), &least);
    }

    /// In v2, lets the children of `parent` have these controllers.
    fn pass_down(&self, parent: &Path, controllers: &[&str]) -> anyhow::Result<()> {
        if !self.unified || controllers.is_empty() {
            return Ok(());
        }
        // Only the true root, which has no type, may have both processes and limited children.
        let busy = fs::read(parent.join("cgroup.procs")).is_ok_and(|procs| !procs.is_empty());
        let is_root = !parent.join("cgroup.type").exists();
        ensure!(is_root || !busy, "{} has processes of its own", parent.display());
        for &controller in controllers {
            let written = write(&parent.join("cgroup.subtree_control"), &format!("+{controller}"));
            // A sandbox has other ways to cap its processes.
            if controller != "pids" {
                written?;
            }
        }
        Ok(())
    }

    fn create_in(
        &self,
        parent: &Path,
        controllers: &[&str],
        Controls { limits, task }: Controls,
    ) -> anyhow::Result<PathBuf> {
        self.pass_down(parent, controllers)?;
        if task.is_none() || std::process::id().is_multiple_of(TASKS_PER_SWEEP) {
            remove_abandoned(parent);
        }
        let suffix = task.map_or_else(
            || format!("{:08x}", u32::from_ne_bytes(covey_base::random())),
            |it| it.tag.clone(),
        );
        let folder = parent.join(format!("{PREFIX}{}-{suffix}", std::process::id()));
        fs::create_dir(&folder)
            .with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
        let mut made = Cgroups { folders: vec![folder], oom_alarm: None };
        for (file, value, need) in
            settings(self.unified, limits)
                .into_iter()
                .chain(task.map(|it| share(self.unified, it.share_millicpus)))
                .chain(task.and_then(|it| {
                    Some(("pids.max", it.max_processes?.to_string(), Need::IfPresent))
                }))
        {
            let path = made.folders[0].join(file);
            let ours = controllers.iter().any(|it| file.split('.').next() == Some(it));
            if ours && (need == Need::Always || path.exists()) {
                write(&path, &value)?;
            }
        }
        Ok(made.folders.remove(0))
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Need {
    Always,
    /// A kernel that does not account for swap lacks the file.
    IfPresent,
}

fn settings(unified: bool, limits: Limits) -> Vec<(&'static str, String, Need)> {
    let mut settings = Vec::new();
    let mut set = |file, value: &dyn ToString, need| settings.push((file, value.to_string(), need));
    match (limits.millicpus.map(|millicpus| millicpus * PERIOD_US / 1000), unified) {
        (Some(quota), true) => set("cpu.max", &format!("{quota} {PERIOD_US}"), Need::Always),
        (Some(quota), false) => {
            set("cpu.cfs_period_us", &PERIOD_US, Need::Always);
            set("cpu.cfs_quota_us", &quota, Need::Always);
        }
        (None, _) => {}
    }
    match (limits.priority, unified) {
        (CpuPriority::Batch, true) => set("cpu.weight", &1, Need::Always),
        (CpuPriority::Batch, false) => set("cpu.shares", &2, Need::Always),
        (CpuPriority::Production, _) => {}
    }
    match (limits.memory_bytes, unified) {
        (Some(bytes), true) => {
            set("memory.max", &bytes, Need::Always);
            set("memory.swap.max", &0, Need::IfPresent);
        }
        (Some(bytes), false) => {
            set("memory.limit_in_bytes", &bytes, Need::Always);
            set("memory.memsw.limit_in_bytes", &bytes, Need::IfPresent);
            set("memory.swappiness", &0, Need::IfPresent);
            // A parent that has turned the killer off would leave the task hanging at its limit.
            set("memory.oom_control", &0, Need::IfPresent);
        }
        (None, _) => {}
    }
    settings
}

/// Removes the cgroups that held a task's daemons, and so outlived their supervisor. The kernel refuses
/// to remove one that is still in use.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let maker = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split('-').next());
        if maker.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            _ = fs::remove_dir(entry.path());
        }
    }
}

fn open(path: &Path) -> anyhow::Result<File> {
    OpenOptions::new()
        .write(true)
        .open(path)
        .with_context(|| format!("cannot open {}", path.display()))
}

fn write(path: &Path, value: &str) -> anyhow::Result<()> {
    let written = open(path)?.write_all(value.as_bytes());
    written.with_context(|| format!("cannot write {value} to {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_controller_is_found_in_whichever_hierarchy_has_it() {
        let read = |path: &Path| {
            match path.to_str().unwrap() {
                "/proc/self/mountinfo" => {
                    "\
                1 0 0:1 / /cg/unified rw shared:1 - cgroup2 cgroup2 rw\n\
                2 0 0:2 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
                3 0 0:3 /box /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                }
                "/proc/self/cgroup" => "2:cpuset:/\n1:cpu,cpuacct:/box/a\n0::/system.slice/covey\n",
                "/cg/unified/cgroup.controllers" => "io memory\n",
                _ => "",
            }
            .to_owned()
        };
        let own = |name| Hierarchy::find(name, read).map(|it| (it.unified, it.own));
        assert_eq!(own("cpu"), Some((false, "/cg/cpu/a".into())));
        assert_eq!(own("memory"), Some((true, "/cg/unified/system.slice/covey".into())));
        assert_eq!(own(ANY_V2), own("memory"));
        assert_eq!(own("pids"), None);
    }

    #[test]
    fn limits_take_the_forms_of_cgroups_v2() {
        let limits =
            Limits { millicpus: Some(1500), memory_bytes: Some(9), priority: CpuPriority::Batch };
        let written =
            settings(true, limits).into_iter().map(|(file, value, _)| format!("{file}={value}"));
        assert_eq!(
            Vec::from_iter(written),
            ["cpu.max=150000 100000", "cpu.weight=1", "memory.max=9", "memory.swap.max=0"]
        );
    }
}
