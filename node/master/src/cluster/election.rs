//! Decides when this master may stand for election, and when it leads.
//!
//! openraft has no pre-vote, so a master that had been cut off would come back with a higher term, and
//! unseat a healthy leader with all its hosts' links. This one first asks whether a majority has lost
//! the leader too.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use covey_link::MasterContact;
use futures_util::future::join_all;
use openraft::ServerState;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::peers::{Peers, Request, ask};
use super::{Master, Office};
use crate::raft::Metrics;
use crate::store::{CLUSTER_META, MASTERS};

const LOOK_EVERY: Duration = Duration::from_millis(50);
const PROBE_EVERY: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// The old site may be far off.
const FENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// Four heartbeats.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// By then the others have elected another, if they can. Less would drop every link for one slow disk.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);
const ELECTING: &str = "an election is under way";

impl Master {
    /// Leads whenever Raft has made it the leader. It fails only if the store does.
    pub(super) async fn govern(self: &Arc<Self>) -> anyhow::Result<Infallible> {
        loop {
            let metrics = self.replica.metrics();
            if leads(&metrics) {
                self.set_office(Office::Vacant);
                let term = metrics.current_term;
                let deposed = async {
                    while {
                        let now = self.replica.metrics();
                        now.current_term == term && leads(&now)
                    } {
                        sleep(LOOK_EVERY).await;
                    }
                };
                let mut tasks = JoinSet::new();
                tokio::select! { led = self.lead(term, &mut tasks) => led?, () = deposed => {} }
                self.reign().inspect(|_| tracing::warn!("this master no longer leads"));
                self.set_office(Office::Vacant);
                // The next lead may be in the same term, and must see this one's last commit.
                tasks.shutdown().await;
            } else {
                let is_recent =
                    self.heard.borrow().is_some_and(|(at, _)| at.elapsed() < GIVE_UP_AFTER);
                let leader = metrics.current_leader.filter(|&id| id != metrics.id && is_recent);
                let record = leader
                    .map(|id| self.replica.state().get(MASTERS, id as u32))
                    .transpose()?
                    .flatten();
                self.set_office(
                    record.map_or(Office::Vacant, |it| Office::Follows(it.number, it.contact.join)),
                );
            }
            sleep(LOOK_EVERY).await;
        }
    }

    pub(super) async fn watch_leader(&self) -> anyhow::Result<Infallible> {
        let mut told = String::new();
        loop {
            let (members, state) = (self.replica.metrics().membership_config, self.replica.state());
            let (own, voters) = (u64::from(self.peers.number), Vec::from_iter(members.voter_ids()));
            let has_moved =
                state.get(MASTERS, own as u32)?.is_some_and(|it| it.contact != self.contact);
            let is_lost = !self.has_live_leader();
            let others = members.nodes().filter(|(id, _)| **id != own && (is_lost || has_moved));
            let probes = others.map(async |(&id, node)| {
                (id, self.peers.probe(id as u32, &node.addr, &self.contact).await)
            });
            let mut answers = join_all(probes).await;
            answers.push((own, Some(self.has_live_leader())));
            answers.retain(|(id, _)| voters.contains(id));

            let count = |answer| answers.iter().filter(|it| it.1 == answer).count();
            let may_stand = is_lost && 2 * count(Some(false)) > voters.len();
            self.replica.raft.runtime_config().elect(may_stand);
            if may_stand && voters == [own] && self.replica.metrics().state == ServerState::Follower
            {
                _ = self.replica.raft.trigger().elect().await;
            }
            let missing = Vec::from_iter(
                answers
                    .iter()
                    .filter(|it| it.1.is_none())
                    .map(|it| self.peers.name_of(it.0 as u32)),
            );
            let trouble = match voters.len() - missing.len() {
                _ if self.replica.stalled_for() >= GIVE_UP_AFTER => {
                    "its store does not finish its writes; look at its disk".into()
                }
                _ if voters.is_empty() => format!(
                    "it has not heard from the leader since it joined; can the others reach it at {}?",
                    self.contact.join
                ),
                reached if 2 * reached <= voters.len() => format!(
                    "it is in a minority, with {reached} of {} voting masters; it cannot reach {}",
                    voters.len(),
                    missing.join(", ")
                ),
                _ if count(Some(true)) > 0 && is_lost => {
                    "it cannot reach the leader that others follow".into()
                }
                _ => ELECTING.into(),
            };
            // One that passes at once, as at a start, is not worth a line.
            let is_lasting = self.trouble.send_replace(trouble.clone()) == trouble;
            if is_lasting
                && std::mem::replace(&mut told, trouble.clone()) != trouble
                && trouble != ELECTING
            {
                tracing::warn!("{}", self.vacancy());
            }
            sleep(PROBE_EVERY).await;
        }
    }

    /// One that has fallen silent does not count: a host that was sent there would wait in vain.
    pub(super) async fn await_leader(&self) {
        let is_current = || match *self.office.borrow() {
            Office::Vacant => false,
            Office::Follows(number, _) => {
                self.replica.metrics().current_leader == Some(number.into())
            }
            Office::Leads(_) => true,
        };
        while !self.has_live_leader() || !is_current() {
            sleep(LOOK_EVERY).await;
        }
    }

    pub(super) fn has_live_leader(&self) -> bool {
        leads(&self.replica.metrics())
            || self.heard.borrow().is_some_and(|(at, _)| at.elapsed() < SUSPECT_AFTER)
    }

    /// Greets the masters that a promotion has replaced, which tells each that returns to stop.
    pub(super) async fn fence(self: Arc<Self>) {
        let cluster_meta = self.replica.state().get(CLUSTER_META, ()).ok().flatten();
        let deposed = cluster_meta.map(|it| it.deposed).unwrap_or_default();
        while !deposed.is_empty() {
            let greet = |(number, address): &(u32, String)| {
                let (master, number, address) = (self.clone(), *number, address.clone());
                async move { timeout(FENCE_TIMEOUT, master.peers.dial(number, &address)).await.is_ok() }
            };
            join_all(deposed.iter().map(greet)).await;
            sleep(GIVE_UP_AFTER).await;
        }
    }
}

impl Peers {
    /// Whether that master has a live leader. `None` if it cannot be asked.
    pub(super) async fn probe(
        &self,
        number: u32,
        address: &str,
        own: &MasterContact,
    ) -> Option<bool> {
        timeout(PROBE_TIMEOUT, self.ask_for_leader(number, address, own)).await.ok()?.ok()
    }

    pub(super) async fn ask_for_leader(
        &self,
        number: u32,
        address: &str,
        own: &MasterContact,
    ) -> anyhow::Result<bool> {
        ask(&mut self.dial(number, address).await?, &Request::Probe(own.clone())).await
    }
}

/// openraft's leader stays one when it is cut off, or its disk hangs, so the last word from a majority
/// counts too. A lone master has no one to give way to, and keeps its hosts.
fn leads(metrics: &Metrics) -> bool {
    let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
    let is_followed =
        metrics.millis_since_quorum_ack.is_some_and(|ms| Duration::from_millis(ms) < GIVE_UP_AFTER);
    metrics.state == ServerState::Leader && (is_alone || is_followed)
}
