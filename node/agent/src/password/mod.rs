//! Checks an OS user's password, for a host whose policy asks for one.
//!
//! Each check is made by a process of its own: a PAM module may block, leak or crash, and may expect
//! to have its process to itself.

mod ldap;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use covey_dispatch::{Guesses, Pam, PasswordCheck};
use covey_job::{Hidden, format_duration};
use covey_link::{frame, steady_ms};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::os::{self, Account};

/// The first argument with which an agent starts this program to check a password.
pub const CHECK_PASSWORD: &str = "check-password";
/// For the wait behind that user's other checks, and again for the check itself.
const PATIENCE: Duration = Duration::from_secs(15);

/// Whatever knows the users' passwords.
trait Verifier {
    /// The password is never empty.
    fn verify(&self, user: &str, password: &str) -> Result<(), Rejection>;
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Rejection {
    /// It counts as a guess.
    Refused(String),
    /// The password was never looked at.
    Unavailable(String),
}

#[derive(Serialize, Deserialize)]
struct Question(PasswordCheck, String, Hidden);

#[derive(Clone)]
pub(crate) struct Passwords {
    check: PasswordCheck,
    /// By uid. One user's checks take turns, so that guesses made at once all count.
    guesses: Arc<Mutex<HashMap<u32, Arc<tokio::sync::Mutex<Guesses>>>>>,
}

impl Passwords {
    /// Fails if no password could ever be checked.
    pub(crate) fn new(check: PasswordCheck) -> anyhow::Result<Self> {
        if let PasswordCheck::Ldap(ldap) = &check {
            ldap::tls_config(ldap)?;
        }
        Ok(Self { check, guesses: Arc::default() })
    }

    /// With no name, it is the agent's own user. The error is the cause of the denial.
    pub(crate) async fn check(
        self,
        user: Option<String>,
        password: Option<Hidden>,
    ) -> Result<(), String> {
        let find = tokio::task::spawn_blocking(move || Account::find(user.as_deref()));
        let account = find.await.map_err(|it| it.to_string())?.map_err(|it| format!("{it:#}"))?;
        let name = &account.name;
        let password = password.filter(|it| !it.0.is_empty()).ok_or_else(|| {
            format!("this host's policy needs the password of {name}; give --ask-password or --password-file")
        })?;
        let cannot = |cause: &str| format!("cannot check the password of {name}: {cause}");
        let turn = self
            .guesses
            .lock()
            .expect("no holder panics")
            .entry(account.number())
            .or_default()
            .clone();
        let mut guesses = timeout(PATIENCE, turn.lock())
            .await
            .map_err(|_| cannot("too many checks are waiting"))?;
        if let Some(wait_ms) = guesses.wait_ms(steady_ms()) {
            let wait = format_duration(wait_ms.next_multiple_of(1000));
            return Err(format!("too many wrong passwords for {name}; try again in {wait}"));
        }
        let refusal =
            match timeout(PATIENCE, ask(Question(self.check, name.clone(), password))).await {
                Ok(Ok(Ok(()))) => return Ok(()),
                Ok(Ok(Err(Rejection::Unavailable(cause)))) => return Err(cannot(&cause)),
                Ok(Ok(Err(Rejection::Refused(reason)))) => reason,
                Ok(Err(error)) => cannot(&format!("{error:#}")),
                Err(_) => cannot("there was no answer within 15s"),
            };
        guesses.note_wrong(steady_ms());
        Err(refusal)
    }
}

async fn ask(question: Question) -> anyhow::Result<Result<(), Rejection>> {
    let mut helper = os::start_helper(CHECK_PASSWORD)?;
    helper.stdin.take().context("it has no stdin")?.write_all(&frame::encode(&question)).await?;
    let ended = helper.wait_with_output().await?;
    frame::decode(&ended.stdout)
        .ok()
        .with_context(|| format!("the check broke off ({})", ended.status))
}

/// Answers the question on stdin.
pub fn check_password() -> anyhow::Result<()> {
    let (mut question, mut answer) = (Vec::new(), os::take_stdout()?);
    std::io::stdin().read_to_end(&mut question)?;
    let Question(check, user, password) =
        frame::decode(&question).context("only an agent asks this")?;
    let verifier: &dyn Verifier = match &check {
        PasswordCheck::Pam(pam) => pam,
        PasswordCheck::Ldap(ldap) => ldap,
    };
    Ok(answer.write_all(&frame::encode(&verifier.verify(&user, &password.0)))?)
}

impl Verifier for Pam {
    fn verify(&self, user: &str, password: &str) -> Result<(), Rejection> {
        let login = os::PamLogin::start(&self.service, user, password);
        let login = login.map_err(|error| Rejection::Unavailable(format!("{error:#}")))?;
        let refused = |what| {
            move |cause| Rejection::Refused(format!("PAM refuses the {what} of {user}: {cause}"))
        };
        login.authenticate().map_err(refused("password"))?;
        login.check_account().map_err(refused("account"))
    }
}
