//! Answers the requests that need wait for no commit.

mod artifacts;
mod fleet;
mod host_order;
mod hosts;
mod jobs;
mod pending;
mod topology;
mod workloads;

pub(crate) use self::artifacts::describe_sharing;
pub(crate) use self::fleet::{ca_status, hosts_behind};
pub(crate) use self::jobs::input_state;
pub(crate) use self::pending::find_pending;
pub(crate) use self::workloads::describe_secret;
use crate::api::Reply;
use crate::api::request::Query;
use crate::context::Context;
use crate::error::ApiError;
use crate::hosts::is_changing_fact;
use crate::pauses;
use crate::subsystems::Subsystems;

pub(crate) fn answer(
    state: &mut Subsystems,
    cx: &mut Context,
    query: Query,
) -> Result<Reply, ApiError> {
    Ok(match query {
        Query::Ping(_) => Reply::Ping(()),
        Query::AwaitsFacts(it) => Reply::AwaitsFacts(
            state.hosts.may_be_reconnecting(cx)
                && it.filters.iter().any(|filter| is_changing_fact(filter)),
        ),
        Query::ShowJob(it) => Reply::ShowJob(jobs::show(state, cx, it.job)?),
        Query::PausedJobs(it) => Reply::PausedJobs(
            it.jobs.into_iter().filter(|&id| pauses::name_of(state, id).is_some()).collect(),
        ),
        Query::FollowJob(it) => Reply::FollowJob(jobs::follow(state, cx, it)?),
        Query::LiveOutput(it) => Reply::LiveOutput(jobs::live_output(state, it.job)),
        Query::AttachEndpoint(it) => Reply::AttachEndpoint(jobs::attach_endpoint(state, cx, it)?),
        Query::RouteToTerminal(it) => {
            Reply::RouteToTerminal(jobs::route_to_terminal(state, cx, &it.caller, it.job)?)
        }
        Query::TouchInput(it) => {
            Reply::TouchInput(jobs::touch_input(state, cx, &it.caller, it.job)?)
        }
        Query::ShowInput(it) => Reply::ShowInput(input_state(state, cx, it.job)?),

        Query::ListPending(it) => Reply::ListPending(pending::list(state, cx, &it.caller)?),
        Query::ShowPending(it) => Reply::ShowPending(find_pending(state, cx, &it.caller, it.id)?),
        Query::ListSchedules(it) => Reply::ListSchedules(state.schedules.list(&it.caller)),
        Query::ShowSchedule(it) => Reply::ShowSchedule(state.schedules.show(&it.caller, &it.name)?),

        Query::ListArtifacts(it) => {
            Reply::ListArtifacts(artifacts::list(state, cx, &it.caller, it.name.as_deref())?)
        }
        Query::ShowArtifact(it) => {
            let record = state.artifacts.catalog.find(&it.caller.user, &it.reference)?;
            Reply::ShowArtifact((
                state.artifacts.describe(cx, &state.hosts, record),
                record.sealed.content.clone(),
            ))
        }
        Query::ShowSharing(it) => Reply::ShowSharing(describe_sharing(
            state.artifacts.catalog.find_name(&it.caller.user, &it.name)?,
        )),
        Query::IssueArtifactTicket(it) => {
            Reply::IssueArtifactTicket(artifacts::ticket(state, cx, &it.caller, &it.reference)?)
        }
        Query::CountCopies(it) => {
            Reply::CountCopies(state.artifacts.count_copies(cx, &state.hosts, it.id)?)
        }
        Query::ListKeepers(_) => Reply::ListKeepers(state.artifacts.describe_keepers(&state.hosts)),
        Query::ListSyncs(it) => Reply::ListSyncs(artifacts::list_syncs(state, cx, &it.caller)),
        Query::ShowSync(it) => {
            let (syncs, view) = state.syncs();
            Reply::ShowSync(
                syncs.find_visible(view.catalog, &it.caller, &it.name)?.describe(cx, view),
            )
        }
        Query::ListSyncHosts(it) => Reply::ListSyncHosts(
            state
                .syncs
                .find_own(&state.artifacts.catalog, &it.caller, &it.name)?
                .describe_hosts(&state.hosts),
        ),
        Query::ListWorkloads(it) => Reply::ListWorkloads(
            state
                .workloads
                .catalog
                .visible_to(&it.caller)
                .map(|workload| workload.describe_to(&it.caller))
                .collect(),
        ),
        Query::ShowWorkload(it) => Reply::ShowWorkload(
            state.workloads.catalog.find_visible(&it.caller, &it.name)?.describe_to(&it.caller),
        ),
        Query::ListInstances(it) => Reply::ListInstances(
            workloads::own(state, &it.caller, &it.name)?.instances(it.from_index, it.most),
        ),
        Query::ListHostInstances(it) => {
            Reply::ListHostInstances(workloads::on_host(state, cx, &it.caller, &it.host)?)
        }
        Query::ListVersions(it) => {
            Reply::ListVersions(workloads::own(state, &it.caller, &it.name)?.history())
        }
        Query::ExplainWorkload(it) => {
            Reply::ExplainWorkload(workloads::why(state, cx, &it.caller, &it.name)?)
        }
        Query::ListEndpoints(it) => Reply::ListEndpoints(workloads::endpoints(state, it)?),
        Query::ListLogs(it) => {
            Reply::ListLogs(workloads::own(state, &it.caller, &it.name)?.log_sources(it.index))
        }
        Query::ListBatchLogs(it) => Reply::ListBatchLogs(
            workloads::own(state, &it.caller, &it.name)?.batch_logs(it.revision, it.from),
        ),
        Query::ListSecrets(it) => Reply::ListSecrets(
            state
                .access
                .secrets
                .of(it.caller.name())
                .map(|it| describe_secret(state, it))
                .collect(),
        ),
        Query::ListQuotas(it) => Reply::ListQuotas(workloads::quotas(state, &it.caller)),
        Query::SumCapacity(it) => Reply::SumCapacity(workloads::sum_capacity(state, &it.caller)),
        Query::AskForLog(it) => {
            cx.send(
                it.host,
                covey_wire::ToWorkloads::ReadLog { id: it.id, request: it.request }.into(),
            );
            Reply::AskForLog(state.hosts.is_online(it.host))
        }
        Query::SearchHosts(it) => Reply::SearchHosts(hosts::search(
            cx,
            &state.hosts,
            &state.workloads,
            &it.caller,
            &it.search,
        )?),
        Query::NameHosts(it) => {
            Reply::NameHosts(hosts::name_all(cx, &state.hosts, it.set.as_deref())?)
        }
        Query::NameHostsInHistory(it) => Reply::NameHostsInHistory(hosts::name_in_history(
            cx,
            &state.hosts,
            it.caller.as_ref(),
            &it.set,
        )?),
        Query::ListGroups(it) => Reply::ListGroups(hosts::groups(cx, &state.hosts, &it.caller)),
        Query::ShowTopology(_) => Reply::ShowTopology(topology::describe(&state.hosts)),
        Query::CurrentTopology(_) => Reply::CurrentTopology(state.hosts.zones.topology().clone()),
        Query::TraceRoute(it) => {
            Reply::TraceRoute(topology::trace_route(cx, &state.hosts, &it.host, it.id)?)
        }

        Query::FindUser(it) => Reply::FindUser(state.access.users.active(&it.name)?),
        Query::ShowRules(_) => Reply::ShowRules(state.access.rules.get().clone()),
        Query::ShowCa(_) => Reply::ShowCa(ca_status(state)),
        Query::ListAlerts(it) => Reply::ListAlerts(
            state.alerts.visible_to(&it.caller).cloned().map(Into::into).collect(),
        ),
        Query::CountFleet(it) => Reply::CountFleet(fleet::count(state, cx, &it.caller)?),
        Query::ReadMetrics(_) => Reply::ReadMetrics(fleet::metrics(state, cx)),
        Query::TakeUtilization(_) => Reply::TakeUtilization(state.utilization.take()),
    })
}
