//! Whether a hello is really a host's own; and the revoking of hosts.

use covey_api::{RevokeRequest, Revoked};
use covey_dispatch::{Halt, Verdict};
use covey_hosts::Selection;
use covey_job::tree::MASTER;
use covey_job::wire::{Down, Hello};
use covey_job::{HostId, HostSecret, Outcome, Status};
use covey_link::steady_ms;

use super::{Caller, Failure, Fleet};
use crate::store::{HOSTS, REVOKED};

pub(super) const REVOKED_HOST: &str =
    "it has been revoked; enrol it again with an empty data folder";
const COPY: &str = "a second machine holds this host's key, and has been refused; enrol it afresh";

impl Fleet {
    /// The error is what to tell it before its link is ended. Without a secret, it has been asked for more.
    pub(super) fn check_holder(
        &mut self,
        host: HostId,
        parent: HostId,
        hello: &Hello,
    ) -> Result<Option<HostSecret>, Vec<Down>> {
        let secret =
            self.secret_of(host, hello.edition).ok_or(vec![Down::Renew { within_ms: 0 }])?;
        if !secret.is_its_hello(parent, hello) {
            self.handle_forgery(host, parent);
            return Err(Vec::new());
        }
        match self.holders.entry(host).or_default().judge(hello.life, super::random_u64) {
            Verdict::Prove(nonce) => {
                self.tree.answer(host, parent, &secret.vouch_down(&Down::Prove { nonce }));
                return Ok(None);
            }
            Verdict::Admit => {}
            Verdict::AdmitOverCopy => self.raise_alarm(host, None, COPY),
            Verdict::Stale => return Err(Vec::new()),
            Verdict::Copy => {
                self.raise_alarm(
                    host,
                    None,
                    &format!("{COPY}: it is at {}", hello.contact.address),
                );
                return Err(vec![secret.vouch_down(&Down::StandDown { life: hello.life })]);
            }
        }
        Ok(Some(secret))
    }

    /// Any relay on the way may be the one, so it is told of the nearest.
    pub(super) fn handle_forgery(&mut self, host: HostId, parent: HostId) {
        let reason =
            format!("passed on a message that {} has not vouched for", self.host_name(host));
        self.raise_alarm(if parent == MASTER { host } else { parent }, None, &reason);
    }

    /// It never waits for approval. The hosts' names become free.
    pub(crate) fn revoke_hosts(
        &mut self,
        caller: &Caller,
        request: RevokeRequest,
    ) -> Result<Revoked, Failure> {
        let hosts =
            self.select(&Selection { hosts: vec![request.hosts], ..Selection::default() })?;
        let set = self.fold(hosts.iter().copied()).unwrap_or_default();
        if request.dry_run {
            return Ok(Revoked { hosts: hosts.len(), set });
        }
        self.audit(caller.name(), "change", None, &format!("revoked {set}"));
        for &host in &hosts {
            self.tree.shun(host);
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
            self.revoked.insert(host, record.name);
        }
        Ok(Revoked { hosts: hosts.len(), set })
    }

    /// Ends a host's control link, with these last words.
    pub(super) fn cut_off(&mut self, host: HostId, words: &[Down]) {
        if let Some(parent) = self.tree.roster().parent(host) {
            self.tree.turn_away(host, parent, words);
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
                self.halt(id, Halt { status: Status::Failed, error: error.into(), discard: true });
            }
        }
    }
}

pub(super) fn revoked() -> Down {
    Down::Refused { reason: REVOKED_HOST.into() }
}
