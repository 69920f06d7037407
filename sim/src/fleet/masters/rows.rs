//! The rows of the masters' store that the simulator writes and reads.

use std::collections::BTreeSet;
use std::time::Duration;

use covey_access::{ANY_USER, Ability, Right};
use covey_flow::HostOutcome;
use covey_hosts::MasterContact;
use covey_master_core::store::{
    ADMIN_ID, Approval, AuthorityRecord, CLUSTER_META, Change, ClusterMeta, FIRST_MASTER, HOSTS,
    HostRecord, JOBS, JobRecord, LOST, LimitsRecord, MASTERS, MasterRecord, MemoryStore,
    QuotaRecord, RESULTS, RULES, ReadTables, RulesRecord, TOPOLOGY, Table, TopologyRecord, USERS,
    UserRecord, WAVES,
};
use covey_spec::JobKind;
use covey_types::cbor::decode;
use covey_types::{HostId, JobId};
use covey_wire::tree::MASTER;
use covey_workload::Priority;
use serde::de::DeserializeOwned;

use crate::fleet::checker::{Committed, JobState};
use crate::fleet::context::Context;
use crate::fleet::layout::{FLEET_SECRET, key_of, name_of};
use crate::fleet::scenario::Scenario;
use crate::fleet::schedule::Clock;
use crate::fleet::users::Person;
use crate::fleet::work::Command;

pub(super) const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(30 * 86_400);

pub(super) fn master_contact() -> MasterContact {
    MasterContact { join: "master:7441".into(), api: vec!["master:7440".into()], names: Vec::new() }
}

pub(super) fn user_id(person: Person) -> u32 {
    match person {
        Person::Admin => ADMIN_ID,
        Person::Trainee => ADMIN_ID + 1,
        Person::Reviewer => ADMIN_ID + 2,
    }
}

/// The store of a fleet whose hosts have enrolled and have been online before.
pub(super) fn founded_store(cx: &Context) -> MemoryStore {
    let meta = ClusterMeta::new(AuthorityRecord::default(), FLEET_SECRET, String::new());
    let master = MasterRecord {
        number: FIRST_MASTER,
        name: "master".into(),
        key: key_of(MASTER),
        contact: master_contact(),
        is_standby: false,
        is_leaving: false,
    };
    let text = cx.layout.text.clone();
    let topology = TopologyRecord { version: u64::from(!text.is_empty()), text };
    let rules = RulesRecord { approve_above: cx.scenario.approve_above, ..RulesRecord::default() };
    let store = MemoryStore::default();
    store.apply([
        CLUSTER_META.put((), &meta),
        MASTERS.put(FIRST_MASTER, &master),
        TOPOLOGY.put((), &topology),
        RULES.put((), &rules),
    ]);
    store.apply(users(cx.scenario).map(|user| USERS.put(user.id, &user)));
    let certified_until = Clock::default().read(cx.schedule.now).wall + CERTIFICATE_LIFETIME;
    store.apply(cx.scenario.host_numbers().map(HostId).map(|host| {
        let enrolled = HostRecord::new(host, name_of(host), key_of(host), key_of(host));
        let contact = Some(cx.layout.contact(host));
        HOSTS.put(host, &HostRecord { contact, certified_until, ..enrolled })
    }));
    store
}

fn users(scenario: &Scenario) -> [UserRecord; 3] {
    let user = |person, name: &str, can: &[Ability]| UserRecord {
        id: user_id(person),
        name: name.into(),
        rights: vec![Right {
            can: can.iter().copied().collect(),
            hosts: Some("m*".into()),
            run_as: vec![ANY_USER.into()],
        }],
        ..UserRecord::default()
    };
    let trainee = UserRecord {
        limits: LimitsRecord { needs_approval: true, ..LimitsRecord::default() },
        ..user(Person::Trainee, "trainee", &[Ability::Exec, Ability::Approve])
    };
    let quota = scenario.services.as_ref().and_then(|plan| plan.batch_quota_millicpus);
    let quota = quota
        .map(|most| (Priority::Batch, QuotaRecord { millicpus: Some(most), memory_bytes: None }));
    [
        UserRecord { quotas: quota.into_iter().collect(), ..UserRecord::admin([0; 32].into()) },
        trainee,
        user(Person::Reviewer, "reviewer", &[Ability::Approve]),
    ]
}

/// What the checker must know of a change, if anything.
pub(super) fn read_change(change: &Change) -> Option<Committed> {
    if let Some((job, record)) = put_in(JOBS, change) {
        return Some(Committed::Job(job, state_of(&record)));
    }
    if let Some((job, wave)) = put_in(WAVES, change) {
        return Some(Committed::Started { job, hosts: wave.hosts });
    }
    if let Some((job, row)) = put_in(RESULTS, change) {
        return Some(Committed::Result { job, host: row.id, outcome: row.result.outcome.into() });
    }
    let (job, row) = put_in(LOST, change)?;
    Some(Committed::LateResult { job, host: row.host, outcome: row.late?.outcome.into() })
}

/// How each host of a step's job has ended. Simulated commands have no output.
pub(super) fn step_outcomes(store: &MemoryStore, job: JobId) -> Vec<HostOutcome> {
    let waves = store.rows_of(WAVES, job, HostId(0)).flatten();
    let started = BTreeSet::from_iter(waves.flat_map(|wave| wave.hosts));
    let outcomes = store.rows_of(RESULTS, job, 0).flatten().map(|row| HostOutcome {
        host: row.id,
        status: row.result.outcome.status,
        code: row.result.outcome.exit_code,
        is_started: started.contains(&row.id),
        stdout: Ok(Vec::new()),
    });
    outcomes.collect()
}

/// Decodes a change that puts a row in `table`, whose keys must start with a job's id.
fn put_in<K, V: DeserializeOwned>(table: Table<K, V>, change: &Change) -> Option<(JobId, V)> {
    let Change::Put(key, value) = change else { return None };
    let id = key.strip_prefix(table.key(()).as_slice())?.first_chunk()?;
    Some((JobId(u64::from_be_bytes(*id)), decode(value).expect("the core has encoded the row")))
}

fn state_of(record: &JobRecord) -> JobState {
    JobState {
        tag: Command::tag_in(&record.description),
        step_of: record.step_of,
        is_flow: record.kind == JobKind::Flow,
        is_of_sync: record.sync.is_some(),
        hosts: record.hosts,
        awaits_approval: record.awaits_approval(),
        is_approved: matches!(record.approval, Some(Approval::By(_))),
        has_ended: record.has_ended(),
        is_ok: record.is_ok(),
    }
}
