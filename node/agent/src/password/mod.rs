//! Checks an OS user's password, where the host's policy asks for one, or Windows does.
//!
//! Each check is made by a process of its own: a PAM module may block, leak or crash, and may expect
//! to have its process to itself.

mod ldap;
mod throttle;

use std::io::{Read, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use covey_access::{Pam, PasswordCheck};
use covey_base::frame;
use covey_spec::SecretString;
use covey_types::format_duration;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use self::throttle::Throttles;
use crate::os::{self, Account};

/// The first argument with which an agent starts this program to check a password.
pub const CHECK_PASSWORD: &str = "check-password";
/// The limit for the wait behind a user's other checks, and again for the check itself.
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);
/// What sshd, too, tells PAM of a peer that has no address. With no origin, PAM takes the job for local.
const UNKNOWN_ORIGIN: &str = "UNKNOWN";

/// Whatever knows the users' passwords.
trait Verifier {
    /// The password is never empty.
    fn verify(&self, user: &str, password: &str) -> Result<(), Rejection>;
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Rejection {
    /// The password is wrong, which counts as a guess.
    Refused(String),
    /// Nothing was learnt about the password.
    Unavailable(String),
}

#[derive(Serialize, Deserialize)]
struct Question {
    check: Option<PasswordCheck>,
    user: String,
    password: SecretString,
    origin: String,
}

#[derive(Clone)]
pub(crate) struct Passwords {
    /// The check that the host's policy asks for.
    check: Option<PasswordCheck>,
    /// The name or IP of the master or relay that jobs come from.
    origin: String,
    throttles: Arc<Throttles>,
}

impl Passwords {
    /// Fails if no password could ever be checked.
    pub(crate) fn new(check: Option<PasswordCheck>, data: &Path) -> anyhow::Result<Self> {
        if let Some(PasswordCheck::Ldap(ldap)) = &check {
            ldap::tls_config(ldap)?;
        }
        Ok(Self { check, origin: UNKNOWN_ORIGIN.into(), throttles: Throttles::new(data).into() })
    }

    /// `address` is the `HOST:PORT` of the control link's other end, if this host has dialled it.
    pub(crate) fn set_origin(&mut self, address: Option<&str>) {
        let host = address.and_then(|it| it.rsplit_once(':')).map(|(host, _port)| host);
        self.origin = host.unwrap_or(UNKNOWN_ORIGIN).trim_matches(['[', ']']).into();
    }

    /// Checks the password of `user`. `None` stands for the agent's own user.
    pub(crate) async fn check(
        self,
        user: Option<String>,
        password: Option<SecretString>,
    ) -> Result<(), PasswordDenial> {
        let find = tokio::task::spawn_blocking(move || Account::find(user.as_deref()));
        let found = find.await.map_err(anyhow::Error::from).flatten();
        let account = found.map_err(|error| PasswordDenial::NoAccount(format!("{error:#}")))?;
        let user = account.name.clone();
        let asker = match self.check {
            Some(_) => "this host's policy",
            None if account.needs_password() => "Windows",
            None => return Ok(()),
        };
        let Some(password) = password.filter(|password| !password.0.is_empty()) else {
            return Err(PasswordDenial::Missing { asker, user });
        };
        let cannot_check =
            |cause: &str| PasswordDenial::CannotCheck { user: user.clone(), cause: cause.into() };
        let throttle = self.throttles.of(account.id());
        let Ok(mut throttle) = timeout(CHECK_TIMEOUT, throttle.lock()).await else {
            return Err(cannot_check("too many checks are waiting"));
        };
        if let Some(wait_ms) = throttle.wait_ms() {
            return Err(PasswordDenial::Throttled { user, wait_ms });
        }
        let question =
            Question { check: self.check, user: user.clone(), password, origin: self.origin };
        // A check that breaks off may still have told the guesser something, so it counts as a guess.
        let denial = match timeout(CHECK_TIMEOUT, ask(question)).await {
            Ok(Ok(Ok(()))) => return Ok(()),
            Ok(Ok(Err(Rejection::Unavailable(cause)))) => return Err(cannot_check(&cause)),
            Ok(Ok(Err(Rejection::Refused(reason)))) => PasswordDenial::Wrong(reason),
            Ok(Err(error)) => cannot_check(&format!("{error:#}")),
            Err(_) => cannot_check("there was no answer within 15s"),
        };
        throttle.note_wrong().await;
        Err(denial)
    }
}

/// Why a job does not get past its password.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PasswordDenial {
    #[error("{0}")]
    NoAccount(String),
    #[error("{asker} needs the password of {user}; give --ask-password or --password-file")]
    Missing { asker: &'static str, user: String },
    #[error("too many wrong passwords for {user}; try again in {}", format_duration(.wait_ms.next_multiple_of(1000)))]
    Throttled { user: String, wait_ms: u64 },
    #[error("cannot check the password of {user}: {cause}")]
    CannotCheck { user: String, cause: String },
    #[error("{0}")]
    Wrong(String),
}

/// Puts the question to a helper process.
async fn ask(question: Question) -> anyhow::Result<Result<(), Rejection>> {
    let mut command = os::own_command(CHECK_PASSWORD);
    let mut helper =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    helper.stdin.take().context("it has no stdin")?.write_all(&frame::encode(&question)).await?;
    let ended = helper.wait_with_output().await?;
    frame::decode(&ended.stdout)
        .ok()
        .with_context(|| format!("the check broke off ({})", ended.status))
}

/// The helper process: checks the password on its stdin, and answers on its stdout.
pub fn check_password() -> anyhow::Result<()> {
    let mut question = Vec::new();
    let mut answer = os::take_stdout()?;
    std::io::stdin().read_to_end(&mut question)?;
    let Question { check, user, password, origin } =
        frame::decode(&question).context("only an agent asks this")?;
    let verifier: &dyn Verifier = match &check {
        Some(PasswordCheck::Pam(pam)) => &RemoteLogin { pam, origin: &origin },
        Some(PasswordCheck::Ldap(ldap)) => ldap,
        None => &Logon,
    };
    Ok(answer.write_all(&frame::encode(&verifier.verify(&user, &password.0)))?)
}

struct RemoteLogin<'a> {
    pam: &'a Pam,
    origin: &'a str,
}

impl Verifier for RemoteLogin<'_> {
    fn verify(&self, user: &str, password: &str) -> Result<(), Rejection> {
        os::pam::verify(&self.pam.service, self.origin, user, password)
    }
}

/// The system's own logon, where it needs a password whatever the policy says.
struct Logon;

impl Verifier for Logon {
    fn verify(&self, user: &str, password: &str) -> Result<(), Rejection> {
        let logon = Account::find(Some(user)).and_then(|it| it.log_on(Some(password)));
        logon.map(drop).map_err(|error| Rejection::Refused(format!("{error:#}")))
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) mod no_pam {
    use super::Rejection;

    pub(crate) fn verify(
        _service: &str,
        _origin: &str,
        _user: &str,
        _password: &str,
    ) -> Result<(), Rejection> {
        Err(Rejection::Unavailable("Covey has PAM only on Linux".into()))
    }
}
