//! The master's link to a transfer's endpoint: a push's source or a pull's sink, on a host or at a client.

use covey_spec::Endpoint;
use covey_types::{HostId, JobId, Key, MonoTime, format_duration};
use covey_wire::tree::MASTER;
use covey_wire::{Down, ToEndpoint};

use crate::api::{ClientId, Effect};
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::store::JobRecord;

/// A flow's client hears of a step only once that has begun.
const MIN_WAIT_FOR_CLIENT_MS: u64 = 5000;

pub(super) struct EndpointLink {
    job: JobId,
    key: Key,
    /// `None` if the endpoint is a client, or the master itself.
    host: Option<HostId>,
    client: Option<ClientId>,
    /// The agent through which the client has come.
    via: Option<HostId>,
    has_been_in_touch: bool,
    /// When the endpoint was last in touch, or was last shown not to be needed.
    last_seen: MonoTime,
}

impl EndpointLink {
    pub(super) fn new(now: MonoTime, job: JobId, endpoint: &Endpoint) -> Self {
        let &Endpoint { key, host, .. } = endpoint;
        Self { job, key, host, client: None, via: None, has_been_in_touch: false, last_seen: now }
    }

    pub(super) fn key(&self) -> Key {
        self.key
    }

    pub(super) fn host(&self) -> Option<HostId> {
        self.host
    }

    /// The daemon at which the endpoint's routes start.
    pub(super) fn first_hop(&self) -> HostId {
        self.host.or(self.via).unwrap_or(MASTER)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.host.is_none() && self.has_been_in_touch && self.client.is_none()
    }

    pub(super) fn note_in_touch(&mut self) {
        self.has_been_in_touch = true;
    }

    pub(super) fn restart_timeout(&mut self, now: MonoTime) {
        self.last_seen = now;
    }

    /// A repeat of the command must stand by, since two endpoints would keep closing each other's links.
    pub(super) fn attach(&mut self, client: ClientId, via: Option<HostId>) -> Result<(), ApiError> {
        if self.client.is_some() {
            return Err(ApiError::busy(format!("job {} already has its client", self.job)));
        }
        self.client = Some(client);
        self.via = via;
        Ok(())
    }

    pub(super) fn detach(&mut self, client: ClientId) {
        self.client.take_if(|attached| *attached == client);
    }

    /// A message for an endpoint that is away is dropped. The endpoint is told all again when it is back.
    pub(super) fn send(&self, cx: &mut Context, message: ToEndpoint) {
        match (self.host, self.client) {
            (Some(host), _) => cx.send(host, Down::Endpoint { job: self.job, message }),
            (None, Some(client)) => {
                cx.effect(Effect::ToEndpointClient { job: self.job, client, message })
            }
            (None, None) => {}
        }
    }

    /// Says what is wrong if the endpoint, which `role` names, has been away for too long. A host is not
    /// missed while its job `is_held`.
    pub(super) fn check(
        &mut self,
        now: MonoTime,
        hosts: &Hosts,
        job: &JobRecord,
        role: &str,
        is_held: bool,
    ) -> Option<String> {
        let is_there =
            self.host.map_or(self.client.is_some(), |host| is_held || hosts.is_online(host));
        if is_there {
            self.last_seen = now;
            return None;
        }
        let (limit_ms, state) = match self.host {
            Some(_) if !self.has_been_in_touch => {
                (job.timeouts.wait_ms, "is offline, and was not back within")
            }
            // A flow may well have outlived its client.
            None if !self.has_been_in_touch && job.step_of.is_some() => (
                job.timeouts.wait_ms.max(MIN_WAIT_FOR_CLIENT_MS),
                "is at the client that started the flow, which did not serve it within",
            ),
            _ => (job.timeouts.lost_after_ms, "has been out of touch for"),
        };
        (now.ms_since(self.last_seen) > limit_ms).then(|| {
            let name = self.host.map_or(String::new(), |host| format!(" {}", hosts.name(host)));
            format!("the {role}{name} {state} {}", format_duration(limit_ms))
        })
    }
}
