//! What only a command has: its output on the way up, and its script and stdin on the way down.

mod inputs;

use covey_api_types::InputState;
use covey_report::{OutputChunk, Reason};
use covey_rollout::StopReason;
use covey_spec::Exec;
use covey_types::HostId;
use covey_wire::{InputEnd, InputRequest};

use self::inputs::JobInputs;
pub(super) use self::inputs::refuse_given_up;
use super::common::Common;
use super::tails::Tails;
use crate::api::OpenInput;
use crate::context::Context;
use crate::hosts::Hosts;
use crate::store::JobRecord;

pub(super) struct ExecState {
    pub(super) tails: Tails,
    pub(super) inputs: JobInputs,
}

impl ExecState {
    pub(super) fn new(cx: &Context, job: &JobRecord, exec: &Exec) -> Self {
        Self {
            tails: Tails::new(exec.output_budget.tail_bytes),
            inputs: JobInputs::new(cx, job, exec),
        }
    }

    pub(super) fn input_state(&self, job: &JobRecord) -> InputState {
        self.inputs.open_bytes().map_or_else(|| closed_input(job), InputState::open)
    }
}

/// The state of a job's stdin once its client can send no more.
pub(crate) fn closed_input(job: &JobRecord) -> InputState {
    InputState::closed(job.input_bytes, job.input_end.as_ref())
}

/// A live job that runs a command.
pub(crate) struct ExecJob<'a> {
    pub(super) job: &'a mut Common,
    pub(super) exec: &'a mut ExecState,
}

impl ExecJob<'_> {
    pub(crate) fn handle_output(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        chunk: OutputChunk,
    ) {
        if self.job.hear_from(cx, host) {
            self.exec.tails.publish(cx, hosts, self.job.record.id, host, chunk);
        }
    }

    pub(crate) fn note_waiting_for_client(&mut self, cx: &Context, host: HostId, is_waiting: bool) {
        self.exec.tails.note_waiting_for_client(host, is_waiting.then_some(cx.now.steady));
    }

    /// The client that gives the job its stdin is still there. Returns the input, if it is open.
    pub(crate) fn touch_input(&mut self, cx: &Context) -> Option<OpenInput> {
        let open = self.exec.inputs.touch(cx.now.steady)?;
        Some(OpenInput {
            requested: open.requested.filter(|_| !self.job.record.awaits_approval()),
            ..open
        })
    }

    /// Returns `None` if the input has grown past `offset`, so that these bytes must first be compared with it.
    pub(crate) fn append_input(
        &mut self,
        cx: &mut Context,
        offset: u64,
        bytes: &[u8],
        end: Option<InputEnd>,
    ) -> Option<InputState> {
        match self.exec.inputs.open_bytes() {
            Some(held) if offset < held => return None,
            Some(held) if offset > held => {
                self.cut_input(cx, format!("the master lacks the bytes from {held} to {offset}"))
            }
            _ => self.exec.inputs.append(cx, &mut self.job.record, bytes, end),
        }
        Some(self.exec.input_state(&self.job.record))
    }

    /// No more of the input will come, and the job's tasks never see it end.
    pub(crate) fn cut_input(&mut self, cx: &mut Context, reason: String) {
        let record = &mut self.job.record;
        self.exec.inputs.append(cx, record, &[], Some(InputEnd::Cut(reason)));
        // A pipe that never gave a byte may be one that ssh or a CI system left open.
        if let Some(InputEnd::Cut(reason)) = &record.input_end
            && record.input_bytes > 0
            && record.awaits_approval()
        {
            let error = format!("its input was cut short before it was approved: {reason}");
            self.job.stop(cx, StopReason::failed(Reason::InputCut, error));
        }
    }

    pub(super) fn handle_input_request(
        &mut self,
        cx: &mut Context,
        host: HostId,
        request: InputRequest,
    ) {
        if self.job.rollout.is_running(host) {
            self.exec.inputs.serve(cx, &self.job.record, host, request);
        } else {
            refuse_given_up(cx, self.job.record.id, host, request);
        }
    }

    pub(super) fn handle_input_stored(&mut self, cx: &mut Context, size_bytes: u64) {
        for (host, request) in self.exec.inputs.handle_stored(size_bytes) {
            self.handle_input_request(cx, host, request);
        }
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context) {
        if let Some(reason) = self.exec.inputs.overdue(cx.now.steady) {
            self.cut_input(cx, reason);
        }
    }
}
