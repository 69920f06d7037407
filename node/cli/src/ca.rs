//! `covey ca`.

use covey_api::{CaState, RetireRequest};
use covey_types::format_duration;

use crate::connect::ClientFlags;
use crate::output::{Format, line};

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
    let (state, format): (CaState, _) = match command {
        CaCommand::Show { pem: true, .. } => {
            return line(client.get::<CaState>("/v1/ca").await?.pem.trim_end());
        }
        CaCommand::Show { format, .. } => (client.get("/v1/ca").await?, format),
        CaCommand::Rotate(format) => (client.post("/v1/ca/rotate", &()).await?, format),
        CaCommand::Retire { force, format } => {
            (client.post("/v1/ca/retire", &RetireRequest { force }).await?, format)
        }
    };
    let lifetime = format_duration(state.certificate_lifetime_seconds * 1000);
    let mut text = format!("CA            {}\ncertificates  last {lifetime}", state.fingerprint);
    if state.rotating {
        text += "\nold CA        is trusted too, until `covey ca retire`";
    } else if state.behind.is_some() {
        text += "\nold CA        is retired";
    }
    let what = if state.rotating { "yet to renew " } else { "being told   " };
    text.extend(state.behind.iter().map(|set| format!("\n{what} {set}")));
    format.print(&state, text)
}
