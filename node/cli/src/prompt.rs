//! Asks for a line that the terminal does not show.

use std::io::{BufRead, BufReader, Write};

use anyhow::Context;

use crate::os::{NoEcho, Signals, open_terminal};

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// The terminal is put back as it was, also after Ctrl-C.
pub(crate) async fn hidden(question: &str) -> anyhow::Result<String> {
    let (keys, mut terminal) =
        open_terminal().context("there is no terminal to ask at; give --password-file")?;
    let (_no_echo, mut signals) = (NoEcho::on(&keys)?, Signals::catch()?);
    _ = write!(terminal, "{question}");
    let (sender, line) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| sender.send(BufReader::new(keys).lines().next()));
    let line = tokio::select! { line = line => line.ok(), _ = signals.next() => None };
    _ = writeln!(terminal);
    Ok(line.ok_or(Interrupted)?.transpose()?.unwrap_or_default())
}
