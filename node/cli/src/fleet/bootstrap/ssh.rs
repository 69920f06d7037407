//! One login to a host, with the user's own `ssh`, and so with their keys, jump hosts and known hosts.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines, Take};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use super::script::READY;

/// What `ssh` exits with when the fault is its own.
const SSH_FAILED: i32 = 255;
/// No more than this is read of a host's stdout, or of its stderr.
const MAX_BYTES: u64 = 1 << 20;
/// How many of the last lines of stderr are given as the cause of a failure.
const CAUSE_LINES: usize = 3;

#[derive(clap::Args)]
pub(super) struct Ssh {
    /// Log in as this user [default: as ssh would]
    #[arg(short = 'l', value_name = "USER")]
    login: Option<String>,
    /// An option for ssh, like Port=2222 or ProxyJump=bastion
    #[arg(short = 'o', value_name = "OPTION")]
    options: Vec<String>,
    /// A config file for ssh, in place of ~/.ssh/config
    #[arg(short = 'F', value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// How long to wait for a connection
    #[arg(short = 't', value_name = "TIME", default_value = "15s")]
    #[arg(value_parser = covey_types::parse_duration)]
    connect_within: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unreachable(String);

/// A host's `sh`. Dropping it ends the login.
pub(super) struct Session {
    ssh: Child,
    stdin: Option<ChildStdin>,
    stdout: Lines<BufReader<Take<ChildStdout>>>,
    stderr: JoinHandle<Vec<u8>>,
    has_answered: bool,
}

impl Ssh {
    /// Finds what would fail for every host: a missing ssh, or a bad option.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let mut command = self.command().into_std();
        let ended = command.args(["-G", "host"]).output().context("cannot run ssh")?;
        let complaint = String::from_utf8_lossy(&ended.stderr);
        anyhow::ensure!(ended.status.success(), "ssh: {}", complaint.trim());
        Ok(())
    }

    pub(super) async fn log_in(&self, host: &str) -> anyhow::Result<Session> {
        let mut command = self.command();
        command.args(["--", host, "sh"]).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut ssh = command.spawn().context("cannot run ssh")?;
        let (stdout, stderr) = ssh.stdout.take().zip(ssh.stderr.take()).expect("both are piped");
        let stderr = tokio::spawn(async {
            let mut complaints = Vec::new();
            _ = stderr.take(MAX_BYTES).read_to_end(&mut complaints).await;
            complaints
        });
        let stdin = ssh.stdin.take();
        let stdout = BufReader::new(stdout.take(MAX_BYTES)).lines();
        Ok(Session { ssh, stdin, stdout, stderr, has_answered: false })
    }

    /// The user's options come before the defaults, since ssh takes the first value that it is given for each.
    fn command(&self) -> Command {
        let mut command = Command::new("ssh");
        let timeout = format!("ConnectTimeout={}", self.connect_within.as_secs().max(1));
        let defaults = [&*timeout, "BatchMode=yes", "RemoteCommand=none", "ForwardAgent=no"];
        let options = self.options.iter().map(String::as_str).chain(defaults);
        command.arg("-T").args(options.flat_map(|option| ["-o", option]));
        command.args(self.login.iter().flat_map(|login| ["-l", login]));
        command.args(self.ssh_config.iter().flat_map(|file| ["-F".as_ref(), file.as_os_str()]));
        command
    }
}

impl Session {
    /// Runs a script, and gives the lines that the host prints before it is ready for more.
    pub(super) async fn ask(&mut self, script: &str) -> anyhow::Result<Vec<String>> {
        if let Some(stdin) = &mut self.stdin {
            // A write fails only if the shell has ended, and then its stderr has the cause.
            _ = stdin.write_all(script.as_bytes()).await;
        }
        let mut lines = Vec::new();
        loop {
            match self.stdout.next_line().await {
                Ok(Some(line)) if line == READY => break,
                Ok(Some(line)) => lines.push(line),
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {}
                _ => {
                    self.finish(None).await?;
                    anyhow::bail!("its login ended without running sh");
                }
            }
        }
        self.has_answered = true;
        Ok(lines)
    }

    /// Sends a file as the rest of the host's input, and gives what the host has said on stderr.
    pub(super) async fn finish(&mut self, file: Option<&Path>) -> anyhow::Result<Vec<String>> {
        if let Some((mut stdin, path)) = self.stdin.take().zip(file) {
            let file = tokio::fs::File::open(path).await;
            let file = file.with_context(|| format!("cannot read {}", path.display()))?;
            // The host counts the bytes, and so notices if this fails.
            _ = tokio::io::copy_buf(&mut BufReader::with_capacity(256 << 10, file), &mut stdin)
                .await;
        }
        let status = self.ssh.wait().await?;
        // A ControlPersist master may keep the stream open.
        let complaints = tokio::time::timeout(Duration::from_secs(2), &mut self.stderr).await;
        let complaints =
            String::from_utf8_lossy(&complaints.unwrap_or(Ok(Vec::new()))?).into_owned();
        let lines = complaints.lines().map(|it| it.trim().trim_start_matches("covey: ").to_owned());
        let lines = Vec::from_iter(lines.filter(|it| !it.is_empty()));
        let cause = match lines[lines.len().saturating_sub(CAUSE_LINES)..].join("; ") {
            cause if cause.is_empty() => format!("ssh ended with {status}"),
            cause => cause,
        };
        match status.code() {
            Some(0) => Ok(lines),
            Some(SSH_FAILED) if !self.has_answered => Err(Unreachable(cause).into()),
            _ => Err(anyhow!(cause)),
        }
    }
}
