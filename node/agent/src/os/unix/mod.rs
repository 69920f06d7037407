//! The calls that every Unix shares. `linux` and `other` have the rest.

mod account;
mod facts;
mod files;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod kernel;
mod pipes;
mod process;
mod program;
mod pty;
mod supervisor;
mod tree;

pub(crate) use self::account::Account;
pub(crate) use self::facts::{boot_id, facts};
pub(crate) use self::files::*;
#[cfg(target_os = "linux")]
pub(crate) use self::kernel::{
    Cgroups, ForkServer, Forked, Sandbox, SandboxSpec, TaskControls, boot_time_ms, can_control,
    cpu_time_in, descriptor_path, host_memory, kill_tagged, memory_bytes_in, open_in_root,
    serve_forks,
};
pub(crate) use self::kernel::{
    has_blocked_reader, has_busy_filter, own_program, pam, reserve_ahead, share_one_heap,
    tie_to_parent, trim_heap,
};
pub(crate) use self::pipes::{
    Input, Output, input_of, make_named_pipe, readers_gone, unread_bytes,
};
pub(crate) use self::process::is_unknown_format;
pub(crate) use self::program::*;
pub(crate) use self::pty::Pty;
pub(crate) use self::supervisor::*;
pub(crate) use self::tree::{ProcessTree, Shutdown, signal_name};
