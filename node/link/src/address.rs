//! The usual ports, and the choice among several addresses.

use std::io;
use std::time::Duration;

pub use covey_hosts::PEER_PORT;
use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::DialError;

pub const MASTER_PORT: u16 = 7440;
pub const API_PORT: u16 = 7441;
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// Tries several addresses, each when the last has failed or has had its head start, and gives the first success.
pub async fn first_to_answer<'a, T, F: Future<Output = Result<T, DialError>>>(
    addresses: &'a [String],
    dial: impl Fn(&'a str) -> F,
) -> Result<T, DialError> {
    let is_more_specific = |error: &DialError| matches!(error, DialError::OtherFleet(_));
    let none = || DialError::Failed("it".into(), io::Error::other("it has no address"));
    let dialled = first_success(addresses.iter(), |address| dial(address), is_more_specific).await;
    dialled.map_err(|error| error.unwrap_or_else(none))
}

/// Like [`first_to_answer`], for any attempts. If all fail, returns the first error, unless a later
/// one `is_more_specific`. The error is `None` if there was nothing to try.
pub(crate) async fn first_success<A, T, E, F: Future<Output = Result<T, E>>>(
    mut untried: impl ExactSizeIterator<Item = A>,
    dial: impl Fn(A) -> F,
    is_more_specific: impl Fn(&E) -> bool,
) -> Result<T, Option<E>> {
    let mut dials = FuturesUnordered::new();
    let mut failure = None;
    loop {
        dials.extend(untried.next().map(&dial));
        if dials.is_empty() {
            return Err(failure);
        }
        tokio::select! {
            Some(dialled) = dials.next() => match dialled {
                Ok(answer) => return Ok(answer),
                Err(error) if failure.is_none() || is_more_specific(&error) => failure = Some(error),
                Err(_) => {}
            },
            () = tokio::time::sleep(STAGGER), if untried.len() > 0 => {}
        }
    }
}

/// The address at which a daemon reaches its own listener.
pub fn own_address(listening: std::net::SocketAddr) -> String {
    let own = Some(listening.ip()).filter(|ip| !ip.is_unspecified());
    let ip = own.unwrap_or(std::net::Ipv4Addr::LOCALHOST.into());
    std::net::SocketAddr::new(ip, listening.port()).to_string()
}
