//! `covey cluster` and `covey backup`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{BackupCheck, Client, MasterInfo};
use indicatif::DecimalBytes;

use crate::connect::ClientFlags;
use crate::os::Signals;
use crate::output::Format;
use crate::prompt::Interrupted;

const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub(crate) enum ClusterCommand {
    /// List the masters, and how each stands
    #[command(after_help = "Example:\n  covey cluster list")]
    List(Format),
    /// Take a master out, whether or not it is running
    #[command(after_help = "Example:\n  covey cluster remove master3")]
    Remove {
        #[arg(value_parser = |name: &str| covey_hosts::check_name("master name", name).map(|()| name.to_owned()))]
        name: String,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub(crate) struct BackupArgs {
    /// Where to write it. One that is there is replaced only by a whole backup
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn cluster(flags: &ClientFlags, command: ClusterCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    let list = async || client.list::<MasterInfo>("/v1/cluster").await;
    match command {
        ClusterCommand::List(format) => {
            let masters = list().await?;
            let errors = masters
                .iter()
                .filter(|_| !format.json)
                .filter_map(|it| Some((&it.name, it.error.as_ref()?)));
            errors.for_each(|(name, error)| {
                crate::output::note(covey_report::plain_text(&format!("covey: {name}: {error}")))
            });
            format.table(&masters, ["MASTER", "ID", "ROLE", "STATE", "JOIN", "API"], |it| {
                let state = match (it.online, it.behind) {
                    (true, 0) => "online".into(),
                    (true, behind) => format!("online, {behind} behind"),
                    (false, behind) => format!("offline, {behind} behind"),
                };
                [
                    it.name.clone(),
                    it.id.to_string(),
                    it.role.to_string(),
                    state,
                    it.join.clone(),
                    it.api.clone(),
                ]
            })
        }
        ClusterCommand::Remove { name, format } => {
            let (leaving, began): (MasterInfo, _) =
                (client.delete(&format!("/v1/cluster/{name}")).await?, Instant::now());
            // If it was the leader, there is an election on the way.
            while !list().await.is_ok_and(|all| all.iter().all(|it| it.id != leaving.id)) {
                ensure!(
                    began.elapsed() < flags.reconnect_for,
                    "{name} has not left yet; see `covey cluster list`"
                );
                tokio::time::sleep(LOOK_EVERY).await;
            }
            format.print(&leaving, format_args!("removed {}", leaving.name))
        }
    }
}

pub(crate) async fn backup(
    flags: &ClientFlags,
    BackupArgs { file, format }: BackupArgs,
) -> anyhow::Result<()> {
    let (client, mut signals) = (flags.client()?, Signals::catch()?);
    let size_bytes = tokio::select! {
        saved = save(&client, &file) => saved.with_context(|| format!("cannot back up to {}", file.display()))?,
        _ = signals.next() => return Err(Interrupted.into()),
    };
    let saved = serde_json::json!({"file": file.to_string_lossy(), "size_bytes": size_bytes});
    format.print(&saved, format_args!("wrote {} to {}", DecimalBytes(size_bytes), file.display()))
}

/// Only its owner can read it, since it holds the CA's key.
async fn save(client: &Client, path: &Path) -> anyhow::Result<u64> {
    ensure!(!path.exists() || path.is_file(), "that is not a file");

    let (mut file, mut check, mut size_bytes) =
        (covey_base::disk::AtomicFile::of(path, 0o600)?, BackupCheck::default(), 0);
    let mut body = client.lines("/v1/backup").await?;
    while let Some(bytes) = body.next_bytes().await? {
        check.update(&bytes);
        file.write_all(&bytes)?;
        size_bytes += bytes.len() as u64;
    }
    ensure!(check.is_whole(), "it broke off; try again");
    Ok(file.commit().map(|_| size_bytes)?)
}
