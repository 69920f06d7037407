//! Files and folders.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, Write};
use std::os::windows::fs::FileExt;
use std::path::{Path, PathBuf};

use covey_spec::{Runner, Script};
use covey_windows::Private;

use super::Account;
use super::command_line::extension_of;
use crate::os::windows_text::encode_script;

pub(crate) const REPLACES_OPEN_FILES: bool = false;
/// The largest script that is read into memory to have its line ends converted.
const MAX_DRESSED_BYTES: u64 = 16 << 20;

pub(crate) fn reserve_ahead(_: &File, _bytes: u64) -> io::Result<()> {
    Ok(())
}

pub(crate) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
    file.seek_read(bytes, offset)
}

/// A file that is open is never replaced.
pub(crate) fn has_name(_: &File) -> bool {
    true
}

pub(crate) fn allocated_bytes(metadata: &Metadata) -> u64 {
    metadata.len().next_multiple_of(4096)
}

/// Undoes `as_encoded_bytes`, for a path that is Unicode.
pub(crate) fn path_of(bytes: &[u8]) -> Cow<'_, Path> {
    PathBuf::from(&*String::from_utf8_lossy(bytes)).into()
}

/// The folders in which to try to put a script: the system's own, unless the agent may not write there.
pub(crate) fn script_parents() -> Vec<PathBuf> {
    vec![super::facts::system_root().join("Temp"), std::env::temp_dir()]
}

/// A script's private folder, which is removed when this value is dropped.
pub(crate) struct ScriptFolder(PathBuf);

/// Makes a folder that is private from its first moment, since others may make files in its parent.
pub(crate) fn script_folder(parent: &Path, account: &Account) -> io::Result<ScriptFolder> {
    let path = parent.join(format!("covey-script-{:x}", covey_base::random_u64()));
    Private::to(&account.user)?.create_folder(&path)?;
    Ok(ScriptFolder(path))
}

impl ScriptFolder {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for ScriptFolder {
    fn drop(&mut self) {
        _ = std::fs::remove_dir_all(&self.0);
    }
}

pub(crate) fn check_script_name(name: &str) -> io::Result<()> {
    covey_transfer::check_name(name.as_bytes())
}

/// Makes a script that has arrived fit to run. Its folder already lets the user in.
pub(crate) fn give_script_to_user(
    script: &Script,
    mut file: File,
    _: &Path,
    _: &Account,
) -> io::Result<()> {
    let mut plain = Vec::new();
    if matches!(script.runner, Runner::Interpreter { .. }) && script.size_bytes <= MAX_DRESSED_BYTES
    {
        file.rewind().and_then(|()| file.read_to_end(&mut plain))?;
    }
    let dressed = encode_script(&extension_of(script.name.as_ref()), &plain);
    dressed.map_or(Ok(()), |dressed| file.rewind().and_then(|()| file.write_all(&dressed)))
}
