//! The uploading half of a host: announces what it holds, and serves requests in order.

use std::collections::VecDeque;
use std::time::Duration;

use covey_chunking::PieceIndex;

use crate::service_time::ServiceTime;
use crate::{
    LinkId, MAX_BRIDGE_WINDOW, MAX_WINDOW, PieceSet, Request, Time, ToUploader, Violation,
};

/// At 11 bytes a run, the worst case, this many runs of pieces fit one message.
const MAX_ANNOUNCED: usize = 1024;

/// An announcement waits for a later piece to carry it, for at most this many of the usual gaps.
const QUIET_GAPS: u32 = 3;
const MAX_ANNOUNCEMENT_DELAY: Duration = Duration::from_millis(50);

/// What to write to one link, in the order of the fields.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub distance: Option<Duration>,
    pub have: Vec<(PieceIndex, u32)>,
    pub offers: Vec<PieceIndex>,
    pub trailer: bool,
    pub piece: Option<Request>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DownloaderKind {
    #[default]
    Host,
    /// A bridge gets every page of hashes, and may ask for any piece.
    Bridge,
    /// A further link of the bridge that has the link `first`. It gets no hashes, and has no reach of its own.
    ParallelToBridge { first: LinkId },
}

/// The uploading side of links, as a host, a bridge and the source have it.
///
/// A link gets one [`Batch`] at a time. Announcements gather while that is being written, so a busy link
/// spends no packets on it, and a downloader that never reads grows no queue.
pub trait Serve {
    fn handle_downloader(&mut self, now: Time, link: LinkId, kind: DownloaderKind);
    fn handle_message(
        &mut self,
        now: Time,
        link: LinkId,
        message: ToUploader,
    ) -> Result<(), Violation>;
    /// The link has written its batch.
    fn handle_sent(&mut self, now: Time, link: LinkId);
    fn handle_closed(&mut self, link: LinkId);
    fn handle_timeout(&mut self, now: Time);
    fn poll_timeout(&self) -> Option<Time>;
    fn poll_batch(&mut self) -> Option<(LinkId, Batch)>;
}

pub struct Upload {
    held: PieceSet,
    /// The held pieces in order of arrival. Each downloader has been told of a prefix.
    arrivals: Vec<PieceIndex>,
    last_arrival: Option<Time>,
    gap: ServiceTime,
    /// When to tell every downloader, should no further piece arrive.
    quiet_at: Option<Time>,
    has_trailer: bool,
    distance: Duration,
    downloaders: Vec<Downloader>,
}

#[derive(Default)]
struct Downloader {
    link: LinkId,
    kind: DownloaderKind,
    announced: usize,
    /// How many arrivals this downloader must be told of, even if no piece goes its way.
    to_announce: usize,
    told_trailer: bool,
    told_distance: Duration,
    offers: Vec<PieceIndex>,
    requests: VecDeque<Request>,
    writing: bool,
}

impl Upload {
    /// `piece_count` is `None` for a stream.
    pub fn new(piece_count: Option<u32>) -> Self {
        Self {
            held: PieceSet::new(piece_count),
            arrivals: Vec::new(),
            last_arrival: None,
            gap: ServiceTime::default(),
            quiet_at: None,
            has_trailer: false,
            distance: Duration::ZERO,
            downloaders: Vec::new(),
        }
    }

    /// A piece has been verified and written.
    ///
    /// Telling every downloader of every piece would cost more packets and wake-ups than the pieces do.
    /// Each piece is announced at once to the downloader that is furthest behind, and the rest hear in turn.
    pub fn handle_stored(&mut self, now: Time, piece: PieceIndex) {
        if self.held.slide_to(piece) > 0 {
            self.forget_old_arrivals();
        }
        if !self.held.insert(piece) {
            return;
        }
        self.arrivals.push(piece);
        if let Some(last) = self.last_arrival.replace(now) {
            self.gap.record(now.saturating_sub(last));
        }
        let expects_more = self.held.is_sliding() || self.arrivals.len() < self.held.range().len();
        match self.gap.average().filter(|_| expects_more) {
            Some(gap) => self.quiet_at = Some(now + (gap * QUIET_GAPS).min(MAX_ANNOUNCEMENT_DELAY)),
            None => self.announce_all(),
        }
        let idle = self.downloaders.iter_mut().filter(|downloader| !downloader.writing);
        if let Some(downloader) =
            idle.min_by_key(|downloader| downloader.announced.max(downloader.to_announce))
        {
            downloader.to_announce = self.arrivals.len();
        }
    }

    pub fn handle_trailer(&mut self) {
        self.has_trailer = true;
    }

    pub(crate) fn is_for_stream(&self) -> bool {
        self.held.is_sliding()
    }

    pub(crate) fn set_distance(&mut self, distance: Duration) {
        self.distance = distance;
    }

    /// Each link's unanswered requests, and whether it is writing.
    pub(crate) fn queues(&self) -> impl Iterator<Item = (LinkId, &VecDeque<Request>, bool)> {
        self.downloaders
            .iter()
            .map(|downloader| (downloader.link, &downloader.requests, downloader.writing))
    }

    /// Tells every downloader now of all the pieces that it has not heard of.
    pub fn announce_all(&mut self) {
        self.quiet_at = None;
        self.downloaders
            .iter_mut()
            .for_each(|downloader| downloader.to_announce = self.arrivals.len());
    }

    pub(crate) fn offer(&mut self, link: LinkId, piece: PieceIndex) {
        if let Some(downloader) = self.downloader(link) {
            downloader.offers.push(piece);
        }
    }

    pub(crate) fn enqueue(&mut self, link: LinkId, request: Request) -> Result<(), Violation> {
        let Some(downloader) = self.downloader(link) else { return Ok(()) };
        let window =
            if downloader.kind == DownloaderKind::Host { MAX_WINDOW } else { MAX_BRIDGE_WINDOW };
        if downloader.requests.len() >= window {
            return Err(Violation::Flood);
        }
        downloader.requests.push_back(request);
        Ok(())
    }

    /// A request waits, and those behind it too, until it `is_ready`.
    pub(crate) fn poll_batch_if(
        &mut self,
        is_ready: impl Fn(&Request) -> bool,
    ) -> Option<(LinkId, Batch)> {
        let downloader = self.downloaders.iter_mut().find(|downloader| {
            let has_announcement = downloader.announced < downloader.to_announce
                || downloader.told_trailer != self.has_trailer
                || downloader.told_distance != self.distance
                || !downloader.offers.is_empty();
            !downloader.writing
                && (has_announcement || downloader.requests.front().is_some_and(&is_ready))
        })?;
        let unannounced = &self.arrivals[downloader.announced..];
        let in_order = unannounced.chunk_by(|a, b| a + 1 == *b).take(MAX_ANNOUNCED);
        let unannounced = &unannounced[..in_order.map(<[_]>::len).sum()];
        downloader.announced += unannounced.len();
        downloader.writing = true;
        let told_distance = std::mem::replace(&mut downloader.told_distance, self.distance);
        let batch = Batch {
            distance: Some(self.distance).filter(|&distance| distance != told_distance),
            have: runs(unannounced),
            offers: std::mem::take(&mut downloader.offers),
            trailer: std::mem::replace(&mut downloader.told_trailer, self.has_trailer)
                != self.has_trailer,
            piece: downloader.requests.pop_front_if(|request| is_ready(request)),
        };
        Some((downloader.link, batch))
    }

    /// Drops the first arrivals of a stream, as far as they have left the tracked range.
    fn forget_old_arrivals(&mut self) {
        let count = self.arrivals.iter().take_while(|&&piece| !self.held.contains(piece)).count();
        self.arrivals.drain(..count);
        for downloader in &mut self.downloaders {
            downloader.announced = downloader.announced.saturating_sub(count);
            downloader.to_announce = downloader.to_announce.saturating_sub(count);
        }
    }

    fn downloader(&mut self, link: LinkId) -> Option<&mut Downloader> {
        self.downloaders.iter_mut().find(|downloader| downloader.link == link)
    }
}

impl Serve for Upload {
    fn handle_downloader(&mut self, _: Time, link: LinkId, kind: DownloaderKind) {
        let to_announce = self.arrivals.len();
        self.downloaders.push(Downloader { link, kind, to_announce, ..Downloader::default() });
    }

    fn handle_message(
        &mut self,
        _: Time,
        link: LinkId,
        message: ToUploader,
    ) -> Result<(), Violation> {
        match message {
            ToUploader::Request(request) if self.held.contains(request.piece) => {
                self.enqueue(link, request)
            }
            ToUploader::Request(request) => Err(Violation::NotAnnounced(request.piece)),
            _ => Ok(()),
        }
    }

    fn handle_sent(&mut self, _: Time, link: LinkId) {
        if let Some(downloader) = self.downloader(link) {
            downloader.writing = false;
        }
    }

    fn handle_closed(&mut self, link: LinkId) {
        self.downloaders.retain(|downloader| downloader.link != link);
    }

    fn handle_timeout(&mut self, now: Time) {
        if self.quiet_at.is_some_and(|at| at <= now) {
            self.announce_all();
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.quiet_at
    }

    fn poll_batch(&mut self) -> Option<(LinkId, Batch)> {
        self.poll_batch_if(|_| true)
    }
}

fn runs(pieces: &[PieceIndex]) -> Vec<(PieceIndex, u32)> {
    let mut pieces = pieces.to_vec();
    pieces.sort_unstable();
    pieces.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len() as u32)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINK: LinkId = LinkId(5);

    fn request(piece: PieceIndex) -> ToUploader {
        ToUploader::Request(Request { piece, ..Request::default() })
    }

    #[test]
    fn announcements_gather_while_a_link_is_writing() {
        let mut upload = Upload::new(Some(10));
        upload.handle_downloader(Time::ZERO, LINK, DownloaderKind::Host);
        upload.handle_stored(Time::ZERO, 4);
        let first = Batch { have: vec![(4, 1)], ..Batch::default() };
        assert_eq!(upload.poll_batch(), Some((LINK, first)));

        for piece in [7, 1, 6] {
            upload.handle_stored(Time::ZERO, piece);
        }
        upload.handle_trailer();
        assert_eq!(upload.poll_batch(), None);
        upload.handle_sent(Time::ZERO, LINK);
        let second = Batch { have: vec![(1, 1), (6, 2)], trailer: true, ..Batch::default() };
        assert_eq!(upload.poll_batch(), Some((LINK, second)));
        upload.handle_sent(Time::ZERO, LINK);
        assert_eq!(upload.poll_batch(), None);
    }

    #[test]
    fn only_held_pieces_are_served_and_only_a_window_of_them() {
        let mut upload = Upload::new(Some(10));
        upload.handle_downloader(Time::ZERO, LINK, DownloaderKind::Host);
        upload.handle_stored(Time::ZERO, 4);
        let mut key = |piece| upload.handle_message(Time::ZERO, LINK, request(piece));
        assert_eq!(key(5), Err(Violation::NotAnnounced(5)));
        assert_eq!(key(u32::MAX), Err(Violation::NotAnnounced(u32::MAX)));
        for _ in 0..MAX_WINDOW {
            key(4).unwrap();
        }
        assert_eq!(key(4), Err(Violation::Flood));
    }

    #[test]
    fn the_largest_announcement_fits_a_message() {
        let runs = vec![(u32::MAX, u32::MAX); MAX_ANNOUNCED];
        let mut bytes = Vec::new();
        ciborium::into_writer(&crate::ToDownloader::Have { runs }, &mut bytes).unwrap();
        assert!(bytes.len() <= crate::MAX_MESSAGE_BYTES);
    }
}
