//! Brings payload links, and the leader's orders, to this master's store.

use std::time::Duration;

use covey_base::frame;
use covey_link::Link;
use covey_transfer::{ArtifactStore, ReceiverInput};
use covey_types::JobId;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

const MAX_QUEUED_LINKS: usize = 64;
/// A put's source may dial before the put has begun here.
const EARLY_FOR: Duration = Duration::from_secs(10);
const OFFER_EVERY: Duration = Duration::from_millis(2);
const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// Returns where to send the links that a payload acceptor has checked.
pub(crate) fn accept_links(store: ArtifactStore) -> mpsc::Sender<(JobId, ReceiverInput)> {
    let (sender, mut links) = mpsc::channel(MAX_QUEUED_LINKS);
    tokio::spawn(async move {
        let mut early = tokio::task::JoinSet::new();
        while let Some((id, link)) = links.recv().await {
            while early.try_join_next().is_some() {}
            if let Some(link) =
                store.offer_link(id, link).filter(|_| early.len() < MAX_QUEUED_LINKS)
            {
                early.spawn(timeout(EARLY_FOR, offer_until_taken(store.clone(), id, link)));
            }
        }
    });
    sender
}

async fn offer_until_taken(store: ArtifactStore, id: JobId, mut link: ReceiverInput) {
    while let Some(back) = store.offer_link(id, link) {
        link = back;
        sleep(OFFER_EVERY).await;
    }
}

/// Takes the leader's orders for as long as its link lasts, or until another leader's comes.
pub(crate) async fn serve_leader(store: &ArtifactStore, mut link: Link) -> anyhow::Result<()> {
    let (sender, reports) = mpsc::unbounded_channel();
    store.report_to(move |message| _ = sender.send(message));
    frame::write(&mut link.stream, &()).await?;
    exchange(link, reports, |order| block_in_place(|| store.handle(order))).await
}

/// Sends and receives messages. It ends only with an error, as when `outgoing` is closed.
pub(crate) async fn exchange<T: DeserializeOwned>(
    link: Link,
    mut outgoing: mpsc::UnboundedReceiver<impl Serialize>,
    handle: impl Fn(T),
) -> anyhow::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(link.stream);
    let send = async {
        while let Some(message) = outgoing.recv().await {
            frame::write(&mut writer, &message).await?;
        }
        anyhow::bail!("it has been replaced")
    };
    let receive = async {
        loop {
            handle(frame::read(&mut reader, MAX_MESSAGE_BYTES).await?);
        }
    };
    tokio::select! {
        ended = send => ended,
        ended = receive => ended,
    }
}
