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
use super::peers::{PeerRequest, Peers, ask};
use crate::store::stream_dump;

const RETRY_EVERY: Duration = Duration::from_millis(250);
/// A link that has silently died is given up after this, and a second more for each 100 kB.
const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
/// How long each block of a snapshot may take to send.
const BLOCK_TIMEOUT: Duration = Duration::from_secs(30);
/// The receiver installs a snapshot by copying all of it.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(3600);

type Reply<T> = Result<T, RPCError<u64, BasicNode, RaftError<u64>>>;
type Appended = anyhow::Result<(Link, AppendEntriesResponse<u64>)>;

/// Identifies a request to append entries. For a heartbeat, `after` and `last` are the same.
#[derive(Clone, Copy, PartialEq)]
struct Sent {
    vote: Vote<u64>,
    after: Option<LogId<u64>>,
    last: Option<LogId<u64>>,
}

impl Sent {
    /// Whether the answer to this request also tells how far `other` would get.
    fn answers(self, other: Self) -> bool {
        (self.vote, self.after) == (other.vote, other.after) && self.last <= other.last
    }
}

pub(super) struct Network(pub(super) Arc<Peers>);

pub(super) struct Connection {
    peers: Arc<Peers>,
    number: u32,
    address: String,
    link: Option<Link>,
    /// openraft waits only one heartbeat for an answer, and then asks again. A large entry, or a distant
    /// standby, takes longer, so the first request goes on, and whichever comes next waits for it.
    in_flight: JoinSet<Appended>,
    sent: Option<Sent>,
    /// The answer for some entries, until they are offered again.
    answered: Option<(Sent, AppendEntriesResponse<u64>)>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Connection {
        Connection {
            peers: self.0.clone(),
            number: target as u32,
            address: node.addr.clone(),
            link: None,
            in_flight: JoinSet::new(),
            sent: None,
            answered: None,
        }
    }
}

impl Connection {
    fn link(&mut self) -> impl Future<Output = anyhow::Result<Link>> + use<> {
        let link = self.link.take();
        let peers = self.peers.clone();
        let number = self.number;
        let address = self.address.clone();
        async move {
            match link {
                Some(link) => Ok(link),
                None => peers.dial(number, &address).await,
            }
        }
    }

    fn send(&mut self, request: AppendEntriesRequest<Types>, sent: Sent) {
        let link = self.link();
        let bytes = request.entries.iter().map(super::size_of_entry).sum::<usize>();
        self.in_flight = JoinSet::new();
        self.sent = Some(sent);
        self.in_flight.spawn(async move {
            let mut link = link.await?;
            let limit = APPEND_TIMEOUT + Duration::from_micros(10) * bytes as u32;
            let response = timeout(limit, ask(&mut link, &PeerRequest::Append(request))).await??;
            Ok((link, response))
        });
    }

    fn unreachable(&self, error: anyhow::Error) -> Unreachable {
        self.peers.note_failure(self.number, format!("{error:#}"));
        Unreachable::new(&AnyError::error(format!("{error:#}")))
    }

    async fn send_snapshot(
        &mut self,
        vote: Vote<u64>,
        snapshot: Snapshot<Types>,
    ) -> anyhow::Result<SnapshotResponse<u64>> {
        let mut link = self.link().await?;
        let mut blocks = stream_dump(self.peers.store.open_own_checkpoint(&snapshot.snapshot)?);
        frame::write(&mut link.stream, &PeerRequest::Snapshot(vote)).await?;
        loop {
            let block = blocks.recv().await.unwrap_or_default();
            let length = (block.len() as u32).to_be_bytes();
            timeout(BLOCK_TIMEOUT, frame::write_both(&mut link.stream, &length, &block)).await??;
            self.peers.note_answer(self.number);
            if block.is_empty() {
                break;
            }
        }
        let mut installed =
            std::pin::pin!(timeout(INSTALL_TIMEOUT, frame::read(&mut link.stream, 1024)));
        // The other master is at work, and the log that it will need next must be kept.
        loop {
            match timeout(RETRY_EVERY, &mut installed).await {
                Ok(answer) => return Ok(answer??),
                Err(_) => self.peers.note_answer(self.number),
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
            if let Some((sent, response)) = self.answered.take_if(|it| it.0.answers(wanted)) {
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
            let answer = self.in_flight.join_next().await.expect("a request has been sent");
            let sent = self.sent.take().expect("it goes with the request");
            let (link, response) = answer
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(|it| self.unreachable(it))?;
            self.link = Some(link);
            self.peers.note_answer(self.number);
            let was_heartbeat = sent.last == sent.after;
            if !was_heartbeat {
                self.answered = Some((sent, response));
            } else if sent == wanted {
                return Ok(response);
            }
        }
    }

    async fn vote(&mut self, request: VoteRequest<u64>, _: RPCOption) -> Reply<VoteResponse<u64>> {
        let mut link = self.link().await.map_err(|it| self.unreachable(it))?;
        Ok(ask(&mut link, &PeerRequest::Vote(request)).await.map_err(|it| self.unreachable(it))?)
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
