//! `covey workload logs`.

use covey_api::{Client, LogLine};
use covey_report::plain_text;

use super::{Target, explain_loss};
use crate::common::output::{Format, note};
use crate::exit::Exit;

#[derive(clap::Args)]
pub(crate) struct LogsArgs {
    #[arg(value_name = "NAME[/INDEX]")]
    target: Target,
    /// Go on with new lines, also those of new instances
    #[arg(short, long)]
    follow: bool,
    /// Start with only this many of each task's last lines
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<u32>,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn logs(
    client: &Client,
    LogsArgs { target: Target { name, index }, follow, tail, format }: LogsArgs,
) -> anyhow::Result<Exit> {
    let mut body = client.workload_logs(&name, index, tail, follow).await?;
    let (mut unread, mut exit) = (Vec::new(), Exit::Ok);
    loop {
        match body.next_bytes().await {
            Ok(Some(bytes)) => unread.extend(bytes),
            Ok(None) if follow => return Ok(explain_loss(&"it has ended the stream")),
            Ok(None) => return Ok(exit),
            Err(error) => return Ok(explain_loss(&error)),
        }
        let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        for entry in serde_json::Deserializer::from_slice(&unread[..whole]).into_iter::<LogLine>() {
            let entry = entry?;
            let label = format!("{name}/{} {} {}", entry.index, entry.host, entry.task);
            if let Some(error) = &entry.error {
                note(plain_text(&format!("covey: {label}: {error}")));
                exit = Exit::SomeNotOk;
            }
            if entry.line.is_some() || format.json {
                let text = Vec::from_iter(
                    entry
                        .line
                        .iter()
                        .flat_map(|line| line.trim_end_matches('\r').split('\t'))
                        .map(plain_text),
                )
                .join("\t");
                format.print(&entry, format_args!("{label}: {text}"))?;
            }
        }
        unread.drain(..whole);
    }
}
