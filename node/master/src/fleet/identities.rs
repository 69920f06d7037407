//! The revoking of hosts.

use covey_api::{RevokeRequest, Revoked};
use covey_base::steady_ms;
use covey_hosts::Selection;
use covey_report::{Outcome, Status};
use covey_rollout::StopReason;
use covey_types::HostId;
use covey_wire::Down;

use super::hosts::ips_of;
use super::{Caller, Failure, Fleet};
use crate::store::{HOSTS, REVOKED, REVOKED_IPS};

pub(super) const REVOKED_HOST: &str =
    "it has been revoked; enrol it again with an empty data folder";

impl Fleet {
    /// It never waits for approval. The hosts' names become free.
    pub(crate) fn revoke_hosts(
        &mut self,
        caller: &Caller,
        request: RevokeRequest,
    ) -> Result<Revoked, Failure> {
        let hosts = self.select(&Selection::of(request.hosts))?;
        let set = self.fold(hosts.iter().copied()).unwrap_or_default();
        if request.dry_run {
            return Ok(Revoked { hosts: hosts.len(), set });
        }
        self.audit(caller.name(), "change", None, &format!("revoked {set}"));
        for &host in &hosts {
            self.tree.ban_peer(host);
            self.stop_work_of(
                host,
                &format!("{} was revoked by {}", self.host_name(host), caller.name()),
            );
            self.cut_off(host, &[revoked()]);
            let Some(record) = self.hosts.remove(&host) else { continue };
            self.zones.is_stale |= self.seat_of(host).is_relay;
            self.inventory.remove(host);
            self.holders.remove(&host);
            self.staged
                .extend([HOSTS.delete(host), REVOKED.put(host, &(host, record.name.clone()))]);
            self.inventory.note_revoked(&record.name);
            let ips = record.contact.as_ref().map(ips_of).unwrap_or_default();
            let ips = Vec::from_iter(ips.iter().map(ToString::to_string));
            ips.iter().for_each(|ip| self.inventory.note_revoked(ip));
            self.staged.push(REVOKED_IPS.put(host, &ips));
            self.revoked.insert(host, record.name);
        }
        Ok(Revoked { hosts: hosts.len(), set })
    }

    /// Ends a host's control link, with these last words.
    pub(super) fn cut_off(&mut self, host: HostId, words: &[Down]) {
        if let Some(parent) = self.tree.routing_table().parent(host) {
            self.tree.refuse(host, parent, words);
        }
        self.handle_notices();
    }

    /// It is asked to stop, but nothing that it says from now on is believed.
    fn stop_work_of(&mut self, host: HostId, error: &str) {
        for id in Vec::from_iter(self.jobs.keys().copied()) {
            if self.jobs[&id].rollout.is_running(host) {
                self.tree.send(host, Down::Cancel { job: id, discard: false });
                self.drive(id, |it| {
                    it.handle_result(steady_ms(), host, Outcome::not_ok(Status::Lost, error))
                });
            }
            if self.jobs[&id].transfer.as_ref().is_some_and(|it| it.has_end_at(host)) {
                self.halt(
                    id,
                    StopReason { status: Status::Failed, error: error.into(), discard: true },
                );
            }
        }
    }
}

pub(super) fn revoked() -> Down {
    Down::Refused { reason: REVOKED_HOST.into() }
}
