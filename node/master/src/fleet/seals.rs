//! A job's sealed password and secrets. The job waits until there is a seal for each of its hosts.

use std::collections::{BTreeSet, HashMap};

use covey_api::{Recipient, Recipients, SealBatch};
use covey_base::steady_ms;
use covey_pki::Sealer;
use covey_report::Status;
use covey_rollout::StopReason;
use covey_spec::{JobSecrets, binding_of};
use covey_types::{HostId, JobId, UnixMs};
use covey_wire::Down;
use serde_bytes::ByteBuf;

use super::{Caller, Failure, Fleet};
use crate::store::{SEALS, SealRecord};

/// How long the submitter has for each batch.
const PATIENCE_MS: u64 = 60_000;
const BATCH_HOSTS: usize = 2000;

pub(super) struct Seals {
    missing: BTreeSet<HostId>,
    /// Each with the key of its batch.
    given: HashMap<HostId, (HostId, ByteBuf)>,
    /// By the batch's first host, as in the store.
    bodies: HashMap<HostId, ByteBuf>,
    /// Absent once they have all come, or never will.
    pub(super) due: Option<UnixMs>,
}

impl Seals {
    pub(super) fn new(hosts: impl Iterator<Item = HostId>) -> Self {
        let (given, bodies) = Default::default();
        Self { missing: hosts.collect(), given, bodies, due: Some(steady_ms() + PATIENCE_MS) }
    }

    pub(super) fn are_awaited(&self) -> bool {
        !self.missing.is_empty()
    }

    pub(super) fn add(&mut self, SealRecord { body, seals }: SealRecord) {
        let Some(&(first, _)) = seals.first() else { return };
        self.bodies.insert(first, body);
        for (host, seal) in seals {
            self.missing.remove(&host);
            self.given.insert(host, (first, seal));
        }
        self.due = self.are_awaited().then(|| steady_ms() + PATIENCE_MS);
    }

    pub(super) fn batches(&self) -> impl Iterator<Item = HostId> {
        self.bodies.keys().copied()
    }
}

impl Fleet {
    /// Takes a batch, if there is one, and gives the hosts for the next. There are none when all is done.
    pub(crate) fn exchange_seals(
        &mut self,
        caller: &Caller,
        id: JobId,
        batch: Option<SealBatch>,
    ) -> Result<Recipients, Failure> {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.record.summary.is_none()) else {
            return Ok(Recipients::default());
        };
        if job.record.user != caller.name() {
            return Err(Failure::Forbidden(format!("only its submitter can seal for job {id}")));
        }
        let Some(seals) = job.seals.as_mut().filter(|it| it.are_awaited()) else {
            return Ok(Recipients::default());
        };
        if let Some(SealBatch { body, seals: given }) = batch {
            if body.0.len() > JobSecrets::MAX_SEALED_BYTES
                || given.iter().any(|it| it.seal.0.len() != Sealer::SEAL_BYTES)
            {
                return Err(Failure::Invalid(
                    "the body is too long, or a seal has the wrong length".into(),
                ));
            }
            let new = given.into_iter().filter(|it| seals.missing.contains(&it.host));
            let record = SealRecord {
                body: body.0.into(),
                seals: new.map(|it| (it.host, it.seal.0.into())).collect(),
            };
            self.staged
                .extend(record.seals.first().map(|&(first, _)| SEALS.put((id, first), &record)));
            seals.add(record);
        }
        // One that has been revoked meanwhile gets a key that no one holds.
        let key =
            |host| self.hosts.get(&host).map_or([0; 32], |it| *it.sealing_key).to_vec().into();
        let hosts = Vec::from_iter(
            seals.missing.iter().take(BATCH_HOSTS).map(|&host| Recipient { host, key: key(host) }),
        );
        let recipients = Recipients { binding: binding_of(&job.spec).to_vec().into(), hosts };
        if recipients.hosts.is_empty() {
            self.let_go(id);
        }
        Ok(recipients)
    }

    /// Call it just before these hosts are sent the job's grant.
    pub(super) fn send_seals(&mut self, job: JobId, hosts: &[HostId]) {
        let Some(seals) = self.jobs.get(&job).and_then(|it| it.seals.as_ref()) else { return };
        let mut batches = HashMap::<_, Vec<_>>::new();
        for (&host, (batch, seal)) in hosts.iter().filter_map(|it| seals.given.get_key_value(it)) {
            self.tree.send(host, Down::Seal { job, seal: seal.clone() });
            batches.entry(batch).or_default().push(host);
        }
        for (batch, hosts) in batches {
            self.tree.send_all(&hosts, &Down::Sealed { job, body: seals.bodies[batch].clone() });
        }
    }

    pub(super) fn check_seals(&mut self, now: UnixMs, id: JobId) {
        let seals = self.jobs.get_mut(&id).and_then(|job| job.seals.as_mut());
        if seals.and_then(|it| it.due.take_if(|due| *due <= now)).is_some() {
            let error = "its submitter never sent its password or secrets".into();
            self.halt(id, StopReason { status: Status::Failed, error, discard: false });
        }
    }
}
