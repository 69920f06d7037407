//! What the tests share.

mod accounts;
mod commands;
mod curl;
mod fleet;
mod flows;
mod folders;
mod gate;
pub(crate) mod hostile_relay;
mod machine;
mod masters;
mod mount;
mod network;
mod process;
mod ssh;
pub(crate) mod terminal;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub(crate) use self::accounts::PASSWORD;
pub(crate) use self::commands::{HOLD, is_alive, kill};
pub(crate) use self::curl::Api;
pub(crate) use self::fleet::Fleet;
pub(crate) use self::folders::{describe_folder, make_folder, paths_in};
pub(crate) use self::machine::Machine;
pub(crate) use self::mount::Mount;
pub(crate) use self::network::Network;
pub(crate) use self::process::{Ended, Process, clean_command, covey, write_stripped_covey};
pub(crate) use self::ssh::SSHD;

pub(crate) const MIB: usize = 1 << 20;

/// How long a test waits for anything. It only keeps a failure from hanging, so it is far above what the
/// slowest script takes while other tests fill the cores.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `check` gives something.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Says that a test is skipped, unless `met`. In CI nothing may be skipped.
#[must_use]
pub(crate) fn needs(what: &str, met: bool) -> bool {
    if !met {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        // Past the harness's capture, which would hide it.
        let test = std::thread::current();
        let line = format!("SKIPPED {}: it needs {what}\n", test.name().unwrap());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    met
}

pub(crate) fn has_curl() -> bool {
    needs("curl", std::process::Command::new("curl").arg("--version").output().is_ok())
}

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .find(|it| it.join("Makefile").exists())
        .unwrap()
        .join(path)
}

/// The blocks of one language in a page of the manual.
pub(crate) fn blocks_of(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(in_repository(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    blocks
        .filter_map(|it| Some(it.strip_prefix(language)?.strip_prefix('\n')?.to_owned()))
        .collect()
}

/// A program that `make test` installs. Without it, the test is skipped.
pub(crate) fn tool(name: &str) -> Option<std::process::Command> {
    let own = ["target/venv/bin", "target/tools"].map(in_repository);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = own
        .into_iter()
        .chain(std::env::split_paths(&path))
        .map(|it| it.join(name))
        .find(|it| it.exists());
    needs(name, found.is_some()).then(|| found.map(std::process::Command::new))?
}

/// The library that gives a process another clock. Without it, the test is skipped.
pub(crate) fn faketime() -> Option<PathBuf> {
    let folders = std::fs::read_dir("/usr/lib").unwrap().flatten();
    let library =
        folders.map(|it| it.path().join("faketime/libfaketimeMT.so.1")).find(|it| it.exists());
    needs("libfaketime", library.is_some()).then_some(library)?
}

pub(crate) fn write_program(path: &Path, text: &str) {
    std::fs::write(path, text).unwrap();
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
}

/// How many live processes have `text` in their command line.
pub(crate) fn processes_naming(text: &str) -> usize {
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let commands = processes.flat_map(|process| std::fs::read(process.path().join("cmdline")));
    commands.filter(|command| String::from_utf8_lossy(command).contains(text)).count()
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) fn random_bytes(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes
}

/// The names in a folder, sorted; none if there is no such folder.
pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[track_caller]
pub(crate) fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

/// No log of the fleet's has this text, nor any file of its folder outside those `allowed`.
#[track_caller]
pub(crate) fn assert_nowhere(fleet: &Fleet, text: &str, allowed: &[&str]) {
    let audit = fleet.run(&["audit", "list"]).exits(0).stdout;
    assert!(!(fleet.logs() + &audit).contains(text));
    let allowed = Vec::from_iter(allowed.iter().map(|it| fleet.path(it)));
    assert_eq!(file_containing(&fleet.path(""), text.as_bytes(), &allowed), None);
}

/// A file at or below `path`, and outside those `allowed`, that has these bytes.
pub(crate) fn file_containing(path: &Path, bytes: &[u8], allowed: &[PathBuf]) -> Option<PathBuf> {
    let kind = path.symlink_metadata().ok().filter(|_| !allowed.iter().any(|it| it == path))?;
    if kind.is_dir() {
        let mut entries = path.read_dir().ok()?.flatten();
        return entries.find_map(|it| file_containing(&it.path(), bytes, allowed));
    }
    if !kind.is_file() {
        return None;
    }
    memchr::memmem::find(&std::fs::read(path).ok()?, bytes).map(|_| path.into())
}
