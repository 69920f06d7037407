//! `covey doctor`.

use std::net::SocketAddr;
use std::path::PathBuf;

use covey_agent::Health;
use covey_report::plain_text;
use covey_wire::tree::parse_proxy;

use super::{AgentArgs, read, read_config};
use crate::Exit;
use crate::output::Format;

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// The agent's data folder [default: /var/lib/covey, or ProgramData\Covey]
    #[arg(long, env = "COVEY_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// The master or relay to try [default: those that the agent knows]
    #[arg(long, value_name = "HOST:PORT")]
    join: Option<String>,
    /// As the agent is given it
    #[arg(long, env = "COVEY_PROXY", value_name = "socks5://HOST:PORT")]
    proxy: Option<String>,
    /// The same
    #[arg(long, env = "COVEY_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The same
    #[arg(long, env = "COVEY_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// The agent's config file
    #[arg(long, env = "COVEY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// It exits with 1 if any check has failed.
pub(crate) async fn doctor(args: DoctorArgs) -> anyhow::Result<Exit> {
    let file: AgentArgs = read_config(args.config.as_deref())?;
    let config = covey_agent::Config {
        data: args.data.or(file.data).unwrap_or_else(crate::os::agent_data),
        join: file.join,
        proxy: read("--proxy", args.proxy.or(file.proxy), parse_proxy)?,
        listen: args.listen.or(file.listen),
        advertise: args.advertise.or(file.advertise),
        ..Default::default()
    };
    let checks = covey_agent::examine(&config, args.join).await?;
    for it in &checks {
        let advice =
            it.advice.as_ref().map_or(String::new(), |advice| format!("\n{:25}-> {advice}", ""));
        args.format.print(
            it,
            format_args!(
                "{:9}{:16}{}{advice}",
                it.status.to_string(),
                it.check,
                plain_text(&it.detail)
            ),
        )?;
    }
    Ok(if checks.iter().any(|it| it.status == Health::Failed) { Exit::SomeNotOk } else { Exit::Ok })
}
