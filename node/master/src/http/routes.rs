//! Every route that needs credentials, and who may use it.

use std::sync::Arc;

use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, MethodRouter, on};
use covey_access::Ability::{Admin, Audit, Deploy, Exec, Publish, Push};

use super::auth::Needs::{self, JobOwner, Login, Right, User};
use super::context::Context;
use super::openapi::{Described, Operation};
use super::v1::{
    approvals, artifacts, audit, ca, cluster, events, files, hosts, input, jobs, monitoring,
    quotas, schedules, scripts, seals, secrets, submit, syncs, tokens, topology, users,
    workload_logs, workloads,
};

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) needs: Needs,
    pub(super) handler: MethodRouter<Arc<Context>>,
    pub(super) takes_query: bool,
    /// The route holds a connection or a file for as long as its client likes.
    pub(super) stays_open: bool,
    pub(super) summary: &'static str,
    pub(super) describe: fn(&mut Operation),
}

impl Route {
    fn staying_open(self) -> Self {
        Self { stays_open: true, ..self }
    }
}

/// A route for any `User` narrows what it shows or does to that user's rights.
#[rustfmt::skip]
pub(super) fn all() -> Vec<Route> {
    let (get, post, put, delete) = (&Method::GET, &Method::POST, &Method::PUT, &Method::DELETE);
    vec![
        route(get, "/v1/status", User, monitoring::status, "The fleet at a glance."),
        route(get, "/v1/alerts", User, monitoring::alerts, "The alerts that fire, and those that were resolved in the last day."),
        route(get, "/v1/stats", User, monitoring::stats, "Rolled-up history, and the headroom of relays and borders."),
        route(get, "/v1/stats/results", User, monitoring::export, "Every result of the jobs in a period.").staying_open(),
        route(get, "/metrics", Right(Audit), monitoring::metrics, "The leader's metrics."),
        route(post, "/v1/tokens", Right(Admin), tokens::create_join_token, "Makes a token with which hosts or masters enrol."),
        route(get, "/v1/hosts", User, hosts::list, "Lists hosts."),
        route(post, "/v1/hosts/search", User, hosts::search, "Lists hosts, by any selection."),
        route(post, "/v1/hosts/labels", Right(Admin), hosts::label, "Sets or removes labels."),
        route(post, "/v1/hosts/drain", Right(Admin), hosts::drain, "Keeps jobs that do not name these hosts off them, and silences their alerts."),
        route(post, "/v1/hosts/undrain", Right(Admin), hosts::undrain, "Ends drains."),
        route(post, "/v1/hosts/revoke", Right(Admin), hosts::revoke, "Shuts hosts out, and frees their names."),
        route(get, "/v1/hosts/{host}/instances", User, workloads::on_host, "The instances of the caller's workloads on one host."),
        route(get, "/v1/groups", User, hosts::groups, "Lists groups."),
        route(post, "/v1/groups", Right(Admin), hosts::set_group, "Makes or changes a group."),
        route(delete, "/v1/groups/{name}", Right(Admin), hosts::remove_group, "Removes a group."),
        route(get, "/v1/topology", Right(Admin), topology::show, "The zones, and how each stands."),
        route(post, "/v1/topology", Right(Admin), topology::apply, "Declares the zones."),
        route(get, "/v1/topology/route/{host}", Right(Admin), topology::route, "Times each hop to a host."),
        route(get, "/v1/jobs", User, jobs::list, "Lists jobs, newest first."),
        route(post, "/v1/jobs", User, submit::submit, "Submits a job."),
        route(get, "/v1/job-ids/{reference}", User, jobs::find, "The id that starts with these digits, or for `last` that of the caller's newest job."),
        route(get, "/v1/jobs/{id}", JobOwner, jobs::show, "One job, with what it was submitted as."),
        route(get, "/v1/jobs/{id}/events", JobOwner, events::get, "A job's events, live, up to its summary.").staying_open(),
        route(post, "/v1/jobs/{id}/events", JobOwner, events::post, "A job's events, for a request that is too long for a URL.").staying_open(),
        route(post, "/v1/jobs/{id}/input", JobOwner, input::append, "Takes bytes of a command's stdin."),
        route(get, "/v1/jobs/{id}/seals", JobOwner, seals::recipients, "The hosts that a job's secrets are to be sealed for."),
        route(post, "/v1/jobs/{id}/seals", JobOwner, seals::deliver, "Takes a batch of seals, and gives the next hosts."),
        route(post, "/v1/jobs/{id}/continue", JobOwner, jobs::resume, "Ends a pause."),
        route(post, "/v1/jobs/{id}/cancel", JobOwner, jobs::cancel, "Stops a job."),
        route(post, "/v1/jobs/{id}/set", JobOwner, jobs::set, "Changes a running transfer's rate limit."),
        route(post, "/v1/jobs/{id}/hold", JobOwner, jobs::hold, "Starts no more of a job's hosts."),
        route(post, "/v1/jobs/{id}/retry", JobOwner, submit::retry, "Runs a job again where it was not ok, as a new job."),
        route(get, "/v1/jobs/{id}/scripts/{file}", JobOwner, jobs::script, "The script that a job has run, by its id.").staying_open(),
        route(get, "/v1/jobs/{id}/terminal", JobOwner, jobs::terminal, "The way to a running shell's terminal, for its client."),
        route(get, "/v1/jobs/{id}/end", JobOwner, events::to_endpoint, "The hosts to dial, for a client that is a source or a sink.").staying_open(),
        route(post, "/v1/jobs/{id}/end", JobOwner, events::from_endpoint, "Takes a report from a client that is a source or a sink."),
        route(get, "/v1/jobs/{id}/files", JobOwner, files::pulled, "Lists what a pull with `on_master` has brought."),
        route(get, "/v1/jobs/{id}/files/{*path}", JobOwner, files::download, "One of the files that a pull has brought.").staying_open(),
        route(delete, "/v1/jobs/{id}/files", JobOwner, files::remove_pulled, "Removes all the files that a pull has brought."),
        route(post, "/v1/jobs/{id}/approve", User, approvals::approve, "Lets another user's job or change go."),
        route(post, "/v1/jobs/{id}/reject", User, approvals::reject, "Turns down a job or a change that waits for approval."),
        route(get, "/v1/approvals", User, approvals::list, "Lists what waits for a second person, with the text of its scripts and input."),
        route(get, "/v1/approvals/{id}/files/{file}", User, approvals::download, "All the bytes of a script or an input that waits for approval.").staying_open(),
        route(post, "/v1/scripts", Right(Exec), scripts::store, "Stores a script, which this user's jobs can then name.").staying_open(),
        route(get, "/v1/files", Right(Push), files::uploads, "Lists this user's uploads."),
        route(put, "/v1/files/{*path}", Right(Push), files::upload, "Stores a file, or a folder from a tar, for a push with `on_master`.").staying_open(),
        route(delete, "/v1/files/{*path}", Right(Push), files::remove_upload, "Removes an uploaded file, or a folder of them."),
        route(get, "/v1/artifacts", User, artifacts::list, "Lists the versions that the caller may read."),
        route(get, "/v1/artifacts/{reference}", User, artifacts::show, "The version that `NAME:VERSION` or `NAME:TAG` stands for."),
        route(put, "/v1/artifacts/{reference}", Right(Publish), artifacts::put, "Makes a version of a file, or of a folder from a tar.").staying_open(),
        route(delete, "/v1/artifacts/{reference}", Right(Publish), artifacts::remove, "Removes a tag, a version, or a name with all its versions."),
        route(get, "/v1/artifacts/{reference}/upload", Right(Publish), artifacts::show_upload, "How much has come of an upload that broke off."),
        route(get, "/v1/artifacts/{reference}/content", User, artifacts::content, "The file, or the folder as a tar.").staying_open(),
        route(post, "/v1/artifacts/{reference}/ticket", User, artifacts::ticket, "The way to download a version in verified pieces. It needs a profile.").staying_open(),
        route(post, "/v1/artifacts/{reference}/tags", Right(Publish), artifacts::tag, "Moves a tag to this version."),
        route(get, "/v1/artifacts/{reference}/versions", User, artifacts::versions, "Lists the versions of a name, oldest first."),
        route(get, "/v1/artifacts/{reference}/share", User, artifacts::sharing, "Who may read a name."),
        route(post, "/v1/artifacts/{reference}/share", Right(Publish), artifacts::share, "Says who may read a name."),
        route(get, "/v1/keepers", Right(Publish), artifacts::keepers, "Lists the keepers of artifacts."),
        route(post, "/v1/keepers", Right(Admin), artifacts::set_keepers, "Names the keepers of artifacts."),

        route(get, "/v1/syncs", User, syncs::list, "Lists syncs."),
        route(post, "/v1/syncs", Right(Push), syncs::add, "Adds a sync."),
        route(get, "/v1/syncs/{name}", User, syncs::show, "How a sync stands."),
        route(delete, "/v1/syncs/{name}", User, syncs::remove, "Removes a sync, and leaves its hosts' files as they are."),
        route(get, "/v1/syncs/{name}/hosts", User, syncs::hosts, "How each of a sync's hosts stands."),
        route(post, "/v1/syncs/{name}/pause", User, syncs::pause, "Starts no jobs for a sync until it is resumed."),
        route(post, "/v1/syncs/{name}/resume", User, syncs::resume, "Ends a pause, and tries failed hosts again."),

        route(get, "/v1/workloads", User, workloads::list, "Lists workloads."),
        route(post, "/v1/workloads", Right(Deploy), workloads::deploy, "Deploys a workload's file, as its next version."),
        route(get, "/v1/workloads/{name}", User, workloads::show, "How a workload stands."),
        route(delete, "/v1/workloads/{name}", Right(Deploy), workloads::remove, "Forgets a stopped workload or a batch that has ended, and frees its name."),
        route(get, "/v1/workloads/{name}/instances", User, workloads::instances, "How each of a workload's instances stands."),
        route(get, "/v1/workloads/{name}/versions", User, workloads::versions, "A workload's versions, oldest first."),
        route(get, "/v1/workloads/{name}/why", User, workloads::why, "Why hosts cannot take a workload's instances."),
        route(get, "/v1/workloads/{name}/logs", User, workload_logs::logs, "The output of a workload's tasks.").staying_open(),
        route(get, "/v1/workloads/{name}/endpoints", User, workloads::endpoints, "The addresses of a workload's healthy instances."),
        route(post, "/v1/workloads/{name}/scale", Right(Deploy), workloads::scale, "Changes a service's count."),
        route(post, "/v1/workloads/{name}/promote", Right(Deploy), workloads::promote, "Starts the next wave of an update that has paused."),
        route(post, "/v1/workloads/{name}/rollback", Right(Deploy), workloads::rollback, "Deploys an earlier version again."),
        route(post, "/v1/workloads/{name}/restart", Right(Deploy), workloads::restart, "Replaces one instance, or all in waves."),
        route(post, "/v1/workloads/{name}/retry", Right(Deploy), workloads::retry, "Runs a batch's failed indices again."),
        route(post, "/v1/workloads/{name}/stop", Right(Deploy), workloads::stop, "Stops all of a workload's instances."),
        route(get, "/v1/discovery", User, workloads::discovery, "Workloads' endpoints, for Prometheus's HTTP service discovery."),
        route(get, "/v1/secrets", User, secrets::list, "Lists the caller's stored secrets, without their values."),
        route(put, "/v1/secrets/{name}", User, secrets::set, "Stores a secret, and restarts the services that use it."),
        route(delete, "/v1/secrets/{name}", User, secrets::remove, "Removes a secret that no workload uses."),
        route(get, "/v1/quotas", User, quotas::list, "Lists quotas: all for an auditor, and else the caller's."),
        route(post, "/v1/quotas", Right(Admin), quotas::set, "Sets a user's quota in one band."),
        route(delete, "/v1/quotas/{user}/{priority}", Right(Admin), quotas::remove, "Removes a user's quota in one band."),

        route(get, "/v1/schedules", User, schedules::list, "Lists schedules."),
        route(post, "/v1/schedules", User, schedules::add, "Adds a schedule."),
        route(get, "/v1/schedules/{name}", User, schedules::show, "One schedule, with its flow."),
        route(delete, "/v1/schedules/{name}", User, schedules::remove, "Removes a schedule."),
        route(post, "/v1/schedules/{name}/run", User, schedules::run, "Starts a run of a schedule now."),
        route(post, "/v1/schedules/{name}/pause", User, schedules::pause, "Starts no runs of a schedule until it is resumed."),
        route(post, "/v1/schedules/{name}/resume", User, schedules::resume, "Resumes a schedule, from its next time."),
        route(get, "/v1/users", User, users::list, "Lists users: all for an auditor, and else the caller."),
        route(post, "/v1/users", Right(Admin), users::add, "Adds a user, with no rights."),
        route(post, "/v1/users/{name}/grant", Right(Admin), users::grant, "Gives rights, or sets quotas."),
        route(post, "/v1/users/{name}/revoke", Right(Admin), users::revoke, "Shuts a user out."),
        route(post, "/v1/users/{name}/tokens", User, tokens::create_bearer, "Makes a bearer token. It needs a profile."),
        route(post, "/v1/console/links", User, tokens::create_login, "Makes the token of a one-time link. It needs a profile."),
        route(post, "/v1/console/session", Login, tokens::open_session, "Exchanges a link's token for a session's."),
        route(delete, "/v1/console/session", User, tokens::close_session, "Ends the session whose token is shown."),
        route(get, "/v1/rules", User, users::rules, "The fleet's rules."),
        route(post, "/v1/rules", Right(Admin), users::set_rules, "Replaces the fleet's rules."),
        route(get, "/v1/cluster", Right(Admin), cluster::list, "Lists the masters."),
        route(delete, "/v1/cluster/{name}", Right(Admin), cluster::remove, "Starts taking a master out."),
        route(get, "/v1/backup", Right(Admin), cluster::backup, "A backup. Its last 32 bytes are the BLAKE3 of the rest.").staying_open(),
        route(get, "/v1/ca", Right(Admin), ca::show, "The fleet's certificate authority."),
        route(post, "/v1/ca/rotate", Right(Admin), ca::rotate, "Makes a new certificate authority, and trusts both."),
        route(post, "/v1/ca/retire", Right(Admin), ca::retire, "Trusts only the new certificate authority."),
        route(get, "/v1/audit", Right(Audit), audit::list, "Lists audit records."),
        route(get, "/v1/audit/head", Right(Audit), audit::head, "How many records there are, and the last hash."),
        route(post, "/v1/audit/reconcile", Right(Audit), audit::check_journals, "Compares each host's journal with the store.").staying_open(),
    ]
}

fn route<T: 'static, A, H: Handler<T, Arc<Context>> + Described<A>>(
    method: &Method,
    path: &'static str,
    needs: Needs,
    handler: H,
    summary: &'static str,
) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("the method is a standard one");
    Route {
        method: method.clone(),
        path,
        needs,
        handler: on(filter, handler),
        takes_query: H::TAKES_QUERY,
        stays_open: false,
        summary,
        describe: <H as Described<A>>::describe,
    }
}
