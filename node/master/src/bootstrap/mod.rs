//! A master's start: it founds a fleet, joins one, recovers one, or opens the store that it has.

mod addresses;
mod last_contact;
mod new_epoch;
mod recovery;

use anyhow::{Context, anyhow, ensure};
use covey_base::disk;
use covey_link::MasterContact;
use covey_pki::{Authority, SecretKey};

pub(crate) use self::addresses::advertise;
pub(crate) use self::last_contact::LastContact;
use crate::config::Config;
use crate::credentials::{ADMIN_PROFILE, Member, to_record};
use crate::raft::{IfMissing, Storage};
use crate::store::{
    self, ADMIN_ID, CLUSTER_META, ClusterMeta, FIRST_MASTER, MASTERS, ReadTables, USERS, UserRecord,
};

/// Returns a member that has its number.
pub(crate) async fn open(
    config: &Config,
    contact: &MasterContact,
) -> anyhow::Result<(Member, Storage)> {
    let name = config.name.clone().unwrap_or_else(covey_base::host_name);
    recovery::clean_up(&config.data)?;
    if let Some(file) = &config.restore {
        recovery::restore(config, file, name.clone(), contact)?;
    } else if config.promote {
        let member = load_member(config)?.with_context(|| {
            format!("there is no standby in {} to promote", config.data.display())
        })?;
        recovery::promote(config, member, contact).await.context("cannot promote this master")?;
    }
    let mut member = match load_member(config)? {
        Some(member) => member,
        None => Member::new(&config.data.join(store::FOLDER), name.clone())?,
    };
    let storage = match member.number {
        Some(number) => reopen(config, &mut member, number)?,
        None => {
            // An earlier try to join may have been under another name.
            member.rename(name)?;
            create(config, &mut member, contact).await?
        }
    };
    Ok((member, storage))
}

/// The error with which a master stops when it has been removed or replaced.
pub(crate) fn dismissed(reason: &str) -> anyhow::Error {
    anyhow!(
        "this master is out of its fleet for good: {reason}. To bring it back, join with an empty data folder"
    )
}

fn load_member(config: &Config) -> anyhow::Result<Option<Member>> {
    match Member::load(&config.data.join(store::FOLDER))? {
        Some(Member { dismissal: Some(reason), .. }) => Err(dismissed(&reason)),
        member => Ok(member),
    }
}

fn reopen(config: &Config, member: &mut Member, number: u32) -> anyhow::Result<Storage> {
    if config.name.as_ref().is_some_and(|name| !name.eq_ignore_ascii_case(&member.name)) {
        tracing::warn!("--name is ignored: this master is {}", member.name);
    }
    if config.join.is_some() && number == FIRST_MASTER {
        tracing::warn!(
            "--join is ignored: this master has founded a fleet of its own; to join another, use an empty data folder"
        );
    }
    if member.was_promoted && !config.promote {
        member.was_promoted = false;
        member.save()?;
    }
    let failed = |error| store::explain_failure(&config.data, error);
    let storage =
        Storage::open(&config.data.join(store::FOLDER), IfMissing::Fail).map_err(failed)?;
    if config.standby {
        let record = storage.state().get(MASTERS, number).map_err(|error| failed(error.into()))?;
        if record.is_some_and(|it| !it.is_standby) {
            tracing::warn!("--standby is ignored: this master has a vote");
        }
    }
    Ok(storage)
}

async fn create(
    config: &Config,
    member: &mut Member,
    contact: &MasterContact,
) -> anyhow::Result<Storage> {
    if config.join.is_none() {
        ensure!(
            !config.standby && config.token.is_none(),
            "--standby and --token need --join, with the address of a master"
        );
        ensure!(
            !config.data.join(ADMIN_PROFILE).exists(),
            "{} has an admin.toml and no store; use --restore, or move the profile away to found a new fleet",
            config.data.display()
        );
    }
    let folder = config.data.join(store::FOLDER);
    disk::create_private_folder(&folder)?;
    member.save()?;
    let storage = Storage::open(&folder, IfMissing::Create)
        .map_err(|error| store::explain_failure(&config.data, error))?;
    match &config.join {
        Some(address) => member.join(config, address, contact).await?,
        None => found_fleet(member, &storage, contact)?,
    }
    Ok(storage)
}

fn found_fleet(
    member: &mut Member,
    storage: &Storage,
    contact: &MasterContact,
) -> anyhow::Result<()> {
    let authority = to_record(&Authority::generate(covey_base::wall_time())?)?;
    let admin_key = SecretKey::generate();
    let rows = vec![
        CLUSTER_META
            .put((), &ClusterMeta::new(authority, covey_base::random(), admin_key.to_pem())),
        MASTERS.put(FIRST_MASTER, &member.voter_record(FIRST_MASTER, contact)?),
        USERS.put(ADMIN_ID, &UserRecord::admin(admin_key.public().0.into())),
    ];
    storage.start_afresh(FIRST_MASTER, &contact.join, rows)?;
    member.number = Some(FIRST_MASTER);
    tracing::info!("created a new fleet");
    member.save()
}
