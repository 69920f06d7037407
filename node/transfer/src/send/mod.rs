//! The sending ends: a push's source, and a host that is pulled from.

mod hasher;
mod seeder;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use covey_base::frame;
use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_link::Link;
use covey_pki::Identity;
use covey_report::short_error;
use covey_spec::WriteOptions;
use covey_types::JobId;
use covey_wire::{FromEndpoint, ToEndpoint};
use tokio::sync::mpsc;

use self::seeder::{Downloader, Seeder};
use crate::source::Purpose;
use crate::{RateCap, RunAs, Source, runtime};

#[derive(Clone)]
pub struct SendJob {
    pub id: JobId,
    pub bytes_per_second: Option<u64>,
    pub cap: RateCap,
}

/// Files on a host, which are listed and read as `run_as`.
#[derive(Clone)]
pub struct HostSource {
    pub run_as: RunAs,
    /// With its macros expanded.
    pub path: String,
    pub filter: FilterRules,
}

/// The handle of a push's source. Dropping it stops the source.
pub struct Sender(mpsc::Sender<Downloader>);

impl Sender {
    pub fn spawn(
        identity: Arc<Identity>,
        job: SendJob,
        source: Source,
        tell: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        Self::start(identity, job, |_| Ok(source), tell)
    }

    /// It first lists its files, and says what it found.
    pub fn spawn_on_host(
        identity: Arc<Identity>,
        job: SendJob,
        (origin, write_options): (HostSource, WriteOptions),
        tell: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let open = move |tell: &dyn Fn(FromEndpoint)| {
            let path = origin.run_as.assume()?.resolve(&origin.path)?;
            Source::for_push(&path, &origin.filter, &write_options)
                .inspect(|it| tell(FromEndpoint::Ready { shape: it.descriptor().clone() }))
        };
        Self::start(identity, job, open, tell)
    }

    /// The tracker names far fewer downloaders at once than the queue holds.
    pub fn handle(&self, order: ToEndpoint) {
        _ = self.0.try_send(Downloader::Named(order));
    }

    fn start(
        identity: Arc<Identity>,
        job: SendJob,
        open: impl FnOnce(&dyn Fn(FromEndpoint)) -> anyhow::Result<Source> + Send + 'static,
        tell: impl Fn(FromEndpoint) + Send + Sync + 'static,
    ) -> Self {
        let ((sender, downloaders), tell) = (mpsc::channel(256), Arc::new(tell));
        let (on_loss, on_failure) = (tell.clone(), tell.clone());
        let fail = move |error| {
            on_failure(FromEndpoint::Failed {
                error: short_error(format!("{error:#}")),
                is_denial: false,
            })
        };
        let run = move || {
            let source = open(&*tell)?;
            let lost = move |news| {
                on_loss(news);
                true
            };
            let size_bytes = source.descriptor().data_bytes;
            runtime::run(
                size_bytes,
                Seeder::new(identity, job, source).run(downloaders, Arc::default(), lost),
            )?
        };
        let (thread, fail_there) =
            (std::thread::Builder::new().name("source".into()), fail.clone());
        thread
            .spawn(move || run().unwrap_or_else(fail_there))
            .map(drop)
            .context("cannot start the source")
            .unwrap_or_else(fail);
        Self(sender)
    }
}

/// The first message on a pull's link: what will be sent, or why nothing will.
pub(crate) type Offer = Result<PayloadDescriptor, String>;

/// A host's part in a pull. Each link from the sink gets a fresh listing. Dropping it ends them.
pub struct Provider {
    identity: Arc<Identity>,
    job: SendJob,
    origin: HostSource,
    current: Option<mpsc::Sender<Downloader>>,
    /// How much has been offered, and how much there is.
    progress: [Arc<AtomicU64>; 2],
}

impl Provider {
    pub fn new(identity: Arc<Identity>, job: SendJob, origin: HostSource) -> Self {
        Self { identity, job, origin, current: None, progress: Default::default() }
    }

    pub fn progress(&self) -> [u64; 2] {
        self.progress.each_ref().map(|bytes| bytes.load(Relaxed))
    }

    /// The caller has checked that the link is the sink's.
    pub fn serve(&mut self, mut link: Box<Link>) -> io::Result<()> {
        let (identity, job, origin) =
            (self.identity.clone(), self.job.clone(), self.origin.clone());
        let ((sender, downloaders), [offered_bytes, total_bytes]) =
            (mpsc::channel(1), self.progress.clone());
        let (sink, agent) = (sender.downgrade(), tokio::runtime::Handle::current());
        self.current = Some(sender);
        let run = move || {
            let path = origin.run_as.assume().and_then(|acting| acting.resolve(&origin.path));
            let source = path.and_then(|path| Source::open(&path, &origin.filter, Purpose::Pull));
            let descriptor = source.as_ref().map(|it| it.descriptor().clone());
            let offer: Offer = descriptor.map_err(|error| short_error(format!("{error:#}")));
            agent.block_on(frame::write(&mut link.stream, &offer))?;
            let source = source?;
            total_bytes.store(source.descriptor().data_bytes, Relaxed);
            sink.upgrade().map(|sink| sink.try_send(Downloader::Came(link)).is_ok());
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
