//! Starts the fleet's next epoch, from a backup or from a standby's copy.
//!
//! The new store is made beside the old, and takes its place whole.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use covey_api::AuditRecord;
use covey_base::{disk, frame, unix_ms};
use covey_link::MasterContact;
use covey_types::{UnixMs, format_duration};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::member::Member;
use super::peers::Peers;
use crate::Config;
use crate::certifier::Certifier;
use crate::fleet::timestamp;
use crate::raft::Storage;
use crate::store::{
    AUDIT, AUDIT_HEAD, CLUSTER_META, FLOWS, HISTORY, JOBS, MASTERS, MasterRecord, SCHEDULES, State,
    TOKENS, UNFINISHED,
};

pub(crate) const STORE: &str = "store";
const NEXT: &str = "store.next";
const FORMER: &str = "store.former";
const LOOK_FOR: Duration = Duration::from_secs(8);
/// Hosts that enrolled after the copy was made hold numbers which it does not know of.
const HOST_NUMBER_GAP: u32 = 1_000_000;

/// A follower's last word from the leader, to the second.
#[derive(Serialize, Deserialize)]
pub(super) struct Contact {
    pub(super) at_ms: UnixMs,
    pub(super) committed: u64,
}

impl Contact {
    const FILE: &str = "store/contact";

    /// It is only for a report, and so is not made durable.
    pub(super) fn save(&self, data: &Path) {
        let (path, new) = (data.join(Self::FILE), data.join(Self::FILE).with_extension("new"));
        _ = fs::write(&new, frame::encode(self)).and_then(|()| fs::rename(new, path));
    }
}

/// Undoes a recovery that was cut short, or clears up after one that was not.
pub(crate) fn tidy(data: &Path) -> anyhow::Result<()> {
    if data.join(FORMER).exists() && !data.join(STORE).exists() {
        fs::rename(data.join(FORMER), data.join(STORE))?;
    }
    let mut left =
        [NEXT, FORMER].map(|name| data.join(name)).into_iter().filter(|path| path.exists());
    Ok(left.try_for_each(fs::remove_dir_all)?)
}

pub(crate) fn restore(
    config: &Config,
    file: &Path,
    name: String,
    contact: &MasterContact,
) -> anyhow::Result<()> {
    let (next, data) = (config.data.join(NEXT), config.data.display());
    ensure!(
        !config.data.join(STORE).exists(),
        "{data} has a store already; restore into an empty folder, or start without --restore"
    );
    let restore = || {
        let (backup, member) = (File::open(file)?, Member::new(&next, name)?);
        disk::create_private_folder(&next)?;
        let storage = Storage::open(&next, true)?;
        storage.state().load(backup)?;
        let how =
            format!("restored {} from a backup{}", member.name, last_record(&storage.state())?);
        refound(storage, member, contact, &how)
    };
    let restored = restore().and_then(|()| swap_in(&config.data));
    tidy(&config.data)
        .and(restored)
        .with_context(|| format!("cannot restore from {}", file.display()))
}

pub(crate) async fn promote(
    config: &Config,
    member: Member,
    contact: &MasterContact,
) -> anyhow::Result<()> {
    let (storage, next) = (Storage::open(&config.data.join(STORE), false)?, config.data.join(NEXT));
    let (state, number) = (storage.state(), member.number.context("it has not joined a fleet")?);
    let cluster_meta =
        state.get(CLUSTER_META, ())?.context("it never got a copy of the fleet's state")?;
    let mut others = state.all(MASTERS).collect::<anyhow::Result<Vec<_>>>()?;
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
    let identity = Certifier::new(config, &member, Some(&cluster_meta), contact)?.identity;
    let peers = Peers::new(number, member.name.clone(), identity, state.clone());
    let voters = Vec::from_iter(others.iter().filter(|it| !it.is_standby));
    ensure_gone(&peers, &voters, voters.len() + usize::from(!is_standby), contact).await?;

    // The old store stays as it is, in case this fails.
    disk::create_private_folder(&next)?;
    state.checkpoint(&next.join("state"))?;
    let new = Storage::open(&next, true)?;
    let last = new.apply_log_of(&storage)?;
    let heard = fs::read(config.data.join(Contact::FILE))
        .ok()
        .and_then(|it| frame::decode::<Contact>(&it).ok());
    let behind = heard.map_or(
        "how far behind it was is not known".into(),
        |Contact { at_ms, committed }| {
            let ago = format_duration(unix_ms().saturating_sub(at_ms) / 1000 * 1000);
            format!(
                "it last heard from the leader at {}, {ago} ago, and was then {} commits behind",
                timestamp(at_ms),
                committed.saturating_sub(last)
            )
        },
    );
    let how = format!("promoted {}{}; {behind}", member.name, last_record(&new.state())?);
    drop((storage, state, peers));
    let mut member = member.moved_to(&next);
    member.was_promoted = true;
    refound(new, member, contact, &how)?;
    swap_in(&config.data).and_then(|()| tidy(&config.data))
}

/// A promotion stops the others for good, so a slow link or an election must not pass for their loss.
async fn ensure_gone(
    peers: &Peers,
    others: &[&MasterRecord],
    voters: usize,
    own: &MasterContact,
) -> anyhow::Result<()> {
    tracing::info!("looking for the other masters, for {}s", LOOK_FOR.as_secs());
    let look = async |it: &&MasterRecord| {
        let insist = async {
            loop {
                match peers.ask_for_leader(it.number, &it.contact.join, own).await {
                    Ok(has_leader) => return has_leader,
                    Err(_) => tokio::time::sleep(LOOK_FOR / 20).await,
                }
            }
        };
        Some((it.name.clone(), tokio::time::timeout(LOOK_FOR, insist).await.ok()?))
    };
    let found = Vec::from_iter(join_all(others.iter().map(look)).await.into_iter().flatten());
    if let Some(reason) = &*peers.dismissal.borrow() {
        return Err(dismissed(reason));
    }
    let has_majority = 2 * (found.len() + voters - others.len()) > voters;
    match found.iter().find(|(_, has_leader)| *has_leader || has_majority) {
        Some((name, _)) => {
            Err(anyhow!("{name} is still at work, in a majority; stop the other masters first"))
        }
        None => Ok(()),
    }
}

/// A member that has a number keeps it, and will tell the masters that it replaces to stop.
fn refound(
    storage: Storage,
    mut member: Member,
    contact: &MasterContact,
    how: &str,
) -> anyhow::Result<()> {
    let (state, mut changes) = (storage.state(), Vec::new());
    let mut cluster_meta = state.get(CLUSTER_META, ())?.context("it holds no fleet")?;
    // By the clock, so that it also passes epochs which began after this copy was made.
    cluster_meta.epoch = (cluster_meta.epoch + 1).max(unix_ms() / 1000);
    let last_host = crate::fleet::last_host(&state, &cluster_meta)?;
    cluster_meta.first_free_host =
        last_host.checked_add(HOST_NUMBER_GAP).context("the fleet has no host numbers left")?;
    cluster_meta.deposed.clear();
    for old in state.all(MASTERS) {
        let MasterRecord { number, contact, .. } = old?;
        changes.push(MASTERS.delete(number));
        cluster_meta.deposed.extend(
            member.number.is_some_and(|own| own != number).then_some((number, contact.join)),
        );
    }
    cluster_meta.last_master += u32::from(member.number.is_none());
    let (number, key) =
        (*member.number.get_or_insert(cluster_meta.last_master), member.key()?.public().0.into());
    let own = MasterRecord {
        number,
        name: member.name.clone(),
        key,
        contact: contact.clone(),
        is_standby: false,
        is_leaving: false,
    };
    changes.extend([CLUSTER_META.put((), &cluster_meta), MASTERS.put(number, &own)]);
    // They may have been spent since.
    for token in state.all(TOKENS) {
        changes.push(TOKENS.delete((*token?.hash).into()));
    }
    let mut paused = Vec::new();
    for plan in state.all(UNFINISHED) {
        let mut plan = plan?;
        let mut job = state.get(JOBS, plan.job)?.context("it lacks one of its jobs")?;
        (job.is_inherited, job.is_suspended, plan.absent) = (true, true, Vec::new());
        changes.extend([JOBS.put(job.id, &job), UNFINISHED.put(job.id, &plan)]);
        paused.extend(job.step_of.is_none().then(|| job.id.to_string()));
    }
    for plan in state.all(FLOWS) {
        let mut flow = state.get(JOBS, plan?.job)?.context("it lacks one of its flows")?;
        flow.is_suspended = true;
        changes.push(JOBS.put(flow.id, &flow));
        paused.push(flow.id.to_string());
    }
    let mut schedules = String::new();
    for schedule in state.all(SCHEDULES) {
        let mut schedule = schedule?;
        if !std::mem::replace(&mut schedule.is_paused, true) {
            changes.push(SCHEDULES.put(schedule.key(), &schedule));
            schedules += if schedules.is_empty() { "; these schedules are paused: " } else { " " };
            schedules += &schedule.name;
        }
    }
    let paused = if paused.is_empty() {
        "no job was unfinished".into()
    } else {
        format!("these jobs are paused: {}", paused.join(" "))
    };
    let (mut head, detail) = (
        state.get(AUDIT_HEAD, ())?.unwrap_or_default(),
        format!("{how}; the epoch is now {}; {paused}{schedules}", cluster_meta.epoch),
    );
    tracing::warn!("{detail}");
    let (time, actor, action) = (timestamp(unix_ms()), "the master".into(), "change".into());
    let record = head.append(AuditRecord {
        time,
        actor,
        action,
        detail: covey_report::plain_text(&detail),
        ..AuditRecord::default()
    });
    let (mut history, row) =
        (state.get(HISTORY, ())?.unwrap_or_default(), AUDIT.put(record.number, &record));
    history.audit_bytes += row.size_bytes() as u64;
    changes.extend([row, AUDIT_HEAD.put((), &head), HISTORY.put((), &history)]);
    storage.start_afresh(number, &contact.join, changes)?;
    member.save()
}

fn last_record(state: &State) -> anyhow::Result<String> {
    let last = state.down_from(AUDIT, u64::MAX).next().transpose()?;
    Ok(last.map_or(String::new(), |it| {
        format!(", whose audit log ends at record {} of {}", it.number, it.time)
    }))
}

fn swap_in(data: &Path) -> anyhow::Result<()> {
    if data.join(STORE).exists() {
        fs::rename(data.join(STORE), data.join(FORMER))?;
    }
    fs::rename(data.join(NEXT), data.join(STORE))?;
    Ok(File::open(data)?.sync_all()?)
}

pub(crate) fn dismissed(reason: &str) -> anyhow::Error {
    anyhow!(
        "this master is out of its fleet for good: {reason}. To bring it back, join with an empty data folder"
    )
}

pub(crate) fn store_failed(data: &Path, fault: anyhow::Error) -> anyhow::Error {
    let advice = match format!("{fault:#}") {
        cause if cause.contains("No space left") => "make room, and start the master again",
        _ => {
            "if it is damaged, use `covey cluster remove` and join again with an empty data folder, or else --restore a backup"
        }
    };
    anyhow!("cannot use the store in {}: {fault:#}; {advice}", data.display())
}
