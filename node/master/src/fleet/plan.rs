//! Checks what a request asks hosts to do, and turns it into a task.

use std::collections::HashMap;

use covey_access::Ability;
use covey_api::{JobKind, JobRequest, ScriptName};
use covey_chunking::Filter;
use covey_hosts::Selection;
use covey_spec::{
    Endpoint, Exec, Limits, Operation, OutputBudget, PathTemplate, PathVariables, Program, Pull,
    Push, Runner, Script, WriteOptions, split_host,
};
use covey_types::{HostId, JobId, Key};

use super::select::Viewer;
use super::{Caller, Fleet};
use crate::store::{State, receipt_of};

const MAX_CPUS: f64 = 1e6;

impl Fleet {
    /// `at_once` is the most hosts that can be running together.
    pub(super) fn plan(
        &self,
        viewer: Viewer,
        request: &JobRequest,
        at_once: u32,
        is_step: bool,
    ) -> Result<Operation, String> {
        if let Some(field) = request.foreign_field() {
            return Err(format!("this kind of job takes no {field}"));
        }
        let (filter, bytes_per_second) = (request.filter.clone(), request.bytes_per_second);
        Filter::new(&filter)?;
        if bytes_per_second.is_some_and(|rate| rate < 1000) {
            return Err("bytes_per_second must be at least 1000".into());
        }
        let template = |path: &str| path.parse::<PathTemplate>().map(|_| path.to_owned());
        let on_targets = |path: &str| match split_host(path) {
            (None, _) => template(path),
            (Some(_), _) => Err(format!(
                "{path:?} is a path on each chosen host, and cannot name one; choose hosts with -w, \
                 or write ./ before a name with a colon"
            )),
        };
        let is_placed = request.for_upgrade || (request.on_master && request.kind == JobKind::Pull);
        let dest = match request.dest.as_deref() {
            Some(_) if is_placed => {
                return Err("it takes no dest, since Covey decides where it lands".into());
            }
            _ if request.for_upgrade && request.write_options()? != WriteOptions::default() => {
                return Err("with for_upgrade, the agent decides how the file lands".into());
            }
            dest => dest.or(is_placed.then_some(".")),
        };
        let end = |place, user| match request.on_master {
            true => Ok((
                Endpoint { key: Key::new(self.identity.key().public().0), host: None, user: None },
                place,
            )),
            false => self.end(viewer, place, user),
        };
        match (request.kind, request.source.as_deref().zip(dest)) {
            (JobKind::Upgrade, _) => super::upgrade::plan(request).map(Operation::Upgrade),
            (JobKind::Ping, _) => Ok(Operation::Ping),
            (JobKind::Flow, _) => Err("a flow cannot be a step".into()),
            (JobKind::Exec, _) => exec(&self.state, viewer.0, request, at_once)
                .map(|exec| Operation::Exec(Exec { rules: self.guard.rules(), ..exec })),
            (JobKind::Push | JobKind::Pull, None) => {
                Err("a push or a pull needs a source and a dest".into())
            }
            (JobKind::Push, Some((source, dest))) => {
                let (from, source) =
                    end(source, request.source_user.as_ref().or(request.run_as.as_ref()))?;
                let source = match (from.host, &request.shape, &request.source_user) {
                    (Some(_), None, _) => template(source)?,
                    (None, None, None) if request.on_master => self
                        .master
                        .check_upload(viewer.0.user.id, source)
                        .map(|()| String::new())
                        .map_err(|it| it.to_string())?,
                    (None, Some(_), _) if request.on_master => {
                        return Err("with on_master it takes no shape".into());
                    }
                    (None, Some(shape), None) => shape
                        .check()
                        .map(|()| String::new())
                        .map_err(|error| format!("cannot send it: {error}"))?,
                    // Its client lists the files when the step begins.
                    (None, None, None) if is_step => String::new(),
                    (None, _, Some(_)) => {
                        return Err("a source user is for a source like HOST:PATH".into());
                    }
                    _ => {
                        return Err(
                            "a push needs either a source like HOST:PATH, or a shape".into()
                        );
                    }
                };
                let (shape, dest, write_options) =
                    (request.shape.clone(), on_targets(dest)?, request.write_options()?);
                Ok(Operation::Push(Push {
                    from,
                    source,
                    filter,
                    shape,
                    dest,
                    write_options,
                    bytes_per_second,
                    for_upgrade: request.for_upgrade,
                }))
            }
            (JobKind::Pull, Some((source, dest))) => {
                let (to, dest) = end(dest, request.run_as.as_ref())?;
                let (source, dest) = (on_targets(source)?, Pull::dest_for_each(dest)?);
                Ok(Operation::Pull(Pull { source, filter, to, dest, bytes_per_second }))
            }
        }
    }

    /// Hosts may share an IP, and would then overwrite each other's files.
    pub(super) fn check_apart(
        &self,
        pull: &Pull,
        hosts: &[HostId],
        job: JobId,
    ) -> Result<(), String> {
        let (dest, mut taken) = (pull.dest.parse::<PathTemplate>()?, HashMap::new());
        for known in hosts.iter().filter_map(|&host| self.inventory.get(host)) {
            let Some(ip) = known.ips.first().map(ToString::to_string) else { continue };
            let (host, zone) = (&*known.name, &*known.zone);
            let with =
                PathVariables { host, ip: &ip, zone, job, created_ms: 0, utc_offset_seconds: 0 };
            if let Some(other) = taken.insert(dest.expand(with)?, host) {
                return Err(format!(
                    "{other} and {host} both have the IP {ip}; put {{host}} in the destination"
                ));
            }
        }
        Ok(())
    }

    /// Who is at the other end of a transfer, and the path there.
    fn end<'a>(
        &self,
        viewer: Viewer,
        place: &'a str,
        user: Option<&String>,
    ) -> Result<(Endpoint, &'a str), String> {
        let (Some(name), path) = split_host(place) else {
            let key = viewer
                .0
                .key
                .ok_or("with a bearer token, give on_master, or write this end as HOST:PATH")?;
            return Ok((Endpoint { key: Key::new(key.0), host: None, user: None }, place));
        };
        let hint = |error| format!("{error}; if {place:?} is a local path, write ./ before it");
        let host = self.select_for(viewer, &Selection::of(name)).map_err(hint)?[0];
        Ok((Endpoint { key: self.hosts[&host].key, host: Some(host), user: user.cloned() }, path))
    }
}

fn exec(
    state: &State,
    caller: &Caller,
    request: &JobRequest,
    at_once: u32,
) -> Result<Exec, String> {
    let program = match (&request.command, &request.argv, &request.script) {
        (Some(command), None, None) => Program::Shell(command.clone()),
        (None, Some(argv), None) => Program::Argv(argv.clone()),
        (None, None, Some(name)) => {
            Program::Script(script(state, caller, name)?, name.args.clone())
        }
        _ => return Err("an exec needs exactly one of command, argv and script".into()),
    };
    if request.cpus.is_some_and(|cpus| !(0.01..=MAX_CPUS).contains(&cpus)) {
        return Err("the limit on CPUs (cpus) must be from 0.01 to a million".into());
    }
    let sealed = request.sealed.clone().unwrap_or_default();
    sealed.check()?;
    if let Some(name) = sealed.secrets.iter().find(|&name| request.env.contains_key(name)) {
        return Err(format!("{name} is given both as a variable and as a secret"));
    }
    if let Some(name) = ["COVEY_HOST", "COVEY_IP", "COVEY_ZONE", "COVEY_JOB"]
        .into_iter()
        .find(|&name| request.env.contains_key(name) || sealed.secrets.contains(name))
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
        share: OutputBudget::among(at_once),
        rules: Vec::new(),
        allow_dangerous: request.allow_dangerous,
    };
    exec.check().map(|()| exec)
}

fn script(
    state: &State,
    caller: &Caller,
    ScriptName { id, name, .. }: &ScriptName,
) -> Result<Script, String> {
    let hash = blake3::Hash::from_hex(id).map_err(|_| format!("{id:?} is not a script's id"))?;
    let read = || {
        let is_own = caller.user.can(Ability::Admin)
            || state.usable_file(receipt_of(hash, caller.user.id))?.is_some();
        let file = state.usable_file(hash)?.filter(|_| is_own);
        file.map(|it| anyhow::Ok((state.read_file(hash, 0, Runner::HEAD_BYTES)?, it.size_bytes)))
            .transpose()
    };
    let found = read().map_err(|error| format!("cannot read the script {name:?}: {error:#}"))?;
    let (head, size_bytes) = found
        .ok_or_else(|| format!("the master no longer has the script {name:?}; send it again"))?;
    let runner = Runner::recognise(&covey_report::plain_text(name), &head)?;
    Ok(Script { name: name.clone(), size_bytes, blake3: (*hash.as_bytes()).into(), runner })
}
