//! A master's settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

use crate::webhook::Webhook;

const DAY: Duration = Duration::from_secs(86_400);

/// Each `None` stands for the default.
#[derive(Default)]
pub struct Config {
    pub data: PathBuf,
    pub name: Option<String>,
    /// Where agents and other masters connect.
    pub listen: Option<SocketAddr>,
    pub api: Option<SocketAddr>,
    /// The host name or IP that others should dial.
    pub advertise: Option<String>,
    /// The disk space that pushes may use on their way between zones.
    pub relay_cache_bytes: Option<u64>,
    pub certificate_lifetime: Option<Duration>,
    /// How often hosts' journals are compared with the store. Zero is never.
    pub audit_journals_every: Option<Duration>,
    pub retention: Retention,
    /// The files of the operator's own certificate for the API, and of its key.
    pub api_certificate: Option<(PathBuf, PathBuf)>,
    /// The disk space that uploaded and pulled files may use.
    pub files_bytes: Option<u64>,
    pub artifacts: covey_transfer::StoreLimits,
    /// Where to serve this master's metrics, to anyone.
    pub metrics: Option<SocketAddr>,
    /// How long trouble must last to raise an alert.
    pub alert_after: Option<Duration>,
    pub webhook: Option<Webhook>,
    /// The address of a master whose fleet to join. It counts only at the first start.
    pub join: Option<String>,
    /// The join token for `join`.
    pub token: Option<String>,
    /// Join without a vote.
    pub standby: bool,
    /// Start a new epoch from this master's own copy of the state.
    pub promote: bool,
    /// Start a new epoch from this backup.
    pub restore: Option<PathBuf>,
}

/// How much history the store keeps.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub jobs: Duration,
    pub audit: Duration,
    /// The most that jobs may take, and also the most that the audit log may.
    pub bytes: u64,
}

impl Retention {
    /// Any less would take a job away while its client is still reading it.
    pub(crate) const MIN_AGE: Duration = Duration::from_secs(10);
}

impl Default for Retention {
    fn default() -> Self {
        Self { jobs: 90 * DAY, audit: 400 * DAY, bytes: 10_000_000_000 }
    }
}

impl Config {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        let Retention { jobs, audit, bytes } = self.retention;
        ensure!(
            jobs.min(audit) >= Retention::MIN_AGE,
            "--keep-jobs and --keep-audit must be at least 10s; write days like 30d"
        );
        ensure!(bytes >= 10_000, "--keep-size must be at least 10kB; write it like 10GB");
        ensure!(
            self.alert_after.is_none_or(|it| it.as_secs() >= 1),
            "--alert-after must be at least 1s"
        );
        Ok(())
    }
}
