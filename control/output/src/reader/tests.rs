use super::*;

const A: HostId = HostId(1);
const B: HostId = HostId(2);

fn at(ms: u64) -> MonoTime {
    MonoTime::from_ms(ms)
}

fn chunk(offset: u64, bytes: &[u8]) -> OutputChunk {
    OutputChunk { stream: Stream::Stdout, offset, bytes: Bytes::copy_from_slice(bytes) }
}

fn shown(reader: &mut OutputReader<()>) -> Vec<String> {
    let describe = |shown| match shown {
        ReaderEvent::Bytes { host, bytes, .. } => format!("{host} {}", bytes.escape_ascii()),
        ReaderEvent::Cut { host, bytes, reason, .. } => format!("{host} lacks {bytes}: {reason}"),
        ReaderEvent::Result(host, ()) => format!("{host} ended"),
    };
    std::iter::from_fn(|| reader.poll_event()).map(describe).collect()
}

#[test]
fn what_is_told_needs_no_read_and_is_shown_once() {
    let mut reader = OutputReader::new(true);
    reader.skip(A, Stream::Stdout, 1);
    [chunk(0, b"abc"), chunk(0, b"abcd")].iter().for_each(|chunk| reader.handle_chunk(A, chunk));
    reader.handle_result(A, [4, 0], ());
    assert_eq!(shown(&mut reader), ["1 bc", "1 d", "1 ended"]);
    reader.handle_chunk(A, &chunk(0, b"abcd"));
    assert!(reader.poll_fetch(at(0)).is_none() && reader.is_idle());
}

#[test]
fn a_running_host_is_waited_for_and_an_ended_one_leaves_its_tail() {
    let mut reader = OutputReader::new(true);
    reader.handle_chunk(A, &chunk(10, b"end"));
    let ask = reader.poll_fetch(at(0)).unwrap();
    reader.handle_answer(at(0), ask, FetchReply::Offline { lasting: true });
    reader.handle_result(A, [13, 0], ());
    reader.handle_result(B, [0, 0], ());
    assert_eq!((reader.poll_fetch(at(0)), reader.poll_timeout()), (None, Some(at(RETRY_MS))));
    assert_eq!((reader.poll_event(), reader.poll_fetch(at(RETRY_MS))), (None, Some(ask)));
    reader.handle_answer(at(RETRY_MS), ask, FetchReply::Offline { lasting: true });
    assert_eq!(
        shown(&mut reader),
        ["1 lacks 10: the host cannot be reached", "1 end", "1 ended", "2 ended"]
    );
}

#[test]
fn a_gap_that_the_tail_has_filled_meanwhile_is_no_cut() {
    let mut reader = OutputReader::<()>::new(true);
    reader.handle_chunk(A, &chunk(6, b""));
    let ask = reader.poll_fetch(at(0)).unwrap();
    [chunk(0, b"abc"), chunk(6, b"gh")].iter().for_each(|chunk| reader.handle_chunk(A, chunk));
    let gone = ReadReply::Gone { until: u64::MAX, reason: String::new() };
    reader.handle_answer(at(0), ask, FetchReply::Chunk(gone));
    assert_eq!(shown(&mut reader), ["1 abc"]);
    assert_eq!(reader.poll_fetch(at(0)).map(|ask| ask.offset), Some(3));
}

#[test]
fn a_stalled_subscriber_has_a_bounded_amount_on_its_way() {
    let mut reader = OutputReader::<()>::new(true);
    (0..200).for_each(|host| reader.handle_chunk(HostId(host), &chunk(u64::MAX, b"")));
    let asks = Vec::from_iter(std::iter::from_fn(|| reader.poll_fetch(at(0))));
    assert_eq!(
        BTreeSet::from_iter(asks.iter().map(|ask| ask.host)).len(),
        MAX_READS_IN_FLIGHT as usize
    );
    assert_eq!(asks.len(), MAX_READS_IN_FLIGHT as usize);
}

/// Links break, pieces are repeated or missed, and the spool has a gap.
#[test]
fn every_byte_is_shown_or_marked_as_cut_exactly_once() {
    let written = Bytes::from_iter((0..400_000u32).map(|at| (at % 251) as u8));
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let gap_start = random.usize(..500_000);
        let gap = gap_start..gap_start + random.usize(..150_000);
        let (mut reader, mut asks) = (OutputReader::new(true), VecDeque::new());
        let (mut size, mut seen, mut ended) = (0, 0, false);
        for now in (0..200_000).step_by(10).map(at) {
            if size < written.len() && random.u8(..4) == 0 {
                size = (size + random.usize(..40_000)).min(written.len());
                let from = size.saturating_sub(random.usize(..3) * 8000);
                reader.handle_chunk(A, &chunk(from as u64, &written[from..size]));
                if size == written.len() {
                    reader.handle_result(A, [size as u64, 0], ());
                }
            }
            asks.extend(std::iter::from_fn(|| reader.poll_fetch(now)));
            if let Some(ask) = asks.pop_front_if(|_| random.u8(..3) == 0) {
                let (start, end) = (ask.offset as usize, ask.offset as usize + ask.length as usize);
                let answer = match random.u8(..10) {
                    0 => FetchReply::Offline { lasting: false },
                    1 => FetchReply::Chunk(ReadReply::Busy),
                    _ if gap.contains(&start) => FetchReply::Chunk(ReadReply::Gone {
                        until: gap.end as u64,
                        reason: String::new(),
                    }),
                    _ => {
                        let end = if start < gap.start { end.min(gap.start) } else { end };
                        FetchReply::Chunk(ReadReply::Bytes(written.slice(start..end)))
                    }
                };
                reader.handle_answer(now, ask, answer);
            }
            while let Some(shown) = reader.poll_event() {
                match shown {
                    ReaderEvent::Bytes { offset, bytes, .. } => {
                        assert!(offset as usize == seen && written[seen..].starts_with(&bytes));
                        seen += bytes.len();
                    }
                    ReaderEvent::Cut { offset, bytes, .. } => {
                        assert!(offset as usize == seen && gap.contains(&seen), "seed {seed}");
                        seen += bytes as usize;
                        assert!(seen <= gap.end, "seed {seed}");
                    }
                    ReaderEvent::Result(..) => ended = seen == written.len(),
                }
            }
            if ended && reader.is_idle() {
                break;
            }
        }
        assert!(ended && reader.is_idle(), "seed {seed}");
    }
}
