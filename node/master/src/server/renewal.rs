//! Keeps this master's certificates and files up to date, and replaces an `admin.toml` that has been deleted.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use covey_master_core::request::ResetAdmin;
use covey_master_core::{ApiError, Input};
use covey_pki::SecretKey;
use tokio::time::{sleep, timeout};

use super::Server;
use super::role::Role;
use crate::bootstrap::LastContact;
use crate::credentials::ADMIN_PROFILE;
use crate::leader::Leader;
use crate::raft::{PeerRequest, ask};
use crate::store::{CLUSTER_META, ReadTables};

const POLL_EVERY: Duration = Duration::from_millis(250);
const POLL_AT_START_EVERY: Duration = Duration::from_millis(10);
const NOTE_CONTACT_EVERY: Duration = Duration::from_secs(1);
const RESET_TIMEOUT: Duration = Duration::from_secs(5);

/// Fails only at the start, when an operator is looking. Later errors are logged.
pub(super) async fn keep_files_current(server: &Server) -> anyhow::Result<Infallible> {
    let node = &server.node;
    let had_profile = server.member.lock().expect("no holder panics").has_profile;
    if had_profile && !node.config.data.join(ADMIN_PROFILE).exists() {
        replace_admin_key(server).await?;
    }
    let mut is_serving = false;
    let mut committed_at_start = None;
    let mut noted_heartbeat = None::<Instant>;
    let mut logged_line = String::new();
    loop {
        match node.certificates.refresh(&node.store, &node.router) {
            Ok(is_renewed) => {
                if is_renewed && let Some(leader) = server.roles.leader() {
                    leader.notify(Input::CertificateRenewed).await;
                }
            }
            Err(error) if !is_serving => return Err(error),
            Err(error) => {
                let line = format!(
                    "cannot bring this master's certificates and files up to date: {error:#}"
                );
                if line != logged_line {
                    tracing::error!("{line}");
                    logged_line = line;
                }
            }
        }
        committed_at_start =
            committed_at_start.or(server.election.last_heartbeat().map(|it| it.committed));
        // A standby that has only just joined would be promoted without the fleet's hosts.
        let has_copy = || had_profile || has_caught_up(server, committed_at_start);
        if !is_serving
            && node.certificates.has_written_admin_files()
            && server.roles.knows_leader()
            && has_copy()
        {
            announce(server)?;
            is_serving = true;
        }
        if let Some(heartbeat) = server.election.last_heartbeat()
            && noted_heartbeat.is_none_or(|noted| heartbeat.at >= noted + NOTE_CONTACT_EVERY)
        {
            let at = covey_base::wall_time() - heartbeat.at.elapsed();
            let contact = LastContact { at, committed: heartbeat.committed };
            let data = node.config.data.clone();
            // Elections are watched on this task too, and must go on while the disk hangs.
            tokio::task::spawn_blocking(move || contact.save(&data)).await?;
            noted_heartbeat = Some(heartbeat.at);
        }
        sleep(if is_serving { POLL_EVERY } else { POLL_AT_START_EVERY }).await;
    }
}

/// Shuts out every copy of `admin.toml`. Each master then writes a new one.
pub(super) async fn reset_admin(leader: &Leader) -> Result<(), ApiError> {
    let key = SecretKey::generate();
    leader.ask(ResetAdmin { key_pem: key.to_pem(), public_key: key.public().0.into() }).await
}

/// Whether this master leads, or has applied all that the leader had committed when it first heard from it.
fn has_caught_up(server: &Server, committed: Option<u64>) -> bool {
    let applied = server.node.replica.metrics().last_applied.map_or(0, |it| it.index);
    server.roles.leader().is_some() || committed.is_some_and(|committed| applied >= committed)
}

fn announce(server: &Server) -> anyhow::Result<()> {
    let mut member = server.member.lock().expect("no holder panics");
    if !member.has_profile {
        member.has_profile = true;
        member.save()?;
    }
    let own = &server.node.peers.own;
    tracing::info!(
        "master {}: agents join at {}, the API is at https://{}",
        own.name,
        own.contact.join,
        own.contact.api[0]
    );
    Ok(())
}

/// Whoever holds a master's disk can always get back in, by deleting `admin.toml`.
async fn replace_admin_key(server: &Server) -> anyhow::Result<()> {
    let node = &server.node;
    let stored_key = || anyhow::Ok(node.store.get(CLUSTER_META, ())?.map(|it| it.admin_key));
    node.certificates.renew(&node.store, &node.router)?;
    let old = stored_key()?;
    while stored_key()? == old {
        let reset = async {
            match server.roles.current() {
                Role::Leader(state) => Ok(reset_admin(&state.leader).await?),
                Role::Follower { number, address } => {
                    ask(&mut node.peers.dial(number, &address).await?, &PeerRequest::ResetAdmin)
                        .await
                }
                Role::NoLeader => anyhow::bail!("there is no leader"),
            }
        };
        let is_committed = matches!(timeout(RESET_TIMEOUT, reset).await, Ok(Ok(())));
        // A follower applies the commit a little later, and must not ask for a second key meanwhile.
        let deadline =
            Instant::now() + if is_committed { RESET_TIMEOUT } else { POLL_AT_START_EVERY };
        while stored_key()? == old && Instant::now() < deadline {
            sleep(POLL_AT_START_EVERY).await;
        }
    }
    Ok(())
}
