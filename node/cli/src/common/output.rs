//! Data to stdout, and everything else to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anyhow::Context;
use covey_api::ClientError;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

const COLUMN_GAP: usize = 2;
/// A last column that is narrower than this goes on near the left edge.
const MIN_WRAPPED_COLUMNS: usize = 24;

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print JSON, one object a line
    #[arg(long)]
    pub(crate) json: bool,
}

/// Whoever was reading stdout has gone, as `head` does. That is no fault to report.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub(crate) struct StdoutClosed;

pub(crate) fn line(text: impl Display) -> anyhow::Result<()> {
    check_stdout(writeln!(std::io::stdout(), "{text}"))
}

/// Turns the result of a write to stdout into the error that a user should see, if any.
pub(crate) fn check_stdout(written: std::io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        written => written.context("cannot write to stdout"),
    }
}

pub(crate) fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string(value)?)
}

/// Prints a `problem` event, if the cause of an error is the master's refusal.
pub(crate) fn print_problem(error: &anyhow::Error) {
    if let Some(ClientError::Refused(problem)) = error.downcast_ref() {
        let mut event = serde_json::json!(problem);
        event["event"] = "problem".into();
        // The error is on stderr too, so nothing is lost if stdout is closed.
        _ = json(&event);
    }
}

/// Prints a line to stderr. Unlike `eprintln!`, this does not panic when stderr is closed.
pub(crate) fn note(text: impl Display) {
    _ = writeln!(std::io::stderr(), "{text}");
}

/// A count in words, like `1 host` or `32 hosts`.
pub(crate) fn host_count(count: usize) -> String {
    format!("{count} host{}", if count == 1 { "" } else { "s" })
}

/// Quotes a word for a POSIX shell, if it needs that.
pub(crate) fn quote(word: &str) -> String {
    let quoted = shlex::Quoter::new().allow_nul(true).quote(word);
    quoted.expect("a NUL is the only error, and is allowed").into_owned()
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
        let mut rows = vec![header.map(String::from)];
        rows.extend(items.iter().map(plain));
        let last_column = (0..N - 1).map(|column| width_of(&rows, column) + COLUMN_GAP).sum();
        align(&rows).try_for_each(|row| wrapped_line(&row, last_column))
    }
}

/// Prints a line. On a terminal that is too narrow, it breaks between words, and goes on at the column `indent`.
pub(crate) fn wrapped_line(text: &str, indent: usize) -> anyhow::Result<()> {
    match terminal_size::terminal_size_of(std::io::stdout()) {
        Some((terminal_size::Width(columns), _)) => line(wrap(text, columns.into(), indent)),
        None => line(text),
    }
}

fn wrap(text: &str, columns: usize, indent: usize) -> String {
    let indent = if indent + MIN_WRAPPED_COLUMNS <= columns { indent } else { 2 * COLUMN_GAP };
    let mut wrapped = String::new();
    let mut used = 0;
    for word in text.split_inclusive(' ') {
        if used + word.trim_end().width() > columns && word != " " && used > indent {
            wrapped.truncate(wrapped.trim_end().len());
            wrapped += &format!("\n{:indent$}", "");
            used = indent;
        }
        wrapped += word;
        used += word.width();
    }
    wrapped
}

fn width_of<const N: usize>(rows: &[[String; N]], column: usize) -> usize {
    rows.iter().map(|row| row[column].width()).max().unwrap_or(0)
}

/// Pads each cell to the width of its column on a terminal, where a CJK character takes two places.
fn align<const N: usize>(rows: &[[String; N]]) -> impl Iterator<Item = String> {
    let widths: [usize; N] = std::array::from_fn(|column| width_of(rows, column));
    rows.iter().map(move |row| {
        let mut text = String::new();
        for (cell, width) in row.iter().zip(widths) {
            text += cell;
            text += &" ".repeat(width - cell.width() + COLUMN_GAP);
        }
        text.trim_end().into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_row_breaks_between_words() {
        let row = "web1  exec systemctl restart 发布 && ./check";
        assert_eq!(wrap(row, 30, 6), "web1  exec systemctl restart\n      发布 && ./check");
        assert_eq!(wrap(row, 20, 6), "web1  exec systemctl\n    restart 发布 &&\n    ./check");
        assert_eq!(wrap(row, 80, 6), row);
    }

    #[test]
    fn columns_line_up_after_wide_and_combining_characters() {
        let rows = [["JOB", "USER"], ["发布", "ada"], ["e\u{301}", "bob"]];
        let lines = Vec::from_iter(align(&rows.map(|row| row.map(String::from))));
        assert_eq!(lines, ["JOB   USER", "发布  ada", "e\u{301}     bob"]);
    }
}
