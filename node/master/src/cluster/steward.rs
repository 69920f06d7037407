//! The leader brings Raft's membership to match the masters that the store names, one step at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use covey_api::{MasterInfo, MasterRole};
use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers};

use super::Master;
use crate::fleet::Mailbox;
use crate::store::{MASTERS, MasterRecord};

const LOOK_EVERY: Duration = Duration::from_millis(200);
const ONLINE_WITHIN: Duration = Duration::from_secs(2);
/// A busy leader is always a few commits ahead.
const CAUGHT_UP: u64 = 100;

impl Master {
    pub(super) async fn steward(self: Arc<Self>, mailbox: Mailbox) {
        loop {
            if let Err(error) = self.take_step(&mailbox).await {
                tracing::warn!("cannot change the cluster yet: {error:#}");
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// As the leader sees them.
    pub(crate) fn describe_masters(&self) -> anyhow::Result<Vec<MasterInfo>> {
        let (metrics, voters) = (self.replica.metrics(), self.replica.settled_voters()?);
        let describe = |MasterRecord { number, name, contact, is_standby, is_leaving, .. }| {
            let (id, is_own) = (u64::from(number), number == self.peers.number);
            let matched =
                metrics.replication.as_ref().and_then(|all| *all.get(&id)?).map(|it| it.index);
            let role = match voters.contains(&id) {
                _ if is_leaving => MasterRole::Leaving,
                _ if is_own => MasterRole::Leader,
                _ if is_standby => MasterRole::Standby,
                true => MasterRole::Follower,
                false => MasterRole::Joining,
            };
            let behind = if is_own {
                0
            } else {
                metrics.last_applied.map_or(0, |it| it.index).saturating_sub(matched.unwrap_or(0))
            };
            let online = is_own || self.peers.has_answered(number, ONLINE_WITHIN);
            MasterInfo {
                name,
                id: number,
                role,
                online,
                error: self.peers.last_failure(number).filter(|_| !online),
                behind,
                join: contact.join,
                api: contact.api.into_iter().next().unwrap_or_default(),
            }
        };
        self.replica.state().all(MASTERS).map(|record| record.map(describe)).collect()
    }

    /// The same, but each has been asked just now whether it is there.
    pub(crate) async fn probe_masters(&self) -> anyhow::Result<Vec<MasterInfo>> {
        let probe = async |it: MasterInfo| {
            let is_own = it.id == self.peers.number;
            let online = is_own || self.peers.probe(it.id, &it.join, &self.contact).await.is_some();
            MasterInfo { online, ..it }
        };
        Ok(join_all(self.describe_masters()?.into_iter().map(probe)).await)
    }

    /// A master that may not have applied all that had been committed when this was called.
    pub(crate) async fn find_laggard(&self) -> anyhow::Result<Option<String>> {
        let (wanted, until) = (self.replica.metrics().last_applied, Instant::now() + ONLINE_WITHIN);
        let lacks = |number: u32| {
            let matched =
                self.replica.metrics().replication.and_then(|all| *all.get(&number.into())?);
            number != self.peers.number && matched < wanted
        };
        let masters = self.describe_masters()?;
        while masters.iter().any(|it| lacks(it.id)) && Instant::now() < until {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        // A follower applies a commit only once it has heard that it is one.
        if masters.len() > 1 {
            tokio::time::sleep(2 * LOOK_EVERY).await;
        }
        Ok(self
            .probe_masters()
            .await?
            .into_iter()
            .find(|it| !it.online || lacks(it.id))
            .map(|it| it.name))
    }

    async fn take_step(&self, mailbox: &Mailbox) -> anyhow::Result<()> {
        let (raft, metrics) = (&self.replica.raft, self.replica.metrics());
        let members = metrics.membership_config.membership();
        // A leader has died between the two halves of a change.
        if members.get_joint_config().len() > 1 {
            return Ok(raft
                .change_membership(ChangeMembers::AddVoterIds(BTreeSet::new()), false)
                .await
                .map(drop)?);
        }
        for MasterInfo { id: number, role, online, behind, join, .. } in self.describe_masters()? {
            let (id, ids) = (u64::from(number), BTreeSet::from([number.into()]));
            let has_any = metrics
                .replication
                .as_ref()
                .is_some_and(|all| all.get(&id).is_some_and(Option::is_some));
            let change = match (role, members.get_node(&id)) {
                (MasterRole::Leaving, None) => {
                    return Ok(mailbox.change(move |fleet| fleet.forget_master(number)).await?);
                }
                (MasterRole::Leaving, _) if members.voter_ids().any(|it| it == id) => {
                    ChangeMembers::RemoveVoters(ids)
                }
                (MasterRole::Leaving, _) => ChangeMembers::RemoveNodes(ids),
                (_, None) => ChangeMembers::AddNodes([(id, BasicNode::new(join))].into()),
                (MasterRole::Joining, _) if online && has_any && behind < CAUGHT_UP => {
                    ChangeMembers::AddVoterIds(ids)
                }
                _ => continue,
            };
            return Ok(raft.change_membership(change, false).await.map(drop)?);
        }
        Ok(())
    }
}
