//! The TCP socket under a link, and the hints by which a payload link saves packets and wake-ups.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::os;

/// Ten full packets at an MTU of 1,500, which with their headers fit a bucket of 16 kB.
const SMALL_BURST_BYTES: usize = 10 * 1448;

/// What the user of a link knows of its traffic. Hints change costs, and never what is delivered.
#[derive(Default)]
pub struct Hints {
    small_bursts: AtomicBool,
    reply_bytes: AtomicUsize,
}

impl Hints {
    /// Keeps the kernel from joining writes into bursts of 64 KiB. A shaper whose bucket is smaller
    /// than a burst must cut it into packets and set a timer for each, which doubles its cost.
    pub fn set_small_bursts(&self, small: bool) {
        self.small_bursts.store(small, Relaxed);
    }

    /// The next write will be answered by at least this much, so nothing less need wake the reader.
    pub fn expect_reply(&self, bytes: usize) {
        self.reply_bytes.store(bytes, Relaxed);
    }
}

pub struct Socket {
    pub(crate) tcp: TcpStream,
    pub(crate) hints: Arc<Hints>,
    awaits_reply: bool,
}

impl Socket {
    pub(crate) fn new(tcp: TcpStream) -> Self {
        Self { tcp, hints: Arc::default(), awaits_reply: false }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.tcp).poll_read(task, buffer))?;
        // Part of the reply may now have been read, so the rest could fall short of the mark.
        if std::mem::take(&mut self.awaits_reply) {
            os::wake_reader_at(&self.tcp, 1)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(task, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if let bytes @ 1.. = self.hints.reply_bytes.swap(0, Relaxed) {
            os::wake_reader_at(&self.tcp, bytes)?;
            self.awaits_reply = true;
        }
        if !self.hints.small_bursts.load(Relaxed) {
            return Pin::new(&mut self.tcp).poll_write_vectored(task, slices);
        }
        let mut room = SMALL_BURST_BYTES;
        let burst = Vec::from_iter(slices.iter().map_while(|slice| {
            let part = (room > 0).then(|| &slice[..slice.len().min(room)])?;
            room -= part.len();
            Some(IoSlice::new(part))
        }));
        loop {
            ready!(self.tcp.poll_write_ready(task))?;
            match self.tcp.try_io(Interest::WRITABLE, || os::send_burst(&self.tcp, &burst)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(task)
    }
}
