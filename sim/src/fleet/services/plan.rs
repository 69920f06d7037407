//! What is deployed, and when.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use covey_api_types::DeployRequest;
use covey_master_core::store::{MemoryStore, ReadTables, VERSIONS, VersionOutcome, WORKLOADS};
use covey_workload::{Kind, Priority};

/// Each task has the number of its version in this variable, and one that crashes also has the next.
pub(super) const RELEASE: &str = "RELEASE";
pub(super) const CRASHES: &str = "CRASHES";

#[derive(Clone, Debug)]
pub struct ServicePlan {
    /// What each host offers.
    pub host_millicpus: u64,
    /// Each with its time, counted from the moment at which requests may begin. The last of each name must not crash.
    pub deploys: Vec<(Duration, Service)>,
    pub batches: Vec<(Duration, Batch)>,
    /// The admin's, in the band `batch`. A batch that it refuses is deployed again later.
    pub batch_quota_millicpus: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub name: String,
    pub count: u32,
    pub millicpus: u64,
    pub priority: Priority,
    pub is_exclusive: bool,
    pub runs_for: Duration,
    /// Each try of this index fails.
    pub failing_index: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    /// Without one, it is a system workload.
    pub count: Option<u32>,
    pub millicpus: u64,
    pub is_exclusive: bool,
    pub batch: u32,
    pub release: u32,
    /// Its tasks are healthy for a moment, and then exit.
    pub crashes: bool,
}

#[derive(Default)]
pub(in crate::fleet) struct Deployer {
    /// The places in the plan of the deploys that a leader has confirmed.
    confirmed: BTreeSet<usize>,
}

impl ServicePlan {
    /// A service that often has no room for one more instance, an exclusive one, and a system workload.
    pub(in crate::fleet) fn random(rng: &mut fastrand::Rng, hosts: u32, span: Duration) -> Self {
        let small = Service {
            name: "node".into(),
            count: None,
            millicpus: 100,
            is_exclusive: false,
            batch: rng.u32(1..=4),
            release: 1,
            crashes: false,
        };
        let web = Service {
            name: "web".into(),
            count: Some(rng.u32(hosts..=2 * hosts).max(rng.u32(..4) / 3 * 2 * hosts)),
            millicpus: 1000,
            ..small.clone()
        };
        let db = Service { name: "db".into(), count: Some(2), is_exclusive: true, ..small.clone() };
        let mut deploys = Vec::new();
        for first in [web, db, small] {
            let mut moments = Vec::from_iter((0..3).map(|_| span.mul_f64(rng.f64())));
            moments.sort_unstable();
            deploys.push((Duration::ZERO, first.clone()));
            deploys.extend((2..).zip(moments).map(|(release, at)| {
                (at, Service { release, crashes: release < 4 && rng.bool(), ..first.clone() })
            }));
        }
        // Each fits what the services leave of any host.
        let bands =
            [Priority::Batch, Priority::Batch, Priority::BestEffort].into_iter().enumerate();
        let batches = Vec::from_iter(bands.map(|(number, priority)| {
            let batch = Batch {
                name: format!("batch{number}"),
                count: rng.u32(1..=3 * hosts),
                millicpus: rng.u64(1..=5) * 100,
                priority,
                is_exclusive: rng.bool(),
                runs_for: Duration::from_millis(rng.u64(..15_000)),
                failing_index: (rng.u8(..3) == 0).then_some(0),
            };
            (span.mul_f64(rng.f64()).min(span * u32::from(rng.bool())), batch)
        }));
        let in_band = batches.iter().filter(|(_, it)| it.priority == Priority::Batch);
        let batch_quota_millicpus = in_band.map(|(_, it)| u64::from(it.count) * it.millicpus).max();
        Self { host_millicpus: 2900, deploys, batches, batch_quota_millicpus }
    }

    /// The place in the plan of the last deploy of each name that is due.
    fn latest(&self, elapsed: Duration) -> BTreeMap<&str, usize> {
        self.deploys
            .iter()
            .enumerate()
            .filter(|(_, (at, _))| *at <= elapsed)
            .map(|(place, (_, service))| (service.name.as_str(), place))
            .collect()
    }

    pub(super) fn batch_named(&self, name: &str) -> Option<&Batch> {
        self.batches.iter().map(|(_, batch)| batch).find(|it| it.name == name)
    }

    pub(super) fn last_versions(&self) -> impl Iterator<Item = &Service> {
        self.latest(Duration::MAX).into_values().map(|place| &self.deploys[place].1)
    }
}

impl Service {
    fn request(&self) -> DeployRequest {
        let Self { name, count, millicpus, is_exclusive, batch, release, crashes } = self;
        let size = count.map_or("kind = 'system'".into(), |count| format!("count = {count}"));
        let crashes = if *crashes { format!("env.{CRASHES} = 1") } else { String::new() };
        let file = format!(
            "name = '{name}'\n{size}\nhosts = '*'\nexclusive = {is_exclusive}\nlost_after = '20s'\n\
             [task.main]\ncommand = 'serve'\ncpus = {}\nports = ['http']\nenv.{RELEASE} = {release}\n{crashes}\n\
             [update]\nbatch = {batch}\nhealthy_for = '2s'\nwithin = '1m'",
            *millicpus as f64 / 1000.0
        );
        DeployRequest { file, ..DeployRequest::default() }
    }
}

impl Batch {
    fn request(&self) -> DeployRequest {
        let Self { name, count, millicpus, priority, is_exclusive, .. } = self;
        let file = format!(
            "name = '{name}'\nkind = 'batch'\ncount = {count}\npriority = '{priority}'\nhosts = '*'\nexclusive = {is_exclusive}\n\
             lost_after = '20s'\n[task.main]\ncommand = 'work'\ncpus = {}\nenv.{RELEASE} = 1",
            *millicpus as f64 / 1000.0
        );
        DeployRequest { file, ..DeployRequest::default() }
    }
}

impl Deployer {
    /// Returns each deploy that is due, with its place in the plan. A sound version that faults have rolled back is deployed again.
    pub(in crate::fleet) fn due(
        &self,
        plan: &ServicePlan,
        elapsed: Duration,
        committed: &MemoryStore,
    ) -> Vec<(usize, DeployRequest)> {
        let settled = settled_releases(committed);
        let is_due = |&place: &usize| {
            let Service { name, release, crashes, .. } = &plan.deploys[place].1;
            !self.confirmed.contains(&place)
                || (!crashes && settled.get(name).is_some_and(|it| it.0 != *release))
        };
        let batches = (plan.deploys.len()..)
            .zip(&plan.batches)
            .filter(|(place, (at, _))| *at <= elapsed && !self.confirmed.contains(place));
        let batches = batches.map(|(place, (_, batch))| (place, batch.request()));
        plan.latest(elapsed)
            .into_values()
            .filter(is_due)
            .map(|place| (place, plan.deploys[place].1.request()))
            .chain(batches)
            .collect()
    }

    pub(in crate::fleet) fn confirm(&mut self, place: usize) {
        self.confirmed.insert(place);
    }
}

/// The release of each workload that has no update under way, and whether that has become healthy.
pub(super) fn settled_releases(committed: &MemoryStore) -> BTreeMap<String, (u32, bool)> {
    let settled = committed.all(WORKLOADS).flatten().filter(|it| it.update.is_none());
    let release_of = |record: covey_master_core::store::WorkloadRecord| {
        let version = committed
            .get(VERSIONS, (record.id, record.current))
            .ok()?
            .filter(|it| it.spec.kind != Kind::Batch)?;
        let release =
            version.spec.instance.tasks.values().next()?.env.get(RELEASE)?.parse().ok()?;
        Some((record.name, (release, version.outcome == VersionOutcome::Healthy)))
    };
    settled.filter_map(release_of).collect()
}
