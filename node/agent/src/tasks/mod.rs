//! The agent's one loop: it owns the journal and the running tasks, and answers the master.

mod admission;
mod ends;
mod exec;
mod figures;
mod news;
mod pull;
mod push;
mod transfers;
mod upgrade;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use covey_access::Policy;
use covey_agent_core::MasterClock;
use covey_base::{disk, steady_ms};
use covey_pki::{Identity, Principal};
use covey_report::{Outcome, Tail};
use covey_spec::{PathTemplate, PathVariables};
use covey_transfer::{Bridges, CacheLimits, RateCap, Receiver, ReceiverInput};
use covey_types::cbor::encode;
use covey_types::{HostId, JobId};
use covey_wire::{
    CheckedJob, Contact, Down, Hello, HostSecret, JOURNAL_PAGE_PURPOSE, JournalPage, Up,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

pub(crate) use self::admission::Part;
#[cfg(feature = "stand-in")]
pub(crate) use self::admission::check_grant;
use self::admission::{Applicant, Parcel};
use self::ends::Role;
use self::exec::Command;
use self::figures::Figures;
pub(crate) use self::news::News;
use self::pull::Pulled;
use self::transfers::TransferNews;
use crate::host::{self, Reach};
use crate::journal::{Journal, Running, Stage};
use crate::leftovers::Leftovers;
use crate::password::Passwords;
use crate::spool::{self, Librarian, SpoolLimits, Sweeper};
use crate::supervisor::protocol::Order;
use crate::supervisors::Supervisors;
use crate::uplink::{Uplink, UplinkEvent};
use crate::voice::Voice;
use crate::{Config, os};

const PROGRESS_EVERY: Duration = Duration::from_millis(400);
pub(crate) const FACTS_EVERY: Duration = Duration::from_secs(15);
const STAND_DOWN_FOR: Duration = Duration::from_secs(3600);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the loop has ended.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Stop,
    Upgrade,
}

pub(crate) struct Tasks {
    identity: Arc<Identity>,
    voice: Voice,
    /// Until then it says nothing, since another machine has its key.
    silent_until: Instant,
    id: HostId,
    name: String,
    ip: String,
    zone: String,
    boot: String,
    data: PathBuf,
    workdir: Option<PathBuf>,
    policy: Policy,
    passwords: Passwords,
    parcel: Parcel,
    applicants: BTreeMap<(JobId, Part), Applicant>,
    reach: Reach,
    journal: Journal,
    uplink: Option<Uplink>,
    master_heard: Instant,
    master_clock: MasterClock,
    has_worked: bool,
    transfers: BTreeMap<JobId, Receiver>,
    ends: BTreeMap<JobId, Role>,
    pulled: BTreeMap<JobId, Pulled>,
    pub(crate) bridges: Bridges,
    cap: RateCap,
    leftovers: Leftovers,
    sweeping: Option<std::thread::JoinHandle<()>>,
    early: VecDeque<(Instant, JobId, ReceiverInput)>,
    /// Each transfer's reports are paced by its own timers and links, which bounds this queue.
    reports: mpsc::UnboundedReceiver<TransferNews>,
    reporter: mpsc::UnboundedSender<TransferNews>,
    commands: BTreeMap<JobId, Command>,
    /// Kept until the master has the command's result.
    tails: BTreeMap<JobId, [Tail; 2]>,
    supervisors: Supervisors,
    /// Supervisors pace their reports too.
    news: mpsc::UnboundedReceiver<News>,
    newsman: mpsc::UnboundedSender<News>,
    spool_limits: SpoolLimits,
    librarian: Librarian,
    sweeper: Sweeper,
    started: std::time::Instant,
    figures: Figures,
    is_welcomed: bool,
    /// The job whose program is being checked, or is this one and on trial.
    upgrading: Option<JobId>,
    healthy_at: Option<Instant>,
    ending: Option<Ending>,
}

impl Tasks {
    pub(crate) fn new(
        identity: Arc<Identity>,
        (name, secret): (String, HostSecret),
        Config {
            data,
            workdir,
            policy,
            spool: spool_limits,
            bytes_per_second,
            staging_keep,
            relay_cache_bytes,
            ..
        }: Config,
        reach: Reach,
        journal: Journal,
    ) -> anyhow::Result<Self> {
        let Principal::Host(id) = identity.principal() else {
            bail!("the certificate is not a host's")
        };
        let (reporter, reports) = mpsc::unbounded_channel();
        let (newsman, news) = mpsc::unbounded_channel();
        disk::create_private_folder(&data.join(spool::FOLDER))?;
        let in_use = Vec::from_iter(journal.running().map(|(_, running)| running.turn));
        let supervisors = Supervisors::open(&data, &in_use, newsman.clone())?;
        let found = |(job, running): (_, &Running)| {
            (job, Command::new(supervisors.find(running.turn), running))
        };
        let (from_bridges, cache) =
            (reporter.clone(), CacheLimits::new(data.clone(), relay_cache_bytes));
        let tell = move |job, news| _ = from_bridges.send(TransferNews::Bridge(job, news));
        Ok(Self {
            bridges: Bridges::new(identity.clone(), reach.door.clone(), cache, tell),
            commands: journal.running().map(found).collect(),
            tails: BTreeMap::new(),
            supervisors,
            news,
            newsman,
            spool_limits,
            librarian: Librarian::default(),
            sweeper: Sweeper::new(data.clone(), spool_limits),
            boot: os::boot_id(),
            ends: BTreeMap::new(),
            pulled: BTreeMap::new(),
            cap: RateCap::new(bytes_per_second),
            leftovers: Leftovers::open(&data, staging_keep)?,
            sweeping: None,
            passwords: Passwords::new(policy.password_check(), &data)?,
            data,
            voice: Voice::new(secret, identity.credentials().generation),
            identity,
            silent_until: Instant::now(),
            id: HostId(id),
            name,
            ip: String::new(),
            zone: String::new(),
            workdir,
            parcel: Parcel::default(),
            applicants: BTreeMap::new(),
            policy,
            reach,
            journal,
            uplink: None,
            master_heard: Instant::now(),
            master_clock: MasterClock::default(),
            has_worked: false,
            transfers: BTreeMap::new(),
            early: VecDeque::new(),
            reports,
            reporter,
            started: std::time::Instant::now(),
            figures: Figures::default(),
            is_welcomed: false,
            upgrading: None,
            healthy_at: None,
            ending: None,
        })
    }

    pub(crate) async fn run(
        mut self,
        mut uplink: mpsc::Receiver<UplinkEvent>,
        mut peers: mpsc::Receiver<(JobId, ReceiverInput)>,
        stop: impl Future<Output = ()>,
    ) -> Ending {
        self.take_up_upgrade();
        self.supervisors.warm_up();
        self.sweeping = self.leftovers.sweep();
        let mut stop = std::pin::pin!(stop);
        let mut ticks = tokio::time::interval(PROGRESS_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut chores = tokio::time::interval_at(Instant::now() + FACTS_EVERY, FACTS_EVERY);
        chores.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.ending.is_none() {
            let healthy_at = self.healthy_at;
            let busy = self.is_busy() || !self.early.is_empty();
            tokio::select! {
                Some(event) = uplink.recv() => self.handle_uplink(event),
                Some((job, arrival)) = peers.recv() => self.handle_arrival(job, arrival),
                Some(news) = self.reports.recv() => self.handle_transfer_news(news),
                Some(news) = self.news.recv() => self.handle_news(news),
                _ = ticks.tick(), if busy => {
                    self.tick_transfers();
                    self.tick_pulls();
                    self.tick_commands();
                }
                _ = chores.tick() => self.do_chores(),
                () = async { sleep_until(healthy_at.unwrap_or_else(Instant::now)).await }, if healthy_at.is_some() => self.judge_health(),
                () = &mut stop => break,
            }
        }
        _ = tokio::time::timeout(STOP_TIMEOUT, self.stop_transfers()).await;
        self.ending.unwrap_or(Ending::Stop)
    }

    fn handle_uplink(&mut self, event: UplinkEvent) {
        self.master_heard = Instant::now();
        match event {
            UplinkEvent::Message(message) => self.handle_message(message),
            UplinkEvent::Forgery => self
                .raise_alarm(JobId(0), "got an order that the master has not vouched for".into()),
            UplinkEvent::Renewed(renewal) => {
                self.voice.renew(renewal).into_iter().for_each(|it| self.send(it))
            }
            UplinkEvent::Connected(uplink) => {
                self.zone.clone_from(&uplink.zone);
                self.passwords.set_origin(uplink.dialled.as_deref());
                self.uplink = Some(uplink);
                self.note_link(false);
                self.say_hello();
            }
        }
    }

    fn say_hello(&mut self) {
        let Some(&Uplink { outbound, .. }) = self.uplink.as_ref() else { return };
        let described = self.describe(outbound);
        let ended = self.journal.unrecorded().map(|(job, _)| job);
        let running = self.journal.running().map(|(job, _)| job);
        let open = self.transfers.keys().chain(self.ends.keys()).chain(self.pulled.keys());
        let open = open.chain(self.applicants.keys().map(|(job, _)| job)).chain(&self.upgrading);
        let jobs = open.copied().chain(running).chain(ended).take(Hello::MAX_JOBS).collect();
        let hello = self.uplink.as_ref().map(|uplink| self.voice.hello(uplink, described, jobs));
        hello.into_iter().for_each(|hello| self.send(hello));
    }

    fn describe(&mut self, outbound: IpAddr) -> (Contact, BTreeMap<String, String>) {
        let contact = self.reach.contact(outbound);
        self.ip.clone_from(&contact.ips[0]);
        let facts = host::facts(&contact);
        (contact, facts)
    }

    fn do_chores(&mut self) {
        if let Some(outbound) = self.uplink.as_ref().map(|uplink| uplink.outbound) {
            let (contact, facts) = self.describe(outbound);
            self.send(Up::Facts { contact, facts, mac: Default::default() });
        }
        self.tell_load();
        self.sweeper.consider(0, self.commands.keys().copied());
        self.sweeping =
            self.sweeping.take().filter(|it| !it.is_finished()).or_else(|| self.leftovers.sweep());
    }

    fn is_busy(&self) -> bool {
        self.transfers.len() + self.ends.len() + self.pulled.len() + self.commands.len() > 0
    }

    fn handle_message(&mut self, message: Down) {
        let Some(message) = self.hold_for_applicant(message) else { return };
        match message {
            Down::Welcome { now_ms } => {
                self.note_link(true);
                self.master_clock = MasterClock::default();
                self.master_clock.note(steady_ms(), now_ms);
                self.repeat_commands();
                let results =
                    self.journal.unrecorded().map(|(job, outcome)| (job, outcome.clone()));
                for (job, outcome) in Vec::from_iter(results) {
                    self.send(Up::Result { job, outcome });
                }
                os::trim_heap();
            }
            Down::Refused { reason } => tracing::error!("the master refuses this host: {reason}"),
            Down::Start { job, spec, grant, by_ms } => {
                if let Some(outcome) = self.start(job, &spec, &grant, by_ms) {
                    self.send(Up::Result { job, outcome });
                }
            }
            Down::Seal { job, seal } => self.parcel.seal = Some((job, seal)),
            Down::Sealed { job, body } => self.parcel.body = Some((job, body)),
            Down::Journal { id, after } => self.send_journal(id, after),
            Down::Uploaders { job, ticket, uploaders } => {
                if let Some(transfer) = self.transfers.get(&job) {
                    let uploaders =
                        uploaders.into_iter().map(|it| it.routed_from(&self.reach.door)).collect();
                    transfer
                        .offer(ReceiverInput::Uploaders { ticket: ticket.into_vec(), uploaders });
                }
            }
            Down::StartEndpoint { job, spec, grant } => self.serve(job, &spec, &grant),
            Down::Endpoint { job, message: order } => {
                self.handle_order(job, order.routed_from(&self.reach.door))
            }
            Down::Bridge { job, ticket: pass, message: order } => {
                self.has_worked = true;
                self.bridges.handle(job, pass.into_vec(), order);
            }
            Down::Cancel { job, discard } => self.cancel(job, discard),
            Down::Read { id, job, request: read } => self.handle_read(id, job, read),
            Down::Input { job, chunk: input } => {
                self.commands.entry(job).and_modify(|command| command.give(input));
            }
            Down::Delivered { job, offsets } => {
                if let Some(command) = self.commands.get(&job) {
                    command.order(Order::Delivered { offsets });
                }
            }
            Down::Recorded { job } => {
                if let Some(Stage::Ended(outcome)) = self.journal.stage(job) {
                    let kept = Outcome { notices: Vec::new(), ..Outcome::clone(outcome) };
                    self.journal.set(job, Stage::Recorded(Some(kept.into())));
                    self.tails.remove(&job);
                }
            }
            Down::Release { job } => {
                self.transfers.remove(&job);
                if self.pulled.remove(&job).is_some() {
                    self.journal.set(job, Stage::Recorded(None));
                }
            }
            Down::Heartbeat { now_ms } => {
                self.master_clock.note(steady_ms(), now_ms);
                // A heartbeat shows that the master has had nothing to say for a while.
                if !self.is_busy() && std::mem::take(&mut self.has_worked) {
                    os::trim_heap();
                }
            }
            Down::Fence { incarnation } if incarnation == self.voice.incarnation => {
                tracing::error!(
                    "another machine holds this host's key, so this one will keep quiet for an hour; if it is a copy, enrol it afresh with an empty data folder"
                );
                self.silent_until = Instant::now() + STAND_DOWN_FOR;
            }
            Down::BanPeer { job, host } => self
                .transfers
                .get(&job)
                .into_iter()
                .for_each(|it| it.offer(ReceiverInput::BanPeer { host })),
            Down::Challenge { nonce } => {
                self.voice.incarnation.nonce = Some(nonce);
                self.say_hello();
            }
            Down::Resync => {
                self.note_link(false);
                self.say_hello()
            }
            Down::UplinkConfig(place) => {
                if let Some(uplink) = self.uplink.as_mut() {
                    uplink.place = place.digest;
                }
                self.journal.raise_epoch(place.version.epoch);
                self.zone = place.zone;
            }
            // The uplink has dealt with the rest.
            _ => {}
        }
    }

    fn send_journal(&mut self, id: u64, after: JobId) {
        let (horizon, entries) = self.journal.entries(after);
        let entries = entries.take(JournalPage::MAX_ENTRIES).collect();
        let extract = encode(&JournalPage { id, host: self.id, horizon, entries }).to_vec();
        let signature = self.identity.key().sign(JOURNAL_PAGE_PURPOSE, &extract).into();
        self.has_worked = true;
        self.send(Up::Journal { id, page: extract.into(), signature });
    }

    /// Puts this host's values in place of a path's macros.
    fn expand(&self, job: &CheckedJob, path: &str) -> anyhow::Result<String> {
        let variables = PathVariables {
            host: &self.name,
            ip: &self.ip,
            zone: &self.zone,
            job: job.outermost_id(),
            created: job
                .flow
                .map_or(job.created_at, |flow| covey_types::Timestamp::from_ms(flow.created_ms())),
            utc_offset_seconds: job.utc_offset_seconds,
        };
        path.parse::<PathTemplate>()
            .and_then(|path| path.expand(variables))
            .map_err(anyhow::Error::msg)
    }

    fn cancel(&mut self, job: JobId, discard: bool) {
        match self.journal.stage(job) {
            Some(Stage::Receiving) => {
                self.transfers.get(&job).into_iter().for_each(|transfer| transfer.cancel(discard))
            }
            Some(Stage::Running(_)) => self.cancel_command(job),
            Some(Stage::Ended(_)) => {}
            Some(Stage::Recorded(outcome)) => {
                self.send(Up::Result { job, outcome: admission::recall(outcome) })
            }
            Some(Stage::Repeatable) | None => self.forestall(job, Outcome::cancelled()),
        }
    }

    fn finish(&mut self, job: JobId, outcome: Outcome) {
        if outcome.error.is_some() {
            self.transfers.remove(&job);
            self.pulled.remove(&job);
        }
        self.journal.set(job, Stage::Ended(outcome.clone().into()));
        self.announce(job, outcome);
    }

    fn announce(&mut self, job: JobId, outcome: Outcome) {
        self.figures.count(&outcome);
        match &outcome.error {
            None => tracing::info!(%job, "ok"),
            Some(error) => tracing::warn!(%job, "{}: {error}", outcome.status),
        }
        self.send(Up::Result { job, outcome });
    }

    /// A link that is full or gone is dropped, and the next one starts from the journal.
    fn send(&mut self, message: Up) {
        if self.silent_until <= Instant::now() {
            let frame = encode(&self.voice.secret.authenticate_up(message));
            self.uplink.take_if(|uplink| uplink.urgent.try_send(frame).is_err());
        }
    }
}
