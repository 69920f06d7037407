//! Routes for the audit log, and for the comparison of hosts' journals with the store.

use axum::Json;
use axum::extract::Query;
use covey_api::{AuditHead, AuditRecord, JournalCheck, JournalCheckRequest, Page};
use covey_master_core::request::{Barrier, NameHosts};
use covey_types::{JobId, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::http::context::{Answer, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::responses::Lines;
use crate::store::{AUDIT, AUDIT_HEAD, ReadTables};
use crate::workers::JournalAuditor;

const MAX_PAGE: usize = 1000;
/// A page ends after this many records, however few of them are wanted.
const MAX_LOOKED_AT: usize = 20_000;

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
    /// Only the records with this text in their actor or detail.
    search: Option<String>,
}

impl AuditQuery {
    fn wants(&self, record: &AuditRecord) -> bool {
        let name = record.actor.strip_prefix("host ").unwrap_or(&record.actor);
        self.actor.as_ref().is_none_or(|it| *it == record.actor || it == name)
            && self.action.as_ref().is_none_or(|it| *it == record.action)
            && self.job.is_none_or(|it| Some(it) == record.job)
            && self
                .search
                .as_ref()
                .is_none_or(|it| record.actor.contains(it) || record.detail.contains(it))
    }
}

pub(crate) async fn list(
    context: Shared,
    Query(query): Query<AuditQuery>,
) -> Answer<Page<AuditRecord>> {
    let limit = query.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    // The page must have the records of all that was asked before it.
    context.leader.ask(Barrier {}).await?;
    let base = context.store.history()?.audit_base;
    let records: Box<dyn Iterator<Item = _>> = if query.newest_first {
        Box::new(
            context.store.down_from(AUDIT, query.after.map_or(u64::MAX, |it| it.saturating_sub(1))),
        )
    } else {
        // The scan starts past the forgotten rows, whose tombstones it would have to walk.
        Box::new(
            context
                .store
                .up_from(AUDIT, query.after.unwrap_or(0).max(base.records).saturating_add(1)),
        )
    };
    let mut page = Page { items: Vec::new(), next: None };
    for (looked_at, record) in (1..).zip(records) {
        let record = record?;
        let number = record.number;
        if query.wants(&record) {
            page.items.push(record);
        }
        if page.items.len() == limit || looked_at == MAX_LOOKED_AT {
            page.next = Some(number.to_string());
            break;
        }
    }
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
