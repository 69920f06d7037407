//! The sending ends: a push's source, and a host that is pulled from.

mod feed;
mod hash_queue;
mod hasher;
mod indexed_source;
mod seeder;
mod stream_feed;
mod window;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use covey_base::frame;
use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_link::Link;
use covey_pki::Identity;
use covey_report::short_error;
use covey_spec::{ReadOptions, WriteOptions};
use covey_swarm::HashBook;
use covey_types::{CipherKey, JobId};
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;

pub(crate) use self::feed::{Feed, FeedEvent};
use self::hasher::Hasher;
use self::seeder::{Downloader, Seeder};
use self::stream_feed::StreamFeed;
use crate::rate_limit::JobRate;
use crate::source::Purpose;
use crate::{HashIndex, RateCap, RunAs, Source, runtime};

#[derive(Clone)]
pub struct SendJob {
    pub id: JobId,
    pub bytes_per_second: Option<u64>,
    pub cap: RateCap,
    pub hash_index: HashIndex,
    pub payload_key: PayloadKey,
}

/// How a source comes by the key that keeps its payload from bridges.
#[derive(Clone, Copy)]
pub enum PayloadKey {
    Known(Option<CipherKey>),
    /// The source is no host, and so has no spec. It waits for [`ToEndpoint::Begin`].
    Awaited,
}

/// What a source has opened.
enum Input {
    Files(Box<Source>),
    Stream(File),
    /// A payload that was hashed and signed earlier, under another key.
    Signed(Arc<dyn Feed>),
}

impl Input {
    /// Serves the input until `downloaders` is closed, on threads of its own.
    fn serve(
        self,
        (identity, job, rate): (Arc<Identity>, SendJob, JobRate),
        mut downloaders: mpsc::Receiver<Downloader>,
        offered_bytes: Arc<AtomicU64>,
        report: impl Fn(FromEndpoint) -> bool + Send + Sync + 'static,
    ) -> anyhow::Result<()> {
        let (payload_key, first_order) = match job.payload_key {
            PayloadKey::Known(key) => (key, None),
            PayloadKey::Awaited => match downloaders.blocking_recv() {
                Some(Downloader::Ordered(ToEndpoint::Begin { payload_key })) => (payload_key, None),
                // A master of covey 0.1 has no key to give.
                Some(order) => (None, Some(order)),
                None => return Ok(()),
            },
        };
        let book = |descriptor: &PayloadDescriptor| {
            Arc::new(
                HashBook::for_source(
                    descriptor.known_piece_count(),
                    descriptor.listing.piece_bytes(),
                    &job.id.0.to_be_bytes(),
                    identity.key().signer(),
                )
                .with_payload_key(payload_key),
            )
        };
        let feed: Arc<dyn Feed> = match self {
            Self::Files(source) => {
                let book = book(source.descriptor());
                Arc::new(Hasher::new(*source, &job.hash_index, book))
            }
            Self::Signed(feed) => feed,
            Self::Stream(input) => {
                Arc::new(StreamFeed::new(input, book(&PayloadDescriptor::stream())))
            }
        };
        let size_bytes = runtime::expected_bytes(&feed.descriptor());
        let seeder = Seeder::new(identity, job, &rate, feed);
        runtime::run(size_bytes, seeder.run(first_order, downloaders, offered_bytes, report))?
    }
}

/// Files on a host, which are listed and read as the user in `run_as`.
#[derive(Clone)]
pub struct HostSource {
    pub run_as: RunAs,
    /// At least one. Their macros have been expanded, and their wildcards not yet.
    pub paths: Vec<String>,
    pub filter: FilterRules,
    pub read_options: ReadOptions,
}

impl HostSource {
    /// Makes this thread act as the user, and gives the absolute paths.
    fn assume(&self) -> anyhow::Result<Vec<PathBuf>> {
        let user_paths = self.run_as.assume()?;
        let resolve = |path: &String| match covey_spec::has_star_or_question_mark(path) {
            true => user_paths.resolve_pattern(path),
            false => user_paths.resolve(path),
        };
        self.paths.iter().map(resolve).collect()
    }
}

/// The handle of a push's source. Dropping it stops the source.
pub struct Sender {
    downloaders: mpsc::Sender<Downloader>,
    rate: JobRate,
}

impl Sender {
    pub fn spawn(
        identity: Arc<Identity>,
        job: SendJob,
        source: Source,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        Self::start(identity, job, |_| Ok(Input::Files(source.into())), emit)
    }

    /// Starts a source that sends all that it can read from `input`, which is stdin by default. At the end it says
    /// [`FromEndpoint::Produced`], and lets the stream land only after [`ToEndpoint::Finish`].
    pub fn spawn_stream(
        identity: Arc<Identity>,
        job: SendJob,
        input: Option<File>,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let open = move |_: &dyn Fn(FromEndpoint)| {
            let input = input.map_or_else(|| crate::os::unbuffered(io::stdin()), Ok);
            Ok(Input::Stream(input.context("cannot read stdin")?))
        };
        Self::start(identity, job, open, emit)
    }

    /// Starts a source that first lists its files, and reports them with [`FromEndpoint::Ready`].
    pub fn spawn_on_host(
        identity: Arc<Identity>,
        job: SendJob,
        origin: HostSource,
        write_options: WriteOptions,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let open = move |emit: &dyn Fn(FromEndpoint)| {
            Source::for_push(&origin.assume()?, &origin.filter, origin.read_options, &write_options)
                .inspect(|it| emit(FromEndpoint::Ready { shape: it.descriptor().clone() }))
                .map(|source| Input::Files(source.into()))
        };
        Self::start(identity, job, open, emit)
    }

    pub(crate) fn spawn_signed(
        identity: Arc<Identity>,
        job: SendJob,
        open: impl FnOnce() -> anyhow::Result<Arc<dyn Feed>> + Send + 'static,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        Self::start(identity, job, |_| open().map(Input::Signed), emit)
    }

    /// A source whose own key has not signed the payload shows its downloaders a bridge's ticket.
    pub(crate) fn handle_with_ticket(&self, order: ToEndpoint, ticket: serde_bytes::ByteBuf) {
        _ = self.downloaders.try_send(Downloader::Ticket(ticket));
        self.handle(order);
    }

    /// The tracker names far fewer downloaders at once than the queue holds.
    pub fn handle(&self, order: ToEndpoint) {
        match order {
            ToEndpoint::SetRate { bytes_per_second } => self.rate.set(bytes_per_second),
            order => _ = self.downloaders.try_send(Downloader::Ordered(order)),
        }
    }

    fn start(
        identity: Arc<Identity>,
        job: SendJob,
        open: impl FnOnce(&dyn Fn(FromEndpoint)) -> anyhow::Result<Input> + Send + 'static,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let (sender, downloaders) = mpsc::channel(256);
        let emit = Arc::new(emit);
        let rate = JobRate::new(job.bytes_per_second);
        let sending = (identity, job, rate.clone());
        let on_failure = emit.clone();
        let fail = move |error| {
            on_failure(FromEndpoint::Failed {
                error: short_error(format!("{error:#}")),
                is_denial: false,
            })
        };
        let run = move || {
            let input = open(&*emit)?;
            input.serve(sending, downloaders, Arc::default(), move |event| {
                emit(event);
                true
            })
        };
        let thread = std::thread::Builder::new().name("source".into());
        let fail_there = fail.clone();
        let spawned = thread.spawn(move || run().unwrap_or_else(fail_there));
        if let Err(error) = spawned.context("cannot start the source") {
            fail(error);
        }
        Self { downloaders: sender, rate }
    }
}

/// The first message on a pull's link: what will be sent, or why nothing will.
pub(crate) type Offer = Result<PayloadDescriptor, String>;

/// A host's part in a pull. Each link from the sink gets a fresh listing. Dropping the provider
/// ends its links.
pub struct Provider {
    identity: Arc<Identity>,
    job: SendJob,
    origin: HostSource,
    purpose: Purpose,
    rate: JobRate,
    current: Option<mpsc::Sender<Downloader>>,
    /// The bytes that have been offered, and the bytes that there are.
    progress: [Arc<AtomicU64>; 2],
}

impl Provider {
    pub fn new(identity: Arc<Identity>, job: SendJob, origin: HostSource, to_stdout: bool) -> Self {
        let purpose = if to_stdout { Purpose::PullToStdout } else { Purpose::Pull };
        let rate = JobRate::new(job.bytes_per_second);
        Self { identity, job, origin, purpose, rate, current: None, progress: Default::default() }
    }

    pub fn set_rate(&self, bytes_per_second: Option<u64>) {
        self.rate.set(bytes_per_second);
    }

    pub fn progress(&self) -> [u64; 2] {
        self.progress.each_ref().map(|bytes| bytes.load(Relaxed))
    }

    /// Adds a link to the one that is being served. The caller has checked that it is the sink's.
    pub fn serve_parallel(&self, link: Box<Link>) {
        if let Some(current) = &self.current {
            _ = current.try_send(Downloader::Parallel(link));
        }
    }

    /// The caller has checked that the link is the sink's.
    pub fn serve(&mut self, mut link: Box<Link>) -> io::Result<()> {
        let sending = (self.identity.clone(), self.job.clone(), self.rate.clone());
        let purpose = self.purpose;
        let origin = self.origin.clone();
        let (sender, downloaders) = mpsc::channel(runtime::MAX_WORKERS);
        let [offered_bytes, total_bytes] = self.progress.clone();
        let sink = sender.downgrade();
        let agent = tokio::runtime::Handle::current();
        self.current = Some(sender);
        let run = move || {
            let source = origin.assume().and_then(|paths| {
                Source::open(&paths, &origin.filter, origin.read_options, purpose)
            });
            let descriptor = source.as_ref().map(|it| it.descriptor().clone());
            let offer: Offer = descriptor.map_err(|error| short_error(format!("{error:#}")));
            agent.block_on(frame::write(&mut link.stream, &offer))?;
            let source = source?;
            total_bytes.store(source.descriptor().data_bytes, Relaxed);
            if let Some(sink) = sink.upgrade() {
                _ = sink.try_send(Downloader::Accepted(link));
            }
            Input::Files(source.into()).serve(sending, downloaders, offered_bytes, |_| false)
        };
        let logged = move || {
            run().unwrap_or_else(|error: anyhow::Error| {
                tracing::warn!("cannot serve a pull: {error:#}")
            })
        };
        std::thread::Builder::new().name("source".into()).spawn(logged).map(drop)
    }
}
