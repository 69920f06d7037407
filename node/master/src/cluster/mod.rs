//! What every master does, whether or not it leads: it votes, keeps a copy of the state, and sends
//! whoever comes to the leader.

mod answer;
pub(crate) mod disk_room;
mod election;
mod housekeeping;
pub(crate) mod member;
pub(crate) mod peers;
pub(crate) mod recovery;
mod reign;
pub(crate) mod steward;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use covey_base::{FilePressure, frame};
use covey_link::{
    ELECTION_TIMEOUT, LeaderRoute, Link, MasterContact, Origin, PreAuthLimiter, Protocol, Router,
};
use covey_wire::Down;
use futures_util::FutureExt;
use tokio::sync::watch;

use self::disk_room::DiskBudget;
use self::member::Member;
use self::peers::Peers;
use self::reign::LeaderState;
use crate::blob_store::BlobStore;
use crate::certifier::Certifier;
use crate::raft::Replica;
use crate::store::Tails;
use crate::{Config, enrol, http};

pub(crate) struct Master {
    pub(crate) config: Config,
    pub(crate) name: String,
    pub(crate) contact: MasterContact,
    /// Where it reaches its own port for agents.
    pub(crate) door: String,
    /// The same for the API, where a client's routes start.
    pub(crate) api_door: String,
    pub(crate) blob_store: Arc<BlobStore>,
    pub(crate) disk_budget: DiskBudget,
    pub(crate) member: Mutex<Member>,
    pub(crate) certifier: Certifier,
    pub(crate) router: Arc<Router>,
    pub(crate) replica: Replica,
    pub(crate) peers: Arc<Peers>,
    pub(crate) tails: Tails,
    pub(crate) pre_auth: PreAuthLimiter,
    /// This channel has a receiver for as long as the thread of the leader's loop runs.
    pub(crate) loop_thread: watch::Sender<()>,
    pub(crate) office: watch::Sender<Office>,
    /// When a leader last spoke to it, and how far that one had committed.
    pub(crate) heard: watch::Sender<Option<(Instant, u64)>>,
    /// Why it knows of no leader, for when it does not.
    pub(crate) trouble: watch::Sender<String>,
}

#[derive(Clone, Default)]
pub(crate) enum Office {
    #[default]
    Vacant,
    /// The leader's number and address.
    Follows(u32, String),
    Leads(Arc<LeaderState>),
}

impl Master {
    /// Runs until it can go on no longer.
    pub(crate) async fn run(self: &Arc<Self>) -> anyhow::Error {
        let mut dismissal = self.peers.dismissal.subscribe();
        tokio::select! {
            biased;
            Ok(reason) = dismissal.wait_for(Option::is_some) => {
                let mut member = self.member.lock().expect("no holder panics");
                member.dismissal.clone_from(&reason);
                member.save().err().unwrap_or_else(|| recovery::dismissed(reason.as_deref().unwrap_or_default()))
            }
            fault = self.replica.compact(&self.peers) => recovery::store_failed(&self.config.data, fault),
            Err(error) = self.govern() => recovery::store_failed(&self.config.data, error),
            Err(error) = self.watch_leader() => recovery::store_failed(&self.config.data, error),
            Err(error) = self.replica.reclaim_room() => recovery::store_failed(&self.config.data, error),
            Err(error) = self.keep_house() => error,
            never = self.watch_own_disk() => match never {},
            never = self.blob_store.clone().keep_tidy() => match never {},
        }
    }

    pub(crate) async fn serve(self: Arc<Self>, mut link: Link, origin: Origin) {
        if link.protocol() == Some(Protocol::Peer) {
            let Err(error) = Box::pin(self.answer_peer(link)).await else { return };
            return tracing::debug!("a link from another master has ended: {error:#}");
        }
        if link.protocol() == Some(Protocol::Control) && origin.pressure >= FilePressure::NoHosts {
            _ = frame::write(&mut link.stream, &Down::Refused { reason: self.out_of_files() })
                .await;
            return;
        }
        let mut offices = self.office.subscribe();
        if link.protocol() == Some(Protocol::Control) {
            _ = tokio::time::timeout(ELECTION_TIMEOUT, self.await_leader()).await;
        }
        let (office, pre_auth) = (offices.borrow_and_update().clone(), self.pre_auth.clone());
        let serving = match (office, link.protocol()) {
            (Office::Leads(reign), Some(Protocol::Control)) => {
                reign.doorway.clone().serve(link).boxed()
            }
            (Office::Leads(reign), Some(Protocol::Payload)) => {
                reign.acceptor.clone().serve(link, origin.address).boxed()
            }
            (Office::Leads(reign), Some(Protocol::Enrol)) => {
                enrol::serve(link, origin.address, reign.mailbox.clone(), pre_auth).boxed()
            }
            (Office::Leads(reign), _) if origin.is_for_api => {
                http::serve(link, origin, reign.router.clone(), pre_auth).boxed()
            }
            (office, Some(Protocol::Control)) => {
                let word = match office {
                    Office::Follows(_, address) => Down::Redirect { address },
                    _ => Down::Refused { reason: self.vacancy() },
                };
                async move { _ = frame::write(&mut link.stream, &word).await }.boxed()
            }
            (_, Some(Protocol::Http1 | Protocol::Http2) | None) if origin.is_for_api => {
                let is_crowded = origin.pressure > FilePressure::Low;
                let reason = if is_crowded { self.out_of_files() } else { self.vacancy() };
                return http::serve(link, origin, http::refusing(reason), pre_auth).await;
            }
            _ => return,
        };
        tokio::select! { () = serving => {}, _ = offices.changed() => {} }
    }

    pub(crate) fn reign(&self) -> Option<Arc<LeaderState>> {
        if let Office::Leads(reign) = &*self.office.borrow() { Some(reign.clone()) } else { None }
    }

    fn set_office(&self, office: Office) {
        let lead = |office: &Office| match office {
            Office::Vacant => LeaderRoute::Unknown,
            Office::Follows(_, address) => LeaderRoute::Other(address.clone()),
            Office::Leads(_) => LeaderRoute::Own,
        };
        if lead(&self.office.borrow()) != lead(&office) {
            // In this order, so that whatever the router lets in finds the office.
            self.router.set_leader_route(LeaderRoute::Unknown);
            self.office.send_replace(office.clone());
            self.router.set_leader_route(lead(&office));
        }
    }

    pub(crate) fn out_of_files(&self) -> String {
        format!(
            "the master {} has too many connections for its limit of {} open files; try again, or raise \
             that limit (`ulimit -n`, or LimitNOFILE= in its unit)",
            self.name,
            covey_base::file_limit()
        )
    }

    fn vacancy(&self) -> String {
        format!(
            "the master {} has no leader, and takes nothing: {}",
            self.name,
            *self.trouble.borrow()
        )
    }
}
