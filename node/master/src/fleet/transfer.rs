//! What the master does for a push or a pull: it keeps in touch with the job's [`Endpoint`], which is the
//! client or a host, and follows the targets' progress.

use std::collections::{BTreeSet, HashMap};

use covey_base::frame;
use covey_chunking::PayloadDescriptor;
use covey_report::{Event, Status, plain_text};
use covey_rollout::StopReason;
use covey_spec::{Endpoint, JobSpec, Operation};
use covey_types::{HostId, JobId, UnixMs, format_duration};
use covey_wire::tree::MASTER;
use covey_wire::{Down, FromEndpoint, GRANT_PURPOSE, Grant, Peer, ToEndpoint};
use tokio::sync::mpsc;

use super::jobs::{Job, News};
use super::{Caller, Failure, Fleet, steady_ms};
use crate::store::{Plan, UNFINISHED};

const END_CHECK_MS: u64 = 500;
/// It hears of a step only once that has begun.
const LEAST_WAIT_FOR_CLIENT_MS: u64 = 5000;
/// A client this far behind is cut off, and hears it all again when it attaches.
const MAX_QUEUED: usize = 2048;

pub(super) struct Transfer {
    end: Endpoint,
    pub(super) is_pull: bool,
    /// A push's, once its source has given it.
    shape: Option<PayloadDescriptor>,
    client: Option<mpsc::Sender<ToEndpoint>>,
    /// The agent that the client has come in by.
    via: Option<HostId>,
    /// Whether the end has ever been in touch.
    met: bool,
    /// When the end was last in touch or a host last gained, and when to look again.
    seen: UnixMs,
    pub(super) check_at: UnixMs,
    pub(super) complete: BTreeSet<HostId>,
    done_bytes: HashMap<HostId, u64>,
}

impl Transfer {
    /// `None` for a job of another kind.
    pub(super) fn of(task: &Operation, met: bool) -> Option<Self> {
        let (end, shape, is_pull) = match task {
            Operation::Push(push) => (push.from.clone(), push.shape.clone(), false),
            Operation::Pull(pull) => (pull.to.clone(), None, true),
            _ => return None,
        };
        let (now, complete, done_bytes) = (steady_ms(), BTreeSet::new(), HashMap::new());
        Some(Self {
            end,
            is_pull,
            shape,
            client: None,
            via: None,
            met,
            seen: now,
            check_at: now,
            complete,
            done_bytes,
        })
    }

    pub(super) fn awaits_shape(&self) -> bool {
        !self.is_pull && self.shape.is_none()
    }

    pub(super) fn has_end_at(&self, host: HostId) -> bool {
        self.end.host == Some(host)
    }

    pub(super) fn endpoint_host(&self) -> Option<HostId> {
        self.end.host
    }

    /// The job has been let go, so its end is due from now.
    pub(super) fn start_waiting(&mut self) {
        self.seen = steady_ms();
    }

    fn routes_start_at(&self) -> HostId {
        self.end.host.or(self.via).unwrap_or(MASTER)
    }

    fn has_client(&self) -> bool {
        self.client.as_ref().is_some_and(|client| !client.is_closed())
    }
}

impl Fleet {
    /// What the client is to do as the job's end. It counts as in touch while it reads this.
    pub(crate) fn attach_client(
        &mut self,
        id: JobId,
        caller: &Caller,
    ) -> Result<mpsc::Receiver<ToEndpoint>, Failure> {
        let transfer = self.transfer_of(id, caller)?;
        // A repeat of the command stands by. Two ends would keep closing each other's links.
        if transfer.has_client() {
            return Err(Failure::Busy(format!("job {id} already has its client")));
        }
        let (sender, orders) = mpsc::channel(MAX_QUEUED);
        (transfer.client, transfer.via) = (Some(sender), caller.via);
        self.brief_end(id);
        Ok(orders)
    }

    pub(crate) fn hear_client(
        &mut self,
        id: JobId,
        caller: &Caller,
        news: FromEndpoint,
    ) -> Result<(), Failure> {
        self.transfer_of(id, caller).map(drop).map(|()| self.hear_end(id, news))
    }

    pub(super) fn hear_host(&mut self, id: JobId, host: HostId, news: FromEndpoint) {
        // Its word that it is ready would otherwise start a job that has not been approved.
        let is_asked = self.jobs.get(&id).is_some_and(|job| !job.is_held());
        if is_asked && self.transfer(id).is_some_and(|transfer| transfer.has_end_at(host)) {
            self.hear_end(id, news);
        }
    }

    /// Grants the job to the host that is its end, if it has one and that is online.
    pub(super) fn summon_end(&mut self, id: JobId) {
        let job = self.jobs.get(&id).filter(|job| !job.is_held());
        let Some(Job { transfer: Some(transfer), spec, .. }) = job else { return };
        if let Some(host) = transfer.end.host.filter(|&host| self.tree.is_online(host)) {
            let grant = self.identity.sign(
                GRANT_PURPOSE,
                &Grant::new(covey_base::wall_time(), self.cluster_meta.epoch, spec, &[host]),
            );
            let serve = Down::StartEndpoint { job: id, spec: spec.clone(), grant: grant.into() };
            self.send_seals(id, &[host]);
            self.tree.send(host, serve);
            self.brief_end(id);
        }
    }

    pub(super) fn order_end(&mut self, id: JobId, order: ToEndpoint) {
        let Some(transfer) = self.transfer(id) else { return };
        match transfer.end.host {
            Some(host) => self.tree.send(host, Down::Endpoint { job: id, message: order }),
            None => _ = transfer.client.take_if(|client| client.try_send(order).is_err()),
        }
    }

    /// Tells a pull's sink of hosts that have been granted the job.
    pub(super) fn admit_to_pull(&mut self, id: JobId, hosts: &[HostId]) {
        for &host in hosts {
            let (Some(known), Some(peer)) = (self.inventory.get(host), self.peer_for_end(id, host))
            else {
                continue;
            };
            let Some(ip) = known.ips.first() else { continue };
            self.order_end(
                id,
                ToEndpoint::Collect { peer, ip: ip.to_string(), zone: known.zone.clone() },
            );
        }
    }

    pub(crate) fn hear_own_bridge(&mut self, id: JobId, news: FromEndpoint) {
        self.tree.hear_uploader(id, Some(MASTER), news);
    }

    /// Without a live route, the host's own address is all there is to try.
    fn peer_for_end(&self, job: JobId, id: HostId) -> Option<Peer> {
        let (transfer, host) = (self.jobs.get(&job)?.transfer.as_ref()?, self.hosts.get(&id)?);
        let (name, address) = (host.name.clone(), host.contact.as_ref()?.address.clone());
        let routed = self.tree.peer(transfer.routes_start_at(), id);
        routed.or(Some(Peer { id, name, address, route: None }))
    }

    /// Stops the earlier runs of this command whose client has died, to free their staging on `hosts`.
    pub(super) fn take_over(&mut self, command: blake3::Hash, new: JobId, hosts: &[HostId]) {
        let is_orphan = |it: &Transfer| it.end.host.is_none() && it.met && !it.has_client();
        let same = |job: &Job| {
            *job.record.command == *command.as_bytes()
                && job.transfer.as_ref().is_some_and(is_orphan)
                && hosts.iter().any(|&host| job.rollout.is_running(host))
        };
        for id in Vec::from_iter(self.jobs.iter().filter(|(_, job)| same(job)).map(|(&id, _)| id)) {
            self.halt(id, failure(format!("its client died, and job {new} has taken over"), false));
        }
    }

    pub(super) fn handle_progress(
        &mut self,
        id: JobId,
        host: HostId,
        done_bytes: u64,
        total_bytes: u64,
    ) {
        let name = self.host_name(host).to_owned();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.rollout.is_running(host)) else {
            return;
        };
        job.rollout.handle_heard(steady_ms(), host);
        if let Some(transfer) = &mut job.transfer {
            // Hosts that are still gaining from each other have no need of the source.
            if transfer.done_bytes.insert(host, done_bytes).unwrap_or(0) < done_bytes {
                transfer.seen = steady_ms();
            }
            let total_bytes = transfer.shape.as_ref().map_or(total_bytes, |shape| shape.data_bytes);
            let event = Event::Progress {
                host: name,
                done_bytes: done_bytes.min(total_bytes),
                total_bytes,
            };
            _ = job.news.send(News::Progress { host, event });
        }
    }

    pub(super) fn handle_cut_off(&mut self, job: JobId, host: HostId, error: &str) {
        let halt = failure(
            format!("no peer has the pieces, and the source cannot reach this host: {error}"),
            false,
        );
        self.drive(job, |rollout| rollout.handle_stop_host(steady_ms(), host, halt));
    }

    pub(super) fn watch_end(&mut self, now: UnixMs, id: JobId) {
        let is_unasked = self.jobs.get(&id).is_some_and(Job::is_held);
        let Some(Job { transfer: Some(transfer), record, .. }) = self.jobs.get_mut(&id) else {
            return;
        };
        transfer.check_at = now + END_CHECK_MS;
        let (host, what) =
            (transfer.end.host, if transfer.is_pull { "destination" } else { "source" });
        // A flow may well have outlived its client.
        let never_came = (host.is_some() || record.step_of.is_some()) && !transfer.met;
        let limit_ms = match (never_came, host) {
            (true, None) => record.patience.wait_ms.max(LEAST_WAIT_FOR_CLIENT_MS),
            (true, Some(_)) => record.patience.wait_ms,
            (false, _) => record.patience.lost_after_ms,
        };
        if host.map_or(transfer.has_client(), |host| is_unasked || self.tree.is_online(host)) {
            transfer.seen = now;
        } else if now > transfer.seen + limit_ms {
            let name = host.map_or(String::new(), |host| format!(" {}", self.host_name(host)));
            let state = if never_came && host.is_none() {
                "is at the client that started the flow, which did not serve it within"
            } else if never_came {
                "is offline, and was not back within"
            } else {
                "has been out of touch for"
            };
            self.halt(
                id,
                failure(format!("the {what}{name} {state} {}", format_duration(limit_ms)), false),
            );
        }
    }

    /// Tells an end that has just come all that it should be doing.
    fn brief_end(&mut self, id: JobId) {
        let Some(Job { transfer: Some(transfer), rollout, .. }) = self.jobs.get_mut(&id) else {
            return;
        };
        transfer.met = true;
        if transfer.is_pull {
            let hosts = Vec::from_iter(rollout.running().filter(|&host| rollout.may_grant(host)));
            self.admit_to_pull(id, &hosts);
        } else {
            self.tree.attach_source(id, transfer.routes_start_at());
        }
    }

    fn hear_end(&mut self, id: JobId, news: FromEndpoint) {
        let Some(&mut Transfer { is_pull, end: Endpoint { host: at, .. }, .. }) = self.transfer(id)
        else {
            return;
        };
        let name = at.map_or(String::new(), |host| format!("{}: ", self.host_name(host)));
        let failed = match news {
            FromEndpoint::Ready { shape } if !is_pull => {
                self.handle_shape(id, shape).err().map(|error| format!("{error:#}"))
            }
            FromEndpoint::DownloaderLost { .. } | FromEndpoint::BridgeLost { .. } => {
                self.tree.hear_uploader(id, None, news);
                None
            }
            FromEndpoint::Failed { error, is_denial } => {
                if let Some(host) = at.filter(|_| is_denial) {
                    self.note_denial(host, id, &error);
                }
                Some(plain_text(&error))
            }
            FromEndpoint::Collected { host, mut outcome } if is_pull => {
                // Only the host itself can say that it never began.
                if matches!(outcome.status, Status::Denied | Status::Unreachable | Status::Skipped)
                {
                    outcome.status = Status::Failed;
                }
                // The result is under the source's name, but this fault is on the sink's disk.
                if let Some(error) =
                    outcome.error.as_mut().filter(|it| it.starts_with("cannot write"))
                {
                    error.insert_str(0, &name);
                }
                self.drive(id, |rollout| {
                    rollout.handle_result(steady_ms(), host, outcome.sanitized())
                });
                None
            }
            FromEndpoint::Ready { .. } | FromEndpoint::Collected { .. } | FromEndpoint::Alive => {
                None
            }
        };
        failed.map(|error| self.halt(id, failure(name + &error, true)));
    }

    /// The targets' grants will name the job with the shape in it.
    fn handle_shape(&mut self, id: JobId, shape: PayloadDescriptor) -> anyhow::Result<()> {
        let Some(Job { transfer: Some(transfer), spec, record, .. }) = self.jobs.get_mut(&id)
        else {
            return Ok(());
        };
        if let Some(known) = &transfer.shape {
            anyhow::ensure!(*known == shape, "the source changed during the push");
            return Ok(());
        }
        shape.check()?;
        let listing = shape.listing_hash();
        if let Some(old) = record.listing_of.filter(|_| record.listing != Some(listing)) {
            anyhow::bail!("the source has changed since job {old}; push it again");
        }
        record.listing = Some(listing);
        self.tree.describe_swarm(id, transfer.end.key, &shape);
        let mut decoded: JobSpec = frame::decode(spec)?;
        if let (Operation::Push(push), Some(plan)) =
            (&mut decoded.operation, self.state.get(UNFINISHED, id)?)
        {
            (push.shape, transfer.shape) = (Some(shape.clone()), Some(shape));
            *spec = decoded.encode().into();
            if self.jobs[&id].record.summary.is_none() {
                self.staged
                    .push(UNFINISHED.put(id, &Plan { spec: self.jobs[&id].spec.clone(), ..plan }));
            }
        }
        if self.jobs[&id].is_ready() {
            self.drive(id, |rollout| rollout.handle_ready(steady_ms()));
        }
        Ok(())
    }

    fn transfer(&mut self, id: JobId) -> Option<&mut Transfer> {
        self.jobs.get_mut(&id)?.transfer.as_mut()
    }

    fn transfer_of(&mut self, id: JobId, caller: &Caller) -> Result<&mut Transfer, Failure> {
        match self.transfer(id) {
            Some(transfer) if caller.key.is_some_and(|key| key.0 == *transfer.end.key) => {
                Ok(transfer)
            }
            Some(_) => Err(Failure::Forbidden(format!(
                "this profile is not the source or sink of job {id}"
            ))),
            None => Err(Failure::NotFound(format!("job {id} is not a running transfer"))),
        }
    }
}

fn failure(error: String, discard: bool) -> StopReason {
    StopReason { status: Status::Failed, error, discard }
}
