//! Ends a long request when its token expires or its user changes. The client then asks again.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use covey_base::wall_time;
use covey_master_core::Directory;
use covey_types::Timestamp;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use crate::store::UserRecord;

pub(super) const LAPSED: &str = "the user has changed, or the token expired, during the request";

/// The grounds on which a request was let in.
#[derive(Clone)]
pub(super) struct Admission {
    pub(super) directory: watch::Receiver<Arc<Directory>>,
    pub(super) user: Arc<UserRecord>,
    /// The hash of a bearer token that must stay valid.
    pub(super) token: Option<blake3::Hash>,
    pub(super) expires_at: Option<Timestamp>,
}

impl Admission {
    pub(super) fn has_lapsed(&self) -> bool {
        !self.holds_in(&self.directory.borrow())
    }

    /// Breaks the body off with an error when the admission lapses, so that no part passes for the whole.
    pub(super) fn limit(self, body: Body) -> Body {
        let at_end = self.clone();
        let lapse = async move {
            let left_ms = self.expires_at.map_or(u64::MAX, |at| at.ms_since(wall_time()) + 1);
            let mut directory = self.directory.clone();
            let revoked = directory.wait_for(|it| !self.holds_in(it));
            _ = tokio::time::timeout(Duration::from_millis(left_ms), revoked).await;
        };
        let error =
            stream::once(async move { at_end.has_lapsed().then(|| Err(axum::Error::new(LAPSED))) });
        Body::from_stream(
            body.into_data_stream().take_until(lapse).chain(error.filter_map(std::future::ready)),
        )
    }

    fn holds_in(&self, directory: &Directory) -> bool {
        directory.users.get(&self.user.id).is_some_and(|it| Arc::ptr_eq(it, &self.user))
            && self.token.is_none_or(|it| directory.bearers.contains_key(it.as_bytes()))
            && self.expires_at.is_none_or(|at| wall_time() < at)
    }
}
