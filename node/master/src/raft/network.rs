//! Raft's messages, on links between masters.

use std::sync::Arc;
use std::time::Duration;

use covey_base::frame;
use covey_link::Link;
use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{AnyError, BasicNode, LogId, RaftNetwork, RaftNetworkFactory, Snapshot, Vote};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Types;
use crate::cluster::peers::{Peers, Request, ask};
use crate::store::stream_of;

const RETRY_EVERY: Duration = Duration::from_millis(250);
/// A link that has silently died is given up after this, and a second more for each 100 kB.
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
/// For each block of a snapshot, and for its installation, which copies it.
const BLOCK_TIMEOUT: Duration = Duration::from_secs(30);
const INSTALL_TIMEOUT: Duration = Duration::from_secs(3600);

type Reply<T> = Result<T, RPCError<u64, BasicNode, RaftError<u64>>>;
type Appended = anyhow::Result<(Link, AppendEntriesResponse<u64>)>;

/// A request's vote, the entry that it follows, and its last. A heartbeat's two are the same.
#[derive(Clone, Copy, PartialEq)]
struct Sent {
    vote: Vote<u64>,
    after: Option<LogId<u64>>,
    last: Option<LogId<u64>>,
}

impl Sent {
    fn answers(self, other: Self) -> bool {
        (self.vote, self.after) == (other.vote, other.after) && self.last <= other.last
    }
}

pub(super) struct Network(pub(super) Arc<Peers>);

pub(super) struct Connection {
    peers: Arc<Peers>,
    target: (u32, String),
    link: Option<Link>,
    /// openraft waits only one heartbeat for an answer, and then asks again. A large entry, or a distant
    /// standby, takes longer, so the first request goes on, and whichever comes next waits for it.
    flying: JoinSet<Appended>,
    sent: Option<Sent>,
    /// The answer for some entries, until they are offered again.
    landed: Option<(Sent, AppendEntriesResponse<u64>)>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Connection {
        let (peers, target) = (self.0.clone(), (target as u32, node.addr.clone()));
        Connection { peers, target, link: None, flying: JoinSet::new(), sent: None, landed: None }
    }
}

impl Connection {
    fn link(&mut self) -> impl Future<Output = anyhow::Result<Link>> + use<> {
        let (link, peers, (number, address)) =
            (self.link.take(), self.peers.clone(), self.target.clone());
        async move {
            match link {
                Some(link) => Ok(link),
                None => peers.dial(number, &address).await,
            }
        }
    }

    fn send(&mut self, request: AppendEntriesRequest<Types>, sent: Sent) {
        let (link, bytes) =
            (self.link(), request.entries.iter().map(super::size_of_entry).sum::<usize>());
        (self.flying, self.sent) = (JoinSet::new(), Some(sent));
        self.flying.spawn(async move {
            let (mut link, patience) =
                (link.await?, APPEND_TIMEOUT + Duration::from_micros(10) * bytes as u32);
            let response = timeout(patience, ask(&mut link, &Request::Append(request))).await??;
            Ok((link, response))
        });
    }

    fn unreachable(&self, error: anyhow::Error) -> Unreachable {
        self.peers.note_failure(self.target.0, format!("{error:#}"));
        Unreachable::new(&AnyError::error(format!("{error:#}")))
    }

    async fn send_snapshot(
        &mut self,
        vote: Vote<u64>,
        snapshot: Snapshot<Types>,
    ) -> anyhow::Result<SnapshotResponse<u64>> {
        let mut link = self.link().await?;
        let mut blocks = stream_of(self.peers.state.open_own_checkpoint(&snapshot.snapshot)?);
        frame::write(&mut link.stream, &Request::Snapshot(vote)).await?;
        loop {
            let block = blocks.recv().await.unwrap_or_default();
            let length = (block.len() as u32).to_be_bytes();
            timeout(BLOCK_TIMEOUT, frame::write_both(&mut link.stream, &length, &block)).await??;
            self.peers.note_answer(self.target.0);
            if block.is_empty() {
                break;
            }
        }
        let mut installed =
            std::pin::pin!(timeout(INSTALL_TIMEOUT, frame::read(&mut link.stream, 1024)));
        // It is at work, and the log that it will need next must be kept.
        loop {
            match timeout(RETRY_EVERY, &mut installed).await {
                Ok(answer) => return Ok(answer??),
                Err(_) => self.peers.note_answer(self.target.0),
            }
        }
    }
}

impl RaftNetwork<Types> for Connection {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Reply<AppendEntriesResponse<u64>> {
        let after = request.prev_log_id;
        let wanted = Sent {
            vote: request.vote,
            after,
            last: request.entries.last().map(|it| it.log_id).or(after),
        };
        let mut request = Some(request);
        loop {
            if let Some((sent, response)) = self.landed.take_if(|it| it.0.answers(wanted)) {
                return Ok(match response {
                    AppendEntriesResponse::Success if sent != wanted => {
                        AppendEntriesResponse::PartialSuccess(sent.last)
                    }
                    response => response,
                });
            }
            if self.sent.is_none_or(|sent| sent.vote != wanted.vote) {
                self.send(request.take().expect("its own answer ends the loop"), wanted);
            }
            let answer = self.flying.join_next().await.expect("a request has been sent");
            let sent = self.sent.take().expect("it goes with the request");
            let (link, response) = answer
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(|it| self.unreachable(it))?;
            self.link = Some(link);
            self.peers.note_answer(self.target.0);
            match sent.last == sent.after {
                true if sent == wanted => return Ok(response),
                true => {}
                false => self.landed = Some((sent, response)),
            }
        }
    }

    async fn vote(&mut self, request: VoteRequest<u64>, _: RPCOption) -> Reply<VoteResponse<u64>> {
        let mut link = self.link().await.map_err(|it| self.unreachable(it))?;
        Ok(ask(&mut link, &Request::Vote(request)).await.map_err(|it| self.unreachable(it))?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote<u64>,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<u64>, StreamingError<Types, Fatal<u64>>> {
        tokio::select! {
            sent = self.send_snapshot(vote, snapshot) => Ok(sent.map_err(|it| self.unreachable(it))?),
            closed = cancel => Err(closed.into()),
        }
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_EVERY))
    }
}
