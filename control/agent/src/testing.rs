//! A driver for unit tests. It keeps the journal in memory, and describes each effect in a few words.

use std::collections::VecDeque;
use std::fmt::Debug;

use covey_chunking::{Builder, FilterRules, Item, Meta, Payload, PayloadDescriptor};
use covey_report::{Outcome, OutputChunk, Stream};
use covey_spec::{Endpoint, Exec, JobSpec, Operation, OutputBudget, Program, Pull, Push};
use covey_types::cbor::{decode, encode};
use covey_types::{HostId, JobId, MonoTime, Now, Timestamp};
use covey_wire::tree::MASTER;
use covey_wire::{Down, FromEndpoint, Grant, HostSecret, HostSecrets, Up};

use crate::defect::Defect;
use crate::*;

pub(crate) const HOST: HostId = HostId(1);
pub(crate) const JOB: JobId = JobId(1);
pub(crate) const START: Now =
    Now { wall: Timestamp::from_ms(1_000_000), steady: MonoTime::from_ms(1000) };

pub(crate) fn config() -> Config {
    Config::new(HOST, "web1".into(), HostSecret([1; 32].into()))
}

pub(crate) fn link() -> LinkInfo {
    LinkInfo { parent: MASTER, dialled: None, zone: "root".into(), uplink_digest: 0 }
}

pub(crate) fn spec(id: JobId, operation: Operation) -> JobSpec {
    JobSpec {
        id,
        created_at: START.wall,
        utc_offset_seconds: 0,
        run_as: None,
        limit_ms: None,
        lost_after_ms: 60_000,
        sealed: None,
        requires: operation.requirements(),
        operation,
        flow: None,
    }
}

pub(crate) fn exec() -> Operation {
    Operation::Exec(Exec {
        program: Program::Shell("true".into()),
        cwd: None,
        env: Default::default(),
        ok_codes: vec![0],
        stdin: false,
        limits: Default::default(),
        output_budget: OutputBudget::for_hosts(1),
        rules: Vec::new(),
        allow_dangerous: false,
        terminal: None,
        stored_secrets: Default::default(),
        beside: None,
    })
}

pub(crate) fn payload() -> PayloadDescriptor {
    let mut builder = Builder::default();
    builder.push(0, b"a", Meta::default(), Item::File { size_bytes: 5, extents: None }).unwrap();
    Payload::of(builder.finish().unwrap()).unwrap().0.descriptor().clone()
}

pub(crate) fn push(source: Option<HostId>) -> Operation {
    Operation::Push(Push {
        producer: None,
        from: Endpoint { key: [2; 32].into(), host: source, user: None },
        source: "a".into(),
        filter: FilterRules::default(),
        shape: Some(payload()),
        dest: "/srv/{host}".into(),
        write_options: Default::default(),
        bytes_per_second: None,
        rehash: false,
        read_options: Default::default(),
        more_sources: Vec::new(),
        for_upgrade: false,
        payload_key: None,
        artifact: None,
    })
}

pub(crate) fn pull(sink: Option<HostId>) -> Operation {
    Operation::Pull(Pull {
        to_stdout: false,
        source: "a".into(),
        filter: FilterRules::default(),
        to: Endpoint { key: [2; 32].into(), host: sink, user: None },
        dest: "{host}".into(),
        bytes_per_second: None,
        rehash: false,
        read_options: Default::default(),
        more_sources: Vec::new(),
    })
}

pub(crate) fn output(text: &'static str) -> OutputChunk {
    OutputChunk { stream: Stream::Stdout, offset: 0, bytes: text.into() }
}

pub(crate) fn start_with(spec: &JobSpec, grant: &Grant) -> Down {
    let grant = encode(grant).to_vec().into();
    Down::Start { job: spec.id, spec: spec.encode().into(), grant, by_ms: None }
}

/// A grant counts as signed if it can be decoded. A seal is the binding itself, and a body is plain.
pub(crate) struct PlainKeys;

impl Keys for PlainKeys {
    fn open_grant(&self, signed: &[u8]) -> Result<Grant, String> {
        decode(signed).ok_or("bad signature".into())
    }

    fn unseal(&self, seal: &[u8], binding: &[u8], body: &[u8]) -> Option<Vec<u8>> {
        (seal == binding).then(|| body.to_vec())
    }

    fn sign_journal_page(&self, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }
}

/// An agent that is connected and welcomed. Its writes wait until [`Host::flush_journal`].
pub(crate) struct Host {
    pub(crate) agent: Agent<PlainKeys>,
    pub(crate) now: Now,
    pub(crate) config: Config,
    pub(crate) defect: Option<Defect>,
    pub(crate) disk: StoredJournal,
    /// The effects that the test has not yet looked at.
    pub(crate) effects: Vec<Effect>,
    writes: VecDeque<JournalWrite>,
}

impl Host {
    pub(crate) fn new() -> Self {
        Self::with_config(config())
    }

    pub(crate) fn with_policy(policy: &str) -> Self {
        Self::with_config(Config { policy: policy.parse().unwrap(), ..config() })
    }

    pub(crate) fn with_defect(defect: Option<Defect>) -> Self {
        let mut host = Self { defect, ..Self::new() };
        host.restart();
        host.take();
        host
    }

    pub(crate) fn with_config(config: Config) -> Self {
        let disk = StoredJournal::fresh();
        let agent = Agent::new(START, config.clone(), PlainKeys, disk.clone()).unwrap();
        let mut host = Self {
            agent,
            now: START,
            config,
            defect: None,
            disk,
            effects: Vec::new(),
            writes: VecDeque::new(),
        };
        host.connect();
        host.flush_journal();
        host.take();
        host
    }

    /// Crashes the agent, which loses the writes that have not been flushed, and connects a new one.
    pub(crate) fn restart(&mut self) {
        self.writes.clear();
        self.effects.clear();
        let (config, disk) = (self.config.clone(), self.disk.clone());
        self.agent = Agent::with_defect(self.now, config, PlainKeys, disk, self.defect).unwrap();
        self.connect();
    }

    pub(crate) fn connect(&mut self) {
        self.input(Input::Connected(link()));
        self.receive(Down::Welcome { now_ms: self.now.steady.as_ms() });
    }

    pub(crate) fn input(&mut self, input: Input) {
        self.agent.handle(self.now, input);
        while let Some(effect) = self.agent.poll_effect() {
            match effect {
                Effect::WriteJournal(write) => self.writes.push_back(write),
                Effect::ReadFacts => {
                    let facts = HostFacts { own_user: Some("root".into()), ..HostFacts::default() };
                    self.agent.handle(self.now, Input::Facts(facts));
                }
                Effect::Log(_) | Effect::ReportStore | Effect::TrimHeap => {}
                effect => self.effects.push(effect),
            }
        }
    }

    pub(crate) fn receive(&mut self, message: Down) {
        self.input(Input::Message(message));
    }

    pub(crate) fn command(&mut self, job: JobId, event: CommandEvent) {
        self.input(Input::Command { job, event });
    }

    pub(crate) fn grant(&self, spec: &JobSpec) -> Grant {
        Grant::new(self.now.wall, 0, &spec.encode(), &[HOST])
    }

    pub(crate) fn start(&mut self, spec: &JobSpec) {
        self.receive(start_with(spec, &self.grant(spec)));
    }

    pub(crate) fn start_endpoint(&mut self, spec: &JobSpec) {
        let grant = encode(&self.grant(spec)).to_vec().into();
        self.receive(Down::StartEndpoint { job: spec.id, spec: spec.encode().into(), grant });
    }

    /// Takes a command as far as the write of the record that names its supervisor.
    pub(crate) fn reserve_command(&mut self, job: JobId) {
        self.start(&spec(job, exec()));
        assert_eq!(self.take(), ["command ReserveSupervisor"]);
        self.command(job, CommandEvent::Reserved(Ok(RunId::first(job.0))));
    }

    pub(crate) fn run_command(&mut self, job: JobId) {
        self.reserve_command(job);
        self.flush_journal();
        assert_eq!(self.take(), ["command Run"]);
    }

    pub(crate) fn end_command(&mut self, job: JobId, outcome: Outcome) {
        self.command(job, CommandEvent::Ended { outcome: outcome.into(), is_reusable: true });
    }

    pub(crate) fn flush_journal(&mut self) {
        while let Some(write) = self.writes.pop_front() {
            self.disk.apply(write.change);
            if write.needs_answer {
                self.input(Input::JournalWritten(JournalWritten::ok(write.id)));
            }
        }
    }

    pub(crate) fn fail_journal(&mut self) {
        while let Some(JournalWrite { id, .. }) = self.writes.pop_front() {
            let result = Err("the disk is full".into());
            self.input(Input::JournalWritten(JournalWritten { id, result, can_append: false }));
        }
    }

    /// Lets time pass, and fires each timer at its deadline.
    pub(crate) fn wait(&mut self, ms: u64) {
        let end = self.now.plus_ms(ms);
        while let Some(deadline) = self.agent.poll_timeout().filter(|&at| at <= end.steady) {
            self.now = self.now.plus_ms(deadline.ms_since(self.now.steady));
            self.input(Input::Timeout);
        }
        self.now = end;
    }

    /// Describes the effects since the last call.
    pub(crate) fn take(&mut self) -> Vec<String> {
        self.effects.drain(..).map(describe).collect()
    }

    #[track_caller]
    /// Like [`Self::take`], but gives only whether the last message was encrypted.
    pub(crate) fn last_was_encrypted(&mut self) -> bool {
        let last = self.effects.drain(..).rfind(|effect| matches!(effect, Effect::Send(_)));
        matches!(last, Some(Effect::Send(Up::Encrypted { .. })))
    }

    pub(crate) fn assert_quiet(&mut self) {
        assert_eq!(self.take(), [""; 0]);
    }
}

fn describe(effect: Effect) -> String {
    match effect {
        Effect::Send(message) => describe_message(
            HostSecrets::new(config().secret).verify_up(message).expect("it has its MAC"),
        ),
        Effect::Command { effect, .. } => format!("command {}", variant(&effect)),
        Effect::Push { effect, .. } => format!("push {}", variant(&effect)),
        Effect::Pull { effect, .. } => format!("pull {}", variant(&effect)),
        Effect::Upgrade { effect, .. } => format!("upgrade {}", variant(&effect)),
        Effect::Endpoint { effect, .. } => format!("endpoint {}", variant(&effect)),
        other => variant(&other),
    }
}

fn describe_message(message: Up) -> String {
    match message {
        Up::Hello(hello) => {
            format!("hello {:?}", Vec::from_iter(hello.jobs.iter().map(|job| job.0)))
        }
        Up::Result { job, outcome } => match outcome.code {
            Some(code) => format!("result {} {} {code:?}", job.0, outcome.status),
            None => format!("result {} {}", job.0, outcome.status),
        },
        Up::Output { job, chunk } => {
            format!("output {} {}", job.0, String::from_utf8_lossy(&chunk.bytes))
        }
        Up::Alarm { job, .. } => format!("alarm {}", job.0),
        Up::Progress { job, .. } => format!("progress {}", job.0),
        Up::Endpoint { job, message: FromEndpoint::Failed { is_denial, .. } } => {
            format!("endpoint {} {}", job.0, if is_denial { "denied" } else { "failed" })
        }
        Up::Endpoint { job, message } => format!("endpoint {} {}", job.0, variant(&message)),
        other => variant(&other),
    }
}

/// The name of an enum's variant.
fn variant(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}
