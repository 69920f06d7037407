//! Fetches a job's script from the master, into a folder that lasts as long as the task.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_job::Script;
use covey_job::danger::MAX_SCRIPT_BYTES;
use covey_job::wire::{Input, InputEnd, Supply, Want};
use tempfile::TempDir;

use crate::os::{self, Account};

/// Every user can reach these, as the data folder need not let them. The last is that folder.
const PLACES: [&str; 5] = ["/tmp", "/var/tmp", "/dev/shm", "/run", "."];

/// As much as rules are checked against.
pub(super) fn head(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|it| it.take(MAX_SCRIPT_BYTES as u64).read_to_end(&mut bytes));
    read.map(|_| bytes).context("cannot check the script")
}

pub(super) struct Fetch<'a> {
    script: &'a Script,
    folder: TempDir,
    file: File,
    hasher: blake3::Hasher,
}

impl<'a> Fetch<'a> {
    pub(super) fn begin(script: &'a Script) -> anyhow::Result<Self> {
        let mut failure = anyhow::anyhow!("no temporary folder allows programs");
        for place in PLACES.map(Path::new).into_iter().filter(|place| os::allows_programs(place)) {
            match Self::begin_in(place, script) {
                Ok(fetch) => return Ok(fetch),
                Err(error) => failure = error.into(),
            }
        }
        Err(failure.context("cannot store the script"))
    }

    fn begin_in(place: &Path, script: &'a Script) -> std::io::Result<Self> {
        let mut folder = tempfile::Builder::new();
        let folder = folder
            .prefix("covey-script-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(place)?;
        let file = File::create_new(folder.path().join(&script.name))?;
        // A place that is full fails now, and the next one is tried.
        os::reserve_ahead(&file, script.size_bytes).or_else(|error| match error.kind() {
            std::io::ErrorKind::StorageFull => Err(error),
            _ => Ok(()),
        })?;
        Ok(Self { script, folder, file, hasher: blake3::Hasher::new() })
    }

    pub(super) fn want(&self) -> Option<Want> {
        let offset = self.hasher.count();
        (offset < self.script.size_bytes).then_some(Want { supply: Supply::Script, offset })
    }

    /// Says whether it was the answer to [`Self::want`].
    pub(super) fn handle_input(&mut self, input: &Input) -> anyhow::Result<bool> {
        if self.want() != Some(input.want) {
            return Ok(false);
        }
        if let Some(InputEnd::Cut(reason)) = &input.end {
            bail!("cannot fetch the script: {reason}");
        }
        ensure!(!input.bytes.is_empty(), "the master's copy of the script is cut short");
        self.hasher.update(&input.bytes);
        self.file.write_all(&input.bytes).context("cannot store the script")?;
        Ok(true)
    }

    /// Gives the script's path, and the folder whose dropping removes it.
    pub(super) fn finish(self, account: &Account) -> anyhow::Result<(PathBuf, TempDir)> {
        let Self { script, folder, file, hasher } = self;
        ensure!(
            hasher.finalize() == *script.blake3,
            "the script is not the one that the job names"
        );
        file.set_permissions(Permissions::from_mode(0o500))
            .and_then(|()| account.give(&file))
            .and_then(|()| std::fs::set_permissions(&folder, Permissions::from_mode(0o711)))
            .context("cannot store the script")?;
        Ok((folder.path().join(&script.name), folder))
    }
}
