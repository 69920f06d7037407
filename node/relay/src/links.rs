//! The control links that hosts hold to this relay or master, each with a task of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use covey_agent_core::MasterClock;
use covey_base::{frame, steady_time};
use covey_link::{HEARTBEAT_EVERY, Heartbeat, Link, Outgoing};
use covey_pki::Principal;
use covey_types::cbor::encode;
use covey_types::{HostId, Key};
use covey_wire::tree::RelayOffer;
use covey_wire::{Down, MAX_UP_BYTES, Up, WRAPPING_BYTES};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

/// A link this far behind is cut off, and hears what it missed when it comes again. A relay's may have
/// to take a message for each host below it at once.
const MAX_QUEUED_BYTES: usize = 16 << 20;
const MAX_TRUNK_BYTES: usize = 512 << 20;
/// What a queued message costs besides its bytes.
const ENTRY_BYTES: usize = 128;
/// A host that only probes this relay says nothing.
const HELLO_TIMEOUT: Duration = Duration::from_secs(15);
/// For hosts that could move to another relay or master, so that they soon miss a dead one.
const QUICK_HEARTBEAT_EVERY: Duration = Duration::from_secs(1);

const MAX_QUEUED_EVENTS: usize = 1024;

/// Takes in control links.
#[derive(Clone)]
pub struct Acceptor {
    pub(crate) stance: watch::Receiver<Advertisement>,
    pub(crate) events: mpsc::Sender<LinkEvent>,
}

/// What links tell their hosts of their own accord.
#[derive(Clone, Default)]
pub struct Advertisement {
    /// `None` on an agent that is not a relay.
    pub offer: Option<RelayOffer>,
    pub has_siblings: bool,
    /// `None` on the master itself.
    pub clock: Option<MasterClock>,
}

pub struct LinkEvent {
    host: HostId,
    /// Tells a host's current link from one that it has replaced.
    serial: u64,
    what: Happened,
}

enum Happened {
    Opened { key: Key, sender: mpsc::Sender<Bytes> },
    Message(Up, Bytes),
    Closed,
}

pub enum LinkUpdate {
    Message { key: Key, message: Up, frame: Bytes },
    Closed,
}

#[derive(Default)]
pub struct Links(HashMap<HostId, HostLink>);

struct HostLink {
    serial: u64,
    key: Key,
    sender: mpsc::Sender<Bytes>,
    queued_bytes: Arc<AtomicUsize>,
    has_relayed: bool,
}

/// A message that counts against its link until it has been written.
struct Queued(Bytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len() + ENTRY_BYTES, Ordering::Relaxed);
    }
}

impl Acceptor {
    /// Returns the acceptor, and the events of its links for [`Links::handle`].
    pub fn new(advertisement: watch::Receiver<Advertisement>) -> (Self, mpsc::Receiver<LinkEvent>) {
        let (events, receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
        (Self { stance: advertisement, events }, receiver)
    }

    /// Runs a link until it ends. The host's identity is its certificate's, never a message's.
    pub async fn serve(self, mut link: Link) {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let Some((Principal::Host(number), key)) =
            link.peer().map(|it| (it.principal, Key::new(it.key.0)))
        else {
            return tracing::warn!("refused a control link that showed no host's certificate");
        };
        let Ok(Some(hello)) = timeout(HELLO_TIMEOUT, Box::pin(self.greet(&mut link))).await else {
            return;
        };
        let (host, serial) = (HostId(number), SERIALS.fetch_add(1, Ordering::Relaxed));
        let event = |what| LinkEvent { host, serial, what };
        let (sender, urgent) = mpsc::channel(MAX_TRUNK_BYTES / ENTRY_BYTES);
        _ = self.events.send(event(Happened::Opened { key, sender })).await;
        _ = self.events.send(event(hello)).await;
        let wrap = |bytes: Bytes| match frame::decode(&bytes)? {
            Up::Heartbeat => Ok(None),
            message => Ok(Some(event(Happened::Message(message, bytes)))),
        };
        let (outgoing, most) =
            (Outgoing { urgent, relayed: None, bulk: None }, MAX_UP_BYTES + WRAPPING_BYTES);
        let end =
            covey_link::run_control_link(link, outgoing, &self, most, &self.events, wrap).await;
        tracing::debug!(%host, "control link ended: {end}");
        _ = self.events.send(event(Happened::Closed)).await;
    }

    async fn greet(&self, link: &mut Link) -> Option<Happened> {
        let offer = self.stance.borrow().offer.clone();
        let (refusal, is_open) =
            (Down::Refused { reason: "that agent is not a relay".into() }, offer.is_some());
        frame::write(&mut link.stream, &offer.map_or(refusal, Down::Offer))
            .await
            .ok()
            .filter(|()| is_open)?;
        let bytes = frame::read_encoded(&mut link.stream, MAX_UP_BYTES).await.ok()?;
        let hello = frame::decode(&bytes).ok().filter(|message| matches!(message, Up::Hello(_)))?;
        Some(Happened::Message(hello, bytes.into()))
    }
}

impl Heartbeat for &Acceptor {
    fn every(&self) -> Duration {
        if self.stance.borrow().has_siblings { QUICK_HEARTBEAT_EVERY } else { HEARTBEAT_EVERY }
    }

    fn message(&self) -> Bytes {
        let stance = self.stance.borrow();
        let now = steady_time();
        encode(&match stance.offer {
            Some(RelayOffer { is_attached: false, .. }) => Down::UpstreamLost,
            _ => Down::Heartbeat {
                now_ms: stance.clock.map_or(now.as_ms(), |clock| clock.at_least(now)),
            },
        })
    }
}

impl Links {
    /// A link that replaces another gives no update: its hello follows.
    pub fn handle(
        &mut self,
        LinkEvent { host, serial, what }: LinkEvent,
    ) -> Option<(HostId, LinkUpdate)> {
        let current = self.0.get_mut(&host).filter(|link| link.serial == serial);
        let update = match what {
            Happened::Opened { key, sender } => {
                let (queued_bytes, has_relayed) = Default::default();
                self.0.insert(host, HostLink { serial, key, sender, queued_bytes, has_relayed });
                return None;
            }
            Happened::Message(message, frame) => {
                let link = current?;
                link.has_relayed |= matches!(message, Up::From { .. });
                LinkUpdate::Message { key: link.key, message, frame }
            }
            Happened::Closed => {
                current?;
                self.close(host);
                LinkUpdate::Closed
            }
        };
        Some((host, update))
    }

    /// Says false if the host has no link, or has lost it by being too far behind. Only one that
    /// `may_relay`, and has done so, gets a relay's allowance.
    pub fn send(&mut self, host: HostId, frame: Bytes, may_relay: bool) -> bool {
        let sent = self.0.get(&host).is_some_and(|link| {
            let most =
                if may_relay && link.has_relayed { MAX_TRUNK_BYTES } else { MAX_QUEUED_BYTES };
            let before = link.queued_bytes.fetch_add(frame.len() + ENTRY_BYTES, Ordering::Relaxed);
            let frame = Bytes::from_owner(Queued(frame, link.queued_bytes.clone()));
            before < most && link.sender.try_send(frame).is_ok()
        });
        if !sent {
            self.close(host);
        }
        sent
    }

    /// What is queued is still sent.
    pub fn close(&mut self, host: HostId) {
        self.0.remove(&host);
    }

    pub fn hosts(&self) -> impl ExactSizeIterator<Item = HostId> {
        self.0.keys().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_cut_off_by_what_is_queued_and_not_by_what_has_been_written() {
        let (mut links, (sender, mut queue)) = (Links::default(), mpsc::channel(1000));
        let (host, frame) = (HostId(1), Bytes::from(vec![0; 1 << 20]));
        links.handle(LinkEvent {
            host,
            serial: 0,
            what: Happened::Opened { key: Key::new([0; 32]), sender },
        });
        assert!(
            (0..100).all(|_| links.send(host, frame.clone(), true) && queue.try_recv().is_ok())
        );
        assert_eq!((0..100).take_while(|_| links.send(host, frame.clone(), true)).count(), 16);
    }
}
