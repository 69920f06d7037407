//! `covey console`: a link that logs a browser in.

use covey_api::Client;
use serde::Serialize;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};

#[derive(clap::Args)]
pub(crate) struct ConsoleArgs {
    /// Where your browser reaches the API [default: the master that answers]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = |text: &str| covey_hosts::with_port(text, covey_link::API_PORT))]
    address: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
pub(crate) struct ConsoleLink {
    expires: String,
    pub(crate) url: String,
}

pub(crate) async fn console(
    flags: &ClientFlags,
    ConsoleArgs { mut address, format }: ConsoleArgs,
) -> anyhow::Result<()> {
    // No browser can come in through an agent.
    if address.is_none() && flags.via.is_some() {
        address = flags.profile()?.masters.into_iter().next();
    }
    let link = ConsoleLink::create(&flags.client()?, address).await?;
    format.print(&link, &link.url)?;
    if !format.json {
        note(format_args!("covey: it logs in whoever opens it first, until {}", link.expires));
    }
    Ok(())
}

impl ConsoleLink {
    /// The token is in the URL's fragment, which a browser sends to no one.
    pub(crate) async fn create(client: &Client, address: Option<String>) -> anyhow::Result<Self> {
        let login = client.create_console_token().await?;
        let address = address.unwrap_or_else(|| client.address());
        Ok(Self {
            url: format!("https://{address}/#login={}", login.token),
            expires: login.expires,
        })
    }
}
