//! The master's end of an enrolment link.

use std::net::SocketAddr;
use std::time::Duration;

use covey_job::wire::{EnrolReply, EnrolRequest};
use covey_link::{Link, PublicKey, frame};
use tokio::time::timeout;

use crate::fleet::{Failure, Mailbox};

const MAX_REQUEST_BYTES: usize = 2048;
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn serve(mut link: Link, from: SocketAddr, mailbox: Mailbox) {
    let request = timeout(PEER_TIMEOUT, frame::read(&mut link.stream, MAX_REQUEST_BYTES)).await;
    let Ok(Ok::<EnrolRequest, _>(request)) = request else { return };
    let name = request.name.clone();
    let enrolled = match link.is_key_proved(PublicKey(*request.key), &request.proof) {
        true => mailbox.write(move |fleet| fleet.enrol(&request)).await,
        false => Err(Failure::Invalid("it did not prove that it holds its key".into())),
    };
    let reply = match enrolled {
        Ok(reply) => {
            tracing::info!(%from, "enrolled {name}");
            reply
        }
        // With no reply, the host tries again.
        Err(failure @ (Failure::Internal(_) | Failure::Stopping)) => {
            return tracing::error!(%from, "cannot enrol a host: {failure}");
        }
        Err(failure) => {
            tracing::warn!(%from, "refused to enrol a host: {failure}");
            let detail = format!("an enrolment from {}: {failure}", from.ip().to_canonical());
            _ = mailbox
                .tell(move |fleet| fleet.audit_noise("a stranger", "refusal", None, &detail))
                .await;
            EnrolReply::Refused { reason: failure.to_string() }
        }
    };
    _ = timeout(PEER_TIMEOUT, frame::write(&mut link.stream, &reply)).await;
}
