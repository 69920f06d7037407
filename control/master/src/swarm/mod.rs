//! The swarm of one push or one artifact: a tracker for each zone that has targets, and the carrying of their introductions.

mod bridges;
mod uploaders;

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use covey_chunking::PayloadDescriptor;
use covey_report::plain_text;
use covey_spec::{ArtifactContent, Capability, Push};
use covey_swarm::{Introduction, Rack, Tracker};
use covey_types::{HostId, JobId, Key};
use covey_wire::{Down, FromEndpoint, Ticket, ToEndpoint, ToStore};
use rustc_hash::FxBuildHasher;
use serde_bytes::ByteBuf;

use self::bridges::Bridges;
pub(crate) use self::uploaders::SwarmNotice;
use self::uploaders::{Uploader, Uploaders};
use crate::config::Statement;
use crate::context::Context;
use crate::hosts::Routes;

/// The label by which swarms keep neighbours close.
const RACK_LABEL: &str = "rack";

pub(crate) struct Swarm {
    job: JobId,
    /// By zone.
    trackers: BTreeMap<usize, ZoneTracker>,
    /// The online hosts that have joined.
    members: BTreeMap<HostId, Member>,
    /// The hosts that were revoked while they were members, and so may have a ticket.
    banned: Vec<HostId>,
    bridges: Bridges,
    uploaders: Uploaders,
    /// A lone target takes straight from the source, wherever it is.
    uses_bridges: bool,
    has_window: bool,
    /// The members are hosts' stores, and any that holds the payload is preferred to the source.
    is_of_artifact: bool,
}

struct ZoneTracker {
    tracker: Tracker,
    /// Who has been told of the zone's first downloaders.
    uploader: Option<Uploader>,
}

struct Member {
    zone: usize,
    is_complete: bool,
    /// The last failure of the zone's uploader to reach this host.
    error: String,
}

/// What a member or a bridge tells the swarm.
pub(crate) enum SwarmMessage {
    /// A member wants another uploader in place of this one.
    Replace(HostId),
    /// A member's uploaders have nothing that it lacks.
    Starved {
        done_bytes: u64,
    },
    FromBridge(FromEndpoint),
}

impl Swarm {
    pub(crate) fn of_push(job: JobId, targets: u32, push: &Push) -> Self {
        let needs = [
            push.has_window().then_some(Capability::Streams),
            push.payload_key.map(|_| Capability::Encryption),
        ];
        Self {
            uses_bridges: targets > 1,
            has_window: push.has_window(),
            ..Self::new(job, needs.into_iter().flatten().collect())
        }
    }

    pub(crate) fn of_artifact(content: &ArtifactContent) -> Self {
        let mut swarm =
            Self { is_of_artifact: true, ..Self::new(content.id, vec![Capability::Encryption]) };
        swarm.describe(content.signer, &content.shape);
        swarm
    }

    /// A relay must have the capabilities in `needs` to be a bridge.
    fn new(job: JobId, needs: Vec<Capability>) -> Self {
        Self {
            job,
            trackers: BTreeMap::new(),
            members: BTreeMap::new(),
            banned: Vec::new(),
            bridges: Bridges::new(job, needs),
            uploaders: Uploaders::new(job),
            uses_bridges: true,
            has_window: false,
            is_of_artifact: false,
        }
    }

    /// What a source shows its downloaders, if its own key has not signed the payload.
    pub(crate) fn ticket_for_source(&self, cx: &Context, holder: Key) -> Option<ByteBuf> {
        self.uploaders.bridge_ticket(cx, holder)
    }

    /// Call it before any host joins.
    pub(crate) fn describe(&mut self, source: Key, payload: &PayloadDescriptor) {
        self.uploaders.describe(source, payload);
    }

    /// The source has come, or come again. Its routes start at the daemon `first_hop`.
    pub(crate) fn attach_source(&mut self, cx: &mut Context, routes: Routes, first_hop: HostId) {
        self.uploaders.set_source_hop(first_hop);
        self.bridges.forget_orders_of(Uploader::Source);
        self.tick(cx, routes);
    }

    /// Adds those of `hosts` that are online. Hosts that are complete only upload.
    pub(crate) fn join(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        hosts: &[HostId],
        is_complete: bool,
    ) {
        let known_zones = self.trackers.len();
        let mut by_zone = BTreeMap::<_, Vec<_>>::new();
        for &host in hosts {
            let Some(zone) = routes.zone_of(host) else { continue };
            let member = self.members.entry(host).or_insert(Member {
                zone,
                is_complete,
                error: String::new(),
            });
            member.is_complete |= is_complete;
            by_zone.entry(member.zone).or_default().push((host.0, rack_of(routes, host)));
            let new_tracker = || {
                let tracker = Tracker::new(self.job.0);
                ZoneTracker {
                    tracker: if self.has_window { tracker.with_window() } else { tracker },
                    uploader: None,
                }
            };
            self.trackers.entry(member.zone).or_insert_with(new_tracker);
        }
        if self.trackers.len() > known_zones {
            self.tick(cx, routes);
        }
        for &host in &self.banned {
            cx.send_all(hosts.to_vec(), self.ban_message(host));
        }
        for (zone, joined) in by_zone {
            self.track(cx, routes, zone, |tracker| {
                if is_complete {
                    tracker.handle_join_complete(&joined)
                } else {
                    tracker.handle_join(&joined)
                }
            });
        }
    }

    pub(crate) fn leave(&mut self, cx: &mut Context, routes: Routes, host: HostId) {
        if let Some(member) = self.members.remove(&host) {
            self.track(cx, routes, member.zone, |tracker| tracker.handle_leave(host.0));
        }
    }

    pub(crate) fn handle_offline(&mut self, cx: &mut Context, routes: Routes, host: HostId) {
        self.bridges.remove(host);
        self.forget_restarted_uploaders();
        self.leave(cx, routes, host);
    }

    /// Has everyone who may upload to a revoked host, or download from it, drop it.
    pub(crate) fn ban(&mut self, cx: &mut Context, routes: Routes, host: HostId) {
        if self.members.contains_key(&host) {
            self.banned.push(host);
        }
        cx.send_all(self.members.keys().copied().collect(), self.ban_message(host));
        for uploader in self.bridges.uploaders().chain([Uploader::Source]) {
            self.uploaders.order(cx, routes, uploader, ToEndpoint::Forget { host });
        }
    }

    pub(crate) fn handle_source(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        message: FromEndpoint,
    ) {
        self.handle_uploader(cx, routes, Uploader::Source, message);
    }

    pub(crate) fn handle_message(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        from: HostId,
        message: SwarmMessage,
    ) {
        match (message, self.members.get(&from).map(|member| member.zone)) {
            (SwarmMessage::FromBridge(message), _) => {
                self.handle_uploader(cx, routes, Uploader::Bridge(from), message)
            }
            (SwarmMessage::Replace(uploader), Some(zone)) => {
                self.track(cx, routes, zone, |tracker| tracker.handle_replace(from.0, uploader.0))
            }
            (SwarmMessage::Starved { done_bytes }, Some(zone)) => {
                self.track(cx, routes, zone, |tracker| tracker.handle_starved(from.0, done_bytes))
            }
            (_, None) => {}
        }
    }

    /// Opens the bridges that are missing, mends their supplies, and gives each zone its uploader. Call it
    /// about twice a second.
    pub(crate) fn tick(&mut self, cx: &mut Context, routes: Routes) {
        self.bridges.drop_failing(cx, routes, &mut self.uploaders);
        let home = self.uploaders.first_hop(Uploader::Source).and_then(|hop| routes.zone_of(hop));
        let Some(home) = home else { return self.forget_restarted_uploaders() };
        let paths =
            Vec::from_iter(self.trackers.keys().map(|&zone| routes.zones_between(zone, home)));
        if self.uses_bridges {
            self.bridges.build(cx, routes, &mut self.uploaders, home, &paths);
        }
        self.forget_restarted_uploaders();
        for path in &paths {
            // The source uploads to its own zone itself, even if that has a bridge.
            let uploader =
                Some(if path.len() > 1 { self.bridges.first_on(path) } else { Uploader::Source });
            if let Some(zone) =
                self.trackers.get_mut(&path[0]).filter(|zone| zone.uploader != uploader)
            {
                zone.uploader = uploader;
                self.track(cx, routes, path[0], Tracker::handle_source_attached);
            }
        }
    }

    /// Call it after a change of the topology, which numbers the zones anew.
    pub(crate) fn regroup(&mut self, cx: &mut Context, routes: Routes) {
        self.bridges.regroup(cx, routes, &mut self.uploaders);
        self.forget_restarted_uploaders();
        if self.members.iter().all(|(&host, member)| routes.zone_of(host) == Some(member.zone)) {
            return self.trackers.retain(|&zone, _| zone < routes.0.topology().zones().len());
        }
        let members = std::mem::take(&mut self.members);
        self.trackers.clear();
        for is_complete in [true, false] {
            let hosts = members.iter().filter(|(_, member)| member.is_complete == is_complete);
            self.join(cx, routes, &Vec::from_iter(hosts.map(|(&host, _)| host)), is_complete);
        }
    }

    pub(crate) fn poll_notice(&mut self) -> Option<SwarmNotice> {
        self.uploaders.poll_notice()
    }

    /// Tells the bridges, and the hosts that are still uploading, to stop.
    pub(crate) fn close(mut self, cx: &mut Context, routes: Routes) {
        for bridge in self.bridges.uploaders() {
            self.uploaders.order(cx, routes, bridge, ToEndpoint::Stop);
        }
        // A store stops uploading by itself.
        if !self.is_of_artifact {
            cx.send_all(self.members.into_keys().collect(), Down::Release { job: self.job });
        }
    }

    fn ban_message(&self, host: HostId) -> Down {
        if self.is_of_artifact {
            ToStore::BanPeer { id: self.job, host }.into()
        } else {
            Down::BanPeer { job: self.job, host }
        }
    }

    /// About a downloader, only its own zone's uploader is believed.
    fn handle_uploader(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        from: Uploader,
        message: FromEndpoint,
    ) {
        match message {
            FromEndpoint::DownloaderLost { host, error } => {
                if let Some(member) = self.members.get_mut(&host)
                    && self
                        .trackers
                        .get(&member.zone)
                        .is_some_and(|zone| zone.uploader == Some(from))
                {
                    member.error = plain_text(&error);
                    let zone = member.zone;
                    self.track(cx, routes, zone, |tracker| tracker.handle_downloader_lost(host.0));
                }
            }
            FromEndpoint::BridgeLost { host, error } => {
                tracing::debug!(job = %self.job, "lost a bridge's supply: {}", plain_text(&error));
                self.bridges.handle_supply_lost(cx.now.steady, host, from);
            }
            FromEndpoint::Alive => self.bridges.handle_alive(cx.now.steady, from),
            FromEndpoint::Ready { .. }
            | FromEndpoint::Produced
            | FromEndpoint::Failed { .. }
            | FromEndpoint::Collected { .. } => {}
        }
    }

    /// An uploader that has started anew must hear again whom to upload to.
    fn forget_restarted_uploaders(&mut self) {
        for restarted in self.bridges.take_restarted() {
            for zone in self.trackers.values_mut() {
                zone.uploader.take_if(|uploader| *uploader == restarted);
            }
        }
    }

    /// Tells a zone's tracker something, and carries out the introductions that follow.
    fn track(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        zone: usize,
        tell: impl FnOnce(&mut Tracker),
    ) {
        let Some(&mut ZoneTracker { ref mut tracker, uploader }) = self.trackers.get_mut(&zone)
        else {
            return;
        };
        tracker.set_remote(self.is_of_artifact || uploader != Some(Uploader::Source));
        tell(tracker);
        for introduction in Vec::from_iter(std::iter::from_fn(|| tracker.poll_introduction())) {
            self.introduce(cx, routes, uploader, introduction);
        }
    }

    /// An introduction is dropped if a host that it needs has gone meanwhile.
    fn introduce(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        zone_uploader: Option<Uploader>,
        introduction: Introduction,
    ) {
        match introduction {
            Introduction::Uploaders { host, uploaders } => {
                let host = HostId(host);
                let Some(holder) = routes.0.registry.get(host) else { return };
                let ticket = cx.signer.sign(Statement::Ticket(&Ticket::new(
                    cx.now.wall,
                    self.job,
                    holder.key,
                )));
                let uploaders = uploaders
                    .into_iter()
                    .filter_map(|peer| routes.peer(cx, host, HostId(peer)))
                    .collect();
                let message = if self.is_of_artifact {
                    ToStore::Uploaders { id: self.job, ticket, uploaders }.into()
                } else {
                    Down::Uploaders { job: self.job, ticket, uploaders }
                };
                cx.send(host, message);
            }
            Introduction::Downloader { host } => {
                if let Some(uploader) = zone_uploader
                    && let Some(from) = self.uploaders.first_hop(uploader)
                    && let Some(peer) = routes.peer(cx, from, HostId(host))
                {
                    self.uploaders.order(cx, routes, uploader, ToEndpoint::UploadTo(peer));
                }
            }
            Introduction::CutOff { host } => {
                if let Some(member) = self.members.get(&HostId(host)) {
                    self.uploaders.report_cut_off(HostId(host), member.error.clone());
                }
            }
        }
    }
}

fn rack_of(routes: Routes, host: HostId) -> Option<Rack> {
    routes.0.registry.get(host)?.labels.get(RACK_LABEL).map(|name| FxBuildHasher.hash_one(name))
}
