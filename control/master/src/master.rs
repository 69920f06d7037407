//! The core as its driver sees it: loading, inputs, commits and effects.

use std::sync::Arc;

use covey_tree::RoutingAction;
use covey_types::{JobId, MonoTime, Now};

use crate::api::{Effect, Input};
use crate::cluster::Cluster;
use crate::config::{Config, Signer};
use crate::context::{CommitStart, Context};
use crate::handlers;
use crate::hosts::Hosts;
use crate::store::{HostRecord, Store, StoreError};
use crate::subsystems::Subsystems;

/// Builds a [`Master`] from the store. The driver feeds it the hosts, because decoding a million takes
/// as long as indexing them, and is best done on another thread.
pub struct Loader {
    cx: Context,
    cluster: Cluster,
    hosts: Hosts,
}

impl Loader {
    /// `store` must show all that any leader has committed, and must have a `ClusterMeta` and the user `admin`.
    pub fn new(
        config: Config,
        store: Arc<dyn Store>,
        signer: Box<dyn Signer>,
    ) -> Result<Self, StoreError> {
        let cluster = Cluster::load(&*store)?;
        let hosts = Hosts::load(&*store)?;
        let cx = Context::load(config, store, signer, cluster.epoch())?;
        Ok(Self { cx, cluster, hosts })
    }

    #[cfg(feature = "defects")]
    pub fn plant(&mut self, defect: crate::Defect) {
        self.cx.defect.0 = Some(defect);
    }

    /// Takes a row of the table `HOSTS`. The driver passes every row.
    pub fn add_host(&mut self, record: HostRecord) {
        self.hosts.add_stored(record);
    }

    /// Hosts have their time to reconnect from `now`, however long the loading took.
    pub fn finish(self, now: Now) -> Result<Master, StoreError> {
        let Self { mut cx, cluster, hosts } = self;
        cx.begin_lead(now);
        let mut subsystems = Subsystems::load(&mut cx, cluster, hosts)?;
        handlers::handle_start(&mut subsystems, &mut cx);
        Ok(Master { cx, subsystems })
    }
}

pub struct Master {
    cx: Context,
    subsystems: Subsystems,
}

impl Master {
    /// The epoch that the master offers to the hosts that connect.
    pub fn epoch(&self) -> u64 {
        self.cx.epoch
    }

    /// False while so much waits to be committed that the driver should pass only [`Input::Committed`].
    pub fn has_room(&self) -> bool {
        self.cx.has_room()
    }

    /// The name of the pause that a job is in.
    pub fn pause_of(&self, job: JobId) -> Option<String> {
        crate::pauses::name_of(&self.subsystems, job)
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.cx.now = now;
        handlers::handle_input(&mut self.subsystems, &mut self.cx, input);
    }

    /// Handles the deadlines that have come, puts messages on the links, and starts a commit if one can
    /// start. The more inputs a turn has, the more hosts share a message and a commit.
    ///
    /// A driver calls it after loading, after any inputs, and when [`Self::poll_timeout`] is due.
    pub fn end_turn(&mut self, now: Now) {
        self.cx.now = now;
        // A deadline that is set for now in this loop is met in the next turn, so that inputs get theirs.
        for timer in self.cx.timers.take_due(now.steady) {
            handlers::handle_timer(&mut self.subsystems, &mut self.cx, timer);
        }
        loop {
            self.flush_links();
            if self.cx.start_commit() != CommitStart::NothingToWrite {
                return;
            }
            handlers::handle_input(&mut self.subsystems, &mut self.cx, Input::Committed);
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.cx.poll_effect()
    }

    /// When [`Self::end_turn`] must next be called, if no input comes first. It may be in the past.
    pub fn poll_timeout(&self) -> Option<MonoTime> {
        self.cx.poll_timeout()
    }

    /// Closing a link takes hosts offline, and that may cause more to be sent.
    fn flush_links(&mut self) {
        while let Some(action) = self.subsystems.hosts.network.poll_action() {
            match action {
                RoutingAction::Send(link, frame) => {
                    let has_hosts = self.subsystems.hosts.network.links_of(link).next().is_some();
                    self.cx.effect(Effect::Send { link, frame, has_hosts });
                }
                RoutingAction::Close(link) => {
                    self.cx.effect(Effect::CloseLink(link));
                    handlers::handle_input(
                        &mut self.subsystems,
                        &mut self.cx,
                        Input::LinkClosed(link),
                    );
                }
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn subsystems(&self) -> &Subsystems {
        &self.subsystems
    }
}
