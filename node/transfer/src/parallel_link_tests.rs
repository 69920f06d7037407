//! Parallel links, which a host asks for only at rates that a test cannot count on.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use covey_base::frame;
use covey_link::{Link, Listener, Router};
use covey_pki::{Identity, Principal, testing};
use covey_report::Status;
use covey_swarm::{MAX_MESSAGE_BYTES, Request, ToDownloader, ToUploader};
use covey_types::{HostId, JobId, Key};
use covey_wire::{
    BRIDGE_TICKET_PURPOSE, BridgeTicket, FromEndpoint, PayloadHello, Peer, Ticket, ToEndpoint,
};
use tokio::sync::mpsc;

use crate::send::Offer;
use crate::*;

const JOB: JobId = JobId(1);

/// Host 1, which listens, and hosts 2 and 3.
struct Hosts {
    identities: [Arc<Identity>; 3],
    first: Peer,
    links: mpsc::Receiver<(JobId, ReceiverInput)>,
    master: Identity,
    /// The bridges of host 1.
    bridges: Bridges,
}

impl Hosts {
    fn start() -> Self {
        let fleet = testing::authority();
        let identities =
            [1, 2, 3].map(|it| Arc::new(testing::identity(&fleet, Principal::Host(it))));
        let listener = Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap();
        let address = listener.address().to_string();
        let (sender, links) = mpsc::channel(8);
        let own = identities[0].clone();
        let cache = CacheLimits::new(std::env::temp_dir(), Some(0));
        let bridges = Bridges::new(own.clone(), address.clone(), cache, |_, _| ());
        let acceptor = PayloadAcceptor::new(own.clone(), Some(bridges.clone()), sender);
        Router::open(listener, own, move |link, from| acceptor.clone().serve(link, from.address))
            .unwrap();
        let first = Peer { id: HostId(1), name: "h1".into(), address, route: None };
        Self {
            identities,
            first,
            links,
            master: testing::identity(&fleet, Principal::Master(1)),
            bridges,
        }
    }

    async fn accept(&mut self) -> Box<Link> {
        match self.links.recv().await.unwrap().1 {
            ReceiverInput::Source { link }
            | ReceiverInput::Sink { link }
            | ReceiverInput::Parallel { link } => link,
            _ => panic!("a link of another kind"),
        }
    }

    /// The dialler's end of a new link to host 1, and that host's end.
    async fn connect(&mut self, dialler: usize, hello: PayloadHello) -> (Box<Link>, Box<Link>) {
        let link = dial(&self.identities[dialler - 1], &self.first, &hello).await.unwrap();
        (link.into(), self.accept().await)
    }
}

fn send_job(bytes_per_second: Option<u64>) -> SendJob {
    SendJob {
        id: JOB,
        bytes_per_second,
        cap: RateCap::default(),
        hash_index: HashIndex::default(),
        payload_key: crate::PayloadKey::Known(None),
    }
}

async fn next_message(link: &mut Link) -> std::io::Result<ToDownloader> {
    frame::read(&mut link.stream, MAX_MESSAGE_BYTES).await
}

fn text_of(path: &Path) -> String {
    path.to_str().unwrap().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pull_shares_its_pieces_among_links_outlasts_a_refused_one_and_takes_none_from_a_stranger()
 {
    let mut hosts = Hosts::start();
    let folder = tempfile::tempdir().unwrap();
    let [source, dest] = ["source", "dest"].map(|name| folder.path().join(name));
    let mut bytes = vec![0; 4 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    std::fs::write(&source, &bytes).unwrap();
    let origin = HostSource {
        run_as: RunAs::default(),
        paths: vec![text_of(&source)],
        filter: Default::default(),
        read_options: Default::default(),
    };
    let mut provider =
        Provider::new(hosts.identities[0].clone(), send_job(Some(4_000_000)), origin, false);
    let (mut first, accepted) = hosts.connect(2, PayloadHello::Collect { job: JOB }).await;
    provider.serve(accepted).unwrap();
    let offer: Offer = frame::read(&mut first.stream, MAX_MESSAGE_BYTES).await.unwrap();
    // The source has taken up its first link once it offers on a second. That offer must not be lost.
    loop {
        let (mut dropped, accepted) = hosts.connect(2, PayloadHello::Parallel { job: JOB }).await;
        provider.serve_parallel(accepted);
        if let Ok(message) = next_message(&mut dropped).await {
            assert!(matches!(message, ToDownloader::Offer { .. }), "{message:?}");
            break;
        }
    }

    let job = ReceiveJob {
        payload_key: None,
        has_window: false,
        to_stdout: false,
        id: JOB,
        descriptor: offer.unwrap(),
        source_key: hosts.identities[0].key().public(),
        is_pull: true,
        archive: false,
        run_as: RunAs::default(),
        dest: text_of(&dest),
        write_options: Default::default(),
        filter: Default::default(),
        limit: None,
        idle_limit: Duration::from_secs(60),
        bytes_per_second: None,
        cap: RateCap::default(),
        history: CommitHistory::default(),
        hash_index: HashIndex::default(),
    };
    let (sender, mut events) = mpsc::unbounded_channel();
    let receiver =
        Receiver::spawn(hosts.identities[1].clone(), job, move |it| _ = sender.send(it)).unwrap();
    receiver.offer(ReceiverInput::Source { link: first });
    for _ in 0..2 {
        let (link, accepted) = hosts.connect(2, PayloadHello::Parallel { job: JOB }).await;
        provider.serve_parallel(accepted);
        receiver.offer(ReceiverInput::Parallel { link });
    }
    let (link, refused) = hosts.connect(2, PayloadHello::Parallel { job: JOB }).await;
    receiver.offer(ReceiverInput::Parallel { link });
    drop(refused);
    let (mut strangers_end, link) = hosts.connect(3, PayloadHello::Parallel { job: JOB }).await;
    receiver.offer(ReceiverInput::Parallel { link });
    // A link that had been taken would end the transfer with this.
    _ = frame::write(&mut strangers_end.stream, &ToDownloader::Offer { piece: u32::MAX }).await;

    let outcome = loop {
        match events.recv().await.unwrap() {
            ReceiverEvent::Finished { outcome, .. } => break outcome,
            event => assert_ne!(event, ReceiverEvent::SourceLost),
        }
    };
    assert_eq!(
        (outcome.status, outcome.received_bytes),
        (Status::Ok, Some(4 << 20)),
        "{outcome:?}"
    );
    assert!(std::fs::read(dest).unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_dials_again_when_asked_and_ends_that_link_with_the_first() {
    const SIZE_BYTES: usize = 128 << 20;
    let mut hosts = Hosts::start();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, vec![1; SIZE_BYTES]).unwrap();
    let source = Source::for_push(
        &[file.path().into()],
        &Default::default(),
        Default::default(),
        &Default::default(),
    )
    .unwrap();
    let (sender, mut events) = mpsc::unbounded_channel();
    let sender = Sender::spawn(hosts.identities[1].clone(), send_job(None), source, move |it| {
        _ = sender.send(it)
    });
    sender.handle(ToEndpoint::UploadTo(hosts.first.clone()));
    let mut first = hosts.accept().await;
    let mut others = Vec::new();
    for _ in 1..runtime::threads_for(SIZE_BYTES as u64) {
        frame::write(&mut first.stream, &ToUploader::DialAgain).await.unwrap();
        let mut link = hosts.accept().await;
        assert!(matches!(next_message(&mut link).await, Ok(ToDownloader::Offer { .. })));
        others.push(link);
    }

    drop(first);
    assert!(matches!(events.recv().await, Some(FromEndpoint::DownloaderLost { .. })));
    for mut link in others {
        assert!(next_message(&mut link).await.is_err());
    }
    assert!(events.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bridge_asks_on_its_uploaders_parallel_link_and_drops_a_strangers() {
    let hosts = Hosts::start();
    let [relay, source, stranger] = &hosts.identities;
    let key_of = |identity: &Identity| Key::new(identity.key().public().0);
    let ticket = BridgeTicket {
        is_stream: false,
        ticket: Ticket::new(covey_base::wall_time(), JOB, key_of(relay)),
        source: key_of(source),
        piece_count: 500,
        listing_pieces: 0,
        piece_bytes: 32 << 10,
    };
    let listener = Listener::bind(Some(([127, 0, 0, 1], 0).into()), 0).unwrap();
    let beyond =
        Peer { id: HostId(3), address: listener.address().to_string(), ..hosts.first.clone() };
    // The bridge beyond asks for one piece after another, and gets none.
    Router::open(listener, stranger.clone(), |mut link, _| async move {
        for piece in 0..500 {
            let request = ToUploader::Request(Request { piece, ..Request::default() });
            _ = frame::write(&mut link.stream, &request).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .unwrap();
    let ticket = hosts.master.sign(BRIDGE_TICKET_PURPOSE, &ticket);
    hosts.bridges.handle(JOB, ticket, ToEndpoint::UploadToBridge(beyond));

    let is_asked_for_piece = async |link: &mut Link| loop {
        match frame::read(&mut link.stream, MAX_MESSAGE_BYTES).await {
            Ok(ToUploader::Request(_)) => return true,
            Ok(_) => {}
            Err(_) => return false,
        }
    };
    let hello = PayloadHello::UploadToBridge { job: JOB, ticket: None };
    let mut first = dial(source, &hosts.first, &hello).await.unwrap();
    assert!(is_asked_for_piece(&mut first).await);
    for (dialler, is_used) in [(stranger, false), (source, true)] {
        let hello = PayloadHello::ParallelToBridge { job: JOB };
        let mut link = dial(dialler, &hosts.first, &hello).await.unwrap();
        assert_eq!(is_asked_for_piece(&mut link).await, is_used);
    }
}
