//! Shows a job's events, as JSON or to a person.

use std::collections::BTreeMap;
use std::fmt::Display;

use covey_job::{Event, HostResult, Status};
use indicatif::DecimalBytes;

use super::bars::Bars;
use crate::output::{self, Format};

pub(super) struct View {
    format: Format,
    quiet: bool,
    bars: Bars,
    not_ok: BTreeMap<Status, Vec<String>>,
}

impl View {
    /// `size_bytes` is a transfer's size on each host, where it is known before any progress.
    pub(super) fn new(format: Format, quiet: bool, size_bytes: Option<u64>) -> Self {
        let bars = Bars::new(!format.json && !quiet, size_bytes);
        Self { format, quiet, bars, not_ok: BTreeMap::new() }
    }

    pub(super) fn show(&mut self, event: &Event) -> anyhow::Result<()> {
        match event {
            Event::Unknown => {}
            Event::Progress { .. } if self.quiet => {}
            _ if self.format.json => output::json(event)?,
            Event::Job { hosts, .. } => self.bars.start(*hosts),
            Event::Progress { host, done_bytes, total_bytes } => {
                self.bars.advance(host, *done_bytes, *total_bytes)
            }
            Event::Result(result) => {
                let status = result.outcome.status;
                self.bars.end(&result.host);
                if status != Status::Ok {
                    self.not_ok.entry(status).or_default().push(result.host.clone());
                }
                if status != Status::Ok || !self.quiet {
                    self.bars.suspend(|| output::line(describe(result)))?;
                }
            }
            Event::Summary { id, counts } => {
                self.bars.clear();
                if !self.quiet || !self.not_ok.is_empty() {
                    self.note(format_args!("job {id}: {counts}"));
                }
                for (status, hosts) in &self.not_ok {
                    self.note(format_args!(
                        "  {status}: {}",
                        covey_hosts::fold(hosts.iter().map(String::as_str))
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn note(&self, text: impl Display) {
        self.bars.suspend(|| output::note(text));
    }
}

pub(super) fn describe(HostResult { host, outcome, seconds }: &HostResult) -> String {
    let time = if *seconds < 1.0 {
        format!("{:.0} ms", seconds * 1000.0)
    } else {
        format!("{seconds:.2} s")
    };
    match (&outcome.error, &outcome.path, outcome.received_bytes) {
        (Some(error), ..) => format!("{host}: {}: {error}", outcome.status),
        (None, Some(path), Some(bytes)) => {
            format!("{host}: ok: {path} ({} in {time})", DecimalBytes(bytes))
        }
        (None, ..) => format!("{host}: ok ({time})"),
    }
}
