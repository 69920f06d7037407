//! Addresses as users write them.

use std::net::{IpAddr, SocketAddr};

use rustls_pki_types::DnsName;
use serde::{Deserialize, Serialize};

/// The port at which an agent takes links from its peers, unless it is told another.
pub const PEER_PORT: u16 = 7442;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an address like HOST:PORT")]
pub struct InvalidAddress(String);

/// The addresses at which others can reach a master.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterContact {
    /// The address for agents and for other masters.
    pub join: String,
    /// The API's addresses, best first. Never empty.
    pub api: Vec<String>,
    /// The names and IPs that the API's certificate must cover.
    pub names: Vec<String>,
}

impl MasterContact {
    pub fn check(&self) -> Result<(), InvalidAddress> {
        if self.api.is_empty() {
            return Err(InvalidAddress(String::new()));
        }
        self.api.iter().chain([&self.join]).try_for_each(|it| with_port(it, 0).map(drop))
    }
}

/// Reads `HOST` or `HOST:PORT`, and gives the latter. A name must be one that TLS takes.
pub fn with_port(address: &str, default_port: u16) -> Result<String, InvalidAddress> {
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
        Some(port) if DnsName::try_from(host).is_ok() => Ok(format!("{host}:{port}")),
        _ => Err(InvalidAddress(address.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_port_is_filled_in() {
        for (given, full) in [
            ("10.0.0.1", "10.0.0.1:7"),
            ("::1", "[::1]:7"),
            ("[::1]", "[::1]:7"),
            ("[::1]:80", "[::1]:80"),
            ("master.example", "master.example:7"),
            ("master:80", "master:80"),
            ("_master.example.", "_master.example.:7"),
        ] {
            assert_eq!(with_port(given, 7).unwrap(), full);
        }
        for bad in [
            "",
            ":80",
            "master:http",
            "master:99999",
            "https://master",
            "10.0.0.256",
            "10.0.1:80",
            "a..b",
            "a-.b",
            "-a",
            "rack.7",
            &"a".repeat(64),
        ] {
            assert!(with_port(bad, 7).is_err(), "{bad}");
        }
    }
}
