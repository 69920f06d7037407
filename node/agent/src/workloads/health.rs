//! Checks a task's health, from its supervisor.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use covey_types::format_duration;
use covey_workload::HealthCheck;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::Instant;

/// A task that has been healthy stops being so once this many checks in a row have failed.
const FAILURES: u32 = 3;
/// The longest wait between a check that has failed and the next, until the task counts as unhealthy.
const RECHECK: Duration = Duration::from_millis(250);
/// A task that has just started is checked again after this share of its age, so that it is found healthy soon after it is.
const AGE_PER_WAIT: u32 = 10;
const MIN_WAIT: Duration = Duration::from_millis(5);
/// An unhealthy task is restarted after this many of its checks' periods, and never before it has had time to leave its endpoints.
const PERIODS_TO_RESTART: u32 = 5;
const MIN_TIME_TO_RESTART: Duration = Duration::from_secs(2);
const MAX_STATUS_LINE_BYTES: u64 = 256;

/// What the results of a task's checks come to.
pub(super) struct Health {
    every: Duration,
    grace: Duration,
    started_at: Instant,
    has_passed: bool,
    failures: u32,
    unhealthy_since: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Healthy,
    Starting,
    Unhealthy,
    Restart,
}

impl Health {
    pub(super) fn new(check: &HealthCheck, now: Instant) -> Self {
        let [every, grace] = [check.every_ms, check.grace_ms].map(Duration::from_millis);
        Self {
            every,
            grace,
            started_at: now,
            has_passed: false,
            failures: 0,
            unhealthy_since: None,
        }
    }

    pub(super) fn has_passed(&self) -> bool {
        self.has_passed
    }

    /// Also returns how long to wait for the next check.
    pub(super) fn note(&mut self, has_passed: bool, now: Instant) -> (Verdict, Duration) {
        self.has_passed |= has_passed;
        self.failures = if has_passed { 0 } else { self.failures.saturating_add(1) };
        self.unhealthy_since =
            (self.failures >= FAILURES).then(|| self.unhealthy_since.unwrap_or(now));
        let age = now - self.started_at;
        match self.unhealthy_since {
            _ if has_passed => (Verdict::Healthy, self.every),
            _ if !self.has_passed && age >= self.grace => (Verdict::Restart, self.every),
            _ if !self.has_passed => {
                (Verdict::Starting, (age / AGE_PER_WAIT).max(MIN_WAIT).min(self.every))
            }
            None => (Verdict::Healthy, self.every.min(RECHECK)),
            Some(since)
                if now - since >= MIN_TIME_TO_RESTART.max(self.every * PERIODS_TO_RESTART) =>
            {
                (Verdict::Restart, self.every)
            }
            Some(_) => (Verdict::Unhealthy, self.every),
        }
    }
}

/// Connects and, with a `path`, asks for it. A status from 200 to 399 passes.
pub(super) async fn probe(
    address: SocketAddr,
    path: Option<String>,
    timeout_ms: u64,
) -> Result<(), String> {
    let work = async {
        let mut stream = connect(address).await?;
        let Some(path) = &path else { return Ok(()) };
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: {address}\r\nUser-Agent: covey\r\nConnection: close\r\n\r\n"
        );
        let failed = |error| format!("GET {path}: {error}");
        stream.write_all(request.as_bytes()).await.map_err(failed)?;
        let (mut reader, mut line) = (BufReader::new(stream), String::new());
        (&mut reader).take(MAX_STATUS_LINE_BYTES).read_line(&mut line).await.map_err(failed)?;
        // A server that finds the connection reset as it writes the rest would log that at every check.
        tokio::spawn(tokio::time::timeout(Duration::from_millis(timeout_ms), async move {
            tokio::io::copy(&mut reader.take(1 << 20), &mut tokio::io::sink()).await
        }));
        match line
            .strip_prefix("HTTP/")
            .and_then(|rest| rest.split_whitespace().nth(1)?.parse::<u16>().ok())
        {
            Some(200..400) => Ok(()),
            Some(status) => Err(format!("GET {path} answers {status}")),
            None => Err(format!("GET {path} gets no answer in HTTP")),
        }
    };
    let late = |_| Err(format!("{address} does not answer within {}", format_duration(timeout_ms)));
    tokio::time::timeout(Duration::from_millis(timeout_ms), work).await.unwrap_or_else(late)
}

async fn connect(address: SocketAddr) -> Result<TcpStream, String> {
    let error = match TcpStream::connect(address).await {
        Ok(stream) => return Ok(stream),
        Err(error) => error,
    };
    let loopback = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), address.port());
    let is_only_local = address != loopback && TcpStream::connect(loopback).await.is_ok();
    let hint = if is_only_local {
        "; it listens only on 127.0.0.1, where no other host can reach it, so have it listen on $COVEY_IP"
    } else {
        ""
    };
    Err(format!("cannot connect to {address}: {}{hint}", error.kind()))
}

#[cfg(test)]
mod tests {
    use covey_workload::Probe;

    use super::*;

    /// Gives one result a second, and returns the first letter of each verdict.
    fn verdicts(results: &str) -> String {
        let (check, start) = (
            HealthCheck {
                probe: Probe::Command("true".into()),
                every_ms: 500,
                timeout_ms: 500,
                grace_ms: 4000,
            },
            Instant::now(),
        );
        let mut health = Health::new(&check, start);
        let verdict = |(second, result)| {
            format!(
                "{:?}",
                health.note(result == '+', start + Duration::from_secs(second as u64)).0
            )
            .remove(0)
        };
        results.chars().enumerate().map(verdict).collect()
    }

    #[test]
    fn a_task_gets_its_grace_once_and_is_restarted_only_if_it_stays_unhealthy() {
        assert_eq!(verdicts("-----"), "SSSSR");
        assert_eq!(verdicts("-+--+---+------"), "SHHHHHHUHHHUUUR");
    }
}
