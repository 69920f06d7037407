//! Where a daemon's log goes.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Context;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

const MAX_FILE_BYTES: u64 = 10 << 20;

pub(super) fn read_level(level: Option<String>) -> anyhow::Result<LevelFilter> {
    level.map_or(Ok(LevelFilter::INFO), |level| level.parse()).context("bad --log")
}

/// Starts logging to the file, or else to stderr.
pub(crate) fn start_log(level: LevelFilter, file: Option<LogFile>) {
    let targets =
        Targets::new().with_target("covey", level).with_default(level.min(LevelFilter::ERROR));
    // openraft logs every failed try. The master itself logs the first, and whatever stops it.
    let targets = targets.with_target(
        "openraft",
        if level >= LevelFilter::DEBUG { LevelFilter::WARN } else { LevelFilter::OFF },
    );
    let to = match file {
        Some(file) => BoxMakeWriter::new(move || file.clone()),
        None => BoxMakeWriter::new(io::stderr),
    };
    let layer = tracing_subscriber::fmt::layer().with_writer(to).with_target(false);
    tracing_subscriber::registry().with(layer.log_internal_errors(false)).with(targets).init();
}

/// A log file. It is opened for each line, so that it can be moved or removed at any time.
#[derive(Clone)]
pub(crate) struct LogFile(PathBuf);

impl LogFile {
    pub(super) fn open(path: PathBuf) -> anyhow::Result<Self> {
        let log = Self(path);
        log.file().with_context(|| format!("cannot write the log {}", log.0.display()))?;
        Ok(log)
    }

    pub(super) fn line(&self, text: impl Display) {
        _ = self.clone().write_all(format!("{text}\n").as_bytes());
    }

    fn file(&self) -> io::Result<File> {
        File::options().append(true).create(true).open(&self.0)
    }
}

impl Write for LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.symlink_metadata().is_ok_and(|it| it.len() > MAX_FILE_BYTES) {
            _ = fs::rename(&self.0, self.0.with_added_extension("1"));
        }
        self.file()?.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_is_put_aside_and_starts_anew() {
        let folder = tempfile::tempdir().unwrap();
        let log = LogFile::open(folder.path().join("agent.log")).unwrap();
        log.file().unwrap().set_len(MAX_FILE_BYTES).unwrap();
        log.line("last");
        log.line("first");
        assert_eq!(fs::read(&log.0).unwrap(), b"first\n");
        assert!(fs::read(folder.path().join("agent.log.1")).unwrap().ends_with(b"last\n"));
    }
}
