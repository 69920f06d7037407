//! Each account's count of wrong passwords, which outlasts a restart of the agent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use covey_access::LoginThrottle;
use covey_base::{disk, steady_ms, unix_ms};

pub(super) struct Throttles {
    /// Has a file for each account, with the time at which its guesses will all have been forgiven.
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
        let owed_ms = text.trim().parse::<u64>().unwrap_or(0).saturating_sub(unix_ms());
        Self { path, guesses: LoginThrottle::owing(owed_ms, steady_ms()) }
    }

    /// How long until another password may be tried, if that is not now.
    pub(super) fn wait_ms(&self) -> Option<u64> {
        self.guesses.wait_ms(steady_ms())
    }

    pub(super) async fn note_wrong(&mut self) {
        self.guesses.note_wrong(steady_ms());
        let (path, forgiven_at) =
            (self.path.clone(), unix_ms() + self.guesses.owed_ms(steady_ms()));
        let save = move || {
            let saved = disk::create_private_folder(path.parent().expect("it is in a folder"))
                .and_then(|()| disk::replace(&path, forgiven_at.to_string().as_bytes(), 0o600));
            if let Err(error) = saved {
                tracing::warn!("cannot keep the count of wrong passwords: {error:#}");
            }
        };
        _ = tokio::task::spawn_blocking(save).await;
    }
}
