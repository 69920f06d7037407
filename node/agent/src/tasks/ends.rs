//! This host's part as a push's source or a pull's sink.
//!
//! Each may be repeated: a source only reads, and a sink that starts over resumes.

use std::time::Duration;

use anyhow::bail;
use covey_report::short_error;
use covey_spec::{Operation, Pull, Push, SecretString};
use covey_transfer::{CollectJob, Collector, HostSource, SendJob, Sender};
use covey_types::JobId;
use covey_wire::{CheckedJob, FromEndpoint, ToEndpoint, Up};

use super::{Part, Tasks, TransferNews};

const NO_PART: &str = "the job gives this host no such part";

pub(super) enum Role {
    /// With its last word on the payload, which a new link must hear again.
    Source(Sender, Option<FromEndpoint>),
    Sink(Collector),
}

impl Tasks {
    pub(super) fn serve(&mut self, job: JobId, spec: &[u8], grant: &[u8]) {
        match self.ends.get(&job) {
            Some(Role::Source(_, Some(news))) => {
                self.send(Up::Endpoint { job, message: news.clone() })
            }
            Some(_) => {}
            None if self.applicants.contains_key(&(job, Part::End)) => {}
            None if self.journal.is_end_closed(job) => {
                let error = "refused a transfer in which this host has already played its part";
                self.raise_alarm(job, error.into());
                self.fail_as_end(job, error.into(), false);
            }
            None => {
                if let Err(denial) = self.apply_as_end(job, spec, grant) {
                    self.fail_as_end(job, format!("{denial:#}"), true);
                }
            }
        }
    }

    pub(super) fn start_as_end(&mut self, job: &CheckedJob, password: Option<SecretString>) {
        self.journal.note_part(job.id);
        match self.take_role(job, password) {
            Ok(role) => _ = self.ends.insert(job.id, role),
            Err(error) => self.fail_as_end(job.id, format!("{error:#}"), false),
        }
    }

    pub(super) fn fail_as_end(&mut self, job: JobId, error: String, is_denial: bool) {
        let error = short_error(error);
        self.send(Up::Endpoint { job, message: FromEndpoint::Failed { error, is_denial } });
    }

    pub(super) fn handle_order(&mut self, job: JobId, order: ToEndpoint) {
        match (self.ends.get_mut(&job), order) {
            (_, ToEndpoint::Stop) => _ = self.ends.remove(&job),
            (Some(Role::Source(sender, _)), order) => sender.handle(order),
            (Some(Role::Sink(collector)), order) => collector.handle(order),
            _ => {}
        }
    }

    pub(super) fn handle_end_news(&mut self, job: JobId, news: FromEndpoint) {
        if let (
            Some(Role::Source(_, last)),
            FromEndpoint::Ready { .. } | FromEndpoint::Failed { .. },
        ) = (self.ends.get_mut(&job), &news)
        {
            *last = Some(news.clone());
        }
        self.send(Up::Endpoint { job, message: news });
    }

    fn apply_as_end(&mut self, id: JobId, spec: &[u8], grant: &[u8]) -> anyhow::Result<()> {
        let Some((job, secrets)) = self.check(id, spec, grant)? else { return Ok(()) };
        if let Some(error) = super::admission::unsupported(&job) {
            self.fail_as_end(id, error, false);
            return Ok(());
        }
        let user = match &job.operation {
            Operation::Push(Push { from: end, .. }) | Operation::Pull(Pull { to: end, .. })
                if end.host == Some(self.id) =>
            {
                end.user.clone()
            }
            _ => bail!(NO_PART),
        };
        self.check_user(&user).map(|()| self.apply(Part::End, user, job, secrets))
    }

    fn take_role(
        &mut self,
        job: &CheckedJob,
        password: Option<SecretString>,
    ) -> anyhow::Result<Role> {
        let (id, news) = (job.id, self.reporter.clone());
        let (tell_news, cap) = (news.clone(), self.cap.clone());
        let tell = move |word| _ = tell_news.send(TransferNews::End(id, word));
        match &job.operation {
            Operation::Push(Push {
                from, source, filter, write_options, bytes_per_second, ..
            }) => {
                let origin = HostSource {
                    run_as: self.run_as(&from.user, password),
                    path: self.expand(job, source)?,
                    filter: filter.clone(),
                };
                tracing::info!(job = %id, "sending {:?}", origin.path);
                let send = SendJob { id, bytes_per_second: *bytes_per_second, cap };
                Ok(Role::Source(
                    Sender::spawn_on_host(
                        self.identity.clone(),
                        send,
                        (origin, write_options.clone()),
                        tell,
                    ),
                    None,
                ))
            }
            Operation::Pull(Pull { to, dest, .. }) => {
                tracing::info!(job = %id, "collecting into {dest:?}");
                let collect = CollectJob {
                    id,
                    whole: job.outermost_id(),
                    run_as: self.run_as(&to.user, password),
                    dest: dest.parse()?,
                    utc_offset_seconds: job.utc_offset_seconds,
                    lost_after: Duration::from_millis(job.lost_after_ms),
                    cap,
                    history: self.history(),
                    room: None,
                };
                let user = to.user.clone();
                let staging = move |path, exists| {
                    _ = news.send(TransferNews::Staging(user.clone(), path, exists))
                };
                Ok(Role::Sink(Collector::new(self.identity.clone(), collect, tell, staging)))
            }
            _ => bail!(NO_PART),
        }
    }
}
