//! What is particular to the job that restarts agents into a new program.

use covey_rollout::order_restarts;
use covey_spec::Pace;
use covey_types::HostId;

use super::Fleet;

impl Fleet {
    /// Puts relays last, in waves of their own.
    pub(super) fn order_upgrade(&self, hosts: &mut Vec<HostId>, pace: &mut Pace) {
        let seated = Vec::from_iter(hosts.iter().map(|&host| (host, self.seat_of(host))));
        (*hosts, pace.batch) = order_restarts(&self.zones.topology, &seated, &pace.batch);
    }
}
