//! Turns an assignment into a process, or into the reason why there is none.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use covey_job::{Priority, Program, Runner};

use super::protocol::Assignment;
use crate::os::{self, Account, Cgroups, Child, Launch, SpawnError, Step};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const NO_LIMITS: &str = "cannot enforce the limits";

/// `script` is where the job's script is, if it has one.
pub(super) fn start(
    assignment: &Assignment,
    account: Account,
    script: &Path,
) -> anyhow::Result<(Child, Cgroups)> {
    let Assignment { exec, secrets, workdir, .. } = assignment;
    let cgroups = Cgroups::create(exec.limits).map_err(|error| error.context(NO_LIMITS))?;
    let mut env = environment(&account, &exec.env);
    env.extend(secrets.iter().map(|(name, value)| (name.clone(), value.0.clone().into())));
    let (names, arguments) = words(&exec.program, &account, script);
    let programs = names.iter().flat_map(|name| places(name, &env["PATH"])).collect();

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
        // As at a login: a service's account often has no home.
        (None, None) => vec![base.clone(), "/".into()],
    };
    let (user, folder) = (account.name.clone(), folders[0].clone());
    let launch = Launch {
        account,
        folders,
        programs,
        arguments,
        env,
        cgroups: cgroups.doors().map_err(|error| error.context(NO_LIMITS))?,
        batch: exec.limits.priority == Priority::Batch,
        stdin: exec.stdin,
    };
    let child = os::spawn(&launch).map_err(|SpawnError(step, error)| match step {
        Step::Fork => anyhow!("cannot start a process: {error}"),
        Step::Limits => anyhow!("{NO_LIMITS}: cannot join the cgroup: {error}"),
        Step::User => anyhow!("cannot run as {user}: {error}"),
        Step::Folder => anyhow!("{user} cannot enter the folder {}: {error}", folder.display()),
        Step::Program => anyhow!(cannot_run(&exec.program, &names, &error)),
    })?;
    Ok((child, cgroups))
}

fn environment(account: &Account, given: &BTreeMap<String, String>) -> BTreeMap<String, OsString> {
    let login: [(_, &OsStr); 5] = [
        ("HOME", account.home.as_ref()),
        ("USER", account.name.as_ref()),
        ("LOGNAME", account.name.as_ref()),
        ("SHELL", account.shell.as_ref()),
        ("PATH", PATH.as_ref()),
    ];
    let given = given.iter().map(|(key, value)| (key.as_str(), value.as_ref()));
    login.into_iter().chain(given).map(|(key, value)| (key.into(), value.into())).collect()
}

/// The programs to try in turn, and the arguments for whichever is found.
fn words(program: &Program, account: &Account, script: &Path) -> (Vec<OsString>, Vec<OsString>) {
    let all = |words: &[String]| Vec::from_iter(words.iter().map(OsString::from));
    match program {
        Program::Shell(text) => {
            (vec![account.shell.clone().into()], vec!["-c".into(), text.into()])
        }
        Program::Argv(words) => (all(&words[..1]), all(&words[1..])),
        Program::Script(shipped, words) => match &shipped.runner {
            Runner::Elf { .. } => (vec![script.into()], all(words)),
            Runner::Interpreter { programs, argument } => (
                all(programs),
                [all(argument.as_slice()), vec![script.into()], all(words)].concat(),
            ),
        },
    }
}

/// Where a program of this name may be, each with the first word that it is given.
fn places(name: &OsStr, path: &OsStr) -> Vec<(PathBuf, OsString)> {
    match name.as_encoded_bytes().contains(&b'/') {
        true => vec![(name.into(), name.into())],
        false => std::env::split_paths(path).map(|it| (it.join(name), name.into())).collect(),
    }
}

fn cannot_run(program: &Program, names: &[OsString], error: &io::Error) -> String {
    let names = names.join(OsStr::new(" or ")).to_string_lossy().into_owned();
    let unknown_format = error.raw_os_error() == Some(libc::ENOEXEC);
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
        Runner::Elf { .. } => error.to_string(),
        Runner::Interpreter { .. } if missing => format!("this host has no {names}"),
        Runner::Interpreter { .. } => format!("{names}: {error}"),
    };
    format!("cannot run {}: {cause}", script.name)
}
