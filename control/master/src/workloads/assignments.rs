//! Tells hosts what they are to run, renews their leases, and sends the endpoints to those that serve DNS.
//!
//! Each message is made from the state as it is staged, and is sent once that is durable. A deposed leader can
//! commit nothing, and so renews no lease.

use std::collections::{BTreeMap, BTreeSet};

use covey_scheduler::Room;
use covey_spec::Capability;
use covey_types::{HostId, MonoTime};
use covey_wire::{
    Assigned, Assignment, Generation, NameChange, NameChanges, Report, Revision, ToWorkloads,
};
use covey_workload::RevisionId;

use super::WorkloadView;
use super::instances::{self, Instances, News, Shape};
use crate::context::{Context, Event, Timer};
use crate::store::{ASSIGNMENT_LEAD, AssignmentLead, ReadTables, StoreError, WorkloadId};

/// An assignment that its host has not confirmed by then is sent again.
const RESEND_MS: u64 = 5000;
/// Requests for leases that come within this time share a commit.
const GATHER_LEASES_MS: u64 = 20;

type Outbox = Vec<(Vec<HostId>, ToWorkloads)>;

pub(super) struct Assignments {
    lead: AssignmentLead,
    /// How many generations this lead has made. The lead is stored with the first.
    generations: u64,
    links: BTreeMap<HostId, Link>,
    /// The hosts that have yet to confirm their assignments, each with when that was made.
    unconfirmed: BTreeMap<HostId, MonoTime>,
    lease_requests: BTreeMap<HostId, u64>,
    name_watchers: BTreeSet<HostId>,
    new_watchers: BTreeSet<HostId>,
}

/// What has passed on an online host's present link.
#[derive(Default)]
struct Link {
    last_report: u64,
    generation: Option<Generation>,
    /// Those that its last assignment named.
    revisions: BTreeSet<RevisionId>,
}

impl Assignments {
    /// `longest_lease_ms` is that of any version that the store has.
    pub(super) fn load(cx: &Context, longest_lease_ms: u64) -> Result<Self, StoreError> {
        let last = cx
            .store
            .get(ASSIGNMENT_LEAD, ())?
            .unwrap_or(AssignmentLead { epoch: cx.epoch, ..AssignmentLead::default() });
        let no_leases_until = if last.epoch == cx.epoch {
            last.no_leases_until
        } else {
            cx.now.wall.plus_ms(longest_lease_ms)
        };
        Ok(Self {
            lead: AssignmentLead { epoch: cx.epoch, number: last.number + 1, no_leases_until },
            generations: 0,
            links: BTreeMap::new(),
            unconfirmed: BTreeMap::new(),
            lease_requests: BTreeMap::new(),
            name_watchers: BTreeSet::new(),
            new_watchers: BTreeSet::new(),
        })
    }

    pub(super) fn handle_offline(&mut self, host: HostId) {
        self.links.remove(&host);
        self.unconfirmed.remove(&host);
        self.lease_requests.remove(&host);
        self.name_watchers.remove(&host);
        self.new_watchers.remove(&host);
    }

    /// Returns false for a report that is replayed.
    pub(super) fn admit_report(
        &mut self,
        view: WorkloadView,
        host: HostId,
        report: &Report,
    ) -> bool {
        let is_of_this_link =
            view.hosts.network.session(host).is_some_and(|it| it.incarnation == report.incarnation);
        let link = self.links.entry(host).or_default();
        if !is_of_this_link || report.number <= link.last_report {
            return false;
        }
        link.last_report = report.number;
        if link.generation.is_some_and(|sent| sent <= report.generation) {
            self.unconfirmed.remove(&host);
        }
        true
    }

    /// Has this revision sent again to each host, with its next assignment.
    pub(super) fn resend(&mut self, revision: RevisionId) {
        self.links.values_mut().for_each(|link| _ = link.revisions.remove(&revision));
    }

    pub(super) fn has_assigned(&self, host: HostId) -> bool {
        self.links.get(&host).is_some_and(|link| link.generation.is_some())
    }

    pub(super) fn request_lease(&mut self, cx: &mut Context, host: HostId, request: u64) {
        if cx.now.wall >= self.lead.no_leases_until {
            self.lease_requests.insert(host, request);
            cx.wake_within(Timer::Assignments, GATHER_LEASES_MS);
        }
    }

    pub(super) fn watch_names(&mut self, cx: &mut Context, host: HostId) {
        if !self.name_watchers.contains(&host) {
            self.new_watchers.insert(host);
            cx.wake_within(Timer::Assignments, 0);
        }
    }

    /// `count_of` gives a workload's count.
    pub(super) fn flush(
        &mut self,
        cx: &mut Context,
        view: WorkloadView,
        instances: &mut Instances,
        count_of: impl Fn(WorkloadId) -> u32,
    ) {
        let News { mut hosts, names } = std::mem::take(&mut instances.news);
        let now = cx.now.steady;
        for (host, _) in
            self.unconfirmed.extract_if(.., |_, made_at| now >= made_at.plus_ms(RESEND_MS))
        {
            self.links.entry(host).or_default().revisions.clear();
            hosts.insert(host);
        }
        hosts.retain(|&host| {
            view.hosts.is_online(host) && !view.hosts.lacks(host, Capability::Workloads)
        });
        let mut outbox = Outbox::new();
        for host in hosts {
            let generation = self.next_generation(cx);
            let shapes =
                BTreeMap::from_iter(instances.on(host).map(|it| (it.shape.revision, &it.shape)));
            let link = self.links.entry(host).or_default();
            let new = shapes.values().filter(|it| !link.revisions.contains(&it.revision));
            outbox.extend(
                new.map(|shape| (vec![host], ToWorkloads::Revision(revision_of(view, shape)))),
            );
            (link.generation, link.revisions) = (Some(generation), shapes.into_keys().collect());
            let assigned = instances.on(host).map(|it| &it.record);
            let assigned = assigned.map(|it| Assigned {
                id: it.id,
                revision: it.revision,
                index: it.index,
                count: count_of(it.workload),
                goal: it.goal,
                preemption: it.preemption,
            });
            let ip =
                instances::ip_of(view.hosts, host).map(|ip| ip.to_string()).unwrap_or_default();
            outbox.push((
                vec![host],
                ToWorkloads::Assign(Assignment { generation, ip, instances: assigned.collect() }),
            ));
            self.unconfirmed.entry(host).or_insert(now);
        }
        for (host, request) in std::mem::take(&mut self.lease_requests) {
            if let Some(generation) = self.links.get(&host).and_then(|link| link.generation) {
                cx.force_commit();
                outbox.push((vec![host], ToWorkloads::Lease { request, generation }));
            }
        }
        if !names.is_empty() {
            self.send_names(
                cx,
                &mut outbox,
                Vec::from_iter(self.name_watchers.iter().copied()),
                names,
                false,
            );
        }
        if !self.new_watchers.is_empty() {
            let all = instances
                .iter()
                .filter(|it| it.listed_at.is_some())
                .map(|it| it.name_change())
                .collect();
            self.send_names(
                cx,
                &mut outbox,
                Vec::from_iter(self.new_watchers.iter().copied()),
                all,
                true,
            );
            self.name_watchers.append(&mut self.new_watchers);
        }
        if !outbox.is_empty() {
            cx.emit_after_commit(Event::ToWorkloads(outbox));
        }
        if !self.unconfirmed.is_empty() {
            cx.wake_within(Timer::Assignments, RESEND_MS);
        }
    }

    fn send_names(
        &mut self,
        cx: &mut Context,
        outbox: &mut Outbox,
        watchers: Vec<HostId>,
        changes: Vec<NameChange>,
        is_whole: bool,
    ) {
        let pages = if watchers.is_empty() {
            0
        } else {
            changes.len().div_ceil(NameChanges::PER_PAGE).max(1)
        };
        let mut changes = changes.into_iter();
        for page in 0..pages {
            let changes = changes.by_ref().take(NameChanges::PER_PAGE).collect();
            let names = NameChanges {
                generation: self.next_generation(cx),
                starts_afresh: is_whole && page == 0,
                has_more: page + 1 < pages,
                changes,
            };
            outbox.push((watchers.clone(), ToWorkloads::Names(names)));
        }
    }

    fn next_generation(&mut self, cx: &mut Context) -> Generation {
        if self.generations == 0 {
            cx.stage(ASSIGNMENT_LEAD.put((), &self.lead));
        }
        self.generations += 1;
        Generation { epoch: self.lead.epoch, lead: self.lead.number, number: self.generations }
    }
}

fn revision_of(view: WorkloadView, shape: &Shape) -> Revision {
    let content = |reference: &String| {
        Some((
            reference.clone(),
            view.artifacts.catalog.by_reference(reference)?.sealed.content.clone(),
        ))
    };
    // A reservation's host has nothing to run.
    let mut spec = shape.spec.clone();
    spec.tasks.retain(|_, _| !matches!(shape.claim.room, Room::Holds(_)));
    Revision {
        id: shape.revision,
        workload: shape.workload.clone(),
        artifacts: spec.artifacts().filter_map(content).collect(),
        secrets: view.access.secrets.values(&shape.deployer, spec.secrets()),
        spec,
    }
}
