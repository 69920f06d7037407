//! Looks up host names for dials.
//!
//! The system's resolver waits 5 s for a silent name server before it asks the next. That is longer
//! than an election or a handshake may take, so a lookup outlives the dial that began it, and a slow
//! one gives way to the name's last answer. A stale address is safe: TLS shows who has answered.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// The C library's defaults allow three name servers, two attempts each, and 5 s an attempt.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a lookup may take before the last answer is used in its place.
const FRESH_WITHIN: Duration = Duration::from_millis(100);
const MAX_NAMES: usize = 4096;

static NAMES: LazyLock<Mutex<HashMap<String, watch::Sender<Name>>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Name {
    /// The answer of the last lookup that succeeded.
    addresses: Vec<SocketAddr>,
    /// The error of the last lookup that failed.
    error: String,
    /// Present while a lookup is under way.
    asked_at: Option<Instant>,
}

/// Takes `HOST:PORT`, and gives at least one address.
pub(crate) async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    match address.parse() {
        Ok(literal) => Ok(vec![literal]),
        Err(_) => resolve_with(address, |name| Ok(name.to_socket_addrs()?.collect())).await,
    }
}

async fn resolve_with(
    address: &str,
    look_up: impl FnOnce(&str) -> io::Result<Vec<SocketAddr>> + Send + 'static,
) -> io::Result<Vec<SocketAddr>> {
    let name = entry_of(address);
    let now = Instant::now();
    let mut is_first = false;
    let mut until = now;
    name.send_modify(|name| {
        is_first = name.asked_at.is_none();
        let asked_at = *name.asked_at.get_or_insert(now);
        until =
            if name.addresses.is_empty() { now + LOOKUP_TIMEOUT } else { asked_at + FRESH_WITHIN };
    });
    if is_first {
        let lookup = Lookup(name.clone());
        let address = address.to_owned();
        tokio::task::spawn_blocking(move || lookup.note(look_up(&address)));
    }
    let mut changes = name.subscribe();
    let has_ended = timeout_at(until, changes.wait_for(|it| it.asked_at.is_none())).await.is_ok();
    let name = name.borrow();
    if !name.addresses.is_empty() {
        Ok(name.addresses.clone())
    } else if has_ended {
        Err(io::Error::other(name.error.clone()))
    } else {
        Err(io::Error::new(ErrorKind::TimedOut, "no name server answered within 30s"))
    }
}

fn entry_of(address: &str) -> watch::Sender<Name> {
    let mut names = NAMES.lock().expect("no holder panics");
    if names.len() >= MAX_NAMES && !names.contains_key(address) {
        names.clear();
    }
    names.entry(address.into()).or_default().clone()
}

/// A lookup that is under way. Dropping this marks it as ended, even if its runtime never began it.
struct Lookup(watch::Sender<Name>);

impl Lookup {
    fn note(self, answer: io::Result<Vec<SocketAddr>>) {
        self.0.send_modify(|name| match answer {
            Ok(addresses) if addresses.is_empty() => name.error = "its name has no address".into(),
            Ok(addresses) => name.addresses = addresses,
            Err(error) => name.error = error.to_string(),
        });
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        self.0.send_modify(|name| name.asked_at = None);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_slow_lookup_outlives_its_dial_and_gives_way_to_the_last_answer() {
        let [old, new] = [1, 2].map(|host| vec![SocketAddr::from(([127, 0, 0, host], 7))]);
        let (answer, answers) = mpsc::channel();
        let slow = resolve_with("m:7", move |_| Ok(answers.recv().unwrap()));
        assert!(tokio::time::timeout(Duration::from_millis(10), slow).await.is_err());
        answer.send(old.clone()).unwrap();
        assert_eq!(resolve_with("m:7", |_| Err(io::Error::other("no"))).await.unwrap(), old);

        entry_of("m:7").subscribe().wait_for(|it| it.asked_at.is_none()).await.unwrap();
        let (answer, answers) = mpsc::channel();
        assert_eq!(resolve_with("m:7", move |_| Ok(answers.recv().unwrap())).await.unwrap(), old);
        answer.send(new.clone()).unwrap();
        entry_of("m:7").subscribe().wait_for(|it| it.addresses == new).await.unwrap();

        let unknown = resolve_with("n:7", |_| Err(io::Error::other("no such name"))).await;
        assert_eq!(unknown.unwrap_err().to_string(), "no such name");
    }
}
