//! The master's end of a link on which a host, a master or a user asks for a certificate.

use std::net::SocketAddr;
use std::time::Duration;

use covey_base::frame;
use covey_link::Link;
use covey_master_core::request::{AuditRefusal, Enrol};
use covey_master_core::{ApiError, EnrolClaim};
use covey_pki::{Claim, EnrolReply, EnrolRequest, Enrolled, PublicKey};
use covey_report::ProblemCode;
use covey_types::HostId;
use tokio::time::timeout;

use super::Server;
use crate::credentials;
use crate::leader::Leader;

const MAX_REQUEST_BYTES: usize = 8192;
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn serve(server: &Server, leader: Leader, mut link: Link, from: SocketAddr) {
    let Some(slot) = server.pre_auth.enter(from.ip()) else { return };
    let request = slot.hold(frame::read(&mut link.stream, MAX_REQUEST_BYTES));
    let Ok(Ok::<EnrolRequest, _>(request)) = timeout(PEER_TIMEOUT, request).await else { return };
    drop(slot);
    let certified = if link.proves_key_of(&request) {
        certify(&leader, request, server.node.certificates.lifetime).await
    } else {
        Err(ApiError::invalid("it did not prove that it holds its key"))
    };
    let reply: EnrolReply = match certified {
        Ok(enrolled) => Ok(enrolled),
        // With no reply, the asker tries again.
        Err(error) if matches!(error.code(), ProblemCode::Internal | ProblemCode::Interrupted) => {
            return tracing::error!(%from, "cannot issue a certificate: {error}");
        }
        Err(error) => {
            tracing::warn!(%from, "refused a certificate: {error}");
            let ip = from.ip().to_canonical().to_string();
            let detail = format!("a certificate for {ip}: {error}");
            leader
                .tell(AuditRefusal { actor: "a stranger".into(), source: Some(ip), detail })
                .await;
            Err(error.to_string())
        }
    };
    _ = timeout(PEER_TIMEOUT, frame::write(&mut link.stream, &reply)).await;
}

async fn certify(
    leader: &Leader,
    request: EnrolRequest,
    lifetime: Duration,
) -> Result<Enrolled, ApiError> {
    let EnrolRequest { claim, key, .. } = request;
    let claim = match claim {
        Claim::Token { secret, name, sealing_key } => {
            EnrolClaim::NewHost { token: blake3::hash(&secret), name, sealing_key }
        }
        Claim::Master { secret, name, is_standby, contact } => {
            EnrolClaim::NewMaster { token: blake3::hash(&secret), name, is_standby, contact }
        }
        Claim::Host { number } => EnrolClaim::Host(HostId(number)),
        Claim::User { number } => EnrolClaim::User(number),
    };
    let order = leader.ask(Enrol { claim, key }).await?;
    let credentials =
        credentials::issue(&order, PublicKey(*key), lifetime).map_err(ApiError::internal)?;
    Ok(Enrolled { name: order.name, credentials, secret: order.secret.map(|it| it.0) })
}
