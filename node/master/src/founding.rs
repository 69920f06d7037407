//! A fleet's first start, and the files by which its admin reaches it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use covey_api::Profile;
use covey_link::{Authority, Principal, PublicKey, SecretKey, disk};

use crate::raft::Replica;
use crate::store::{CHARTER, Charter};

/// The first user's number and name.
pub(crate) const ADMIN: (u32, &str) = (1, "admin");

pub(crate) async fn load_or_found(replica: &Replica) -> anyhow::Result<Charter> {
    if let Some(charter) = replica.state().get(CHARTER, ())? {
        return Ok(charter);
    }
    let charter = Charter {
        authority: Authority::generate()?,
        epoch: 1,
        secret: covey_link::random().into(),
        earlier_secret: None,
        rotated_ms: 0,
    };
    replica.commit(vec![CHARTER.put((), &charter)]).await?;
    tracing::info!("created a new fleet");
    Ok(charter)
}

/// Writes `ca.pem` and `admin.toml`, and gives the latter's key. An existing profile keeps it, with fresh addresses.
pub(crate) fn write_files(
    data: &Path,
    authority: &Authority,
    advertised: &Advertised,
) -> anyhow::Result<PublicKey> {
    let path = data.join("admin.toml");
    disk::replace(&data.join("ca.pem"), authority.trusted().as_bytes(), 0o644)?;
    let certify = |key| authority.issue(Principal::User(ADMIN.0), ADMIN.1, key, Authority::LONG);
    let mut profile = match path.exists() {
        true => Profile::load(&path)?,
        false => {
            let key = SecretKey::generate();
            Profile::new(ADMIN.1, &key, certify(key.public())?)
        }
    };
    anyhow::ensure!(
        authority.has_issued(&profile.credentials),
        "{} belongs to another fleet than the store beside it; restore that store, or move the \
         profile away to go on with a new fleet",
        path.display()
    );
    profile.masters.clone_from(&advertised.api);
    let key = profile.identity()?.key().public();
    if profile.credentials.edition != authority.edition() {
        profile.credentials = certify(key)?;
    }
    profile.save(&path).map(|()| key)
}

/// The addresses at which others can reach this master.
#[derive(Clone)]
pub(crate) struct Advertised {
    pub(crate) join: String,
    /// Best first, and never empty.
    pub(crate) api: Vec<String>,
    /// What the API's certificate must be good for.
    pub(crate) names: Vec<String>,
}

impl Advertised {
    /// A port in `advertise` is the one for agents.
    pub(crate) fn new(
        advertise: Option<&str>,
        agents: SocketAddr,
        api: SocketAddr,
    ) -> Result<Self, String> {
        let join = match advertise {
            Some(address) => covey_link::with_port(address, agents.port())?,
            None => SocketAddr::new(reachable_ips(agents)[0], agents.port()).to_string(),
        };
        let host =
            advertise.and(join.rsplit_once(':')).map(|(host, _)| host.trim_matches(['[', ']']));
        let mut names: Vec<_> = host.into_iter().map(String::from).collect();
        names.extend(reachable_ips(api).iter().map(IpAddr::to_string));
        names.dedup();
        let api = names
            .iter()
            .map(|name| covey_link::with_port(name, api.port()))
            .collect::<Result<_, _>>()?;
        names.extend([covey_link::host_name(), "localhost".into()]);
        Ok(Self { join, api, names })
    }
}

fn reachable_ips(listening: SocketAddr) -> Vec<IpAddr> {
    if !listening.ip().is_unspecified() {
        return vec![listening.ip()];
    }
    let served = |ip: &IpAddr| listening.is_ipv6() || ip.is_ipv4();
    covey_link::local_ips()
        .into_iter()
        .filter(served)
        .take(8)
        .chain([Ipv4Addr::LOCALHOST.into()])
        .collect()
}
