//! A relay that answers every ping for its hosts, each in a message of its own. It costs far less
//! than they would, and so leaves the machine to the master.

use anyhow::{Context, bail};
use covey_base::frame;
use covey_link::Link;
use covey_pki::{Identity, JoinToken, Principal, SecretKey};
use covey_report::Outcome;
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, Key};
use covey_wire::{Contact, Down, Hello, HostSecret, MAX_DOWN_BYTES, Up, WRAPPING_BYTES};
use futures_util::{StreamExt, TryStreamExt, stream};

const ENROLMENTS_AT_ONCE: usize = 32;

pub(crate) async fn run(count: u32, master: &str, token: &JoinToken) -> anyhow::Result<()> {
    let hosts = stream::iter(1..=count).map(|number| enrol(format!("s{number}"), master, token));
    let hosts: Vec<_> = hosts.buffered(ENROLMENTS_AT_ONCE).try_collect().await?;
    let (relay, secret) = enrol("chorus".into(), master, token).await?;
    let mut link = Link::dial_upstream(&relay, master, None).await?;
    let contact = Contact { address: "127.0.0.1:1".into(), ..Contact::default() };
    let hello = Hello { contact, ..Hello::default() };
    let own = id_of(&relay)?;
    let secrets = hosts.iter().map(|(host, secret)| Ok((id_of(host)?, *secret)));
    let secrets = secrets.collect::<anyhow::Result<std::collections::HashMap<_, _>>>()?;
    let from = |host, key, message: &Up| Up::From {
        hosts: vec![host],
        key,
        frame: encode(message),
        is_bulk: false,
    };
    frame::write(
        &mut link.stream,
        &secret.authenticate_hello(covey_wire::tree::MASTER, hello.clone()),
    )
    .await?;
    loop {
        let mut answers = Vec::new();
        match frame::read(&mut link.stream, MAX_DOWN_BYTES + WRAPPING_BYTES).await? {
            Down::Welcome { .. } => {
                for (host, secret) in &hosts {
                    let key = Some(Key::new(host.key().public().0));
                    frame::append(
                        &mut answers,
                        &from(id_of(host)?, key, &secret.authenticate_hello(own, hello.clone())),
                    );
                }
            }
            Down::For { hosts, frame } => {
                let Some(Down::Start { job, .. }) = decode(&frame) else { continue };
                let result = Up::Result { job, outcome: Outcome::ok().into() };
                for host in hosts {
                    frame::append(
                        &mut answers,
                        &from(host, None, &secrets[&host].authenticate_up(result.clone())),
                    );
                }
            }
            Down::Heartbeat { .. } => frame::append(&mut answers, &Up::Heartbeat),
            _ => {}
        }
        frame::write_bytes(&mut link.stream, &answers).await?;
    }
}

fn id_of(host: &Identity) -> anyhow::Result<HostId> {
    let Principal::Host(id) = host.principal() else { bail!("it is not a host") };
    Ok(HostId(id))
}

async fn enrol(
    name: String,
    master: &str,
    token: &JoinToken,
) -> anyhow::Result<(Identity, HostSecret)> {
    let key = SecretKey::generate();
    let link = Link::dial_to_enrol(token, master, None).await?;
    let enrolled = link.enrol(token, &name, &key).await?.map_err(anyhow::Error::msg)?;
    let secret = HostSecret(enrolled.secret.context("the master gave no secret")?);
    Ok((Identity::new(key, enrolled.credentials)?, secret))
}
