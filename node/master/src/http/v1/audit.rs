//! Routes for the audit log, and for the comparison of hosts' journals with the store.

use axum::Json;
use axum::extract::Query;
use covey_api::{AuditHead, AuditRecord, JournalCheck, JournalCheckRequest, Page};
use covey_master_core::request::{Barrier, NameHosts, NameHostsInHistory};
use covey_types::{JobId, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::context::{Answer, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::responses::Lines;
use crate::store::{AUDIT_HEAD, AuditFilter, Direction, ReadTables, SearchWords};
use crate::workers::JournalAuditor;

const MAX_PAGE: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AuditQuery {
    /// Only the records that come after the one with this number, in the page's order.
    after: Option<u64>,
    /// At most 1,000, which is the default.
    limit: Option<usize>,
    #[serde(default)]
    newest_first: bool,
    /// A user or a host. `host web1` is only the host.
    actor: Option<String>,
    action: Option<String>,
    job: Option<JobId>,
    /// Only the records of jobs on the hosts of this set, of changes to them, and of what they have reported.
    hosts: Option<String>,
    /// Only the records from this Unix time on, in milliseconds.
    since_ms: Option<u64>,
    /// Only the records up to this Unix time, in milliseconds.
    until_ms: Option<u64>,
    /// Only the records that have each of these words in their actor, action, job or detail, in any case.
    search: Option<String>,
}

pub(crate) async fn list(
    context: Shared,
    Query(query): Query<AuditQuery>,
) -> Answer<Page<AuditRecord>> {
    let limit = query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    // The page must have the records of all that was asked before it.
    context.leader.ask(Barrier {}).await?;
    let base = context.store.history()?.audit_base;
    let AuditQuery {
        after,
        newest_first,
        actor,
        action,
        job,
        hosts,
        since_ms,
        until_ms,
        search,
        ..
    } = query;
    let hosts = match hosts {
        Some(set) => Some(context.leader.ask(NameHostsInHistory { caller: None, set }).await?),
        None => None,
    };
    let [since, until] = [since_ms, until_ms].map(|ms| ms.map(Timestamp::from_ms));
    let filter = AuditFilter {
        hosts,
        actor,
        action,
        job,
        since,
        until,
        words: SearchWords::new(search.as_deref()),
    };
    let direction = if newest_first { Direction::Down } else { Direction::Up };
    let found =
        tokio::task::block_in_place(|| filter.search(&context.store, after, direction, limit))?;
    let mut page = Page { items: found.items, next: found.next.map(|number| number.to_string()) };
    // The oldest record that is kept brings the hash that the chain goes on from.
    if let Some(first) = page.items.first_mut()
        && base.records > 0
        && first.number == base.records + 1
    {
        first.previous = Some(base.hash);
    }
    Ok(Json(page))
}

pub(crate) async fn head(context: Shared) -> Answer<AuditHead> {
    context.leader.ask(Barrier {}).await?;
    Ok(Json(context.store.get(AUDIT_HEAD, ())?.unwrap_or_default()))
}

/// Answers with a line for each host.
pub(crate) async fn check_journals(
    context: Shared,
    JsonBody(request): JsonBody<JournalCheckRequest>,
) -> Result<Lines<JournalCheck>, HttpError> {
    let since = match request.since_seconds {
        Some(seconds) => covey_base::wall_time().minus_ms(seconds.saturating_mul(1000)),
        None => Timestamp::default(),
    };
    let hosts = context.leader.ask(NameHosts { set: request.hosts }).await?;
    let auditor = JournalAuditor::new(context.leader.clone(), context.store.clone());
    Ok(Lines::of(auditor.report(hosts, since)))
}
