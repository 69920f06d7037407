//! The one task that owns the fleet's live state and makes every decision.
//!
//! A decision changes memory at once and stages its writes. What depends on it being durable (a
//! reply, a grant, an acknowledgement) waits for the commit. One commit is in flight at a time, and
//! all that is staged meanwhile shares the next.

mod alerts;
mod approvals;
mod audit;
mod backlog;
mod bearers;
mod census;
mod certificates;
mod facts;
mod flows;
mod health;
mod hello;
mod hosts;
mod identities;
mod input;
mod jobs;
mod journals;
mod mailbox;
mod masters;
mod output;
mod permit;
mod plan;
mod results;
mod retry;
mod schedules;
mod seals;
mod select;
mod strain;
mod submit;
mod timers;
mod tokens;
mod transfer;
mod upgrade;
mod users;
mod vigil;
mod waiting;
mod zones;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use covey_access::danger::RuleSet;
use covey_api::Rules;
use covey_base::{random_u64, steady_ms};
use covey_hosts::Inventory;
use covey_pki::Identity;
use covey_relay::{Acceptor, LinkEvent, LiveTree, TreeEvent};
use covey_rollout::Backlog;
use covey_tree::{CloneDetector, Inbound};
use covey_types::{HostId, JobId, UnixMs};
use covey_wire::Up;
use futures_util::future::{Fuse, FusedFuture, FutureExt};
use tokio::sync::{mpsc, watch};

use self::alerts::Alerts;
pub(crate) use self::approvals::Awaited;
use self::audit::Audit;
pub(crate) use self::census::Census;
use self::flows::LiveFlow;
use self::health::Echoes;
use self::jobs::Job;
pub(crate) use self::jobs::{News, Watch};
pub(crate) use self::journals::OFFLINE;
pub(crate) use self::mailbox::Mailbox;
pub(crate) use self::output::Answers;
use self::output::Reads;
use self::schedules::Schedules;
use self::strain::Strains;
pub(crate) use self::users::{Caller, Directory};
use self::vigil::Vigil;
pub(crate) use self::zones::{PreparedTopology, Zones};
use crate::Failure;
use crate::cluster::Master;
use crate::follow::{Clients, Errand};
use crate::raft::Replica;
use crate::store::{
    CLUSTER_META, Change, ClusterMeta, HISTORY, HOSTS, History, HostRecord, MasterRecord,
    ProposalRecord, REVOKED, State, Submission, TokenRecord,
};

/// The ways to the tasks that do what would keep the fleet waiting.
pub(crate) struct Helpers {
    pub(crate) gather: mpsc::UnboundedSender<Errand>,
    /// Takes each transfer whose end is the master.
    pub(crate) serve: mpsc::UnboundedSender<JobId>,
}

pub(crate) type Call = Box<dyn FnOnce(&mut Fleet) + Send>;

/// Past this many staged changes, nothing more is taken in until the store catches up.
const MAX_STAGED: usize = 50_000;
const EVENTS_A_TURN: usize = 256;

pub(crate) struct Fleet {
    state: State,
    master: Arc<Master>,
    masters: BTreeMap<u32, MasterRecord>,
    history: History,
    has_history_changed: bool,
    /// By the steady clock, when [`Self::test_store`] last asked for a commit.
    store_tested_ms: UnixMs,
    identity: Arc<Identity>,
    cluster_meta: ClusterMeta,
    tree: LiveTree,
    zones: Zones,
    echoes: Echoes,
    journal_requests: journals::Requests,
    inventory: Inventory,
    hosts: BTreeMap<HostId, HostRecord>,
    revoked: BTreeMap<HostId, String>,
    holders: HashMap<HostId, CloneDetector>,
    /// A host that is not here has been offline since `started_ms`, if it is offline at all.
    offline_since: HashMap<HostId, UnixMs>,
    started_ms: UnixMs,
    reads: Reads,
    clients: Clients,
    tokens: HashMap<blake3::Hash, TokenRecord>,
    directory: watch::Sender<Directory>,
    rules: Rules,
    /// The rules for dangerous commands, ready for use.
    guard: RuleSet,
    proposals: BTreeMap<JobId, ProposalRecord>,
    audit: Audit,
    /// The jobs whose end is not yet durable.
    jobs: BTreeMap<JobId, Job>,
    backlog: Backlog,
    flows: BTreeMap<JobId, LiveFlow>,
    helpers: Helpers,
    schedules: Schedules,
    alerts: Alerts,
    vigil: Vigil,
    strains: Strains,
    last_job: Option<JobId>,
    /// Submissions that the store does not have yet.
    submissions: HashMap<blake3::Hash, Submission>,
    staged: Vec<Change>,
    after_commit: Vec<Call>,
    calls: mpsc::Receiver<Call>,
}

impl Fleet {
    pub(crate) fn load(
        master: Arc<Master>,
        zones: Zones,
        directory: watch::Sender<Directory>,
        calls: mpsc::Receiver<Call>,
        helpers: Helpers,
    ) -> anyhow::Result<Self> {
        let (state, identity) = (master.replica.state(), master.certifier.identity.clone());
        let mut fleet = Self {
            cluster_meta: state.get(CLUSTER_META, ())?.context("it holds no fleet")?,
            history: state.get(HISTORY, ())?.unwrap_or_default(),
            has_history_changed: false,
            store_tested_ms: 0,
            masters: BTreeMap::new(),
            state,
            master,
            offline_since: HashMap::new(),
            started_ms: steady_ms(),
            reads: Reads::new(),
            clients: Clients::default(),
            tree: LiveTree::new(identity.clone()),
            zones,
            echoes: Echoes::new(),
            journal_requests: HashMap::new(),
            identity,
            revoked: BTreeMap::new(),
            holders: HashMap::new(),
            inventory: Inventory::default(),
            hosts: BTreeMap::new(),
            tokens: HashMap::new(),
            directory,
            rules: Rules::default(),
            guard: RuleSet::default(),
            proposals: BTreeMap::new(),
            audit: Audit::default(),
            jobs: BTreeMap::new(),
            backlog: Backlog::default(),
            flows: BTreeMap::new(),
            helpers,
            schedules: Schedules::default(),
            vigil: Vigil::default(),
            strains: Strains::default(),
            alerts: Alerts::default(),
            last_job: None,
            submissions: HashMap::new(),
            staged: Vec::new(),
            after_commit: Vec::new(),
            calls,
        };
        fleet.index_zones();
        fleet.load_hosts()?;
        fleet.load_tokens()?;
        fleet.load_audit()?;
        fleet.load_rules()?;
        fleet.load_users()?;
        fleet.load_masters()?;
        fleet.load_jobs()?;
        fleet.load_alerts()?;
        fleet.load_schedules()?;
        fleet.load_flows()?;
        // Hosts have their time to come back from now, however long that took.
        fleet.started_ms = steady_ms();
        Ok(fleet)
    }

    pub(crate) fn open(&self) -> (Acceptor, mpsc::Receiver<LinkEvent>) {
        self.tree.open(self.cluster_meta.epoch)
    }

    /// It is stored with the next commit.
    pub(crate) fn history(&mut self) -> &mut History {
        self.has_history_changed = true;
        &mut self.history
    }

    /// Causes a commit that changes nothing. Anyone may ask for one, so there is at most one a second.
    pub(crate) fn test_store(&mut self) {
        let now = steady_ms();
        if now >= self.store_tested_ms + 1000 {
            (self.store_tested_ms, self.has_history_changed) = (now, true);
        }
    }

    pub(crate) fn stage(&mut self, changes: impl IntoIterator<Item = Change>) {
        self.staged.extend(changes);
    }

    /// Runs until a commit fails.
    pub(crate) async fn run(
        mut self,
        term: u64,
        mut links: mpsc::Receiver<LinkEvent>,
    ) -> anyhow::Error {
        let replica = self.master.replica.clone();
        let mut commit = std::pin::pin!(Fuse::terminated());
        let mut events = Vec::new();
        loop {
            self.finish_turn();
            if commit.is_terminated() && std::mem::take(&mut self.has_history_changed) {
                self.staged.push(HISTORY.put((), &self.history));
            }
            if commit.is_terminated() && !(self.staged.is_empty() && self.after_commit.is_empty()) {
                let (changes, then) =
                    (std::mem::take(&mut self.staged), std::mem::take(&mut self.after_commit));
                commit.set(commit_then(&replica, term, changes, then).fuse());
            }
            let has_room = self.staged.len() + self.after_commit.len() < MAX_STAGED;
            let wait = self
                .next_deadline()
                .map(|due| Duration::from_millis(due.saturating_sub(steady_ms())));
            tokio::select! {
                committed = &mut commit => match committed {
                    Ok(then) => then.into_iter().for_each(|call| call(&mut self)),
                    Err(failure) => return failure,
                },
                Some(call) = self.calls.recv(), if has_room => call(&mut self),
                1.. = links.recv_many(&mut events, EVENTS_A_TURN), if has_room => {
                    for event in events.drain(..) {
                        self.tree.handle(event);
                        self.handle_notices();
                    }
                }
                () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            }
        }
    }

    fn finish_turn(&mut self) {
        self.handle_deadlines();
        self.tend_zones();
        self.handle_notices();
        // Sending may end a link, and that may cause more to be sent.
        while self.tree.flush() {
            self.handle_notices();
        }
    }

    fn handle_notices(&mut self) {
        while let Some(notice) = self.tree.poll_notice() {
            match notice {
                TreeEvent::Heard(Inbound::Hello { host, parent, key, hello }) => {
                    self.handle_hello(host, parent, key, hello)
                }
                TreeEvent::Heard(Inbound::Offline { host }) => self.handle_offline(host),
                TreeEvent::Heard(Inbound::Message { host, message }) => {
                    self.handle_message(host, message)
                }
                TreeEvent::Forged { host, parent } => self.handle_forgery(host, parent),
                TreeEvent::ForSource { job, order } => self.order_end(job, order),
                TreeEvent::ForBridge { job, pass, order } => {
                    self.zones.bridges.handle(job, pass, order)
                }
                TreeEvent::CutOff { host, job, error } => self.handle_cut_off(job, host, &error),
            }
        }
    }

    fn handle_message(&mut self, host: HostId, message: Up) {
        match message {
            Up::Facts { contact, facts, .. } => self.handle_facts(host, contact, facts),
            Up::Progress { job, done_bytes, total_bytes } => {
                self.handle_progress(job, host, done_bytes, total_bytes)
            }
            Up::Endpoint { job, message: news } => self.hear_host(job, host, news),
            Up::Output { job, chunk: piece } => self.handle_output(job, host, piece),
            Up::ReadReply { id, reply: chunk, .. } => self.reads.handle_chunk(host, id, chunk),
            Up::InputRequest { job, request: want } => self.handle_want(job, host, want),
            Up::Stalled { job } => self.handle_stalled(job, host),
            Up::Result { job, outcome } => self.handle_result(job, host, outcome),
            // This master may well send it a job that it has run.
            Up::Alarm { job, .. }
                if self.jobs.get(&job).is_some_and(|it| it.record.is_inherited) => {}
            Up::Alarm { job, reason } => {
                self.raise_alarm(host, Some(job).filter(|it| it.0 != 0), &reason)
            }
            Up::Load(load) => self.handle_load(host, load),
            Up::Renewed { generation } => self.handle_renewed(host, generation),
            Up::Journal { id, page: extract, signature } => {
                self.handle_journal(host, id, (extract, signature))
            }
            Up::Echo { id, has_quic } => self.handle_echo(host, id, has_quic),
            _ => {}
        }
    }

    fn after_commit(&mut self, call: impl FnOnce(&mut Self) + Send + 'static) {
        self.after_commit.push(Box::new(call));
    }
}

async fn commit_then(
    replica: &Replica,
    term: u64,
    changes: Vec<Change>,
    then: Vec<Call>,
) -> anyhow::Result<Vec<Call>> {
    if !changes.is_empty() {
        replica.commit(term, changes).await?;
    }
    Ok(then)
}

/// The highest number that the fleet has given to a host, or has passed over.
pub(crate) fn last_host(state: &State, cluster_meta: &ClusterMeta) -> anyhow::Result<u32> {
    let enrolled = state.down_from(HOSTS, HostId(u32::MAX)).next().transpose()?.map(|it| it.id);
    let revoked = state.down_from(REVOKED, HostId(u32::MAX)).next().transpose()?.map(|it| it.0);
    Ok(enrolled.max(revoked).map_or(0, |it| it.0).max(cluster_meta.first_free_host))
}

/// A time in a request, in milliseconds.
fn to_ms(field: &str, seconds: Option<f64>, least: f64) -> Result<Option<u64>, Failure> {
    const TEN_YEARS: f64 = 3650.0 * 86_400.0;
    match seconds {
        Some(seconds) if !(least..=TEN_YEARS).contains(&seconds) => {
            Err(Failure::Invalid(format!("{field} must be from {least}s to ten years")))
        }
        _ => Ok(seconds.map(|seconds| (seconds * 1000.0).round() as u64)),
    }
}

/// A time as RFC 3339, to the second.
pub(crate) fn timestamp(ms: UnixMs) -> String {
    jiff::Timestamp::from_second((ms / 1000) as i64).unwrap_or(jiff::Timestamp::MAX).to_string()
}
