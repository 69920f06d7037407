//! Routes for the fleet's certificate authority.

use axum::{Extension, Json};
use covey_api::{CaState, RetireRequest};
use covey_master_core::CaStatus;
use covey_master_core::request::{RetireCa, RotateCa, ShowCa};
use covey_pki::Authority;

use crate::credentials::{load_authority, to_record};
use crate::http::context::{Answer, Authenticated, Context, Shared};
use crate::http::json_body::JsonBody;
use crate::raft::membership;

pub(crate) async fn show(context: Shared) -> Answer<CaState> {
    describe(&context, context.leader.ask(ShowCa {}).await?)
}

pub(crate) async fn rotate(context: Shared, Extension(caller): Authenticated) -> Answer<CaState> {
    let mut authority = load_authority(&context.store.cluster_meta()?.authority)?;
    // The core refuses a second rotation, and says why.
    if !authority.is_rotating() {
        authority.rotate(covey_base::wall_time())?;
    }
    let next = to_record(&authority)?;
    let request = RotateCa {
        caller,
        next,
        fingerprint: fingerprint(&authority),
        secret: covey_base::random(),
    };
    describe(&context, context.leader.ask(request).await?)
}

pub(crate) async fn retire(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(RetireRequest { force }): JsonBody<RetireRequest>,
) -> Answer<CaState> {
    let lagging_master = membership::find_lagging(&context.node.replica).await?;
    let fingerprint = fingerprint(&load_authority(&context.store.cluster_meta()?.authority)?);
    describe(
        &context,
        context.leader.ask(RetireCa { caller, force, fingerprint, lagging_master }).await?,
    )
}

fn describe(context: &Context, status: CaStatus) -> Answer<CaState> {
    let authority = load_authority(&status.authority)?;
    Ok(Json(CaState {
        fingerprint: fingerprint(&authority),
        rotating: authority.is_rotating(),
        behind: status.behind,
        certificate_lifetime_seconds: context.node.certificates.lifetime.as_secs(),
        pem: authority.trusted(),
    }))
}

fn fingerprint(authority: &Authority) -> String {
    authority.certificate().fingerprint().to_string()
}
