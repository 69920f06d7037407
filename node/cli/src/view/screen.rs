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
use super::changes::Changes;
use super::failures::describe;
use super::flow_steps::StepTree;
use super::host_lines::HostLines;
use super::job_state::JobState;
use super::progress::ProgressDisplay;
use super::sink::Sink;
use crate::common::output::host_count;
use crate::os;

/// How long a failure waits to be printed. A job that ends within this time has it in its summary instead.
const FAILURE_DELAY: Duration = Duration::from_millis(500);

pub(super) struct Screen {
    style: Style,
    id: JobId,
    lines: HostLines,
    /// The state of each running step by its job, and under `None` that of the job that is followed.
    jobs: BTreeMap<Option<JobId>, JobState>,
    /// Present once a flow has had a step.
    tree: Option<StepTree>,
    bars: ProgressDisplay,
    delayed_failures: Vec<DelayedFailure>,
}

struct DelayedFailure {
    due: Instant,
    /// The job of the step that has failed, or `None` outside a flow.
    job: Option<JobId>,
    text: String,
}

impl Screen {
    pub(super) fn new(style: Style) -> anyhow::Result<Self> {
        let stdout = os::direct(io::stdout())?;
        let stderr = os::direct(io::stderr())?;
        // A folder that cannot be written stops a flow before it starts.
        for step in style.steps.values() {
            JobState::new(&step.output, step.quiet)?;
        }
        let is_one_file = os::is_stderr_stdout();
        let sink = |file: File| {
            let terminal = file.is_terminal();
            Sink::new(file, terminal)
        };
        let changes = style.comparison.map(Changes::new);
        let state = JobState { changes, ..JobState::new(&style.output, style.quiet)? };
        Ok(Self {
            id: JobId(0),
            lines: HostLines::new(
                sink(stdout),
                (!is_one_file).then(|| sink(stderr)),
                !style.output.no_labels,
            ),
            jobs: [(None, state)].into(),
            tree: None,
            bars: ProgressDisplay::new(!style.json && !style.quiet, style.size_bytes),
            delayed_failures: Vec::new(),
            style,
        })
    }

    pub(super) fn show(&mut self, mut tagged: Tagged, bytes: &[u8]) -> anyhow::Result<()> {
        let job = tagged.tag.as_ref().and_then(|tag| tag.job);
        if let (Event::Step(step), Some(tag)) = (&tagged.event, &tagged.tag) {
            self.show_step(tag, step)?;
        }
        match (&mut tagged.event, self.jobs.get_mut(&job).and_then(|state| state.changes.as_mut()))
        {
            (Event::Output(Output { host, stream: Stream::Stdout, .. }), Some(changes)) => {
                changes.push_stdout(host, bytes);
                return Ok(());
            }
            (Event::Result(result), Some(changes)) => changes.complete(result),
            _ => {}
        }
        if self.style.json
            && !matches!(tagged.event, Event::Unknown)
            && !(self.style.quiet && matches!(tagged.event, Event::Progress { .. }))
        {
            self.lines.sink(Stream::Stdout).line(&serde_json::to_string(&tagged)?);
        }
        // A job's state is out of the map while it is in use.
        let Some(mut state) = self.jobs.remove(&job) else { return Ok(()) };
        let mut shown = save(&mut state, &tagged.event, bytes);
        if shown.is_ok() && !self.style.json {
            if let (Some(tree), Some(job)) = (&mut self.tree, job) {
                tree.handle_progress(job, &tagged.event);
            }
            shown = self.show_in(&mut state, &tagged.event, bytes);
        }
        self.jobs.insert(job, state);
        shown
    }

    fn show_in(&mut self, state: &mut JobState, event: &Event, bytes: &[u8]) -> anyhow::Result<()> {
        match event {
            Event::Job { id, hosts } => {
                self.id = *id;
                self.lines.is_single_host = *hosts == 1;
                self.bars.start(*hosts);
            }
            Event::Progress { host, done_bytes, total_bytes } if self.tree.is_none() => {
                self.bars.advance(host, *done_bytes, *total_bytes)
            }
            Event::Output(Output { host, stream, .. }) => match &mut state.gather {
                Some(gather) if gather.takes(*stream) => gather.push(host, *stream, bytes)?,
                _ => self.lines.push(Instant::now(), &state.writer(host), *stream, bytes)?,
            },
            Event::Cut(cut) => {
                self.lines.finish(&state.writer(&cut.host), cut.stream)?;
                state.failures.add_cut(&cut.host);
                self.note(&format!("covey: {}: {}", cut.host, describe_cut(cut)));
            }
            Event::Result(result) => self.show_result(state, result)?,
            Event::Paused(paused) => {
                self.print_gathered(state)?;
                self.show_pause(paused);
            }
            Event::Summary { counts, flow_outcome, .. } => {
                self.show_summary(state, counts, flow_outcome.as_ref())?
            }
            Event::Progress { .. }
            | Event::Waiting(_)
            | Event::Transfer(_)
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
        self.delayed_failures
            .first()
            .map(|failure| failure.due)
            .into_iter()
            .chain(self.lines.deadline())
            .min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> anyhow::Result<()> {
        self.print_failures(Some(now));
        self.lines.handle_timeout(now)
    }

    pub(super) fn flush(&mut self) -> anyhow::Result<()> {
        // The tree is never drawn beside a line that has not ended, whose text it would wipe out.
        let tree = self.tree.as_ref().filter(|_| self.bars.is_shown() && !self.style.lists_steps);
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
        if let Some(tree) = self.tree.take().filter(|_| self.style.lists_steps) {
            for line in tree.report() {
                self.lines.sink(Stream::Stdout).line(&line);
            }
        }
        self.bars.clear();
        self.lines.finish_all()?;
        self.flush()?;
        std::mem::take(&mut self.jobs)
            .values_mut()
            .try_for_each(|state| self.print_gathered(state))?;
        self.print_failures(None);
        self.flush()
    }

    fn show_step(&mut self, tag: &Tag, step: &Step) -> anyhow::Result<()> {
        let mut remarks = Vec::new();
        self.lines.is_single_host = false;
        if tag.job.is_some() && step.status.is_running() {
            self.jobs.insert(tag.job, JobState::of_step(&self.style, tag, &step.kind)?);
        } else if let Some(mut state) = tag.job.and_then(|job| self.jobs.remove(&Some(job))) {
            self.delayed_failures.retain(|failure| failure.job != tag.job);
            self.print_gathered(&mut state)?;
            remarks = state.failures.notices();
            // A single cause is already on the step's own line.
            let causes = state.failures.lines();
            if causes.len() > 1 {
                remarks.extend(causes);
            }
        }
        if self.style.json {
            return Ok(());
        }
        let tree = self.tree.get_or_insert_default();
        if self.style.lists_steps {
            tree.keep_step(tag, step, remarks);
            return Ok(());
        }
        let lines = tree.handle_step(tag, step, remarks, self.bars.is_shown());
        let is_paused = step.status == StepStatus::Paused;
        if let Some(lines) = lines
            && (!self.style.quiet || is_paused)
        {
            self.note(&lines);
        }
        if is_paused {
            self.note(&format!("covey: `covey job continue {}` goes on", self.id));
        }
        Ok(())
    }

    fn show_summary(
        &mut self,
        state: &mut JobState,
        counts: &Summary,
        flow_outcome: Option<&FlowOutcome>,
    ) -> anyhow::Result<()> {
        self.delayed_failures.clear();
        self.finish()?;
        self.print_gathered(state)?;
        for notice in state.failures.notices() {
            self.note(&notice);
        }
        let (ending, failures) = match flow_outcome {
            Some(FlowOutcome { flow, error }) => (
                flow.to_string(),
                Vec::from_iter(error.iter().map(|it| format!("  {}", plain_text(it)))),
            ),
            None => (counts.to_string(), state.failures.lines()),
        };
        if !self.style.quiet || !failures.is_empty() {
            self.note(&format!("job {}: {ending}", self.id));
        }
        for line in &failures {
            self.note(line);
        }
        Ok(())
    }

    fn print_gathered(&mut self, state: &mut JobState) -> anyhow::Result<()> {
        if let Some(changes) = &mut state.changes {
            let sink = self.lines.sink(Stream::Stdout);
            self.bars.suspend(|| changes.print(sink, state.quiet))?;
        }
        let Some(gather) = &mut state.gather else { return Ok(()) };
        let sink = self.lines.sink(Stream::Stdout);
        if let Some(remark) = self.bars.suspend(|| gather.print(sink, state.labels))? {
            self.note(&format!("covey: {remark}"));
        }
        self.flush()
    }

    fn show_result(&mut self, state: &mut JobState, result: &HostResult) -> anyhow::Result<()> {
        let host = &result.host;
        let writer = state.writer(host);
        self.bars.end(host);
        Stream::BOTH.into_iter().try_for_each(|stream| self.lines.finish(&writer, stream))?;
        if let Some(gather) = &mut state.gather {
            gather.finish(host, result.outcome.exit_code.is_some())?;
        }
        let new_cause = state.failures.add(result);
        if let Some(changes) = state.changes.as_mut().filter(|_| result.outcome.changes.is_some()) {
            changes.add(result);
        } else if self.style.lists_results && (result.outcome.status != Status::Ok || !state.quiet)
        {
            self.lines.sink(Stream::Stdout).line(&describe(result));
        } else if new_cause && !state.quiet {
            self.delayed_failures.push(DelayedFailure {
                due: Instant::now() + FAILURE_DELAY,
                job: state.job,
                text: format!("covey: {}", describe(result)),
            });
        }
        Ok(())
    }

    fn show_pause(&mut self, &Paused { started, waiting, seconds }: &Paused) {
        self.print_failures(None);
        let state = format!("with {} done and {waiting} waiting", host_count(started as usize));
        match seconds.map(|seconds| format_duration((seconds * 1000.0).round() as u64)) {
            Some(_) if self.style.quiet => {}
            Some(time) => self.note(&format!("covey: pausing for {time}, {state}")),
            None => self
                .note(&format!("covey: paused {state}; `covey job continue {}` goes on", self.id)),
        }
    }

    /// Prints the delayed failures that are due by `now`, or with `None` all of them.
    fn print_failures(&mut self, now: Option<Instant>) {
        let is_due = |failure: &DelayedFailure| now.is_none_or(|now| failure.due <= now);
        let count = self.delayed_failures.partition_point(is_due);
        for failure in self.delayed_failures.drain(..count) {
            self.lines.sink(Stream::Stderr).line(&failure.text);
        }
    }
}

/// Writes what an event has for `--outdir`.
fn save(state: &mut JobState, event: &Event, bytes: &[u8]) -> anyhow::Result<()> {
    match (&mut state.outdir, event) {
        (Some(outdir), Event::Output(output)) => outdir.push(&output.host, output.stream, bytes),
        (Some(outdir), Event::Cut(cut)) => outdir.mark_cut(&cut.host, &describe_cut(cut)),
        (Some(outdir), Event::Result(result)) => outdir.finish(&result.host),
        _ => Ok(()),
    }
}

fn describe_cut(Cut { stream, offset, bytes, reason, .. }: &Cut) -> String {
    format!("cut {bytes} bytes of {stream} after the first {offset}: {reason}")
}
