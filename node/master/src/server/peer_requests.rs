//! Answers the other masters.

use std::io::{self, Read};
use std::time::Duration;

use anyhow::Context;
use covey_base::frame;
use covey_link::Link;
use covey_master_core::request::MoveMaster;
use openraft::Vote;
use openraft::raft::{AppendEntriesResponse, SnapshotResponse};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Server, renewal};
use crate::disk_budget::DiskRoom;
use crate::raft::{PeerRequest, Replica};

/// One commit may hold a job's row for every host of the fleet, and more besides.
const MAX_REQUEST_BYTES: usize = 1 << 30;
const BLOCK_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn serve(server: &Server, mut link: Link) -> anyhow::Result<()> {
    let number = server.node.peers.greet(&mut link).await?;
    tokio::select! {
        ended = answer_requests(server, number, link) => ended,
        () = server.node.peers.link_outdated(number) => Ok(()),
    }
}

async fn answer_requests(server: &Server, number: u32, mut link: Link) -> anyhow::Result<()> {
    let node = &server.node;
    loop {
        let answer = match frame::read(&mut link.stream, MAX_REQUEST_BYTES).await? {
            PeerRequest::Append(request) => {
                let committed = request.leader_commit.map_or(0, |id| id.index);
                let response = node.replica.raft.append_entries(request).await?;
                if !matches!(response, AppendEntriesResponse::HigherVote(_)) {
                    server.election.note_heartbeat(committed);
                }
                frame::encode(&response)
            }
            PeerRequest::Vote(request) => frame::encode(&node.replica.raft.vote(request).await?),
            PeerRequest::Snapshot(vote) => {
                frame::encode(&install_snapshot(&node.replica, vote, &mut link).await?)
            }
            PeerRequest::Probe(contact) => {
                if let Some(leader) = server.roles.leader() {
                    leader.tell(MoveMaster { number, contact }).await;
                }
                frame::encode(&server.election.has_live_leader())
            }
            PeerRequest::DiskRoom => {
                frame::encode(&DiskRoom::measure(&node.config.data, &node.store).await)
            }
            PeerRequest::Store => {
                anyhow::ensure!(server.election.own_term().is_none(), "this master leads");
                return crate::artifacts::serve_leader(&node.artifacts, link).await;
            }
            PeerRequest::ResetAdmin => {
                let leader = server.roles.leader().context("this master does not lead")?;
                frame::encode(&renewal::reset_admin(&leader).await?)
            }
        };
        frame::write_both(&mut link.stream, &(answer.len() as u32).to_be_bytes(), &answer).await?;
    }
}

async fn install_snapshot(
    replica: &Replica,
    vote: Vote<u64>,
    link: &mut Link,
) -> anyhow::Result<SnapshotResponse<u64>> {
    let (sender, blocks) = mpsc::channel(4);
    let receiver = replica.clone();
    let reader = BlockReader { blocks, current: io::Cursor::default() };
    let stored = tokio::task::spawn_blocking(move || receiver.receive_snapshot(reader));
    loop {
        let block =
            timeout(BLOCK_TIMEOUT, frame::read_encoded(&mut link.stream, MAX_REQUEST_BYTES))
                .await??;
        if block.is_empty() || sender.send(block).await.is_err() {
            break;
        }
    }
    drop(sender);
    let snapshot = stored.await?.inspect_err(|error| {
        tracing::warn!("cannot take in a snapshot: {error:#}");
        if error.is::<rocksdb::Error>() || error.is::<io::Error>() {
            replica.state().note_fault(error);
        }
    })?;
    Ok(replica.raft.install_full_snapshot(vote, snapshot).await?)
}

/// Lets a blocking thread read the blocks that a task receives.
struct BlockReader {
    blocks: mpsc::Receiver<Vec<u8>>,
    current: io::Cursor<Vec<u8>>,
}

impl Read for BlockReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = io::Cursor::new(self.blocks.blocking_recv().unwrap_or_default());
        }
        self.current.read(bytes)
    }
}
