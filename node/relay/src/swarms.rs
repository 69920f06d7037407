//! Carries each tracker's introductions to the hosts and the source.

use std::collections::HashMap;

use covey_job::wire::Down;
use covey_job::{HostId, JobId, TICKET_PURPOSE, Ticket};
use covey_swarm::{Introduction, Tracker};

use crate::{Member, Notice, Tree};

pub(crate) struct Swarm {
    tracker: Tracker,
    /// The online hosts that have joined, each with the source's last failure to reach it.
    members: HashMap<HostId, String>,
}

impl Tree {
    pub fn open_swarm(&mut self, job: JobId) {
        let swarm = Swarm { tracker: Tracker::new(job.0), members: HashMap::new() };
        self.swarms.insert(job, swarm);
    }

    /// Tells the hosts that are still feeding to stop.
    pub fn close_swarm(&mut self, job: JobId) {
        let hosts = self.swarms.remove(&job).into_iter().flat_map(|it| it.members.into_keys());
        self.send_all(&Vec::from_iter(hosts), &Down::Release { job });
    }

    /// Adds those of `hosts` that are online. `complete` ones only feed others.
    pub fn join_swarm(&mut self, job: JobId, hosts: &[HostId], complete: bool) {
        let Some(swarm) = self.swarms.get_mut(&job) else { return };
        let placed = |host: &HostId| {
            let &Member { zone, rack, .. } = self.members.get(host)?;
            // A zone's hosts are kept close, as a rack's are.
            Some((host.0, if zone == 0 { rack } else { Some(rack.unwrap_or(0) ^ zone as u64) }))
        };
        let members: Vec<_> = hosts.iter().filter_map(placed).collect();
        members.iter().for_each(|&(host, _)| _ = swarm.members.entry(HostId(host)).or_default());
        self.track(job, |tracker| {
            tracker.handle_join(&members);
            members
                .iter()
                .filter(|_| complete)
                .for_each(|&(host, _)| tracker.handle_complete(host));
        });
    }

    pub fn leave_swarm(&mut self, job: JobId, host: HostId) {
        if self.swarms.get_mut(&job).is_some_and(|swarm| swarm.members.remove(&host).is_some()) {
            self.track(job, |tracker| tracker.handle_leave(host.0));
        }
    }

    /// The source has come, or come again, and needs to hear of all its takers.
    pub fn attach_source(&mut self, job: JobId) {
        self.track(job, Tracker::handle_source_attached);
    }

    pub fn taker_lost(&mut self, job: JobId, host: HostId, error: String) {
        if let Some(last) = self.swarms.get_mut(&job).and_then(|swarm| swarm.members.get_mut(&host))
        {
            *last = error;
            self.track(job, |tracker| tracker.handle_taker_lost(host.0));
        }
    }

    /// Tells a job's tracker something, and passes on what it says.
    pub(crate) fn track(&mut self, job: JobId, tell: impl FnOnce(&mut Tracker)) {
        let Some(swarm) = self.swarms.get_mut(&job) else { return };
        tell(&mut swarm.tracker);
        let introductions =
            Vec::from_iter(std::iter::from_fn(|| swarm.tracker.poll_introduction()));
        for introduction in introductions {
            self.introduce(job, introduction);
        }
    }

    /// `None` if someone that it needs has gone meanwhile.
    fn introduce(&mut self, job: JobId, introduction: Introduction) -> Option<()> {
        let swarm = self.swarms.get(&job)?;
        match introduction {
            Introduction::Feeders { host, feeders } => {
                let holder = self.members.get(&HostId(host))?.key;
                let ticket = Ticket::new(covey_link::unix_ms(), job, holder);
                let ticket = self.identity.sign(TICKET_PURPOSE, &ticket).into();
                let peer = |feeder| self.peer(HostId(host), HostId(feeder));
                let feeders = feeders.into_iter().filter_map(peer).collect();
                self.send(HostId(host), Down::Feeders { job, ticket, feeders });
            }
            Introduction::Taker { host } => {
                self.notices.push_back(Notice::Taker { job, host: HostId(host) })
            }
            Introduction::CutOff { host } => {
                let error = swarm.members.get(&HostId(host))?.clone();
                self.notices.push_back(Notice::CutOff { host: HostId(host), job, error });
            }
        }
        Some(())
    }
}
