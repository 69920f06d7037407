//! Prints a batch's output as it comes, under a bar that shows how far the batch has got.

use covey_api::Deployed;
use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::Instant;

use covey_api::{Client, ClientError, LogLine, WorkloadInfo};
use indicatif::{ProgressBar, ProgressStyle};

use super::RETRY_EVERY;
use super::logs::{LogLines, print_line};
use crate::common::connect::ClientFlags;
use crate::common::output::Format;

const STYLE: &str = "[{bar:30}] {elapsed:>4} {wide_msg}";

/// Takes itself off the screen when it is dropped.
pub(super) struct BatchBar(ProgressBar);

impl BatchBar {
    pub(super) fn new(is_wanted: bool) -> Self {
        let style = ProgressStyle::with_template(STYLE)
            .expect("the template is valid")
            .progress_chars("=> ");
        let is_drawn = is_wanted && std::io::stderr().is_terminal();
        Self(if is_drawn { ProgressBar::new(1).with_style(style) } else { ProgressBar::hidden() })
    }

    pub(super) fn is_drawn(&self) -> bool {
        !self.0.is_hidden()
    }

    pub(super) fn show(&self, info: &WorkloadInfo) {
        let Some(batch) = &info.batch else { return };
        let note = info.note.as_ref().map(|note| format!("; {note}")).unwrap_or_default();
        self.0.set_length((batch.finished + batch.failed + batch.running + batch.pending).into());
        self.0.set_position((batch.finished + batch.failed).into());
        self.0.set_message(covey_report::plain_text(&format!("{batch}{note}")));
    }
}

impl Drop for BatchBar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Returns once the batch is over, and all its output has been printed. A new leader sends it all again, and nothing is printed twice.
pub(super) async fn print_output(
    flags: &ClientFlags,
    client: &Client,
    Deployed { name, first_instance, .. }: &Deployed,
    bar: &BatchBar,
    format: Format,
) -> anyhow::Result<Result<(), ClientError>> {
    let (mut printed_until, mut lost_at) = (HashMap::new(), None::<Instant>);
    loop {
        let mut print = |entry: &LogLine| {
            let until = printed_until.entry((entry.instance, entry.task.clone())).or_insert(0);
            if entry.line.is_some() && entry.end_offset <= *until {
                return Ok(());
            }
            *until = entry.end_offset.max(*until);
            bar.0.suspend(|| print_line(name, entry, format))
        };
        let read = async {
            let mut lines = LogLines::new(client.workload_logs(name, None, None, true).await?);
            lost_at = None;
            while let Some(entries) = lines.next().await? {
                let is_new =
                    |it: &&LogLine| first_instance.is_none_or(|first| it.instance >= first);
                entries.iter().filter(is_new).try_for_each(&mut print)?;
            }
            anyhow::Ok(())
        };
        match read.await.map_err(|error| error.downcast::<ClientError>()) {
            Ok(()) => return Ok(Ok(())),
            Err(Ok(error))
                if error.is_retryable()
                    && lost_at.get_or_insert_with(Instant::now).elapsed()
                        <= flags.reconnect_for =>
            {
                tokio::time::sleep(RETRY_EVERY).await
            }
            Err(Ok(error)) => return Ok(Err(error)),
            Err(Err(other)) => return Err(other),
        }
    }
}
