//! What is sent for the keys that are typed at a shell, and for the end of a piped stdin.

const END_OF_FILE: u8 = 4;

/// As in ssh, `~.` at the start of a line leaves, and `~~` there is one tilde.
#[derive(Default)]
pub(super) struct Keys {
    is_inside_line: bool,
    /// A tilde waits for the next key.
    holds_tilde: bool,
}

impl Keys {
    /// `None` if the user wants to leave.
    pub(super) fn typed(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut sent = Vec::with_capacity(typed.len());
        for &key in typed {
            match (std::mem::take(&mut self.holds_tilde), key) {
                (true, b'.') => return None,
                (true, b'~') => sent.push(key),
                (true, _) => sent.extend([b'~', key]),
                (false, b'~') if !self.is_inside_line => self.holds_tilde = true,
                (false, _) => sent.push(key),
            }
            self.is_inside_line = !matches!(key, b'\r' | b'\n');
        }
        Some(sent)
    }

    pub(super) fn piped(&mut self, bytes: &[u8]) {
        self.is_inside_line = !bytes.ends_with(b"\n");
    }

    /// A terminal's input has no end, only Ctrl-D, which one read uses up. So this is sent again and again.
    /// A shell ignores Ctrl-D inside a line, and so gets that line ended first.
    pub(super) fn end_of_file(&mut self, is_login_shell: bool) -> &'static [u8] {
        match std::mem::take(&mut self.is_inside_line) && is_login_shell {
            true => &[b'\n', END_OF_FILE],
            false => &[END_OF_FILE],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_at_the_start_of_a_line_is_an_escape() {
        let mut keys = Keys::default();
        assert_eq!(keys.typed(b"cd ~.\r~/bin\r~~.\r~").unwrap(), b"cd ~.\r~/bin\r~.\r");
        assert_eq!(keys.typed(b"."), None);
    }
}
