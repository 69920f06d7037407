//! The command whose stdout a push's source sends. It runs under a supervisor, but unlike other commands it does not
//! outlive the agent, which alone has the part of the stream that hosts still need.

use covey_report::{Outcome, OutputChunk, Status, Stream, Tail, short_error};
use covey_spec::OutputBudget;
use covey_types::JobId;
use covey_wire::{FromEndpoint, Up};

use super::endpoint::EndpointEffect;
use crate::context::Context;
use crate::{CommandEffect, CommandEvent, Effect};

pub(super) struct Producer {
    job: JobId,
    /// How the command has ended, once it has.
    status: Option<Status>,
    stderr: Tail,
}

impl Producer {
    pub(super) fn new(job: JobId) -> Self {
        Self { job, status: None, stderr: Tail::default() }
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.status == Some(Status::Ok)
    }

    /// Returns what to tell the master if the command has failed.
    pub(super) fn handle_event(
        &mut self,
        cx: &mut Context,
        event: CommandEvent,
    ) -> Option<FromEndpoint> {
        match event {
            CommandEvent::Output(chunk) => self.handle_stderr(cx, chunk),
            // No reader of stderr may hold the stream up.
            CommandEvent::Stalled => self.emit(cx, CommandEffect::Delivered(None)),
            CommandEvent::Ended { outcome, is_reusable } => {
                return self.end(cx, *outcome, is_reusable);
            }
            CommandEvent::SupervisorGone(_) => {
                return self.end(cx, Outcome::failed("its supervisor was killed"), false);
            }
            CommandEvent::Reserved(_) | CommandEvent::NeedsInput(_) => {}
        }
        None
    }

    pub(super) fn repeat_stderr(&self, cx: &mut Context) {
        for chunk in self.stderr.chunks(Stream::Stderr) {
            cx.send(Up::Output { job: self.job, chunk });
        }
    }

    /// A supervisor that is let go stops a producer that is still running.
    pub(super) fn stop(self, cx: &mut Context) {
        if self.status.is_none() {
            self.emit(cx, CommandEffect::ReleaseSupervisor { is_reusable: false });
        }
    }

    fn handle_stderr(&mut self, cx: &mut Context, chunk: OutputChunk) {
        self.stderr.absorb(chunk.offset, &chunk.bytes, OutputBudget::MAX_TAIL_BYTES);
        cx.send(Up::Output { job: self.job, chunk });
    }

    fn end(
        &mut self,
        cx: &mut Context,
        outcome: Outcome,
        is_reusable: bool,
    ) -> Option<FromEndpoint> {
        self.status = Some(outcome.status);
        self.emit(cx, CommandEffect::ReleaseSupervisor { is_reusable });
        if self.has_succeeded() {
            cx.emit(Effect::Endpoint { job: self.job, effect: EndpointEffect::EndStream });
            return None;
        }
        let cause = outcome.error.unwrap_or_else(|| outcome.status.to_string());
        Some(FromEndpoint::Failed {
            error: short_error(format!("the command of --from-exec: {cause}")),
            is_denial: outcome.status == Status::Denied,
        })
    }

    fn emit(&self, cx: &mut Context, effect: CommandEffect) {
        cx.emit(Effect::Command { job: self.job, effect });
    }
}
