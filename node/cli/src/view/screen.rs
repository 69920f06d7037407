//! Shows a job's events, as JSON or to a person.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use covey_job::{Cut, Event, HostResult, JobId, Output, Paused, Status, Stream, format_duration};

use super::Style;
use super::bars::Bars;
use super::gather::Gather;
use super::lines::Lines;
use super::outdir::Outdir;
use super::sink::Sink;
use super::tally::{Tally, describe};
use crate::output::host_count;

/// A failure is told at once only in a job that is not about to end with a summary of it.
const TELL_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Screen {
    style: Style,
    id: JobId,
    lines: Lines,
    gather: Option<Gather>,
    outdir: Option<Outdir>,
    bars: Bars,
    tally: Tally,
    untold: Vec<(Instant, String)>,
}

impl Screen {
    pub(super) fn new(style: Style) -> anyhow::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let place = |file: &File| file.metadata().ok().map(|it| (it.dev(), it.ino()));
        let same = place(&stdout) == place(&stderr);
        let sink = |file: File| {
            let terminal = file.is_terminal();
            Sink::new(file, terminal)
        };
        Ok(Self {
            id: JobId(0),
            lines: Lines::new(sink(stdout), (!same).then(|| sink(stderr)), !style.output.no_labels),
            gather: style.output.gather.then(Gather::default),
            outdir: style.output.outdir.as_deref().map(Outdir::create).transpose()?,
            bars: Bars::new(!style.json && !style.quiet, style.size_bytes),
            tally: Tally::default(),
            untold: Vec::new(),
            style,
        })
    }

    pub(super) fn show(&mut self, event: &Event, bytes: &[u8]) -> anyhow::Result<()> {
        self.save(event, bytes)?;
        match event {
            Event::Unknown => {}
            Event::Progress { .. } if self.style.quiet => {}
            _ if self.style.json => {
                self.lines.sink(Stream::Stdout).line(&serde_json::to_string(event)?)
            }
            Event::Job { id, hosts } => {
                (self.id, self.lines.alone) = (*id, *hosts == 1);
                self.bars.start(*hosts);
            }
            Event::Progress { host, done_bytes, total_bytes } => {
                self.bars.advance(host, *done_bytes, *total_bytes)
            }
            Event::Output(Output { host, stream, .. }) => match &mut self.gather {
                Some(gather) if *stream == Stream::Stdout => gather.push(host, bytes)?,
                _ => self.lines.push(Instant::now(), host, *stream, bytes)?,
            },
            Event::Cut(cut) => {
                self.lines.finish(&cut.host, cut.stream)?;
                self.tally.add_cut(&cut.host);
                self.note(&format!("covey: {}: {}", cut.host, describe_cut(cut)));
            }
            Event::Result(result) => self.show_result(result)?,
            Event::Paused(paused) => {
                self.print_gathered()?;
                self.show_pause(paused);
            }
            Event::Summary { id, counts } => {
                self.untold.clear();
                let to = if self.style.rehearsal { Stream::Stdout } else { Stream::Stderr };
                self.tally.notices().iter().for_each(|notice| self.lines.sink(to).line(notice));
                self.finish()?;
                let wrongs = self.tally.lines();
                if !self.style.quiet || !wrongs.is_empty() {
                    self.note(&format!("job {id}: {counts}"));
                }
                wrongs.iter().for_each(|line| self.note(line));
            }
        }
        Ok(())
    }

    pub(super) fn note(&mut self, text: &str) {
        self.lines.sink(Stream::Stderr).line(text);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.untold.first().map(|&(due, _)| due).into_iter().chain(self.lines.deadline()).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> anyhow::Result<()> {
        self.tell(Some(now));
        self.lines.handle_timeout(now)
    }

    pub(super) fn flush(&mut self) -> anyhow::Result<()> {
        if self.lines.has_unwritten() { self.bars.suspend(|| self.lines.flush()) } else { Ok(()) }
    }

    /// Shows all that has been held back.
    pub(super) fn finish(&mut self) -> anyhow::Result<()> {
        self.bars.clear();
        self.lines.finish_all()?;
        self.flush()?;
        self.print_gathered()?;
        self.tell(None);
        self.flush()
    }

    fn print_gathered(&mut self) -> anyhow::Result<()> {
        let Some(gather) = self.gather.as_mut().map(std::mem::take) else { return Ok(()) };
        let silent = gather.silent();
        gather.print(self.lines.sink(Stream::Stdout), !self.style.output.no_labels)?;
        silent.iter().for_each(|set| self.note(&format!("covey: no stdout from {set}")));
        self.flush()
    }

    fn save(&mut self, event: &Event, bytes: &[u8]) -> anyhow::Result<()> {
        match (&mut self.outdir, event) {
            (Some(outdir), Event::Output(output)) => {
                outdir.push(&output.host, output.stream, bytes)
            }
            (Some(outdir), Event::Cut(cut)) => outdir.mark_cut(&cut.host, &describe_cut(cut)),
            (Some(outdir), Event::Result(result)) => outdir.finish(&result.host),
            _ => Ok(()),
        }
    }

    fn show_result(&mut self, result: &HostResult) -> anyhow::Result<()> {
        let host = &result.host;
        self.bars.end(host);
        Stream::BOTH.into_iter().try_for_each(|stream| self.lines.finish(host, stream))?;
        self.gather
            .iter_mut()
            .try_for_each(|gather| gather.finish(host, result.outcome.exit_code.is_some()))?;
        let (new_cause, Style { results, quiet, .. }) = (self.tally.add(result), &self.style);
        let is_news = result.outcome.notices.is_empty() || !self.style.rehearsal;
        if *results && (result.outcome.status != Status::Ok || (!quiet && is_news)) {
            self.lines.sink(Stream::Stdout).line(&describe(result));
        } else if new_cause && !quiet {
            self.untold.push((Instant::now() + TELL_AFTER, format!("covey: {}", describe(result))));
        }
        Ok(())
    }

    fn show_pause(&mut self, &Paused { started, waiting, seconds }: &Paused) {
        self.tell(None);
        let state = format!("with {} done and {waiting} waiting", host_count(started as usize));
        match seconds.map(|seconds| format_duration((seconds * 1000.0).round() as u64)) {
            Some(_) if self.style.quiet => {}
            Some(time) => self.note(&format!("covey: pausing for {time}, {state}")),
            None => self
                .note(&format!("covey: paused {state}; `covey job continue {}` goes on", self.id)),
        }
    }

    /// Tells the failures that are due by `now`, or else all of them.
    fn tell(&mut self, now: Option<Instant>) {
        let due = self.untold.partition_point(|&(due, _)| now.is_none_or(|now| due <= now));
        Vec::from_iter(self.untold.drain(..due)).iter().for_each(|(_, text)| self.note(text));
    }
}

fn describe_cut(Cut { stream, offset, bytes, reason, .. }: &Cut) -> String {
    format!("cut {bytes} bytes of {stream} after the first {offset}: {reason}")
}
