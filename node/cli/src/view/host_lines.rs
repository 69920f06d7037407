//! Prints hosts' output as it comes, so that no two share a line.
//!
//! The start of a line is held back until its end comes, or until it looks like a prompt. One that
//! has been shown is broken off if another host then has something to say.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use covey_report::Stream;

use super::buffer::OutputBuffer;
use super::sink::Sink;

/// How long the start of a line is held back. A person wants a prompt at once. A program wants whole lines, if they are coming soon.
const TERMINAL_WAIT: Duration = Duration::from_millis(25);
const PIPE_WAIT: Duration = Duration::from_secs(1);
const MAX_HELD_BYTES: u64 = 64 << 20;

pub(super) struct HostLines {
    stdout: Sink,
    /// `None` where stderr is the same file as stdout, whose open line it then shares.
    stderr: Option<Sink>,
    labels: bool,
    /// There is only one host, so nothing need be held back.
    pub(super) is_single_host: bool,
    /// The unfinished line of each host and stream, and when it is to be shown anyway.
    held: HashMap<(String, Stream), (OutputBuffer, Instant)>,
    /// No held line is due before this.
    check_at: Option<Instant>,
}

impl HostLines {
    pub(super) fn new(stdout: Sink, stderr: Option<Sink>, labels: bool) -> Self {
        Self { stdout, stderr, labels, is_single_host: false, held: HashMap::new(), check_at: None }
    }

    pub(super) fn sink(&mut self, stream: Stream) -> &mut Sink {
        self.stderr.as_mut().filter(|_| stream == Stream::Stderr).unwrap_or(&mut self.stdout)
    }

    pub(super) fn push(
        &mut self,
        now: Instant,
        host: &str,
        stream: Stream,
        bytes: &[u8],
    ) -> anyhow::Result<()> {
        let whole = match memchr::memrchr(b'\n', bytes) {
            _ if self.is_single_host => bytes.len(),
            Some(last) => last + 1,
            None if self.sink(stream).is_open_for(host, stream) => bytes.len(),
            None => 0,
        };
        let (whole, rest) = bytes.split_at(whole);
        if !whole.is_empty() {
            self.release(host, stream)?;
            self.write(host, stream, whole)?;
        }
        if !rest.is_empty() {
            let terminal = self.sink(stream).is_terminal();
            let (held, due) = self
                .held
                .entry((host.into(), stream))
                .or_insert((OutputBuffer::default(), now + TERMINAL_WAIT));
            held.push(rest)?;
            if !terminal {
                *due = now + PIPE_WAIT;
            }
            self.check_at = Some(self.check_at.map_or(*due, |at| at.min(*due)));
            if held.len() > MAX_HELD_BYTES {
                self.release(host, stream)?;
            }
        }
        Ok(())
    }

    /// Shows the rest of a stream that has ended, or that has a cut next.
    pub(super) fn finish(&mut self, host: &str, stream: Stream) -> anyhow::Result<()> {
        self.release(host, stream)?;
        // One host's bytes with no labels are that host's file, to which nothing may be added.
        let exact = self.is_single_host && !self.labels;
        let sink = self.sink(stream);
        if sink.is_open_for(host, stream) && (sink.is_terminal() || !exact) {
            sink.end_line();
        }
        Ok(())
    }

    pub(super) fn finish_all(&mut self) -> anyhow::Result<()> {
        for (host, stream) in Vec::from_iter(self.held.keys().cloned()) {
            self.release(&host, stream)?;
        }
        let exact = self.is_single_host && !self.labels;
        let sinks = [Some(&mut self.stdout), self.stderr.as_mut()].into_iter().flatten();
        sinks.filter(|sink| sink.is_terminal() || !exact).for_each(Sink::end_line);
        Ok(())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.check_at
    }

    /// Shows the starts of lines that have waited long enough.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> anyhow::Result<()> {
        if self.check_at.is_some_and(|at| at <= now) {
            let due = self.held.iter().filter(|(_, (_, due))| *due <= now);
            for (host, stream) in Vec::from_iter(due.map(|(key, _)| key.clone())) {
                self.release(&host, stream)?;
            }
            self.check_at = self.held.values().map(|&(_, due)| due).min();
        }
        Ok(())
    }

    /// Whether a terminal shows a line that has been begun and not ended.
    pub(super) fn has_open_line(&self) -> bool {
        self.stderr.iter().chain([&self.stdout]).any(|sink| sink.is_terminal() && sink.is_open())
    }

    pub(super) fn has_unwritten(&self) -> bool {
        self.stdout.has_unwritten() || self.stderr.as_ref().is_some_and(Sink::has_unwritten)
    }

    pub(super) fn flush(&mut self) -> anyhow::Result<()> {
        Stream::BOTH
            .into_iter()
            .try_for_each(|stream| check_written(stream, self.sink(stream).flush()))
    }

    /// Shows the start of a line that has been held back.
    fn release(&mut self, host: &str, stream: Stream) -> anyhow::Result<()> {
        let Some((mut held, _)) = self.held.remove(&(host.into(), stream)) else { return Ok(()) };
        held.replay(|bytes| self.write(host, stream, bytes))
    }

    fn write(&mut self, host: &str, stream: Stream, bytes: &[u8]) -> anyhow::Result<()> {
        // What follows a NUL only tells writers apart.
        let name = host.split('\0').next().filter(|name| self.labels && !name.is_empty());
        let label = name.map_or(String::new(), |name| format!("{name}: "));
        let as_stream = if self.stderr.is_some() { stream } else { Stream::Stdout };
        // With no label to repeat, one host's two streams mingle as they would have at the host.
        let owner = if self.is_single_host && !self.labels { as_stream } else { stream };
        check_written(as_stream, self.sink(stream).write(host, owner, label.as_bytes(), bytes))
    }
}

/// Fails if a write to stdout has. A broken stderr is no reason to stop.
fn check_written(stream: Stream, written: io::Result<()>) -> anyhow::Result<()> {
    if stream == Stream::Stdout { crate::common::output::check_stdout(written) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use super::*;

    /// Each step is a host and its bytes. An empty host lets two seconds pass.
    fn printed(is_single_host: bool, labels: bool, steps: &[(&str, &str)]) -> String {
        let mut file = tempfile::tempfile().unwrap();
        let mut lines = HostLines::new(Sink::new(file.try_clone().unwrap(), false), None, labels);
        let mut now = Instant::now();
        lines.is_single_host = is_single_host;
        for &(host, text) in steps {
            now += Duration::from_secs(if host.is_empty() { 2 } else { 0 });
            lines.handle_timeout(now).unwrap();
            lines.push(now, host, Stream::Stdout, text.as_bytes()).unwrap();
        }
        lines.finish_all().and_then(|()| lines.flush()).unwrap();
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        text
    }

    #[test]
    fn lines_stay_whole_unless_one_has_been_shown_as_a_prompt() {
        let quick = [("a", "1\n\n2"), ("b", "x\n"), ("a", "3"), ("a", "4\n5")];
        assert_eq!(printed(false, true, &quick), "a: 1\na: \nb: x\na: 234\na: 5\n");
        let prompt = [("a", "ok? "), ("", ""), ("a", "y"), ("b", "x\n"), ("a", "es\n")];
        assert_eq!(printed(false, true, &prompt), "a: ok? y\nb: x\na: es\n");
    }

    #[test]
    fn one_host_without_labels_is_printed_exactly() {
        assert_eq!(printed(true, false, &[("a", "1\n2"), ("", ""), ("a", "\r3")]), "1\n2\r3");
        assert_eq!(printed(false, false, &[("a", "1"), ("b", "1")]), "1\n1\n");
    }
}
