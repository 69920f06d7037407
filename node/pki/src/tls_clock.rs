//! The time by which certificates are judged.

use std::time::Duration;

use covey_base::wall_time;
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;

/// Has TLS judge certificates by the same time that they are issued by.
#[derive(Debug)]
pub(crate) struct TlsClock;

impl TlsClock {
    pub(crate) fn now() -> UnixTime {
        UnixTime::since_unix_epoch(Duration::from_millis(wall_time().as_ms()))
    }
}

impl TimeProvider for TlsClock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(Self::now())
    }
}
