//! Data to stdout, and everything else to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anyhow::Context;
use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print JSON, one object a line
    #[arg(long)]
    pub(crate) json: bool,
}

/// Whoever was reading has gone, as `head` does. That is no fault to report.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub(crate) struct StdoutClosed;

pub(crate) fn line(text: impl Display) -> anyhow::Result<()> {
    judge(writeln!(std::io::stdout(), "{text}"))
}

/// Names a failure to write to stdout.
pub(crate) fn judge(written: std::io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        written => written.context("cannot write to stdout"),
    }
}

pub(crate) fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string(value)?)
}

/// Unlike `eprintln!`, it does not panic when stderr is closed.
pub(crate) fn note(text: impl Display) {
    _ = writeln!(std::io::stderr(), "{text}");
}

/// Like `1 host` or `32 hosts`.
pub(crate) fn host_count(count: usize) -> String {
    format!("{count} host{}", if count == 1 { "" } else { "s" })
}

/// Quotes a word for a POSIX shell, if it needs it.
pub(crate) fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

impl Format {
    /// Prints `value` as JSON, or else `text`.
    pub(crate) fn print(self, value: &impl Serialize, text: impl Display) -> anyhow::Result<()> {
        if self.json { json(value) } else { line(text) }
    }

    /// Prints `items` as JSON, or else as aligned columns.
    pub(crate) fn table<T: Serialize, const N: usize>(
        self,
        items: &[T],
        header: [&str; N],
        cells: impl Fn(&T) -> [String; N],
    ) -> anyhow::Result<()> {
        if self.json {
            return items.iter().try_for_each(json);
        }
        let plain = |item| cells(item).map(|cell| covey_report::plain_text(&cell));
        let rows =
            Vec::from_iter([header.map(String::from)].into_iter().chain(items.iter().map(plain)));
        let widths: [usize; N] = std::array::from_fn(|at| {
            rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0)
        });
        rows.iter().try_for_each(|row| {
            let padded = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            line(String::from_iter(padded).trim_end())
        })
    }
}
