//! Writes events as JSON lines.

use std::collections::BTreeMap;

use covey_report::{Event, Output, Stream, Tag, Tagged};
use serde::Serialize;

use super::Sink;

pub(crate) fn append_line(to: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(&mut *to, value).expect("events have only string keys");
    to.push(b'\n');
}

pub(crate) struct Encoder {
    raw: bool,
    /// Present for the job of a step, which has no first and last event of its own.
    tag: Option<Tag>,
    /// For each host and stream, the offset and the first bytes of a character whose end has not come yet.
    unfinished: BTreeMap<(String, Stream), (u64, Vec<u8>)>,
    written: Vec<u8>,
}

impl Encoder {
    /// With `raw`, output follows its event's line as it is.
    pub(crate) fn new(raw: bool, tag: Option<Tag>) -> Self {
        Self { raw, tag, unfinished: BTreeMap::new(), written: Vec::new() }
    }

    pub(crate) fn take(&mut self) -> Option<Vec<u8>> {
        Some(std::mem::take(&mut self.written)).filter(|written| !written.is_empty())
    }

    fn flush(&mut self, host: &str, stream: Stream) {
        if let Some((offset, bytes)) = self.unfinished.remove(&(host.into(), stream)) {
            self.event(&Event::Output(Output::encode(host.into(), stream, offset, bytes)));
        }
    }
}

impl Sink for Encoder {
    fn event(&mut self, event: &Event) {
        match event {
            Event::Cut(cut) => self.flush(&cut.host, cut.stream),
            Event::Result(result) => {
                for stream in Stream::BOTH {
                    self.flush(&result.host, stream);
                }
            }
            Event::Job { .. } | Event::Summary { .. } if self.tag.is_some() => return,
            _ => {}
        }
        match &self.tag {
            Some(_) => append_line(
                &mut self.written,
                &Tagged { event: event.clone(), tag: self.tag.clone() },
            ),
            None => append_line(&mut self.written, event),
        }
    }

    /// UTF-8 stays text, wherever the bytes were divided on their way.
    fn output(&mut self, host: &str, stream: Stream, offset: u64, bytes: &[u8]) {
        let host = host.to_owned();
        if self.raw {
            let raw = Some(bytes.len());
            self.event(&Event::Output(Output {
                host,
                stream,
                text: None,
                base64: None,
                raw,
                offset,
            }));
            return self.written.extend_from_slice(bytes);
        }
        let key = (host, stream);
        let (offset, mut joined) = self.unfinished.remove(&key).unwrap_or((offset, Vec::new()));
        joined.extend_from_slice(bytes);
        if let Err(error) = str::from_utf8(&joined)
            && error.error_len().is_none()
        {
            let whole = error.valid_up_to();
            self.unfinished.insert(key.clone(), (offset + whole as u64, joined.split_off(whole)));
        }
        if !joined.is_empty() {
            self.event(&Event::Output(Output::encode(key.0, stream, offset, joined)));
        }
    }

    fn end(&mut self) {
        for (host, stream) in Vec::from_iter(self.unfinished.keys().cloned()) {
            self.flush(&host, stream);
        }
    }

    fn is_due(&self) -> bool {
        !self.written.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divided_character_stays_text_and_a_broken_one_is_not_lost() {
        let mut encoder = Encoder::new(false, None);
        for (offset, bytes) in [(0, &b"a\xe2"[..]), (2, b"\x82"), (3, b"\xac\xe9")] {
            encoder.output("h", Stream::Stdout, offset, bytes);
        }
        encoder.end();
        let lines = String::from_utf8(encoder.take().unwrap()).unwrap();
        assert_eq!(
            Vec::from_iter(lines.lines().map(|line| line.split_once(r#""stdout","#).unwrap().1)),
            [
                r#""text":"a","offset":0}"#,
                r#""text":"€","offset":1}"#,
                r#""base64":"6Q==","offset":4}"#
            ]
        );
    }
}
