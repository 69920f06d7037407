//! What the fleet does when a time comes.

use covey_types::UnixMs;

use super::jobs::Job;
use super::{Fleet, steady_ms};

impl Fleet {
    pub(super) fn next_deadline(&self) -> Option<UnixMs> {
        self.jobs
            .values()
            .filter_map(Job::deadline)
            .chain(self.reads.deadline())
            .chain(self.zones.settle_at)
            .chain(self.flows_deadline())
            .chain(self.schedules.look_at)
            .chain([self.vigil.look_at])
            .min()
    }

    pub(super) fn handle_deadlines(&mut self) {
        let now = steady_ms();
        let due = self.jobs.iter().filter(|(_, job)| job.deadline().is_some_and(|due| due <= now));
        for id in Vec::from_iter(due.map(|(&id, _)| id)) {
            self.drive(id, |rollout| rollout.handle_timeout(now));
            self.watch_end(now, id);
            self.tree.tick_swarm(id);
            self.check_input(now, id);
            self.check_seals(now, id);
        }
        self.reads.handle_timeout(now);
        self.tend_schedules(now);
        self.tend_flows(now);
        self.keep_vigil(now);
    }
}
