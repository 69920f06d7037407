//! What a sandboxed task sees of the host: the system's folders or a root of its own, its folder, its volumes, and little else.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_workload::{TASK_FOLDER, Volume};
use rustix::fs::FileType;
use rustix::mount::{MountPropagationFlags, UnmountFlags};

use super::SandboxSpec;
use super::mounts::Access::{ReadOnly, Writable};
use super::mounts::{Mount, descriptor_path, open_in_root, open_path};
use crate::os::Account;

const SYSTEM_FOLDERS: [&str; 10] =
    ["/usr", "/etc", "/opt", "/nix", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
/// The parts of `/sys` that describe the hardware. The rest has other tasks' cgroups, among much else.
const HARDWARE: [&str; 5] =
    ["/sys/devices", "/sys/class", "/sys/bus", "/sys/module", "/sys/kernel/mm"];
const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// How the names of GPUs start, in `/dev`.
const GPU_DEVICES: [&str; 3] = ["nvidia", "kfd", "dri"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// Each is empty at the start, and is kept in the task's memory.
const SCRATCH_FOLDERS: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/dev/shm"];
/// The network is the host's, so its names are too.
const NETWORK_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
const COVEY_SETTINGS: &str = "/etc/covey";
/// What a task that runs as root could else read in the system's folders.
const ROOTS_SECRETS: [&str; 8] = [
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssl/private",
    "/etc/ssh/ssh_host_rsa_key",
    "/etc/ssh/ssh_host_ecdsa_key",
    "/etc/ssh/ssh_host_ed25519_key",
];

/// The sandbox's root, while it is being filled.
struct Root<'a> {
    mount: Mount,
    /// The devices of the file systems that have been made for it. On any other, only its user's rights can make a mount point.
    own_devices: [u64; 2],
    account: &'a Account,
}

struct OpenVolume<'a> {
    volume: &'a Volume,
    mount: Mount,
    /// Where it is on the host, with no symlink.
    source: PathBuf,
}

/// Runs in a new mount namespace, and leaves it with only the sandbox's files.
pub(super) fn build(spec: &SandboxSpec) -> anyhow::Result<()> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .map_err(io::Error::from)
        .context("cannot change mounts")?;
    let hidden = Vec::from_iter(spec.hidden.iter().filter_map(|path| path.canonicalize().ok()));
    let volumes = spec.volumes.iter().map(|it| {
        open_volume(it, spec.account, &hidden).with_context(|| format!("the volume {}", it.source))
    });
    let volumes = volumes.collect::<anyhow::Result<Vec<_>>>()?;
    let folder = Mount::bind(open_path(spec.folder)?, Writable)
        .context("cannot mount a folder, which needs Linux 5.12")?;
    let root = Root::create(spec).context("cannot make its root")?;
    if spec.root.is_none() {
        SYSTEM_FOLDERS.iter().try_for_each(|path| root.share(path.as_ref()))?;
    }
    root.add_scratch_folders()?;
    root.add_kernel_folders(spec)?;
    root.add_network_files(spec.root.is_some())?;
    root.attach(&folder, TASK_FOLDER.as_ref())?;
    if spec.root.is_none() {
        let secrets = ROOTS_SECRETS
            .iter()
            .filter(|_| spec.account.uid.is_root())
            .chain([&COVEY_SETTINGS])
            .map(Path::new);
        let shared = hidden
            .iter()
            .map(PathBuf::as_path)
            .filter(|path| SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it)));
        secrets.chain(shared).try_for_each(|path| root.hide(path))?;
    }
    for OpenVolume { volume, mount, source } in &volumes {
        let target = Path::new(&volume.target);
        root.attach(mount, target)?;
        hidden
            .iter()
            .filter_map(|path| path.strip_prefix(source).ok())
            .try_for_each(|rest| root.hide(&target.join(rest)))?;
    }
    root.enter().context("cannot enter its root")
}

fn open_volume<'a>(
    volume: &'a Volume,
    account: &Account,
    hidden: &[PathBuf],
) -> anyhow::Result<OpenVolume<'a>> {
    let open = account
        .with_file_rights(|| open_path(volume.source.as_ref()))?
        .with_context(|| format!("{} cannot open it", account.name))?;
    let source = fs::read_link(descriptor_path(&open))?;
    ensure!(
        !hidden.iter().any(|path| source.starts_with(path)),
        "it is among the agent's own files"
    );
    let mount = Mount::bind(open, if volume.is_read_only { ReadOnly } else { Writable })?;
    Ok(OpenVolume { volume, mount, source })
}

impl<'a> Root<'a> {
    /// Also leaves the process in an empty tmpfs, in which all is made that the sandbox does not get from the host.
    fn create(spec: &SandboxSpec<'a>) -> anyhow::Result<Self> {
        let image = spec.root.map(|path| Mount::bind(open_path(path)?, ReadOnly)).transpose()?;
        let scratch = Mount::new("tmpfs", &[("mode", "0755")], Writable)?;
        // Any folder would do as the place to build in, and this one has been taken already.
        scratch.attach(open_path(spec.folder)?)?;
        rustix::process::fchdir(&scratch.0)?;
        ["root", "empty"].into_iter().try_for_each(fs::create_dir)?;
        let mount = match image {
            Some(image) => {
                ["image", "changes", "work"].into_iter().try_for_each(fs::create_dir)?;
                image.attach(open_path("image".as_ref())?)?;
                let layers = [("lowerdir", "image"), ("upperdir", "changes"), ("workdir", "work")];
                Mount::new("overlay", &layers, Writable).context("cannot mount an overlay")?
            }
            None => Mount::bind(open_path("root".as_ref())?, Writable)?,
        };
        mount.attach(open_path("root".as_ref())?)?;
        Ok(Self {
            own_devices: [device_of(&scratch.0)?, device_of(&mount.0)?],
            mount,
            account: spec.account,
        })
    }

    /// Shows something of the host's at the same path, read-only, if the host has it.
    fn share(&self, path: &Path) -> anyhow::Result<()> {
        match fs::symlink_metadata(path) {
            Ok(it) if it.is_symlink() => self.link(path, &fs::read_link(path)?),
            Ok(_) => self.attach(&Mount::bind(open_path(path)?, ReadOnly)?, path),
            Err(_) => Ok(()),
        }
    }

    fn add_scratch_folders(&self) -> anyhow::Result<()> {
        for (number, path) in SCRATCH_FOLDERS.into_iter().enumerate() {
            let name = PathBuf::from(number.to_string());
            fs::create_dir(&name)
                .and_then(|()| fs::set_permissions(&name, Permissions::from_mode(0o1777)))?;
            self.attach(&Mount::bind(open_path(&name)?, Writable)?, path.as_ref())?;
        }
        Ok(())
    }

    /// All of `/proc` is read-only, since root needs no capability to write much of it.
    fn add_kernel_folders(&self, spec: &SandboxSpec) -> anyhow::Result<()> {
        self.attach(
            &Mount::new("proc", &[], ReadOnly).context("cannot mount /proc")?,
            "/proc".as_ref(),
        )?;
        let terminals = Mount::new("devpts", &[("ptmxmode", "0666")], Writable)
            .context("cannot mount /dev/pts")?;
        self.attach(&terminals, "/dev/pts".as_ref())?;
        let all_devices = spec
            .has_gpus
            .then(|| fs::read_dir("/dev"))
            .transpose()?
            .into_iter()
            .flatten()
            .flatten();
        let gpus = all_devices.filter(|it| {
            GPU_DEVICES
                .iter()
                .any(|start| it.file_name().as_encoded_bytes().starts_with(start.as_bytes()))
        });
        let shared = DEVICES
            .iter()
            .chain(&HARDWARE)
            .map(PathBuf::from)
            .chain(gpus.map(|it| it.path()))
            .chain(spec.cgroups.iter().cloned());
        for path in shared {
            self.share(&path)?;
        }
        DEVICE_LINKS.iter().try_for_each(|(path, target)| self.link(path.as_ref(), target.as_ref()))
    }

    /// On the host, either may be a symlink to a folder that the sandbox lacks.
    fn add_network_files(&self, has_own_root: bool) -> anyhow::Result<()> {
        for path in NETWORK_FILES.map(Path::new) {
            let Ok(real) = path.canonicalize() else { continue };
            if has_own_root {
                self.replace(path, |own| fs::write(own, fs::read(path)?))?;
            } else if !SYSTEM_FOLDERS.iter().any(|it| real.starts_with(it)) {
                self.attach(&Mount::bind(open_path(&real)?, ReadOnly)?, &real)?;
            }
        }
        Ok(())
    }

    /// Covers a file or a folder with an empty one, if the sandbox has it.
    fn hide(&self, path: &Path) -> anyhow::Result<()> {
        let Ok(point) = open_in_root(&self.mount.0, path) else { return Ok(()) };
        let cover = open_path(if is_folder(&point)? { "empty" } else { "/dev/null" }.as_ref())?;
        Mount::bind(cover, ReadOnly)?
            .attach(point)
            .with_context(|| format!("cannot hide {}", path.display()))
    }

    fn link(&self, path: &Path, target: &Path) -> anyhow::Result<()> {
        self.replace(path, |own| symlink(target, own))
    }

    /// Lets `make` put a file in the place of any that the root has there.
    fn replace(
        &self,
        path: &Path,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let made = self.make_in_parent(path, |own| {
            _ = fs::remove_file(own);
            make(own)
        });
        made.with_context(|| format!("cannot make {}", path.display()))
    }

    fn attach(&self, mount: &Mount, path: &Path) -> anyhow::Result<()> {
        let attached = is_folder(&mount.0)
            .and_then(|is_folder| self.open_or_make(path, is_folder))
            .and_then(|point| mount.attach(point));
        attached.with_context(|| format!("cannot mount at {}", path.display()))
    }

    fn open_or_make(&self, path: &Path, is_folder: bool) -> io::Result<OwnedFd> {
        match open_in_root(&self.mount.0, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            opened => return opened,
        }
        self.make_in_parent(path, |own| {
            if is_folder {
                DirBuilder::new().mode(0o755).create(own)
            } else {
                fs::File::create_new(own).map(drop)
            }
        })?;
        open_in_root(&self.mount.0, path)
    }

    /// Gives `make` a path that leads to where `path` is within the root. Any folder that is missing above it is made first.
    fn make_in_parent(
        &self,
        path: &Path,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        let parent = self.open_or_make(parent, true)?;
        let own = descriptor_path(&parent).join(name);
        if self.own_devices.contains(&device_of(&parent)?) {
            make(&own)
        } else {
            self.account.with_file_rights(|| make(&own))?
        }
    }

    /// Makes it the root of the mount namespace, and detaches all of the host's.
    fn enter(self) -> io::Result<()> {
        self.mount.make_read_only()?;
        rustix::process::fchdir(&self.mount.0)?;
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}

fn is_folder(open: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(open)?.st_mode).is_dir())
}

fn device_of(open: impl AsFd) -> io::Result<u64> {
    Ok(rustix::fs::fstat(open)?.st_dev)
}
