//! `covey status`, `covey alerts` and `covey console`.

use covey_api::{Alert, Bearer, Client, FleetStatus};
use serde_json::json;

use crate::connect::ClientFlags;
use crate::output::{Format, note};

const ALERTS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub(crate) struct ConsoleArgs {
    /// Where your browser reaches the API [default: the master that answers]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = |text: &str| covey_hosts::with_port(text, covey_link::API_PORT))]
    address: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn status(flags: &ClientFlags, format: Format) -> anyhow::Result<()> {
    let client = flags.client()?;
    let status: FleetStatus = client.get("/v1/status").await?;
    let FleetStatus {
        leader,
        version,
        join,
        hosts,
        online,
        running_jobs,
        masters,
        masters_online,
        alerts,
        pending,
        relays,
        relays_online,
        ..
    } = &status;
    let mut lines = vec![format!("master  {leader} (covey {version}); agents join at {join}")];
    lines.extend(
        (*masters > 1).then(|| format!("        {masters_online} of {masters} masters online")),
    );
    lines.push(format!("hosts   {online} of {hosts} online"));
    lines.extend((*relays > 0).then(|| format!("relays  {relays_online} of {relays} online")));
    lines.push(format!("jobs    {running_jobs} running"));
    lines.extend((*pending > 0).then(|| {
        format!("        {pending} waiting for a second person; see `covey job pending`")
    }));
    lines.push(if *alerts == 0 {
        "alerts  none".into()
    } else {
        format!("alerts  {alerts} firing")
    });
    if *alerts > 0 && !format.json {
        let all: Vec<Alert> = client.list("/v1/alerts").await?;
        let firing = all.iter().filter(|it| it.resolved.is_none()).take(ALERTS_SHOWN);
        lines.extend(firing.map(|it| {
            covey_report::plain_text(&format!(
                "        {}, {}: {}",
                it.alert, it.subject, it.detail
            ))
        }));
        lines.extend(
            (*alerts > ALERTS_SHOWN).then(|| "        and more; see `covey alerts`".into()),
        );
    }
    format.print(&status, lines.join("\n"))
}

pub(crate) async fn alerts(flags: &ClientFlags, format: Format) -> anyhow::Result<()> {
    let alerts: Vec<Alert> = flags.client()?.list("/v1/alerts").await?;
    format.table(&alerts, ["STATE", "SINCE", "ALERT", "SUBJECT", "DETAIL"], |it| {
        let (state, since) =
            it.resolved.as_ref().map_or(("firing", &it.since), |at| ("resolved", at));
        [state.into(), since.clone(), it.alert.clone(), it.subject.clone(), it.detail.clone()]
    })
}

pub(crate) async fn console(
    flags: &ClientFlags,
    ConsoleArgs { address, format }: ConsoleArgs,
) -> anyhow::Result<()> {
    // No browser can come in through an agent.
    let direct =
        if flags.via.is_some() { flags.profile()?.masters.into_iter().next() } else { None };
    let (url, expires) = console_link(&flags.client()?, address.or(direct)).await?;
    format.print(&json!({"url": url, "expires": expires}), &url)?;
    (!format.json)
        .then(|| note(format_args!("covey: it logs in whoever opens it first, until {expires}")));
    Ok(())
}

/// Also says when it expires. The token is in the fragment, which a browser sends to no one.
pub(crate) async fn console_link(
    client: &Client,
    address: Option<String>,
) -> anyhow::Result<(String, String)> {
    let Bearer { token, expires, .. } = client.post("/v1/console/links", &()).await?;
    Ok((format!("https://{}/#login={token}", address.unwrap_or_else(|| client.address())), expires))
}
