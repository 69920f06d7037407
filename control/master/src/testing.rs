//! A core with a store in memory and hosts that say only what a test tells them to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use covey_access::{ANY_USER, Ability, Right};
use covey_api_types::{GrantRequest, Submitted};
use covey_flow::HostOutcome;
use covey_hosts::MasterContact;
use covey_report::{Outcome, Reason, Status};
use covey_spec::{Capabilities, JobRequest};
use covey_types::{HostId, JobId, Key, MonoTime, Now, Timestamp, cbor};
use covey_wire::tree::MASTER;
use covey_wire::{Contact, Down, Hello, HostSecret, HostSecrets, Incarnation, Up};
use serde_bytes::ByteBuf;
use serde_json::{Value, json};

use crate::api::request::{AddUser, FindUser, Propose, Submit};
use crate::api::{Ask, Caller, Effect, Input, Proposal, RequestId};
use crate::config::{Config, Signer, Statement};
use crate::context::Context;
use crate::error::ApiError;
use crate::master::{Loader, Master};
use crate::store::*;

/// 2030-01-01, at midnight.
const START: Now =
    Now { wall: Timestamp::from_ms(1_893_456_000_000), steady: MonoTime::from_ms(1_000_000_000) };
const FLEET_SECRET: [u8; 32] = [7; 32];
const ADMIN_KEY: [u8; 32] = [200; 32];

/// Returns a grant as it is, so that a test can read it.
struct PlainSigner;

impl Signer for PlainSigner {
    fn sign(&self, statement: Statement<'_>) -> ByteBuf {
        match statement {
            Statement::Grant(grant) => cbor::encode(grant).to_vec().into(),
            other => format!("{other:?}").into_bytes().into(),
        }
    }
}

pub(crate) const fn host(number: u32) -> HostId {
    HostId(number)
}

pub(crate) fn key_of(host: HostId) -> Key {
    [host.0 as u8; 32].into()
}

/// The host is named `web` and its number.
pub(crate) fn host_record(id: HostId) -> HostRecord {
    let record = HostRecord::new(id, format!("web{id}"), key_of(id), key_of(id));
    HostRecord { certified_until: START.wall + config().certificate_lifetime, ..record }
}

pub(crate) fn contact(master: u8) -> MasterContact {
    MasterContact {
        join: format!("m{master}:7440"),
        api: vec![format!("m{master}:7441")],
        names: Vec::new(),
    }
}

pub(crate) fn admin() -> Caller {
    Caller {
        user: UserRecord::admin(ADMIN_KEY.into()).into(),
        key: Some(ADMIN_KEY.into()),
        via: None,
    }
}

/// Builds a request from the API's JSON.
pub(crate) fn request(json: Value) -> JobRequest {
    serde_json::from_value(json).unwrap()
}

pub(crate) fn exec(hosts: &str) -> JobRequest {
    request(json!({"kind": "exec", "hosts": [hosts], "command": "true"}))
}

pub(crate) fn flow(text: &str) -> JobRequest {
    request(json!({"kind": "flow", "flow": text}))
}

/// A context for testing one subsystem alone, over the store of a new fleet.
pub(crate) fn context() -> Context {
    let mut cx = Context::load(config(), Arc::new(new_store(0)), Box::new(PlainSigner), 1).unwrap();
    cx.begin_lead(START);
    cx
}

pub(crate) fn take_staged(cx: &mut Context) -> Vec<Change> {
    cx.start_commit();
    cx.finish_commit();
    let changes = |effect| if let Effect::Commit(changes) = effect { changes } else { Vec::new() };
    std::iter::from_fn(|| cx.poll_effect()).flat_map(changes).collect()
}

fn config() -> Config {
    Config {
        number: FIRST_MASTER,
        name: "m1".into(),
        contact: contact(1),
        key: [100; 32].into(),
        certificate_lifetime: Duration::from_secs(7 * 86_400),
        alert_after: Config::DEFAULT_ALERT_AFTER,
        has_webhook: false,
        seed: [1; 32],
    }
}

fn new_store(hosts: u32) -> MemoryStore {
    let Config { number, name, key, contact, .. } = config();
    let store = MemoryStore::default();
    store.apply([
        CLUSTER_META
            .put((), &ClusterMeta::new(AuthorityRecord::default(), FLEET_SECRET, String::new())),
        MASTERS.put(
            number,
            &MasterRecord { number, name, key, contact, is_standby: false, is_leaving: false },
        ),
        USERS.put(ADMIN_ID, &admin().user),
    ]);
    store.apply((1..=hosts).map(|number| HOSTS.put(host(number), &host_record(host(number)))));
    store
}

fn lead(store: &MemoryStore, now: Now) -> Master {
    let mut loader = Loader::new(config(), Arc::new(store.clone()), Box::new(PlainSigner)).unwrap();
    store.all(HOSTS).for_each(|record| loader.add_host(record.unwrap()));
    loader.finish(now).unwrap()
}

fn secret_of(host: HostId) -> HostSecret {
    HostSecret::derive(&FLEET_SECRET, host)
}

/// Commits go through at once, unless they are held. The results of a flow's steps are gathered at once.
pub(crate) struct TestFleet {
    pub(crate) master: Master,
    pub(crate) store: MemoryStore,
    pub(crate) now: Now,
    /// What the hosts that connect from now on can do.
    pub(crate) capabilities: Capabilities,
    holds_commits: bool,
    in_flight: Option<Vec<Change>>,
    hellos: u32,
    sent: BTreeMap<HostId, Vec<Down>>,
    effects: Vec<Effect>,
}

impl TestFleet {
    /// The hosts are online, and have been sent nothing yet.
    pub(crate) fn with_hosts(count: u32) -> Self {
        let store = new_store(count);
        let mut fleet = Self {
            master: lead(&store, START),
            store,
            now: START,
            capabilities: Capabilities::all(),
            holds_commits: false,
            in_flight: None,
            hellos: 0,
            sent: BTreeMap::new(),
            effects: Vec::new(),
        };
        (1..=count).for_each(|number| fleet.connect(host(number)));
        fleet.sent.clear();
        fleet
    }

    /// A new leader starts from the store, with no host online. A commit that was held is lost.
    pub(crate) fn change_leader(&mut self) {
        self.master = lead(&self.store, self.now);
        self.in_flight = None;
        self.holds_commits = false;
        self.sent.clear();
        self.run();
    }

    pub(crate) fn hold_commits(&mut self) {
        self.holds_commits = true;
    }

    pub(crate) fn release_commits(&mut self) {
        self.holds_commits = false;
        self.run();
    }

    /// Moves both clocks on, and stops at each deadline on the way.
    pub(crate) fn advance(&mut self, ms: u64) {
        let until = self.now.steady.plus_ms(ms);
        while self.now.steady < until {
            let next = self.master.poll_timeout().map_or(until, |deadline| deadline.min(until));
            self.now = self.now.plus_ms(next.ms_since(self.now.steady));
            self.run();
        }
    }

    pub(crate) fn handle(&mut self, input: Input) {
        self.master.handle(self.now, input);
        self.run();
    }

    /// Returns `None` while the answer waits for a commit that is held.
    pub(crate) fn try_ask<A: Ask>(&mut self, request: A) -> Option<Result<A::Answer, ApiError>> {
        self.effects.retain(|effect| !matches!(effect, Effect::Reply { .. }));
        self.handle(Input::Request { id: Some(RequestId(1)), request: Box::new(request.into()) });
        match self.effects.extract_if(.., |effect| matches!(effect, Effect::Reply { .. })).next()? {
            Effect::Reply { result, .. } => Some(result.map(|reply| A::answer(*reply).unwrap())),
            _ => None,
        }
    }

    pub(crate) fn ask<A: Ask>(&mut self, request: A) -> Result<A::Answer, ApiError> {
        self.try_ask(request).unwrap()
    }

    pub(crate) fn submit_as(
        &mut self,
        caller: &Caller,
        request: JobRequest,
    ) -> Result<Submitted, ApiError> {
        self.ask(Submit {
            caller: caller.clone(),
            request,
            idempotency_key: None,
            upload_error: None,
        })
    }

    pub(crate) fn submit(&mut self, request: JobRequest) -> JobId {
        self.submit_as(&admin(), request).unwrap().id.unwrap()
    }

    pub(crate) fn change(&mut self, proposal: Proposal) {
        self.ask(Propose { caller: admin(), proposal, topology: None }).unwrap();
    }

    /// Replaces a user's rights.
    pub(crate) fn grant(
        &mut self,
        name: &str,
        hosts: &str,
        can: impl Into<BTreeSet<Ability>>,
    ) -> Caller {
        let right =
            Right { hosts: Some(hosts.into()), run_as: vec![ANY_USER.into()], can: can.into() };
        let request = GrantRequest { right: Some(right), replace: true, ..GrantRequest::default() };
        self.change(Proposal::Grant { user: name.into(), request });
        Caller { user: self.ask(FindUser { name: name.into() }).unwrap(), key: None, via: None }
    }

    pub(crate) fn add_user(
        &mut self,
        name: &str,
        hosts: &str,
        can: impl Into<BTreeSet<Ability>>,
    ) -> Caller {
        self.ask(AddUser { caller: admin(), name: name.into(), key: None }).unwrap();
        self.grant(name, hosts, can)
    }

    pub(crate) fn hello(&mut self, host: HostId) -> Up {
        self.hellos += 1;
        let ip = format!("10.0.0.{host}");
        let hello = Hello {
            contact: Contact {
                version: "0.1.0".into(),
                address: format!("{ip}:7442"),
                ips: vec![ip],
            },
            incarnation: Incarnation { id: 1, hellos: self.hellos, ..Incarnation::default() },
            capabilities: self.capabilities.clone(),
            ..Hello::default()
        };
        secret_of(host).authenticate_hello(MASTER, hello)
    }

    pub(crate) fn connect(&mut self, host: HostId) {
        let message = self.hello(host);
        self.handle(Input::Message { link: host, key: key_of(host), message });
    }

    pub(crate) fn disconnect(&mut self, host: HostId) {
        self.handle(Input::LinkClosed(host));
    }

    pub(crate) fn say(&mut self, host: HostId, message: Up) {
        self.handle(Input::Message {
            link: host,
            key: key_of(host),
            message: secret_of(host).authenticate_up(message),
        });
    }

    pub(crate) fn finish(&mut self, host: HostId, job: JobId, outcome: Outcome) {
        self.say(host, Up::Result { job, outcome: outcome.into() });
    }

    /// What a host has been sent, with each start decrypted.
    pub(crate) fn take_sent(&mut self, host: HostId) -> Vec<Down> {
        let mut content_key = None;
        let open = |message| match message {
            Down::ContentKey { key, .. } => {
                content_key = Some(key);
                None
            }
            Down::EncryptedStart { job, frame, tag } => {
                covey_wire::decrypt_start(&content_key?, job, &frame, &tag)
            }
            message => Some(message),
        };
        self.sent.remove(&host).unwrap_or_default().into_iter().filter_map(open).collect()
    }

    /// Returns the jobs that a host has been granted, and forgets all that it has been sent.
    pub(crate) fn take_grants(&mut self, host: HostId) -> Vec<JobId> {
        let granted =
            |message| if let Down::Start { job, .. } = message { Some(job) } else { None };
        self.take_sent(host).into_iter().filter_map(granted).collect()
    }

    pub(crate) fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub(crate) fn record(&self, job: JobId) -> JobRecord {
        self.store.get(JOBS, job).unwrap().unwrap()
    }

    /// Returns the stored results of a job, in the order in which they came.
    pub(crate) fn results(&self, job: JobId) -> Vec<(Status, Option<Reason>)> {
        let outcomes = self.store.rows_of(RESULTS, job, 0).map(|row| row.unwrap().result.outcome);
        outcomes.map(|outcome| (outcome.status, outcome.code)).collect()
    }

    fn run(&mut self) {
        loop {
            self.master.end_turn(self.now);
            let mut inputs = Vec::new();
            while let Some(effect) = self.master.poll_effect() {
                inputs.extend(self.carry_out(effect));
            }
            if let Some(changes) = self.in_flight.take_if(|_| !self.holds_commits) {
                self.store.apply(changes);
                inputs.push(Input::Committed);
            }
            if inputs.is_empty()
                && self.master.poll_timeout().is_none_or(|deadline| deadline > self.now.steady)
            {
                return;
            }
            inputs.into_iter().for_each(|input| self.master.handle(self.now, input));
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Commit(changes) => self.in_flight = Some(changes),
            Effect::Send { link, frame, .. } => {
                let message =
                    HostSecrets::new(secret_of(link)).verify_down(cbor::decode(&frame).unwrap());
                self.sent.entry(link).or_default().extend(message);
            }
            Effect::GatherStep { flow, job, watcher } => {
                let outcome = |row: Result<ResultRecord, _>| {
                    let ResultRecord { id, result, .. } = row.unwrap();
                    let Outcome { status, exit_code, .. } = result.outcome;
                    HostOutcome {
                        host: id,
                        status,
                        code: exit_code,
                        is_started: true,
                        stdout: Ok(Vec::new()),
                    }
                };
                let results =
                    watcher.summarize(self.store.rows_of(RESULTS, job, 0).map(outcome).collect());
                return Some(Input::StepGathered { flow, job, results, cause: None });
            }
            other => self.effects.push(other),
        }
        None
    }
}
