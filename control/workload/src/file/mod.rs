//! Turns a workload's file into its spec, or into a list of all its mistakes.

mod reader;
mod task;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;

use covey_hosts::{HostSet, check_filter};
use covey_spec::{Amount, Pace};
use covey_types::{cbor, format_duration, parse_duration};
use serde::de::{DeserializeOwned, IntoDeserializer};

use self::reader::{Reader, Table};
use self::task::TaskRules;
use crate::{Constraints, InstanceSpec, Kind, MAX_COUNT, Priority, UpdatePolicy, WorkloadSpec};

pub const MAX_FILE_BYTES: usize = 64 << 10;
/// A spec reaches its hosts in one message.
const MAX_SPEC_BYTES: usize = 128 << 10;
/// That of a label in DNS.
const MAX_LABEL_BYTES: usize = 62;
const DEFAULT_LOST_AFTER_MS: u64 = 60_000;
const DEFAULT_HEALTHY_FOR_MS: u64 = 5000;
const DEFAULT_WITHIN_MS: u64 = 300_000;
const DEFAULT_RETRIES: u32 = 3;
const MAX_RETRIES: u32 = 100;
/// Whoever follows a batch must have time to read how it has ended.
const MIN_KEEP_MS: u64 = 60_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    pub line: u32,
    pub message: String,
}

#[derive(Debug)]
pub struct ParsedFile {
    pub spec: WorkloadSpec,
    /// The line of each key, by a path like `task.server.artifact`, for mistakes that only the fleet can show.
    pub lines: BTreeMap<String, u32>,
}

/// `params` replace the defaults in the file's `[params]`. The mistakes are in the order of their lines.
pub fn parse_file(
    text: &str,
    params: &BTreeMap<String, String>,
) -> Result<ParsedFile, Vec<Mistake>> {
    let whole = |message: String| Mistake { line: 1, message };
    if text.len() > MAX_FILE_BYTES {
        return Err(vec![whole("the file is over 64 KiB".into())]);
    }
    // TOML keeps the carriage returns in a string of several lines.
    let text = text.replace("\r\n", "\n");
    let mut reader = Reader::new(&text);
    let Some(mut top) = reader.document() else { return Err(reader.mistakes) };
    let defaults = reader.entries(top.take("params"));
    reader.params = defaults
        .iter()
        .filter_map(|(name, field)| Some((name.clone(), reader.parse(field, any_text)?)))
        .collect();
    reader.params.extend(params.clone());
    let spec = read_workload(&mut reader, top);
    let Reader { mut mistakes, used_params, lines, .. } = reader;
    if mistakes.is_empty() {
        let unused = params
            .keys()
            .filter(|&name| !used_params.contains(name) && !defaults.contains_key(name));
        mistakes.extend(
            unused.map(|name| {
                whole(format!("--param {name} is given, and the file has no {{{name}}}"))
            }),
        );
    }
    if spec.as_ref().is_some_and(|spec| cbor::encode(spec).len() > MAX_SPEC_BYTES) {
        mistakes.push(whole("with its parameters, the file is over 128 KiB".into()));
    }
    mistakes.sort_by_key(|it| it.line);
    spec.filter(|_| mistakes.is_empty()).map(|spec| ParsedFile { spec, lines }).ok_or(mistakes)
}

/// Checks the name of a workload, a task or a port. Each is a label in DNS or a folder's name.
pub fn check_label(name: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.len() <= MAX_LABEL_BYTES
        && name.starts_with(is_plain)
        && name.chars().all(|c| is_plain(c) || "-_".contains(c))
    {
        Ok(name.into())
    } else {
        Err(format!(
            "{name:?} is not a valid name: use up to {MAX_LABEL_BYTES} small letters, digits, `-` and `_`, starting with a letter or a digit"
        ))
    }
}

fn read_workload<'a>(reader: &mut Reader<'a>, mut top: Table<'a>) -> Option<WorkloadSpec> {
    let name = reader.required(&mut top, "name", check_label);
    let kind = reader.optional(&mut top, "kind", variant).unwrap_or(Kind::Service);
    let count = reader.optional(&mut top, "count", |text| match text.parse() {
        _ if kind == Kind::System => {
            Err("a system workload has one instance on each host, and takes no count".into())
        }
        Ok(count @ 0..=MAX_COUNT) => Ok(count),
        _ => Err(format!("`{text}` is not a whole number up to {MAX_COUNT}")),
    });
    let hosts =
        reader.required(&mut top, "hosts", |text| text.parse::<HostSet>().map(|_| text.to_owned()));
    let filter = |text: &str| check_filter(text).map(|()| text.to_owned());
    let (filters, prefer) =
        (reader.list(&mut top, "where", filter), reader.list(&mut top, "prefer", filter));
    let spread = reader.list(&mut top, "spread", |key| {
        covey_hosts::check_name("label key", key).map(|()| key.to_owned())
    });
    let priority = reader.optional(&mut top, "priority", |text| match text.parse::<Priority>() {
        Ok(band) if kind == Kind::Reservation && band.is_preemptible() => {
            Err("a reservation is never preempted, so it must be production or monitoring".into())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    });
    let priority = priority.unwrap_or(if kind == Kind::Batch {
        Priority::Batch
    } else {
        Priority::Production
    });
    let inside = reader.optional(&mut top, "inside", |text| match kind {
        Kind::Reservation => Err("a reservation cannot be inside another".into()),
        _ => check_label(text),
    });
    let retries = reader.optional(&mut top, "retries", |text| match text.parse() {
        Ok(count @ 0..=MAX_RETRIES) => Ok(count),
        _ => Err(format!("`{text}` is not a whole number up to {MAX_RETRIES}")),
    });
    let keep_for_ms = reader.optional(&mut top, "keep_for", |text| match kind {
        Kind::Batch => time_from(MIN_KEEP_MS)(text),
        _ => Err("only a batch ends, and so can be removed by itself".into()),
    });
    let user = reader.optional(&mut top, "user", any_text);
    let after = reader.list(&mut top, "after", check_label);
    let lost_after_ms =
        reader.optional(&mut top, "lost_after", time_from(1000)).unwrap_or(DEFAULT_LOST_AFTER_MS);
    let is_exclusive = reader.optional(&mut top, "exclusive", |text| match text.parse() {
        Ok(true) if kind == Kind::System => {
            Err("a system workload's instance never leaves its host, so it need not be exclusive")
        }
        Ok(true) if kind == Kind::Reservation => {
            Err("a reservation runs nothing, so it need not be exclusive")
        }
        parsed => parsed.map_err(|_| "this must be true or false"),
    });
    let tasks = task::read_tasks(
        reader,
        &mut top,
        TaskRules {
            needs_command: kind != Kind::Reservation,
            is_preemptible: priority.is_preemptible() && inside.is_none(),
        },
    );
    let mut update = read_update(reader, &mut top);
    if kind == Kind::Reservation {
        update.healthy_for_ms = 0;
    }
    reader.finish(top);
    Some(WorkloadSpec {
        name: name?,
        kind,
        count: count.unwrap_or(1),
        constraints: Constraints { hosts: hosts?, filters, prefer, spread },
        after,
        lost_after_ms,
        retries: retries.unwrap_or(DEFAULT_RETRIES),
        keep_for_ms,
        instance: InstanceSpec {
            user,
            lease_ms: (is_exclusive == Some(true)).then_some(lost_after_ms),
            priority,
            inside,
            runs_once: kind == Kind::Batch,
            tasks,
        },
        update,
    })
}

fn read_update<'a>(reader: &mut Reader<'a>, top: &mut Table<'a>) -> UpdatePolicy {
    let defaults = UpdatePolicy {
        batch: vec![Amount::Hosts(1), Amount::Percent(25.0)],
        pause: None,
        healthy_for_ms: DEFAULT_HEALTHY_FOR_MS,
        within_ms: DEFAULT_WITHIN_MS,
    };
    let Some(mut table) = top.take("update").and_then(|field| reader.table(field)) else {
        return defaults;
    };
    let sizes = |text: &str| {
        let batch = text.split(',').map(str::parse).collect::<Result<_, _>>()?;
        Pace { batch, ..Pace::default() }.validated().map(|pace| pace.batch)
    };
    let policy = UpdatePolicy {
        batch: reader.optional(&mut table, "batch", sizes).unwrap_or(defaults.batch),
        pause: reader.optional(&mut table, "pause", str::parse),
        healthy_for_ms: reader
            .optional(&mut table, "healthy_for", time_from(0))
            .unwrap_or(defaults.healthy_for_ms),
        within_ms: reader
            .optional(&mut table, "within", time_from(1000))
            .unwrap_or(defaults.within_ms),
    };
    reader.finish(table);
    policy
}

fn any_text(text: &str) -> Result<String, Infallible> {
    Ok(text.into())
}

fn variant<T: DeserializeOwned>(text: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(text.into_deserializer())
}

fn time_from(least_ms: u64) -> impl Fn(&str) -> Result<u64, String> {
    move |text| match parse_duration(text).map_err(|error| error.to_string())?.as_millis() as u64 {
        ms if ms < least_ms => Err(format!("this must be at least {}", format_duration(least_ms))),
        ms => Ok(ms),
    }
}
