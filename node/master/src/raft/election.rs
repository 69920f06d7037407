//! Decides when this master may stand for election, and whether it leads.
//!
//! openraft has no pre-vote, so a master that had been cut off would come back with a higher term, and
//! unseat a healthy leader with all its hosts' links. This master first asks whether a majority has lost
//! the leader too.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use openraft::ServerState;
use tokio::time::sleep;

use super::Replica;
use crate::store::{MASTERS, ReadTables};

const PROBE_EVERY: Duration = Duration::from_millis(250);
/// Four heartbeats.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);
/// By then the others have elected another, if they can. Less would drop every link for one slow disk.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

pub(crate) struct Election {
    replica: Replica,
    last_heartbeat: Mutex<Option<Heartbeat>>,
    no_leader: Mutex<NoLeader>,
}

/// A leader's latest message to this master.
#[derive(Clone, Copy)]
pub(crate) struct Heartbeat {
    pub(crate) at: Instant,
    /// The index up to which that leader had committed.
    pub(crate) committed: u64,
}

/// Why this master knows of no leader, whenever it does not.
#[derive(Clone, PartialEq, thiserror::Error, Debug)]
enum NoLeader {
    #[error("it has just started")]
    Starting,
    #[error("an election is under way")]
    Electing,
    #[error("its store does not finish its writes; look at its disk")]
    DiskStalled,
    #[error(
        "it has not heard from the leader since it joined; can the others reach it at {address}?"
    )]
    NeverContacted { address: String },
    #[error("it is in a minority, with {reached} of {voters} voting masters; it cannot reach {}", .missing.join(", "))]
    Minority { reached: usize, voters: usize, missing: Vec<String> },
    #[error("it cannot reach the leader that others follow")]
    LeaderUnreachable,
}

/// What the voters, this master included, say of their leader.
#[derive(Default)]
struct PreVote {
    voters: usize,
    with_leader: usize,
    without_leader: usize,
    /// The numbers of the voters that were asked, and did not answer.
    unreachable: Vec<u32>,
}

impl Election {
    pub(crate) fn new(replica: Replica) -> Self {
        Self {
            replica,
            last_heartbeat: Mutex::default(),
            no_leader: Mutex::new(NoLeader::Starting),
        }
    }

    pub(crate) fn note_heartbeat(&self, committed: u64) {
        let heartbeat = Heartbeat { at: Instant::now(), committed };
        *self.last_heartbeat.lock().expect("no holder panics") = Some(heartbeat);
    }

    pub(crate) fn last_heartbeat(&self) -> Option<Heartbeat> {
        *self.last_heartbeat.lock().expect("no holder panics")
    }

    /// Returns the term in which this master leads, if it does.
    ///
    /// openraft's leader stays one when it is cut off or its disk hangs, so a majority must also have
    /// answered lately. A lone master has no one to give way to, and keeps its hosts.
    pub(crate) fn own_term(&self) -> Option<u64> {
        let metrics = self.replica.metrics();
        let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
        let is_followed = metrics
            .millis_since_quorum_ack
            .is_some_and(|ms| Duration::from_millis(ms) < GIVE_UP_AFTER);
        let leads = metrics.state == ServerState::Leader && (is_alone || is_followed);
        leads.then_some(metrics.current_term)
    }

    /// Returns the number of the master that this one follows, unless that has been silent for too long.
    pub(crate) fn other_leader(&self) -> Option<u32> {
        let metrics = self.replica.metrics();
        let leader = metrics.current_leader.filter(|&id| id != metrics.id)?;
        self.has_heard_within(GIVE_UP_AFTER).then_some(leader as u32)
    }

    pub(crate) fn has_live_leader(&self) -> bool {
        self.own_term().is_some() || self.has_heard_within(SUSPECT_AFTER)
    }

    /// What to tell a host or a client while there is no leader.
    pub(crate) fn explain_no_leader(&self) -> String {
        let name = &self.replica.peers.own.name;
        let cause = self.no_leader.lock().expect("no holder panics");
        format!("the master {name} has no leader, and takes nothing: {cause}")
    }

    /// Allows Raft to call an election whenever a majority has lost the leader. It fails only if the
    /// store does.
    pub(crate) async fn run(&self) -> anyhow::Result<Infallible> {
        let mut logged = NoLeader::Starting;
        loop {
            let is_leader_lost = !self.has_live_leader();
            let votes = self.pre_vote(is_leader_lost).await?;
            let may_stand = is_leader_lost && 2 * votes.without_leader > votes.voters;
            self.replica.raft.runtime_config().elect(may_stand);
            let metrics = self.replica.metrics();
            let is_alone = metrics.membership_config.voter_ids().eq([metrics.id]);
            if may_stand && is_alone && metrics.state == ServerState::Follower {
                _ = self.replica.raft.trigger().elect().await;
            }

            let cause = self.diagnose(is_leader_lost, &votes);
            let before = std::mem::replace(
                &mut *self.no_leader.lock().expect("no holder panics"),
                cause.clone(),
            );
            // A cause that passes at once, as at a start, is not worth a line in the log.
            if cause == before && cause != logged {
                if cause != NoLeader::Electing {
                    tracing::warn!("{}", self.explain_no_leader());
                }
                logged = cause;
            }
            sleep(PROBE_EVERY).await;
        }
    }

    /// Asks the other masters only if the leader is lost, or must learn this master's new addresses.
    async fn pre_vote(&self, is_leader_lost: bool) -> anyhow::Result<PreVote> {
        let peers = &self.replica.peers;
        let own_id = u64::from(peers.own.number);
        let record = peers.store.get(MASTERS, peers.own.number)?;
        let has_moved = record.is_some_and(|it| it.contact != peers.own.contact);
        let members = self.replica.metrics().membership_config;
        let others =
            members.nodes().filter(|(id, _)| **id != own_id && (is_leader_lost || has_moved));
        let probes = others.map(async |(&id, node)| (id, peers.probe(id as u32, &node.addr).await));
        let mut answers = join_all(probes).await;
        answers.push((own_id, Some(self.has_live_leader())));

        let voters = Vec::from_iter(members.voter_ids());
        let mut votes = PreVote { voters: voters.len(), ..PreVote::default() };
        for (id, has_leader) in answers.into_iter().filter(|(id, _)| voters.contains(id)) {
            match has_leader {
                Some(true) => votes.with_leader += 1,
                Some(false) => votes.without_leader += 1,
                None => votes.unreachable.push(id as u32),
            }
        }
        Ok(votes)
    }

    fn diagnose(&self, is_leader_lost: bool, votes: &PreVote) -> NoLeader {
        let peers = &self.replica.peers;
        let reached = votes.voters - votes.unreachable.len();
        if self.replica.stalled_for() >= GIVE_UP_AFTER {
            NoLeader::DiskStalled
        } else if votes.voters == 0 {
            NoLeader::NeverContacted { address: peers.own.contact.join.clone() }
        } else if 2 * reached <= votes.voters {
            let missing = votes.unreachable.iter().map(|&number| peers.name_of(number)).collect();
            NoLeader::Minority { reached, voters: votes.voters, missing }
        } else if is_leader_lost && votes.with_leader > 0 {
            NoLeader::LeaderUnreachable
        } else {
            NoLeader::Electing
        }
    }

    fn has_heard_within(&self, time: Duration) -> bool {
        self.last_heartbeat().is_some_and(|heartbeat| heartbeat.at.elapsed() < time)
    }
}
