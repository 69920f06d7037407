use super::*;

const PIECES: u32 = 100;
const SPAN: Span = Span { piece_count: Some(PIECES), listing_pieces: 0, piece_bytes: 1 << 20 };
const FIRST: LinkId = Bridge::FIRST_SUPPLY;
const PARALLEL: LinkId = LinkId(9);
const QUICK: LinkId = LinkId(1);
const SLOW: LinkId = LinkId(2);

/// A bridge with two bridges beyond it, and an uploader that answers at once.
struct Rig {
    bridge: Bridge,
    now: Time,
    fetched: Vec<AnswerKey>,
    served: Vec<(LinkId, PieceIndex, bool)>,
}

impl Rig {
    fn new(slots: usize, crosses_border: bool) -> Self {
        let mut bridge = Bridge::new(SPAN, slots);
        bridge.handle_supply(Duration::ZERO, crosses_border);
        bridge.handle_hashed(PIECES);
        for link in [QUICK, SLOW] {
            bridge.handle_downloader(Time::ZERO, link, DownloaderKind::Bridge);
        }
        Self { bridge, now: Time::ZERO, fetched: Vec::new(), served: Vec::new() }
    }

    fn key(&mut self, link: LinkId, piece: PieceIndex, form: Form) {
        let reach = ToUploader::Reach { from: piece + 1, until: PIECES };
        for message in [ToUploader::Request(Request { piece, form, ..Request::default() }), reach] {
            self.bridge.handle_message(self.now, link, message).unwrap();
        }
        self.settle();
    }

    fn settle(&mut self) {
        loop {
            while let Some((link, batch)) = self.bridge.poll_batch() {
                let find =
                    |it: Request| (link, it.piece, self.bridge.find(&it).unwrap().needs_cutting);
                self.served.extend(batch.piece.map(find));
                self.bridge.handle_sent(self.now, link);
            }
            match self.bridge.poll_message(self.now) {
                Some((link, ToUploader::Request(Request { piece, form, .. }))) => {
                    self.bridge.handle_answer(link, piece, form == Form::Recipe).unwrap();
                    self.fetched.push((piece, form));
                }
                Some(_) => {}
                None => return,
            }
        }
    }

    fn ask_in_order(&mut self, link: LinkId, count: u32) -> (usize, usize) {
        for piece in 0..count {
            self.key(link, piece, Form::Any);
        }
        (self.fetched.len(), self.served.len())
    }
}

#[test]
fn the_quick_wait_for_the_slow_so_that_nothing_crosses_twice() {
    let mut rig = Rig::new(4, true);
    assert_eq!(rig.ask_in_order(QUICK, 10), (4, 4));
    assert_eq!(rig.ask_in_order(SLOW, 10), (10, 20));
}

#[test]
fn no_one_waits_where_the_source_is_near() {
    let mut rig = Rig::new(4, false);
    assert_eq!(rig.ask_in_order(QUICK, 10), (10, 10));
    assert_eq!(rig.ask_in_order(SLOW, 10), (20, 20));
}

#[test]
fn a_silent_downloader_is_waited_for_only_so_long() {
    let mut rig = Rig::new(4, true);
    rig.ask_in_order(QUICK, 10);
    while let Some(due) = rig.bridge.poll_timeout() {
        rig.now = due;
        rig.bridge.handle_timeout(due);
        // An announcement that it is sent is no sign of life.
        rig.bridge.handle_distance(due);
        rig.settle();
    }
    assert_eq!((rig.now, rig.served.len()), (BRIDGE_TIMEOUT, 10));
}

#[test]
fn small_ranges_cross_as_they_are_and_large_ones_are_cut_from_the_piece() {
    let mut rig = Rig::new(9, true);
    let ranges = |length| Form::Ranges(vec![(7, length)]);
    for link in [QUICK, SLOW] {
        rig.key(link, 0, Form::Recipe);
        rig.key(link, 0, ranges(100));
    }
    rig.key(QUICK, 1, ranges(500_000));
    rig.key(SLOW, 1, Form::Any);
    assert_eq!(rig.fetched, [(0, Form::Recipe), (0, ranges(100)), (1, Form::Any)]);
    assert_eq!(rig.served[4..], [(QUICK, 1, true), (SLOW, 1, false)]);
}

#[test]
fn a_new_uploader_is_asked_for_what_the_old_one_owed_and_may_send_nothing_else() {
    let Rig { mut bridge, now, .. } = Rig::new(4, true);
    let request = ToUploader::Request(Request { piece: 5, ..Request::default() });
    bridge.handle_message(now, QUICK, request.clone()).unwrap();
    for _ in 0..2 {
        bridge.handle_supply(Duration::ZERO, true);
        assert_eq!(bridge.poll_message(now), Some((FIRST, request.clone())));
    }
    assert_eq!(bridge.handle_answer(FIRST, 6, false), Err(Violation::NotRequested(6)));
    assert_eq!(bridge.handle_answer(FIRST, 5, true), Err(Violation::NotRequested(5)));
    assert_eq!(bridge.handle_answer(FIRST, 5, false), Ok(()));
}

#[test]
fn requests_are_shared_among_supply_links_and_a_lost_ones_are_asked_again() {
    let Rig { mut bridge, now, .. } = Rig::new(9, true);
    let requests = |bridge: &mut Bridge| {
        let messages = std::iter::from_fn(|| bridge.poll_message(now));
        Vec::from_iter(messages.filter_map(|(link, message)| match message {
            ToUploader::Request(request) => Some((link, request.piece)),
            _ => None,
        }))
    };
    bridge.handle_parallel_supply(PARALLEL);
    for piece in 0..4 {
        let request = ToUploader::Request(Request { piece, ..Request::default() });
        bridge.handle_message(now, QUICK, request).unwrap();
    }
    assert_eq!(requests(&mut bridge), [(FIRST, 0), (PARALLEL, 1), (FIRST, 2), (PARALLEL, 3)]);
    assert_eq!(bridge.handle_answer(FIRST, 1, false), Err(Violation::NotRequested(1)));
    assert_eq!(bridge.handle_answer(PARALLEL, 1, false), Ok(()));
    bridge.handle_parallel_supply_lost(PARALLEL);
    assert_eq!(requests(&mut bridge), [(FIRST, 3)]);
}

#[test]
fn a_bridge_whose_parallel_link_waits_for_room_is_not_waited_for_on_its_first() {
    let mut rig = Rig::new(4, true);
    rig.bridge.handle_closed(SLOW);
    rig.bridge.handle_downloader(
        rig.now,
        PARALLEL,
        DownloaderKind::ParallelToBridge { first: QUICK },
    );
    // The first link's reach stays at piece 0.
    assert_eq!(rig.ask_in_order(PARALLEL, 10), (10, 10));
}
