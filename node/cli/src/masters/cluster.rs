//! `covey cluster`: lists the masters, or takes one out.

use std::time::{Duration, Instant};

use anyhow::ensure;
use covey_api::{Client, MasterInfo};
use covey_report::plain_text;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};

const POLL_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub(crate) enum ClusterCommand {
    /// List the masters and their states
    #[command(after_help = "Example:\n  covey cluster list")]
    List(Format),
    /// Take a master out, whether or not it is running
    #[command(after_help = "Example:\n  covey cluster remove master3")]
    Remove {
        #[arg(value_parser = crate::common::name_parser("master name"))]
        name: String,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn cluster(flags: &ClientFlags, command: ClusterCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    match command {
        ClusterCommand::List(format) => list(&client, format).await,
        ClusterCommand::Remove { name, format } => {
            let leaving = client.remove_master(&name).await?;
            let has_left = |masters: Vec<MasterInfo>| masters.iter().all(|it| it.id != leaving.id);
            let began = Instant::now();
            // Requests fail during the election that follows the removal of a leader.
            while !client.masters().await.is_ok_and(has_left) {
                ensure!(
                    began.elapsed() < flags.reconnect_for,
                    "{name} has not left yet; see `covey cluster list`"
                );
                tokio::time::sleep(POLL_EVERY).await;
            }
            format.print(&leaving, format_args!("removed {}", leaving.name))
        }
    }
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let masters = client.masters().await?;
    for master in &masters {
        if let Some(error) = &master.error
            && !format.json
        {
            note(plain_text(&format!("covey: {}: {error}", master.name)));
        }
    }
    format.table(&masters, ["MASTER", "ID", "ROLE", "STATE", "JOIN", "API"], |master| {
        let state = match (master.online, master.behind) {
            (true, 0) => "online".into(),
            (true, behind) => format!("online, {behind} behind"),
            (false, behind) => format!("offline, {behind} behind"),
        };
        let MasterInfo { name, id, role, join, api, .. } = master.clone();
        [name, id.to_string(), role.to_string(), state, join, api]
    })
}
