//! A machine to install things on: this one's files under a layer that takes every change and is then
//! thrown away, with processes and a host name of its own.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use super::{Ended, Network, Process, clean_command, needs, wait_for};

/// A script whose arguments are an empty folder, the one to show at `/mnt`, the host name, and what
/// to run.
const BOOT: &str = r#"
    set -e
    mount -t tmpfs tmpfs "$0"; cd "$0"; mkdir upper work root
    mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
    mount -t proc proc root/proc; mount -t tmpfs tmpfs root/run; mount -t tmpfs tmpfs root/dev
    cp -a /dev/null /dev/zero /dev/random /dev/urandom /dev/tty /dev/fd /dev/std* root/dev
    mkdir root/dev/pts; mount -t devpts -o newinstance,ptmxmode=666 devpts root/dev/pts; ln -s pts/ptmx root/dev
    mount --bind "$1" root/mnt
    hostname "$2"; printf '127.0.0.1 localhost %s\n' "$2" >root/etc/hosts.new; mv root/etc/hosts.new root/etc/hosts
    (cd root; rm -rf usr/bin/covey usr/local/bin/covey etc/covey var/lib/covey var/lib/covey-master root/.config/covey root/.ssh)
    cd root; pivot_root . media; umount -l /media
    exec sh -ec "$3"
"#;
const PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Dropping it ends all that runs in it.
pub(crate) struct Machine {
    pub(crate) first: Process,
    _layer: tempfile::TempDir,
}

impl Machine {
    /// One of a network's machines, whose `/mnt` is that network's folder.
    pub(crate) fn on(network: &Network, name: &str, boot: &str) -> Option<Self> {
        Self::start(network.enter(name), network.folder.path(), name, boot)
    }

    /// Starts a machine with a network of its own, which has nothing but loopback.
    pub(crate) fn alone(folder: &Path, name: &str, boot: &str) -> Option<Self> {
        let boot = format!("ip link set lo up; {boot}");
        Self::start(clean_command(&["/usr/bin/unshare", "--net"]), folder, name, &boot)
    }

    /// Runs `boot` as its first process. `None` if the test must be skipped.
    fn start(mut command: Command, folder: &Path, name: &str, boot: &str) -> Option<Self> {
        let mut probe = Command::new("unshare");
        probe.args([
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "grep",
            "-q",
            "overlay",
            "/proc/filesystems",
        ]);
        needs("namespaces and overlayfs", probe.output().is_ok_and(|it| it.status.success()))
            .then_some(())?;
        let layer = tempfile::tempdir().unwrap();
        command.args(["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]);
        command.args(["sh", "-c", BOOT]).arg(layer.path()).arg(folder);
        let first = Process::spawn(command.args([name, boot]).env("PATH", PATH));
        Some(Self { first, _layer: layer })
    }

    /// Runs a shell command on the machine, as root.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> Ended {
        let id = self.first.id();
        let children = Path::new("/proc").join(format!("{id}/task/{id}/children"));
        let init = wait_for("the machine", || {
            Some(fs::read_to_string(&children).ok()?.split_once(' ')?.0.to_owned())
        });
        let mut command = Command::new("/usr/bin/nsenter");
        command.args(["--all", "--target", &init, "sh", "-ec", script]).stdin(Stdio::null());
        Process::spawn(command.env_clear().env("PATH", PATH).env("HOME", "/root")).wait()
    }
}
