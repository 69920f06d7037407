//! Reads a file's `[task.NAME]` tables.

use std::collections::{BTreeMap, BTreeSet};

use covey_spec::{ArtifactReference, Program, check_secret_name};

use super::reader::{Field, Reader, Table};
use super::{any_text, check_label, time_from};
use crate::{HealthCheck, Probe, Resources, Sandbox, TaskSpec, Volume, variable_of};

/// With these limits, many instances' reports fit one message.
const MAX_TASKS: usize = 16;
const MAX_PORTS: usize = 16;
const MIN_MEMORY_BYTES: u64 = 1_000_000;
const DEFAULT_STOP_WITHIN_MS: u64 = 10_000;
const DEFAULT_EVERY_MS: u64 = 1000;
const DEFAULT_TIMEOUT_MS: u64 = 2000;
const DEFAULT_GRACE_MS: u64 = 60_000;
/// A higher band waits this long at most for its room.
const MAX_PREEMPTION_NOTICE_MS: u64 = 120_000;
const MAX_VOLUMES: usize = 64;
const DEFAULT_MAX_PROCESSES: u32 = 4096;
/// The kernel's own limit is 2^22.
const MAX_PROCESSES: u32 = 4_000_000;

type TaskPorts = BTreeMap<String, Option<u16>>;

/// What the rest of the file means for its tasks.
#[derive(Clone, Copy)]
pub(super) struct TaskRules {
    pub(super) needs_command: bool,
    pub(super) is_preemptible: bool,
}

pub(super) fn read_tasks<'a>(
    reader: &mut Reader<'a>,
    top: &mut Table<'a>,
    rules: TaskRules,
) -> BTreeMap<String, TaskSpec> {
    let mut fields = reader.entries(top.take("task"));
    if fields.values().any(|it| !it.value.is_table()) {
        fields.clear();
    }
    if !(1..=MAX_TASKS).contains(&fields.len()) {
        reader.refuse_table::<()>(
            top,
            format_args!(
                "a workload needs from 1 to {MAX_TASKS} tasks, each in a table like [task.server]"
            ),
        );
    }
    let (mut tasks, mut all_ports) = (BTreeMap::new(), TaskPorts::new());
    for (name, field) in fields {
        check_label(&name).map_or_else(|error| reader.refuse(&field, error), Some);
        let task =
            reader.table(field).and_then(|table| read_task(reader, table, rules, &mut all_ports));
        tasks.extend(task.map(|task| (name, task)));
    }
    tasks
}

fn read_task<'a>(
    reader: &mut Reader<'a>,
    mut table: Table<'a>,
    rules: TaskRules,
    all_ports: &mut TaskPorts,
) -> Option<TaskSpec> {
    let artifact = reader.optional(&mut table, "artifact", artifact_reference);
    let program =
        match (table.take("command"), table.take("argv")) {
            (Some(command), None) if command.value.is_array() => reader
                .refuse(&command, "this must be a shell's text; for a list of words, use `argv`"),
            (Some(command), None) => reader.command(&command).map(Program::Shell),
            (None, Some(argv)) if !argv.value.is_array() => reader
                .refuse(&argv, "this must be a list of words; for a shell's text, use `command`"),
            (None, argv @ Some(_)) => match Vec::from_iter(
                reader.items(argv).iter().filter_map(|word| reader.parse(word, any_text)),
            ) {
                words if words.first().is_none_or(String::is_empty) => {
                    reader.refuse_table(&table, "argv names no program")
                }
                words => Some(Program::Argv(words)),
            },
            (None, None) if !rules.needs_command => Some(Program::Shell(String::new())),
            _ => reader.refuse_table(&table, "a task needs either `command` or `argv`"),
        };
    let resources = read_resources(reader, &mut table);
    let ports = read_ports(reader, table.take("ports"), all_ports);
    let mut env = BTreeMap::new();
    for (name, field) in reader.entries(table.take("env")) {
        let value = match &*name {
            _ if name.is_empty() || name.contains(['=', '\0']) => {
                reader.refuse(&field, "this is not a variable's name")
            }
            _ if name.starts_with("COVEY_") => {
                reader.refuse(&field, "names that start with COVEY_ are Covey's own")
            }
            _ => reader.parse(&field, any_text),
        };
        env.extend(value.map(|value| (name, value)));
    }
    let health = table
        .take("health")
        .and_then(|field| reader.table(field))
        .and_then(|table| read_health(reader, table, &ports));
    let secrets = BTreeSet::from_iter(reader.list(&mut table, "secrets", |name| {
        match check_secret_name(name) {
            Ok(()) if env.contains_key(name) => Err(format!("{name} is also in `env`")),
            Ok(()) if name.starts_with("COVEY_") => {
                Err("names that start with COVEY_ are Covey's own".into())
            }
            checked => checked.map(|()| name.to_owned()).map_err(|error| error.to_string()),
        }
    }));
    let stop_within_ms = reader.optional(&mut table, "stop_within", |text| match time_from(0)(text)? {
        ms if ms > MAX_PREEMPTION_NOTICE_MS && rules.is_preemptible => {
            Err("a task that can be preempted may take 2m at most, since production waits for its room".to_owned())
        }
        ms => Ok(ms),
    });
    let sandbox = read_sandbox(reader, &mut table);
    reader.finish(table);
    Some(TaskSpec {
        artifact,
        program: program?,
        resources,
        ports,
        env,
        secrets,
        health,
        stop_within_ms: stop_within_ms.unwrap_or(DEFAULT_STOP_WITHIN_MS),
        sandbox,
    })
}

fn artifact_reference(text: &str) -> Result<String, impl std::fmt::Display + use<>> {
    ArtifactReference::split(text).map(|(name, label)| format!("{name}:{label}"))
}

fn read_sandbox<'a>(reader: &mut Reader<'a>, table: &mut Table<'a>) -> Option<Sandbox> {
    let is_sandboxed = reader.optional(table, "isolation", |text| match text {
        "sandbox" | "none" => Ok(text == "sandbox"),
        _ => Err("this must be \"sandbox\" or \"none\""),
    });
    if is_sandboxed == Some(false) {
        for field in ["root", "volumes", "processes"].into_iter().filter_map(|key| table.take(key))
        {
            reader.refuse::<()>(
                &field,
                "this needs the sandbox, and the task has isolation = \"none\"",
            );
        }
        return None;
    }
    let root = reader.optional(table, "root", artifact_reference);
    let mut volumes = Vec::<Volume>::new();
    for field in reader.items(table.take("volumes")) {
        let volume = reader.parse(&field, |text| match text.parse::<Volume>()? {
            _ if volumes.len() == MAX_VOLUMES => {
                Err(format!("a task can have {MAX_VOLUMES} volumes"))
            }
            new if volumes.iter().any(|it| it.target == new.target) => {
                Err(format!("two volumes are at {}", new.target))
            }
            new => Ok(new),
        });
        volumes.extend(volume);
    }
    // A volume that is within another is mounted after it.
    volumes.sort_by(|one, other| one.target.cmp(&other.target));
    let max_processes = reader.optional(table, "processes", |text| match text.parse() {
        Ok(count @ 1..=MAX_PROCESSES) => Ok(count),
        _ => Err(format!("`{text}` is not a whole number from 1 to {MAX_PROCESSES}")),
    });
    Some(Sandbox { root, volumes, max_processes: max_processes.unwrap_or(DEFAULT_MAX_PROCESSES) })
}

fn read_resources<'a>(reader: &mut Reader<'a>, table: &mut Table<'a>) -> Resources {
    let mut resources = Resources::default();
    reader.optional(table, "cpus", |text| resources.set("cpus", text));
    reader.optional(table, "memory", |text| match resources.set("memory", text) {
        Ok(()) if resources.memory_bytes < MIN_MEMORY_BYTES => {
            Err("this must be at least 1MB; write it like \"256MB\"".into())
        }
        set => set.map_err(|error| error.to_string()),
    });
    for (name, field) in reader.entries(table.take("resources")) {
        match &*name {
            "cpus" | "memory" => reader.refuse(&field, "write this key in the task's own table"),
            _ => reader.parse(&field, |text| resources.set(&name, text)),
        };
    }
    resources.named.retain(|_, units| *units > 0);
    resources
}

/// `all_ports` has those of the instance's earlier tasks, and gets these too.
fn read_ports<'a>(
    reader: &mut Reader<'a>,
    field: Option<Field<'a>>,
    all_ports: &mut TaskPorts,
) -> TaskPorts {
    let mut read = Vec::new();
    if field.as_ref().is_some_and(|it| it.value.is_table()) {
        for (name, field) in reader.entries(field) {
            let name = check_label(&name).map_or_else(|error| reader.refuse(&field, error), Some);
            let number = reader.parse(&field, |text| {
                text.parse::<u16>().map_err(|_| "a port is a number up to 65535, or 0 for any")
            });
            read.extend(name.map(|name| (name, number.filter(|&number| number > 0), field)));
        }
    } else {
        for field in reader.items(field) {
            let name = if field.value.as_str().is_some_and(|it| it.parse::<u16>().is_err()) {
                reader.parse(&field, check_label)
            } else {
                reader.refuse(&field, "write ports = [\"http\"], or ports = { http = 8080 }")
            };
            read.extend(name.map(|name| (name, None, field)));
        }
    }
    let mut ports = TaskPorts::new();
    for (name, number, field) in read {
        let is_taken = |(other, &its): (&String, _)| {
            variable_of("", other) == variable_of("", &name) || (number.is_some() && number == its)
        };
        if all_ports.iter().any(is_taken) {
            reader.refuse::<()>(&field, "the instance already has a port of this name or number");
        } else if all_ports.len() == MAX_PORTS {
            reader.refuse::<()>(&field, format_args!("an instance can have {MAX_PORTS} ports"));
        } else {
            all_ports.insert(name.clone(), number);
        }
        ports.insert(name, number);
    }
    ports
}

fn read_health(reader: &mut Reader, mut table: Table, ports: &TaskPorts) -> Option<HealthCheck> {
    let port = |name: &str| {
        if ports.contains_key(name) {
            Ok(name.to_owned())
        } else {
            Err(format!("the task has no port named {name}"))
        }
    };
    let path = |path: &str| {
        let is_plain = path.starts_with('/') && path.chars().all(|c| c.is_ascii_graphic());
        if is_plain {
            Ok(path.to_owned())
        } else {
            Err("this must be a path like /healthz, with no spaces")
        }
    };
    let probe =
        match (table.take("http"), table.take("port"), table.take("tcp"), table.take("command")) {
            (Some(http), named, None, None) => {
                let port = match (named, ports.keys().next()) {
                    (Some(named), _) => reader.parse(&named, port),
                    (None, Some(only)) if ports.len() == 1 => Some(only.clone()),
                    (None, _) => reader.refuse_table(
                        &table,
                        "`http` needs `port`, which names one of the task's ports",
                    ),
                };
                reader.parse(&http, path).zip(port).map(|(path, port)| Probe::Http { port, path })
            }
            (None, None, Some(tcp), None) => {
                reader.parse(&tcp, port).map(|port| Probe::Tcp { port })
            }
            (None, None, None, Some(command)) => reader.command(&command).map(Probe::Command),
            _ => reader.refuse_table(
                &table,
                "a check needs one of `http` with its `port`, `tcp` and `command`",
            ),
        };
    let every_ms = reader.optional(&mut table, "every", time_from(10)).unwrap_or(DEFAULT_EVERY_MS);
    let timeout_ms =
        reader.optional(&mut table, "timeout", time_from(10)).unwrap_or(DEFAULT_TIMEOUT_MS);
    let grace_ms = reader.optional(&mut table, "grace", time_from(100)).unwrap_or(DEFAULT_GRACE_MS);
    reader.finish(table);
    Some(HealthCheck { probe: probe?, every_ms, timeout_ms, grace_ms })
}
