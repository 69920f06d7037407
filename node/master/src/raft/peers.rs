//! Links between masters: who may have one, and what is said on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use covey_base::frame;
use covey_link::{Link, MasterContact, Protocol};
use covey_pki::{Identity, Principal};
use openraft::Vote;
use openraft::raft::{AppendEntriesRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Types;
use crate::store::{CLUSTER_META, Database, FORMAT, MASTERS, ReadTables};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const RECHECK_EVERY: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) enum PeerRequest {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<u64>),
    /// A dump follows, in frames of plain bytes up to an empty one.
    Snapshot(Vote<u64>),
    /// Asks whether the other master has a live leader. A leader also notes the asker's addresses.
    Probe(MasterContact),
    /// Asks the leader to make a new key for `admin`.
    ResetAdmin,
    /// Asks how much room the other master's disk has.
    DiskRoom,
    /// After an empty answer, the link carries the messages between the leader and the other master's store of artifacts.
    Store,
}

/// What each end of a link says first.
#[derive(Serialize, Deserialize)]
struct Greeting {
    format: u32,
    name: String,
    /// Absent until the sender has the fleet's state.
    epoch: Option<u64>,
    /// The sender knows that the receiver has been taken out of the fleet.
    dismisses: bool,
}

/// This master, as the others know it.
pub(crate) struct OwnMaster {
    /// The master's Raft id.
    pub(crate) number: u32,
    pub(crate) name: String,
    pub(crate) contact: MasterContact,
}

pub(crate) struct Peers {
    pub(crate) own: OwnMaster,
    identity: Arc<Identity>,
    pub(super) store: Database,
    /// By the master's number. Only a leader's requests are counted.
    reachability: Mutex<HashMap<u32, Reachability>>,
    /// Gets a reason when another master has shown that this one is out of the fleet for good.
    pub(crate) dismissal: watch::Sender<Option<String>>,
}

#[derive(Default)]
struct Reachability {
    last_answer: Option<Instant>,
    /// The latest failure since `last_answer`.
    error: Option<String>,
}

impl Peers {
    pub(crate) fn new(own: OwnMaster, identity: Arc<Identity>, store: Database) -> Self {
        let dismissal = watch::Sender::new(None);
        Self { own, identity, store, reachability: Mutex::default(), dismissal }
    }

    /// `address` is used only for a master of which this one has no record.
    pub(crate) async fn dial(&self, number: u32, address: &str) -> anyhow::Result<Link> {
        let address = self.store.get(MASTERS, number)?.map_or(address.into(), |it| it.contact.join);
        let mut link = Link::dial_master(&self.identity, &address, Protocol::Peer).await?;
        // A master that has joined again may have its old address, and must not be taken for its old self.
        let found = self.greet(&mut link).await?;
        if found != number {
            bail!("master {found} answers at {address}, and not master {number}");
        }
        Ok(link)
    }

    /// Returns the number of the master at the other end, if the two may work together.
    pub(crate) async fn greet(&self, link: &mut Link) -> anyhow::Result<u32> {
        let peer = link.peer().context("it has no certificate")?;
        let Principal::Master(number) = peer.principal else { bail!("it is not a master") };
        let meta = self.store.get(CLUSTER_META, ())?;
        let record = self.store.get(MASTERS, number)?;
        let dismisses = meta.as_ref().is_some_and(|it| it.removed.contains(&number))
            || record.is_some_and(|it| *it.key != peer.key.0);
        let name = self.own.name.clone();
        let own = Greeting { format: FORMAT, name, epoch: meta.map(|it| it.epoch), dismisses };
        let other: Greeting = timeout(GREETING_TIMEOUT, ask(link, &own)).await??;
        let name = covey_report::plain_text(&other.name);
        match own.epoch.zip(other.epoch) {
            Some((own, other)) if own > other => {
                bail!("{name} is from an earlier epoch of the fleet")
            }
            _ if dismisses => bail!("{name} has been removed"),
            Some((own, other)) if own < other => {
                Err(self
                    .accept_dismissal(format!("{name} has been promoted or restored in its place")))
            }
            _ if other.format != FORMAT => {
                bail!("{name} has a store of format {}, and this master of {FORMAT}", other.format)
            }
            _ if other.dismisses => {
                Err(self.accept_dismissal("it has been removed from the cluster".into()))
            }
            _ => Ok(number),
        }
    }

    /// Returns whether that master has a live leader, or `None` if it does not answer at once.
    pub(super) async fn probe(&self, number: u32, address: &str) -> Option<bool> {
        timeout(PROBE_TIMEOUT, self.ask_for_leader(number, address)).await.ok()?.ok()
    }

    /// Returns whether that master has a live leader.
    pub(crate) async fn ask_for_leader(&self, number: u32, address: &str) -> anyhow::Result<bool> {
        let mut link = self.dial(number, address).await?;
        ask(&mut link, &PeerRequest::Probe(self.own.contact.clone())).await
    }

    pub(super) fn note_answer(&self, number: u32) {
        let fresh = Reachability { last_answer: Some(Instant::now()), error: None };
        let before = self.reachability().insert(number, fresh);
        if before.is_some_and(|it| it.error.is_some()) {
            tracing::info!("{} answers again", self.name_of(number));
        }
    }

    /// Logs only the first failure in a row.
    pub(super) fn note_failure(&self, number: u32, error: String) {
        let before = self.reachability().entry(number).or_default().error.replace(error.clone());
        if before.is_none() {
            tracing::warn!("cannot reach {}: {error}", self.name_of(number));
        }
    }

    pub(crate) fn has_answered(&self, number: u32, within: Duration) -> bool {
        let last_answer = self.reachability().get(&number).and_then(|it| it.last_answer);
        last_answer.is_some_and(|at| at.elapsed() < within)
    }

    pub(super) fn last_failure(&self, number: u32) -> Option<String> {
        self.reachability().get(&number)?.error.clone()
    }

    pub(crate) fn name_of(&self, number: u32) -> String {
        let record = self.store.get(MASTERS, number).ok().flatten();
        record.map_or(format!("master {number}"), |it| it.name)
    }

    /// Completes when a link to this master that is open now must be made afresh, because the master
    /// has been removed or the CA replaced.
    pub(crate) async fn link_outdated(&self, number: u32) {
        let standing = || {
            let meta = self.store.get(CLUSTER_META, ()).ok()??;
            Some((meta.authority.generation, meta.removed.contains(&number)))
        };
        let mut first = standing();
        loop {
            tokio::time::sleep(RECHECK_EVERY).await;
            if standing().is_some_and(|now| *first.get_or_insert(now) != now) {
                return;
            }
        }
    }

    fn reachability(&self) -> MutexGuard<'_, HashMap<u32, Reachability>> {
        self.reachability.lock().expect("no holder panics")
    }

    fn accept_dismissal(&self, reason: String) -> anyhow::Error {
        self.dismissal.send_replace(Some(reason.clone()));
        anyhow::Error::msg(reason)
    }
}

pub(crate) async fn ask<T: DeserializeOwned>(
    link: &mut Link,
    request: &impl Serialize,
) -> anyhow::Result<T> {
    frame::write(&mut link.stream, request).await?;
    Ok(frame::read(&mut link.stream, MAX_ANSWER_BYTES).await?)
}
