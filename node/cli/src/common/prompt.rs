//! Questions for the person at the terminal.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};

use anyhow::Context;

use crate::os::{NoEcho, Signals, open_terminal};

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// Asks for a line that is not shown. The terminal is put back as it was, also after Ctrl-C.
pub(crate) async fn ask_password(question: &str) -> anyhow::Result<String> {
    let (keys, mut terminal) =
        open_terminal().context("there is no terminal to ask at; give --password-file")?;
    let _no_echo = NoEcho::on(&keys)?;
    let mut signals = Signals::catch()?;
    _ = write!(terminal, "{question}");
    let line = tokio::select! { line = read_line(keys) => Some(line), _ = signals.next() => None };
    _ = writeln!(terminal);
    Ok(line.ok_or(Interrupted)??)
}

/// Where a person can answer: stdin, or the terminal behind a pipe that is feeding the job.
pub(crate) fn keyboard() -> Option<File> {
    let stdin = io::stdin();
    if !io::stderr().is_terminal() {
        None
    } else if stdin.is_terminal() {
        crate::os::direct(stdin).ok()
    } else if crate::os::is_stdin_piped() {
        open_terminal().ok().map(|(keys, _)| keys)
    } else {
        None
    }
}

/// Reads a line from the keyboard. `None` if it is neither a yes nor a no.
pub(crate) async fn read_answer() -> Option<bool> {
    match read_line(keyboard()?).await.ok()?.trim().to_lowercase().as_str() {
        "y" | "yes" => Some(true),
        "n" | "no" => Some(false),
        _ => None,
    }
}

/// Reads on another thread, since this one must go on answering the master.
async fn read_line(keys: File) -> io::Result<String> {
    let (sender, line) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| sender.send(BufReader::new(keys).lines().next()));
    line.await.ok().flatten().unwrap_or(Ok(String::new()))
}
