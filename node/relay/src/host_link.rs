//! The task behind one host's control link.

use std::sync::atomic::{AtomicU64, Ordering};

use covey_job::HostId;
use covey_job::wire::{Down, MAX_UP_BYTES, Up};
use covey_link::{Link, Outgoing, Principal, PublicKey};
use tokio::sync::mpsc;

/// A host this far behind is cut off. It hears what it missed when it reconnects.
const MAX_QUEUED: usize = 4096;

/// Something that happened on a link, for [`crate::Zone::handle`].
pub struct LinkEvent {
    pub(crate) host: HostId,
    /// Tells a host's current link from one that it has replaced.
    pub(crate) serial: u64,
    pub(crate) what: Happened,
}

pub(crate) enum Happened {
    Opened { key: PublicKey, sender: mpsc::Sender<Down> },
    Message(Up),
    Closed,
}

/// Runs a control link until it ends. The host's identity is its certificate's, never a message's.
pub async fn serve_host(link: Link, events: mpsc::Sender<LinkEvent>) {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let Some((Principal::Host(number), key)) = link.peer().map(|peer| (peer.principal, peer.key))
    else {
        return tracing::warn!("refused a control link that showed no host's certificate");
    };
    let (host, serial) = (HostId(number), SERIALS.fetch_add(1, Ordering::Relaxed));
    let event = |what| LinkEvent { host, serial, what };
    let (sender, urgent) = mpsc::channel(MAX_QUEUED);
    let outgoing = Outgoing { urgent, bulk: None };
    if events.send(event(Happened::Opened { key, sender })).await.is_ok() {
        let beat = || Down::Heartbeat { now_ms: covey_link::steady_ms() };
        let wrap = |message| event(Happened::Message(message));
        let end = covey_link::pump(link, outgoing, beat, MAX_UP_BYTES, &events, wrap).await;
        tracing::debug!(%host, "control link ended: {end}");
        _ = events.send(event(Happened::Closed)).await;
    }
}
