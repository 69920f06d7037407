//! Every route that needs credentials, and who may use it.

use std::sync::Arc;

use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, MethodRouter, on};
use covey_job::Ability::{Admin, Audit, Exec};

use super::gate::Needs::{self, Right, TheJob, User};
use super::{Context, access, cluster, events, hosts, jobs, schedules, seals, topology, uploads};

pub(super) struct Route {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) needs: Needs,
    pub(super) handler: MethodRouter<Arc<Context>>,
}

/// A route for any `User` narrows what it shows or does to that user's rights.
pub(super) fn all() -> Vec<Route> {
    let (get, post, delete) = (&Method::GET, &Method::POST, &Method::DELETE);
    vec![
        route(get, "/v1/status", User, hosts::status),
        route(post, "/v1/tokens", Right(Admin), hosts::create_token),
        route(get, "/v1/hosts", User, hosts::list),
        route(post, "/v1/hosts/search", User, hosts::search),
        route(post, "/v1/hosts/labels", Right(Admin), hosts::label),
        route(post, "/v1/hosts/revoke", Right(Admin), hosts::revoke),
        route(get, "/v1/groups", User, hosts::groups),
        route(post, "/v1/groups", Right(Admin), hosts::set_group),
        route(delete, "/v1/groups/{name}", Right(Admin), hosts::remove_group),
        route(get, "/v1/topology", Right(Admin), topology::show),
        route(post, "/v1/topology", Right(Admin), topology::apply),
        route(get, "/v1/topology/route/{host}", Right(Admin), topology::route),
        route(get, "/v1/jobs", User, jobs::list),
        route(post, "/v1/jobs", User, jobs::submit),
        route(get, "/v1/jobs/{id}", TheJob, jobs::show),
        route(get, "/v1/jobs/{id}/events", TheJob, events::get),
        route(post, "/v1/jobs/{id}/events", TheJob, events::post),
        route(post, "/v1/jobs/{id}/input", TheJob, uploads::input),
        route(get, "/v1/jobs/{id}/seals", TheJob, seals::recipients),
        route(post, "/v1/jobs/{id}/seals", TheJob, seals::deliver),
        route(post, "/v1/jobs/{id}/continue", TheJob, jobs::go_on),
        route(post, "/v1/jobs/{id}/cancel", TheJob, jobs::cancel),
        route(post, "/v1/jobs/{id}/hold", TheJob, jobs::hold),
        route(get, "/v1/jobs/{id}/end", TheJob, events::orders),
        route(post, "/v1/jobs/{id}/end", TheJob, jobs::hear_end),
        route(post, "/v1/jobs/{id}/approve", User, access::approve),
        route(post, "/v1/jobs/{id}/reject", User, access::reject),
        route(get, "/v1/approvals", User, access::pending),
        route(post, "/v1/scripts", Right(Exec), uploads::script),
        route(get, "/v1/schedules", User, schedules::list),
        route(post, "/v1/schedules", User, schedules::add),
        route(get, "/v1/schedules/{name}", User, schedules::show),
        route(delete, "/v1/schedules/{name}", User, schedules::remove),
        route(post, "/v1/schedules/{name}/run", User, schedules::run),
        route(post, "/v1/schedules/{name}/pause", User, schedules::pause),
        route(post, "/v1/schedules/{name}/resume", User, schedules::resume),
        route(get, "/v1/alerts", User, schedules::alerts),
        route(get, "/v1/users", User, access::users),
        route(post, "/v1/users", Right(Admin), access::add_user),
        route(post, "/v1/users/{name}/grant", Right(Admin), access::grant),
        route(post, "/v1/users/{name}/revoke", Right(Admin), access::revoke),
        route(post, "/v1/users/{name}/tokens", User, access::create_bearer),
        route(get, "/v1/rules", User, access::rules),
        route(post, "/v1/rules", Right(Admin), access::set_rules),
        route(get, "/v1/cluster", Right(Admin), cluster::list),
        route(delete, "/v1/cluster/{name}", Right(Admin), cluster::remove),
        route(get, "/v1/backup", Right(Admin), cluster::backup),
        route(get, "/v1/ca", Right(Admin), access::ca),
        route(post, "/v1/ca/rotate", Right(Admin), access::rotate_ca),
        route(post, "/v1/ca/retire", Right(Admin), access::retire_ca),
        route(get, "/v1/audit", Right(Audit), access::audit),
        route(get, "/v1/audit/head", Right(Audit), access::audit_head),
        route(post, "/v1/audit/reconcile", Right(Audit), events::reconcile),
    ]
}

fn route<T: 'static>(
    method: &Method,
    path: &'static str,
    needs: Needs,
    handler: impl Handler<T, Arc<Context>>,
) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("the method is a standard one");
    Route { method: method.clone(), path, needs, handler: on(filter, handler) }
}
