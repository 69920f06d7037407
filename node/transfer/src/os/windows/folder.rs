//! An open folder. What is done through it stays in it, whatever is renamed meanwhile, and no name
//! that it is given is followed if it is a symlink or a junction.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::windows::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use covey_chunking::Meta;
use covey_windows::Private;
use windows_sys::Wdk::Storage::FileSystem::{
    FILE_CREATE, FILE_DIRECTORY_FILE, FILE_NON_DIRECTORY_FILE, FILE_OPEN, FILE_OPEN_REPARSE_POINT,
};
use windows_sys::Win32::Foundation::ERROR_SHARING_VIOLATION;
use windows_sys::Win32::Storage::FileSystem::{
    DELETE, FILE_ATTRIBUTE_REPARSE_POINT, FILE_FLAG_BACKUP_SEMANTICS, FILE_GENERIC_READ,
    FILE_GENERIC_WRITE, FILE_READ_ATTRIBUTES, FILE_TRAVERSE, FILE_WRITE_ATTRIBUTES, READ_CONTROL,
    WRITE_DAC,
};

use super::file::time_of;
use super::native::{self, How};
use super::user::acting_user;
use super::{check_name, name_of};
use crate::cursor::is_staging;
use crate::os::{Owner, Stat, Type};

/// Nothing can be moved while a file in it is open, as one is for a peer or a virus scanner.
const RENAME_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Folder(File);

impl Folder {
    /// Opens a path that a user has given, following its symlinks.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.access_mode(FILE_TRAVERSE | FILE_READ_ATTRIBUTES);
        let folder = options.custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?;
        folder.metadata()?.is_dir().then_some(Self(folder)).ok_or(ErrorKind::NotADirectory.into())
    }

    pub(crate) fn enter(&self, name: &[u8]) -> io::Result<Self> {
        self.contents(name, FILE_TRAVERSE, FILE_OPEN, FILE_DIRECTORY_FILE).map(Self)
    }

    pub(crate) fn file(&self) -> &File {
        &self.0
    }

    /// The folder's names in order, or `None` if there are more than `most`.
    pub(crate) fn names_up_to(&self, most: usize) -> io::Result<Option<Vec<Vec<u8>>>> {
        let entries = native::path_of(&self.0)?.read_dir()?.take(most.saturating_add(1));
        let names = entries.map(|entry| Ok(entry?.file_name().into_encoded_bytes()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(Some(names).filter(|names| names.len() <= most))
    }

    pub(crate) fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        self.names_up_to(usize::MAX).map(Option::unwrap_or_default)
    }

    /// `None` if there is nothing of that name.
    pub(crate) fn stat(&self, name: &[u8]) -> io::Result<Option<Stat>> {
        match self.entry(name, 0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Stat::of(&file?).map(Some),
        }
    }

    /// A mounted volume shows as a symlink.
    pub(crate) fn is_mount(&self, _name: &[u8]) -> io::Result<bool> {
        Ok(false)
    }

    pub(crate) fn is_mounted_file(&self, _name: &[u8]) -> bool {
        false
    }

    /// A lock holds only on this machine, and any folder may be a share.
    pub(crate) fn is_local(&self) -> bool {
        false
    }

    /// On Windows, only an attempt shows whether a folder can be changed.
    pub(crate) fn is_closed(&self) -> bool {
        false
    }

    pub(crate) fn is_made_up(&self) -> bool {
        false
    }

    pub(crate) fn check_readable(&self, name: &[u8]) -> io::Result<()> {
        self.read(name).map(drop)
    }

    pub(crate) fn read(&self, name: &[u8]) -> io::Result<File> {
        self.contents(name, FILE_GENERIC_READ, FILE_OPEN, 0)
    }

    /// No mode shuts an owner out here.
    pub(crate) fn read_own(&self, name: &[u8]) -> io::Result<File> {
        self.read(name)
    }

    /// Opens a file that is there, to read and write.
    pub(crate) fn write(&self, name: &[u8]) -> io::Result<File> {
        let access = FILE_GENERIC_READ | FILE_GENERIC_WRITE;
        self.contents(name, access, FILE_OPEN, FILE_NON_DIRECTORY_FILE)
    }

    /// Makes a file, which must be new.
    pub(crate) fn create(&self, name: &[u8]) -> io::Result<File> {
        self.contents(name, FILE_GENERIC_WRITE, FILE_CREATE, FILE_NON_DIRECTORY_FILE)
    }

    pub(crate) fn create_with_mode(&self, name: &[u8], _mode: u16) -> io::Result<File> {
        self.create(name)
    }

    pub(crate) fn create_folder(&self, name: &[u8], _mode: u16) -> io::Result<()> {
        self.contents(name, FILE_TRAVERSE, FILE_CREATE, FILE_DIRECTORY_FILE).map(drop)
    }

    pub(crate) fn read_link(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        let target = native::path_of(&self.0)?.join(name_of(name)).read_link()?;
        Ok(target.to_string_lossy().replace('\\', "/").into())
    }

    pub(crate) fn symlink(&self, _name: &[u8], _target: &[u8]) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub(crate) fn link(&self, name: &[u8], (to, new): (&Self, &[u8])) -> io::Result<()> {
        native::link(&self.entry(name, FILE_WRITE_ATTRIBUTES)?, &to.0, &units(new)?)
    }

    /// What is moved takes the access rules of its new folder, where the volume has any.
    pub(crate) fn rename(&self, name: &[u8], (to, new): (&Self, &[u8])) -> io::Result<()> {
        if to.stat(new)?.is_some_and(|it| it.kind == Type::Folder) {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        let began = Instant::now();
        let new = units(new)?;
        let is_busy = |error: &io::Error| {
            error.kind() == ErrorKind::PermissionDenied
                || error.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32)
        };
        loop {
            let file = self.entry(name, DELETE | READ_CONTROL | WRITE_DAC);
            match file.and_then(|file| native::rename(&file, &to.0, &new).map(|()| file)) {
                Err(error) if is_busy(&error) && began.elapsed() < RENAME_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(error) if is_busy(&error) => {
                    let hint = "Windows replaces no file that is running or held open";
                    return Err(io::Error::new(error.kind(), format!("{error}; {hint}")));
                }
                moved => return moved.map(|file| _ = covey_windows::inherit_access(file)),
            }
        }
    }

    pub(crate) fn exchange(&self, _name: &[u8], _other: &[u8]) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub(crate) fn remove(&self, name: &[u8]) -> io::Result<()> {
        native::delete(&self.entry(name, DELETE)?)
    }

    pub(crate) fn remove_folder(&self, name: &[u8]) -> io::Result<()> {
        self.remove(name)
    }

    pub(crate) fn set_modified(&self, name: &[u8], meta: Meta) -> io::Result<()> {
        self.entry(name, FILE_WRITE_ATTRIBUTES)?.set_modified(time_of(meta))
    }

    pub(crate) fn set_owner(&self, _name: &[u8], owner: Owner) -> io::Result<()> {
        super::set_owner(&self.0, owner)
    }

    pub(crate) fn set_own_mode(&self, _mode: u16) -> io::Result<()> {
        Ok(())
    }

    /// A file has no mode on Windows, and so none that could shut its owner out.
    pub(crate) fn unlock(&self) -> Option<u16> {
        None
    }

    pub(crate) fn unlocked<T>(&self, mut change: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        change()
    }

    /// Makes the folder's entries durable, where the user may write to it and the volume can.
    pub(crate) fn sync(&self) -> io::Result<bool> {
        _ = self.entry(b".", FILE_GENERIC_WRITE).and_then(|it| it.sync_all());
        Ok(true)
    }

    pub(crate) fn is_out_of_inodes(&self) -> bool {
        false
    }

    pub(crate) fn free_bytes(&self) -> Option<u64> {
        covey_base::disk_space(&native::path_of(&self.0).ok()?).ok().map(|it| it.free_bytes)
    }

    /// Opens the entry itself, whatever kind it is.
    fn entry(&self, name: &[u8], access: u32) -> io::Result<File> {
        let how = How { access, disposition: FILE_OPEN, options: FILE_OPEN_REPARSE_POINT };
        self.open_named(name, how, None)
    }

    /// `PROGRA~1` may be the short name of another entry, which must not be taken for it.
    fn open_named(&self, name: &[u8], how: How, new: Option<&Private>) -> io::Result<File> {
        let file = native::open(&self.0, &units(name)?, how, new)?;
        if name.contains(&b'~') {
            let path = native::path_of(&file)?;
            let long = path.file_name().unwrap_or_default().to_string_lossy();
            if long.to_uppercase() != String::from_utf8_lossy(name).to_uppercase() {
                return Err(io::Error::other(format!("here it is the short name of {long}")));
            }
        }
        Ok(file)
    }

    /// A new staging is private, and what is made in it inherits that.
    fn contents(&self, name: &[u8], access: u32, disposition: u32, kind: u32) -> io::Result<File> {
        let is_private = disposition != FILE_OPEN && is_staging(name);
        let private = is_private.then(|| Private::to(&acting_user()?)).transpose()?;
        let how = How { access, disposition, options: kind | FILE_OPEN_REPARSE_POINT };
        let file = self.open_named(name, how, private.as_ref())?;
        match file.metadata()? {
            it if it.is_symlink() => Err(io::Error::other("it is a symlink or a junction")),
            // A filter driver holds the file's bytes, as for a file that is deduplicated.
            it if it.file_attributes() & FILE_ATTRIBUTE_REPARSE_POINT != 0 => native::open(
                &file,
                &[],
                How { access, disposition: FILE_OPEN, options: kind },
                None,
            ),
            _ => Ok(file),
        }
    }
}

fn units(name: &[u8]) -> io::Result<Vec<u16>> {
    if name == b"." {
        return Ok(Vec::new());
    }
    check_name(name).map(|()| String::from_utf8_lossy(name).encode_utf16().collect())
}
