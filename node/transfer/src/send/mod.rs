//! The sending ends: a push's source, and a host that is pulled from.

mod hash_queue;
mod hasher;
mod indexed_source;
mod seeder;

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
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;

use self::seeder::{Downloader, Seeder};
use crate::source::Purpose;
use crate::{HashIndex, RateCap, RunAs, Source, runtime};

#[derive(Clone)]
pub struct SendJob {
    pub id: JobId,
    pub bytes_per_second: Option<u64>,
    pub cap: RateCap,
    pub hash_index: HashIndex,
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
pub struct Sender(mpsc::Sender<Downloader>);

impl Sender {
    pub fn spawn(
        identity: Arc<Identity>,
        job: SendJob,
        source: Source,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        Self::start(identity, job, |_| Ok(source), emit)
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
        };
        Self::start(identity, job, open, emit)
    }

    /// The tracker names far fewer downloaders at once than the queue holds.
    pub fn handle(&self, order: ToEndpoint) {
        _ = self.0.try_send(Downloader::Ordered(order));
    }

    fn start(
        identity: Arc<Identity>,
        job: SendJob,
        open: impl FnOnce(&dyn Fn(FromEndpoint)) -> anyhow::Result<Source> + Send + 'static,
        emit: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let (sender, downloaders) = mpsc::channel(256);
        let emit = Arc::new(emit);
        let on_loss = emit.clone();
        let on_failure = emit.clone();
        let fail = move |error| {
            on_failure(FromEndpoint::Failed {
                error: short_error(format!("{error:#}")),
                is_denial: false,
            })
        };
        let run = move || {
            let source = open(&*emit)?;
            let lost = move |event| {
                on_loss(event);
                true
            };
            let size_bytes = source.descriptor().data_bytes;
            runtime::run(
                size_bytes,
                Seeder::new(identity, job, source).run(downloaders, Arc::default(), lost),
            )?
        };
        let thread = std::thread::Builder::new().name("source".into());
        let fail_there = fail.clone();
        let spawned = thread.spawn(move || run().unwrap_or_else(fail_there));
        if let Err(error) = spawned.context("cannot start the source") {
            fail(error);
        }
        Self(sender)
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
    current: Option<mpsc::Sender<Downloader>>,
    /// The bytes that have been offered, and the bytes that there are.
    progress: [Arc<AtomicU64>; 2],
}

impl Provider {
    pub fn new(identity: Arc<Identity>, job: SendJob, origin: HostSource) -> Self {
        Self { identity, job, origin, current: None, progress: Default::default() }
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
        let identity = self.identity.clone();
        let job = self.job.clone();
        let origin = self.origin.clone();
        let (sender, downloaders) = mpsc::channel(runtime::MAX_WORKERS);
        let [offered_bytes, total_bytes] = self.progress.clone();
        let sink = sender.downgrade();
        let agent = tokio::runtime::Handle::current();
        self.current = Some(sender);
        let run = move || {
            let source = origin.assume().and_then(|paths| {
                Source::open(&paths, &origin.filter, origin.read_options, Purpose::Pull)
            });
            let descriptor = source.as_ref().map(|it| it.descriptor().clone());
            let offer: Offer = descriptor.map_err(|error| short_error(format!("{error:#}")));
            agent.block_on(frame::write(&mut link.stream, &offer))?;
            let source = source?;
            total_bytes.store(source.descriptor().data_bytes, Relaxed);
            if let Some(sink) = sink.upgrade() {
                _ = sink.try_send(Downloader::Accepted(link));
            }
            let size_bytes = source.descriptor().data_bytes;
            runtime::run(
                size_bytes,
                Seeder::new(identity, job, source).run(downloaders, offered_bytes, |_| false),
            )?
        };
        let logged = move || {
            run().unwrap_or_else(|error: anyhow::Error| {
                tracing::warn!("cannot serve a pull: {error:#}")
            })
        };
        std::thread::Builder::new().name("source".into()).spawn(logged).map(drop)
    }
}
