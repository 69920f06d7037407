//! Asks for a line that the terminal does not show.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};

use anyhow::Context;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::signals::Signals;

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// The terminal is put back as it was, also after Ctrl-C.
pub(crate) async fn hidden(question: &str) -> anyhow::Result<String> {
    let terminal = File::options().read(true).write(true).open("/dev/tty");
    let mut terminal = terminal.context("there is no terminal to ask at; give --password-file")?;
    let (usual, keys, mut signals) =
        (tcgetattr(&terminal)?, terminal.try_clone()?, Signals::catch()?);
    let mut quiet = usual.clone();
    quiet.local_modes.remove(LocalModes::ECHO);
    tcsetattr(&terminal, OptionalActions::Now, &quiet)?;
    _ = write!(terminal, "{question}");
    let (sender, line) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| sender.send(BufReader::new(keys).lines().next()));
    let line = tokio::select! { line = line => line.ok(), _ = signals.next() => None };
    _ = writeln!(terminal);
    tcsetattr(&terminal, OptionalActions::Now, &usual)?;
    Ok(line.ok_or(Interrupted)?.transpose()?.unwrap_or_default())
}
