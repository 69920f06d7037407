//! Shows a job's events, as JSON or to a person.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use covey_report::{
    Cut, Event, FlowOutcome, HostResult, Output, Paused, Status, Step, StepStatus, Stream, Summary,
    Tag, Tagged, plain_text,
};
use covey_types::{JobId, format_duration};

use super::Style;
use super::bars::Bars;
use super::lines::Lines;
use super::part::Part;
use super::sink::Sink;
use super::tally::describe;
use super::tree::Tree;
use crate::os;
use crate::output::host_count;

/// A failure is told at once only in a job that is not about to end with a summary of it.
const TELL_AFTER: Duration = Duration::from_millis(500);

pub(super) struct Screen {
    style: Style,
    id: JobId,
    lines: Lines,
    /// By the job of a step, and `None` for the whole.
    parts: BTreeMap<Option<JobId>, Part>,
    /// Present once a flow has had a step.
    tree: Option<Tree>,
    bars: Bars,
    untold: Vec<(Instant, Option<JobId>, String)>,
}

impl Screen {
    pub(super) fn new(style: Style) -> anyhow::Result<Self> {
        let (stdout, stderr) = (os::direct(io::stdout())?, os::direct(io::stderr())?);
        // A folder that cannot be written stops a flow before it starts.
        style.steps.values().try_for_each(|(output, _)| Part::new(output, true).map(drop))?;
        let same = os::is_stderr_stdout();
        let sink = |file: File| {
            let terminal = file.is_terminal();
            Sink::new(file, terminal)
        };
        Ok(Self {
            id: JobId(0),
            lines: Lines::new(sink(stdout), (!same).then(|| sink(stderr)), !style.output.no_labels),
            parts: [(None, Part::new(&style.output, style.quiet)?)].into(),
            tree: None,
            bars: Bars::new(!style.json && !style.quiet, style.size_bytes),
            untold: Vec::new(),
            style,
        })
    }

    pub(super) fn show(&mut self, tagged: &Tagged, bytes: &[u8]) -> anyhow::Result<()> {
        let job = tagged.tag.as_ref().and_then(|tag| tag.job);
        if let (Event::Step(step), Some(tag)) = (&tagged.event, &tagged.tag) {
            self.show_step(tag, step)?;
        }
        if self.style.json
            && !matches!(tagged.event, Event::Unknown)
            && !(self.style.quiet && matches!(tagged.event, Event::Progress { .. }))
        {
            self.lines.sink(Stream::Stdout).line(&serde_json::to_string(tagged)?);
        }
        // A part is out of the map while it is in use.
        let Some(mut part) = self.parts.remove(&job) else { return Ok(()) };
        let mut shown = save(&mut part, &tagged.event, bytes);
        if shown.is_ok() && !self.style.json {
            self.tree
                .iter_mut()
                .zip(job)
                .for_each(|(tree, job)| tree.handle_progress(job, &tagged.event));
            shown = self.show_in(&mut part, &tagged.event, bytes);
        }
        self.parts.insert(job, part);
        shown
    }

    fn show_in(&mut self, part: &mut Part, event: &Event, bytes: &[u8]) -> anyhow::Result<()> {
        match event {
            Event::Job { id, hosts } => {
                (self.id, self.lines.alone) = (*id, *hosts == 1);
                self.bars.start(*hosts);
            }
            Event::Progress { host, done_bytes, total_bytes } if self.tree.is_none() => {
                self.bars.advance(host, *done_bytes, *total_bytes)
            }
            Event::Output(Output { host, stream, .. }) => match &mut part.gather {
                Some(gather) if *stream == Stream::Stdout => gather.push(host, bytes)?,
                _ => self.lines.push(Instant::now(), &part.writer(host), *stream, bytes)?,
            },
            Event::Cut(cut) => {
                self.lines.finish(&part.writer(&cut.host), cut.stream)?;
                part.tally.add_cut(&cut.host);
                self.note(&format!("covey: {}: {}", cut.host, describe_cut(cut)));
            }
            Event::Result(result) => self.show_result(part, result)?,
            Event::Paused(paused) => {
                self.print_gathered(part)?;
                self.show_pause(paused);
            }
            Event::Summary { counts, verdict, .. } => {
                self.show_summary(part, counts, verdict.as_ref())?
            }
            Event::Progress { .. }
            | Event::Waiting(_)
            | Event::Step(_)
            | Event::Keepalive
            | Event::Unknown => {}
        }
        Ok(())
    }

    pub(super) fn note(&mut self, text: &str) {
        self.lines.sink(Stream::Stderr).line(text);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.untold.first().map(|&(due, ..)| due).into_iter().chain(self.lines.deadline()).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> anyhow::Result<()> {
        self.tell(Some(now));
        self.lines.handle_timeout(now)
    }

    pub(super) fn flush(&mut self) -> anyhow::Result<()> {
        // The tree is never drawn beside a line that has not ended, whose text it would wipe out.
        let tree = self.tree.as_ref().filter(|_| self.bars.is_shown() && !self.style.report);
        if tree.is_some() && self.lines.has_open_line() {
            self.bars.show_lines(Vec::new());
        }
        if self.lines.has_unwritten() {
            self.bars.suspend(|| self.lines.flush())?;
        }
        if let Some(tree) = tree.filter(|_| !self.lines.has_open_line()) {
            self.bars.show_lines(tree.live_lines());
        }
        Ok(())
    }

    /// Shows all that has been held back.
    pub(super) fn finish(&mut self) -> anyhow::Result<()> {
        if let Some(tree) = self.tree.take().filter(|_| self.style.report) {
            tree.report().for_each(|line| self.lines.sink(Stream::Stdout).line(&line));
        }
        self.bars.clear();
        self.lines.finish_all()?;
        self.flush()?;
        std::mem::take(&mut self.parts)
            .values_mut()
            .try_for_each(|part| self.print_gathered(part))?;
        self.tell(None);
        self.flush()
    }

    fn show_step(&mut self, tag: &Tag, step: &Step) -> anyhow::Result<()> {
        let mut remarks = Vec::new();
        self.lines.alone = false;
        if tag.job.is_some() && step.status.is_running() {
            self.parts.insert(tag.job, Part::of_step(&self.style, tag, step.kind == "exec")?);
        } else if let Some(mut part) = tag.job.and_then(|job| self.parts.remove(&Some(job))) {
            self.untold.retain(|(_, job, _)| *job != tag.job);
            self.print_gathered(&mut part)?;
            // The step's own line has the first cause.
            remarks = [
                part.tally.notices(),
                Some(part.tally.lines()).filter(|it| it.len() > 1).unwrap_or_default(),
            ]
            .concat();
        }
        if self.style.json {
            return Ok(());
        }
        let tree = self.tree.get_or_insert_default();
        if self.style.report {
            tree.keep_step(tag, step, remarks);
            return Ok(());
        }
        let lines = tree.handle_step(tag, step, remarks, self.bars.is_shown());
        let is_paused = step.status == StepStatus::Paused;
        lines.filter(|_| !self.style.quiet || is_paused).iter().for_each(|it| self.note(it));
        if is_paused {
            self.note(&format!("covey: `covey job continue {}` goes on", self.id));
        }
        Ok(())
    }

    fn show_summary(
        &mut self,
        part: &mut Part,
        counts: &Summary,
        verdict: Option<&FlowOutcome>,
    ) -> anyhow::Result<()> {
        self.untold.clear();
        let to = if self.style.rehearsal { Stream::Stdout } else { Stream::Stderr };
        part.tally.notices().iter().for_each(|notice| self.lines.sink(to).line(notice));
        self.finish()?;
        self.print_gathered(part)?;
        let (ending, wrongs) = match verdict {
            Some(FlowOutcome { flow, error }) => (
                flow.to_string(),
                Vec::from_iter(error.iter().map(|it| format!("  {}", plain_text(it)))),
            ),
            None => (counts.to_string(), part.tally.lines()),
        };
        if !self.style.quiet || !wrongs.is_empty() {
            self.note(&format!("job {}: {ending}", self.id));
        }
        wrongs.iter().for_each(|line| self.note(line));
        Ok(())
    }

    fn print_gathered(&mut self, part: &mut Part) -> anyhow::Result<()> {
        let Some(gather) = part.gather.as_mut().map(std::mem::take) else { return Ok(()) };
        let silent = gather.silent();
        let sink = self.lines.sink(Stream::Stdout);
        self.bars.suspend(|| gather.print(sink, part.labels))?;
        silent.iter().for_each(|set| self.note(&format!("covey: no stdout from {set}")));
        self.flush()
    }

    fn show_result(&mut self, part: &mut Part, result: &HostResult) -> anyhow::Result<()> {
        let (host, writer) = (&result.host, part.writer(&result.host));
        self.bars.end(host);
        Stream::BOTH.into_iter().try_for_each(|stream| self.lines.finish(&writer, stream))?;
        part.gather
            .iter_mut()
            .try_for_each(|gather| gather.finish(host, result.outcome.exit_code.is_some()))?;
        let new_cause = part.tally.add(result);
        let is_news = result.outcome.notices.is_empty() || !self.style.rehearsal;
        if self.style.results && (result.outcome.status != Status::Ok || (!part.quiet && is_news)) {
            self.lines.sink(Stream::Stdout).line(&describe(result));
        } else if new_cause && !part.quiet {
            self.untold.push((
                Instant::now() + TELL_AFTER,
                part.job,
                format!("covey: {}", describe(result)),
            ));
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
        let due = self.untold.partition_point(|&(due, ..)| now.is_none_or(|now| due <= now));
        Vec::from_iter(self.untold.drain(..due)).iter().for_each(|(.., text)| self.note(text));
    }
}

fn save(part: &mut Part, event: &Event, bytes: &[u8]) -> anyhow::Result<()> {
    match (&mut part.outdir, event) {
        (Some(outdir), Event::Output(output)) => outdir.push(&output.host, output.stream, bytes),
        (Some(outdir), Event::Cut(cut)) => outdir.mark_cut(&cut.host, &describe_cut(cut)),
        (Some(outdir), Event::Result(result)) => outdir.finish(&result.host),
        _ => Ok(()),
    }
}

fn describe_cut(Cut { stream, offset, bytes, reason, .. }: &Cut) -> String {
    format!("cut {bytes} bytes of {stream} after the first {offset}: {reason}")
}
