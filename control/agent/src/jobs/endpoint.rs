//! This host as a push's source or a pull's sink. An endpoint has no result of its own.
//!
//! Most may be repeated until the master stops them: a source only reads, and a sink that starts over resumes.
//! A source with a window would not read the same bytes again, so it starts once, after the journal has that.

use covey_report::{Status, short_error};
use covey_spec::{Operation, PathTemplate, Pull, Push, TemplateError};
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint, Up};

use super::MAX_HELD_MESSAGES;
use super::prepared::{Prepared, add_variables, expand_path};
use super::producer::Producer;
use crate::admission::Admitted;
use crate::context::Context;
use crate::{CommandEvent, Effect, JournalWritten, WriteId};

/// A source or sink reports back with [`crate::Input::Endpoint`].
#[derive(Debug)]
pub enum EndpointEffect {
    /// List the files, and upload them to the peers that the master names.
    StartSource(Box<Prepared<Push>>),
    /// Start the push's producer, which reports as a command does, and upload its stdout.
    StartProducer(Box<Prepared<Push>>),
    /// The producer has succeeded, so the stream ends where its stdout does.
    EndStream,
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
    /// Present while the record that a source with a window has begun is on its way to the disk.
    pending: Option<Pending>,
    producer: Option<Producer>,
    /// What a source has said of its payload, which a master that has missed it must hear again.
    statuses: Vec<FromEndpoint>,
}

struct Pending {
    write: WriteId,
    prepared: Box<Prepared<Push>>,
    held: Vec<ToEndpoint>,
}

impl Endpoint {
    pub(super) fn start(cx: &mut Context, admitted: Admitted) -> Result<Self, TemplateError> {
        let job = admitted.spec.id;
        cx.journal.note_repeatable(job);
        let mut endpoint =
            Self { job, is_source: false, pending: None, producer: None, statuses: Vec::new() };
        match admitted.spec.operation.clone() {
            Operation::Push(push) => endpoint.prepare_source(cx, admitted, push)?,
            Operation::Pull(pull) => {
                let dest = pull.dest.parse()?;
                let prepared = Prepared::new(cx, admitted, pull);
                endpoint.emit(cx, EndpointEffect::StartSink { prepared, dest });
            }
            _ => unreachable!("only a transfer is admitted for an endpoint"),
        }
        Ok(endpoint)
    }

    pub(super) fn handle_written(&mut self, cx: &mut Context, written: &JournalWritten) {
        let Some(pending) = self.pending.take_if(|it| it.write == written.id) else { return };
        if let Err(error) = &written.result {
            let error = short_error(error.to_string());
            return self.report(cx, FromEndpoint::Failed { error, is_denial: false });
        }
        if pending.prepared.operation.producer.is_some() {
            self.producer = Some(Producer::new(self.job));
            self.emit(cx, EndpointEffect::StartProducer(pending.prepared));
        } else {
            self.emit(cx, EndpointEffect::StartSource(pending.prepared));
        }
        for message in pending.held {
            self.steer(cx, message);
        }
    }

    pub(super) fn handle_command_event(&mut self, cx: &mut Context, event: CommandEvent) {
        if let Some(failure) = self.producer.as_mut().and_then(|it| it.handle_event(cx, event)) {
            self.report(cx, failure);
        }
    }

    /// Passes a message on to the master.
    pub(super) fn report(&mut self, cx: &mut Context, message: FromEndpoint) {
        let has_succeeded = self.producer.as_ref().is_some_and(Producer::has_succeeded);
        match message {
            FromEndpoint::Produced if !has_succeeded => return,
            FromEndpoint::Ready { .. } | FromEndpoint::Produced | FromEndpoint::Failed { .. }
                if self.is_source =>
            {
                self.statuses.push(message.clone())
            }
            _ => {}
        }
        cx.send(Up::Endpoint { job: self.job, message });
    }

    pub(super) fn repeat_status(&self, cx: &mut Context) {
        if let Some(producer) = &self.producer {
            producer.repeat_stderr(cx);
        }
        for status in &self.statuses {
            cx.send(Up::Endpoint { job: self.job, message: status.clone() });
        }
    }

    pub(super) fn steer(&mut self, cx: &mut Context, message: ToEndpoint) {
        match &mut self.pending {
            Some(pending) if pending.held.len() >= MAX_HELD_MESSAGES => {}
            Some(pending) => pending.held.push(message),
            None => self.emit(cx, EndpointEffect::Message(message)),
        }
    }

    pub(super) fn stop(self, cx: &mut Context) {
        self.emit(cx, EndpointEffect::Stop);
        if let Some(producer) = self.producer {
            producer.stop(cx);
        }
    }

    fn prepare_source(
        &mut self,
        cx: &mut Context,
        admitted: Admitted,
        mut push: Push,
    ) -> Result<(), TemplateError> {
        self.is_source = true;
        match &mut push.producer {
            Some(exec) => add_variables(cx, &admitted, exec),
            None => {
                for source in [&mut push.source].into_iter().chain(&mut push.more_sources) {
                    *source = expand_path(cx, &admitted.spec, source)?;
                }
            }
        }
        let prepared = Prepared::new(cx, admitted, push);
        if prepared.operation.has_window() {
            let write = cx.journal.close_endpoint_durably(self.job);
            self.pending = Some(Pending { write, prepared, held: Vec::new() });
        } else {
            self.emit(cx, EndpointEffect::StartSource(prepared));
        }
        Ok(())
    }

    fn emit(&self, cx: &mut Context, effect: EndpointEffect) {
        cx.emit(Effect::Endpoint { job: self.job, effect });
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
    use covey_report::Outcome;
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

    fn producing() -> (Host, covey_spec::JobSpec) {
        let (Operation::Push(plain), Operation::Exec(exec)) = (push(Some(HOST)), exec()) else {
            unreachable!()
        };
        let job = spec(JOB, Operation::Push(Push { producer: Some(exec.into()), ..plain }));
        let mut host = Host::new();
        host.start_endpoint(&job);
        host.assert_quiet();
        host.flush_journal();
        assert_eq!(host.take(), ["endpoint StartProducer"]);
        (host, job)
    }

    #[test]
    fn a_producer_runs_once_even_if_its_agent_restarts() {
        let (mut host, job) = producing();
        host.restart();
        host.start_endpoint(&job);
        host.flush_journal();
        assert_eq!(host.take(), ["hello []", "endpoint 1 failed"]);
    }

    #[test]
    fn a_stream_has_an_end_only_if_its_producer_has_succeeded() {
        let ended = |outcome| {
            let (mut host, _) = producing();
            host.end_command(JOB, outcome);
            host.input(Input::Endpoint { job: JOB, message: FromEndpoint::Produced });
            host.take().split_off(1)
        };
        assert_eq!(ended(Outcome::ok()), ["endpoint EndStream", "endpoint 1 Produced"]);
        assert_eq!(ended(Outcome::failed("exited with code 1")), ["endpoint 1 failed"]);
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
