//! This host as a push's source or a pull's sink. An endpoint has no result of its own.
//!
//! Each may be repeated until the master stops it: a source only reads, and a sink that starts over resumes.

use covey_report::{Status, short_error};
use covey_spec::{Operation, PathTemplate, Pull, Push, TemplateError};
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint, Up};

use super::prepared::{Prepared, expand_path};
use crate::Effect;
use crate::admission::Admitted;
use crate::context::Context;

/// A source or sink reports back with [`crate::Input::Endpoint`].
#[derive(Debug)]
pub enum EndpointEffect {
    /// List the files, and upload them to the peers that the master names.
    StartSource(Box<Prepared<Push>>),
    /// Download from the hosts that the master names. `dest` is expanded for each of them.
    StartSink {
        prepared: Box<Prepared<Pull>>,
        dest: PathTemplate,
    },
    Message(ToEndpoint),
    Stop,
}

pub(super) struct Endpoint {
    job: JobId,
    is_source: bool,
    /// A source's last word on its payload, which a master that has missed it must hear again.
    status: Option<Box<FromEndpoint>>,
}

impl Endpoint {
    pub(super) fn start(cx: &mut Context, admitted: Admitted) -> Result<Self, TemplateError> {
        let job = admitted.spec.id;
        cx.journal.note_repeatable(job);
        let effect = match admitted.spec.operation.clone() {
            Operation::Push(mut push) => {
                for source in [&mut push.source].into_iter().chain(&mut push.more_sources) {
                    *source = expand_path(cx, &admitted.spec, source)?;
                }
                EndpointEffect::StartSource(Prepared::new(cx, admitted, push))
            }
            Operation::Pull(pull) => {
                let dest = pull.dest.parse()?;
                EndpointEffect::StartSink { prepared: Prepared::new(cx, admitted, pull), dest }
            }
            _ => unreachable!("only a transfer is admitted for an endpoint"),
        };
        let is_source = matches!(effect, EndpointEffect::StartSource(_));
        cx.emit(Effect::Endpoint { job, effect });
        Ok(Self { job, is_source, status: None })
    }

    pub(super) fn remember(&mut self, message: &FromEndpoint) {
        let is_status = matches!(message, FromEndpoint::Ready { .. } | FromEndpoint::Failed { .. });
        if self.is_source && is_status {
            self.status = Some(message.clone().into());
        }
    }

    pub(super) fn repeat_status(&self, cx: &mut Context) {
        if let Some(status) = &self.status {
            cx.send(Up::Endpoint { job: self.job, message: FromEndpoint::clone(status) });
        }
    }

    pub(super) fn steer(&self, cx: &mut Context, message: ToEndpoint) {
        cx.emit(Effect::Endpoint { job: self.job, effect: EndpointEffect::Message(message) });
    }

    pub(super) fn stop(self, cx: &mut Context) {
        cx.emit(Effect::Endpoint { job: self.job, effect: EndpointEffect::Stop });
    }
}

/// Tells the master that this host will not be the job's endpoint. `status` is `Denied` or `Failed`.
pub(crate) fn report_failure(cx: &mut Context, job: JobId, status: Status, error: String) {
    let message =
        FromEndpoint::Failed { error: short_error(error), is_denial: status == Status::Denied };
    cx.send(Up::Endpoint { job, message });
}

#[cfg(test)]
mod tests {
    use covey_types::HostId;
    use covey_wire::Down;

    use super::*;
    use crate::Input;
    use crate::testing::*;

    #[test]
    fn a_repeated_grant_gets_the_sources_status_and_starts_nothing() {
        let mut host = Host::new();
        let job = spec(JOB, push(Some(HOST)));
        host.start_endpoint(&job);
        host.input(Input::Endpoint { job: JOB, message: FromEndpoint::Ready { shape: payload() } });
        host.start_endpoint(&job);
        assert_eq!(host.take(), ["endpoint StartSource", "endpoint 1 Ready", "endpoint 1 Ready"]);
    }

    #[test]
    fn an_endpoint_resumes_after_a_restart_but_not_after_it_has_been_stopped() {
        let mut host = Host::new();
        let job = spec(JOB, pull(Some(HOST)));
        host.start_endpoint(&job);
        host.flush_journal();
        host.restart();
        host.start_endpoint(&job);
        host.receive(Down::Endpoint { job: JOB, message: ToEndpoint::Stop });
        assert_eq!(host.take(), ["hello []", "endpoint StartSink", "endpoint Stop"]);
        host.flush_journal();
        host.restart();
        host.start_endpoint(&job);
        assert_eq!(host.take(), ["hello []", "alarm 1", "endpoint 1 failed"]);
    }

    #[test]
    fn a_targets_grant_does_not_make_a_host_the_endpoint() {
        let mut host = Host::new();
        host.start_endpoint(&spec(JOB, push(Some(HostId(9)))));
        assert_eq!(host.take(), ["endpoint 1 denied"]);
    }

    #[test]
    fn a_host_can_be_the_source_and_a_target_of_one_push() {
        let mut host = Host::new();
        let job = spec(JOB, push(Some(HOST)));
        host.start_endpoint(&job);
        host.start(&job);
        host.flush_journal();
        host.connect();
        assert_eq!(host.take(), ["endpoint StartSource", "push Start", "hello [1]"]);
    }
}
