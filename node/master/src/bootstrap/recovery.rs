//! Recovers a fleet from a backup, or from a standby's copy.
//!
//! The new store is made beside the old, and takes its place whole.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use covey_base::{disk, wall_time};
use covey_link::MasterContact;
use covey_master_core::rfc3339;
use covey_types::format_duration;
use futures_util::future::join_all;

use super::{LastContact, dismissed, new_epoch};
use crate::config::Config;
use crate::credentials::{Member, OwnCertificates};
use crate::raft::{IfMissing, OwnMaster, Peers, Storage};
use crate::store::{AUDIT, CLUSTER_META, Database, FOLDER, MASTERS, MasterRecord, ReadTables};

const NEXT_FOLDER: &str = "store.next";
const FORMER_FOLDER: &str = "store.former";
/// How long a promotion looks for the other masters.
const SEARCH_TIME: Duration = Duration::from_secs(8);

/// Undoes a recovery that was cut short, or clears up after one that was not.
pub(super) fn clean_up(data: &Path) -> anyhow::Result<()> {
    if data.join(FORMER_FOLDER).exists() && !data.join(FOLDER).exists() {
        fs::rename(data.join(FORMER_FOLDER), data.join(FOLDER))?;
    }
    for left_over in [data.join(NEXT_FOLDER), data.join(FORMER_FOLDER)] {
        if left_over.exists() {
            fs::remove_dir_all(left_over)?;
        }
    }
    Ok(())
}

pub(super) fn restore(
    config: &Config,
    file: &Path,
    name: String,
    contact: &MasterContact,
) -> anyhow::Result<()> {
    let next = config.data.join(NEXT_FOLDER);
    ensure!(
        !config.data.join(FOLDER).exists(),
        "{} has a store already; restore into an empty folder, or start without --restore",
        config.data.display()
    );
    let restore = || {
        let backup = File::open(file)?;
        let member = Member::new(&next, name)?;
        disk::create_private_folder(&next)?;
        let storage = Storage::open(&next, IfMissing::Create)?;
        storage.state().load(backup)?;
        let how = format!(
            "restored {} from a backup{}",
            member.name,
            describe_audit_end(&storage.state())?
        );
        new_epoch::begin(storage, member, contact, &how)?;
        swap_in(&config.data)
    };
    let restored = restore();
    clean_up(&config.data)
        .and(restored)
        .with_context(|| format!("cannot restore from {}", file.display()))
}

pub(super) async fn promote(
    config: &Config,
    member: Member,
    contact: &MasterContact,
) -> anyhow::Result<()> {
    let storage = Storage::open(&config.data.join(FOLDER), IfMissing::Fail)?;
    let store = storage.state();
    let number = member.number.context("it has not joined a fleet")?;
    let meta = store.get(CLUSTER_META, ())?.context("it never got a copy of the fleet's state")?;
    let mut others = store.all(MASTERS).collect::<Result<Vec<_>, _>>()?;
    let is_standby = others.iter().any(|it| it.number == number && it.is_standby);
    others.retain(|it| it.number != number);
    // The flag may have been left in a unit file.
    if !is_standby && (member.was_promoted || others.is_empty()) {
        let why = if others.is_empty() {
            "this is the only master"
        } else {
            "it was given at the last start too; to promote again, first start once without it"
        };
        tracing::warn!("--promote is ignored: {why}");
        return Ok(());
    }
    let identity = OwnCertificates::new(config, &member, Some(&meta), contact)?.identity;
    let own = OwnMaster { number, name: member.name.clone(), contact: contact.clone() };
    let peers = Peers::new(own, identity, store.clone());
    others.retain(|it| !it.is_standby);
    ensure_no_majority(&peers, &others, usize::from(!is_standby)).await?;

    // The old store stays as it is, in case the promotion fails.
    let next = config.data.join(NEXT_FOLDER);
    disk::create_private_folder(&next)?;
    store.checkpoint(&next.join("state"))?;
    let copy = Storage::open(&next, IfMissing::Create)?;
    let last_index = copy.apply_log_of(&storage)?;
    let how = format!(
        "promoted {}{}; {}",
        member.name,
        describe_audit_end(&copy.state())?,
        describe_lag(&config.data, last_index)
    );
    drop((storage, store, peers));
    let mut member = member.moved_to(&next);
    member.was_promoted = true;
    new_epoch::begin(copy, member, contact, &how)?;
    swap_in(&config.data)?;
    clean_up(&config.data)
}

/// A promotion stops the other masters for good, so a slow link or an election must not pass for their
/// loss. `own_votes` is zero for a standby, and else one.
async fn ensure_no_majority(
    peers: &Peers,
    other_voters: &[MasterRecord],
    own_votes: usize,
) -> anyhow::Result<()> {
    tracing::info!("looking for the other masters, for {}s", SEARCH_TIME.as_secs());
    let search = async |master: &MasterRecord| {
        let keep_asking = async {
            loop {
                match peers.ask_for_leader(master.number, &master.contact.join).await {
                    Ok(has_leader) => return has_leader,
                    Err(_) => tokio::time::sleep(SEARCH_TIME / 20).await,
                }
            }
        };
        let has_leader = tokio::time::timeout(SEARCH_TIME, keep_asking).await.ok()?;
        Some((master.name.clone(), has_leader))
    };
    let found =
        Vec::from_iter(join_all(other_voters.iter().map(search)).await.into_iter().flatten());
    if let Some(reason) = &*peers.dismissal.borrow() {
        return Err(dismissed(reason));
    }
    let has_majority = 2 * (found.len() + own_votes) > other_voters.len() + own_votes;
    if let Some((name, _)) = found.iter().find(|(_, has_leader)| *has_leader || has_majority) {
        bail!("{name} is still running, and has a majority; stop the other masters first");
    }
    Ok(())
}

fn describe_lag(data: &Path, last_index: u64) -> String {
    let Some(LastContact { at, committed }) = LastContact::load(data) else {
        return "how far behind it was is not known".into();
    };
    let ago = format_duration(wall_time().since(at).as_secs() * 1000);
    let behind = committed.saturating_sub(last_index);
    format!(
        "it last heard from the leader at {}, {ago} ago, and was then {behind} commits behind",
        rfc3339(at)
    )
}

fn describe_audit_end(store: &Database) -> anyhow::Result<String> {
    Ok(match store.down_from(AUDIT, u64::MAX).next().transpose()? {
        Some(last) => format!(", whose audit log ends at record {} of {}", last.number, last.time),
        None => String::new(),
    })
}

fn swap_in(data: &Path) -> anyhow::Result<()> {
    if data.join(FOLDER).exists() {
        fs::rename(data.join(FOLDER), data.join(FORMER_FOLDER))?;
    }
    fs::rename(data.join(NEXT_FOLDER), data.join(FOLDER))?;
    Ok(File::open(data)?.sync_all()?)
}
