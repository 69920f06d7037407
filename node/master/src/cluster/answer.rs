//! Answers the other masters.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::Context;
use covey_base::frame;
use covey_link::Link;
use openraft::raft::AppendEntriesResponse;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Master;
use super::peers::Request;
use crate::fleet::Fleet;

/// One commit may hold a job's plan for every host of the fleet, and more besides.
const MAX_REQUEST_BYTES: usize = 1 << 30;
const BLOCK_TIMEOUT: Duration = Duration::from_secs(30);

impl Master {
    pub(super) async fn answer_peer(&self, mut link: Link) -> anyhow::Result<()> {
        let number = self.peers.greet(&mut link).await?;
        tokio::select! { ended = self.answer(number, link) => ended, () = self.peers.lapse(number) => Ok(()) }
    }

    async fn answer(&self, number: u32, mut link: Link) -> anyhow::Result<()> {
        let raft = &self.replica.raft;
        loop {
            let answer = match frame::read(&mut link.stream, MAX_REQUEST_BYTES).await? {
                Request::Append(request) => {
                    let committed = request.leader_commit.map_or(0, |id| id.index);
                    let response = raft.append_entries(request).await?;
                    if !matches!(response, AppendEntriesResponse::HigherVote(_)) {
                        self.heard.send_replace(Some((Instant::now(), committed)));
                    }
                    frame::encode(&response)
                }
                Request::Vote(request) => frame::encode(&raft.vote(request).await?),
                Request::Snapshot(vote) => {
                    let ((sender, blocks), replica) = (mpsc::channel(4), self.replica.clone());
                    let stored = tokio::task::spawn_blocking(move || {
                        replica.receive_snapshot(Blocks(blocks, io::Cursor::default()))
                    });
                    while let block = timeout(
                        BLOCK_TIMEOUT,
                        frame::read_encoded(&mut link.stream, MAX_REQUEST_BYTES),
                    )
                    .await??
                        && !block.is_empty()
                        && sender.send(block).await.is_ok()
                    {}
                    drop(sender);
                    let snapshot = stored.await?.inspect_err(|error| {
                        tracing::warn!("cannot take in a snapshot: {error:#}");
                        if error.is::<rocksdb::Error>() || error.is::<io::Error>() {
                            self.replica.state().note_fault(error);
                        }
                    })?;
                    frame::encode(&raft.install_full_snapshot(vote, snapshot).await?)
                }
                Request::Probe(contact) => {
                    if let Some(reign) = self.reign() {
                        reign.mailbox.tell(move |fleet| fleet.move_master(number, contact)).await?;
                    }
                    frame::encode(&self.has_live_leader())
                }
                Request::DiskRoom => frame::encode(&self.measure_disk().await),
                Request::ResetAdmin => {
                    let reign = self.reign().context("this master does not lead")?;
                    frame::encode(&reign.mailbox.change(Fleet::reset_admin).await?)
                }
            };
            frame::write_both(&mut link.stream, &(answer.len() as u32).to_be_bytes(), &answer)
                .await?;
        }
    }
}

struct Blocks(mpsc::Receiver<Vec<u8>>, io::Cursor<Vec<u8>>);

impl Read for Blocks {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.1.position() == self.1.get_ref().len() as u64 {
            self.1 = io::Cursor::new(self.0.blocking_recv().unwrap_or_default());
        }
        self.1.read(bytes)
    }
}
