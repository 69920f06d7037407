//! Each account's count of wrong passwords, which outlasts a restart of the agent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use covey_access::LoginThrottle;
use covey_base::disk;
use covey_types::Timestamp;

pub(super) struct Throttles {
    /// The folder has a file for each account, with the time at which its guesses will all have been forgiven.
    folder: PathBuf,
    by_account: Mutex<HashMap<String, Arc<tokio::sync::Mutex<AccountThrottle>>>>,
}

pub(super) struct AccountThrottle {
    path: PathBuf,
    guesses: LoginThrottle,
}

impl Throttles {
    pub(super) fn new(data: &Path) -> Self {
        Self { folder: data.join("guesses"), by_account: Mutex::default() }
    }

    /// One account's checks take turns by this lock, so that guesses made at once all count.
    pub(super) fn of(&self, account_id: String) -> Arc<tokio::sync::Mutex<AccountThrottle>> {
        let mut by_account = self.by_account.lock().expect("no holder panics");
        let load = |id: &String| Arc::new(AccountThrottle::load(self.folder.join(id)).into());
        by_account.entry(account_id).or_insert_with_key(load).clone()
    }
}

impl AccountThrottle {
    fn load(path: PathBuf) -> Self {
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        let forgiven_at = Timestamp::from_ms(text.trim().parse().unwrap_or(0));
        let now = covey_base::now();
        Self {
            path,
            guesses: LoginThrottle::with_penalty(forgiven_at.ms_since(now.wall), now.steady),
        }
    }

    /// How long until another password may be tried, if that is not now.
    pub(super) fn wait_ms(&self) -> Option<u64> {
        self.guesses.wait_ms(covey_base::steady_time())
    }

    pub(super) async fn note_wrong(&mut self) {
        let now = covey_base::now();
        self.guesses.note_wrong(now.steady);
        let forgiven_at = now.wall.plus_ms(self.guesses.penalty_ms(now.steady));
        let path = self.path.clone();
        let save = move || {
            disk::create_private_folder(path.parent().expect("it is in a folder"))?;
            disk::replace(&path, forgiven_at.as_ms().to_string().as_bytes(), 0o600)
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(save).await {
            tracing::warn!("cannot keep the count of wrong passwords: {error:#}");
        }
    }
}
