//! A Windows host gives no terminal.

use std::io;
use std::task::{Context, Poll};

use covey_spec::WindowSize;

use crate::os::PtyName;

pub(crate) enum Pty {}

impl Pty {
    pub(crate) fn open(_: WindowSize) -> io::Result<(Self, PtyName)> {
        Err(io::Error::other("a Windows host has none; use `covey exec`"))
    }

    pub(crate) fn resize(&self, _: WindowSize) -> io::Result<()> {
        match *self {}
    }

    pub(crate) fn try_read(&self, _: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn poll_read(&self, _: &mut Context, _: &mut [u8]) -> Poll<io::Result<usize>> {
        match *self {}
    }

    pub(crate) fn poll_write(&self, _: &mut Context, _: &[u8]) -> Poll<io::Result<usize>> {
        match *self {}
    }
}
