//! The uploaders that bring a payload into a zone, which are the source and the bridges, and their orders.

use std::collections::VecDeque;

use covey_chunking::PayloadDescriptor;
use covey_swarm::Span;
use covey_types::{HostId, JobId, Key};
use covey_wire::tree::MASTER;
use covey_wire::{BridgeTicket, Down, Ticket, ToEndpoint};
use serde_bytes::ByteBuf;

use crate::api::Effect;
use crate::config::Statement;
use crate::context::Context;
use crate::hosts::Routes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Uploader {
    Source,
    /// The bridge on this relay, or on the master.
    Bridge(HostId),
}

/// What a swarm leaves to its owner.
pub(crate) enum SwarmNotice {
    ForSource(ToEndpoint),
    /// No pieces can reach this host. `error` is from the last try of its zone's uploader.
    CutOff {
        host: HostId,
        error: String,
    },
}

pub(super) struct Uploaders {
    job: JobId,
    /// The daemon at which the source's routes start, once the source has come.
    source_hop: Option<HostId>,
    /// The source's key, and the extent of what it sends.
    payload: Option<(Key, Span)>,
    notices: VecDeque<SwarmNotice>,
}

impl Uploaders {
    pub(super) fn new(job: JobId) -> Self {
        Self { job, source_hop: None, payload: None, notices: VecDeque::new() }
    }

    pub(super) fn describe(&mut self, source: Key, payload: &PayloadDescriptor) {
        self.payload = Some((source, payload.into()));
    }

    pub(super) fn set_source_hop(&mut self, hop: HostId) {
        self.source_hop = Some(hop);
    }

    /// The daemon at which an uploader's routes start.
    pub(super) fn first_hop(&self, uploader: Uploader) -> Option<HostId> {
        match uploader {
            Uploader::Source => self.source_hop,
            Uploader::Bridge(relay) => Some(relay),
        }
    }

    pub(super) fn order(
        &mut self,
        cx: &mut Context,
        routes: Routes,
        uploader: Uploader,
        message: ToEndpoint,
    ) {
        let Uploader::Bridge(relay) = uploader else {
            return self.notices.push_back(SwarmNotice::ForSource(message));
        };
        let holder = if relay == MASTER {
            Some(cx.config.key)
        } else {
            routes.0.registry.get(relay).map(|it| it.key)
        };
        let Some(ticket) = holder.and_then(|key| self.bridge_ticket(cx, key)) else { return };
        let job = self.job;
        if relay == MASTER {
            cx.effect(Effect::ToOwnBridge { job, ticket, message });
        } else {
            cx.send(relay, Down::Bridge { job, ticket, message });
        }
    }

    /// `None` until the payload has been described.
    pub(super) fn bridge_ticket(&self, cx: &Context, holder: Key) -> Option<ByteBuf> {
        let (source, Span { piece_count, listing_pieces, piece_bytes }) = self.payload?;
        let ticket = BridgeTicket {
            ticket: Ticket::new(cx.now.wall, self.job, holder),
            source,
            is_stream: piece_count.is_none(),
            piece_count: piece_count.unwrap_or(0),
            listing_pieces,
            piece_bytes,
        };
        Some(cx.signer.sign(Statement::BridgeTicket(&ticket)))
    }

    pub(super) fn report_cut_off(&mut self, host: HostId, error: String) {
        self.notices.push_back(SwarmNotice::CutOff { host, error });
    }

    pub(super) fn poll_notice(&mut self) -> Option<SwarmNotice> {
        self.notices.pop_front()
    }
}
