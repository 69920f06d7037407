//! One spell as the leader. All that it builds is dropped at its end, and the next starts from the store.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use covey_base::steady_ms;
use covey_relay::Acceptor;
use covey_transfer::{Bridges, CacheLimits, PayloadAcceptor};
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Master, Office};
use crate::fleet::{Fleet, Helpers, Mailbox, Zones};
use crate::follow::{Window, run_errands};
use crate::reconcile::Reconciler;
use crate::stats::Roller;
use crate::{history, http};

const STALL_CHECK_EVERY: Duration = Duration::from_millis(500);

/// What links are served by.
pub(crate) struct LeaderState {
    pub(crate) mailbox: Mailbox,
    pub(super) doorway: Acceptor,
    pub(super) acceptor: PayloadAcceptor,
    pub(super) router: Router,
}

impl Master {
    /// Ends when a commit fails. The error is the store's. All its `tasks` must end before another begins.
    pub(super) async fn lead(
        self: &Arc<Self>,
        term: u64,
        tasks: &mut JoinSet<Option<anyhow::Error>>,
    ) -> anyhow::Result<()> {
        // After this, all that any leader has committed can be read.
        if self.replica.commit(term, Vec::new()).await.is_err() {
            return Ok(());
        }
        let ((mailbox, calls), directory, began_ms) =
            (Mailbox::new(), watch::Sender::default(), steady_ms());
        let (inbox, runtime) = (mailbox.clone(), tokio::runtime::Handle::current());
        let tell = move |job, news| {
            let inbox = inbox.clone();
            runtime.spawn(async move {
                inbox.tell(move |fleet| fleet.hear_own_bridge(job, news)).await
            });
        };
        let (identity, cache) = (
            self.certifier.identity.clone(),
            CacheLimits::new(self.config.data.clone(), self.config.relay_cache_bytes),
        );
        let bridges = Bridges::new(identity.clone(), self.door.clone(), cache, tell);
        let acceptor = PayloadAcceptor::new(identity, bridges.clone(), None);
        let (master, users) = (self.clone(), directory.subscribe());
        let ((gather, errands), (serve, transfers)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let load = move || {
            master.drop_stale_uploads()?;
            let zones = Zones::load(&master.replica.state(), master.router.clone(), bridges)?;
            Fleet::load(master, zones, directory, calls, Helpers { gather, serve })
        };
        let fleet = tokio::task::spawn_blocking(load).await??;
        let (doorway, links) = fleet.open();
        let roller = Roller::new(mailbox.clone(), self.replica.state());
        let router = http::router(self.clone(), mailbox.clone(), users, roller.clone());

        let state = self.replica.state();
        let reconciler = Reconciler { mailbox: mailbox.clone(), state: state.clone() };
        spawn_on_own_thread(tasks, self.loop_thread.subscribe(), fleet.run(term, links));
        tasks.spawn(self.clone().expose_stalls(term, mailbox.clone()).map(|()| None));
        tasks.spawn(self.clone().watch_other_disks().map(|()| None));
        let window =
            Window { mailbox: mailbox.clone(), state: state.clone(), tails: self.tails.clone() };
        tasks.spawn(run_errands(window, errands).map(|()| None));
        tasks.spawn(roller.keep_up().map(|()| None));
        tasks.spawn(self.clone().serve_transfers(mailbox.clone(), transfers).map(|()| None));
        if let Some(webhook) = self.config.webhook.clone() {
            tasks.spawn(webhook.deliver(mailbox.clone(), state.clone()).map(|()| None));
        }
        tasks.spawn(reconciler.patrol(self.config.reconcile_every).map(|_| None));
        tasks.spawn(history::keep(self.clone(), mailbox.clone()).map(|()| None));
        tasks.spawn(self.clone().steward(mailbox.clone()).map(|()| None));
        tasks.spawn(self.clone().fence().map(|()| None));
        self.set_office(Office::Leads(LeaderState { mailbox, doorway, acceptor, router }.into()));
        tracing::info!(
            "this master leads, in term {term}, after {} ms of loading",
            steady_ms() - began_ms
        );
        while let Some(ended) = tasks.join_next().await {
            if let Some(cause) = ended? {
                tracing::warn!("{cause:#}");
                break;
            }
        }
        Ok(())
    }

    /// A disk that hangs may stop the fleet's loop before it stops Raft, whose heartbeats would then
    /// keep the others from electing. An empty commit makes Raft meet the disk too. If the loop is only
    /// busy, the commit goes through and nothing changes.
    async fn expose_stalls(self: Arc<Self>, term: u64, mailbox: Mailbox) {
        loop {
            sleep(STALL_CHECK_EVERY).await;
            if timeout(STALL_CHECK_EVERY, mailbox.read(|_| Ok(()))).await.is_err() {
                _ = self.replica.commit(term, Vec::new()).await;
            }
        }
    }
}

/// On one of the runtime's workers, a long turn could hold up every timer and socket of the process,
/// and so cost this master its lead. `running` is dropped once `work` has been.
fn spawn_on_own_thread(
    tasks: &mut JoinSet<Option<anyhow::Error>>,
    running: watch::Receiver<()>,
    work: impl Future<Output = anyhow::Error> + Send + 'static,
) {
    // A thread cannot be aborted. This task can, and the thread ends when it does.
    let (alive, aborted) = oneshot::channel::<()>();
    tasks.spawn(async move {
        let _alive = alive;
        std::future::pending().await
    });
    let runtime = tokio::runtime::Handle::current();
    tasks.spawn_blocking(move || {
        let _running = running;
        runtime.block_on(async {
            tokio::select! { biased; _ = aborted => None, failure = work => Some(failure) }
        })
    });
}
