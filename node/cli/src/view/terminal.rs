//! Makes one line of a host's output safe for a terminal: it may have colours, and may redraw
//! itself as a progress meter does, but cannot move to another line or over its label.

use std::io::Write;

use vte::{Params, Parser, Perform};

#[derive(Default)]
pub(super) struct SafeLine {
    parser: Parser,
    /// A colour is in force, and must be reset at the end of the line.
    coloured: bool,
    /// A carriage return has come, which takes effect at the next text, so that CRLF erases nothing.
    returned: bool,
}

impl SafeLine {
    pub(super) fn write(&mut self, to: &mut Vec<u8>, label: &[u8], bytes: &[u8]) {
        let Self { parser, coloured, returned } = self;
        parser.advance(&mut EscapeFilter { to, label, coloured, returned }, bytes);
    }

    /// Leaves nothing of this line's state to the next.
    pub(super) fn end(&mut self, to: &mut Vec<u8>) {
        if std::mem::take(self).coloured {
            to.extend_from_slice(b"\x1b[0m");
        }
    }
}

struct EscapeFilter<'a> {
    to: &'a mut Vec<u8>,
    label: &'a [u8],
    coloured: &'a mut bool,
    returned: &'a mut bool,
}

impl EscapeFilter<'_> {
    fn redraw_if_returned(&mut self) {
        if std::mem::take(self.returned) {
            self.to.extend_from_slice(b"\r\x1b[0m\x1b[K");
            self.to.extend_from_slice(self.label);
        }
    }
}

impl Perform for EscapeFilter<'_> {
    fn print(&mut self, c: char) {
        if c == '\t' || !c.is_control() {
            self.redraw_if_returned();
            self.to.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\r' => *self.returned = true,
            b'\t' => self.print('\t'),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], ignore: bool, action: char) {
        if action == 'm' && intermediates.is_empty() && !ignore {
            let is_reset = params.iter().all(|parts| parts == [0]);
            if !is_reset {
                self.redraw_if_returned();
            }
            let joined = |parts: &[u16]| Vec::from_iter(parts.iter().map(u16::to_string)).join(":");
            _ = write!(self.to, "\x1b[{}m", Vec::from_iter(params.iter().map(joined)).join(";"));
            *self.coloured = !is_reset;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_colours_and_a_redraw_of_its_own_line_get_through() {
        for (written, shown) in [
            (&b"a\x1b[1A\x1b[2J\x1b[Hb\x1bM\x1b7\x1bc\x08\x0b\x0c\x0e\x7f\tc\r"[..], "ab\tc"),
            (b"\x1b]0;title\x07\x1b]52;c;eA==\x1b\\\x1bP$q\x1b\\\x1b[?1049h\x1b[>4;2m\x1b(0a", "a"),
            (b"\x9b2J\xc2\x9b2J\xc2\x8d\xc3\xa9", "2J2J\u{e9}"),
            (b"\x1b[1;38:5:9mred", "\x1b[1;38:5:9mred\x1b[0m"),
            (b"1%\r2%", "1%\r\x1b[0m\x1b[Kh: 2%"),
        ] {
            for step in [1, written.len()] {
                let mut line = SafeLine::default();
                let mut to = Vec::new();
                for bytes in written.chunks(step) {
                    line.write(&mut to, b"h: ", bytes);
                }
                line.end(&mut to);
                assert_eq!(String::from_utf8(to).unwrap(), shown);
            }
        }
    }
}
