//! The usual ports, and the choice among several addresses.

use std::io;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::DialError;

pub const MASTER_PORT: u16 = 7440;
pub const API_PORT: u16 = 7441;
pub const PEER_PORT: u16 = 7442;
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);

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
