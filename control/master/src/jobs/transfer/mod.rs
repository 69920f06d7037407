//! What the master does for a push or a pull: it keeps in touch with the endpoint, which is the source or
//! the sink, and introduces the targets to it or to each other.

mod endpoint;
mod state;

use covey_report::Reason;
use covey_rollout::StopReason;
use covey_types::HostId;
use covey_wire::FromEndpoint;

use self::state::EndpointOutcome;
pub(super) use self::state::Transfer;
use super::common::Common;
use super::swarm::SwarmMessage;
use crate::api::{Caller, ClientId};
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Hosts;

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
        self.transfer.resend_orders(cx, hosts, &self.job.rollout);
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
        self.job.grants.send_to_endpoint(cx, host);
        self.transfer.resend_orders(cx, hosts, &self.job.rollout);
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context, hosts: &Hosts) {
        if let Some(reason) = self.transfer.check(cx, hosts, &self.job.record, self.job.is_held()) {
            self.job.stop(cx, reason);
        }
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
            EndpointOutcome::Failed(reason) => _ = self.job.stop(cx, reason),
        }
    }
}
