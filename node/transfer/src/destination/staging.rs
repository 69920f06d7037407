//! The hidden file or folder that a transfer builds in.
//!
//! The staging's name is derived from the destination and the receiver, so that a later transfer
//! finds it and can resume, while another host that shares the file system never does. A lock shows
//! that a staging is in use. If the usual name is in use or is another user's, the transfer takes a
//! random name.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Context;
use covey_base::frame;
use covey_chunking::Manifest;
use covey_pki::PublicKey;
use covey_spec::WriteOptions;

use super::errors::stays_closed;
use super::inherit::Inheritance;
use super::location::Location;
use super::permissions::is_shared;
use super::remove::remove_all;
use crate::cursor::{RootEntry, is_staging};
use crate::os::{self, FileSystem, Folder, Lock, Stat, Type};

/// The format goes into the staging's name, so that no version adopts a staging that it would
/// misread.
const FORMAT: &str = "covey staging 2";
/// Format 1 has the same contents, under a name that did not tell hosts apart.
const FORMAT_1: &str = "covey staging 1";
const COMMIT_LOCK: &str = "covey commit lock 1";
/// The transfer that a rerun takes over from is being stopped at the same moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// A host that has hung in its commit holds up the others for no longer than this.
const COMMIT_LOCK_TIMEOUT: Duration = Duration::from_secs(300);
const LOCK_POLL: Duration = Duration::from_millis(10);

pub(super) struct Staging {
    home: Folder,
    home_path: PathBuf,
    device: u64,
    /// Whether the staging is inside the destination itself, which may have been sent as a
    /// read-only folder.
    is_inside: bool,
    /// The staging is in a temporary folder, since `--inplace` has found the destination's closed.
    is_elsewhere: bool,
    usual_name: Vec<u8>,
    format_1_name: Vec<u8>,
    commit_lock_name: Vec<u8>,
    kind: Type,
    made: OnceLock<(RootEntry, FileSystem)>,
    adopted: AtomicBool,
    /// Present while the staging is this transfer's.
    hold: Mutex<Option<Hold>>,
    announce: Box<dyn Fn(PathBuf) + Send + Sync>,
    /// Held while a folder is being made and prepared.
    pub(super) making_folder: Mutex<()>,
}

struct Hold {
    /// `None` on a file system that gives no locks.
    _lock: Option<Lock>,
    /// The staging has been swapped with the destination, whose old folder now has its name.
    is_swapped: bool,
}

/// An entry that is open, and locked if the file system can.
struct Locked {
    file: File,
    stat: Stat,
    lock: Option<Lock>,
}

/// Keeps hosts that share a file system from committing one folder at the same time. It is a file,
/// since NFS shows a folder's lock to no other client.
pub(super) struct CommitLock<'a> {
    staging: &'a Staging,
    _lock: Option<Lock>,
}

impl Staging {
    /// Chooses where to stage: beside the destination or, when merging into a folder, inside it,
    /// since that folder may be a file system of its own.
    pub(super) fn for_location(
        Location { path, real, root_entry, parent_path, is_missing, .. }: &Location,
        manifest: &Manifest,
        write_options: &WriteOptions,
        key: PublicKey,
        announce: Box<dyn Fn(PathBuf) + Send + Sync>,
    ) -> anyhow::Result<Self> {
        let cannot_write = || format!("cannot write {}", path.display());
        let kind = if manifest.is_one_file() { Type::File } else { Type::Folder };
        let merges = kind == Type::Folder && !write_options.atomic && !is_missing;
        let inside = root_entry.folder.enter(&root_entry.name).ok().filter(|_| merges);
        let is_inside = inside.is_some();
        let (home, home_path, name) = match inside {
            Some(inside) => (inside, PathBuf::from_iter(real.components()), &b"."[..]),
            None => {
                let beside = Folder::open(parent_path).with_context(cannot_write)?;
                (beside, parent_path.clone(), &root_entry.name[..])
            }
        };
        let is_closed = || if is_inside { stays_closed(&home) } else { home.is_closed() };
        let is_there = || root_entry.folder.stat(&root_entry.name).is_ok_and(|it| it.is_some());
        let is_elsewhere = write_options.in_place && !is_missing && is_closed() && is_there();
        let (home, home_path, name) = if is_elsewhere {
            let temporary = temporary_folder();
            let opened = Folder::open(&temporary).with_context(|| {
                format!("{}: cannot stage it in {}", cannot_write(), temporary.display())
            })?;
            (opened, temporary, real.as_os_str().as_encoded_bytes())
        } else {
            (home, home_path, name)
        };
        let location = [name, &os::own_uid().to_le_bytes()].concat();
        // A client's key is its user's, who may work on several machines. A staging is of no use once
        // its home passes on other rights than it has inherited.
        let machine = gethostname::gethostname();
        let inherited = Inheritance::of(&home).ok();
        let own_place = frame::encode(&(&location, key.0, machine.as_encoded_bytes(), inherited));
        Ok(Self {
            device: Stat::of(home.file()).with_context(cannot_write)?.id.0,
            home,
            home_path,
            is_inside: is_inside && !is_elsewhere,
            is_elsewhere,
            usual_name: name_for(&blake3::derive_key(FORMAT, &own_place)),
            format_1_name: name_for(&blake3::derive_key(FORMAT_1, &location)),
            commit_lock_name: name_for(&blake3::derive_key(COMMIT_LOCK, &location)),
            kind,
            made: OnceLock::new(),
            making_folder: Mutex::default(),
            adopted: false.into(),
            hold: Mutex::new(None),
            announce,
        })
    }

    /// Adopts the staging that an earlier transfer left. Returns whether there was one.
    pub(super) fn adopt(&self) -> bool {
        self.adopt_named(&self.usual_name)
            || (self.home.is_local() && self.adopt_named(&self.format_1_name))
    }

    fn adopt_named(&self, name: &[u8]) -> bool {
        let found = retry_while_locked(LOCK_TIMEOUT, || lock_leftover(&self.home, name));
        // With no lock, there is no telling whether another transfer is at work in it.
        let Some(found) = found.ok().filter(|found| found.lock.is_some()) else { return false };
        let is_private = !os::HAS_MODES || found.stat.meta.mode & 0o077 == 0;
        if found.stat.kind != self.kind || !is_private || !os::is_own(&found.file) {
            drop(found.file);
            _ = remove_all(&self.home, name);
            return false;
        }
        let is_adopted = self.own(&mut self.held(), found, name).is_ok();
        self.adopted.store(is_adopted, Relaxed);
        is_adopted
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.adopted.load(Relaxed)
    }

    pub(super) fn made(&self) -> Option<&RootEntry> {
        self.made.get().map(|(root_entry, _)| root_entry)
    }

    pub(super) fn file_system(&self) -> Option<&FileSystem> {
        self.made.get().map(|(_, file_system)| file_system)
    }

    pub(super) fn make(&self) -> io::Result<&RootEntry> {
        let mut held = self.held();
        let mut names = [self.usual_name.clone(), random_name()].into_iter();
        while let (None, Some(name)) = (self.made(), names.next()) {
            let created = self.change_home(|| match self.kind {
                Type::Folder => self.home.create_folder(&name, 0o700),
                _ => self.home.create(&name).map(drop),
            });
            match created.and_then(|()| open_locked(&self.home, &name)) {
                Ok(locked) => self.own(&mut held, locked, &name)?,
                Err(error)
                    if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::WouldBlock) => {
                }
                Err(error) => return Err(error),
            }
        }
        self.made().ok_or(ErrorKind::AlreadyExists.into())
    }

    /// The folder that the staging is in, or would be in.
    pub(super) fn home(&self) -> &Folder {
        &self.home
    }

    pub(super) fn home_path(&self) -> &Path {
        &self.home_path
    }

    pub(super) fn device(&self) -> u64 {
        self.device
    }

    pub(super) fn is_inside(&self) -> bool {
        self.is_inside
    }

    pub(super) fn is_elsewhere(&self) -> bool {
        self.is_elsewhere
    }

    pub(super) fn path(&self) -> PathBuf {
        self.home_path
            .join(os::name_of(self.made().map_or(&self.usual_name, |root_entry| &root_entry.name)))
    }

    /// Whether the staging's name still leads to the very file or folder that was made.
    pub(super) fn is_in_place(&self) -> bool {
        self.made().is_some_and(|root_entry| {
            root_entry
                .folder
                .stat(&root_entry.name)
                .is_ok_and(|stat| stat.map(|it| it.id) == root_entry.pinned)
        })
    }

    /// Whether something other than this transfer has removed the staging.
    pub(super) fn is_lost(&self) -> bool {
        self.held().as_ref().is_some_and(|hold| !hold.is_swapped) && !self.is_in_place()
    }

    pub(super) fn note_swapped(&self) {
        if let Some(hold) = self.held().as_mut() {
            hold.is_swapped = true;
        }
    }

    /// Takes the commit lock. Without one the commit still goes on, and may fail if another host
    /// commits at the same time.
    pub(super) fn lock_commit(&self) -> Option<CommitLock<'_>> {
        let name = &self.commit_lock_name;
        let take = || {
            match self.change_home(|| self.home.create(name)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            // A stranger's file could be kept locked for ever, and opening a device may have an effect.
            let found = self.home.stat(name)?;
            let is_strangers = found.is_some_and(|it| it.uid != os::own_uid())
                && is_shared(&Stat::of(self.home.file())?);
            if is_strangers || found.is_some_and(|it| it.kind != Type::File) {
                return Err(ErrorKind::PermissionDenied.into());
            }
            open_locked(&self.home, name).map_err(|error| match error.kind() {
                // The lock's holder has just removed the file.
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => {
                    ErrorKind::WouldBlock.into()
                }
                _ => error,
            })
        };
        let locked = retry_while_locked(COMMIT_LOCK_TIMEOUT, take).ok()?;
        Some(CommitLock { staging: self, _lock: locked.lock })
    }

    pub(super) fn remove(&self) -> anyhow::Result<()> {
        let (Some(hold), Some(RootEntry { folder, name, .. })) = (self.held().take(), self.made())
        else {
            return Ok(());
        };
        // Anything else that has the staging's name by now is another transfer's.
        if !hold.is_swapped && !self.is_in_place() {
            return Ok(());
        }
        folder
            .unlocked(|| remove_all(folder, name))
            .with_context(|| format!("could not remove {}", self.path().display()))
    }

    /// Whether a later transfer would find this staging.
    pub(super) fn is_resumable(&self) -> bool {
        let is_named = |root_entry: &RootEntry| {
            [&self.usual_name, &self.format_1_name].contains(&&root_entry.name)
        };
        self.made().is_some_and(is_named) && self.is_in_place()
    }

    /// Gives up the staging without removing it.
    pub(super) fn release(&self) {
        self.held().take();
    }

    fn change_home<T>(&self, mut change: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        if self.is_inside { self.home.unlocked(change) } else { change() }
    }

    fn own(&self, held: &mut Option<Hold>, locked: Locked, name: &[u8]) -> io::Result<()> {
        (self.announce)(self.home_path.join(os::name_of(name)));
        let root_entry = RootEntry {
            pinned: Some(locked.stat.id),
            ..RootEntry::new(self.home.enter(b".")?, name)
        };
        _ = self.made.set((root_entry, FileSystem::of(locked.file)));
        *held = Some(Hold { _lock: locked.lock, is_swapped: false });
        Ok(())
    }

    fn held(&self) -> MutexGuard<'_, Option<Hold>> {
        self.hold.lock().expect("no holder panics")
    }
}

impl Drop for CommitLock<'_> {
    fn drop(&mut self) {
        let Staging { home, commit_lock_name, .. } = self.staging;
        _ = self.staging.change_home(|| home.remove(commit_lock_name));
    }
}

/// `/tmp` is often in memory, and a staging may be large.
fn temporary_folder() -> PathBuf {
    if cfg!(unix) && std::env::var_os("TMPDIR").is_none() {
        "/var/tmp".into()
    } else {
        std::env::temp_dir()
    }
}

pub(super) fn random_name() -> Vec<u8> {
    name_for(&covey_base::random())
}

fn name_for(bytes: &[u8; 32]) -> Vec<u8> {
    format!(".covey-{}.part", &blake3::Hash::from_bytes(*bytes).to_hex()[..16]).into()
}

/// Tries again for as long as another holds the lock.
fn retry_while_locked(
    timeout: Duration,
    lock: impl Fn() -> io::Result<Locked>,
) -> io::Result<Locked> {
    let began = Instant::now();
    loop {
        match lock() {
            Err(error) if error.kind() == ErrorKind::WouldBlock && began.elapsed() < timeout => {
                std::thread::sleep(LOCK_POLL);
            }
            locked => return locked,
        }
    }
}

/// Locks what a transfer of this user's has left. In a shared folder, anyone may have made such a name.
/// Elsewhere it may have another owner because its transfer died during the commit.
fn lock_leftover(folder: &Folder, name: &[u8]) -> io::Result<Locked> {
    let must_be_own = !os::HAS_MODES || is_shared(&Stat::of(folder.file())?);
    let is_leftover = |stat: &Stat| {
        (stat.uid == os::own_uid() || !must_be_own)
            && (stat.kind == Type::Folder || (stat.kind == Type::File && stat.links == 1))
    };
    folder.stat(name)?.filter(is_leftover).ok_or(ErrorKind::NotFound)?;
    let locked = open_locked(folder, name)?;
    if is_leftover(&locked.stat) && (!must_be_own || os::is_own(&locked.file)) {
        Ok(locked)
    } else {
        Err(ErrorKind::NotFound.into())
    }
}

fn open_locked(folder: &Folder, name: &[u8]) -> io::Result<Locked> {
    // A file that is open to write cannot be run, so that is only for NFS, which locks no other.
    let file = folder.read(name)?;
    let stat = Stat::of(&file)?;
    let mut lock = Lock::take(&file)?;
    if lock.is_none()
        && stat.kind == Type::File
        && let Ok(writable) = folder.write(name)
    {
        lock = Lock::take(&writable)?;
    }
    // The lock's last holder may have committed the staging, under another name.
    folder.stat(name)?.filter(|named| named.id == stat.id).ok_or(ErrorKind::NotFound)?;
    Ok(Locked { file, stat, lock })
}

/// Removes a staging that is not in use and has not been written to for `keep`, acting as `run_as`.
/// Returns true if no such staging is left.
pub fn remove_abandoned(run_as: Option<&str>, path: &Path, keep: Duration) -> bool {
    let name = path.file_name().map(OsStr::as_encoded_bytes).filter(|name| is_staging(name));
    let Some((parent, name)) = path.parent().zip(name) else { return true };
    let remove = || {
        os::stand_in_for(run_as).map_err(io::Error::other)?;
        let folder = Folder::open(parent)?;
        let Locked { lock: _lock, stat, .. } = lock_leftover(&folder, name)?;
        let changed = UNIX_EPOCH + Duration::from_nanos(stat.changed_ns.max(0) as u64);
        let is_due = changed.elapsed().unwrap_or_default() >= keep;
        io::Result::Ok(is_due && folder.unlocked(|| remove_all(&folder, name)).is_ok())
    };
    let is_absent =
        |it: io::Error| matches!(it.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    std::thread::scope(|scope| {
        scope.spawn(remove).join().is_ok_and(|gone| gone.unwrap_or_else(is_absent))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_staging_counts_as_gone_only_once_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let name = name_for(&[7; 32]);
        let path = folder.path().join(str::from_utf8(&name).unwrap());
        std::fs::write(&path, "half").unwrap();
        let is_gone = |user, keep| (remove_abandoned(user, &path, keep), !path.exists());

        assert_eq!(is_gone(None, Duration::from_secs(60)), (false, false));
        assert_eq!(is_gone(Some("no-such-user"), Duration::ZERO), (false, false));
        let in_use = lock_leftover(&Folder::open(folder.path()).unwrap(), &name).unwrap();
        assert_eq!(is_gone(None, Duration::ZERO), (false, false));
        drop(in_use);
        assert_eq!(is_gone(None, Duration::ZERO), (true, true));
        assert_eq!(is_gone(None, Duration::ZERO), (true, true));
    }
}
