//! How a host gets its certificate, and keeps it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use covey_base::{Backoff, disk};
use covey_hosts::with_port;
use covey_link::{DialError, Enrolled, Link, Listener, MASTER_PORT, PEER_PORT, first_to_answer};
use covey_pki::{Credentials, Identity, JoinToken, SecretKey};
use covey_wire::HostSecret;
use serde::{Deserialize, Serialize};

use crate::Config;
use crate::journal_file;
use crate::uplink::StoredUplinkConfig;

const FORMAT: u32 = 1;
const KEY_FILE: &str = "key.pem";
const ENROLMENT_FILE: &str = "enrolment.toml";

pub(crate) struct Enrolment {
    pub(crate) name: String,
    pub(crate) join: Vec<String>,
    pub(crate) identity: Arc<Identity>,
    pub(crate) secret: HostSecret,
    data: PathBuf,
    given_join: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    name: String,
    /// The `--join` address as it was given. A relay that its parent dials may have none.
    join: Option<String>,
    #[serde(flatten)]
    credentials: Credentials,
    /// The host's secret, in hex.
    secret: String,
}

impl Enrolment {
    pub(crate) fn store(&self, renewed: Enrolled) -> anyhow::Result<()> {
        Stored::new(renewed, self.given_join.clone())?.save(&self.data)
    }
}

#[derive(Clone, Copy)]
enum Retry {
    Never,
    UntilItWorks,
}

impl Retry {
    fn tolerate(self, error: impl std::fmt::Display) -> anyhow::Result<()> {
        match self {
            Self::Never => bail!("cannot enrol: {error}"),
            Self::UntilItWorks => tracing::warn!("cannot enrol yet: {error}"),
        }
        Ok(())
    }
}

/// A host's name in its fleet.
pub enum EnrolledAs {
    Already(String),
    Newly(String),
}

/// Enrols this host if it has not enrolled, and runs no agent. It fails if the fleet is out of reach.
pub async fn enrol_now(config: &Config) -> anyhow::Result<EnrolledAs> {
    if let Some(enrolment) = load(&config.data)? {
        // A token from before a rotation of the CA does not fit either, but comes with the same address.
        if let Some(token) = config.token.as_ref().filter(|_| config.join != enrolment.given_join) {
            let token: JoinToken = token.parse().map_err(anyhow::Error::msg)?;
            ensure!(
                token.fits(&enrolment.identity.credentials()),
                "this host is {} in another fleet than the token's; to move it, run `covey service remove` and delete {}",
                enrolment.name,
                config.data.display()
            );
        }
        return Ok(EnrolledAs::Already(enrolment.name));
    }
    let _lock = disk::lock_folder(&config.data)?;
    let listener = Listener::bind(config.listen, PEER_PORT)?;
    Ok(EnrolledAs::Newly(
        enrol(config, &addresses(&config.join)?, &listener, Retry::Never).await?.name,
    ))
}

pub(crate) async fn load_or_enrol(
    config: &Config,
    listener: &Listener,
) -> anyhow::Result<Enrolment> {
    let given = addresses(&config.join)?;
    let path = config.data.join(ENROLMENT_FILE);
    let unusable = || format!("cannot use {}", path.display());
    let mut stored = match disk::read_if_present(&path)? {
        Some(text) => disk::parse_toml(&text, FORMAT).with_context(unusable)?,
        None => enrol(config, &given, listener, Retry::UntilItWorks).await?,
    };
    if config.name.as_ref().is_some_and(|name| !name.eq_ignore_ascii_case(&stored.name)) {
        tracing::warn!("--name is ignored: this host is enrolled as {}", stored.name);
    }
    if config.join.is_some() && config.join != stored.join {
        StoredUplinkConfig::forget(&config.data);
        stored.join.clone_from(&config.join);
        stored.save(&config.data)?;
    }
    open(&config.data, stored).with_context(unusable)
}

/// Reads the enrolment, and changes nothing. Returns `None` for a host that has not enrolled.
pub(crate) fn load(data: &Path) -> anyhow::Result<Option<Enrolment>> {
    let path = data.join(ENROLMENT_FILE);
    let opened =
        disk::read_if_present(&path)?.map(|text| open(data, disk::parse_toml(&text, FORMAT)?));
    opened.transpose().with_context(|| format!("cannot use {}", path.display()))
}

fn open(data: &Path, stored: Stored) -> anyhow::Result<Enrolment> {
    let key = read_key(data)?.with_context(|| format!("{KEY_FILE} is missing"));
    let Stored { name, join, credentials, secret, .. } = stored;
    let identity = key.and_then(|key| Identity::new(key, credentials))?.into();
    let secret = HostSecret((*blake3::Hash::from_hex(secret)?.as_bytes()).into());
    Ok(Enrolment {
        join: addresses(&join)?,
        name,
        identity,
        secret,
        data: data.into(),
        given_join: join,
    })
}

/// The addresses that `--join` stands for. Without a port, it may name a master or a relay.
pub(crate) fn addresses(join: &Option<String>) -> anyhow::Result<Vec<String>> {
    let each =
        join.iter().flat_map(|join| [MASTER_PORT, PEER_PORT].map(|port| with_port(join, port)));
    let mut addresses =
        each.collect::<Result<Vec<_>, _>>().map_err(|error| anyhow!("--join: {error}"))?;
    addresses.dedup();
    Ok(addresses)
}

async fn enrol(
    config: &Config,
    join: &[String],
    listener: &Listener,
    retry: Retry,
) -> anyhow::Result<Stored> {
    let Some(token) = &config.token else {
        bail!(
            "this host is not enrolled yet: start it with --join and --token (`covey token create`)"
        );
    };
    let token: JoinToken = token.parse().map_err(anyhow::Error::msg)?;
    let name = config.name.clone().unwrap_or_else(covey_base::host_name);
    covey_hosts::check_name("host name", &name).map_err(anyhow::Error::msg)?;
    // The key is stored before it is used, so that a host that dies before the reply can ask again as itself.
    let key = match read_key(&config.data)? {
        Some(key) => key,
        None => {
            let key = SecretKey::generate();
            journal_file::create(&config.data)?;
            disk::replace(&config.data.join(KEY_FILE), key.to_pem().as_bytes(), 0o600)?;
            key
        }
    };

    if join.is_empty() {
        tracing::warn!("there is no --join, so this host waits for a parent relay to dial it");
    }
    let mut backoff = Backoff::new(Backoff::FOR_HOSTS);
    loop {
        let link = tokio::select! {
            dialled = dial(join, config.proxy.as_deref(), &token, retry, &mut backoff), if !join.is_empty() => dialled?,
            called = listener.enrol_when_dialled(&token) => called,
        };
        match link.enrol(&token, &name, &key).await {
            Ok(Ok(enrolled)) => {
                let stored = Stored::new(enrolled, config.join.clone())?;
                return stored.save(&config.data).map(|()| stored);
            }
            Ok(Err(reason)) => bail!("the master refused to enrol {name}: {reason}"),
            Err(error) => retry.tolerate(error)?,
        }
        tokio::time::sleep(backoff.wait()).await;
    }
}

async fn dial(
    join: &[String],
    proxy: Option<&str>,
    token: &JoinToken,
    retry: Retry,
    backoff: &mut Backoff,
) -> anyhow::Result<Link> {
    loop {
        match first_to_answer(join, |address| Link::dial_to_enrol(token, address, proxy)).await {
            Ok(dialled) => return Ok(dialled),
            Err(error @ DialError::OtherFleet(_)) => {
                bail!("{error} than the one that made this token")
            }
            Err(error) => retry.tolerate(error)?,
        }
        tokio::time::sleep(backoff.wait()).await;
    }
}

fn read_key(data: &Path) -> anyhow::Result<Option<SecretKey>> {
    let path = data.join(KEY_FILE);
    let key = disk::read_if_present(&path)?.map(|pem| SecretKey::from_pem(&pem)).transpose();
    key.with_context(|| format!("cannot use {}", path.display()))
}

impl Stored {
    fn new(
        Enrolled { name, credentials, secret }: Enrolled,
        join: Option<String>,
    ) -> anyhow::Result<Self> {
        let secret = blake3::Hash::from(*secret.context("the master gave no secret")?).to_string();
        Ok(Self { format: FORMAT, name, join, credentials, secret })
    }

    fn save(&self, data: &Path) -> anyhow::Result<()> {
        disk::replace(&data.join(ENROLMENT_FILE), toml::to_string(self)?.as_bytes(), 0o600)
            .map(drop)
    }
}
