//! A new program's trial. The old program stays as its parent, so going back needs nothing of the new one.
//!
//! The new program runs as the agent, with `COVEY_ON_TRIAL` set. It writes `healthy` to stdout once it has
//! been connected for a while, and stops when its stdin ends. It stores nothing that the old one cannot
//! read. Every version must keep to that.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use covey_base::disk;
use covey_types::format_duration;

use super::{Pending, Programs, Slot, own_path};
use crate::os;

/// The first argument of a guard. The data folder and the agent's own arguments follow.
pub const GUARD: &str = "guard-an-upgrade";
const ON_TRIAL: &str = "COVEY_ON_TRIAL";
const HEALTHY: &str = "healthy";
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Tries the new program, and then becomes the agent again: the new or the old. Returns only if that fails.
pub fn guard() -> anyhow::Error {
    let mut args = std::env::args_os().skip(2);
    let programs = Programs::of(Path::new(&args.next().unwrap_or_default()));
    let args = Vec::from_iter(args);
    if let Ok(Some(pending)) = programs.pending() {
        let error =
            match try_out(&programs, &args, pending.healthy_ms).and_then(|()| adopt(&programs)) {
                Ok(()) => os::become_program(&programs.path(Slot::Current), args.clone()).into(),
                Err(error) => error,
            };
        _ = programs.save(&Pending { error: Some(format!("{error:#}")), ..pending });
    }
    anyhow::Error::from(os::become_program(&own_path(), args))
        .context("cannot start the agent again")
}

fn try_out(programs: &Programs, args: &[OsString], healthy_ms: u64) -> anyhow::Result<()> {
    let mut command = Command::new(programs.path(Slot::Trial));
    os::tie_to_parent(&mut command);
    let child =
        command.args(args).env(ON_TRIAL, "1").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("cannot start the new program")?;
    let (sender, healthy) = mpsc::channel();
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped").take(1 << 20)).lines();
    std::thread::spawn(move || {
        if lines.any(|line| line.is_ok_and(|line| line == HEALTHY)) {
            _ = sender.send(());
        }
    });
    let report = healthy.recv_timeout(Duration::from_millis(healthy_ms));
    let status = stop(
        &mut child,
        if report == Err(RecvTimeoutError::Timeout) { Duration::ZERO } else { STOP_TIMEOUT },
    )?;
    match report {
        Ok(()) if status.success() => Ok(()),
        Err(RecvTimeoutError::Timeout) => Err(anyhow!(
            "the new program was not back with the master within {}",
            format_duration(healthy_ms)
        )),
        _ => Err(anyhow!("the new program ended with {status}; the agent's log may say why")),
    }
}

fn stop(child: &mut Child, timeout: Duration) -> std::io::Result<std::process::ExitStatus> {
    let until = Instant::now() + timeout;
    drop(child.stdin.take());
    while child.try_wait()?.is_none() && Instant::now() < until {
        std::thread::sleep(Duration::from_millis(10));
    }
    _ = child.kill();
    child.wait()
}

fn adopt(programs: &Programs) -> anyhow::Result<()> {
    let current = programs.path(Slot::Current);
    let folder = current.parent().expect("it is in a folder");
    disk::create_private_folder(folder)?;
    programs.keep_previous();
    std::fs::rename(programs.path(Slot::Trial), &current).context("cannot keep the new program")?;
    _ = std::fs::File::open(folder).and_then(|it| it.sync_all());
    Ok(())
}

pub(crate) fn is_on_trial() -> bool {
    std::env::var_os(ON_TRIAL).is_some()
}

pub(crate) fn report_health() {
    _ = writeln!(std::io::stdout(), "{HEALTHY}");
}

/// Completes when the guard has seen enough, or has died. It never does for an agent that is not on trial.
pub(crate) async fn end_of_trial() {
    if !is_on_trial() {
        return std::future::pending().await;
    }
    let (sender, ended) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| sender.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())));
    _ = ended.await;
}
