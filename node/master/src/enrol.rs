//! The master's end of a link on which a member asks for its credentials.

use std::net::SocketAddr;
use std::time::Duration;

use covey_base::frame;
use covey_link::{EnrolReply, EnrolRequest, Link, PreAuthLimiter};
use tokio::time::timeout;

use crate::Failure;
use crate::fleet::Mailbox;

const MAX_REQUEST_BYTES: usize = 8192;
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn serve(
    mut link: Link,
    from: SocketAddr,
    mailbox: Mailbox,
    pre_auth: PreAuthLimiter,
) {
    let Some(seat) = pre_auth.enter(from.ip()) else { return };
    let request = seat.hold(frame::read(&mut link.stream, MAX_REQUEST_BYTES));
    let Ok(Ok::<EnrolRequest, _>(request)) = timeout(PEER_TIMEOUT, request).await else { return };
    drop(seat);
    let certified = match link.proves_key_of(&request) {
        true => mailbox.write(move |fleet| fleet.certify(request)).await,
        false => Err(Failure::Invalid("it did not prove that it holds its key".into())),
    };
    let reply: EnrolReply = match certified {
        Ok(enrolled) => Ok(enrolled),
        // With no reply, the host tries again.
        Err(failure @ (Failure::Internal(_) | Failure::Stopping)) => {
            return tracing::error!(%from, "cannot issue a certificate: {failure}");
        }
        Err(failure) => {
            tracing::warn!(%from, "refused a certificate: {failure}");
            let detail = format!("a certificate for {}: {failure}", from.ip().to_canonical());
            let record = move |fleet: &mut crate::fleet::Fleet| {
                fleet.audit_noise("a stranger", "refusal", None, &detail);
                fleet.note_refusal(&from.ip().to_canonical().to_string(), &detail);
            };
            _ = mailbox.tell(record).await;
            Err(failure.to_string())
        }
    };
    _ = timeout(PEER_TIMEOUT, frame::write(&mut link.stream, &reply)).await;
}
