//! A job's sealed password and secrets. The job waits until its submitter has sealed them to each host.

use std::collections::{BTreeMap, BTreeSet};

use covey_api_types::{Recipient, Recipients, SealBatch};
use covey_spec::{JobSecrets, binding_of};
use covey_types::{HostId, JobId, MonoTime};
use covey_wire::Down;
use serde_bytes::ByteBuf;

use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::Hosts;
use crate::store::{SEALS, SealRecord};

/// How long the submitter has for each batch.
const BATCH_TIMEOUT_MS: u64 = 60_000;
const BATCH_HOSTS: usize = 2000;

pub(super) struct Seals {
    missing: BTreeSet<HostId>,
    given: BTreeMap<HostId, HostSeal>,
    /// The encrypted secrets of each batch. As in the store, a batch is named by its first host.
    bodies: BTreeMap<HostId, ByteBuf>,
    /// `None` once the seals have all come, or never will.
    deadline: Option<MonoTime>,
}

struct HostSeal {
    batch: HostId,
    seal: ByteBuf,
}

impl Seals {
    pub(super) fn new(now: MonoTime, recipients: impl Iterator<Item = HostId>) -> Self {
        Self {
            missing: recipients.collect(),
            given: BTreeMap::new(),
            bodies: BTreeMap::new(),
            deadline: Some(now.plus_ms(BATCH_TIMEOUT_MS)),
        }
    }

    pub(super) fn are_awaited(&self) -> bool {
        !self.missing.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<MonoTime> {
        self.deadline
    }

    /// Returns true, once, when the submitter has taken too long.
    pub(super) fn give_up_if_overdue(&mut self, now: MonoTime) -> bool {
        self.deadline.take_if(|deadline| *deadline <= now).is_some()
    }

    /// Stores the seals of a batch that are still missing.
    pub(super) fn store(
        &mut self,
        cx: &mut Context,
        job: JobId,
        batch: SealBatch,
    ) -> Result<(), ApiError> {
        if batch.body.0.len() > JobSecrets::MAX_SEALED_BYTES {
            return Err(ApiError::invalid("the body is too long"));
        }
        let new = batch.seals.into_iter().filter(|it| self.missing.contains(&it.host));
        let record = SealRecord {
            body: batch.body.0.into(),
            seals: new.map(|it| (it.host, it.seal.0.into())).collect(),
        };
        if let Some(&(first, _)) = record.seals.first() {
            cx.stage(SEALS.put((job, first), &record));
        }
        self.add(cx.now.steady, record);
        Ok(())
    }

    pub(super) fn add(&mut self, now: MonoTime, SealRecord { body, seals }: SealRecord) {
        let Some(&(batch, _)) = seals.first() else { return };
        self.bodies.insert(batch, body);
        for (host, seal) in seals {
            self.missing.remove(&host);
            self.given.insert(host, HostSeal { batch, seal });
        }
        self.deadline = self.are_awaited().then(|| now.plus_ms(BATCH_TIMEOUT_MS));
    }

    pub(super) fn next_recipients(&self, hosts: &Hosts, spec: &[u8]) -> Recipients {
        let recipient = |&host: &HostId| {
            // A host that has been revoked meanwhile gets a key that no one holds.
            let key = hosts.registry.get(host).map_or([0; 32], |record| *record.sealing_key);
            Recipient { host, key: key.to_vec().into() }
        };
        Recipients {
            binding: binding_of(spec).to_vec().into(),
            hosts: self.missing.iter().take(BATCH_HOSTS).map(recipient).collect(),
        }
    }

    /// Call it just before these hosts are sent the job's grant.
    pub(super) fn send(&self, cx: &mut Context, job: JobId, targets: &[HostId]) {
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for (&host, given) in targets.iter().filter_map(|host| self.given.get_key_value(host)) {
            cx.send(host, Down::Seal { job, seal: given.seal.clone() });
            batches.entry(given.batch).or_default().push(host);
        }
        for (batch, hosts) in batches {
            cx.send_all(hosts, Down::Sealed { job, body: self.bodies[&batch].clone() });
        }
    }

    pub(super) fn delete(&self, cx: &mut Context, job: JobId) {
        cx.stage_all(self.bodies.keys().map(|&batch| SEALS.delete((job, batch))));
    }
}
