//! What is kept to show one job: the only one, or that of a flow's step.

use std::borrow::Cow;

use covey_args::OutputFlags;
use covey_report::Tag;
use covey_types::JobId;

use super::Style;
use super::gather::Gather;
use super::outdir::Outdir;
use super::tally::Tally;

pub(super) struct Part {
    /// Of a step.
    pub(super) job: Option<JobId>,
    pub(super) gather: Option<Gather>,
    pub(super) outdir: Option<Outdir>,
    pub(super) tally: Tally,
    pub(super) labels: bool,
    pub(super) quiet: bool,
}

impl Part {
    pub(super) fn new(output: &OutputFlags, quiet: bool) -> anyhow::Result<Self> {
        Ok(Self {
            job: None,
            gather: output.gather.then(Gather::default),
            outdir: output.outdir.as_deref().map(Outdir::create).transpose()?,
            tally: Tally::default(),
            labels: !output.no_labels,
            quiet,
        })
    }

    /// A step has its own flags, and the flow's. The flow's `--outdir` has a folder for each step.
    pub(super) fn of_step(style: &Style, tag: &Tag, is_exec: bool) -> anyhow::Result<Self> {
        let (own, quiet) = style.steps.get(&tag.step).cloned().unwrap_or_default();
        let folder =
            tag.each.as_ref().map_or(tag.step.clone(), |host| format!("{}@{host}", tag.step));
        anyhow::ensure!(
            folder.chars().all(|c| c.is_ascii_alphanumeric() || "_-.@".contains(c))
                && !folder.starts_with('.'),
            "the master has named a step {folder:?}"
        );
        tag.each
            .iter()
            .try_for_each(|host| covey_hosts::check_name("host name", host))
            .map_err(anyhow::Error::msg)?;
        let outdir = own
            .outdir
            .map(|it| it.join(tag.each.as_deref().unwrap_or_default()))
            .or_else(|| Some(style.output.outdir.as_ref()?.join(folder)))
            .filter(|_| is_exec);
        let output = OutputFlags {
            gather: own.gather || style.output.gather,
            no_labels: own.no_labels || style.output.no_labels,
            outdir,
        };
        Ok(Self { job: tag.job, ..Self::new(&output, quiet || style.quiet)? })
    }

    /// Who a host's lines belong to. Two steps may run on one host at once.
    pub(super) fn writer<'a>(&self, host: &'a str) -> Cow<'a, str> {
        let label = if self.labels { host } else { "" };
        self.job.map_or(host.into(), |job| format!("{label}\0{job} {host}").into())
    }
}
