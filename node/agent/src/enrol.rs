//! How a host gets its certificate, and keeps it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use covey_job::Key;
use covey_job::wire::{EnrolReply, EnrolRequest, MAX_DOWN_BYTES};
use covey_link::{
    Certificate, DialError, Identity, JoinToken, Link, MASTER_PORT, SecretKey, disk, frame,
};
use serde::{Deserialize, Serialize};

use crate::Config;
use crate::backoff::Backoff;
use crate::journal::Journal;

const FORMAT: u32 = 1;
const KEY_FILE: &str = "key.pem";
const ENROLMENT_FILE: &str = "enrolment.toml";
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Enrolment {
    pub(crate) name: String,
    pub(crate) master: String,
    pub(crate) identity: Identity,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    name: String,
    master: String,
    certificate: String,
    ca: String,
}

pub(crate) async fn load_or_enrol(config: &Config) -> anyhow::Result<Enrolment> {
    let join = config.join.as_deref().map(|join| covey_link::with_port(join, MASTER_PORT));
    let join = join.transpose().map_err(|error| anyhow!("--join: {error}"))?;
    let path = config.data.join(ENROLMENT_FILE);
    let unusable = || format!("cannot use {}", path.display());
    let mut stored = match disk::read_if_present(&path)? {
        Some(text) => toml::from_str(&text).with_context(unusable)?,
        None => enrol(config, join.clone()).await?,
    };
    let format = stored.format;
    ensure!(format == FORMAT, "{} has format {format}, from a newer covey", path.display());
    if config.name.as_ref().is_some_and(|name| !name.eq_ignore_ascii_case(&stored.name)) {
        tracing::warn!("--name is ignored: this host is enrolled as {}", stored.name);
    }
    if let Some(join) = join.filter(|join| *join != stored.master) {
        stored.master = join;
        stored.save(&config.data)?;
    }
    let key = read_key(&config.data)?.with_context(|| format!("{KEY_FILE} is missing"));
    let (certificate, ca) =
        (Certificate::from_pem(&stored.certificate), Certificate::from_pem(&stored.ca));
    let identity =
        key.and_then(|key| Identity::new(key, certificate?, ca?)).with_context(unusable)?;
    Ok(Enrolment { name: stored.name, master: stored.master, identity })
}

async fn enrol(config: &Config, join: Option<String>) -> anyhow::Result<Stored> {
    let (Some(master), Some(token)) = (join, &config.token) else {
        bail!(
            "this host is not enrolled yet: start it with --join and --token (`covey token create`)"
        );
    };
    let token: JoinToken = token.parse().map_err(anyhow::Error::msg)?;
    let name = config.name.clone().unwrap_or_else(covey_link::host_name);
    covey_hosts::check_name("host name", &name).map_err(anyhow::Error::msg)?;
    // Kept before it is used, so that a host that dies before the reply can ask again as itself.
    let key = match read_key(&config.data)? {
        Some(key) => key,
        None => {
            let key = SecretKey::generate();
            Journal::create(&config.data)?;
            disk::replace(&config.data.join(KEY_FILE), key.to_pem().as_bytes(), 0o600)?;
            key
        }
    };

    let mut backoff = Backoff::new();
    loop {
        match ask(&master, &token, &name, &key).await {
            Ok((EnrolReply::Enrolled { name, certificate }, ca)) => {
                let certificate = Certificate::from_der(certificate.into_vec()).to_pem();
                let stored = Stored { format: FORMAT, name, master, certificate, ca: ca.to_pem() };
                stored.save(&config.data)?;
                return Ok(stored);
            }
            Ok((EnrolReply::Refused { reason }, _)) => {
                bail!("{master} refused to enrol {name}: {reason}")
            }
            Err(error @ DialError::OtherFleet(_)) => {
                bail!("{error} than the one that made this token")
            }
            Err(error) => tracing::warn!("cannot enrol yet: {error}"),
        }
        tokio::time::sleep(backoff.next()).await;
    }
}

async fn ask(
    master: &str,
    token: &JoinToken,
    name: &str,
    key: &SecretKey,
) -> Result<(EnrolReply, Certificate), DialError> {
    let (mut link, ca) = Link::dial_to_enrol(token, master).await?;
    let request = EnrolRequest {
        secret: token.secret().to_vec().into(),
        name: name.into(),
        key: Key::new(key.public().0),
        proof: link.prove_key(key).into(),
    };
    let exchange = async {
        frame::write(&mut link.stream, &request).await?;
        tokio::time::timeout(REPLY_TIMEOUT, frame::read(&mut link.stream, MAX_DOWN_BYTES)).await?
    };
    Ok((exchange.await.map_err(|error| DialError::Failed(master.into(), error))?, ca))
}

fn read_key(data: &Path) -> anyhow::Result<Option<SecretKey>> {
    let path = data.join(KEY_FILE);
    let key = disk::read_if_present(&path)?.map(|pem| SecretKey::from_pem(&pem)).transpose();
    key.with_context(|| format!("cannot use {}", path.display()))
}

impl Stored {
    fn save(&self, data: &Path) -> anyhow::Result<()> {
        disk::replace(&data.join(ENROLMENT_FILE), toml::to_string(self)?.as_bytes(), 0o644)
            .map(drop)
    }
}
