//! What is kept to show one job: the only one, or that of a flow's step.

use std::borrow::Cow;

use covey_args::OutputFlags;
use covey_report::Tag;
use covey_types::JobId;

use super::changes::{Changes, Comparison};
use super::failures::FailureSummary;
use super::gather::Gather;
use super::outdir::Outdir;
use super::{StepStyle, Style};

pub(super) struct JobState {
    /// The job's id, if it is a flow's step.
    pub(super) job: Option<JobId>,
    pub(super) gather: Option<Gather>,
    /// Present if the job may be one that only compares.
    pub(super) changes: Option<Changes>,
    pub(super) outdir: Option<Outdir>,
    pub(super) failures: FailureSummary,
    pub(super) labels: bool,
    pub(super) quiet: bool,
}

impl JobState {
    pub(super) fn new(output: &OutputFlags, quiet: bool) -> anyhow::Result<Self> {
        Ok(Self {
            job: None,
            gather: Gather::of(output),
            changes: None,
            outdir: output.outdir.as_deref().map(Outdir::create).transpose()?,
            failures: FailureSummary::default(),
            labels: !output.no_labels,
            quiet,
        })
    }

    /// A step has its own flags, and the flow's. The flow's `--outdir` has a folder for each step.
    pub(super) fn of_step(style: &Style, tag: &Tag, kind: &str) -> anyhow::Result<Self> {
        let StepStyle { output: own, quiet } =
            style.steps.get(&tag.step).cloned().unwrap_or_default();
        let folder =
            tag.each.as_ref().map_or(tag.step.clone(), |host| format!("{}@{host}", tag.step));
        anyhow::ensure!(
            folder.chars().all(|c| c.is_ascii_alphanumeric() || "_-.@".contains(c))
                && !folder.starts_with('.'),
            "the master has named a step {folder:?}"
        );
        if let Some(host) = &tag.each {
            covey_hosts::check_name("host name", host)?;
        }
        let outdir = match (&own.outdir, &style.output.outdir) {
            _ if kind != "exec" => None,
            (Some(own), _) => Some(own.join(tag.each.as_deref().unwrap_or_default())),
            (None, Some(flows)) => Some(flows.join(folder)),
            (None, None) => None,
        };
        let output = OutputFlags {
            gather: own.gather || style.output.gather,
            gather_stderr: own.gather_stderr || style.output.gather_stderr,
            by_line: own.by_line || style.output.by_line,
            diff: own.diff || style.output.diff,
            no_labels: own.no_labels || style.output.no_labels,
            outdir,
        };
        // A push has changes, or stdout, only as a dry run.
        let changes = match kind {
            "push" => Some(Changes::new(Comparison::DryRun)),
            "verify" => Some(Changes::new(Comparison::Verify)),
            _ => None,
        };
        Ok(Self { job: tag.job, changes, ..Self::new(&output, quiet || style.quiet)? })
    }

    /// The key for a host's lines in this job: their label and, after a NUL, what tells apart two steps
    /// that run on one host at once.
    pub(super) fn writer<'a>(&self, host: &'a str) -> Cow<'a, str> {
        let label = if self.labels { host } else { "" };
        self.job.map_or(host.into(), |job| format!("{label}\0{job} {host}").into())
    }
}
