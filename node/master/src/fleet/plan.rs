//! Checks what a request asks hosts to do, and turns it into a task.

use covey_api::{JobKind, JobRequest, ScriptName};
use covey_chunking::Layout;
use covey_job::{Exec, Key, Limits, PathTemplate, Program, Push, Runner, Script, Share, Task};

use super::Caller;
use crate::files::{self, Files};

const MAX_CPUS: f64 = 1e6;
const MAX_DESCRIPTION_CHARS: usize = 200;

/// `at_once` is the most hosts that can be running together.
pub(super) fn task(
    files: &Files,
    caller: &Caller,
    request: &JobRequest,
    at_once: u32,
) -> Result<Task, String> {
    if let Some(field) = request.foreign_field() {
        return Err(format!("this kind of job takes no {field}"));
    }
    match (request.kind, request.file.clone(), request.dest.clone()) {
        (JobKind::Ping, ..) => Ok(Task::Ping),
        (JobKind::Exec, ..) => exec(files, request, at_once).map(Task::Exec),
        (JobKind::Push, Some(file), Some(dest)) => {
            file.check()?;
            dest.parse::<PathTemplate>()?;
            let layout = Layout::for_size(file.size_bytes).map_err(|error| error.to_string())?;
            Ok(Task::Push(Push { file, layout, dest, source_key: Key::new(caller.key.0) }))
        }
        (JobKind::Push, ..) => Err("a push needs a file and a dest".into()),
    }
}

fn exec(files: &Files, request: &JobRequest, at_once: u32) -> Result<Exec, String> {
    let program = match (&request.command, &request.argv, &request.script) {
        (Some(command), None, None) => Program::Shell(command.clone()),
        (None, Some(argv), None) => Program::Argv(argv.clone()),
        (None, None, Some(name)) => Program::Script(script(files, name)?, name.args.clone()),
        _ => return Err("an exec needs exactly one of command, argv and script".into()),
    };
    if request.cpus.is_some_and(|cpus| !(0.01..=MAX_CPUS).contains(&cpus)) {
        return Err("the limit on CPUs must be from 0.01 to a million".into());
    }
    if let Some(name) = ["COVEY_HOST", "COVEY_IP", "COVEY_ZONE", "COVEY_JOB"]
        .into_iter()
        .find(|&name| request.env.contains_key(name))
    {
        return Err(format!("{name} is set by Covey, and cannot be given"));
    }
    if request.stdin && request.stdin_of.is_some() {
        return Err("give stdin or stdin_of, not both".into());
    }
    let exec = Exec {
        program,
        cwd: request.cwd.clone(),
        env: request.env.clone(),
        ok_codes: request.ok_codes.clone().unwrap_or(vec![0]),
        stdin: request.stdin || request.stdin_of.is_some(),
        limits: Limits {
            millicpus: request.cpus.map(|cpus| (cpus * 1000.0).round() as u64),
            memory_bytes: request.memory_bytes,
            priority: request.priority.unwrap_or_default(),
        },
        share: Share::among(at_once),
    };
    exec.check().map(|()| exec)
}

fn script(files: &Files, ScriptName { id, name, .. }: &ScriptName) -> Result<Script, String> {
    let hash = blake3::Hash::from_hex(id).map_err(|_| format!("{id:?} is not a script's id"))?;
    let (head, size_bytes) = files::head(&files.script(hash))
        .map_err(|_| format!("the master no longer has the script {name:?}; send it again"))?;
    let runner = Runner::recognise(&covey_job::plain_text(name), &head)?;
    Ok(Script { name: name.clone(), size_bytes, blake3: (*hash.as_bytes()).into(), runner })
}

pub(super) fn describe(task: &Task) -> String {
    let text = match task {
        Task::Exec(Exec { program, .. }) => match program {
            Program::Shell(command) => format!("exec {command}"),
            Program::Argv(words) => format!("exec --argv {}", words.join(" ")),
            Program::Script(script, words) => {
                format!("exec --script {} {}", script.name, words.join(" "))
            }
        },
        Task::Push(push) => format!("push {} {}", push.file.name, push.dest),
        Task::Ping | Task::Unknown => "ping".into(),
    };
    match text.char_indices().nth(MAX_DESCRIPTION_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.trim_end().into(),
    }
}
