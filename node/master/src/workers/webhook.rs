//! Posts each change of an alert to the webhook, in order, until it is taken.

use std::time::Duration;

use covey_master_core::request::DequeueWebhook;
use tokio::time::sleep;

use crate::leader::Leader;
use crate::store::{Database, ReadTables, WEBHOOK_QUEUE};
use crate::webhook::Webhook;

const POLL_EVERY: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

pub(super) async fn run(webhook: Webhook, leader: Leader, store: Database) {
    let mut backoff = POLL_EVERY;
    loop {
        let Ok(oldest) = store.all(WEBHOOK_QUEUE).next().transpose() else { return };
        let Some(message) = oldest else {
            sleep(POLL_EVERY).await;
            continue;
        };
        let name = format!("{} {}", message.alert.kind, message.alert.subject);
        if message.id.created() + GIVE_UP_AFTER < covey_base::wall_time() {
            tracing::error!(
                "the webhook has not taken the alert {name} within a day, and will not get it"
            );
        } else if let Err(error) = webhook.post(message.id, &message.alert.into()).await {
            tracing::warn!("the webhook has not taken the alert {name}: {error:#}; will try again");
            backoff = (2 * backoff).min(MAX_BACKOFF);
            sleep(backoff).await;
            continue;
        }
        backoff = POLL_EVERY;
        if leader.ask(DequeueWebhook { id: message.id }).await.is_err() {
            return;
        }
    }
}
