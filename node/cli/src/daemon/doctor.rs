//! `covey doctor`: runs the agent's checks of this host, and prints them.

use std::net::SocketAddr;
use std::path::PathBuf;

use covey_agent::Health;
use covey_report::plain_text;
use covey_wire::tree::parse_proxy;

use super::{AgentArgs, parse_flag, read_config};
use crate::common::output::Format;
use crate::exit::Exit;

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// The agent's data folder [default: /var/lib/covey, or ProgramData\Covey]
    #[arg(long, env = "COVEY_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// The master or relay to try [default: those that the agent knows]
    #[arg(long, value_name = "HOST:PORT")]
    join: Option<String>,
    /// The agent's --proxy
    #[arg(long, env = "COVEY_PROXY", value_name = "socks5://HOST:PORT")]
    proxy: Option<String>,
    /// The agent's --listen
    #[arg(long, env = "COVEY_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The agent's --advertise
    #[arg(long, env = "COVEY_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// The agent's config file
    #[arg(long, env = "COVEY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// Exits with 1 if any check has failed.
pub(crate) async fn doctor(args: DoctorArgs) -> anyhow::Result<Exit> {
    let file: AgentArgs = read_config(args.config.as_deref())?;
    let config = covey_agent::Config {
        data: args.data.or(file.data).unwrap_or_else(crate::os::agent_data),
        join: file.join,
        proxy: parse_flag("--proxy", args.proxy.or(file.proxy), parse_proxy)?,
        listen: args.listen.or(file.listen),
        advertise: args.advertise.or(file.advertise),
        ..Default::default()
    };
    let checks = covey_agent::examine(&config, args.join).await?;
    for check in &checks {
        let status = check.status.to_string();
        let mut text = format!("{status:9}{:16}{}", check.check, plain_text(&check.detail));
        if let Some(advice) = &check.advice {
            text += &format!("\n{:25}-> {advice}", "");
        }
        args.format.print(check, text)?;
    }
    Ok(if checks.iter().any(|it| it.status == Health::Failed) { Exit::SomeNotOk } else { Exit::Ok })
}
