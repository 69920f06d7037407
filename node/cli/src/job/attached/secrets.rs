//! Reads a job's password and secrets, and seals them for its hosts. No error quotes one.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{Client, ClientError, JobRequest};
use covey_args::JobFlags;
use covey_spec::{JobSecrets, SecretString};
use covey_types::JobId;

use super::RETRY_EVERY;
use crate::common::{prompt, read_secret};

/// Reads the password and the secrets that the flags name, and puts their names in the request.
/// A retry must be given them again, since the master has kept none.
pub(in crate::job) async fn read(
    flags: &JobFlags,
    request: &mut JobRequest,
) -> anyhow::Result<JobSecrets> {
    let mut secrets = JobSecrets::default();
    let stored = request.as_exec().map(|it| &it.stored_secrets);
    ensure!(
        flags.stored_secrets().all(|name| stored.is_some_and(|it| it.contains(name))),
        "only an `exec`, or such a step of a flow, takes a stored secret by --secret NAME"
    );
    for word in flags.sealed_secrets() {
        let (name, path) = split(word)
            .context("write --secret NAME=@FILE; a value there would show in process listings")?;
        let value = read_secret(path)
            .with_context(|| format!("cannot read the secret in {}", path.display()))?;
        ensure!(
            secrets.secrets.insert(name.into(), value).is_none(),
            "two secrets have the same name"
        );
    }
    if let Some(path) = &flags.password_file {
        let password = read_secret(path)
            .with_context(|| format!("cannot read the password in {}", path.display()))?;
        ensure!(
            !password.0.contains('\n'),
            "the password in {} has more than one line",
            path.display()
        );
        secrets.password = Some(password);
    } else if flags.ask_password {
        let whose =
            request.options.run_as.as_ref().map_or(String::new(), |user| format!(" for {user}"));
        secrets.password =
            Some(SecretString(prompt::ask_password(&format!("Password{whose}: ")).await?));
    }
    secrets.check()?;
    let earlier = std::mem::replace(&mut request.sealed, secrets.summary()).unwrap_or_default();
    ensure!(
        !earlier.password || secrets.password.is_some(),
        "the job had a password; give --ask-password or --password-file again"
    );
    match earlier.secrets.iter().find(|name| !secrets.secrets.contains_key(*name)) {
        Some(name) => anyhow::bail!("the job had a secret; give --secret {name}=@FILE again"),
        None => Ok(secrets),
    }
}

/// Whether a secret or the password is read from stdin, which must then not also go to the hosts as it is.
pub(in crate::job) fn are_read_from_stdin(flags: &JobFlags) -> bool {
    let secret_files = flags.secret.iter().filter_map(|word| Some(split(word)?.1));
    secret_files.chain(flags.password_file.as_deref()).any(crate::os::is_stdin)
}

/// Seals the secrets for each of the job's hosts, a batch at a time, until the master lists no more.
pub(in crate::job) async fn seal_for_hosts(
    client: &Client,
    id: JobId,
    secrets: &JobSecrets,
    reconnect_for: Duration,
) -> Result<(), ClientError> {
    let mut batch = None;
    let mut answered_at = Instant::now();
    loop {
        let answer = match &batch {
            Some(batch) => client.send_seals(id, batch).await,
            None => client.seal_recipients(id).await,
        };
        match answer {
            Ok(recipients) => {
                batch = covey_api::seal_secrets(secrets, &recipients);
                if batch.is_none() {
                    return Ok(());
                }
                answered_at = Instant::now();
            }
            Err(error) if error.is_retryable() && answered_at.elapsed() < reconnect_for => {
                tokio::time::sleep(RETRY_EVERY).await;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Splits `NAME=@FILE`.
fn split(word: &str) -> Option<(&str, &Path)> {
    let (name, rest) = word.split_once('=')?;
    Some((name, Path::new(rest.strip_prefix('@')?)))
}
