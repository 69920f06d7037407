//! `covey workload logs`.

use covey_api::{Client, ClientError, Lines, LogLine};
use covey_report::plain_text;

use super::{Target, explain_loss};
use crate::common::output::{Format, note};
use crate::exit::Exit;

#[derive(clap::Args)]
pub(crate) struct LogsArgs {
    #[arg(value_name = "NAME[/INDEX]")]
    target: Target,
    /// Keep printing new lines, including those of new instances. For a batch, stop when it ends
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
    let ends_by_itself = !follow || client.workload(&name).await?.batch.is_some();
    let (mut lines, mut exit) =
        (LogLines::new(client.workload_logs(&name, index, tail, follow).await?), Exit::Ok);
    loop {
        let entries = match lines.next().await {
            Ok(Some(entries)) => entries,
            Ok(None) if ends_by_itself => return Ok(exit),
            Ok(None) => return Ok(explain_loss(&"it has ended the stream")),
            Err(error) => return Ok(explain_loss(&error)),
        };
        if entries.iter().any(|it| it.error.is_some()) {
            exit = Exit::SomeNotOk;
        }
        entries.iter().try_for_each(|entry| print_line(&name, entry, format))?;
    }
}

pub(super) struct LogLines {
    body: Lines,
    unread: Vec<u8>,
}

impl LogLines {
    pub(super) fn new(body: Lines) -> Self {
        Self { body, unread: Vec::new() }
    }

    /// Those that have come whole, which may be none. `None` at the stream's end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<LogLine>>, ClientError> {
        let Some(bytes) = self.body.next_bytes().await? else { return Ok(None) };
        self.unread.extend(bytes);
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let entries = serde_json::Deserializer::from_slice(&self.unread[..whole])
            .into_iter()
            .collect::<Result<_, _>>();
        self.unread.drain(..whole);
        entries.map(Some).map_err(ClientError::malformed)
    }
}

pub(super) fn print_line(workload: &str, entry: &LogLine, format: Format) -> anyhow::Result<()> {
    let label = format!("{workload}/{} {} {}", entry.index, entry.host, entry.task);
    if let Some(error) = &entry.error {
        note(plain_text(&format!("covey: {label}: {error}")));
    }
    if entry.line.is_none() && !format.json {
        return Ok(());
    }
    let parts = entry.line.iter().flat_map(|line| line.trim_end_matches('\r').split('\t'));
    format
        .print(entry, format_args!("{label}: {}", Vec::from_iter(parts.map(plain_text)).join("\t")))
}
