//! An agent's new programs. They are kept in its data folder, and the installed one is never written.
//!
//! A push leaves a program as `staged`. Once it has been checked, the old program becomes its [`guard`], and runs
//! it as `trial`. Only one that has worked there becomes `current`, which every later start hands over to.

mod check;
mod guard;
mod release;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use covey_base::disk;
use covey_report::{Outcome, Reason};
use covey_types::JobId;
use serde::{Deserialize, Serialize};

pub(crate) use self::check::{Checked, Denial, check};
pub use self::guard::{GUARD, guard};
pub(crate) use self::guard::{end_of_trial, is_on_trial, report_health};
use crate::os;

const FORMAT: u32 = 1;
const PENDING_FILE: &str = "pending.toml";
/// Tells the installed program that `current` took over from, apart from one that is installed later.
const INSTALLED_FILE: &str = "installed";
/// A byte for each start of `current` that has neither lasted nor ended cleanly.
const STARTS_FILE: &str = "starts";
/// This folder has a file for each signed program that was let in, named by its hash, with its signature's time.
const SIGNED_FOLDER: &str = "signed";
const MAX_BRIEF_STARTS: usize = 5;
/// A start that has run for this long no longer counts as a crash.
pub(crate) const LASTING: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Staged,
    Trial,
    Current,
    Previous,
}

#[derive(Clone)]
pub(crate) struct Programs {
    data: PathBuf,
    folder: PathBuf,
}

/// An upgrade that has no result yet.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pending {
    format: u32,
    pub(crate) job: JobId,
    blake3: String,
    healthy_ms: u64,
    /// Why the old program was put back.
    error: Option<String>,
}

impl Programs {
    pub(crate) fn of(data: &Path) -> Self {
        Self { data: data.into(), folder: data.join("upgrade") }
    }

    /// Each slot has a folder of its own, so that process listings still say `covey`.
    pub(crate) fn path(&self, slot: Slot) -> PathBuf {
        let name = match slot {
            Slot::Staged => "staged",
            Slot::Trial => "trial",
            Slot::Current => "current",
            Slot::Previous => "previous",
        };
        self.folder.join(name).join("covey")
    }

    /// Makes room for a push, and returns its destination.
    pub(crate) fn prepare_staging(&self) -> anyhow::Result<PathBuf> {
        let path = self.path(Slot::Staged);
        _ = fs::remove_dir_all(&path);
        disk::create_private_folder(&self.folder).map(|()| path)
    }

    /// Becomes the upgraded program, if there is one and this is the installed one that it took over from.
    pub(crate) fn hand_over(&self) {
        let current = self.path(Slot::Current);
        if is_on_trial() || !current.exists() || os::is_own_program(&current) {
            return;
        }
        if fs::read_to_string(self.folder.join(INSTALLED_FILE)).ok() != own_mark().ok() {
            eprintln!(
                "covey: another has been installed since the last upgrade, and takes its place"
            );
            _ = fs::remove_file(current);
            return;
        }
        let error = os::become_program(&current, std::env::args_os().skip(1));
        eprintln!("covey: cannot run {}, so the installed one goes on: {error}", current.display());
    }

    /// Fails if this is an upgraded program that keeps crashing. The next start is then of the one before it.
    pub(crate) fn count_start(&self) -> anyhow::Result<()> {
        let current = self.path(Slot::Current);
        let path = self.folder.join(STARTS_FILE);
        if !os::is_own_program(&current) {
            return Ok(());
        }
        let starts = fs::read(&path).unwrap_or_default().len();
        if starts < MAX_BRIEF_STARTS {
            _ = fs::write(path, ".".repeat(starts + 1));
            return Ok(());
        }
        self.forget_starts();
        fs::rename(self.path(Slot::Previous), &current).or_else(|_| fs::remove_file(&current))?;
        anyhow::bail!(
            "the upgraded covey has died {starts} times in a row within a minute of its start; the next start rolls it back"
        )
    }

    pub(crate) fn forget_starts(&self) {
        _ = fs::remove_file(self.folder.join(STARTS_FILE));
    }

    /// Call it before `current` is replaced.
    fn keep_previous(&self) {
        let previous = self.path(Slot::Previous);
        self.forget_starts();
        _ = fs::remove_file(&previous);
        _ = disk::create_private_folder(previous.parent().expect("it is in a folder"));
        _ = fs::hard_link(self.path(Slot::Current), previous);
    }

    fn note_signed_at(&self, program: blake3::Hash, seconds: u64) -> anyhow::Result<()> {
        let folder = self.folder.join(SIGNED_FOLDER);
        disk::create_private_folder(&folder)?;
        let path = folder.join(program.to_string());
        disk::replace(&path, seconds.to_string().as_bytes(), 0o600).map(drop)
    }

    /// A program that came with no signature's time counts as signed when its file was written.
    fn own_signed_at(&self, own: blake3::Hash) -> anyhow::Result<u64> {
        let path = self.folder.join(SIGNED_FOLDER).join(own.to_string());
        match disk::read_if_present(&path)? {
            Some(text) => text.parse().with_context(|| format!("cannot use {}", path.display())),
            None => Ok(modified_seconds(&fs::metadata(os::own_program())?)?),
        }
    }

    /// Records what is about to be tried.
    pub(crate) fn record_pending(
        &self,
        job: JobId,
        upgrade: &covey_spec::Upgrade,
    ) -> anyhow::Result<()> {
        if !os::is_own_program(&self.path(Slot::Current)) {
            disk::replace(&self.folder.join(INSTALLED_FILE), own_mark()?.as_bytes(), 0o600)?;
        }
        let blake3 = blake3::Hash::from(*upgrade.blake3).to_string();
        self.save(&Pending {
            format: FORMAT,
            job,
            blake3,
            healthy_ms: upgrade.healthy_ms,
            error: None,
        })
    }

    /// Turns this process into the guard of a trial. Returns only if that fails.
    pub(crate) fn begin_trial(&self) -> anyhow::Error {
        let args =
            [GUARD.into(), self.data.clone().into()].into_iter().chain(std::env::args_os().skip(1));
        anyhow::Error::from(os::become_program(&own_path(), args)).context("cannot restart")
    }

    pub(crate) fn pending(&self) -> anyhow::Result<Option<Pending>> {
        let path = self.folder.join(PENDING_FILE);
        let pending = disk::read_if_present(&path)?.map(|text| disk::parse_toml(&text, FORMAT));
        pending.transpose().with_context(|| format!("cannot use {}", path.display()))
    }

    /// Call it once the upgrade's result is in the journal.
    pub(crate) fn remove_trial(&self) {
        _ = fs::remove_file(self.folder.join(PENDING_FILE));
        _ = fs::remove_file(self.path(Slot::Trial));
    }

    pub(crate) fn remove_staged(&self) {
        _ = fs::remove_file(self.path(Slot::Staged));
    }

    fn save(&self, pending: &Pending) -> anyhow::Result<()> {
        disk::replace(&self.folder.join(PENDING_FILE), toml::to_string(pending)?.as_bytes(), 0o600)
            .map(drop)
    }
}

impl Pending {
    /// Judges the upgrade by the program that is running now, wherever a crash may have come.
    pub(crate) fn outcome(self) -> Outcome {
        if let Ok(own) = hash_of(os::own_program())
            && own.to_string() == self.blake3
        {
            return Outcome { changed: Some(true), ..succeeded(own, "now") };
        }
        let cause =
            self.error.unwrap_or("the agent was stopped during the new program's trial".into());
        Outcome::failed(format!("rolled back to covey {VERSION}: {cause}"))
            .with_code(Reason::UpgradeFailed)
    }
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The result of an upgrade to the program that is already running.
pub(crate) fn already_running(program: blake3::Hash) -> Outcome {
    Outcome { changed: Some(false), ..succeeded(program, "already") }
}

fn succeeded(program: blake3::Hash, when: &str) -> Outcome {
    let notices = vec![format!("{when} runs covey {VERSION} ({program:.8})")];
    Outcome { blake3: Some(program.to_string()), notices, ..Outcome::ok() }
}

fn hash_of(path: &Path) -> std::io::Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(fs::File::open(path)?)?.finalize())
}

/// Identifies the running program by its size and modification time.
fn own_mark() -> std::io::Result<String> {
    let own = fs::metadata(os::own_program())?;
    Ok(format!("{} {}\n", own.len(), modified_seconds(&own)?))
}

fn modified_seconds(file: &fs::Metadata) -> std::io::Result<u64> {
    Ok(file.modified()?.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs())
}

/// This program's path: its own name, where that still leads to it.
fn own_path() -> PathBuf {
    std::env::current_exe()
        .ok()
        .filter(|it| os::is_own_program(it))
        .unwrap_or(os::own_program().into())
}
