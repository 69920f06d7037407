//! The masters that the fleet should have, and the state of its CA. A driver makes Raft's membership follow.

use std::collections::BTreeMap;

use covey_api_types::{MasterInfo, MasterRole};
use covey_hosts::MasterContact;
use covey_types::{HostId, Key, Timestamp};
use covey_wire::HostSecret;

use crate::api::{CertificateOrder, Effect, Subject};
use crate::context::{Context, Event};
use crate::error::ApiError;
use crate::store::{
    AuthorityRecord, CLUSTER_META, ClusterMeta, FIRST_MASTER, MASTERS, MasterRecord, ReadTables,
    Store, StoreError,
};

/// Standbys count too.
const MAX_MASTERS: usize = 9;

pub(crate) struct Cluster {
    meta: ClusterMeta,
    masters: BTreeMap<u32, MasterRecord>,
}

/// A master that asks to join.
pub(crate) struct NewMaster {
    pub(crate) name: String,
    pub(crate) key: Key,
    pub(crate) contact: MasterContact,
    pub(crate) is_standby: bool,
}

impl Cluster {
    pub(crate) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let meta = store.get(CLUSTER_META, ())?.ok_or(StoreError::Missing("a fleet".into()))?;
        let masters = store.all(MASTERS).map(|row| row.map(|master| (master.number, master)));
        Ok(Self { meta, masters: masters.collect::<Result<_, _>>()? })
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.meta.epoch
    }

    pub(crate) fn first_free_host(&self) -> HostId {
        HostId(self.meta.first_free_host)
    }

    pub(crate) fn has_had_several_masters(&self) -> bool {
        self.meta.last_master > FIRST_MASTER
    }

    pub(crate) fn masters(&self) -> &BTreeMap<u32, MasterRecord> {
        &self.masters
    }

    /// The addresses at which hosts look for the leader.
    pub(crate) fn join_addresses(&self) -> Vec<String> {
        self.masters.values().map(|master| master.contact.join.clone()).collect()
    }

    /// Returns the number of a master that has joined with this key before, and never got the reply.
    pub(crate) fn find_rejoining(&self, new: &NewMaster) -> Option<u32> {
        self.find_clash(new).filter(|known| known.key == new.key).map(|known| known.number)
    }

    pub(crate) fn add_master(&mut self, cx: &mut Context, new: NewMaster) -> Result<u32, ApiError> {
        if let Some(MasterRecord { name, contact, .. }) = self.find_clash(&new) {
            return Err(ApiError::conflict(format!(
                "{name}, at {}, is a master already; choose another --name and address, or first run `covey cluster remove {name}`",
                contact.join
            )));
        }
        if self.masters.len() >= MAX_MASTERS {
            return Err(ApiError::conflict(format!("a fleet can have {MAX_MASTERS} masters")));
        }
        self.meta.last_master += 1;
        self.save_meta(cx);
        let NewMaster { name, key, contact, is_standby } = new;
        let number = self.meta.last_master;
        self.save_master(
            cx,
            MasterRecord { number, name, key, contact, is_standby, is_leaving: false },
        );
        Ok(number)
    }

    pub(crate) fn move_master(&mut self, cx: &mut Context, number: u32, contact: MasterContact) {
        if let Some(old) = self.masters.get(&number)
            && old.contact != contact
            && contact.check().is_ok()
        {
            self.save_master(cx, MasterRecord { contact, ..old.clone() });
        }
    }

    /// Marks a master as leaving, unless the others could then elect no leader.
    pub(crate) fn remove_master(
        &mut self,
        cx: &mut Context,
        name: &str,
        all: &[MasterInfo],
    ) -> Result<MasterInfo, ApiError> {
        let found = all.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
        let Some((leaving, record)) =
            found.filter_map(|it| Some((it, self.masters.get(&it.id)?))).next()
        else {
            return Err(ApiError::not_found(format!("there is no master named {name}")));
        };
        let votes = |it: &MasterInfo| matches!(it.role, MasterRole::Leader | MasterRole::Follower);
        let stays = |it: &MasterInfo| {
            it.id != leaving.id && self.masters.get(&it.id).is_some_and(|it| !it.is_leaving)
        };
        let voters = Vec::from_iter(all.iter().filter(|it| votes(it) && stays(it)));
        let online = voters.iter().filter(|it| it.online).count();
        if votes(leaving) && 2 * online <= voters.len() {
            return Err(ApiError::conflict(match voters.len() {
                0 => format!("{name} is the only master with a vote"),
                left => format!(
                    "that would leave no majority: {online} of the other {left} voting masters are online"
                ),
            }));
        }
        self.save_master(cx, MasterRecord { is_leaving: true, ..record.clone() });
        Ok(MasterInfo { role: MasterRole::Leaving, ..leaving.clone() })
    }

    pub(crate) fn forget_master(&mut self, cx: &mut Context, number: u32) {
        if self.masters.remove(&number).is_some() {
            self.meta.removed.push(number);
            self.save_meta(cx);
            cx.stage(MASTERS.delete(number));
            self.publish_masters(cx);
        }
    }

    pub(crate) fn publish_masters(&self, cx: &mut Context) {
        let addresses =
            self.masters.values().filter_map(|master| master.contact.api.first().cloned());
        cx.effect(Effect::MastersChanged {
            api_addresses: self.has_had_several_masters().then(|| addresses.collect()),
            has_siblings: self.masters.len() > 1,
        });
        cx.emit_after_commit(Event::MastersStored);
    }

    pub(crate) fn set_admin_key(&mut self, cx: &mut Context, key_pem: String) {
        self.meta.admin_key = key_pem;
        self.save_meta(cx);
    }

    pub(crate) fn authority(&self) -> &AuthorityRecord {
        &self.meta.authority
    }

    pub(crate) fn rotated_at(&self) -> Timestamp {
        self.meta.rotated_at
    }

    /// The secret of a host whose certificate is of this generation. `None` if that CA has been retired.
    pub(crate) fn host_secret(&self, host: HostId, generation: u32) -> Option<HostSecret> {
        // A CA has two generations: that of its rotation, and that after the old CA's retirement.
        let rotations_ago =
            self.meta.authority.generation.div_ceil(2).checked_sub(generation.div_ceil(2))?;
        let fleet_secret = match rotations_ago {
            0 => self.meta.secret,
            1 => self.meta.earlier_secret?,
            _ => return None,
        };
        Some(HostSecret::derive(&fleet_secret, host))
    }

    pub(crate) fn order_certificate(
        &self,
        cx: &Context,
        subject: Subject,
        name: &str,
    ) -> CertificateOrder {
        let authority = self.meta.authority.clone();
        let secret = match subject {
            Subject::Host(host) => self.host_secret(host, authority.generation),
            Subject::Master(_) | Subject::User(_) => None,
        };
        CertificateOrder { subject, name: name.into(), authority, issued_at: cx.now.wall, secret }
    }

    /// Replaces the CA. The hosts' secrets go with it, since whoever had the one had the others.
    pub(crate) fn rotate_ca(
        &mut self,
        cx: &mut Context,
        next: AuthorityRecord,
        secret: [u8; 32],
    ) -> Result<(), ApiError> {
        if self.meta.authority.is_rotating()
            || next.generation != self.meta.authority.generation + 1
        {
            return Err(ApiError::conflict(
                "a rotation is under way; end it with `covey ca retire`",
            ));
        }
        self.meta.authority = next;
        self.meta.earlier_secret = Some(std::mem::replace(&mut self.meta.secret, secret.into()));
        self.meta.rotated_at = cx.now.wall;
        self.save_meta(cx);
        cx.emit_after_commit(Event::AuthorityStored);
        Ok(())
    }

    /// Ends a rotation, after which the old CA is not trusted.
    pub(crate) fn retire_ca(&mut self, cx: &mut Context) {
        if self.meta.authority.is_rotating() {
            self.meta.authority.generation += 1;
            self.meta.earlier_secret = None;
            self.save_meta(cx);
            cx.emit_after_commit(Event::AuthorityStored);
        }
    }

    fn find_clash(&self, new: &NewMaster) -> Option<&MasterRecord> {
        let clashes = |known: &&MasterRecord| {
            known.name.eq_ignore_ascii_case(&new.name) || known.contact.join == new.contact.join
        };
        self.masters.values().find(clashes)
    }

    fn save_meta(&self, cx: &mut Context) {
        cx.stage(CLUSTER_META.put((), &self.meta));
    }

    fn save_master(&mut self, cx: &mut Context, record: MasterRecord) {
        cx.stage(MASTERS.put(record.number, &record));
        self.masters.insert(record.number, record);
        self.publish_masters(cx);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{contact, context};

    fn info(id: u32, online: bool) -> MasterInfo {
        let role = if id == 1 { MasterRole::Leader } else { MasterRole::Follower };
        MasterInfo {
            name: format!("m{id}"),
            id,
            role,
            online,
            error: None,
            behind: 0,
            join: String::new(),
            api: String::new(),
        }
    }

    fn new_master(id: u8) -> NewMaster {
        NewMaster {
            name: format!("m{id}"),
            key: [id; 32].into(),
            contact: contact(id),
            is_standby: false,
        }
    }

    #[test]
    fn a_master_is_not_removed_if_the_rest_would_lack_a_majority() {
        let mut cx = context();
        let mut cluster = Cluster::load(&*cx.store).unwrap();
        assert_eq!(cluster.add_master(&mut cx, new_master(2)), Ok(2));
        assert_eq!(cluster.add_master(&mut cx, new_master(3)), Ok(3));
        assert_eq!(cluster.find_rejoining(&new_master(3)), Some(3));
        let masters = [info(1, true), info(2, true), info(3, false)];
        let error = cluster.remove_master(&mut cx, "m2", &masters).unwrap_err();
        assert!(error.message().contains("1 of the other 2"), "{error}");
        assert_eq!(
            cluster.remove_master(&mut cx, "M3", &masters).unwrap().role,
            MasterRole::Leaving
        );
    }

    #[test]
    fn a_hosts_old_secret_lasts_until_the_old_ca_is_retired() {
        let mut cx = context();
        let mut cluster = Cluster::load(&*cx.store).unwrap();
        let old = cluster.host_secret(HostId(1), 0);
        let next = AuthorityRecord { generation: 1, ..AuthorityRecord::default() };
        cluster.rotate_ca(&mut cx, next.clone(), [9; 32]).unwrap();
        assert!(cluster.rotate_ca(&mut cx, next, [8; 32]).is_err());
        let new = cluster.host_secret(HostId(1), 1);
        assert_eq!(cluster.host_secret(HostId(1), 0), old);
        assert_ne!(new, old);
        cluster.retire_ca(&mut cx);
        assert_eq!(cluster.host_secret(HostId(1), 0), None);
        assert_eq!(cluster.host_secret(HostId(1), 1), new);
        assert_eq!(cluster.host_secret(HostId(1), 2), new);
    }
}
