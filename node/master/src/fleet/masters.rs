//! The masters that the fleet should have. The steward makes Raft's membership follow.

use covey_api::{MasterInfo, MasterRole};
use covey_hosts::check_name;
use covey_link::{Enrolled, MasterContact};
use covey_pki::{Principal, PublicKey};
use covey_types::Key;

use super::{Caller, Failure, Fleet};
use crate::founding::ADMIN;
use crate::store::{CLUSTER_META, MASTERS, MasterRecord};

/// Standbys included.
const MAX_MASTERS: usize = 9;

impl Fleet {
    pub(super) fn load_masters(&mut self) -> anyhow::Result<()> {
        self.masters = self
            .state
            .all(MASTERS)
            .map(|it| it.map(|it| (it.number, it)))
            .collect::<Result<_, _>>()?;
        self.publish_masters();
        self.move_master(self.master.peers.number, self.master.contact.clone());
        Ok(())
    }

    pub(super) fn enrol_master(
        &mut self,
        secret: &[u8],
        (name, is_standby): (String, bool),
        key: Key,
        contact: MasterContact,
    ) -> Result<Enrolled, Failure> {
        let token = self.find_token(secret, true)?;
        check_name("master name", &name).map_err(Failure::invalid)?;
        contact.check().map_err(Failure::Invalid)?;
        let clashes = |it: &&MasterRecord| {
            it.name.eq_ignore_ascii_case(&name) || it.contact.join == contact.join
        };
        let number = match self.masters.values().find(clashes) {
            // The same one again, which never got the first reply.
            Some(known) if known.key == key => known.number,
            Some(other) => {
                self.check_token(token, &name)?;
                let MasterRecord { name, contact, .. } = other;
                return Err(Failure::Conflict(format!(
                    "{name}, at {}, is a master already; choose another --name and address, or first run `covey cluster remove {name}`",
                    contact.join
                )));
            }
            None if self.masters.len() >= MAX_MASTERS => {
                return Err(Failure::Conflict(format!("a fleet can have {MAX_MASTERS} masters")));
            }
            None => {
                self.check_token(token, &name).map(|()| self.spend_token(token))?;
                self.cluster_meta.last_master += 1;
                let (number, what) =
                    (self.cluster_meta.last_master, if is_standby { "standby" } else { "master" });
                self.audit(
                    &format!("master {name}"),
                    "enrol",
                    None,
                    &format!("as {what} {number}, at {}", contact.join),
                );
                self.staged.push(CLUSTER_META.put((), &self.cluster_meta));
                self.save_master(MasterRecord {
                    number,
                    name: name.clone(),
                    key,
                    contact,
                    is_standby,
                    is_leaving: false,
                });
                number
            }
        };
        let credentials = self.cluster_meta.authority.issue(
            Principal::Master(number),
            &name,
            PublicKey(*key),
            self.master.certifier.lifetime,
            covey_base::wall_time(),
        )?;
        Ok(Enrolled { name, credentials, secret: None })
    }

    pub(crate) fn move_master(&mut self, number: u32, contact: MasterContact) {
        if let Some(old) =
            self.masters.get(&number).filter(|it| it.contact != contact && contact.check().is_ok())
        {
            self.save_master(MasterRecord { contact, ..old.clone() });
        }
    }

    pub(crate) fn remove_master(
        &mut self,
        caller: &Caller,
        name: &str,
        mut all: Vec<MasterInfo>,
    ) -> Result<MasterInfo, Failure> {
        let at = all
            .iter()
            .position(|it| it.name.eq_ignore_ascii_case(name) && self.masters.contains_key(&it.id));
        let leaving = all.remove(
            at.ok_or_else(|| Failure::NotFound(format!("there is no master named {name}")))?,
        );
        let votes = |it: &MasterInfo| matches!(it.role, MasterRole::Leader | MasterRole::Follower);
        all.retain(|it| votes(it) && self.masters.get(&it.id).is_some_and(|it| !it.is_leaving));
        let online = all.iter().filter(|it| it.online).count();
        if votes(&leaving) && 2 * online <= all.len() {
            return Err(Failure::Conflict(match all.len() {
                0 => format!("{name} is the only master with a vote"),
                left => format!(
                    "that would leave no majority: {online} of the other {left} voting masters are online"
                ),
            }));
        }
        self.audit(caller.name(), "change", None, &format!("removed the master {}", leaving.name));
        self.save_master(MasterRecord { is_leaving: true, ..self.masters[&leaving.id].clone() });
        Ok(MasterInfo { role: MasterRole::Leaving, ..leaving })
    }

    /// It has left Raft's membership.
    pub(crate) fn forget_master(&mut self, number: u32) {
        if self.masters.remove(&number).is_some() {
            self.cluster_meta.removed.push(number);
            self.staged.extend([MASTERS.delete(number), CLUSTER_META.put((), &self.cluster_meta)]);
            self.publish_masters();
        }
    }

    /// A backup, and a new master, get every key that the fleet has, and so could undo any approval.
    pub(crate) fn check_disclosure(&self, caller: &Caller) -> Result<(), Failure> {
        let needs_two = self.rules.approve_changes && caller.user.id != ADMIN.0;
        let refusal = "this gives away the fleet's keys, so while changes need a second person, only `admin` can do it";
        if needs_two { Err(Failure::Forbidden(refusal.into())) } else { Ok(()) }
    }

    /// Where hosts are to look for the leader.
    pub(super) fn master_addresses(&self) -> Vec<String> {
        self.masters.values().map(|it| it.contact.join.clone()).collect()
    }

    fn save_master(&mut self, record: MasterRecord) {
        self.staged.push(MASTERS.put(record.number, &record));
        self.masters.insert(record.number, record);
        self.publish_masters();
    }

    fn publish_masters(&mut self) {
        let apis = Vec::from_iter(
            self.masters.values().flat_map(|it| it.contact.api.first()).map(String::as_str),
        );
        let header =
            (self.cluster_meta.last_master > 1).then(|| apis.join(",").try_into().ok()).flatten();
        self.tree.set_has_siblings(self.masters.len() > 1);
        self.directory.send_modify(|directory| directory.masters = header);
        self.after_commit(|fleet| {
            fleet.renew_own();
            fleet.zones.is_stale = true;
        });
    }
}
