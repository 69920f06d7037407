//! What one version of a workload changes of another, by the file's own keys.

use std::collections::{BTreeMap, BTreeSet};

use covey_spec::Program;
use covey_types::{format_duration, format_size, parse_size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Kind, Probe, Sandbox, TaskSpec, WorkloadSpec};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    /// Like `count` or `task.server.env.MODE`.
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Default)]
struct Values(BTreeMap<String, String>);

pub fn differences(old: Option<&WorkloadSpec>, new: &WorkloadSpec) -> Vec<Difference> {
    let (old, new) = (old.map(Values::of).unwrap_or_default().0, Values::of(new).0);
    let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let differing = keys.into_iter().filter(|&key| old.get(key) != new.get(key));
    differing
        .map(|key| Difference {
            key: key.clone(),
            old: old.get(key).cloned(),
            new: new.get(key).cloned(),
        })
        .collect()
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.old, &self.new) {
            (Some(old), Some(new)) => write!(f, "~ {} = {old} -> {new}", self.key),
            (Some(old), None) => write!(f, "- {} = {old}", self.key),
            (None, new) => write!(f, "+ {} = {}", self.key, new.as_deref().unwrap_or_default()),
        }
    }
}

impl Values {
    fn of(spec: &WorkloadSpec) -> Self {
        let WorkloadSpec {
            name: _,
            kind,
            count,
            constraints,
            after,
            lost_after_ms,
            retries,
            keep_for_ms,
            instance,
            update,
        } = spec;
        let mut values = Self::default();
        values.set("kind", kind);
        if *kind != Kind::System {
            values.set("count", count);
        }
        values.set("hosts", &constraints.hosts);
        let lists = [
            ("where", &constraints.filters),
            ("prefer", &constraints.prefer),
            ("spread", &constraints.spread),
            ("after", after),
        ];
        for (key, list) in lists.into_iter().filter(|(_, list)| !list.is_empty()) {
            values.set(key, format!("{list:?}"));
        }
        values.set("priority", instance.priority);
        instance.inside.iter().for_each(|name| values.set("inside", name));
        values.set("lost_after", format_duration(*lost_after_ms));
        values.set("exclusive", instance.lease_ms.is_some());
        instance.user.iter().for_each(|user| values.set("user", user));
        if *kind == Kind::Batch {
            values.set("retries", retries);
            keep_for_ms.iter().for_each(|&ms| values.set("keep_for", format_duration(ms)));
        } else {
            values.set(
                "update.batch",
                Vec::from_iter(update.batch.iter().map(ToString::to_string)).join(","),
            );
            update.pause.iter().for_each(|pause| values.set("update.pause", pause));
            values.set("update.healthy_for", format_duration(update.healthy_for_ms));
            values.set("update.within", format_duration(update.within_ms));
        }
        for (name, task) in &instance.tasks {
            values.0.extend(
                Self::of_task(task)
                    .0
                    .into_iter()
                    .map(|(key, value)| (format!("task.{name}.{key}"), value)),
            );
        }
        values
    }

    fn of_task(
        TaskSpec {
            artifact,
            program,
            resources,
            ports,
            env,
            secrets,
            health,
            stop_within_ms,
            sandbox,
        }: &TaskSpec,
    ) -> Self {
        let mut values = Self::default();
        artifact.iter().for_each(|it| values.set("artifact", it));
        match program {
            Program::Shell(text) if text.is_empty() => {}
            Program::Shell(text) => values.set("command", format!("{text:?}")),
            Program::Argv(words) | Program::Script(_, words) => {
                values.set("argv", format!("{words:?}"))
            }
        }
        if resources.millicpus > 0 {
            values.set("cpus", resources.cpus());
        }
        if let bytes @ 1.. = resources.memory_bytes {
            let exact = Some(format_size(bytes)).filter(|text| parse_size(text) == Ok(bytes));
            values.set("memory", exact.unwrap_or(bytes.to_string()));
        }
        resources
            .named
            .iter()
            .for_each(|(name, units)| values.set(&format!("resources.{name}"), units));
        for (name, number) in ports {
            values.set(&format!("ports.{name}"), number.map_or("any".into(), |it| it.to_string()));
        }
        env.iter()
            .for_each(|(name, value)| values.set(&format!("env.{name}"), format!("{value:?}")));
        if let Some(health) = health {
            match &health.probe {
                Probe::Http { port, path } => {
                    values.set("health.http", format!("{path} on {port}"))
                }
                Probe::Tcp { port } => values.set("health.tcp", port),
                Probe::Command(text) => values.set("health.command", format!("{text:?}")),
            }
            for (key, ms) in [
                ("every", health.every_ms),
                ("timeout", health.timeout_ms),
                ("grace", health.grace_ms),
            ] {
                values.set(&format!("health.{key}"), format_duration(ms));
            }
        }
        values.set("stop_within", format_duration(*stop_within_ms));
        if !secrets.is_empty() {
            values.set("secrets", format!("{:?}", Vec::from_iter(secrets)));
        }
        values.set("isolation", if sandbox.is_some() { "sandbox" } else { "none" });
        if let Some(Sandbox { root, volumes, max_processes }) = sandbox {
            root.iter().for_each(|it| values.set("root", it));
            volumes.iter().for_each(|it| values.set(&format!("volumes.{}", it.target), it));
            values.set("processes", max_processes);
        }
        values
    }

    fn set(&mut self, key: &str, value: impl ToString) {
        self.0.insert(key.into(), value.to_string());
    }
}
