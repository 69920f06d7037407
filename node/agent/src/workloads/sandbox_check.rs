//! Finds out whether this host can make a sandbox, by making one. That takes a process with one thread.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::ensure;
use covey_spec::Program;
use covey_workload::TASK_FOLDER;

use crate::CHECK_SANDBOX;
use crate::os::{self, Account, Confinement, Exit, ProcessTree, Sandbox, SandboxSpec};
use crate::supervisor::launch;
use crate::supervisor::protocol::TaskSetting;

/// A failure may have been one of the moment, or may have been mended.
const CHECK_AGAIN_AFTER: Duration = Duration::from_secs(300);
/// What a fact has room for, whatever the characters.
const MAX_ERROR_BYTES: usize = 240;

/// The agent's side.
#[derive(Default)]
pub(super) struct SandboxCheck {
    last: Option<(Instant, Result<(), String>)>,
}

impl SandboxCheck {
    /// Returns why the host cannot make a sandbox, if it cannot. A check takes a few milliseconds.
    pub(super) fn failure(&mut self, data: &Path) -> Option<&String> {
        self.last.take_if(|(checked_at, result)| {
            result.is_err() && checked_at.elapsed() > CHECK_AGAIN_AFTER
        });
        self.last.get_or_insert_with(|| (Instant::now(), run_check(data))).1.as_ref().err()
    }
}

fn run_check(data: &Path) -> Result<(), String> {
    let mut command = os::own_command(CHECK_SANDBOX).into_std();
    let ended = command.current_dir(data).stdin(Stdio::null()).stderr(Stdio::piped()).output();
    let error = match ended {
        Ok(ended) if ended.status.success() => return Ok(()),
        Ok(ended) if ended.stderr.is_empty() => {
            format!("its check has ended with {}", ended.status)
        }
        Ok(ended) => String::from_utf8_lossy(&ended.stderr).trim_start_matches("covey: ").into(),
        Err(error) => format!("cannot start its check: {error}"),
    };
    let mut error = covey_report::plain_text(error.lines().next().unwrap_or_default());
    error.truncate(error.floor_char_boundary(MAX_ERROR_BYTES));
    tracing::info!(
        "this host takes only tasks with isolation = \"none\", since it cannot make a sandbox: {error}"
    );
    Err(error)
}

/// Runs `true` in a sandbox, with the current folder as its own. Call it before any thread is started.
pub fn check_sandbox() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let (account, mut processes) = (Account::find(None)?, ProcessTree::new()?);
        let sandbox = Sandbox::create(&SandboxSpec {
            account: &account,
            folder: &std::env::current_dir()?,
            root: None,
            volumes: &[],
            hidden: &[],
            cgroups: &[],
            has_gpus: false,
            may_bind_low_ports: false,
            max_processes: 10,
            is_capped: os::can_control("pids"),
        })?;
        let setting = TaskSetting {
            folder: TASK_FOLDER.into(),
            env: Default::default(),
            secrets: Default::default(),
            confinement: Confinement { sandbox: Some(sandbox.address()), ..Confinement::default() },
        };
        let program = Program::Argv(vec!["true".into()]);
        let launch =
            launch::launch_in(&setting, account, launch::call_of(&program, Path::new(""))?);
        launch::spawn(&program, launch, |launch| processes.spawn(launch))?;
        let exit = loop {
            match processes.reap().exit {
                Some(exit) => break exit,
                None => processes.changed().await,
            }
        };
        sandbox.kill();
        while processes.reap().any_left {
            processes.changed().await;
        }
        ensure!(exit == Exit::Code(0), "a program in it has failed: {exit}");
        Ok(())
    })
}
