//! Open files, and what is known of any entry of a folder.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::windows::fs::{FileExt, MetadataExt};
use std::os::windows::io::OwnedHandle;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use covey_chunking::Meta;
use windows_sys::Win32::Storage::FileSystem::{
    FILE_ATTRIBUTE_DIRECTORY, FILE_ATTRIBUTE_REPARSE_POINT, FILE_ATTRIBUTE_SPARSE_FILE,
};

use super::{Folder, native};
use crate::os::{Assurance, Owner, Stat, Type};

/// Times are in ticks of 100 ns, from 1601.
const TICKS_PER_SECOND: i64 = 10_000_000;
const SECONDS_TO_1970: i64 = 11_644_473_600;
/// The last second of the year 9999.
const MAX_SECONDS: i64 = 253_402_300_799;

impl Stat {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let (info, times) = native::describe(file)?;
        let has = |attribute| info.dwFileAttributes & attribute != 0;
        let kind = if has(FILE_ATTRIBUTE_REPARSE_POINT) && file.metadata()?.is_symlink() {
            Type::Symlink
        } else if has(FILE_ATTRIBUTE_DIRECTORY) {
            Type::Folder
        } else {
            Type::File
        };
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let size_bytes = join(info.nFileSizeHigh, info.nFileSizeLow);
        let meta = Meta {
            mode: 0,
            modified_seconds: times.LastWriteTime / TICKS_PER_SECOND - SECONDS_TO_1970,
            modified_nanos: (times.LastWriteTime % TICKS_PER_SECOND) as u32 * 100,
        };
        Ok(Self {
            kind,
            meta: as_kept(meta, kind == Type::Folder),
            size_bytes,
            allocated_bytes: size_bytes,
            uid: 0,
            gid: 0,
            links: info.nNumberOfLinks.into(),
            id: (info.dwVolumeSerialNumber.into(), join(info.nFileIndexHigh, info.nFileIndexLow)),
            changed_ns: (times.ChangeTime - SECONDS_TO_1970 * TICKS_PER_SECOND).wrapping_mul(100),
        })
    }
}

/// The modes are those that a Unix host gives what comes from here.
pub(crate) fn as_kept(meta: Meta, is_folder: bool) -> Meta {
    Meta {
        mode: if is_folder { 0o755 } else { 0o644 },
        modified_seconds: meta.modified_seconds.clamp(1 - SECONDS_TO_1970, MAX_SECONDS),
        modified_nanos: meta.modified_nanos / 100 * 100,
    }
}

pub(super) fn time_of(meta: Meta) -> SystemTime {
    let since_1601 =
        Duration::new((meta.modified_seconds + SECONDS_TO_1970) as u64, meta.modified_nanos);
    UNIX_EPOCH - Duration::from_secs(SECONDS_TO_1970 as u64) + since_1601
}

pub(crate) fn open_source(path: &Path) -> io::Result<File> {
    File::open(path)
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_read(&mut bytes[done..], offset + done as u64)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_write(&bytes[done..], offset + done as u64)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// Gives a file its time, and makes it durable: no later barrier could. A handle that has written
/// would move the time again when it is closed, unless it has set it itself.
pub(crate) fn finish(
    file: &File,
    (folder, name): (&Folder, &[u8]),
    meta: Meta,
) -> io::Result<Stat> {
    // Hyper-V, for one, takes no file that is marked as sparse. Only a sync settles what is allocated.
    if file.metadata()?.file_attributes() & FILE_ATTRIBUTE_SPARSE_FILE != 0
        && file.sync_all().is_ok()
        && native::is_dense(file)
    {
        _ = native::set_sparse(file, false);
    }
    match file.set_modified(time_of(meta)) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            folder.set_modified(name, meta)?
        }
        set => set.and_then(|()| file.sync_all())?,
    }
    Stat::of(file)
}

/// Does nothing, since [`finish`] has already synced the file.
pub(crate) fn sync(_: &File) -> io::Result<()> {
    Ok(())
}

pub(crate) fn set_mode(_: &File, _mode: u16) -> io::Result<()> {
    Ok(())
}

/// A failed write is reported by the sync in [`finish`].
pub(crate) fn close(_: File) -> io::Result<()> {
    Ok(())
}

/// Keeps no handle, since a folder that is open cannot be removed before Windows 10.
pub(crate) struct FileSystem(());

impl FileSystem {
    pub(crate) fn of(_: File) -> Self {
        Self(())
    }

    /// Files are durable once they are finished, and NTFS has one log for all its folders.
    pub(crate) fn sync(&self) -> io::Result<Assurance> {
        Ok(Assurance::Durable)
    }
}

pub(crate) fn reserve(file: &File, size_bytes: u64) -> io::Result<()> {
    // Pieces come in any order, and NTFS would else write zeros up to the furthest.
    if size_bytes >= 64 << 20 {
        allow_holes(file);
    }
    Ok(())
}

pub(crate) fn allow_holes(file: &File) {
    _ = native::set_sparse(file, true);
}

/// Does nothing. There is never an owner to set, since [`Owner::find`] refuses them all.
pub(crate) fn set_owner(_: &File, _: Owner) -> io::Result<()> {
    Ok(())
}

pub(crate) fn is_own(file: &File) -> bool {
    super::user::acting_user().is_ok_and(|user| covey_windows::is_own(file, &user))
}

/// Holds a file or a folder against other transfers. A lock on the file itself would stop its writes.
pub(crate) struct Lock {
    _claim: OwnedHandle,
}

impl Lock {
    /// Fails with `WouldBlock` if another transfer holds the lock.
    pub(crate) fn take(file: &File) -> io::Result<Option<Self>> {
        let (volume, index) = Stat::of(file)?.id;
        let claim = native::claim(&format!("covey-staging-{volume:x}-{index:x}"));
        Ok(Some(Self { _claim: claim.ok_or(ErrorKind::WouldBlock)? }))
    }
}

/// Stdin or stdout, without the buffer that the standard library puts before it.
pub(crate) fn unbuffered(stream: impl std::os::windows::io::AsHandle) -> io::Result<File> {
    stream.as_handle().try_clone_to_owned().map(File::from)
}

/// A read of a pipe always waits here.
pub(crate) fn wait_readable(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::WouldBlock.into())
}
