//! Turns output in a console's code page into UTF-8.
//!
//! One task's programs may differ, so each line is judged alone, and one that is UTF-8 stays as it is.
//! From its first NUL, a stream is taken for binary and left alone.

pub(crate) trait CodePage {
    /// Whether the byte starts a pair.
    fn is_lead(&self, byte: u8) -> bool;
    fn decode(&self, bytes: &[u8]) -> String;
}

pub(crate) struct Transcoder<P> {
    /// `None` once the stream has turned out to be binary.
    page: Option<P>,
    /// The start of a character whose rest has not come.
    held: Vec<u8>,
    /// The line that is open is known not to be UTF-8.
    is_legacy: bool,
}

impl<P: CodePage> Transcoder<P> {
    pub(crate) fn new(page: Option<P>) -> Self {
        Self { page, held: Vec::new(), is_legacy: false }
    }

    pub(crate) fn pass(&mut self, bytes: &[u8], is_end: bool, to: &mut Vec<u8>) {
        let bytes = [&std::mem::take(&mut self.held), bytes].concat();
        self.page.take_if(|_| bytes.contains(&0));
        let Some(page) = &self.page else { return to.extend(bytes) };
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            let is_open = !line.ends_with(b"\n") && !is_end;
            let mut whole = line.len();
            match str::from_utf8(line) {
                Ok(_) => {}
                Err(cut) if is_open && cut.error_len().is_none() && !self.is_legacy => {
                    whole = cut.valid_up_to();
                }
                Err(_) => self.is_legacy = true,
            }
            if self.is_legacy {
                // A pair's second byte may look like a first, but no other byte can be one.
                let leads = line.iter().rev().take_while(|&&byte| page.is_lead(byte)).count();
                whole -= if is_open { leads % 2 } else { 0 };
                to.extend(page.decode(&line[..whole]).bytes());
            } else {
                to.extend(&line[..whole]);
            }
            self.held = line[whole..].into();
            self.is_legacy &= is_open;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Gbk;

    impl CodePage for Gbk {
        fn is_lead(&self, byte: u8) -> bool {
            (0x81..=0xfe).contains(&byte)
        }

        fn decode(&self, bytes: &[u8]) -> String {
            encoding_rs::GBK.decode(bytes).0.into()
        }
    }

    #[test]
    fn each_line_comes_out_as_utf_8_wherever_the_reads_are_cut() {
        let legacy = |text| encoding_rs::GBK.encode(text).0.into_owned();
        let given = [legacy("中文 目录\r\n"), "é 中\n".into(), legacy("拒绝访问")].concat();
        for size in 1..given.len() {
            let mut transcoder = Transcoder::new(Some(Gbk));
            let mut read = Vec::new();
            for bytes in given.chunks(size) {
                transcoder.pass(bytes, false, &mut read);
            }
            transcoder.pass(&[], true, &mut read);
            assert_eq!(String::from_utf8(read).unwrap(), "中文 目录\r\né 中\n拒绝访问", "{size}");
        }
    }

    #[test]
    fn a_binary_stream_is_left_alone() {
        let mut transcoder = Transcoder::new(Some(Gbk));
        let mut read = Vec::new();
        for bytes in [&b"\x1f\x8b\0"[..], b"\xd6\xd0\n"] {
            transcoder.pass(bytes, false, &mut read);
        }
        assert_eq!(read, b"\x1f\x8b\0\xd6\xd0\n");
    }
}
