//! Looks at this host as its agent would, whether or not that is running, and changes nothing.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use covey_base::frame;
use covey_link::probe::{self, Probed, WANTED_BUFFER_BYTES};
use covey_link::{Link, PEER_PORT};
use covey_types::{format_duration, format_size};
use covey_wire::tree::Dial;
use covey_wire::{Down, MAX_DOWN_BYTES};
use futures_util::future::join_all;
use serde::Serialize;

use crate::Config;
use crate::enrol::{self, Enrolment};
use crate::uplink::StoredUplinkConfig;

const NOTABLE_SKEW_MS: u64 = 30_000;
const LEAST_FREE_BYTES: u64 = 100_000_000;
const AMPLE_FREE_BYTES: u64 = 4_000_000_000;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    pub status: Health,
    pub detail: String,
    /// What to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Ok,
    Skipped,
    Warning,
    Failed,
}

impl std::fmt::Display for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The result of one check.
struct Finding {
    status: Health,
    detail: String,
    advice: Option<String>,
}

/// The address of a master or relay that has answered, and what its probe showed.
type Reached = (String, Probed);

/// Runs every check. `instead` is a master or relay to try in place of those that the agent would.
pub async fn examine(config: &Config, instead: Option<String>) -> anyhow::Result<Vec<Check>> {
    let enrolment = enrol::load(&config.data);
    let known = enrolment.as_ref().ok().and_then(Option::as_ref);
    let proxy = config.proxy.as_deref();
    let (reachability, reached) = check_reach(upstreams(config, known, instead)?, proxy).await;
    let reached = reached.as_ref();
    let findings = [
        ("reachability", reachability),
        ("port", check_port(config, reached).await),
        ("clock", check_clock(reached)),
        ("certificate", check_certificate(config, &enrolment, reached).await),
        ("udp", check_udp(reached).await),
        ("socket buffers", check_buffers()),
        ("disk", check_disk(&config.data)),
    ];
    let check =
        |(check, Finding { status, detail, advice })| Check { check, status, detail, advice };
    Ok(findings.map(check).into())
}

/// The addresses of each master or relay that the host may dial. `None` if the host waits to be dialled.
fn upstreams(
    config: &Config,
    known: Option<&Enrolment>,
    instead: Option<String>,
) -> anyhow::Result<Option<Vec<Vec<String>>>> {
    let stored = StoredUplinkConfig::load(&config.data).get().filter(|_| instead.is_none());
    let mut upstreams = match stored {
        Some(stored) if stored.border.as_ref().is_some_and(|rules| rules.dial == Dial::Down) => {
            return Ok(None);
        }
        Some(stored) => {
            stored.upstreams.iter().map(|upstream| upstream.addresses.clone()).collect()
        }
        None => match (enrol::addresses(&instead.or(config.join.clone()))?, known) {
            (given, Some(enrolment)) if given.is_empty() => vec![enrolment.join.clone()],
            (given, _) => vec![given],
        },
    };
    upstreams.retain(|addresses| !addresses.is_empty());
    Ok(Some(upstreams))
}

async fn check_reach(
    upstreams: Option<Vec<Vec<String>>>,
    proxy: Option<&str>,
) -> (Finding, Option<Reached>) {
    let Some(upstreams) = upstreams else { return (skipped("this relay's parent dials it"), None) };
    let reach = async |addresses: &Vec<String>| {
        let answers = join_all(addresses.iter().map(|it| probe::probe(it, proxy))).await;
        let mut errors = Vec::new();
        for (address, answer) in addresses.iter().zip(answers) {
            match answer {
                Ok(probed) => return Ok((address.clone(), probed)),
                Err(error) => errors.push(format!("{address}: {error}")),
            }
        }
        Err(errors.join("; "))
    };
    let answers = join_all(upstreams.iter().map(reach)).await;
    let errors =
        Vec::from_iter(answers.iter().filter_map(|it| it.as_ref().err().cloned())).join("; ");
    let reached = answers.into_iter().flatten().next();
    let advice = "start that daemon, or let TCP through to it";
    let finding = match &reached {
        None if upstreams.is_empty() => failed(
            "it knows of no master or relay".into(),
            "give --join HOST:PORT, or the agent's --data or --config".into(),
        ),
        None => failed(errors, advice.into()),
        Some((address, _)) if !errors.is_empty() => {
            warning(format!("{address} answers, but not {errors}"), advice.into())
        }
        Some((address, probed)) => {
            fine(format!("{address} answers in {:.1} ms", probed.round_trip.as_secs_f64() * 1000.0))
        }
    };
    (finding, reached)
}

/// Dials the agent's own port. A firewall on the way from other hosts does not show here.
async fn check_port(config: &Config, reached: Option<&Reached>) -> Finding {
    let listen = config.listen.unwrap_or(([0, 0, 0, 0], PEER_PORT).into());
    let own = match reached.filter(|_| listen.ip().is_unspecified()) {
        Some((_, probed)) => SocketAddr::new(probed.local.ip(), listen.port()).to_string(),
        None => covey_link::own_address(listen),
    };
    let advertised =
        config.advertise.as_ref().and_then(|it| covey_hosts::with_port(it, listen.port()).ok());
    let address = advertised.unwrap_or(own);
    match probe::probe(&address, None).await {
        Ok(_) => {
            fine(format!("an agent answers at {address}, which other hosts must be able to dial"))
        }
        Err(error) => failed(
            format!("no agent answers at {address}: {error}"),
            "start it, or give its --listen and --advertise".into(),
        ),
    }
}

fn check_clock(reached: Option<&Reached>) -> Finding {
    let Some((address, probed)) = reached else {
        return skipped("there is no other to compare it with");
    };
    let skew_ms = probed.ahead_ms.unsigned_abs();
    let advice = "set both clocks by NTP; at 5m ahead, jobs are refused";
    let detail = format!(
        "it is {} {} that of {address}",
        format_duration(skew_ms),
        if probed.ahead_ms < 0 { "behind" } else { "ahead of" }
    );
    match skew_ms {
        ..NOTABLE_SKEW_MS => fine(detail),
        covey_wire::GRANT_VALID_MS.. if probed.ahead_ms > 0 => failed(detail, advice.into()),
        _ => warning(detail, advice.into()),
    }
}

async fn check_certificate(
    config: &Config,
    enrolment: &anyhow::Result<Option<Enrolment>>,
    reached: Option<&Reached>,
) -> Finding {
    let Enrolment { name, identity, .. } = match enrolment {
        Ok(Some(enrolment)) => enrolment,
        Ok(None) => {
            let advice = "start the agent with --join and --token, or give its --data";
            return failed(format!("there is none in {}", config.data.display()), advice.into());
        }
        Err(error) => {
            let advice = "run this as the agent's user; if a file is damaged, enrol again with an \
                          empty data folder";
            return failed(format!("{error:#}"), advice.into());
        }
    };
    let expires_at = identity.credentials().expires_at;
    let now = covey_base::wall_time();
    if now > expires_at {
        return failed(
            format!("that of {name} has expired"),
            "check the clock; a running agent renews it once it reaches a master".into(),
        );
    }
    let days_left = expires_at.ms_since(now) as f64 / 86_400_000.0;
    let detail = format!("that of {name} is good for {days_left:.1} days");
    let Some((address, _)) = reached else { return fine(detail) };
    // In TLS 1.3 a dialler hears that it is refused only when it reads.
    let greet = async {
        let mut link = Link::dial_upstream(identity, address, config.proxy.as_deref()).await?;
        anyhow::Ok(frame::read::<Down>(&mut link.stream, MAX_DOWN_BYTES).await?)
    };
    match tokio::time::timeout(ANSWER_TIMEOUT, greet).await {
        Ok(Ok(_)) => fine(format!("{detail}, and {address} accepts it")),
        Ok(Err(error)) => failed(
            format!("{detail}, but: {error}"),
            "check the clock and --join; for another fleet, enrol again with an empty data folder"
                .into(),
        ),
        Err(_) => warning(
            format!("{detail}, but {address} did not answer to it"),
            "look in that daemon's log".into(),
        ),
    }
}

async fn check_udp(reached: Option<&Reached>) -> Finding {
    let Some(address) = reached.and_then(|(_, probed)| probed.udp) else {
        return skipped("no daemon that takes UDP is in direct reach");
    };
    match probe::udp_gets_through(address).await {
        Ok(true) => fine(format!("it gets through to {address}")),
        _ => {
            let advice = "if this host is a relay, let it through: over a long or lossy link, TCP \
                          alone is slower";
            warning(format!("it does not get through to {address}"), advice.into())
        }
    }
}

fn check_buffers() -> Finding {
    match probe::udp_buffer_bytes() {
        Ok(bytes @ WANTED_BUFFER_BYTES..) => {
            fine(format!("UDP gets {}", format_size(bytes as u64)))
        }
        Ok(bytes) => warning(
            format!(
                "UDP gets {}, of the {} that a border asks for",
                format_size(bytes as u64),
                format_size(WANTED_BUFFER_BYTES as u64)
            ),
            format!(
                "if this host is a relay: sysctl -w net.core.rmem_max={WANTED_BUFFER_BYTES} net.core.wmem_max={WANTED_BUFFER_BYTES}"
            ),
        ),
        Err(error) => skipped(&format!("no UDP socket can be made: {error}")),
    }
}

fn check_disk(data: &Path) -> Finding {
    let data = std::path::absolute(data).unwrap_or(data.into());
    let Some(space) = data.ancestors().find_map(|it| covey_base::disk_space(it).ok()) else {
        return skipped("its size cannot be read");
    };
    let detail = format!(
        "{} has {} free, of {}",
        data.display(),
        format_size(space.free_bytes),
        format_size(space.size_bytes)
    );
    match space.free_bytes {
        ..LEAST_FREE_BYTES => {
            failed(detail, "make room: with none for its journal, a host starts no job".into())
        }
        LEAST_FREE_BYTES..AMPLE_FREE_BYTES => warning(
            detail,
            "make room, or lower --spool-total and --relay-cache, which may take 3 GiB".into(),
        ),
        _ => fine(detail),
    }
}

fn fine(detail: String) -> Finding {
    Finding { status: Health::Ok, detail, advice: None }
}

fn skipped(why: &str) -> Finding {
    Finding { status: Health::Skipped, detail: why.into(), advice: None }
}

fn warning(detail: String, advice: String) -> Finding {
    Finding { status: Health::Warning, detail, advice: Some(advice) }
}

fn failed(detail: String, advice: String) -> Finding {
    Finding { status: Health::Failed, detail, advice: Some(advice) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clock_that_is_far_ahead_fails() {
        for (ahead_ms, health, detail) in [
            (29_000, Health::Ok, "29s ahead of"),
            (-30_000, Health::Warning, "30s behind"),
            (-600_000, Health::Warning, "10m behind"),
            (300_000, Health::Failed, "5m ahead of"),
        ] {
            let round_trip = Duration::ZERO;
            let local = ([127, 0, 0, 1], 1).into();
            let reached = ("m1".into(), Probed { round_trip, ahead_ms, local, udp: None });
            let found = check_clock(Some(&reached));
            assert_eq!(found.detail, format!("it is {detail} that of m1"));
            assert!(found.status == health, "{detail}");
        }
    }
}
