//! Stdout or stderr, on which each line belongs to one writer.

use std::io::{self, Write};

use covey_report::Stream;

use super::terminal::SafeLine;

const FLUSH_AT_BYTES: usize = 256 << 10;

pub(super) struct Sink {
    file: Box<dyn Write + Send>,
    /// The filter for escape codes, which only a terminal has.
    safe: Option<SafeLine>,
    unwritten: Vec<u8>,
    /// Whose line has been begun and not ended.
    open: Option<(String, Stream)>,
}

impl Sink {
    pub(super) fn new(file: impl Write + Send + 'static, terminal: bool) -> Self {
        let safe = terminal.then(SafeLine::default);
        Self { file: Box::new(file), safe, unwritten: Vec::new(), open: None }
    }

    pub(super) fn is_terminal(&self) -> bool {
        self.safe.is_some()
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn is_open_for(&self, host: &str, stream: Stream) -> bool {
        self.open.as_ref().is_some_and(|open| (open.0.as_str(), open.1) == (host, stream))
    }

    /// Writes a host's bytes, with `label` before each line. Another writer's open line is ended first.
    pub(super) fn write(
        &mut self,
        host: &str,
        stream: Stream,
        label: &[u8],
        bytes: &[u8],
    ) -> io::Result<()> {
        let Some(&last) = bytes.last() else { return Ok(()) };
        if !self.is_open_for(host, stream) {
            self.end_line();
            self.unwritten.extend_from_slice(label);
        }
        let to = &mut self.unwritten;
        let text = bytes.strip_suffix(b"\n").unwrap_or(bytes);
        match &mut self.safe {
            Some(safe) => {
                for (number, line) in text.split(|&byte| byte == b'\n').enumerate() {
                    if number > 0 {
                        safe.end(to);
                        to.extend([b"\n", label].concat());
                    }
                    safe.write(to, label, line);
                }
            }
            None if label.is_empty() => to.extend_from_slice(text),
            None => {
                let mut start = 0;
                for end in memchr::memchr_iter(b'\n', text) {
                    to.extend_from_slice(&text[start..=end]);
                    to.extend_from_slice(label);
                    start = end + 1;
                }
                to.extend_from_slice(&text[start..]);
            }
        }
        self.open.get_or_insert_with(|| (host.into(), stream));
        if last == b'\n' {
            self.end_line();
        }
        if self.unwritten.len() >= FLUSH_AT_BYTES { self.flush() } else { Ok(()) }
    }

    /// Writes a line of Covey's own.
    pub(super) fn line(&mut self, text: &str) {
        self.end_line();
        self.unwritten.extend([text, "\n"].into_iter().flat_map(str::bytes));
    }

    pub(super) fn end_line(&mut self) {
        if self.open.take().is_some() {
            if let Some(safe) = &mut self.safe {
                safe.end(&mut self.unwritten);
            }
            self.unwritten.push(b'\n');
        }
    }

    pub(super) fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let written = self.file.write_all(&self.unwritten);
        self.unwritten.clear();
        written
    }
}
