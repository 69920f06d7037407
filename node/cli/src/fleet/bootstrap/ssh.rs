//! One login to a host, with the user's own `ssh`, and so with their keys, jump hosts and known hosts.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use covey_hosts::SshLogin;
use tempfile::NamedTempFile;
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

#[derive(clap::Args, Clone)]
pub(super) struct SshFlags {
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

pub(super) struct Ssh {
    flags: SshFlags,
    /// It is OpenSSH 7.6 or later. An older one refuses `RemoteCommand`, and may lack `Include` and `-G`.
    is_recent: bool,
    /// ssh gives the ssh that it starts for a jump host its config file, and none of its options.
    config: Option<NamedTempFile>,
}

impl Ssh {
    /// Finds what would fail for every host: a missing ssh, or a bad option.
    pub(super) fn open(flags: &SshFlags) -> anyhow::Result<Self> {
        let probe =
            std::process::Command::new("ssh").args(["-o", "RemoteCommand=none", "-V"]).output();
        let is_recent = probe.context("cannot run ssh")?.status.success();
        let mut ssh = Self { flags: flags.clone(), is_recent, config: None };
        let check: &[&str] = if is_recent { &["-G", "host"] } else { &["-V"] };
        let ended = ssh
            .command(&SshLogin::default())
            .into_std()
            .args(check)
            .output()
            .context("cannot run ssh")?;
        anyhow::ensure!(
            ended.status.success(),
            "ssh: {}",
            String::from_utf8_lossy(&ended.stderr).trim()
        );
        ssh.config = ssh.write_config().context("cannot prepare ssh's config")?;
        Ok(ssh)
    }

    /// The user's config, after settings that keep a jump host from asking questions or hanging.
    fn write_config(&self) -> std::io::Result<Option<NamedTempFile>> {
        let own = match &self.flags.ssh_config {
            Some(path) if path == "none" => Vec::new(),
            Some(path) => std::fs::read(path)?,
            None if self.is_recent && cfg!(unix) => {
                b"Include ~/.ssh/config\nInclude /etc/ssh/ssh_config\n".into()
            }
            None => return Ok(None),
        };
        let mut file = NamedTempFile::new()?;
        let batch_modes = self
            .flags
            .options
            .iter()
            .filter(|option| option.to_lowercase().starts_with("batchmode"));
        for setting in batch_modes.cloned().chain(["BatchMode=yes".into(), self.timeout_option()]) {
            writeln!(file, "{setting}")?;
        }
        file.write_all(&own).map(|()| Some(file))
    }

    fn timeout_option(&self) -> String {
        format!("ConnectTimeout={}", self.flags.connect_within.as_secs().max(1))
    }

    pub(super) async fn log_in(&self, host: &str, login: &SshLogin) -> anyhow::Result<Session> {
        let mut command = self.command(login);
        command.args(["--", login.address.as_deref().unwrap_or(host), "sh"]).kill_on_drop(true);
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
    fn command(&self, login: &SshLogin) -> Command {
        let mut command = Command::new("ssh");
        let port = login.port.map(|port| format!("Port={port}"));
        let timeout = self.timeout_option();
        let defaults = [&*timeout, "BatchMode=yes", "ForwardAgent=no"].into_iter();
        let defaults = defaults.chain(self.is_recent.then_some("RemoteCommand=none"));
        let options = port.iter().chain(&self.flags.options).map(String::as_str).chain(defaults);
        command.arg("-T").args(options.flat_map(|option| ["-o", option]));
        command.args(
            login.user.as_ref().or(self.flags.login.as_ref()).iter().flat_map(|user| ["-l", user]),
        );
        let config =
            self.config.as_ref().map(NamedTempFile::path).or(self.flags.ssh_config.as_deref());
        command.args(config.iter().flat_map(|file| ["-F".as_ref(), file.as_os_str()]));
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
