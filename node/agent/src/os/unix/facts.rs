//! What the kernel says of this host.

use std::fs::read_to_string;

const MB: u64 = 1_000_000;

/// An id that differs after every boot.
pub(crate) fn boot_id() -> String {
    read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

pub(crate) fn facts() -> crate::os::Facts {
    let text = |path| read_to_string(path).unwrap_or_default();
    let uname = rustix::system::uname();
    let disk = rustix::fs::statvfs("/").ok();
    let memory = text("/proc/meminfo");
    let release = text("/etc/os-release");
    let memory_mb = |key| {
        let kib: u64 = value_of(&memory, key)?.strip_suffix(" kB")?.parse().ok()?;
        Some((kib * 1024 / MB).to_string())
    };
    let disk_mb = |blocks: fn(&rustix::fs::StatVfs) -> u64| {
        disk.as_ref().map(|disk| (blocks(disk).saturating_mul(disk.f_frsize) / MB).to_string())
    };
    let distro = value_of(&release, "ID=").map(|id| match value_of(&release, "VERSION_ID=") {
        Some(version) => format!("{id}-{version}"),
        None => id.into(),
    });
    [
        ("arch", Some(uname.machine().to_string_lossy().into())),
        ("kernel", Some(uname.release().to_string_lossy().into())),
        ("distro", distro),
        ("memory_mb", memory_mb("MemTotal:")),
        ("memory_free_mb", memory_mb("MemAvailable:")),
        ("disk_mb", disk_mb(|disk| disk.f_blocks)),
        ("disk_free_mb", disk_mb(|disk| disk.f_bavail)),
        ("load", text("/proc/loadavg").split_once(' ').map(|(load, _)| load.into())),
    ]
}

fn value_of<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    Some(text.lines().find_map(|line| line.strip_prefix(key))?.trim().trim_matches(['"', '\'']))
}
