//! The calls that differ between operating systems. These are Linux's.

mod account;
mod cgroup;
mod facts;
mod files;
mod memory;
mod pam;
mod process;
mod program;
mod supervisor;
mod tree;

pub(crate) use self::account::Account;
pub(crate) use self::cgroup::Cgroups;
pub(crate) use self::facts::{boot_id, facts};
pub(crate) use self::files::{
    allocated_bytes, allows_programs, has_name, read_at, reserve_ahead, short_path,
};
pub(crate) use self::memory::shed_memory;
pub(crate) use self::pam::PamLogin;
pub(crate) use self::process::{Child, Launch, SpawnError, Step, spawn, unread_bytes, widen};
pub(crate) use self::program::{
    OWN_PROGRAM, become_program, is_own_program, reap_inherited, tie_to_parent,
};
pub(crate) use self::supervisor::{become_supervisor, start_helper, start_supervisor, take_stdout};
pub(crate) use self::tree::{Exit, Stop, reap, signal_descendants, signal_name};
