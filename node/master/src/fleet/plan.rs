//! Checks what a request asks hosts to do, and turns it into a task.

use std::collections::HashMap;

use anyhow::Context;
use covey_access::Ability;
use covey_hosts::Selection;
use covey_spec::{
    Endpoint, EndpointPath, Exec, JobAction, JobRequest, Operation, PathTemplate, PathVariables,
    Pull, Runner, Script, ScriptName,
};
use covey_types::{HostId, JobId, Key, Timestamp};

use super::select::Viewer;
use super::{Caller, Failure, Fleet};
use crate::store::{State, receipt_of};

impl Fleet {
    /// `at_once` is the most hosts that can be running together.
    pub(super) fn plan(
        &self,
        viewer: Viewer,
        request: &JobRequest,
        at_once: u32,
        is_step: bool,
    ) -> Result<Operation, Failure> {
        request.check()?;
        let run_as = request.options.run_as.as_ref();
        match &request.action {
            JobAction::Ping(_) => Ok(Operation::Ping),
            JobAction::Flow(_) => Err(Failure::invalid("a flow cannot be a step")),
            JobAction::Upgrade(upgrade) => {
                upgrade.to_upgrade().map(Operation::Upgrade).map_err(Failure::invalid)
            }
            JobAction::Exec(exec) => {
                let stored = exec.script.as_ref().map(|name| script(&self.state, viewer.0, name));
                let exec = exec.to_exec(stored.transpose()?, at_once).map_err(Failure::invalid)?;
                Ok(Operation::Exec(Exec { rules: self.guard.rules(), ..exec }))
            }
            JobAction::Push(push) => {
                let source = push.source_path().map_err(Failure::invalid)?;
                let from = self.endpoint(viewer, source, push.source_user.as_ref().or(run_as))?;
                let operation = push.to_push(from).map_err(Failure::invalid)?;
                if !is_step {
                    push.require_shape().map_err(Failure::invalid)?;
                }
                if let EndpointPath::Master(path) = source {
                    self.master.check_upload(viewer.0.user.id, path).map_err(Failure::invalid)?;
                }
                Ok(Operation::Push(operation))
            }
            JobAction::Pull(pull) => {
                let to =
                    self.endpoint(viewer, pull.sink_path().map_err(Failure::invalid)?, run_as)?;
                pull.to_pull(to).map(Operation::Pull).map_err(Failure::invalid)
            }
        }
    }

    /// Hosts may share an IP, and would then overwrite each other's files.
    pub(super) fn check_apart(
        &self,
        pull: &Pull,
        hosts: &[HostId],
        job: JobId,
    ) -> Result<(), Failure> {
        let (dest, mut taken) =
            (pull.dest.parse::<PathTemplate>().map_err(Failure::invalid)?, HashMap::new());
        for known in hosts.iter().filter_map(|&host| self.inventory.get(host)) {
            let Some(ip) = known.ips.first().map(ToString::to_string) else { continue };
            let (host, zone) = (&*known.name, &*known.zone);
            let with = PathVariables {
                host,
                ip: &ip,
                zone,
                job,
                created: Timestamp::default(),
                utc_offset_seconds: 0,
            };
            if let Some(other) = taken.insert(dest.expand(with).map_err(Failure::invalid)?, host) {
                return Err(Failure::Invalid(format!(
                    "{other} and {host} both have the IP {ip}; put {{host}} in the destination"
                )));
            }
        }
        Ok(())
    }

    /// Who is at the other end of a transfer.
    fn endpoint(
        &self,
        viewer: Viewer,
        path: EndpointPath,
        user: Option<&String>,
    ) -> Result<Endpoint, Failure> {
        let key = match path {
            EndpointPath::Master(_) => self.identity.key().public(),
            EndpointPath::Client(_) => viewer.0.key.ok_or_else(|| {
                Failure::invalid(
                    "with a bearer token, give on_master, or write this end as HOST:PATH",
                )
            })?,
            EndpointPath::Host { name, written, .. } => {
                let hint = |error| {
                    Failure::Invalid(format!(
                        "{error}; if {written:?} is a local path, write ./ before it"
                    ))
                };
                let host = self.select_for(viewer, &Selection::of(name)).map_err(hint)?[0];
                let key = self.hosts[&host].key;
                return Ok(Endpoint { key, host: Some(host), user: user.cloned() });
            }
        };
        Ok(Endpoint { key: Key::new(key.0), host: None, user: None })
    }
}

fn script(state: &State, caller: &Caller, script: &ScriptName) -> Result<Script, Failure> {
    let name = &script.name;
    let hash = script.hash().map_err(Failure::invalid)?;
    let read = || {
        let is_own = caller.user.can(Ability::Admin)
            || state.usable_file(receipt_of(hash, caller.user.id))?.is_some();
        let file = state.usable_file(hash)?.filter(|_| is_own);
        file.map(|it| anyhow::Ok((state.read_file(hash, 0, Runner::HEAD_BYTES)?, it.size_bytes)))
            .transpose()
    };
    let found = read().with_context(|| format!("cannot read the script {name:?}"))?;
    let (head, size_bytes) = found.ok_or_else(|| {
        Failure::Invalid(format!("the master no longer has the script {name:?}; send it again"))
    })?;
    let runner =
        Runner::recognise(&covey_report::plain_text(name), &head).map_err(Failure::invalid)?;
    Ok(Script { name: name.clone(), size_bytes, blake3: (*hash.as_bytes()).into(), runner })
}
