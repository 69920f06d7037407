//! What the master does for a push or a pull: it keeps in touch with the endpoint, which is the source or
//! the sink, and introduces the targets to it or to each other.

mod delivery;
mod endpoint;
mod progress;
mod state;

use covey_report::{OutputChunk, Reason};
use covey_rollout::StopReason;
use covey_spec::Capability;
use covey_types::HostId;
use covey_wire::{Down, FromEndpoint, ToEndpoint};

use self::state::EndpointOutcome;
pub(super) use self::state::Transfer;
use super::common::Common;

use crate::api::{Caller, ClientId};
use crate::context::{Context, JobEvent};
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::store::RateChange;
use crate::swarm::SwarmMessage;

/// A live job that pushes or pulls.
pub(crate) struct TransferJob<'a> {
    pub(super) job: &'a mut Common,
    pub(super) transfer: &'a mut Transfer,
}

impl TransferJob<'_> {
    pub(crate) fn attach_client(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        caller: &Caller,
        client: ClientId,
    ) -> Result<(), ApiError> {
        self.check_is_endpoint(caller)?;
        self.transfer.attach_client(client, caller.via)?;
        self.transfer.send_payload_key(cx);
        self.resend_orders(cx, hosts);
        Ok(())
    }

    pub(crate) fn detach_client(&mut self, client: ClientId) {
        self.transfer.detach_client(client);
    }

    pub(crate) fn handle_endpoint_client(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        caller: &Caller,
        message: FromEndpoint,
    ) -> Result<(), ApiError> {
        self.check_is_endpoint(caller)?;
        self.handle_endpoint(cx, hosts, message);
        Ok(())
    }

    pub(crate) fn handle_endpoint_host(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        message: FromEndpoint,
    ) {
        // A host's message that it is ready would otherwise start a job that has not been approved.
        if !self.job.is_held() && self.job.record.endpoint == Some(host) {
            self.handle_endpoint(cx, hosts, message);
        }
    }

    /// The master is the endpoint, and cannot serve the transfer.
    pub(crate) fn handle_own_failure(&mut self, cx: &mut Context, error: String) {
        self.job.stop(
            cx,
            StopReason { discard: true, ..StopReason::failed(self.transfer.failure_code(), error) },
        );
    }

    pub(crate) fn handle_swarm(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        from: HostId,
        message: SwarmMessage,
    ) {
        self.transfer.handle_swarm(cx, hosts, from, message);
    }

    pub(crate) fn handle_stored(&mut self, cx: &mut Context, host: HostId, pieces: u32) {
        if self.job.rollout.is_running(host) {
            self.transfer.handle_stored(cx, host, pieces, self.job.open_hosts());
        }
    }

    /// Only a push's producer has output while its job runs.
    pub(crate) fn handle_output(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        chunk: OutputChunk,
    ) {
        if let Some(stderr) = &mut self.transfer.stderr
            && self.job.record.endpoint == Some(host)
        {
            stderr.publish(cx, hosts, self.job.record.id, host, chunk);
        }
    }

    /// Fails if a host that takes part would keep its old limit.
    pub(crate) fn check_rate_can_change(&self, hosts: &Hosts) -> Result<(), ApiError> {
        let taking_part = self.sending_hosts().chain(self.job.rollout.waiting());
        match hosts.fold(taking_part.filter(|&host| hosts.lacks(host, Capability::SetRate))) {
            Some(set) => Err(ApiError::conflict(format!(
                "the agents of {set} are too old to change a running transfer's rate; cancel the job, and retry it with --limit-rate"
            ))),
            None => Ok(()),
        }
    }

    /// Returns how many hosts have not ended.
    pub(crate) fn set_rate(&mut self, cx: &mut Context, bytes_per_second: Option<u64>) -> usize {
        self.job.record.rate_change = Some(RateChange { bytes_per_second });
        self.job.save(cx);
        self.send_rate(cx, self.sending_hosts().collect());
        self.transfer.tell_endpoint(cx, ToEndpoint::SetRate { bytes_per_second });
        self.job.open_hosts() as usize
    }

    /// A grant has the rate of the submission, so each host that gets one, or may have missed a change, is told.
    pub(super) fn send_rate(&self, cx: &mut Context, hosts: Vec<HostId>) {
        if let Some(RateChange { bytes_per_second }) = self.job.record.rate_change {
            cx.send_all(hosts, Down::SetRate { job: self.job.record.id, bytes_per_second });
        }
    }

    /// Lets a stream land, unless the job has been stopped.
    pub(super) fn finish_stream(&self, cx: &mut Context) {
        if self.job.record.stop.is_none() {
            self.transfer.tell_endpoint(cx, ToEndpoint::Finish);
        }
    }

    /// Grants the job to the host that is its endpoint, if that host is online.
    pub(super) fn start_endpoint(&mut self, cx: &mut Context, hosts: &Hosts) {
        let Some(host) =
            self.job.record.endpoint.filter(|&host| hosts.is_online(host) && !self.job.is_held())
        else {
            return;
        };
        if let Some(error) = self.job.grants.missing_capability(hosts, host) {
            self.job.stop(
                cx,
                StopReason::failed(Reason::Unsupported, format!("{}: {error}", hosts.name(host))),
            );
            return;
        }
        self.job.send_seals(cx, &[host]);
        self.job.grants.send_to_endpoint(cx, hosts, host);
        self.resend_orders(cx, hosts);
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context, hosts: &Hosts) {
        self.transfer.repeat_delivered(cx, self.job.open_hosts());
        if let Some(reason) = self.transfer.check(cx, hosts, &self.job.record, self.job.is_held()) {
            self.job.stop(cx, reason);
        }
    }

    fn sending_hosts(&self) -> impl Iterator<Item = HostId> {
        self.job.rollout.running().chain(self.transfer.serving_hosts())
    }

    fn resend_orders(&mut self, cx: &mut Context, hosts: &Hosts) {
        if let Some(RateChange { bytes_per_second }) = self.job.record.rate_change {
            self.transfer.tell_endpoint(cx, ToEndpoint::SetRate { bytes_per_second });
        }
        self.transfer.resend_orders(cx, hosts, &self.job.rollout);
    }

    fn check_is_endpoint(&self, caller: &Caller) -> Result<(), ApiError> {
        if caller.key != Some(self.transfer.endpoint_key()) {
            return Err(ApiError::forbidden(format!(
                "this profile is not the source or sink of job {}",
                self.job.record.id
            )));
        }
        Ok(())
    }

    fn handle_endpoint(&mut self, cx: &mut Context, hosts: &Hosts, message: FromEndpoint) {
        match self.transfer.handle_endpoint(cx, hosts, &mut self.job.record, message) {
            EndpointOutcome::Nothing => {}
            EndpointOutcome::Listed(payload) => {
                self.job.grants.add_payload(cx, &self.job.record, payload);
                // The record now has the hash of the listing, which a retry must find under any leader.
                self.job.save(cx);
                self.job.awaits_listing = false;
                self.job.start_if_ready(cx);
            }
            EndpointOutcome::Collected(host, outcome) => self.job.end_host(cx, host, *outcome),
            EndpointOutcome::Produced => {
                self.transfer.close_stderr(cx, &mut self.job.record);
                self.job.save(cx);
                self.job.after_commit(cx, JobEvent::FinishStream);
            }
            EndpointOutcome::Failed(reason) => {
                self.transfer.close_stderr(cx, &mut self.job.record);
                self.job.stop(cx, reason);
            }
        }
    }
}
