//! Turns what a request asks for into the operation that hosts get, with what only the master knows filled in.

use std::collections::BTreeMap;

use covey_access::Ability;
use covey_hosts::Selection;
use covey_report::plain_text;
use covey_spec::{
    ArtifactContent, ArtifactSource, Endpoint, EndpointPath, Exec, JobAction, Operation,
    PathTemplate, PathVariables, Pull, Push, Runner, Script, ScriptName,
};
use covey_types::Timestamp;

use super::JobEnv;
use super::validation::Candidate;
use crate::api::Caller;
use crate::error::ApiError;
use crate::hosts::{Hosts, Selector, Viewer};
use crate::store::{Store, read_file, receipt_of, usable_file};

/// `max_tasks` is the most hosts that can be running together.
pub(super) fn build(
    env: &mut JobEnv,
    viewer: &Viewer,
    candidate: Candidate,
    max_tasks: u32,
) -> Result<Operation, ApiError> {
    let run_as = candidate.request.options.run_as.as_ref();
    match &candidate.request.action {
        JobAction::Ping(_) => Ok(Operation::Ping),
        JobAction::Flow(_) => Err(ApiError::invalid("a flow cannot be a step")),
        JobAction::Upgrade(request) => {
            request.to_upgrade().map(Operation::Upgrade).map_err(ApiError::invalid)
        }
        JobAction::Exec(request) => {
            env.access.secrets.check(viewer.caller.name(), &request.stored_secrets)?;
            let script = request
                .script
                .as_ref()
                .map(|name| stored_script(&*env.cx.store, viewer.caller, name));
            let exec =
                request.to_exec(script.transpose()?, max_tasks).map_err(ApiError::invalid)?;
            Ok(Operation::Exec(Exec { rules: env.access.rules.dangerous().rules(), ..exec }))
        }
        JobAction::Shell(request) => {
            let client = viewer.caller.key.ok_or_else(|| {
                ApiError::invalid("a shell needs a profile, and not a bearer token")
            })?;
            if candidate.hosts.len() > 1 {
                let count = candidate.hosts.len();
                return Err(ApiError::invalid(format!(
                    "a shell is on one host, and {count} are chosen"
                )));
            }
            let exec = request.to_exec(client).map_err(ApiError::invalid)?;
            let found =
                request.instance.as_ref().map(|it| env.workloads.find_task(viewer.caller, it));
            let beside = found.transpose()?.map(|it| it.task);
            Ok(Operation::Exec(Exec {
                beside,
                rules: env.access.rules.dangerous().rules(),
                ..exec
            }))
        }
        JobAction::Push(request) if let Some(reference) = request.artifact() => {
            let record = env.artifacts.catalog.find(&viewer.caller.user, reference)?;
            let ArtifactContent { id, family, shape, signer, payload_key } =
                record.sealed.content.clone();
            let push = request
                .to_push(Endpoint { key: signer, host: None, user: None })
                .map_err(ApiError::invalid)?;
            if push.write_options.delete && !record.is_folder() {
                return Err(ApiError::invalid(format!(
                    "--delete needs a folder, and {reference} is a file"
                )));
            }
            let artifact = Some(ArtifactSource {
                id,
                family,
                is_prefetch: false,
                sync: None,
                other_syncs: Default::default(),
            });
            Ok(Operation::Push(Push {
                artifact,
                shape: Some(shape),
                payload_key: Some(payload_key),
                ..push
            }))
        }
        JobAction::Push(request) => {
            let path = request.source_path().map_err(ApiError::invalid)?;
            check_can_serve(
                viewer,
                path,
                "upload the source and give on_master (in a step, --on-master)",
            )?;
            let source = endpoint(env, viewer, path, request.source_user.as_ref().or(run_as));
            let source = source.map_err(|error| match request.from_exec {
                Some(_) => error,
                None => with_local_path_hint(error, path),
            })?;
            let mut push = request.to_push(source).map_err(ApiError::invalid)?;
            if let Some(exec) = &mut push.producer {
                exec.rules = env.access.rules.dangerous().rules();
            }
            let mut ends = candidate.hosts.iter().chain(&push.from.host);
            if !ends.any(|&host| env.hosts.cannot_decrypt(host)) {
                push.payload_key = Some(env.cx.random_key());
            }
            // A flow's client lists a step's files only once the step has begun.
            if !candidate.is_step {
                request.require_shape().map_err(ApiError::invalid)?;
            }
            Ok(Operation::Push(push))
        }
        JobAction::Pull(request) => {
            let path = request.sink_path().map_err(ApiError::invalid)?;
            let instead = if candidate.is_step {
                "pull in a job of its own, with on_master"
            } else {
                "give on_master"
            };
            check_can_serve(viewer, path, instead)?;
            if request.is_to_stdout() && candidate.hosts_in_one_job > 1 {
                return Err(ApiError::invalid(format!(
                    "only one host's file can go to stdout, and {} hosts are chosen",
                    candidate.hosts_in_one_job
                )));
            }
            let sink = endpoint(env, viewer, path, run_as)
                .map_err(|error| with_local_path_hint(error, path))?;
            let pull = request.to_pull(sink).map_err(ApiError::invalid)?;
            check_destinations_differ(env.hosts, &pull, candidate)?;
            Ok(Operation::Pull(pull))
        }
    }
}

/// A caller with a bearer token has no key with which to be a transfer's source or sink.
fn check_can_serve(viewer: &Viewer, path: EndpointPath, instead: &str) -> Result<(), ApiError> {
    if matches!(path, EndpointPath::Client(_)) && viewer.caller.key.is_none() {
        return Err(ApiError::invalid(format!(
            "with a bearer token, {instead}, or write this end as HOST:PATH"
        )));
    }
    Ok(())
}

fn with_local_path_hint(error: ApiError, path: EndpointPath) -> ApiError {
    let EndpointPath::Host { written, .. } = path else { return error };
    error.with_hint(format_args!("if {written:?} is a local path, write ./ before it"))
}

/// Finds who is at the other end of a transfer. `user` is who it runs as, if it is a host.
fn endpoint(
    env: &mut JobEnv,
    viewer: &Viewer,
    path: EndpointPath,
    user: Option<&String>,
) -> Result<Endpoint, ApiError> {
    match path {
        EndpointPath::Artifact(_) => {
            Err(ApiError::invalid(covey_spec::TransferRequestError::PullIntoArtifact))
        }
        EndpointPath::Master(_) => Ok(Endpoint { key: env.cx.config.key, host: None, user: None }),
        EndpointPath::Client(_) => {
            let key =
                viewer.caller.key.ok_or_else(|| ApiError::internal("the caller has no key"))?;
            Ok(Endpoint { key, host: None, user: None })
        }
        EndpointPath::Host { name, .. } => {
            let selected =
                Selector::new(env.cx, &env.hosts.registry).select(viewer, &Selection::of(name))?;
            let host = selected
                .first()
                .and_then(|&host| env.hosts.registry.get(host))
                .expect("a selection has an enrolled host");
            Ok(Endpoint { key: host.key, host: Some(host.id), user: user.cloned() })
        }
    }
}

/// Hosts may share an IP, and with only `{ip}` in the destination would overwrite each other's files.
fn check_destinations_differ(
    hosts: &Hosts,
    pull: &Pull,
    candidate: Candidate,
) -> Result<(), ApiError> {
    let dest = pull.dest.parse::<PathTemplate>().map_err(ApiError::invalid)?;
    let mut taken = BTreeMap::new();
    let together = candidate.hosts.iter().take(candidate.hosts_in_one_job);
    for host in together.filter_map(|&host| hosts.registry.inventory().get(host)) {
        let Some(ip) = host.ips.first().map(ToString::to_string) else { continue };
        let variables = PathVariables {
            host: &host.name,
            ip: &ip,
            zone: &host.zone,
            job: candidate.id,
            created: Timestamp::default(),
            utc_offset_seconds: 0,
        };
        if let Some(other) =
            taken.insert(dest.expand(variables).map_err(ApiError::invalid)?, &host.name)
        {
            return Err(ApiError::invalid(format!(
                "{other} and {} both have the IP {ip}; put {{host}} in the destination",
                host.name
            )));
        }
    }
    Ok(())
}

/// Only an admin can run a script that they have not sent themselves.
fn stored_script(
    store: &dyn Store,
    caller: &Caller,
    script: &ScriptName,
) -> Result<Script, ApiError> {
    let name = &script.name;
    let hash = script.hash().map_err(ApiError::invalid)?;
    let is_own = caller.user.can(Ability::Admin)
        || usable_file(store, receipt_of(hash, caller.user.id))?.is_some();
    let Some(file) = usable_file(store, hash)?.filter(|_| is_own) else {
        return Err(ApiError::invalid(format!(
            "the master no longer has the script {name:?}; send it again"
        )));
    };
    let head = read_file(store, hash, 0, Runner::HEAD_BYTES)?;
    let runner = Runner::recognise(&plain_text(name), &head).map_err(ApiError::invalid)?;
    Ok(Script {
        name: name.clone(),
        size_bytes: file.size_bytes,
        blake3: (*hash.as_bytes()).into(),
        runner,
    })
}
