//! The agent's one loop. It passes events to the core in `covey-agent-core`, which makes every decision,
//! and carries out the core's effects. Each kind of job has a module that does its I/O.

mod commands;
mod early_links;
mod endpoints;
mod event;
mod metrics;
mod pulls;
mod pushes;
mod transfers;
mod upgrades;

use crate::dns::DnsServer;
use crate::workloads::Workloads;
use covey_agent_core::{HostFacts, WorkloadEffect};

use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use anyhow::anyhow;
use covey_agent_core::{Agent, Effect, Input, LogEvent, PushEvent};
use covey_base::steady_time;
use covey_link::Listener;
use covey_report::Status;
use covey_transfer::{PayloadAcceptor, ReceiverInput};
use covey_types::{JobId, MonoTime};
use covey_wire::ToStore;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};

use self::commands::Commands;
use self::early_links::EarlyLinks;
use self::endpoints::Endpoints;
pub(crate) use self::event::{Event, EventSender};
use self::metrics::AgentMetrics;
use self::pulls::Pulls;
use self::pushes::Pushes;
pub(crate) use self::transfers::Transfers;
use self::upgrades::Upgrades;
use crate::connection::{Connection, HostKeys, core_config};
use crate::enrol::Enrolment;
use crate::facts::PeerAddress;
use crate::journal_file::{self, JournalWriter};
use crate::password::Passwords;
use crate::registry::{self, Lookups};
use crate::spool::{QueuedRead, SpoolReader};
use crate::{Config, FACTS_EVERY, os, upgrade};

/// How long transfers have to put their staging in order when the agent stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUEUED_PEER_LINKS: usize = 64;

/// Why the loop has ended.
#[derive(Clone, Copy)]
pub(crate) enum Exit {
    Stop,
    /// The agent is to restart, and try a new program.
    Upgrade,
}

pub(crate) struct Driver {
    core: Agent<HostKeys>,
    connection: Connection,
    events: mpsc::UnboundedReceiver<Event>,
    event_sender: EventSender,
    /// Payload links that peers have dialled.
    peer_links: mpsc::Receiver<(JobId, ReceiverInput)>,
    early_links: EarlyLinks,
    journal: JournalWriter,
    passwords: Passwords,
    spool_reader: SpoolReader,
    commands: Commands,
    transfers: Transfers,
    pushes: Pushes,
    pulls: Pulls,
    endpoints: Endpoints,
    upgrades: Upgrades,
    lookups: Lookups,
    workloads: Workloads,
    dns: Option<DnsServer>,
    metrics: AgentMetrics,
    /// The host's policy names the users that jobs may act as, so the core needs the agent's own.
    limits_users: bool,
    exit: Option<Exit>,
}

impl Driver {
    /// Recovers the core from the journal, and starts dialling the master.
    pub(crate) fn open(
        config: &Config,
        listener: Listener,
        address: PeerAddress,
        enrolment: Enrolment,
    ) -> anyhow::Result<Self> {
        let identity = enrolment.identity.clone();
        let stored = journal_file::read(&config.data)?;
        let is_whole = stored.is_whole;
        let keys = HostKeys(identity.clone());
        let mut core =
            Agent::new(covey_base::now(), core_config(config, &enrolment)?, keys, stored).map_err(
                |error| anyhow!("{} {error}", journal_file::path(&config.data).display()),
            )?;

        let (event_sender, events) = EventSender::channel();
        let (peer_link_sender, peer_links) = mpsc::channel(MAX_QUEUED_PEER_LINKS);
        let journal_events = event_sender.clone();
        let journal = JournalWriter::spawn(&config.data, is_whole, move |written| {
            journal_events.input(Input::JournalWritten(written));
        })?;
        let passwords = Passwords::new(config.policy.password_check(), &config.data)?;
        let commands = Commands::open(config, event_sender.clone())?;
        let transfers =
            Transfers::open(config, identity.clone(), address.own(), event_sender.clone())?;
        let acceptor =
            PayloadAcceptor::new(identity.clone(), Some(transfers.bridges()), peer_link_sender);
        let (workloads, restored) = Workloads::open(config, identity.key(), event_sender.clone())?;
        core.handle(covey_base::now(), Input::Workloads(restored.into()));
        let lookup_events = event_sender.clone();
        let lookups =
            Lookups::new(move |message| lookup_events.input(Input::Store(message.into())));
        Ok(Self {
            core,
            connection: Connection::start(config, listener, address, enrolment, Some(acceptor))?,
            events,
            peer_links,
            early_links: EarlyLinks::default(),
            journal,
            passwords,
            spool_reader: SpoolReader::new(config.data.clone()),
            commands,
            transfers,
            pushes: Pushes::default(),
            pulls: Pulls::default(),
            endpoints: Endpoints::default(),
            upgrades: Upgrades::new(config, event_sender.clone()),
            lookups,
            workloads,
            dns: config.dns.map(|address| DnsServer::start(address, &config.data)).transpose()?,
            metrics: AgentMetrics::new(identity, config.data.clone()),
            event_sender,
            limits_users: config.policy.limits_users(),
            exit: None,
        })
    }

    pub(crate) fn serve_metrics(&self, listener: Listener) -> impl Future<Output = ()> + use<> {
        metrics::serve(listener, self.event_sender.clone())
    }

    pub(crate) fn serve_registry(&self, listener: Listener) -> impl Future<Output = ()> + use<> {
        registry::serve(listener, self.transfers.artifacts.clone(), self.lookups.clone())
    }

    pub(crate) async fn run(mut self, stop: impl Future<Output = ()>) -> Exit {
        self.carry_out_effects();
        self.commands.finish_recovery();
        if let Some(input) = self.upgrades.left_by_earlier_run() {
            self.handle(input);
        }
        self.transfers.collect_garbage();

        let mut stop = pin!(stop);
        let mut housekeeping = tokio::time::interval_at(Instant::now() + FACTS_EVERY, FACTS_EVERY);
        housekeeping.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        let mut timer_set_for: Option<MonoTime> = None;
        while self.exit.is_none() {
            // Waking early does no harm, so the timer is only ever brought forward. Most jobs end before
            // their deadline, and never touch it.
            let deadlines = [self.core.poll_timeout(), self.early_links.next_expiry()];
            if let Some(deadline) = deadlines.into_iter().flatten().min()
                && timer_set_for.is_none_or(|set_for| deadline < set_for)
            {
                timer.as_mut().reset(Instant::now() + deadline.since(steady_time()));
                timer_set_for = Some(deadline);
            }
            tokio::select! {
                Some(input) = self.connection.next() => {
                    if let Input::Connected(link) = &input {
                        self.passwords.set_origin(link.dialled.as_deref());
                    }
                    self.handle(input);
                }
                Some(event) = self.events.recv() => self.handle_event(event),
                Some((job, link)) = self.peer_links.recv() => self.handle_peer_link(job, link),
                () = &mut timer, if timer_set_for.is_some() => {
                    timer_set_for = None;
                    self.early_links.expire(steady_time());
                    self.handle(Input::Timeout);
                }
                _ = housekeeping.tick() => self.run_housekeeping(),
                () = &mut stop => self.exit = Some(Exit::Stop),
            }
        }
        _ = tokio::time::timeout(STOP_TIMEOUT, self.stop_pushes()).await;
        self.exit.unwrap_or(Exit::Stop)
    }

    fn handle(&mut self, input: Input) {
        self.core.handle(covey_base::now(), input);
        self.carry_out_effects();
    }

    fn carry_out_effects(&mut self) {
        while let Some(effect) = self.core.poll_effect() {
            if let Some(answer) = self.carry_out(effect) {
                self.core.handle(covey_base::now(), answer);
            }
        }
    }

    /// Returns the answer, for an effect that has one at once.
    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Send(message) => {
                if self.connection.send(&message).is_err() {
                    return Some(Input::Disconnected);
                }
            }
            Effect::Reconnect => self.connection.reconnect(),
            Effect::ReadFacts => {
                let mut facts = self.read_facts()?;
                if self.limits_users {
                    facts.own_user = os::Account::find(None).ok().map(|account| account.name);
                }
                return Some(Input::Facts(facts));
            }
            Effect::WriteJournal(write) => self.journal.write(write),
            Effect::CheckPassword { job, role, user, password } => {
                let check = self.passwords.clone().check(user, password);
                let events = self.event_sender.clone();
                tokio::spawn(async move {
                    let result = check.await.map_err(|denial| denial.to_string());
                    events.input(Input::PasswordChecked { job, role, result });
                });
            }
            Effect::ReadSpool { id, job, request, key } => {
                let replies = self.connection.bulk_queue()?;
                let read = QueuedRead { id, job, request, key, replies };
                if self.spool_reader.enqueue(read).is_err() {
                    return Some(Input::SpoolBusy { id });
                }
            }
            Effect::Command { job, effect } => {
                let event = self.commands.carry_out(&self.workloads, job, effect);
                self.offer_early_links(job);
                return Some(Input::Command { job, event: event? });
            }
            Effect::Push { job, effect } => {
                let event = self.pushes.carry_out(&self.transfers, job, effect);
                self.offer_early_links(job);
                return Some(Input::Push { job, event: event? });
            }
            Effect::Pull { job, effect } => {
                let event = self.pulls.carry_out(&self.transfers, job, effect);
                self.offer_early_links(job);
                return Some(Input::Pull { job, event: event? });
            }
            Effect::Upgrade { job, effect } => match self.upgrades.carry_out(job, effect) {
                ControlFlow::Continue(event) => return Some(Input::Upgrade { job, event: event? }),
                ControlFlow::Break(()) => self.exit = Some(Exit::Upgrade),
            },
            Effect::Endpoint { job, effect } => {
                let message =
                    self.endpoints.carry_out(&self.transfers, &mut self.commands, job, effect)?;
                return Some(Input::Endpoint { job, message });
            }
            Effect::Bridge { job, ticket, message } => {
                self.transfers.steer_bridge(job, ticket, message)
            }
            Effect::Store(message) => match *message {
                answer @ (ToStore::Image { request, .. } | ToStore::Images { request, .. }) => {
                    self.lookups.handle_answer(request, answer)
                }
                order => self.transfers.artifacts.handle(order),
            },
            Effect::ReportStore if self.transfers.artifacts.is_empty() => {}
            Effect::ReportStore => self.transfers.artifacts.handle(ToStore::Report),
            Effect::Workloads(WorkloadEffect::Names(changes)) => self.dns.as_ref()?.apply(changes),
            Effect::Workloads(effect) => {
                return Some(Input::Workloads(
                    self.workloads.carry_out(&self.transfers, effect)?.into(),
                ));
            }
            Effect::ReportHealthy => upgrade::report_health(),
            Effect::TrimHeap => os::trim_heap(),
            Effect::Log(event) => self.log(event),
        }
        None
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Input(input) => self.handle(input),
            Event::Supervisor { supervisor, report } => {
                if let Some(input) = self.commands.handle_report(supervisor, report) {
                    self.handle(input);
                }
            }
            Event::Receiver { job, event } => {
                if let Some(event) = self.pushes.handle_event(job, event) {
                    self.handle(Input::Push { job, event });
                }
            }
            Event::Staging(staging) => self.transfers.note_staging(&staging),
            Event::Scrape(reply) => _ = reply.send(self.metrics.scrape(&self.core)),
        }
    }

    /// Gives a peer's link to its transfer. The link may come before this host's own grant does.
    fn handle_peer_link(&mut self, job: JobId, link: ReceiverInput) {
        let Some(link) = self.transfers.artifacts.offer_link(job, link) else { return };
        match link {
            ReceiverInput::Terminal { link }
                if let Some(terminal) = self.commands.terminal(job) =>
            {
                terminal.attach(link)
            }
            link @ ReceiverInput::Terminal { .. } => {
                self.early_links.hold(steady_time(), job, link)
            }
            ReceiverInput::Sink { link } if self.pulls.contains(job) => {
                if let Some(event) = self.pulls.serve(job, link) {
                    self.event_sender.input(Input::Pull { job, event });
                }
            }
            link if self.pushes.contains(job) => self.pushes.offer(job, link),
            ReceiverInput::Parallel { link } => self.pulls.serve_parallel(job, link),
            link if self.core.may_start_transfer(job) => {
                self.early_links.hold(steady_time(), job, link)
            }
            _ => {}
        }
    }

    fn offer_early_links(&mut self, job: JobId) {
        if self.pushes.contains(job)
            || self.pulls.contains(job)
            || self.commands.terminal(job).is_some()
        {
            for link in self.early_links.take(job) {
                // A link of the wrong kind for a pull would only be held again.
                if !self.pulls.contains(job)
                    || self.pushes.contains(job)
                    || matches!(link, ReceiverInput::Sink { .. })
                {
                    self.handle_peer_link(job, link);
                }
            }
        }
    }

    fn read_facts(&mut self) -> Option<HostFacts> {
        let mut read = self.connection.read_facts()?;
        read.facts.extend(self.workloads.facts());
        Some(read)
    }

    fn run_housekeeping(&mut self) {
        if let Some(facts) = self.read_facts() {
            self.handle(Input::Facts(facts));
        }
        if let Some(router) = self.connection.relay_router() {
            let load = self.metrics.relay_load(router);
            self.handle(Input::RelayLoad(load));
        }
        self.commands.sweep_spools();
        self.workloads.collect_garbage();
        self.transfers.collect_garbage();
    }

    fn log(&mut self, event: LogEvent) {
        match event {
            LogEvent::JobEnded { job, status, error, received_bytes } => {
                self.metrics.count_result(status, received_bytes);
                match error {
                    None => tracing::info!(%job, "ok"),
                    Some(error) => tracing::warn!(%job, "{status}: {error}"),
                }
            }
            LogEvent::Alarm { job, reason } => tracing::warn!(%job, "{reason}"),
            LogEvent::HostRefused { reason } => {
                tracing::error!("the master refuses this host: {reason}")
            }
            LogEvent::Fenced => tracing::error!(
                "another machine holds this host's key, so this one will keep quiet for an hour; if it is a copy, enrol it afresh with an empty data folder"
            ),
        }
    }

    /// Lets each push put its staging in order. A push that was cut short gets no result, and so resumes
    /// after a restart. Other events are dropped, since nothing new may start now.
    async fn stop_pushes(&mut self) {
        let mut unfinished = self.pushes.stop_all();
        while !unfinished.is_empty()
            && let Some(event) = self.events.recv().await
        {
            match event {
                Event::Staging(staging) => self.transfers.note_staging(&staging),
                Event::Receiver { job, event } => {
                    if let Some(PushEvent::Finished(outcome)) = self.pushes.handle_event(job, event)
                    {
                        unfinished.remove(&job);
                        if outcome.status != Status::Cancelled {
                            self.handle(Input::Push { job, event: PushEvent::Finished(outcome) });
                        }
                    }
                }
                Event::Input(_) | Event::Supervisor { .. } | Event::Scrape(_) => {}
            }
        }
    }
}
