//! A terminal's recording, in the format asciicast v2: a line of JSON as its header, and one for each event.

use std::time::Duration;

use covey_spec::WindowSize;
use covey_types::Timestamp;
use serde_json::json;

pub const MAX_RECORDING_BYTES: u64 = 16 << 20;

pub struct Recording {
    /// The lines that the caller has yet to take.
    lines: Vec<u8>,
    taken_bytes: u64,
    /// The start of a character whose rest has yet to come.
    partial: Vec<u8>,
    is_full: bool,
}

impl Recording {
    pub fn new(began: Timestamp, size: WindowSize, term: Option<&str>) -> Self {
        let header = json!({
            "version": 2,
            "width": size.columns,
            "height": size.rows,
            "timestamp": began.as_ms() / 1000,
            "env": {"TERM": term},
        });
        Self {
            lines: format!("{header}\n").into(),
            taken_bytes: 0,
            partial: Vec::new(),
            is_full: false,
        }
    }

    /// The format has only text, so a byte that is not UTF-8 becomes U+FFFD.
    pub fn handle_output(&mut self, at: Duration, bytes: &[u8]) {
        if self.is_full {
            return;
        }
        let mut bytes = [&self.partial, bytes].concat();
        let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        self.partial = bytes.split_off(bytes.len() - if may_go_on { last.len() } else { 0 });
        if !bytes.is_empty() {
            self.add(at, "o", &String::from_utf8_lossy(&bytes));
        }
    }

    pub fn handle_resize(&mut self, at: Duration, size: WindowSize) {
        if !self.is_full {
            self.add(at, "r", &format!("{}x{}", size.columns, size.rows));
        }
    }

    /// Whether output has been left out.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    pub fn waiting_bytes(&self) -> usize {
        self.lines.len()
    }

    pub fn take_lines(&mut self) -> Vec<u8> {
        self.taken_bytes += self.lines.len() as u64;
        std::mem::take(&mut self.lines)
    }

    fn add(&mut self, at: Duration, code: &str, text: &str) {
        const ROOM_FOR_MARKER: u64 = 100;
        let line = |code, text| format!("{}\n", json!([at.as_micros() as f64 / 1e6, code, text]));
        let mut next = line(code, text);
        if self.taken_bytes + (self.lines.len() + next.len()) as u64 + ROOM_FOR_MARKER
            > MAX_RECORDING_BYTES
        {
            self.is_full = true;
            next = line("m", "the recording is full, and ends here");
        }
        self.lines.extend(next.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started() -> Recording {
        Recording::new(Timestamp::from_ms(7000), WindowSize::default(), Some("xterm"))
    }

    #[test]
    fn a_character_that_comes_in_two_reads_stays_whole() {
        let mut recording = started();
        recording.handle_output(Duration::from_millis(500), b"caf\xc3");
        recording.handle_output(Duration::from_secs(1), b"\xa9\xff\r\n");
        recording.handle_resize(Duration::from_secs(2), WindowSize { rows: 50, columns: 132 });
        let text = String::from_utf8(recording.take_lines()).unwrap();
        let (header, events) = text.split_once('\n').unwrap();
        let expected = json!({"version": 2, "width": 80, "height": 24, "timestamp": 7, "env": {"TERM": "xterm"}});
        assert_eq!(header, expected.to_string());
        assert_eq!(
            events,
            "[0.5,\"o\",\"caf\"]\n[1.0,\"o\",\"é\u{fffd}\\r\\n\"]\n[2.0,\"r\",\"132x50\"]\n"
        );
    }

    #[test]
    fn a_recording_stops_at_its_cap_and_says_so() {
        let mut recording = started();
        (0..5).for_each(|_| recording.handle_output(Duration::ZERO, &vec![0; 1 << 20]));
        let lines = recording.take_lines();
        assert!(recording.is_full() && lines.len() as u64 <= MAX_RECORDING_BYTES);
        assert!(lines.ends_with(b"\"]\n[0.0,\"m\",\"the recording is full, and ends here\"]\n"));
    }
}
