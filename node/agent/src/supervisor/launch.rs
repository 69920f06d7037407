//! Turns an assignment into a process, or into the reason why there is none.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{anyhow, bail};
use covey_spec::{Limits, Program, Runner};

use super::protocol::{Assignment, TaskSetting};
use crate::os::{self, Account, Call, Child, Launch, ProcessTree, SpawnError, Step};

/// Starts the task's first process. `script` is where the job's script is, if it has one.
pub(super) fn start(
    processes: &mut ProcessTree,
    assignment: &Assignment,
    account: Account,
    script: &Path,
) -> anyhow::Result<Child> {
    let Assignment { exec, secrets, workdir, .. } = assignment;
    let secrets = secrets.iter().map(|(name, value)| (name, &value.0));
    let env = exec.env.iter().chain(secrets).map(|(name, value)| (name.clone(), value.into()));
    let call = call_of(&exec.program, script)?;
    if let Some(setting) = &assignment.beside {
        let mut launch = launch_in(setting, account, call);
        // Covey's own variables are the task's, and the rest are the user's choice.
        launch.env.extend(env.filter(|(name, _)| !name.starts_with("COVEY_")));
        let launch = Launch { terminal: assignment.terminal.clone(), ..launch };
        return spawn(&exec.program, launch, |launch| processes.spawn(launch));
    }
    let base = workdir.as_ref().unwrap_or(&account.home);
    if workdir.is_some() {
        _ = std::fs::create_dir_all(base);
    }
    let folders = match (&exec.cwd, workdir) {
        (Some(cwd), _) => match Path::new(cwd).strip_prefix("~") {
            Ok(rest) => vec![account.home.join(rest)],
            Err(_) => vec![base.join(cwd)],
        },
        (None, Some(_)) => vec![base.clone()],
        // Fall back to the root, as a login does: a service's account often has no home.
        (None, None) => vec![base.clone(), "/".into()],
    };
    let launch = Launch {
        account,
        folders,
        call,
        env: env.collect(),
        limits: exec.limits,
        stdin: exec.stdin,
        stdout: assignment.stream_pipe.clone(),
        terminal: assignment.terminal.clone(),
        confinement: None,
    };
    spawn(&exec.program, launch, |launch| processes.spawn(launch))
}

/// A process of a workload's task.
pub(crate) fn launch_in(setting: &TaskSetting, account: Account, call: Call) -> Launch {
    let TaskSetting { folder, env, secrets, confinement } = setting;
    let secrets = secrets.iter().map(|(name, value)| (name, &value.0));
    Launch {
        account,
        folders: vec![folder.clone()],
        call,
        env: env.iter().chain(secrets).map(|(name, value)| (name.clone(), value.into())).collect(),
        limits: Limits::default(),
        stdin: false,
        stdout: None,
        terminal: None,
        confinement: Some(confinement.clone()),
    }
}

/// Lets `start` make the process, and puts its error into words.
pub(crate) fn spawn(
    program: &Program,
    launch: Launch,
    start: impl FnOnce(Launch) -> Result<Child, SpawnError>,
) -> anyhow::Result<Child> {
    let names = match &launch.call {
        Call::Shell(_) => "the shell".into(),
        Call::Program { names, .. } => {
            names.join(OsStr::new(" or ")).to_string_lossy().into_owned()
        }
    };
    let (user, folder) = (launch.account.name.clone(), launch.folders[0].clone());
    start(launch).map_err(|SpawnError(step, error)| match step {
        Step::Process => anyhow!("cannot start a process: {error}"),
        Step::Limits => anyhow!("cannot enforce the limits: {error}"),
        Step::User => anyhow!("cannot run as {user}: {error}"),
        Step::Sandbox => anyhow!("cannot enter the sandbox: {error}"),
        Step::Folder => anyhow!("{user} cannot enter the folder {}: {error}", folder.display()),
        Step::Program => anyhow!(cannot_run(program, &names, &error)),
    })
}

pub(crate) fn call_of(program: &Program, script: &Path) -> anyhow::Result<Call> {
    let all = |words: &[String]| Vec::from_iter(words.iter().map(OsString::from));
    let (names, arguments) = match program {
        Program::Shell(text) => return Ok(Call::Shell(text.clone())),
        Program::Argv(words) => (all(&words[..1]), all(&words[1..])),
        Program::Script(shipped, words) => match (&shipped.runner, cfg!(windows)) {
            (Runner::Elf { .. }, false) | (Runner::Exe, true) => (vec![script.into()], all(words)),
            (Runner::Elf { .. }, true) => {
                bail!("cannot run {}: it is not for Windows", shipped.name)
            }
            (Runner::Exe, false) => bail!("cannot run {}: it is for Windows", shipped.name),
            (Runner::Interpreter { programs, argument }, _) => (
                all(programs),
                [all(argument.as_slice()), vec![script.into()], all(words)].concat(),
            ),
        },
    };
    Ok(Call::Program { names, arguments })
}

fn cannot_run(program: &Program, names: &str, error: &io::Error) -> String {
    let unknown_format = os::is_unknown_format(error);
    let missing = error.kind() == ErrorKind::NotFound;
    let Program::Script(script, _) = program else {
        return match error.kind() {
            ErrorKind::NotFound => format!("cannot run {names}: no such program"),
            ErrorKind::PermissionDenied => format!("cannot run {names}: no execute permission"),
            _ if unknown_format => format!("cannot run {names}: it is not a program for this host"),
            _ => format!("cannot run {names}: {error}"),
        };
    };
    let cause = match &script.runner {
        Runner::Elf { machine } if unknown_format => {
            format!("this host cannot run {machine} programs")
        }
        Runner::Elf { machine } if missing => format!("this host lacks its loader for {machine}"),
        Runner::Exe if unknown_format => "it is not a program for this host".into(),
        Runner::Elf { .. } | Runner::Exe => error.to_string(),
        Runner::Interpreter { .. } if missing => format!("this host has no {names}"),
        Runner::Interpreter { .. } => format!("{names}: {error}"),
    };
    format!("cannot run {}: {cause}", script.name)
}
