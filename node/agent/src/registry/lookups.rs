//! The registry's questions to the master, which alone knows what a name stands for and whether this host may read it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use covey_wire::{FromStore, ToStore};
use tokio::sync::oneshot;

/// A runtime goes on to its next registry after this.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Lookups {
    send: Arc<dyn Fn(FromStore) + Send + Sync>,
    waiting: Arc<Mutex<HashMap<u64, oneshot::Sender<ToStore>>>>,
}

impl Lookups {
    pub(crate) fn new(send: impl Fn(FromStore) + Send + Sync + 'static) -> Self {
        Self { send: Arc::new(send), waiting: Arc::default() }
    }

    pub(crate) fn handle_answer(&self, request: u64, answer: ToStore) {
        if let Some(asker) = self.lock().remove(&request) {
            _ = asker.send(answer);
        }
    }

    /// `question` gets the request's number. `None` if the master does not answer.
    pub(super) async fn ask(&self, question: impl FnOnce(u64) -> FromStore) -> Option<ToStore> {
        let (request, (sender, answer)) = (covey_base::random_u64(), oneshot::channel());
        self.lock().retain(|_, asker| !asker.is_closed());
        self.lock().insert(request, sender);
        (self.send)(question(request));
        tokio::time::timeout(ANSWER_WITHIN, answer).await.ok()?.ok()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, oneshot::Sender<ToStore>>> {
        self.waiting.lock().expect("no holder panics")
    }
}
