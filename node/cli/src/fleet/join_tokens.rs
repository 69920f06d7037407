//! `covey token`: the tokens with which hosts and masters enrol.

use std::time::Duration;

use covey_api::{TokenRequest, TokenRole};
use covey_args::parse_pair;

use crate::common::connect::ClientFlags;
use crate::common::output::Format;

#[derive(clap::Subcommand)]
pub(crate) enum TokenCommand {
    /// Print a token with which hosts, or masters, can enrol
    #[command(
        after_help = "Example:\n  covey token create --uses 20 --names 'web[01-20]' --label role=web"
    )]
    Create {
        /// What may enrol with it
        #[arg(long, value_parser = ["agent", "master"], default_value = "agent")]
        role: String,
        /// How many may enrol with it [default: 1]
        #[arg(long, value_name = "N")]
        uses: Option<u32>,
        /// How long it is good for [default: 1h]
        #[arg(long, value_name = "TIME", value_parser = covey_types::parse_duration)]
        ttl: Option<Duration>,
        /// Only hosts with these names may use it
        #[arg(long, value_name = "SET")]
        names: Option<String>,
        /// A label for each host that enrols with it
        #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
        label: Vec<(String, String)>,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn token(flags: &ClientFlags, command: TokenCommand) -> anyhow::Result<()> {
    let TokenCommand::Create { role, uses, ttl, names, label, format } = command;
    let ttl_seconds = ttl.map(|ttl| ttl.as_secs_f64());
    let role = if role == "master" { TokenRole::Master } else { TokenRole::Agent };
    let request =
        TokenRequest { role, uses, ttl_seconds, names, labels: label.into_iter().collect() };
    let token = flags.client()?.create_join_token(&request).await?;
    format.print(&token, &token.token)
}
