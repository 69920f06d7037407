//! The leader's own control links, and the borders that it dials.

use std::sync::Arc;

use bytes::Bytes;
use covey_link::Router;
use covey_master_core::Input;
use covey_relay::{Acceptor, Advertisement, LinkEvent, LinkUpdate, Links, ReverseDialer};
use covey_types::HostId;
use covey_wire::tree::{Child, RelayOffer};
use tokio::sync::{mpsc, watch};

pub(super) struct ControlLinks {
    links: Links,
    advertisement: watch::Sender<Advertisement>,
    router: Arc<Router>,
    dialer: ReverseDialer,
}

impl ControlLinks {
    /// Also returns the way in for new links, and their events for [`Self::handle`].
    pub(super) fn open(
        router: Arc<Router>,
        epoch: u64,
    ) -> (Self, Acceptor, mpsc::Receiver<LinkEvent>) {
        let offer = RelayOffer { is_attached: true, epoch: Some(epoch), ..RelayOffer::default() };
        let advertisement =
            watch::Sender::new(Advertisement { offer: Some(offer), ..Advertisement::default() });
        let (acceptor, events) = Acceptor::new(advertisement.subscribe());
        let dialer = ReverseDialer::new(router.clone());
        (Self { links: Links::default(), advertisement, router, dialer }, acceptor, events)
    }

    pub(super) fn handle(&mut self, event: LinkEvent) -> Option<Input> {
        Some(match self.links.handle(event)? {
            (link, LinkUpdate::Message { key, message, .. }) => {
                Input::Message { link, key, message }
            }
            (link, LinkUpdate::Closed) => Input::LinkClosed(link),
        })
    }

    /// Returns false if the link is gone, or has been ended for being too far behind.
    pub(super) fn send(&mut self, link: HostId, frame: Bytes, has_hosts: bool) -> bool {
        self.links.send(link, frame, has_hosts)
    }

    pub(super) fn close(&mut self, link: HostId) {
        self.links.close(link);
    }

    pub(super) fn set_has_siblings(&self, has_siblings: bool) {
        self.advertisement.send_modify(|it| it.has_siblings = has_siblings);
    }

    pub(super) fn configure_borders(&mut self, children: Vec<Child>, rates: Vec<(HostId, u64)>) {
        self.dialer.set(children);
        self.router.borders.rates.set(rates.into_iter().map(|(relay, rate)| (relay.0, rate)));
    }
}
