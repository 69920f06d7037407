//! The masters as the leader sees them, and the steps that bring Raft's membership in line with the store.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use covey_api::{MasterInfo, MasterRole};
use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers, LogId};
use tokio::time::sleep;

use super::{Metrics, Replica};
use crate::store::{MASTERS, MasterRecord, ReadTables};

const POLL_EVERY: Duration = Duration::from_millis(200);
const ONLINE_WITHIN: Duration = Duration::from_secs(2);
/// A master that is fewer commits behind has caught up, since a busy leader is always a few ahead.
const CAUGHT_UP_WITHIN: u64 = 100;

pub(crate) enum Step {
    /// Raft's membership matches the store, or must wait for a master to catch up.
    None,
    Change(ChangeMembers<u64, BasicNode>),
    /// This master has left Raft's membership, and the store can forget it.
    Forget(u32),
}

pub(crate) fn describe(replica: &Replica) -> anyhow::Result<Vec<MasterInfo>> {
    let metrics = replica.metrics();
    let voters = replica.settled_voters()?;
    let peers = &replica.peers;
    let mut masters = Vec::new();
    for record in peers.store.all(MASTERS) {
        let MasterRecord { number, name, contact, is_standby, is_leaving, .. } = record?;
        let is_own = number == peers.own.number;
        let role = if is_leaving {
            MasterRole::Leaving
        } else if is_own {
            MasterRole::Leader
        } else if is_standby {
            MasterRole::Standby
        } else if voters.contains(&number.into()) {
            MasterRole::Follower
        } else {
            MasterRole::Joining
        };
        let index = |id: Option<LogId<u64>>| id.map_or(0, |id| id.index);
        let behind = index(metrics.last_applied).saturating_sub(index(matched(&metrics, number)));
        let online = is_own || peers.has_answered(number, ONLINE_WITHIN);
        masters.push(MasterInfo {
            name,
            id: number,
            role,
            online,
            error: peers.last_failure(number).filter(|_| !online),
            behind: if is_own { 0 } else { behind },
            join: contact.join,
            api: contact.api.into_iter().next().unwrap_or_default(),
        });
    }
    Ok(masters)
}

/// Like [`describe`], but asks each master whether it is there.
pub(crate) async fn probe(replica: &Replica) -> anyhow::Result<Vec<MasterInfo>> {
    let peers = &replica.peers;
    let probe = async |master: MasterInfo| {
        let online =
            master.id == peers.own.number || peers.probe(master.id, &master.join).await.is_some();
        MasterInfo { online, ..master }
    };
    Ok(join_all(describe(replica)?.into_iter().map(probe)).await)
}

/// Returns the name of a master that may not have applied all that had been committed before the call.
pub(crate) async fn find_lagging(replica: &Replica) -> anyhow::Result<Option<String>> {
    let wanted = replica.metrics().last_applied;
    let deadline = Instant::now() + ONLINE_WITHIN;
    let lags =
        |number| number != replica.peers.own.number && matched(&replica.metrics(), number) < wanted;
    let masters = describe(replica)?;
    while masters.iter().any(|it| lags(it.id)) && Instant::now() < deadline {
        sleep(POLL_EVERY).await;
    }
    // A follower applies an entry only once a later heartbeat has told it that the entry is committed.
    if masters.len() > 1 {
        sleep(2 * POLL_EVERY).await;
    }
    let lagging = probe(replica).await?.into_iter().find(|it| !it.online || lags(it.id));
    Ok(lagging.map(|it| it.name))
}

pub(crate) fn next_step(replica: &Replica) -> anyhow::Result<Step> {
    let metrics = replica.metrics();
    let members = metrics.membership_config.membership();
    // A leader has died between the two halves of a change. An empty change completes it.
    if members.get_joint_config().len() > 1 {
        return Ok(Step::Change(ChangeMembers::AddVoterIds(BTreeSet::new())));
    }
    for MasterInfo { id: number, role, online, behind, join, .. } in describe(replica)? {
        let id = u64::from(number);
        let ids = BTreeSet::from([id]);
        let has_caught_up =
            online && matched(&metrics, number).is_some() && behind < CAUGHT_UP_WITHIN;
        return Ok(Step::Change(match (role, members.get_node(&id)) {
            (MasterRole::Leaving, None) => return Ok(Step::Forget(number)),
            (MasterRole::Leaving, _) if members.voter_ids().any(|it| it == id) => {
                ChangeMembers::RemoveVoters(ids)
            }
            (MasterRole::Leaving, _) => ChangeMembers::RemoveNodes(ids),
            (_, None) => ChangeMembers::AddNodes([(id, BasicNode::new(join))].into()),
            (MasterRole::Joining, _) if has_caught_up => ChangeMembers::AddVoterIds(ids),
            _ => continue,
        }));
    }
    Ok(Step::None)
}

/// The last entry that this master is known to have.
fn matched(metrics: &Metrics, number: u32) -> Option<LogId<u64>> {
    *metrics.replication.as_ref()?.get(&number.into())?
}
