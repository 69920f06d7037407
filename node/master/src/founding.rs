//! A master's start: it founds a fleet, joins one, recovers one, or opens the store that it has.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, ensure};
use covey_base::disk;
use covey_link::MasterContact;
use covey_pki::{Authority, SecretKey};

use crate::Config;
use crate::cluster::member::Member;
use crate::cluster::recovery::{self, STORE};
use crate::raft::Storage;
use crate::store::{CLUSTER_META, ClusterMeta, MASTERS, MasterRecord};

/// The first user's number and name.
pub(crate) const ADMIN: (u32, &str) = (1, "admin");
const FIRST_MASTER: u32 = 1;

/// Also gives the master's number.
pub(crate) async fn open(
    config: &Config,
    contact: &MasterContact,
) -> anyhow::Result<(Member, u32, Storage)> {
    let (store, name) =
        (config.data.join(STORE), config.name.clone().unwrap_or_else(covey_base::host_name));
    let failed = |error| recovery::store_failed(&config.data, error);
    let load = || {
        let member = Member::load(&store)?;
        member
            .as_ref()
            .and_then(|it| it.dismissal.as_deref())
            .map(recovery::dismissed)
            .map_or(Ok(member), Err)
    };
    recovery::tidy(&config.data)?;
    if let Some(file) = &config.restore {
        recovery::restore(config, file, name.clone(), contact)?;
    } else if config.promote {
        let member = load()?.with_context(|| {
            format!("there is no standby in {} to promote", config.data.display())
        })?;
        recovery::promote(config, member, contact).await.context("cannot promote this master")?;
    }
    let mut member = load()?.map_or_else(|| Member::new(&store, name.clone()), Ok)?;
    if let Some(number) = member.number {
        if config.name.is_some() && !name.eq_ignore_ascii_case(&member.name) {
            tracing::warn!("--name is ignored: this master is {}", member.name);
        }
        if config.join.is_some() && number == FIRST_MASTER {
            tracing::warn!(
                "--join is ignored: this master has founded a fleet of its own; to join another, use an empty data folder"
            );
        }
        if !config.promote && std::mem::take(&mut member.was_promoted) {
            member.save()?;
        }
        let storage = Storage::open(&store, false).map_err(failed)?;
        if config.standby
            && storage
                .state()
                .get(MASTERS, number)
                .map_err(failed)?
                .is_some_and(|it| !it.is_standby)
        {
            tracing::warn!("--standby is ignored: this master has a vote");
        }
        return Ok((member, number, storage));
    }

    let joins = config.standby || config.token.is_some();
    ensure!(
        config.join.is_some() || !joins,
        "--standby and --token need --join, with the address of a master"
    );
    ensure!(
        config.join.is_some() || !config.data.join("admin.toml").exists(),
        "{} has an admin.toml and no store; use --restore, or move the profile away to found a new fleet",
        config.data.display()
    );
    member.name = Member::new(&store, name)?.name;
    disk::create_private_folder(&store)?;
    member.save()?;
    let storage = Storage::open(&store, true).map_err(failed)?;
    match &config.join {
        Some(address) => member.join(config, address, contact).await?,
        None => found(&mut member, &storage, contact)?,
    }
    let number = member.number.context("it has no number")?;
    Ok((member, number, storage))
}

fn found(member: &mut Member, storage: &Storage, contact: &MasterContact) -> anyhow::Result<()> {
    let cluster_meta = ClusterMeta {
        authority: Authority::generate(covey_base::wall_time())?,
        epoch: 1,
        secret: covey_base::random().into(),
        earlier_secret: None,
        rotated_ms: 0,
        admin_key: SecretKey::generate().to_pem(),
        last_master: FIRST_MASTER,
        removed: Vec::new(),
        deposed: Vec::new(),
        first_free_host: 1,
    };
    let (name, key) = (member.name.clone(), member.key()?.public().0.into());
    let own = MasterRecord {
        number: FIRST_MASTER,
        name,
        key,
        contact: contact.clone(),
        is_standby: false,
        is_leaving: false,
    };
    storage.start_afresh(
        FIRST_MASTER,
        &contact.join,
        vec![CLUSTER_META.put((), &cluster_meta), MASTERS.put(FIRST_MASTER, &own)],
    )?;
    member.number = Some(FIRST_MASTER);
    tracing::info!("created a new fleet");
    member.save()
}

/// A port in `given` is the one for agents.
pub(crate) fn advertise(
    given: Option<&str>,
    agents: SocketAddr,
    api: SocketAddr,
) -> Result<MasterContact, covey_hosts::InvalidAddress> {
    let join = match given {
        Some(address) => covey_hosts::with_port(address, agents.port())?,
        None => SocketAddr::new(reachable_ips(agents)[0], agents.port()).to_string(),
    };
    let host = given.and(join.rsplit_once(':')).map(|(host, _)| host.trim_matches(['[', ']']));
    let mut names: Vec<_> = host.into_iter().map(String::from).collect();
    names.extend(reachable_ips(api).iter().map(IpAddr::to_string));
    names.dedup();
    let api = names
        .iter()
        .map(|name| covey_hosts::with_port(name, api.port()))
        .collect::<Result<_, _>>()?;
    names.extend([covey_base::host_name(), "localhost".into()]);
    Ok(MasterContact { join, api, names })
}

fn reachable_ips(listening: SocketAddr) -> Vec<IpAddr> {
    if !listening.ip().is_unspecified() {
        return vec![listening.ip()];
    }
    let served = |ip: &IpAddr| listening.is_ipv6() || ip.is_ipv4();
    covey_base::local_ips()
        .into_iter()
        .filter(served)
        .take(8)
        .chain([Ipv4Addr::LOCALHOST.into()])
        .collect()
}
