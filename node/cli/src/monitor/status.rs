//! `covey status` and `covey alerts`.

use covey_api::{Alert, FleetStatus};
use covey_report::plain_text;

use crate::common::connect::ClientFlags;
use crate::common::output::Format;

const ALERTS_SHOWN: usize = 5;

pub(crate) async fn status(flags: &ClientFlags, format: Format) -> anyhow::Result<()> {
    let client = flags.client()?;
    let status = client.status().await?;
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
    if *masters > 1 {
        lines.push(format!("        {masters_online} of {masters} masters online"));
    }
    lines.push(format!("hosts   {online} of {hosts} online"));
    if *relays > 0 {
        lines.push(format!("relays  {relays_online} of {relays} online"));
    }
    lines.push(format!("jobs    {running_jobs} running"));
    if *pending > 0 {
        lines.push(format!(
            "        {pending} waiting for a second person; see `covey job pending`"
        ));
    }
    if *alerts == 0 {
        lines.push("alerts  none".into());
    } else if !format.json {
        lines.push(format!("alerts  {alerts} firing"));
        let firing = client.alerts().await?.into_iter().filter(|alert| alert.resolved.is_none());
        for Alert { alert, subject, detail, .. } in firing.take(ALERTS_SHOWN) {
            lines.push(plain_text(&format!("        {alert}, {subject}: {detail}")));
        }
        if *alerts > ALERTS_SHOWN {
            lines.push("        and more; see `covey alerts`".into());
        }
    }
    format.print(&status, lines.join("\n"))
}

pub(crate) async fn alerts(flags: &ClientFlags, format: Format) -> anyhow::Result<()> {
    let alerts = flags.client()?.alerts().await?;
    format.table(&alerts, ["STATE", "SINCE", "ALERT", "SUBJECT", "DETAIL"], |it| {
        let (state, since) =
            it.resolved.as_ref().map_or(("firing", &it.since), |at| ("resolved", at));
        [state.into(), since.clone(), it.alert.clone(), it.subject.clone(), it.detail.clone()]
    })
}
