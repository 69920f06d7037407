//! What the host and the tasks of workloads use, and how to find such a task's processes.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};

/// A process may fork just as the others are killed.
const MAX_KILL_ROUNDS: usize = 100;

/// A clock that all processes share, and that also runs while the host is suspended.
pub(crate) fn boot_time_ms() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

pub(crate) struct HostMemory {
    pub(crate) total_bytes: u64,
    /// What the kernel could give to programs without swapping.
    pub(crate) available_bytes: u64,
}

pub(crate) fn host_memory() -> HostMemory {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let bytes = |name| counter(&text, name).unwrap_or(0) * 1024;
    HostMemory { total_bytes: bytes("MemTotal:"), available_bytes: bytes("MemAvailable:") }
}

/// `cgroups` are one task's, of v2 or v1.
pub(crate) fn cpu_time_in(cgroups: &[PathBuf]) -> Duration {
    let v2 = read_each(cgroups, "cpu.stat")
        .find_map(|text| counter(&text, "usage_usec"))
        .map(Duration::from_micros);
    v2.or_else(|| {
        read_each(cgroups, "cpuacct.usage")
            .find_map(|text| text.trim().parse().ok())
            .map(Duration::from_nanos)
    })
    .unwrap_or_default()
}

/// Leaves out the page cache, which counts as available anyway.
pub(crate) fn memory_bytes_in(cgroups: &[PathBuf]) -> u64 {
    let own = |text: String| {
        Some(
            counter(&text, "anon").or_else(|| counter(&text, "rss"))?
                + counter(&text, "shmem").unwrap_or(0),
        )
    };
    read_each(cgroups, "memory.stat").find_map(own).unwrap_or(0)
}

/// Kills each process that has this tag in the name of a cgroup, or as the value of this variable.
pub(crate) fn kill_tagged(variable: &str, tag: &str) {
    let assignment = format!("{variable}={tag}");
    let is_tagged = |process: &fs::DirEntry| {
        let read = |name| fs::read(process.path().join(name)).unwrap_or_default();
        let is_alive = !read("cmdline").is_empty();
        is_alive
            && (read("environ").split(|&byte| byte == 0).any(|it| it == assignment.as_bytes())
                || read("cgroup")
                    .split(|&byte| byte == b'\n')
                    .any(|line| line.ends_with(tag.as_bytes())))
    };
    for _ in 0..MAX_KILL_ROUNDS {
        let id_of = |process: fs::DirEntry| {
            Pid::from_raw(process.file_name().to_str()?.parse().ok()?)
                .filter(|_| is_tagged(&process))
        };
        let found = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(id_of);
        if found.filter(|&id| kill_process(id, Signal::KILL).is_ok()).count() == 0 {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn read_each(cgroups: &[PathBuf], file: &str) -> impl Iterator<Item = String> {
    cgroups.iter().filter_map(move |folder| fs::read_to_string(folder.join(file)).ok())
}

fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().map(str::split_whitespace).find_map(|mut words| {
        words.next().filter(|&word| word == name).and(words.next())?.parse().ok()
    })
}
