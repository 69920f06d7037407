//! TCP without Linux's controls and figures. Each only tunes a link, which works without it.

use std::io;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::liveness::Acknowledgements;

pub(crate) fn limit_backoff(_: &TcpStream, _: Duration) {}

pub(crate) fn acknowledgements(_: &TcpStream) -> Option<Acknowledgements> {
    None
}

pub(crate) fn asked_for(buffer_bytes: usize) -> usize {
    buffer_bytes
}

pub(crate) fn limit_unsent(_: &TcpStream, _: u32) {}

pub(crate) fn avoid_pacing(_: socket2::SockRef) {}

pub(crate) fn allow_pacing(_: socket2::SockRef) {}

pub(crate) fn send_burst(socket: &TcpStream, slices: &[io::IoSlice]) -> io::Result<usize> {
    socket2::SockRef::from(socket).send_vectored(slices)
}

pub(crate) fn wake_reader_at(_: &TcpStream, _: usize) -> io::Result<()> {
    Ok(())
}

pub(crate) fn min_round_trip<S>(_: &S) -> Option<Duration> {
    None
}

pub(crate) fn is_hung_up(_: &TcpStream) -> bool {
    false
}

pub(crate) fn resent_share(_: &TcpStream) -> Option<f64> {
    None
}

pub(crate) fn troubled_share<S>(_: &S) -> Option<f64> {
    None
}
