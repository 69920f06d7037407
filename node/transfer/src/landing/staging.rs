//! The hidden file or folder that a transfer builds in.
//!
//! Its name follows from the destination's, so that a later transfer finds it and can resume. A lock
//! shows that it is in use, and one that is in use or is another user's makes a transfer use another.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Context;
use covey_chunking::Manifest;

use super::place::Place;
use super::remove::remove_all;
use crate::os::{self, Folder, Lock, Stat, Type};
use crate::tree::{Site, is_staging};

/// It goes into the name, so that no version takes up a staging which it would misread.
const FORMAT: &str = "covey staging 1";
/// The transfer that a rerun takes over from is being stopped at the same moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Staging {
    home: Folder,
    home_path: PathBuf,
    /// Its home is the destination itself, which may have been sent as a read-only folder.
    is_inside: bool,
    usual_name: Vec<u8>,
    kind: Type,
    site: OnceLock<Site>,
    adopted: AtomicBool,
    /// Present while the staging is this transfer's.
    lock: Mutex<Option<Lock>>,
    announce: Box<dyn Fn(PathBuf) + Send + Sync>,
}

impl Staging {
    /// It goes inside a folder that is being merged into, which may be a file system of its own.
    pub(super) fn for_place(
        Place { path, site, .. }: &Place,
        manifest: &Manifest,
        atomic: bool,
        announce: Box<dyn Fn(PathBuf) + Send + Sync>,
    ) -> anyhow::Result<Self> {
        let kind = if manifest.is_one_file() { Type::File } else { Type::Folder };
        let inside = site.folder.enter(&site.name).ok().filter(|_| kind == Type::Folder && !atomic);
        let beside = || {
            let real =
                if atomic { path.canonicalize().unwrap_or(path.clone()) } else { path.clone() };
            io::Result::Ok((site.folder.enter(b".")?, real.parent().unwrap_or(&real).into()))
        };
        let is_inside = inside.is_some();
        let name = if is_inside { &b"."[..] } else { &site.name };
        let usual_name =
            name_for(&blake3::derive_key(FORMAT, &[name, &os::own_uid().to_le_bytes()].concat()));
        let (home, home_path) = inside
            .map_or_else(beside, |inside| Ok((inside, path.clone())))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self {
            home,
            home_path,
            is_inside,
            usual_name,
            kind,
            site: OnceLock::new(),
            adopted: false.into(),
            lock: Mutex::new(None),
            announce,
        })
    }

    /// Takes up what an earlier transfer left, and says whether there was any.
    pub(super) fn adopt(&self) -> bool {
        let began = Instant::now();
        loop {
            match lock(&self.home, &self.usual_name) {
                Ok((lock, stat))
                    if stat.kind == self.kind
                        && (!os::HAS_MODES || stat.meta.mode & 0o077 == 0) =>
                {
                    let owned = self.own(&mut self.held(), lock, self.usual_name.clone());
                    self.adopted.store(owned.is_ok(), Relaxed);
                    return owned.is_ok();
                }
                Ok(_lock) => {
                    _ = remove_all(&self.home, &self.usual_name);
                    return false;
                }
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && began.elapsed() < LOCK_PATIENCE =>
                {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(_) => return false,
            }
        }
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.adopted.load(Relaxed)
    }

    pub(super) fn made(&self) -> Option<&Site> {
        self.site.get()
    }

    pub(super) fn make(&self) -> io::Result<&Site> {
        let mut held = self.held();
        let mut names = [self.usual_name.clone(), name_for(&covey_link::random())].into_iter();
        while let (None, Some(name)) = (self.made(), names.next()) {
            let created = match self.kind {
                Type::Folder if self.is_inside => {
                    self.home.unlocked(|| self.home.create_folder(&name))
                }
                Type::Folder => self.home.create_folder(&name),
                _ => self.home.create(&name).map(drop),
            };
            match created.and_then(|()| open_locked(&self.home, &name)) {
                Ok((lock, ..)) => self.own(&mut held, lock, name)?,
                Err(error)
                    if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::WouldBlock) => {
                }
                Err(error) => return Err(error),
            }
        }
        self.made().ok_or(ErrorKind::AlreadyExists.into())
    }

    pub(super) fn free_bytes(&self) -> Option<u64> {
        self.home.free_bytes()
    }

    pub(super) fn remove(&self) -> anyhow::Result<()> {
        let (Some(_lock), Some(Site { folder, name })) = (self.held().take(), self.made()) else {
            return Ok(());
        };
        let path = || self.home_path.join(os::name_of(name));
        folder
            .unlocked(|| remove_all(folder, name))
            .with_context(|| format!("could not remove {}", path().display()))
    }

    /// Whether a later transfer would find it.
    pub(super) fn is_resumable(&self) -> bool {
        self.made().is_some_and(|site| site.name == self.usual_name)
    }

    /// Leaves it as it is.
    pub(super) fn let_go(&self) {
        self.held().take();
    }

    fn own(&self, held: &mut Option<Lock>, lock: Lock, name: Vec<u8>) -> io::Result<()> {
        (self.announce)(self.home_path.join(os::name_of(&name)));
        _ = self.site.set(Site { folder: self.home.enter(b".")?, name });
        *held = Some(lock);
        Ok(())
    }

    fn held(&self) -> MutexGuard<'_, Option<Lock>> {
        self.lock.lock().expect("no holder panics")
    }
}

pub(super) fn name_for(bytes: &[u8; 32]) -> Vec<u8> {
    format!(".covey-{}.part", &blake3::Hash::from_bytes(*bytes).to_hex()[..16]).into()
}

/// Locks a staging that is this user's alone. In a shared folder, anyone may have made one.
fn lock(folder: &Folder, name: &[u8]) -> io::Result<(Lock, Stat)> {
    let is_alone = |stat: &Stat| {
        stat.uid == os::own_uid()
            && (stat.kind == Type::Folder || (stat.kind == Type::File && stat.links == 1))
    };
    folder.stat(name)?.filter(is_alone).ok_or(ErrorKind::NotFound)?;
    let (lock, stat, is_own) = open_locked(folder, name)?;
    (is_own && is_alone(&stat)).then_some((lock, stat)).ok_or(ErrorKind::NotFound.into())
}

/// Also says whether it is this user's.
fn open_locked(folder: &Folder, name: &[u8]) -> io::Result<(Lock, Stat, bool)> {
    let file = folder.read(name)?;
    let lock = Lock::take(file.try_clone()?).ok_or(ErrorKind::WouldBlock)?;
    // Its last holder may have committed it, under another name.
    let stat = Stat::of(&file)?;
    folder.stat(name)?.filter(|named| named.id == stat.id).ok_or(ErrorKind::NotFound)?;
    Ok((lock, stat, os::is_own(&file)))
}

/// Removes a staging that is not in use and has not been written to for `keep`, if `run_as` made it.
/// Says whether no such staging is left.
pub fn remove_abandoned(run_as: Option<&str>, path: &Path, keep: Duration) -> bool {
    let name = path.file_name().map(OsStr::as_encoded_bytes).filter(|name| is_staging(name));
    let Some((parent, name)) = path.parent().zip(name) else { return true };
    let remove = || {
        os::stand_in_for(run_as).map_err(io::Error::other)?;
        let folder = Folder::open(parent)?;
        let (_lock, stat) = lock(&folder, name)?;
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
        let in_use = lock(&Folder::open(folder.path()).unwrap(), &name).unwrap();
        assert_eq!(is_gone(None, Duration::ZERO), (false, false));
        drop(in_use);
        assert_eq!(is_gone(None, Duration::ZERO), (true, true));
        assert_eq!(is_gone(None, Duration::ZERO), (true, true));
    }
}
