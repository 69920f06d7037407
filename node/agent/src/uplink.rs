//! Keeps the control link to the master up.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use covey_job::wire::{Down, MAX_DOWN_BYTES, Up};
use covey_link::{DialError, Identity, Link, Outgoing, Protocol};
use tokio::sync::mpsc;

use crate::backoff::Backoff;

const MAX_QUEUED: usize = 4096;
const MAX_QUEUED_CHUNKS: usize = 16;
/// A link that ends sooner counts as a failed try, so that a refused host does not hammer.
const STEADY_AFTER: Duration = Duration::from_secs(1);

/// Dropping it closes the link, and another is dialled.
pub(crate) struct Uplink {
    pub(crate) urgent: mpsc::Sender<Up>,
    /// For chunks of output, which must delay nothing else.
    pub(crate) bulk: mpsc::Sender<Up>,
    /// This end's address.
    pub(crate) outbound: IpAddr,
}

pub(crate) enum UplinkEvent {
    Connected(Uplink),
    Message(Down),
}

pub(crate) async fn maintain(
    identity: Arc<Identity>,
    master: String,
    events: mpsc::Sender<UplinkEvent>,
) {
    let (mut backoff, mut last_error) = (Backoff::new(), String::new());
    while !events.is_closed() {
        let began = Instant::now();
        let error = match Link::dial_master(&identity, &master, Protocol::Control).await {
            Ok(link) => {
                let end = run(link, &events).await;
                if began.elapsed() > STEADY_AFTER {
                    (backoff, last_error) = (Backoff::new(), String::new());
                }
                format!("lost the link to the master {master}: {end}")
            }
            Err(error @ DialError::OtherFleet(_)) => format!(
                "{error} than the one this host is enrolled in; check --join, or start with an \
                 empty data folder to enrol there"
            ),
            Err(error) => error.to_string(),
        };
        if error != last_error {
            tracing::warn!("{error}; will keep trying");
            last_error = error;
        }
        tokio::time::sleep(backoff.next()).await;
    }
}

async fn run(link: Link, events: &mpsc::Sender<UplinkEvent>) -> std::io::Error {
    let outbound = match link.local_address() {
        Ok(address) => address.ip(),
        Err(error) => return error,
    };
    let (urgent, bulk) = (mpsc::channel(MAX_QUEUED), mpsc::channel(MAX_QUEUED_CHUNKS));
    let outgoing = Outgoing { urgent: urgent.1, bulk: Some(bulk.1) };
    _ = events
        .send(UplinkEvent::Connected(Uplink { urgent: urgent.0, bulk: bulk.0, outbound }))
        .await;
    covey_link::pump(link, outgoing, || Up::Heartbeat, MAX_DOWN_BYTES, events, UplinkEvent::Message)
        .await
}
