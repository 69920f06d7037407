//! The leader's one loop: it passes inputs to the core, and carries out the core's commits and effects.

use std::sync::Arc;

use covey_base::{now, steady_time};
use covey_master_core::{Directory, Effect, Input, LeaderHealth, Master};
use covey_relay::LinkEvent;
use covey_transfer::Bridges;
use covey_types::JobId;
use covey_wire::{Down, ToStore};
use futures_util::FutureExt;
use futures_util::future::Fuse;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::links::ControlLinks;
use super::load::GatherRequest;
use super::message::Message;
use super::readers::Readers;
use super::subscribers::Subscribers;
use crate::node::Node;
use crate::raft::membership;
use crate::store::Change;

/// The more that a turn takes in, the more hosts share a message and a commit.
const LINK_EVENTS_PER_TURN: usize = 256;

pub(crate) struct Driver {
    node: Arc<Node>,
    core: Master,
    inboxes: Inboxes,
    outputs: Outputs,
    subscribers: Subscribers,
    /// The commit that the core has asked for, until the loop hands it to Raft.
    next_commit: Option<Vec<Change>>,
}

pub(super) struct Inboxes {
    pub(super) messages: mpsc::Receiver<Message>,
    pub(super) urgent_inputs: mpsc::UnboundedReceiver<Box<Input>>,
    pub(super) link_events: mpsc::Receiver<LinkEvent>,
}

/// Where the effects go that answer no request.
pub(super) struct Outputs {
    pub(super) links: ControlLinks,
    pub(super) bridges: Bridges,
    pub(super) readers: Readers,
    pub(super) directory: watch::Sender<Arc<Directory>>,
    pub(super) api_addresses: watch::Sender<Option<String>>,
    pub(super) gather: mpsc::UnboundedSender<GatherRequest>,
    pub(super) own_transfers: mpsc::UnboundedSender<JobId>,
    pub(super) puts: mpsc::UnboundedSender<Down>,
    pub(super) stores: mpsc::UnboundedSender<(u32, Box<ToStore>)>,
}

impl Driver {
    /// Carries out the effects of loading, so that the users are known before any request comes.
    pub(super) fn new(node: Arc<Node>, core: Master, inboxes: Inboxes, outputs: Outputs) -> Self {
        let subscribers = Subscribers::default();
        let mut driver = Self { node, core, inboxes, outputs, subscribers, next_commit: None };
        driver.carry_out_effects();
        driver
    }

    /// Runs until a commit fails.
    pub(crate) async fn run(mut self, term: u64) -> anyhow::Error {
        let replica = self.node.replica.clone();
        let mut commit = std::pin::pin!(Fuse::terminated());
        let mut link_events = Vec::new();
        loop {
            self.end_turn();
            if let Some(changes) = self.next_commit.take() {
                commit.set(replica.commit(term, changes).fuse());
            }
            let has_room = self.core.has_room();
            let wait = self.core.poll_timeout().map(|due| due.since(steady_time()));
            let Inboxes { messages, urgent_inputs, link_events: events } = &mut self.inboxes;
            tokio::select! {
                committed = &mut commit => match committed {
                    Ok(()) => self.handle(Input::Committed),
                    Err(failure) => return failure,
                },
                Some(input) = urgent_inputs.recv(), if has_room => self.handle(*input),
                Some(message) = messages.recv(), if has_room => self.handle_message(message),
                1.. = events.recv_many(&mut link_events, LINK_EVENTS_PER_TURN), if has_room => {
                    for event in link_events.drain(..) {
                        self.handle_link_event(event);
                    }
                }
                () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            }
        }
    }

    fn handle_link_event(&mut self, event: LinkEvent) {
        // A `CloseLink` that is still to be carried out would end the link that has replaced its own.
        self.carry_out_effects();
        if let Some(input) = self.outputs.links.handle(event) {
            self.handle(input);
        }
    }

    fn handle_message(&mut self, message: Message) {
        // A client that has reconnected must find its earlier connection detached.
        while let Ok(input) = self.inboxes.urgent_inputs.try_recv() {
            self.handle(*input);
        }
        match message {
            Message::Input(input) => self.handle(*input),
            Message::Request { request, reply, subscription } => {
                if let Some(id) = self.subscribers.add_request(reply, subscription) {
                    self.handle(Input::Request { id: Some(id), request });
                }
            }
            Message::FetchOutput { job, reader, fetches, answers } => {
                let subscriber = self.subscribers.add_fetches(fetches.len(), answers);
                self.handle(Input::FetchOutput { subscriber, job, reader, fetches });
            }
        }
    }

    fn handle(&mut self, input: Input) {
        if let Input::EndpointDetached { client, .. } = input {
            self.subscribers.remove_endpoint(client);
        }
        self.core.handle(now(), input);
    }

    /// An effect that is answered at once is an input too, after which the turn must end again.
    fn end_turn(&mut self) {
        loop {
            self.core.end_turn(now());
            if !self.carry_out_effects() {
                return;
            }
        }
    }

    /// Returns whether any effect led to an input.
    fn carry_out_effects(&mut self) -> bool {
        let mut had_input = false;
        while let Some(effect) = self.core.poll_effect() {
            if let Some(input) = self.carry_out(effect) {
                self.handle(input);
                had_input = true;
            }
        }
        had_input
    }

    /// Returns the input that answers the effect, if one is due at once.
    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        let Self { node, outputs, subscribers, .. } = self;
        match effect {
            Effect::Commit(changes) => self.next_commit = Some(changes),
            Effect::Reply { id, result } => subscribers.reply(id, result),
            Effect::Send { link, frame, has_hosts } => {
                if !outputs.links.send(link, frame, has_hosts) {
                    return Some(Input::LinkClosed(link));
                }
            }
            Effect::CloseLink(link) => outputs.links.close(link),
            Effect::JobUpdate(job, update) => subscribers.update_job(job, update),
            Effect::SaveTails { job, host, chunks } => node.tails.put(job, host, &chunks),
            Effect::Fetched { subscriber, fetch, reply } => {
                subscribers.answer_fetch(subscriber, fetch, reply)
            }
            Effect::TaskStalled { job, flow, host, client_expected_until } => {
                let offsets = outputs.readers.delivered(job, flow, host, client_expected_until);
                return Some(Input::Delivered { job, host, offsets });
            }
            Effect::GatherStep { flow, job, watcher } => {
                _ = outputs.gather.send(GatherRequest { flow, job, watcher })
            }
            Effect::ToEndpointClient { job, client, message } => {
                if !subscribers.send_to_endpoint(client, message) {
                    return Some(Input::EndpointDetached { job, client });
                }
            }
            Effect::ServeTransfer(job) => _ = outputs.own_transfers.send(job),
            Effect::ToSelf(message) => _ = outputs.puts.send(message),
            Effect::ToStore { master, message } => _ = outputs.stores.send((master, message)),
            Effect::ToOwnBridge { job, ticket, message } => {
                outputs.bridges.handle(job, ticket.into_vec(), message)
            }
            Effect::HostAnswered { host, id, answer } => {
                subscribers.pass_host_answer(id, host, answer)
            }
            Effect::DirectoryChanged(directory) => _ = outputs.directory.send_replace(directory),
            Effect::MastersChanged { api_addresses, has_siblings } => {
                outputs.api_addresses.send_replace(api_addresses.map(|it| it.join(",")));
                outputs.links.set_has_siblings(has_siblings);
            }
            Effect::ConfigureBorders { children, rates } => {
                outputs.links.configure_borders(children, rates)
            }
            Effect::RenewOwnCertificate => {
                if let Err(error) = node.certificates.refresh(&node.store, &node.router) {
                    tracing::error!("cannot renew this master's certificates: {error:#}");
                }
                return Some(Input::CertificateRenewed);
            }
            Effect::ReportHealth => return Some(Input::Health(measure_health(node))),
        }
        None
    }
}

fn measure_health(node: &Node) -> LeaderHealth {
    let space = covey_base::disk_space(&node.config.data).ok();
    LeaderHealth {
        masters: membership::describe(&node.replica).ok(),
        disk_free_bytes: space.as_ref().map_or(0, |it| it.free_bytes),
        disk_size_bytes: space.as_ref().map_or(0, |it| it.size_bytes),
        api_certificate_expiry: node.certificates.operator_certificate_expiry(),
    }
}
