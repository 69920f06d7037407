//! Running jobs: carries out what each one's [`Rollout`] decides.

use std::collections::{BTreeSet, HashMap};

use anyhow::Context;
use covey_api::SourceNews;
use covey_dispatch::{Action, Halt, Rollout};
use covey_job::wire::{Down, Peer};
use covey_job::{
    Event, GRANT_PURPOSE, Grant, HostId, HostResult, JobId, JobSpec, Key, Outcome, Status, Summary,
    Task, UnixMs, format_duration,
};
use covey_link::{frame, unix_ms};
use tokio::sync::{broadcast, mpsc, watch};

use super::{Caller, Failure, Fleet, steady_ms};
use crate::store::{JOBS, JobRecord, LOST, Lost, RESULTS, ResultRecord, UNFINISHED, WAVES, Wave};

const SOURCE_CHECK_MS: u64 = 500;
/// After a master's restart, an agent may wait this long before it tries to connect.
const RECONNECT_MS: u64 = 10_000;

pub(super) struct Job {
    record: JobRecord,
    rollout: Rollout,
    counts: Summary,
    /// Changes when more results are durable, and closes when the summary is.
    recorded: watch::Sender<()>,
    progress: broadcast::Sender<Event>,
    payload: Option<Payload>,
}

struct Payload {
    size_bytes: u64,
    source_key: Key,
    /// When the source was last attached or a host last gained, and when to look again.
    source_seen: UnixMs,
    check_at: UnixMs,
    complete: BTreeSet<HostId>,
    done_bytes: HashMap<HostId, u64>,
}

/// A way to follow a running job. Results are read from the store; progress may be missed.
pub(crate) struct Watch {
    pub(crate) recorded: watch::Receiver<()>,
    pub(crate) progress: broadcast::Receiver<Event>,
}

impl Fleet {
    pub(super) fn load_jobs(&mut self) -> anyhow::Result<()> {
        let (state, now) = (self.state.clone(), steady_ms());
        self.last_job =
            state.down_from(JOBS, JobId(u64::MAX)).next().transpose()?.map(|job| job.id);
        for targets in state.all(UNFINISHED) {
            let (id, mut open) =
                targets.map(|targets| (targets.job, BTreeSet::from_iter(targets.hosts)))?;
            let record =
                state.get(JOBS, id)?.with_context(|| format!("the store lacks job {id}"))?;
            let spec: JobSpec = frame::decode(&record.spec)?;
            let results = state.rows_of(RESULTS, id, 0).collect::<anyhow::Result<Vec<_>>>()?;
            results.iter().for_each(|ended| _ = open.remove(&ended.id));

            let job = self.add_job(record.created_ms, record, &spec.task, open);
            results.iter().for_each(|ended| job.count(ended.id, ended.result.outcome.status));
            for wave in state.rows_of(WAVES, id, HostId(0)) {
                let Wave { started_ms, hosts } = wave?;
                hosts.into_iter().for_each(|host| {
                    job.rollout.restore_started(now + RECONNECT_MS, host, started_ms)
                });
            }
            job.record.halt.clone().into_iter().for_each(|halt| job.rollout.handle_halt(halt));
            self.drive(id, |_| ());
        }
        Ok(())
    }

    pub(super) fn start_job(&mut self, record: JobRecord, task: &Task, hosts: &[HostId]) {
        let (id, created_ms) = (record.id, steady_ms());
        self.add_job(created_ms, record, task, hosts.iter().copied());
        let online =
            Vec::from_iter(hosts.iter().copied().filter(|&host| self.zone.is_online(host)));
        self.drive(id, |rollout| rollout.handle_online(created_ms, online));
    }

    /// `None` for a job that has ended, or never was.
    pub(crate) fn watch(&self, id: JobId) -> Option<Watch> {
        let job = self.jobs.get(&id)?;
        Some(Watch { recorded: job.recorded.subscribe(), progress: job.progress.subscribe() })
    }

    /// Says how many hosts it held back.
    pub(crate) fn hold(&mut self, id: JobId) -> usize {
        self.drive(id, Rollout::handle_hold).unwrap_or(0)
    }

    /// Says how many hosts had not ended.
    pub(crate) fn halt(&mut self, id: JobId, halt: Halt) -> usize {
        let Some(job) = self.jobs.get_mut(&id) else { return 0 };
        let open = job.record.hosts - job.counts.total();
        if job.record.halt.is_none() && open > 0 {
            job.record.halt = Some(halt.clone());
            self.staged.push(JOBS.put(id, &job.record));
            self.drive(id, |rollout| rollout.handle_halt(halt));
        }
        open as usize
    }

    /// The hosts that the source should feed, as the tracker names them. It ends with the job.
    pub(crate) fn attach_source(
        &mut self,
        id: JobId,
        caller: &Caller,
    ) -> Result<mpsc::Receiver<Peer>, Failure> {
        self.check_source(id, caller)?;
        // A repeat of the command stands by. Two sources would keep closing each other's links.
        if self.zone.has_source(id) {
            return Err(Failure::Busy(format!("job {id} already has its source")));
        }
        let (sender, takers) = mpsc::channel(256);
        self.zone.attach_source(id, sender);
        Ok(takers)
    }

    pub(crate) fn hear_source(
        &mut self,
        id: JobId,
        caller: &Caller,
        news: SourceNews,
    ) -> Result<(), Failure> {
        self.check_source(id, caller)?;
        match news {
            SourceNews::TakerLost { host, error } => {
                self.zone.taker_lost(id, host, covey_job::plain_text(&error))
            }
            SourceNews::Failed { error } => {
                _ = self.halt(id, failure(covey_job::plain_text(&error)))
            }
        }
        Ok(())
    }

    /// A host has connected, and is running or feeding the `live` jobs.
    pub(super) fn handle_online(&mut self, host: HostId, live: &[JobId]) {
        for &job in live {
            match self.jobs.get(&job) {
                Some(known) if known.rollout.is_running(host) => {}
                Some(Job { payload: Some(payload), .. }) if payload.complete.contains(&host) => {
                    self.zone.join_swarm(job, &[host], true);
                }
                _ => self.zone.send(host, Down::Release { job }),
            }
        }
        for job in Vec::from_iter(self.jobs.keys().copied()) {
            self.drive(job, |rollout| rollout.handle_online(steady_ms(), [host]));
        }
    }

    pub(super) fn handle_progress(&mut self, id: JobId, host: HostId, done_bytes: u64) {
        let name = self.host_name(host).to_owned();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.rollout.is_running(host)) else {
            return;
        };
        job.rollout.handle_heard(steady_ms(), host);
        if let Some(payload) = &mut job.payload {
            // Hosts that are still gaining from each other have no need of the source.
            if payload.done_bytes.insert(host, done_bytes).unwrap_or(0) < done_bytes {
                payload.source_seen = steady_ms();
            }
            let total_bytes = payload.size_bytes;
            _ = job.progress.send(Event::Progress {
                host: name,
                done_bytes: done_bytes.min(total_bytes),
                total_bytes,
            });
        }
    }

    pub(super) fn handle_result(&mut self, job: JobId, host: HostId, outcome: Outcome) {
        let outcome = outcome.made_plain();
        if self.jobs.get(&job).is_some_and(|job| job.rollout.is_running(host)) {
            self.drive(job, |rollout| rollout.handle_result(steady_ms(), host, outcome));
            return self.acknowledge(job, host);
        }
        // The record that it was lost may itself still be on its way to the store.
        self.after_commit(move |fleet| match fleet.state.get(LOST, (job, host)) {
            Ok(Some(Lost { started_ms, late: None })) => {
                let late =
                    Some(fleet.result_of(host, outcome, steady_ms().saturating_sub(started_ms)));
                fleet.staged.push(LOST.put((job, host), &Lost { started_ms, late }));
                fleet.acknowledge(job, host);
            }
            Ok(_) => fleet.acknowledge(job, host),
            Err(error) => tracing::error!(%job, "cannot record a late result: {error:#}"),
        });
    }

    pub(super) fn handle_cut_off(&mut self, job: JobId, host: HostId, error: &str) {
        let halt = failure(format!(
            "no peer has the pieces, and the source cannot reach this host: {error}"
        ));
        self.drive(job, |rollout| rollout.handle_halt_host(host, halt));
    }

    pub(super) fn next_deadline(&self) -> Option<UnixMs> {
        self.jobs.values().filter_map(Job::deadline).min()
    }

    pub(super) fn handle_deadlines(&mut self) {
        let now = steady_ms();
        let due = self.jobs.iter().filter(|(_, job)| job.deadline().is_some_and(|due| due <= now));
        for id in Vec::from_iter(due.map(|(&id, _)| id)) {
            self.drive(id, |rollout| rollout.handle_timeout(now));
            let Some(Job { payload: Some(payload), record, .. }) = self.jobs.get_mut(&id) else {
                continue;
            };
            payload.check_at = now + SOURCE_CHECK_MS;
            if self.zone.has_source(id) {
                payload.source_seen = now;
            } else if now > payload.source_seen + record.patience.lost_after_ms {
                let limit = format_duration(record.patience.lost_after_ms);
                self.halt(id, failure(format!("the source has been out of touch for {limit}")));
            }
        }
    }

    fn add_job(
        &mut self,
        created_ms: UnixMs,
        record: JobRecord,
        task: &Task,
        open: impl IntoIterator<Item = HostId>,
    ) -> &mut Job {
        let (id, now) = (record.id, steady_ms());
        let payload = match task {
            Task::Push(push) => Some(Payload {
                size_bytes: push.layout.size_bytes(),
                source_key: push.source_key,
                source_seen: now,
                check_at: now,
                complete: BTreeSet::new(),
                done_bytes: HashMap::new(),
            }),
            Task::Ping | Task::Unknown => None,
        };
        payload.iter().for_each(|_| self.zone.open_swarm(id));
        let progress_slots = payload.as_ref().map_or(1, |_| (2 * record.hosts as usize).min(8192));
        self.jobs.entry(id).or_insert(Job {
            rollout: Rollout::new(created_ms, record.patience, open),
            record,
            counts: Summary::default(),
            recorded: watch::Sender::new(()),
            progress: broadcast::Sender::new(progress_slots),
            payload,
        })
    }

    /// Tells a job's rollout something, and carries out what follows.
    fn drive<T>(&mut self, id: JobId, tell: impl FnOnce(&mut Rollout) -> T) -> Option<T> {
        let rollout = &mut self.jobs.get_mut(&id)?.rollout;
        let answer = tell(rollout);
        for action in Vec::from_iter(std::iter::from_fn(|| rollout.poll_action())) {
            match action {
                Action::Start(hosts) => {
                    let wave = Wave { started_ms: steady_ms(), hosts };
                    self.staged.push(WAVES.put((id, wave.hosts[0]), &wave));
                    self.after_commit(move |fleet| fleet.send_grants(id, wave.hosts));
                }
                Action::Resend(host) => {
                    self.after_commit(move |fleet| fleet.send_grants(id, vec![host]))
                }
                Action::Cancel(host) => {
                    self.after_commit(move |fleet| fleet.zone.send(host, Down::Cancel { job: id }))
                }
                Action::End { host, outcome, took_ms } => {
                    self.record_result(id, host, outcome, took_ms)
                }
            }
        }
        Some(answer)
    }

    fn send_grants(&mut self, id: JobId, mut hosts: Vec<HostId>) {
        let Some(job) = self.jobs.get(&id) else { return };
        hosts.retain(|&host| job.rollout.may_grant(host));
        let spec = &job.record.spec;
        for hosts in hosts.chunks(Grant::MAX_HOSTS) {
            let grant =
                self.identity.sign(GRANT_PURPOSE, &Grant::new(unix_ms(), self.epoch, spec, hosts));
            for &host in hosts {
                self.zone.send(
                    host,
                    Down::Start { job: id, spec: spec.clone(), grant: grant.clone().into() },
                );
            }
        }
        self.zone.join_swarm(id, &hosts, false);
    }

    fn record_result(&mut self, id: JobId, host: HostId, outcome: Outcome, took_ms: u64) {
        let (status, result) = (outcome.status, self.result_of(host, outcome, took_ms));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.staged.push(RESULTS.put((id, job.counts.total()), &ResultRecord { id: host, result }));
        job.count(host, status);
        let over = job.counts.total() == job.record.hosts;
        if over {
            job.record.summary = Some(job.counts);
            self.staged.extend([JOBS.put(id, &job.record), UNFINISHED.delete(id)]);
            tracing::info!(job = %id, "ended: {}", job.counts);
        }
        match status {
            Status::Ok => self.zone.join_swarm(id, &[host], true),
            _ => self.zone.leave_swarm(id, host),
        }
        if status == Status::Lost {
            let started_ms = steady_ms().saturating_sub(took_ms);
            self.staged.push(LOST.put((id, host), &Lost { started_ms, late: None }));
            self.zone.send(host, Down::Release { job: id });
        }
        self.after_commit(move |fleet| {
            fleet.jobs.get(&id).inspect(|job| job.recorded.send_replace(()));
            if over {
                fleet.jobs.remove(&id);
                fleet.zone.close_swarm(id);
            }
        });
    }

    fn acknowledge(&mut self, job: JobId, host: HostId) {
        self.after_commit(move |fleet| fleet.zone.send(host, Down::Recorded { job }));
    }

    fn result_of(&self, host: HostId, outcome: Outcome, took_ms: u64) -> HostResult {
        HostResult { host: self.host_name(host).into(), outcome, seconds: took_ms as f64 / 1000.0 }
    }

    fn check_source(&self, id: JobId, caller: &Caller) -> Result<(), Failure> {
        match self.jobs.get(&id).and_then(|job| job.payload.as_ref()) {
            Some(payload) if *payload.source_key == caller.key.0 => Ok(()),
            Some(_) => {
                Err(Failure::Forbidden(format!("another profile is the source of job {id}")))
            }
            None => Err(Failure::NotFound(format!("job {id} is not a running push"))),
        }
    }
}

impl Job {
    fn count(&mut self, host: HostId, status: Status) {
        self.counts.add(status);
        if let Some(payload) = self.payload.as_mut().filter(|_| status == Status::Ok) {
            payload.complete.insert(host);
        }
    }

    fn deadline(&self) -> Option<UnixMs> {
        let hosts = self.rollout.poll_timeout()?;
        Some(self.payload.as_ref().map_or(hosts, |payload| hosts.min(payload.check_at)))
    }
}

fn failure(error: String) -> Halt {
    Halt { status: Status::Failed, error }
}
