//! One `covey` process, and what it printed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use data_encoding::BASE64;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{assert_says, wait_for};

/// The binary under test.
pub(crate) fn covey(args: &[&str]) -> Command {
    clean_command(&[&[env!("CARGO_BIN_EXE_covey")], args].concat())
}

/// Copies covey without its symbols. The copy runs the same, has another hash, and is under half the size.
pub(crate) fn write_stripped_covey(path: &Path) {
    let mut strip = Command::new("strip");
    Process::spawn(strip.arg(env!("CARGO_BIN_EXE_covey")).arg("-o").arg(path)).wait().exits(0);
}

/// A command that inherits no variable from this environment.
pub(crate) fn clean_command(words: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().env("XDG_CONFIG_HOME", "/nonexistent");
    command.env("XDG_CACHE_HOME", "/dev/null");
    command.stdin(Stdio::null());
    command
}

/// A child process, which is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let child = command
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// How many bytes it has read from files. Reads from sockets are not counted.
    pub(crate) fn bytes_read(&self) -> usize {
        let io = std::fs::read_to_string(format!("/proc/{}/io", self.id())).unwrap();
        io.lines().find_map(|it| it.strip_prefix("rchar: ")).unwrap().parse().unwrap()
    }

    pub(crate) fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stdout).unwrap()).into()
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into()
    }

    #[track_caller]
    pub(crate) fn wait_until_it_says(&self, part: &str) {
        wait_for(part, || (self.stdout() + &self.stderr()).contains(part).then_some(()));
    }

    /// The id in a `--json` job's first event.
    pub(crate) fn job_id(&self) -> String {
        let first =
            wait_for("the job event", || Some(self.stdout().split_once('\n')?.0.to_owned()));
        serde_json::from_str::<Value>(&first).unwrap()["id"].as_str().unwrap().into()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn wait(mut self) -> Ended {
        let status = wait_for("the process to end", || self.child.try_wait().unwrap());
        Ended { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- process {}:\n{}{}", self.child.id(), self.stdout(), self.stderr());
        }
    }
}

#[derive(Debug)]
pub(crate) struct Ended {
    code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the command started nothing, and named this cause. With `--json`, the master's
    /// problem may be on stdout.
    #[track_caller]
    pub(crate) fn refuses(self, cause: &str) {
        let ended = self.exits(2);
        assert_says(&ended.stderr, cause);
        if !ended.stdout.is_empty() {
            ended.problem_code();
        }
    }

    /// The code of the master's problem, which must be all that a `--json` command has printed.
    #[track_caller]
    pub(crate) fn problem_code(&self) -> String {
        let [problem] = &self.json()[..] else { panic!("not one line:\n{}", self.stdout) };
        assert_eq!(problem["event"], "problem");
        assert_says(&self.stderr, problem["detail"].as_str().unwrap());
        problem["code"].as_str().unwrap().into()
    }

    pub(crate) fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The id in a `--json` job's first event.
    pub(crate) fn id(&self) -> String {
        self.json()[0]["id"].as_str().unwrap().into()
    }

    /// The bytes of one stream's output events.
    pub(crate) fn output(&self, host: &str, stream: &str) -> Vec<u8> {
        let ours = |event: &Value| {
            event["event"] == "output" && event["host"] == host && event["stream"] == stream
        };
        let bytes = |event: Value| match event["text"].as_str() {
            Some(text) => text.into(),
            None => BASE64.decode(event["base64"].as_str().unwrap().as_bytes()).unwrap(),
        };
        self.json().into_iter().filter(ours).flat_map(bytes).collect()
    }

    /// Each host's one result event.
    pub(crate) fn results(&self) -> BTreeMap<String, Value> {
        let mut results = BTreeMap::new();
        for event in self.json().into_iter().filter(|event| event["event"] == "result") {
            let earlier = results.insert(event["host"].as_str().unwrap().to_owned(), event);
            assert_eq!(earlier, None, "a host has two results");
        }
        results
    }

    /// The hosts' statuses, like `h1 ok, h2 lost`.
    pub(crate) fn statuses(&self) -> String {
        let status = |(host, result): (String, Value)| {
            format!("{host} {}", result["status"].as_str().unwrap())
        };
        Vec::from_iter(self.results().into_iter().map(status)).join(", ")
    }

    /// The stable code of a result that is not `ok`.
    pub(crate) fn code_of(&self, host: &str) -> String {
        self.results()[host]["code"].as_str().unwrap().into()
    }

    /// What a dry run or a `verify` has found, like `content a, create b`.
    pub(crate) fn changes_of(&self, host: &str) -> String {
        let describe = |it: &Value| format!("{} {}", it["change"], it["path"]).replace('"', "");
        let mut changes = Vec::from_iter(
            self.results()[host]["changes"].as_array().unwrap().iter().map(describe),
        );
        changes.sort();
        changes.join(", ")
    }

    pub(crate) fn error_of(&self, host: &str) -> String {
        self.results()[host]["error"].as_str().unwrap().into()
    }
}
