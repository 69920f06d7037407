//! `covey backup`: saves the masters' state to one file.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_api::{BackupCheck, Client};
use covey_base::disk::AtomicFile;
use indicatif::DecimalBytes;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};
use crate::common::prompt::Interrupted;
use crate::os::Signals;

#[derive(clap::Args)]
pub(crate) struct BackupArgs {
    /// The file to write. An existing file is replaced only once the new backup is complete
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn backup(
    flags: &ClientFlags,
    BackupArgs { file, format }: BackupArgs,
) -> anyhow::Result<()> {
    let client = flags.client()?;
    let mut signals = Signals::catch()?;
    let size_bytes = tokio::select! {
        saved = save(&client, &file) => saved.with_context(|| format!("cannot back up to {}", file.display()))?,
        _ = signals.next() => return Err(Interrupted.into()),
    };
    let saved = serde_json::json!({"file": file.to_string_lossy(), "size_bytes": size_bytes});
    format
        .print(&saved, format_args!("wrote {} to {}", DecimalBytes(size_bytes), file.display()))?;
    if client.keepers().await.is_ok_and(|keepers| keepers.iter().any(|it| it.artifacts > 0)) {
        note(
            "covey: it has the names, versions and tags of artifacts, but not their bytes; for those, copy `artifacts` from the data folder of each of `covey artifact keepers`",
        );
    }
    Ok(())
}

/// Writes a backup, and gives its size. Only the file's owner can read it, since it holds the CA's key.
async fn save(client: &Client, path: &Path) -> anyhow::Result<u64> {
    ensure!(!path.exists() || path.is_file(), "that is not a file");
    let mut file = AtomicFile::of(path, 0o600)?;
    let mut check = BackupCheck::default();
    let mut size_bytes = 0;
    let mut body = client.backup().await?;
    while let Some(bytes) = body.next_bytes().await? {
        check.update(&bytes);
        file.write_all(&bytes)?;
        size_bytes += bytes.len() as u64;
    }
    ensure!(check.is_whole(), "it broke off; try again");
    file.commit()?;
    Ok(size_bytes)
}
