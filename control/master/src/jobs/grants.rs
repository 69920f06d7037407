//! A job's signed grants, and the record of when each wave of hosts was first granted.

use std::collections::{BTreeMap, BTreeSet};

use covey_chunking::PayloadDescriptor;
use covey_rollout::Rollout;
use covey_spec::{Capabilities, Capability, JobSpec, Operation, SecretString};
use covey_types::{CipherKey, HostId, JobId, MonoTime, Timestamp, cbor};
use covey_wire::tree::MASTER;
use covey_wire::{Down, Grant, encrypt_start};
use serde_bytes::ByteBuf;

use crate::access::committed_values;
use crate::config::Statement;
use crate::context::Context;
use crate::hosts::Hosts;
use crate::store::{JobRecord, ReadTables, UNFINISHED_JOBS, UnfinishedJob, WAVES, Wave};

/// However short the wait for offline hosts, a grant has this long to arrive.
const DELIVERY_MS: u64 = 3000;
/// A host that starts this long after the submission may have run so many other jobs that it would take
/// this one for a job that it has forgotten. Its grant therefore says when it was first granted.
const LATE_START_MS: u64 = 1000;

pub(super) struct Grants {
    job: JobId,
    /// The very bytes that grants name by their hash.
    spec: ByteBuf,
    requires: Capabilities,
    /// The names of those that its hosts get.
    stored_secrets: BTreeSet<String>,
    /// Encrypts the job's starts. Each leader draws its own. A ping has nothing to hide, and no key.
    content_key: Option<CipherKey>,
    /// The stored time of each wave, by the steady time that the rollout has for it. A repeated grant must
    /// give the same time, even if the wall clock has been set since.
    wave_times: BTreeMap<MonoTime, Timestamp>,
}

impl Grants {
    pub(super) fn new(cx: &mut Context, spec: &JobSpec, encoded: ByteBuf) -> Self {
        Self {
            job: spec.id,
            spec: encoded,
            requires: spec.requires.clone(),
            stored_secrets: match &spec.operation {
                Operation::Exec(exec) => exec.stored_secrets.clone(),
                _ => BTreeSet::new(),
            },
            content_key: (spec.operation != Operation::Ping).then(|| cx.random_key()),
            wave_times: BTreeMap::new(),
        }
    }

    pub(super) fn spec(&self) -> &[u8] {
        &self.spec
    }

    /// Takes the waves that an earlier leader started. Returns each of their hosts with its start.
    pub(super) fn restore(&mut self, cx: &Context, waves: Vec<Wave>) -> Vec<(HostId, MonoTime)> {
        let mut started = Vec::new();
        for Wave { started_at, hosts } in waves {
            let steady = cx.now.to_steady(started_at).min(cx.now.steady);
            self.note_wave(steady, started_at);
            started.extend(hosts.into_iter().map(|host| (host, steady)));
        }
        started
    }

    /// Records that these hosts may start now. Their grants may go once that is durable.
    pub(super) fn store_wave(&mut self, cx: &mut Context, hosts: &[HostId]) {
        self.note_wave(cx.now.steady, cx.now.wall);
        cx.stage(
            WAVES.put(
                (self.job, hosts[0]),
                &Wave { started_at: cx.now.wall, hosts: hosts.to_vec() },
            ),
        );
    }

    /// Says what an online host lacks for this job, if anything. An agent that is too old to know the
    /// requirement would otherwise ignore it.
    pub(super) fn missing_capability(&self, hosts: &Hosts, host: HostId) -> Option<String> {
        if self.requires.is_empty() {
            return None;
        }
        let name = self.requires.first_missing_from(&hosts.network.session(host)?.capabilities)?;
        Some(format!(
            "its agent lacks the capability `{name}`, which this job needs; upgrade the agent"
        ))
    }

    /// `targets` were all started together.
    pub(super) fn send(
        &self,
        cx: &mut Context,
        hosts: &Hosts,
        record: &JobRecord,
        rollout: &Rollout,
        targets: &[HostId],
    ) {
        if targets == [MASTER] {
            return cx.send(
                MASTER,
                Down::Start {
                    job: self.job,
                    spec: self.spec.clone(),
                    grant: ByteBuf::new(),
                    by_ms: None,
                },
            );
        }
        let secrets = committed_values(&*cx.store, &record.user, &self.stored_secrets);
        let soonest = cx.now.steady.plus_ms(DELIVERY_MS);
        let start_by = |host| rollout.start_by(host).map(|by| by.max(soonest).as_ms());
        for together in targets.chunks(Grant::MAX_HOSTS) {
            let first_granted_at =
                rollout.started_at(together[0]).and_then(|at| self.late_start(record, at));
            let grant = Grant::new(cx.now.wall, cx.epoch, &self.spec, together)
                .with_first_granted_at(first_granted_at)
                .asking_for_encryption();
            let grant = cx.signer.sign(Statement::Grant(&grant));
            for alike in together.chunk_by(|&one, &other| start_by(one) == start_by(other)) {
                let start = Down::Start {
                    job: self.job,
                    spec: self.spec.clone(),
                    grant: grant.clone(),
                    by_ms: start_by(alike[0]),
                };
                self.send_start(cx, hosts, alike, start, &secrets);
            }
        }
    }

    pub(super) fn send_to_endpoint(&self, cx: &mut Context, hosts: &Hosts, host: HostId) {
        let grant = Grant::new(cx.now.wall, cx.epoch, &self.spec, &[host]).asking_for_encryption();
        let grant = cx.signer.sign(Statement::Grant(&grant));
        let start = Down::StartEndpoint { job: self.job, spec: self.spec.clone(), grant };
        self.send_start(cx, hosts, &[host], start, &BTreeMap::new());
    }

    fn send_start(
        &self,
        cx: &mut Context,
        hosts: &Hosts,
        targets: &[HostId],
        start: Down,
        secrets: &BTreeMap<String, SecretString>,
    ) {
        let Some(key) = self.content_key else { return cx.send_all(targets.to_vec(), start) };
        let online = targets.iter().filter(|&&host| hosts.is_online(host));
        let (too_old, others): (Vec<_>, Vec<_>) =
            online.partition(|&&host| hosts.lacks(host, Capability::Encryption));
        for &host in &others {
            let labels = hosts.registry.get(host).map(|it| it.labels.clone()).unwrap_or_default();
            cx.send(
                host,
                Down::ContentKey { job: self.job, key, labels, secrets: secrets.clone() },
            );
        }
        cx.send_all(others, encrypt_start(&key, self.job, &start));
        cx.send_all(too_old, start);
    }

    /// A push's source has described its payload. The targets' grants name a spec that has it.
    pub(super) fn add_payload(
        &mut self,
        cx: &mut Context,
        record: &JobRecord,
        payload: PayloadDescriptor,
    ) {
        let Some(mut spec) = cbor::decode::<JobSpec>(&self.spec) else { return };
        if let Operation::Push(push) = &mut spec.operation {
            push.shape = Some(payload);
        }
        self.spec = spec.encode().into();
        if !record.has_ended()
            && let Ok(Some(unfinished)) = cx.store.get(UNFINISHED_JOBS, self.job)
        {
            cx.stage(
                UNFINISHED_JOBS
                    .put(self.job, &UnfinishedJob { spec: self.spec.clone(), ..unfinished }),
            );
        }
    }

    /// If two waves have one steady time, the earlier stored time is safe for both.
    fn note_wave(&mut self, steady: MonoTime, stored: Timestamp) {
        self.wave_times
            .entry(steady)
            .and_modify(|known| *known = stored.min(*known))
            .or_insert(stored);
    }

    /// When a wave was first granted, if that was well after the submission. A restored master cannot know
    /// this, since the lost one may have granted it too.
    fn late_start(&self, record: &JobRecord, started: MonoTime) -> Option<Timestamp> {
        let &stored = self.wave_times.get(&started)?;
        let is_late = stored.as_ms().abs_diff(record.created_at.as_ms()) > LATE_START_MS;
        (is_late && !record.is_inherited).then_some(stored)
    }
}
