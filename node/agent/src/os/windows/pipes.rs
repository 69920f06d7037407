//! The supervisor's ends of a task's pipes. Such a pipe cannot be polled, so a thread waits on each.

use std::io::{self, PipeReader, PipeWriter};
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::pin::Pin;
use std::ptr::null_mut;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::fs::File;
use tokio::io::{AsyncRead, ReadBuf};
use windows_sys::Win32::Globalization::{CP_UTF8, IsDBCSLeadByteEx, MultiByteToWideChar};
use windows_sys::Win32::System::Pipes::PeekNamedPipe;

use crate::os::windows_text::code_page::{CodePage, Transcoder};

const READ_BYTES: usize = 64 << 10;
/// Long enough for a read of what is already there to come back.
const QUIET: Duration = Duration::from_millis(100);

pub(crate) type Input = File;

pub(crate) fn input_of(pipe: PipeWriter) -> io::Result<Input> {
    Ok(file_of(pipe))
}

/// Windows reports that the readers are gone only to a writer that writes, so this completes at once.
pub(crate) async fn readers_gone(_: &Input) {}

pub(crate) fn unread_bytes(pipe: &PipeReader) -> usize {
    let handle = pipe.as_raw_handle();
    let mut bytes = 0;
    // SAFETY: the call is given no buffer, and writes one number.
    unsafe { PeekNamedPipe(handle, null_mut(), 0, null_mut(), &mut bytes, null_mut()) };
    bytes as usize
}

/// Windows does not show a blocked reader, so a task whose input was cut waits for a cancel.
pub(crate) fn has_blocked_reader(_: &PipeReader) -> bool {
    false
}

/// Windows' shells wait for their filters.
pub(crate) fn has_busy_filter(_task_stdin: Option<&PipeReader>) -> bool {
    false
}

pub(crate) struct Output {
    pipe: File,
    bytes: Vec<u8>,
    transcoder: Transcoder<Page>,
}

impl Output {
    pub(super) fn new(pipe: PipeReader, code_page: u32) -> Self {
        let transcoder = Transcoder::new((code_page != CP_UTF8).then_some(Page(code_page)));
        Self { pipe: file_of(pipe), bytes: vec![0; READ_BYTES], transcoder }
    }

    /// Adds some output to the buffer. Returns whether the pipe is still open.
    pub(crate) fn poll_read(&mut self, cx: &mut Context, buffer: &mut Vec<u8>) -> Poll<bool> {
        let mut read = ReadBuf::new(&mut self.bytes);
        _ = ready!(Pin::new(&mut self.pipe).poll_read(cx, &mut read));
        let is_end = read.filled().is_empty();
        self.transcoder.pass(read.filled(), is_end, buffer);
        Poll::Ready(!is_end)
    }

    /// Like [`Self::poll_read`], but takes what the pipe holds now, and little more: a daemon may go on writing for ever.
    pub(crate) async fn read_rest(&mut self, buffer: &mut Vec<u8>) -> bool {
        let rest = async {
            while buffer.len() < READ_BYTES {
                if !std::future::poll_fn(|cx| self.poll_read(cx, buffer)).await {
                    return false;
                }
            }
            true
        };
        tokio::time::timeout(QUIET, rest).await.unwrap_or(true)
    }
}

fn file_of(pipe: impl Into<OwnedHandle>) -> File {
    std::fs::File::from(pipe.into()).into()
}

struct Page(u32);

impl CodePage for Page {
    fn is_lead(&self, byte: u8) -> bool {
        // SAFETY: the call takes only numbers.
        unsafe { IsDBCSLeadByteEx(self.0, byte) != 0 }
    }

    fn decode(&self, bytes: &[u8]) -> String {
        let mut units = vec![0; bytes.len()];
        let length = bytes.len() as i32;
        // SAFETY: both buffers have the stated length.
        let count = unsafe {
            MultiByteToWideChar(self.0, 0, bytes.as_ptr(), length, units.as_mut_ptr(), length)
        };
        match count {
            ..=0 => String::from_utf8_lossy(bytes).into(),
            _ => String::from_utf16_lossy(&units[..count as usize]),
        }
    }
}
