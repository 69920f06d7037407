//! Addresses as users write them, and the choice among them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::DialError;

pub const MASTER_PORT: u16 = 7440;
pub const API_PORT: u16 = 7441;
pub const PEER_PORT: u16 = 7442;
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// Reads `HOST` or `HOST:PORT`, and gives the latter.
pub fn with_port(address: &str, default_port: u16) -> Result<String, String> {
    if let Ok(ip) = address.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, default_port).to_string());
    }
    if address.parse::<SocketAddr>().is_ok() {
        return Ok(address.into());
    }
    let (host, port) = match address.split_once(':') {
        Some((host, port)) => (host, port.parse().ok()),
        None => (address, Some(default_port)),
    };
    match port {
        Some(port) if rustls::pki_types::DnsName::try_from(host).is_ok() => {
            Ok(format!("{host}:{port}"))
        }
        _ => Err(format!("{address:?} is not an address like HOST:PORT")),
    }
}

/// Tries several addresses, each when the last has failed or has had its head start, and gives the first success.
pub async fn first_to_answer<'a, T, F: Future<Output = Result<T, DialError>>>(
    addresses: &'a [String],
    dial: impl Fn(&'a str) -> F,
) -> Result<T, DialError> {
    let (mut dials, mut untried, mut failure) = (FuturesUnordered::new(), addresses.iter(), None);
    while {
        dials.extend(untried.next().map(|address| dial(address)));
        !dials.is_empty()
    } {
        tokio::select! {
            Some(dialled) = dials.next() => match dialled {
                Err(error @ DialError::OtherFleet(_)) => failure = Some(error),
                Err(error) => _ = failure.get_or_insert(error),
                answered => return answered,
            },
            () = tokio::time::sleep(STAGGER), if untried.len() > 0 => {}
        }
    }
    Err(failure.unwrap_or(DialError::Failed("it".into(), io::Error::other("it has no address"))))
}

/// Where a daemon that is `listening` there reaches its own port.
pub fn own_door(listening: std::net::SocketAddr) -> String {
    let own = Some(listening.ip()).filter(|ip| !ip.is_unspecified());
    let ip = own.unwrap_or(std::net::Ipv4Addr::LOCALHOST.into());
    std::net::SocketAddr::new(ip, listening.port()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_port_is_filled_in() {
        for (given, full) in [
            ("10.0.0.1", "10.0.0.1:7"),
            ("::1", "[::1]:7"),
            ("[::1]:80", "[::1]:80"),
            ("master.example", "master.example:7"),
            ("master:80", "master:80"),
        ] {
            assert_eq!(with_port(given, 7).unwrap(), full);
        }
        for bad in ["", ":80", "master:http", "master:99999", "https://master"] {
            assert!(with_port(bad, 7).is_err(), "{bad}");
        }
    }
}
