//! A flow's steps: a line as each begins and ends, and for a terminal the tree of those that are open.

use std::collections::HashMap;
use std::time::Instant;

use covey_report::{Event, Step, StepStatus, Tag};
use covey_types::JobId;

use super::failures::format_seconds;
use crate::common::output::host_count;

const MAX_LIVE_LINES: usize = 16;

/// The steps in the order in which they are drawn, so each comes before those inside it.
#[derive(Default)]
pub(super) struct StepTree(Vec<StepEntry>);

struct StepEntry {
    tag: Tag,
    step: Step,
    depth: usize,
    began: Instant,
    ended_hosts: u32,
    /// For each running host of a transfer, the share of the bytes that it has.
    progress: HashMap<String, f64>,
    /// The hosts' notices and causes of failure, once the step has ended.
    remarks: Vec<String>,
}

impl StepTree {
    /// Takes in a step's event, and gives the lines to print for it, if any. With `is_live`, a terminal
    /// shows the tree, so a step that begins needs no line.
    pub(super) fn handle_step(
        &mut self,
        tag: &Tag,
        step: &Step,
        remarks: Vec<String>,
        is_live: bool,
    ) -> Option<String> {
        let at = self.keep_step(tag, step, remarks);
        let open = &self.0[at];
        let is_printed = match step.status {
            StepStatus::Running => open.is_block() || !is_live || step.note.is_some(),
            StepStatus::Ok => !open.is_block() || step.kind == "each" || step.earlier,
            _ => true,
        };
        let lines = is_printed.then(|| open.describe());
        if step.status.has_ended() {
            self.0.remove(at);
        }
        lines
    }

    /// Adds or updates a step, and gives its index. The step stays after its end, for [`Self::report`].
    pub(super) fn keep_step(&mut self, tag: &Tag, step: &Step, remarks: Vec<String>) -> usize {
        let at = self.find(&tag.step, &tag.each).unwrap_or_else(|| self.insert(tag, step));
        let entry = &mut self.0[at];
        entry.tag = tag.clone();
        entry.step = step.clone();
        entry.ended_hosts = 0;
        entry.remarks = remarks;
        at
    }

    /// Puts a new step after all that are already inside its parent, and gives its index.
    fn insert(&mut self, tag: &Tag, step: &Step) -> usize {
        // The parent of one host's way through an `each` is the `each` itself, which is in no lane.
        let parents_lane = if step.kind == "host" { &None } else { &tag.each };
        let parent = step.parent.as_ref().and_then(|name| self.find(name, parents_lane));
        let depth = parent.map_or(0, |at| self.0[at].depth + 1);
        let at = match parent {
            Some(at) => at + 1 + self.0[at + 1..].iter().take_while(|it| it.depth >= depth).count(),
            None => self.0.len(),
        };
        let entry = StepEntry {
            tag: tag.clone(),
            step: step.clone(),
            depth,
            began: Instant::now(),
            ended_hosts: 0,
            progress: HashMap::new(),
            remarks: Vec::new(),
        };
        self.0.insert(at, entry);
        at
    }

    /// Each step once, as it last stood.
    pub(super) fn report(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(StepEntry::describe)
    }

    pub(super) fn handle_progress(&mut self, job: JobId, event: &Event) {
        let open = || self.0.iter().position(|it| it.tag.job == Some(job));
        match event {
            Event::Progress { host, done_bytes, total_bytes: total_bytes @ 1.. }
                if let Some(at) = open() =>
            {
                self.0[at].progress.insert(host.clone(), *done_bytes as f64 / *total_bytes as f64);
            }
            Event::Result(result) if let Some(at) = open() => {
                self.0[at].progress.remove(&result.host);
                self.0[at].ended_hosts += 1;
            }
            _ => {}
        }
    }

    pub(super) fn live_lines(&self) -> Vec<String> {
        let mut lines =
            Vec::from_iter(self.0.iter().take(MAX_LIVE_LINES).map(StepEntry::live_line));
        if self.0.len() > MAX_LIVE_LINES {
            lines.push(format!("… and {} more", self.0.len() - MAX_LIVE_LINES));
        }
        lines
    }

    fn find(&self, step: &str, each: &Option<String>) -> Option<usize> {
        self.0.iter().rposition(|it| it.tag.step == step && it.tag.each == *each)
    }
}

impl StepEntry {
    fn title(&self) -> String {
        let is_labelled =
            !self.tag.step.starts_with(|c: char| c.is_ascii_digit()) && self.step.kind != "host";
        let text = if self.step.text.is_empty() {
            "{ … }"
        } else {
            self.step.filled.as_ref().unwrap_or(&self.step.text)
        };
        if is_labelled { format!("{}: {text}", self.tag.step) } else { text.into() }
    }

    fn is_block(&self) -> bool {
        ["block", "parallel", "each", "host", "if", "finally"].contains(&&*self.step.kind)
    }

    fn describe(&self) -> String {
        let indent = "  ".repeat(self.depth);
        // After `skipped`, a condition would read as the reason for skipping.
        let is_untaken = self.step.kind == "if" && self.step.status == StepStatus::Skipped;
        let status = if is_untaken { "not taken".into() } else { self.step.status.to_string() };
        let mut text = format!("{status:<10}{indent}");
        // Lanes' lines mingle, so each says whose it is.
        if let Some(host) = &self.tag.each
            && self.step.kind != "host"
        {
            text += &format!("[{host}] ");
        }
        text += &self.title();
        let details = self.details();
        if !details.is_empty() {
            text += &format!("  ({})", details.join(", "));
        }
        // A block's error only repeats that of a step inside it.
        let own_error = self.step.error.as_ref().filter(|_| !self.is_block());
        if let Some(reason) = self.step.note.as_ref().or(own_error) {
            text += &format!("\n{:10}{indent}  {reason}", "");
        }
        for remark in &self.remarks {
            text += &format!("\n{:12}{indent}{}", "", remark.trim_start());
        }
        text
    }

    fn details(&self) -> Vec<String> {
        let Step { status, hosts, counts, seconds, attempt, earlier, .. } = self.step;
        let mut details = Vec::new();
        match (counts, hosts) {
            (Some(counts), _) => details.push(counts.to_string()),
            (None, Some(hosts @ 1..)) => details.push(host_count(hosts as usize)),
            (None, _) => {}
        }
        if attempt > 1 {
            details.push(format!("try {attempt}"));
        }
        if let Some(seconds) = seconds
            && status != StepStatus::Skipped
            && self.step.kind != "abort"
        {
            details.push(format_seconds(seconds));
        }
        if earlier {
            details.push("in the earlier run".into());
        }
        details
    }

    fn live_line(&self) -> String {
        let done = f64::from(self.ended_hosts) + self.progress.values().sum::<f64>();
        let state = match self.step.hosts.filter(|_| self.tag.job.is_some()) {
            Some(hosts) if !self.progress.is_empty() => {
                format!("{:.0}%", 100.0 * done / f64::from(hosts))
            }
            Some(hosts) if hosts > 1 => format!("{}/{hosts}", self.ended_hosts),
            _ => self.step.status.to_string(),
        };
        format!(
            "{state:<9} {}{:>3}s {}",
            "  ".repeat(self.depth),
            self.began.elapsed().as_secs(),
            self.title()
        )
    }
}
