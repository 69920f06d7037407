//! A flow's steps: a line as each begins and ends, and for a terminal the tree of those that are open.

use std::collections::HashMap;
use std::time::Instant;

use covey_report::{Event, Step, StepStatus, Tag};
use covey_types::JobId;

use super::tally::format_seconds;
use crate::output::host_count;

const MAX_LIVE_LINES: usize = 16;

/// In the order in which they are drawn, so each comes before those inside it.
#[derive(Default)]
pub(super) struct Tree(Vec<Open>);

struct Open {
    tag: Tag,
    step: Step,
    depth: usize,
    began: Instant,
    ended_hosts: u32,
    /// For each running host of a transfer, the share that it has.
    shares: HashMap<String, f64>,
    /// What its hosts had to say, once it has ended.
    remarks: Vec<String>,
}

impl Tree {
    /// Gives the lines that tell of it, if it is worth any. With `is_live`, the tree shows what begins.
    pub(super) fn handle_step(
        &mut self,
        tag: &Tag,
        step: &Step,
        remarks: Vec<String>,
        is_live: bool,
    ) -> Option<String> {
        let at = self.keep_step(tag, step, remarks);
        let open = &self.0[at];
        let is_told = match step.status {
            StepStatus::Running => open.has_inside() || !is_live || step.note.is_some(),
            StepStatus::Ok => !open.has_inside() || step.kind == "each" || step.earlier,
            _ => true,
        };
        let lines = is_told.then(|| open.describe());
        if step.status.has_ended() {
            self.0.remove(at);
        }
        lines
    }

    /// It stays after its end, for [`Self::report`]. Gives its place.
    pub(super) fn keep_step(&mut self, tag: &Tag, step: &Step, remarks: Vec<String>) -> usize {
        let is_host = step.kind == "host";
        let at = self.find(&tag.step, &tag.each).unwrap_or_else(|| {
            let parent = step
                .parent
                .as_ref()
                .and_then(|it| self.find(it, &tag.each.clone().filter(|_| !is_host)));
            let depth = parent.map_or(0, |at| self.0[at].depth + 1);
            let at = parent.map_or(self.0.len(), |at| {
                at + 1 + self.0[at + 1..].iter().take_while(|it| it.depth >= depth).count()
            });
            let (tag, step, began) = (tag.clone(), step.clone(), Instant::now());
            self.0.insert(
                at,
                Open {
                    tag,
                    step,
                    depth,
                    began,
                    ended_hosts: 0,
                    shares: HashMap::new(),
                    remarks: Vec::new(),
                },
            );
            at
        });
        let open = &mut self.0[at];
        (open.tag, open.step, open.ended_hosts) = (tag.clone(), step.clone(), 0);
        open.remarks = remarks;
        at
    }

    /// Each step once, as it last stood.
    pub(super) fn report(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(Open::describe)
    }

    pub(super) fn handle_progress(&mut self, job: JobId, event: &Event) {
        let open = || self.0.iter().position(|it| it.tag.job == Some(job));
        match event {
            Event::Progress { host, done_bytes, total_bytes } if let Some(at) = open() => {
                self.0[at]
                    .shares
                    .insert(host.clone(), *done_bytes as f64 / (*total_bytes).max(1) as f64);
            }
            Event::Result(result) if let Some(at) = open() => {
                self.0[at].shares.remove(&result.host);
                self.0[at].ended_hosts += 1;
            }
            _ => {}
        }
    }

    pub(super) fn live_lines(&self) -> Vec<String> {
        let more = self
            .0
            .len()
            .checked_sub(MAX_LIVE_LINES + 1)
            .map(|more| format!("… and {} more", more + 1));
        self.0.iter().take(MAX_LIVE_LINES).map(Open::live_line).chain(more).collect()
    }

    fn find(&self, step: &str, each: &Option<String>) -> Option<usize> {
        self.0.iter().rposition(|it| it.tag.step == step && it.tag.each == *each)
    }
}

impl Open {
    fn title(&self) -> String {
        let is_labelled =
            !self.tag.step.starts_with(|c: char| c.is_ascii_digit()) && self.step.kind != "host";
        let text = if self.step.text.is_empty() { "{ … }" } else { &self.step.text };
        if is_labelled { format!("{}: {text}", self.tag.step) } else { text.into() }
    }

    fn has_inside(&self) -> bool {
        !["exec", "push", "pull", "ping", "wait", "confirm", "abort"].contains(&&*self.step.kind)
    }

    fn describe(&self) -> String {
        let Step { status, hosts, counts, seconds, attempt, .. } = self.step;
        let mut details = Vec::from_iter(
            counts
                .map(|it| it.to_string())
                .or(hosts.filter(|&it| it > 0).map(|it| host_count(it as usize))),
        );
        details.extend((attempt > 1).then(|| format!("try {attempt}")));
        details.extend(
            seconds
                .filter(|_| status != StepStatus::Skipped && self.step.kind != "abort")
                .map(format_seconds),
        );
        details.extend(self.step.earlier.then(|| "in the earlier run".into()));
        let details =
            if details.is_empty() { String::new() } else { format!("  ({})", details.join(", ")) };
        // Lanes' lines mingle, so each says whose it is.
        let lane = self
            .tag
            .each
            .as_ref()
            .filter(|_| self.step.kind != "host")
            .map_or(String::new(), |it| format!("[{it}] "));
        let why =
            self.step.note.as_ref().or(self.step.error.as_ref().filter(|_| !self.has_inside()));
        let indent = "  ".repeat(self.depth);
        let why = why.map_or(String::new(), |why| format!("\n{:10}{indent}  {why}", ""));
        let remarks = String::from_iter(
            self.remarks.iter().map(|it| format!("\n{:12}{indent}{}", "", it.trim_start())),
        );
        format!("{:<10}{indent}{lane}{}{details}{why}{remarks}", status.to_string(), self.title())
    }

    fn live_line(&self) -> String {
        let done = f64::from(self.ended_hosts) + self.shares.values().sum::<f64>();
        let state = match self.step.hosts.filter(|_| self.tag.job.is_some()) {
            Some(hosts) if !self.shares.is_empty() => {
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
