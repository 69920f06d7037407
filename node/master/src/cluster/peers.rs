//! Links between masters: who may have one, and what is said on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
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

use crate::raft::Types;
use crate::store::{CLUSTER_META, FORMAT, MASTERS, State};

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const RECHECK_EVERY: Duration = Duration::from_secs(1);
const MAX_SMALL_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<u64>),
    /// A dump follows, in frames of plain bytes up to an empty one.
    Snapshot(Vote<u64>),
    /// Asks whether it has a live leader. A leader also notes where the asker now is.
    Probe(MasterContact),
    /// To the leader: make a new key for `admin`.
    ResetAdmin,
    /// Asks how much room its disk has.
    DiskRoom,
}

/// What each end says first.
#[derive(Serialize, Deserialize)]
struct Greeting {
    format: u32,
    name: String,
    /// Absent until it has the fleet's state.
    epoch: Option<u64>,
    /// It knows that the other end has been taken out.
    dismisses: bool,
}

pub(crate) struct Peers {
    pub(crate) number: u32,
    name: String,
    identity: Arc<Identity>,
    pub(crate) state: State,
    /// When each has last answered this one, as its leader, and what has gone wrong since.
    answers: Mutex<HashMap<u32, Answers>>,
    /// Set when another master has shown that this one is out for good.
    pub(crate) dismissal: watch::Sender<Option<String>>,
}

#[derive(Default)]
struct Answers {
    last: Option<Instant>,
    error: Option<String>,
}

impl Peers {
    pub(crate) fn new(number: u32, name: String, identity: Arc<Identity>, state: State) -> Self {
        Self {
            number,
            name,
            identity,
            state,
            answers: Mutex::default(),
            dismissal: watch::Sender::new(None),
        }
    }

    /// `address` is for a master of which this one has no record.
    pub(crate) async fn dial(&self, number: u32, address: &str) -> anyhow::Result<Link> {
        let address = self.state.get(MASTERS, number)?.map_or(address.into(), |it| it.contact.join);
        let mut link = Link::dial_master(&self.identity, &address, Protocol::Peer).await?;
        // A master that has joined again may have its old address, and must not be taken for its old self.
        match self.greet(&mut link).await? {
            found if found == number => Ok(link),
            found => bail!("master {found} answers at {address}, and not master {number}"),
        }
    }

    /// Gives the number of the other end, if the two may work together.
    pub(crate) async fn greet(&self, link: &mut Link) -> anyhow::Result<u32> {
        let peer = link.peer().context("it has no certificate")?;
        let Principal::Master(number) = peer.principal else { bail!("it is not a master") };
        let (cluster_meta, record) =
            (self.state.get(CLUSTER_META, ())?, self.state.get(MASTERS, number)?);
        let dismisses = cluster_meta.as_ref().is_some_and(|it| it.removed.contains(&number))
            || record.is_some_and(|it| *it.key != peer.key.0);
        let own = Greeting {
            format: FORMAT,
            name: self.name.clone(),
            epoch: cluster_meta.map(|it| it.epoch),
            dismisses,
        };
        let other: Greeting = timeout(GREETING_TIMEOUT, ask(link, &own)).await??;
        let name = covey_report::plain_text(&other.name);
        match own.epoch.zip(other.epoch) {
            Some((own, other)) if own > other => {
                bail!("{name} is from an earlier epoch of the fleet")
            }
            _ if dismisses => bail!("{name} has been removed"),
            Some((own, other)) if own < other => {
                self.dismiss(format!("{name} has been promoted or restored in its place"))
            }
            _ if other.format != FORMAT => {
                bail!("{name} has a store of format {}, and this master of {FORMAT}", other.format)
            }
            _ if other.dismisses => self.dismiss("it has been removed from the cluster".into()),
            _ => Ok(number),
        }
    }

    pub(crate) fn note_answer(&self, number: u32) {
        if self
            .answers(number, |it| {
                std::mem::replace(it, Answers { last: Some(Instant::now()), error: None })
            })
            .error
            .is_some()
        {
            tracing::info!("{} answers again", self.name_of(number));
        }
    }

    /// Only the first in a row is logged.
    pub(crate) fn note_failure(&self, number: u32, error: String) {
        if self.answers(number, |it| it.error.replace(error.clone())).is_none() {
            tracing::warn!("cannot reach {}: {error}", self.name_of(number));
        }
    }

    pub(crate) fn has_answered(&self, number: u32, within: Duration) -> bool {
        self.answers(number, |it| it.last).is_some_and(|at| at.elapsed() < within)
    }

    pub(crate) fn last_failure(&self, number: u32) -> Option<String> {
        self.answers(number, |it| it.error.clone())
    }

    pub(crate) fn name_of(&self, number: u32) -> String {
        self.state
            .get(MASTERS, number)
            .ok()
            .flatten()
            .map_or(format!("master {number}"), |it| it.name)
    }

    /// Completes when a link that is open now must be made afresh: its other end has been removed, or the CA replaced.
    pub(crate) async fn lapse(&self, number: u32) {
        let standing = || {
            Some(self.state.get(CLUSTER_META, ()).ok()??)
                .map(|it| (it.authority.generation(), it.removed.contains(&number)))
        };
        let mut first = standing();
        loop {
            tokio::time::sleep(RECHECK_EVERY).await;
            match standing() {
                Some(now) if *first.get_or_insert(now) != now => return,
                _ => {}
            }
        }
    }

    fn answers<T>(&self, number: u32, act: impl FnOnce(&mut Answers) -> T) -> T {
        act(self.answers.lock().expect("no holder panics").entry(number).or_default())
    }

    fn dismiss(&self, reason: String) -> anyhow::Result<u32> {
        self.dismissal.send_replace(Some(reason.clone()));
        bail!(reason)
    }
}

pub(crate) async fn ask<T: DeserializeOwned>(
    link: &mut Link,
    request: &impl Serialize,
) -> anyhow::Result<T> {
    frame::write(&mut link.stream, request).await?;
    Ok(frame::read(&mut link.stream, MAX_SMALL_BYTES).await?)
}
