//! Takes a new process into a sandbox, and takes its privileges away. The steps run in the child, in the order in which they stand here.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::process::{Pid, PidfdFlags};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::seccomp::Filter;
use crate::os::SandboxAddress;

pub(crate) struct SandboxEntry {
    address: SandboxAddress,
    init: OwnedFd,
    filter: Filter,
    /// The child writes here the id of the process that goes on in its place.
    ids: (PipeReader, PipeWriter),
}

impl SandboxEntry {
    pub(crate) fn open(address: SandboxAddress) -> io::Result<Self> {
        let open = |id| {
            let init = rustix::process::pidfd_open(id, PidfdFlags::empty()).ok()?;
            (super::mount_namespace_of(id).ok()? == address.namespace).then_some(init)
        };
        let init = Pid::from_raw(address.init)
            .and_then(open)
            .ok_or_else(|| io::Error::other("its task has ended"))?;
        Ok(Self { address, init, filter: Filter::new()?, ids: io::pipe()? })
    }

    /// Only a process's children are in the PID namespace that it has joined. So this one exits, and the call returns in a
    /// new one, which has the same parent.
    #[expect(unsafe_code, reason = "no safe wrapper forks a sibling")]
    pub(crate) fn enter(&self) -> nix::Result<()> {
        // Until it runs its program, this process has its supervisor's memory and descriptors, which no task may reach.
        prctl::set_dumpable(false)?;
        let mut namespaces =
            CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
        namespaces.set(CloneFlags::CLONE_NEWUSER, self.address.max_processes.is_some());
        setns(&self.init, namespaces)?;
        // SAFETY: a child of `fork` has one thread.
        if let Some(inside) = unsafe { super::fork_with(libc::CLONE_PARENT) }? {
            _ = (&self.ids.1).write_all(&inside.as_raw_pid().to_ne_bytes());
            // SAFETY: this ends the process at once, and runs nothing of the parent's.
            unsafe { libc::_exit(0) }
        }
        Ok(())
    }

    /// Does all that needs privileges, before the process becomes its user.
    pub(crate) fn restrict(&self) -> nix::Result<()> {
        if let Some(most) = self.address.max_processes {
            // `init` counts too.
            let most = getrlimit(Resource::RLIMIT_NPROC)?.1.min((most + 1).into());
            setrlimit(Resource::RLIMIT_NPROC, most, most)?;
        }
        let unwanted = (0..u64::BITS)
            .map(|bit| CapabilitySet::from_bits_retain(1 << bit))
            .filter(|&it| it != self.kept());
        for capability in unwanted {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                // The kernel has no more.
                Err(rustix::io::Errno::INVAL) => break,
                removed => removed.map_err(errno)?,
            }
        }
        prctl::set_no_new_privs()?;
        self.filter.install()
    }

    /// Root keeps its capabilities through a change of user, and a user namespace gives all of them.
    pub(crate) fn drop_capabilities(&self) -> nix::Result<()> {
        let kept = rustix::thread::capabilities(None).map_err(errno)?.permitted & self.kept();
        let sets = CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        };
        rustix::thread::set_capabilities(None, sets).map_err(errno)
    }

    /// Runs in the parent. Returns the process that has gone on in the place of `child`, or `child` if it has failed to enter.
    pub(crate) fn process_inside(self, child: nix::unistd::Pid) -> nix::unistd::Pid {
        let ((mut reader, writer), mut id) = (self.ids, [0; size_of::<i32>()]);
        drop(writer);
        if reader.read_exact(&mut id).is_err() {
            return child;
        }
        _ = nix::sys::wait::waitpid(child, None);
        nix::unistd::Pid::from_raw(i32::from_ne_bytes(id))
    }

    fn kept(&self) -> CapabilitySet {
        if self.address.may_bind_low_ports {
            CapabilitySet::NET_BIND_SERVICE
        } else {
            CapabilitySet::empty()
        }
    }
}

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}
