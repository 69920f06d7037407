//! What the agent's loop hears from supervisors, the journal and other threads of its own.

use covey_types::JobId;

use super::{Part, Tasks};
use crate::supervisor::protocol::Report;

pub(crate) enum News {
    Report(u64, Report),
    /// It has exited or died, or its result is on disk.
    Gone(u64),
    /// The journal has, or cannot take, this job's start.
    MayStart(JobId, anyhow::Result<()>),
    /// The journal has this job's result.
    Journalled(JobId),
    /// A check of the job's password has ended.
    Password(JobId, Part, Result<(), String>),
    /// A check of a new program has ended, and says whether it is to be tried.
    Checked(JobId, Box<covey_spec::Upgrade>, anyhow::Result<bool>),
    Scrape(tokio::sync::oneshot::Sender<covey_metrics::Metrics>),
}

impl Tasks {
    pub(super) fn handle_news(&mut self, news: News) {
        match news {
            News::Report(id, report) => self.handle_supervisor_report(id, report),
            News::Gone(id) => self.handle_supervisor_gone(id),
            News::MayStart(job, written) => self.handle_may_start(job, written),
            News::Checked(job, upgrade, is_new) => self.handle_checked(job, &upgrade, is_new),
            News::Scrape(reply) => _ = reply.send(self.metrics()),
            News::Password(job, part, verdict) => self.handle_password(job, part, verdict),
            News::Journalled(job) => self.handle_journalled(job),
        }
    }
}
