//! Artifacts and one sync, on every host. The cores are real, and stores and destinations are modelled.
//!
//! | Module | Models |
//! |---|---|
//! | `stores` | Each daemon's copies and fetches. No bytes move: a fetch ends once it has an uploader, and any store has a copy |
//! | `publisher` | The admin who names the keepers, puts each version, moves the tag, and resumes failed hosts |

mod publisher;
mod stores;

use std::collections::BTreeMap;
use std::time::Duration;

use covey_agent_core::{Input, PushEffect, PushEvent};
use covey_master_core::store::{ARTIFACT_NAMES, ARTIFACTS, MemoryStore, ReadTables, StoreId};
use covey_report::{Outcome, Reason};
use covey_spec::ArtifactId;
use covey_swarm::Time;
use covey_types::{HostId, JobId};

pub(super) use self::publisher::Publisher;
pub(super) use self::stores::{MASTERS_STORE, Stores};
use super::invariant::{Invariant, Violation};
use super::work::Command;

/// The tag of the sync's command, which no other command has.
const COMMAND_TAG: u32 = 1000;
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(700);

#[derive(Clone, Debug)]
pub struct ReleasePlan {
    /// The hosts from 1 up to this number are the keepers.
    pub keepers: u32,
    /// When the tag moves, counted from the moment at which requests may begin, and to which version.
    pub moves: Vec<(Duration, u64)>,
    /// The size of the sync's waves, if it has any.
    pub batch: Option<u32>,
    /// When a keeper loses each of its copies of which another keeper has one too.
    pub losses: Vec<(Duration, HostId)>,
}

#[derive(Default)]
pub(super) struct Releases {
    pub(super) stores: Stores,
    pub(super) publisher: Publisher,
    destinations: BTreeMap<HostId, Destination>,
    /// The pushes that wait for their artifact, each with whether it is only a prefetch.
    installs: BTreeMap<(HostId, JobId), (ArtifactId, bool)>,
    /// The versions that the committed tag has named, in their order.
    tagged: Vec<u64>,
}

#[derive(Default)]
struct Destination {
    version: Option<u64>,
    /// Where in the tag's history that version is.
    position: usize,
    /// As a real host does, this one lets no push undo a later one.
    last_job: Option<JobId>,
    /// The files have changed since the command last began.
    awaits_command: bool,
}

impl ReleasePlan {
    pub(super) fn random(rng: &mut fastrand::Rng, hosts: u32, span: Duration) -> Self {
        let keepers = hosts.min(3);
        let moments = |rng: &mut fastrand::Rng, count| {
            let mut moments = Vec::from_iter((0..count).map(|_| span.mul_f64(rng.f64())));
            moments.sort_unstable();
            moments
        };
        Self {
            moves: moments(rng, 4).into_iter().map(|at| (at, rng.u64(1..=3))).collect(),
            losses: moments(rng, 2)
                .into_iter()
                .map(|at| (at, HostId(rng.u32(1..=keepers))))
                .collect(),
            batch: rng.bool().then(|| rng.u32(1..=4)),
            keepers,
        }
    }

    pub(super) fn command() -> Command {
        Command { tag: COMMAND_TAG, hosts: 0..0, takes: Duration::from_secs(1), fails_percent: 0 }
    }
}

impl Releases {
    /// Returns the answer, for an effect that has one at once.
    pub(super) fn carry_out(
        &mut self,
        host: HostId,
        job: JobId,
        effect: PushEffect,
    ) -> Option<PushEvent> {
        match effect {
            PushEffect::Start(prepared) => {
                let artifact = prepared.operation.artifact.expect("only artifacts are pushed");
                self.installs.insert((host, job), (artifact.id, artifact.is_prefetch));
                self.stores.want(StoreId::Host(host), artifact.id);
                None
            }
            PushEffect::ReadProgress => Some(PushEvent::Progress { done_bytes: 0 }),
            PushEffect::Cancel { .. } | PushEffect::Stop => self
                .installs
                .remove(&(host, job))
                .map(|_| PushEvent::Finished(Outcome::cancelled().into())),
            PushEffect::AddUploaders { .. } | PushEffect::BanPeer(_) | PushEffect::SetRate(_) => {
                None
            }
        }
    }

    pub(super) fn handle_agent_started(&mut self, host: HostId) {
        self.installs.retain(|&(other, _), _| other != host);
        self.stores.restart(StoreId::Host(host));
    }

    pub(super) fn note_run(&mut self, host: HostId, tag: u32) {
        if tag == COMMAND_TAG {
            self.destinations.entry(host).or_default().awaits_command = false;
        }
    }

    pub(super) fn note_commit(&mut self, committed: &MemoryStore) {
        let name = committed.all(ARTIFACT_NAMES).flatten().next();
        let version = name.and_then(|it| it.tags.into_values().next()?.parse().ok());
        self.tagged.extend(version.filter(|version| self.tagged.last() != Some(version)));
    }

    /// Ends the fetches and the installs that can end, and returns what their agents hear of it.
    pub(super) fn advance(
        &mut self,
        committed: &MemoryStore,
        now: Time,
    ) -> Result<Vec<(HostId, Input)>, Violation> {
        self.stores.advance();
        let mut inputs = Vec::new();
        for ((host, job), (id, is_prefetch)) in std::mem::take(&mut self.installs) {
            let outcome = if self.stores.is_fetching(StoreId::Host(host), id) {
                self.installs.insert((host, job), (id, is_prefetch));
                continue;
            } else if !self.stores.holds(StoreId::Host(host), id) {
                Outcome::failed("the fetch was refused").with_code(Reason::SourceFailed)
            } else if is_prefetch {
                Outcome::ok()
            } else {
                self.install(
                    host,
                    job,
                    committed
                        .get(ARTIFACTS, id)
                        .ok()
                        .flatten()
                        .and_then(|it| it.version.parse().ok()),
                )?
            };
            inputs.push((host, Input::Push { job, event: PushEvent::Finished(outcome.into()) }));
        }
        self.stores.evict(now, self.publisher.put_under_way());
        match committed.all(ARTIFACTS).flatten().find(|it| self.stores.count_kept(it.id()) == 0) {
            Some(lost) => Err(Violation {
                invariant: Invariant::ArtifactIsKept,
                evidence: format!("no keeper has version {}", lost.version),
            }),
            None => Ok(inputs),
        }
    }

    /// Says what has yet to happen, if anything.
    pub(super) fn unfinished(
        &self,
        plan: &ReleasePlan,
        committed: &MemoryStore,
        mut hosts: impl Iterator<Item = HostId>,
    ) -> Option<String> {
        let version = plan.moves.last().map(|&(_, version)| version);
        if !self.publisher.has_finished(plan) {
            return Some("the tag has yet to move".into());
        }
        if let Some(short) = committed
            .all(ARTIFACTS)
            .flatten()
            .find(|it| self.stores.count_kept(it.id()) < plan.keepers.min(2) as usize)
        {
            return Some(format!("version {} lacks a copy", short.version));
        }
        let is_current = |host: &HostId| {
            self.destinations
                .get(host)
                .is_some_and(|it| it.version == version && !it.awaits_command)
        };
        hosts
            .find(|host| !is_current(host))
            .map(|host| format!("m{host} has not come to version {version:?}, and run the command"))
    }

    fn install(
        &mut self,
        host: HostId,
        job: JobId,
        version: Option<u64>,
    ) -> Result<Outcome, Violation> {
        let destination = self.destinations.entry(host).or_default();
        if destination.last_job > Some(job) {
            return Ok(Outcome::failed("a later push has landed").with_code(Reason::Superseded));
        }
        let Some(position) =
            (destination.position..self.tagged.len()).find(|&at| Some(self.tagged[at]) == version)
        else {
            let evidence = format!(
                "m{host} went from {:?} to {version:?}, and the tag has named {:?}",
                destination.version, self.tagged
            );
            return Err(Violation { invariant: Invariant::VersionWasAskedFor, evidence });
        };
        let changed = destination.version != version;
        *destination = Destination {
            version,
            position,
            last_job: Some(job),
            awaits_command: destination.awaits_command || changed,
        };
        Ok(Outcome { changed: Some(changed), ..Outcome::ok() })
    }
}
