//! Fetches a job's script from the master, into a folder that lasts as long as the task.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_access::danger::MAX_SCRIPT_BYTES;
use covey_spec::Script;
use covey_wire::{InputChunk, InputEnd, InputRequest, InputSource};

use crate::os::{self, Account, ScriptFolder};

/// Reads the start of a script: as much as rules are checked against.
pub(super) fn head(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|it| it.take(MAX_SCRIPT_BYTES as u64).read_to_end(&mut bytes));
    read.map(|_| bytes).context("cannot check the script")
}

pub(super) struct Fetch<'a> {
    script: &'a Script,
    folder: ScriptFolder,
    file: File,
    hasher: blake3::Hasher,
}

impl<'a> Fetch<'a> {
    pub(super) fn begin(script: &'a Script, account: &Account) -> anyhow::Result<Self> {
        os::check_script_name(&script.name).context("cannot store the script")?;
        let mut failure = anyhow::anyhow!("no temporary folder allows programs");
        for parent in os::script_parents() {
            match Self::begin_in(&parent, script, account) {
                Ok(fetch) => return Ok(fetch),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure.context("cannot store the script"))
    }

    fn begin_in(parent: &Path, script: &'a Script, account: &Account) -> std::io::Result<Self> {
        let folder = os::script_folder(parent, account)?;
        let file = File::create_new(folder.path().join(&script.name))?;
        // A folder on a full disk fails now, and the next one is tried.
        os::reserve_ahead(&file, script.size_bytes).or_else(|error| match error.kind() {
            std::io::ErrorKind::StorageFull => Err(error),
            _ => Ok(()),
        })?;
        Ok(Self { script, folder, file, hasher: blake3::Hasher::new() })
    }

    pub(super) fn next_request(&self) -> Option<InputRequest> {
        let offset = self.hasher.count();
        (offset < self.script.size_bytes)
            .then_some(InputRequest { source: InputSource::Script, offset })
    }

    /// Why the rest of the script will never come, if this answer to the open request says so.
    pub(super) fn cut_by<'c>(&self, input: &'c InputChunk) -> Option<&'c str> {
        match &input.end {
            Some(InputEnd::Cut(reason)) if self.next_request() == Some(input.request) => {
                Some(reason)
            }
            _ => None,
        }
    }

    /// Stores a chunk. Returns whether it was the answer to [`Self::next_request`].
    pub(super) fn handle_input(&mut self, input: &InputChunk) -> anyhow::Result<bool> {
        if self.next_request() != Some(input.request) {
            return Ok(false);
        }
        ensure!(!input.bytes.is_empty(), "the master's copy of the script is cut short");
        self.hasher.update(&input.bytes);
        self.file.write_all(&input.bytes).context("cannot store the script")?;
        Ok(true)
    }

    /// Returns the script's path, and the folder whose dropping removes it.
    pub(super) fn finish(self, account: &Account) -> anyhow::Result<(PathBuf, ScriptFolder)> {
        let Self { script, folder, file, hasher } = self;
        ensure!(
            hasher.finalize() == *script.blake3,
            "the script is not the one that the job names"
        );
        os::give_script_to_user(script, file, folder.path(), account)
            .context("cannot store the script")?;
        Ok((folder.path().join(&script.name), folder))
    }
}
