//! `covey ca`: shows or replaces the fleet's certificate authority.

use covey_api::RetireRequest;
use covey_types::format_duration;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, line};

#[derive(clap::Subcommand)]
pub(crate) enum CaCommand {
    /// Show the CA, and how far a rotation has come
    #[command(after_help = "Example:\n  covey ca show --pem > ca.pem")]
    Show {
        /// Print the certificates to trust
        #[arg(long, conflicts_with = "json")]
        pem: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Make a new CA, to which hosts and profiles move by themselves
    #[command(after_help = "Example:\n  covey ca rotate")]
    Rotate(Format),
    /// Stop trusting the CA that `rotate` has replaced
    #[command(after_help = "Example:\n  covey ca retire")]
    Retire {
        /// Even if an online host, a running transfer or a master still depends on it
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn ca(flags: &ClientFlags, command: CaCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    let (state, format) = match command {
        CaCommand::Show { pem: true, .. } => {
            return line(client.ca().await?.pem.trim_end());
        }
        CaCommand::Show { format, .. } => (client.ca().await?, format),
        CaCommand::Rotate(format) => (client.rotate_ca().await?, format),
        CaCommand::Retire { force, format } => {
            (client.retire_ca(&RetireRequest { force }).await?, format)
        }
    };
    let lifetime = format_duration(state.certificate_lifetime_seconds * 1000);
    let mut text = format!("CA            {}\ncertificates  last {lifetime}", state.fingerprint);
    if state.rotating {
        text += "\nold CA        is trusted too, until `covey ca retire`";
    } else if state.behind.is_some() {
        text += "\nold CA        is retired";
    }
    if let Some(set) = &state.behind {
        let label = if state.rotating { "yet to renew " } else { "being told   " };
        text += &format!("\n{label} {set}");
    }
    format.print(&state, text)
}
