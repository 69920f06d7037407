//! The system calls that a sandboxed task is refused: those that would change its sandbox, those that reach what no
//! namespace divides, and the large interfaces through which kernels are most often attacked.

use std::io;
use std::mem::offset_of;

use libc::{c_long, seccomp_data, sock_filter};
use nix::errno::Errno;

/// These fail with EPERM.
const REFUSED: &[c_long] = &[
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_open_by_handle_at,
    // A user's keyrings are shared by all their processes.
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_syslog,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_kexec_load,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_acct,
    libc::SYS_quotactl,
];
/// These fail with ENOSYS, so that libraries use older calls. No filter can read the flags of `clone3`, or see what a ring does.
const ABSENT: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];
const NEW_NAMESPACES: libc::c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;
/// On x86-64, the calls of the x32 interface have this bit, and other numbers.
const X32_BIT: u32 = 0x4000_0000;

pub(super) struct Filter(Vec<sock_filter>);

impl Filter {
    pub(super) fn new() -> io::Result<Self> {
        let architecture = audit_architecture()
            .ok_or_else(|| io::Error::other("covey has no seccomp filter for this processor"))?;
        let step = |code: u32, k: u32, skip_unless: u8| sock_filter {
            code: code as u16,
            jt: 0,
            jf: skip_unless,
            k,
        };
        let load =
            |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0);
        let test = |operator: u32, k: u32, skip_unless| {
            step(libc::BPF_JMP | operator | libc::BPF_K, k, skip_unless)
        };
        let answer = |action: u32| step(libc::BPF_RET | libc::BPF_K, action, 0);
        let fail = |errno: Errno| answer(libc::SECCOMP_RET_ERRNO | errno as u32);

        // Another architecture's calls have other numbers, so none is allowed.
        let mut program = vec![
            load(offset_of!(seccomp_data, arch)),
            sock_filter { jt: 1, ..test(libc::BPF_JEQ, architecture, 0) },
            answer(libc::SECCOMP_RET_KILL_PROCESS),
            load(offset_of!(seccomp_data, nr)),
            test(libc::BPF_JGE, X32_BIT, 1),
            fail(Errno::ENOSYS),
        ];
        for (calls, errno) in [(REFUSED, Errno::EPERM), (ABSENT, Errno::ENOSYS)] {
            program.extend(
                calls.iter().flat_map(|&call| [test(libc::BPF_JEQ, call as u32, 1), fail(errno)]),
            );
        }
        // Each architecture here is little-endian, so the first argument starts with its low half.
        program.extend([
            test(libc::BPF_JEQ, libc::SYS_clone as u32, 3),
            load(offset_of!(seccomp_data, args)),
            test(libc::BPF_JSET, NEW_NAMESPACES as u32, 1),
            fail(Errno::EPERM),
            answer(libc::SECCOMP_RET_ALLOW),
        ]);
        Ok(Self(program))
    }

    #[expect(unsafe_code, reason = "no safe wrapper installs a filter")]
    pub(super) fn install(&self) -> nix::Result<()> {
        let program =
            libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, which outlives the call.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program)
        })
        .map(drop)
    }
}

/// The number by which the kernel names this program's architecture: that of ELF, with a bit for 64 bits and one for little-endian.
fn audit_architecture() -> Option<u32> {
    let machine = match std::env::consts::ARCH {
        "x86" => libc::EM_386,
        "x86_64" => libc::EM_X86_64,
        "arm" => libc::EM_ARM,
        "aarch64" => libc::EM_AARCH64,
        "riscv64" => libc::EM_RISCV,
        "powerpc64" => libc::EM_PPC64,
        _ => return None,
    };
    let width = if cfg!(target_pointer_width = "64") { 0x8000_0000 } else { 0 };
    cfg!(target_endian = "little").then_some(u32::from(machine) | width | 0x4000_0000)
}
