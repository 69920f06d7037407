//! A transfer's own state: its endpoint, a push's swarm, and the targets' progress.

use std::collections::BTreeSet;

use covey_chunking::PayloadDescriptor;
use covey_report::{Event as ReportEvent, Outcome, Reason, Status, TransferProgress, plain_text};
use covey_rollout::{Rollout, StopReason};
use covey_spec::{Pull, Push};
use covey_types::{CipherKey, HostId, JobId, Key, MonoTime};
use covey_wire::{Down, FromEndpoint, Peer, ToEndpoint};

use super::delivery::Delivery;
use super::endpoint::EndpointLink;
use super::progress::{HostProgress, Progress};
use crate::api::{AuditAction, ClientId, Effect, JobUpdate};
use crate::context::{Context, Event, JobEvent};
use crate::error::ApiError;
use crate::hosts::{Hosts, Routes};
use crate::jobs::tails::Tails;
use crate::store::JobRecord;
use crate::swarm::{Swarm, SwarmMessage, SwarmNotice};
use crate::text::host_actor;

const CHECK_EVERY_MS: u64 = 500;

pub(in crate::jobs) struct Transfer {
    job: JobId,
    endpoint: EndpointLink,
    /// `None` for a pull.
    push: Option<PushState>,
    /// The push has no source, and its own swarm stays empty: hosts fetch the artifact in the artifact's.
    is_of_artifact: bool,
    next_check: MonoTime,
    progress: Progress,
    /// The stderr of a push's producer, until that has ended.
    pub(in crate::jobs) stderr: Option<Tails>,
}

struct PushState {
    /// `None` until the source has listed its files.
    payload: Option<PayloadDescriptor>,
    swarm: Swarm,
    /// The targets that have ended `ok`, and go on uploading to the others.
    complete: BTreeSet<HostId>,
    is_stream: bool,
    payload_key: Option<CipherKey>,
    /// Present if the source has a window.
    delivery: Option<Delivery>,
}

/// What a message from the endpoint means for the job.
pub(in crate::jobs) enum EndpointOutcome {
    Nothing,
    /// A push's source has described its payload for the first time.
    Listed(PayloadDescriptor),
    /// A stream has come to its end, and may land once the store shows that the job has not been stopped.
    Produced,
    /// A pull's sink has finished with one host.
    Collected(HostId, Box<Outcome>),
    Failed(StopReason),
}

impl Transfer {
    pub(in crate::jobs) fn push(cx: &Context, job: &JobRecord, push: &Push) -> Self {
        let mut swarm = Swarm::of_push(job.id, job.hosts, push);
        if let Some(payload) = &push.shape {
            swarm.describe(push.from.key, payload);
        }
        let state = PushState {
            payload: push.shape.clone(),
            swarm,
            complete: BTreeSet::new(),
            is_stream: push.is_stream(),
            payload_key: push.payload_key,
            delivery: push.has_window().then(Delivery::default),
        };
        let producer = push.producer.as_ref().filter(|_| job.producer_stderr_bytes.is_none());
        Self {
            is_of_artifact: push.artifact.is_some(),
            stderr: producer.map(|exec| Tails::new(exec.output_budget.tail_bytes)),
            ..Self::new(
                cx,
                job.id,
                EndpointLink::new(cx.now.steady, job.id, &push.from),
                Some(state),
            )
        }
    }

    pub(in crate::jobs) fn pull(cx: &Context, job: &JobRecord, pull: &Pull) -> Self {
        Self::new(cx, job.id, EndpointLink::new(cx.now.steady, job.id, &pull.to), None)
    }

    fn new(cx: &Context, job: JobId, endpoint: EndpointLink, push: Option<PushState>) -> Self {
        Self {
            job,
            endpoint,
            push,
            is_of_artifact: false,
            next_check: cx.now.steady,
            progress: Progress::default(),
            stderr: None,
        }
    }

    /// Takes the results that an earlier leader recorded. That leader may well have met the endpoint.
    pub(in crate::jobs) fn restore(&mut self, results: &[(HostId, Status)]) {
        self.endpoint.note_in_touch();
        if let Some(push) = &mut self.push {
            for &(host, _) in results.iter().filter(|(_, status)| *status == Status::Ok) {
                self.progress.handle_complete(host, push.size_bytes());
                push.complete.extend((!self.is_of_artifact).then_some(host));
            }
        }
    }

    pub(in crate::jobs) fn progress(&self, open_hosts: u32) -> TransferProgress {
        self.progress.summary(open_hosts)
    }

    pub(super) fn tell_endpoint(&self, cx: &mut Context, message: ToEndpoint) {
        self.endpoint.send(cx, message);
    }

    /// A source on a host has the key in its spec, and a client does not.
    pub(super) fn send_payload_key(&self, cx: &mut Context) {
        if let Some(PushState { payload_key, .. }) = self.push {
            self.endpoint.send(cx, ToEndpoint::Begin { payload_key });
        }
    }

    pub(super) fn handle_stored(
        &mut self,
        cx: &mut Context,
        host: HostId,
        pieces: u32,
        open_hosts: u32,
    ) {
        if let Some(delivery) = self.delivery() {
            delivery.handle_stored(host, pieces);
            if delivery.advance(open_hosts) {
                self.repeat_delivered(cx, open_hosts);
            }
        }
    }

    /// Tells a source with a window how much it may let go of. That also grows when a slow host ends.
    pub(super) fn repeat_delivered(&mut self, cx: &mut Context, open_hosts: u32) {
        let Some(delivery) = self.delivery() else { return };
        delivery.advance(open_hosts);
        if let pieces @ 1.. = delivery.delivered() {
            self.endpoint.send(cx, ToEndpoint::Delivered { pieces });
        }
    }

    /// Keeps what a producer has written to stderr, and notes its size in `job`, which the caller must save.
    pub(in crate::jobs) fn close_stderr(&mut self, cx: &mut Context, job: &mut JobRecord) {
        if let Some((mut stderr, host)) = self.stderr.take().zip(job.endpoint) {
            let [_, size_bytes] = stderr.save(cx, job.id, host, Outcome::ok()).output_bytes();
            job.producer_stderr_bytes = Some(size_bytes);
        }
    }

    fn delivery(&mut self) -> Option<&mut Delivery> {
        self.push.as_mut()?.delivery.as_mut()
    }

    pub(in crate::jobs) fn endpoint_key(&self) -> Key {
        self.endpoint.key()
    }

    pub(in crate::jobs) fn is_abandoned(&self) -> bool {
        !self.is_of_artifact && self.endpoint.is_abandoned()
    }

    /// Returns the endpoint's host, and the targets that have the whole payload.
    pub(in crate::jobs) fn serving_hosts(&self) -> impl Iterator<Item = HostId> {
        self.push.iter().flat_map(|push| &push.complete).copied().chain(self.endpoint.host())
    }

    pub(in crate::jobs) fn is_served_by(&self, host: HostId) -> bool {
        self.endpoint.host() == Some(host)
            || self.push.as_ref().is_some_and(|push| push.complete.contains(&host))
    }

    pub(in crate::jobs) fn next_check(&self) -> MonoTime {
        self.next_check
    }

    pub(in crate::jobs) fn expect_endpoint_from(&mut self, now: MonoTime) {
        self.endpoint.restart_timeout(now);
    }

    pub(in crate::jobs) fn attach_client(
        &mut self,
        client: ClientId,
        via: Option<HostId>,
    ) -> Result<(), ApiError> {
        self.endpoint.attach(client, via)
    }

    pub(in crate::jobs) fn detach_client(&mut self, client: ClientId) {
        self.endpoint.detach(client);
    }

    /// Tells an endpoint that has just come all that it should be doing.
    pub(in crate::jobs) fn resend_orders(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        rollout: &Rollout,
    ) {
        self.endpoint.note_in_touch();
        match &mut self.push {
            Some(push) => push.swarm.attach_source(cx, Routes(hosts), self.endpoint.first_hop()),
            None => {
                let granted =
                    Vec::from_iter(rollout.running().filter(|&host| rollout.may_grant(host)));
                self.add_targets(cx, hosts, &granted);
            }
        }
    }

    /// Adds hosts that have been sent their grants to a push's swarm, or tells a pull's sink of them.
    pub(in crate::jobs) fn add_targets(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        targets: &[HostId],
    ) {
        if self.is_of_artifact {
            return;
        }
        if let Some(push) = &mut self.push {
            return push.swarm.join(cx, Routes(hosts), targets, false);
        }
        for &host in targets {
            if let Some(message) = self.collect_order(cx, hosts, host) {
                self.endpoint.send(cx, message);
            }
        }
    }

    /// Lets a host that has the whole payload, and has reconnected, upload again. Returns whether it is one.
    pub(in crate::jobs) fn rejoin_complete(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
    ) -> bool {
        let Some(push) = self.push.as_mut().filter(|push| push.complete.contains(&host)) else {
            return false;
        };
        push.swarm.join(cx, Routes(hosts), &[host], true);
        true
    }

    pub(in crate::jobs) fn handle_result(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        status: Status,
    ) {
        if status == Status::Ok {
            self.progress.handle_complete(host, self.push.as_ref().and_then(PushState::size_bytes));
        }
        self.progress.remove(host);
        if let Some(delivery) = self.delivery() {
            delivery.remove(host);
        }
        match &mut self.push {
            Some(_) if self.is_of_artifact => {}
            Some(push) if status == Status::Ok => {
                push.complete.insert(host);
                push.swarm.join(cx, Routes(hosts), &[host], true);
            }
            Some(push) => push.swarm.leave(cx, Routes(hosts), host),
            None => cx.emit_after_commit(Event::Job(self.job, JobEvent::ReleasePulled(host))),
        }
    }

    pub(in crate::jobs) fn release_pulled(&self, cx: &mut Context, host: HostId) {
        self.endpoint.send(cx, ToEndpoint::Forget { host });
        cx.send(host, Down::Release { job: self.job });
    }

    pub(in crate::jobs) fn handle_progress(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
        done_bytes: u64,
        total_bytes: u64,
    ) {
        let report = match self.push.as_ref().map_or(Some(total_bytes), PushState::size_bytes) {
            Some(total_bytes) => {
                HostProgress { done_bytes: done_bytes.min(total_bytes), total_bytes }
            }
            None => HostProgress { done_bytes, total_bytes: 0 },
        };
        // Hosts that are still gaining from each other have no need of the source.
        if self.progress.handle_report(host, report) {
            self.endpoint.restart_timeout(cx.now.steady);
        }
        let HostProgress { done_bytes, total_bytes } = report;
        let event =
            ReportEvent::Progress { host: hosts.name(host).into(), done_bytes, total_bytes };
        cx.effect(Effect::JobUpdate(self.job, JobUpdate::Progress { host, event: event.into() }));
    }

    pub(in crate::jobs) fn handle_endpoint(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        job: &mut JobRecord,
        message: FromEndpoint,
    ) -> EndpointOutcome {
        let prefix =
            self.endpoint.host().map_or(String::new(), |host| format!("{}: ", hosts.name(host)));
        let code = self.failure_code();
        let failed = |error: &str| {
            EndpointOutcome::Failed(StopReason {
                discard: true,
                ..StopReason::failed(code, format!("{prefix}{error}"))
            })
        };
        match (message, &mut self.push) {
            (FromEndpoint::Ready { shape }, Some(push)) => push
                .take_payload(self.endpoint.key(), job, shape)
                .unwrap_or_else(|error| failed(&error)),
            (FromEndpoint::Produced, Some(push)) if push.is_stream => EndpointOutcome::Produced,
            (
                message @ (FromEndpoint::DownloaderLost { .. } | FromEndpoint::BridgeLost { .. }),
                Some(push),
            ) => {
                push.swarm.handle_source(cx, Routes(hosts), message);
                EndpointOutcome::Nothing
            }
            (FromEndpoint::Failed { error, is_denial }, _) => {
                if let Some(host) = self.endpoint.host().filter(|_| is_denial) {
                    cx.audit_limited(
                        &host_actor(hosts.name(host)),
                        AuditAction::Refusal,
                        Some(self.job),
                        &error,
                    );
                }
                failed(&plain_text(&error))
            }
            (FromEndpoint::Collected { host, outcome }, None) => {
                EndpointOutcome::Collected(host, as_pull_result(*outcome, &prefix).into())
            }
            _ => EndpointOutcome::Nothing,
        }
    }

    /// Mends the swarm, and says why to stop the job if its endpoint has been away for too long.
    pub(in crate::jobs) fn check(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        job: &JobRecord,
        is_held: bool,
    ) -> Option<StopReason> {
        self.next_check = cx.now.steady.plus_ms(CHECK_EVERY_MS);
        self.progress.sample(cx.now.steady);
        if self.is_of_artifact {
            return None;
        }
        if let Some(push) = &mut self.push {
            push.swarm.tick(cx, Routes(hosts));
        }
        let role = if self.push.is_some() { "source" } else { "destination" };
        let error = self.endpoint.check(cx.now.steady, hosts, job, role, is_held)?;
        Some(StopReason::failed(self.failure_code(), error))
    }

    pub(in crate::jobs) fn handle_offline(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        host: HostId,
    ) {
        if let Some(push) = &mut self.push {
            push.swarm.handle_offline(cx, Routes(hosts), host);
        }
    }

    pub(in crate::jobs) fn handle_swarm(
        &mut self,
        cx: &mut Context,
        hosts: &Hosts,
        from: HostId,
        message: SwarmMessage,
    ) {
        if let Some(push) = &mut self.push {
            push.swarm.handle_message(cx, Routes(hosts), from, message);
        }
    }

    pub(in crate::jobs) fn ban_peer(&mut self, cx: &mut Context, hosts: &Hosts, host: HostId) {
        if let Some(push) = &mut self.push {
            push.swarm.ban(cx, Routes(hosts), host);
        }
    }

    pub(in crate::jobs) fn regroup(&mut self, cx: &mut Context, hosts: &Hosts) {
        if let Some(push) = &mut self.push {
            push.swarm.regroup(cx, Routes(hosts));
        }
    }

    /// Passes the swarm's orders on to the source, up to the next host that no pieces can reach.
    pub(in crate::jobs) fn poll_cut_off(
        &mut self,
        cx: &mut Context,
    ) -> Option<(HostId, StopReason)> {
        loop {
            match self.push.as_mut()?.swarm.poll_notice()? {
                SwarmNotice::ForSource(message) => self.endpoint.send(cx, message),
                SwarmNotice::CutOff { host, error } => {
                    let error = format!(
                        "no peer has the pieces, and the source cannot reach this host: {error}"
                    );
                    return Some((host, StopReason::failed(Reason::TransferStalled, error)));
                }
            }
        }
    }

    pub(in crate::jobs) fn close(self, cx: &mut Context, hosts: &Hosts) {
        self.endpoint.send(cx, ToEndpoint::Stop);
        if let Some(push) = self.push {
            push.swarm.close(cx, Routes(hosts));
        }
    }

    pub(super) fn failure_code(&self) -> Reason {
        if self.push.is_some() { Reason::SourceFailed } else { Reason::DestinationFailed }
    }

    /// Returns what tells a pull's sink to collect from a host.
    fn collect_order(&self, cx: &Context, hosts: &Hosts, id: HostId) -> Option<ToEndpoint> {
        let host = hosts.registry.inventory().get(id)?;
        // Without a live route, the host's own address is all there is to try.
        let address = hosts.registry.get(id)?.contact.as_ref()?.address.clone();
        let routed = Routes(hosts).peer(cx, self.endpoint.first_hop(), id);
        let peer =
            routed.unwrap_or_else(|| Peer { id, name: host.name.clone(), address, route: None });
        Some(ToEndpoint::Collect {
            peer,
            ip: host.ips.first()?.to_string(),
            zone: host.zone.clone(),
        })
    }
}

impl PushState {
    /// `None` for a stream, and until the source has listed its files.
    fn size_bytes(&self) -> Option<u64> {
        self.payload.as_ref().filter(|_| !self.is_stream).map(|payload| payload.data_bytes)
    }

    /// The error says why the source cannot be used.
    fn take_payload(
        &mut self,
        source: Key,
        job: &mut JobRecord,
        payload: PayloadDescriptor,
    ) -> Result<EndpointOutcome, String> {
        match &self.payload {
            Some(known) if *known == payload => return Ok(EndpointOutcome::Nothing),
            Some(_) => return Err("the source changed during the push".into()),
            None if payload.is_stream != self.is_stream => {
                return Err("the source does not send what the job asks for".into());
            }
            None => payload.check().map_err(|error| error.to_string())?,
        }
        let listing = payload.listing_hash();
        if let Some(earlier) = job.listing_of.filter(|_| job.listing != Some(listing)) {
            return Err(format!("the source has changed since job {earlier}; push it again"));
        }
        job.listing = Some(listing);
        self.swarm.describe(source, &payload);
        self.payload = Some(payload.clone());
        Ok(EndpointOutcome::Listed(payload))
    }
}

/// Turns what a pull's sink says of a host into that host's result. `sink_prefix` names a sink that is a host.
fn as_pull_result(mut outcome: Outcome, sink_prefix: &str) -> Outcome {
    // Only the host itself can say that it never began.
    if matches!(outcome.status, Status::Denied | Status::Unreachable | Status::Skipped) {
        outcome.status = Status::Failed;
    }
    // The result is under the source's name, but such a fault is on the sink's disk.
    if matches!(outcome.code, Some(Reason::DestinationFailed | Reason::NoSpace))
        && let Some(error) = &mut outcome.error
    {
        error.insert_str(0, sink_prefix);
    }
    outcome.sanitized()
}
