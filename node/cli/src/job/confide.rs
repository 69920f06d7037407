//! Reads a job's password and secrets, and seals them for its hosts. No error quotes one.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use covey_api::{Client, ClientError, JobRequest, Recipients};
use covey_args::JobFlags;
use covey_spec::{JobSecrets, SecretString};
use covey_types::JobId;

use super::follow::RETRY_EVERY;
use crate::prompt;

/// Also names them in the request. A retry's must be given again, since the master has kept none.
pub(super) async fn gather(
    flags: &JobFlags,
    request: &mut JobRequest,
) -> anyhow::Result<JobSecrets> {
    let mut secrets = JobSecrets::default();
    for word in &flags.secret {
        let (name, path) = split(word)
            .context("write --secret NAME=@FILE; a value there would show in process listings")?;
        let value =
            read(path).with_context(|| format!("cannot read the secret in {}", path.display()))?;
        ensure!(
            secrets.secrets.insert(name.into(), value).is_none(),
            "two secrets have the same name"
        );
    }
    if let Some(path) = &flags.password_file {
        let password = read(path)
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
        secrets.password = Some(SecretString(prompt::hidden(&format!("Password{whose}: ")).await?));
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

/// Stdin is the source of one of them, and so must not also go to the hosts as it is.
pub(super) fn uses_stdin(flags: &JobFlags) -> bool {
    let mut paths = flags
        .secret
        .iter()
        .filter_map(|word| Some(split(word)?.1))
        .chain(flags.password_file.as_deref());
    paths.any(crate::os::is_stdin)
}

pub(super) async fn deliver(
    client: &Client,
    id: JobId,
    secrets: &JobSecrets,
    patience: Duration,
) -> Result<(), ClientError> {
    let (path, mut batch, mut answered) = (format!("/v1/jobs/{id}/seals"), None, Instant::now());
    loop {
        let next: Result<Recipients, _> = match &batch {
            Some(batch) => client.post(&path, batch).await,
            None => client.get(&path).await,
        };
        match next.map(|recipients| covey_api::seal_secrets(secrets, &recipients)) {
            Ok(None) => return Ok(()),
            Ok(next) => (batch, answered) = (next, Instant::now()),
            Err(error) if error.is_retryable() && answered.elapsed() < patience => {
                tokio::time::sleep(RETRY_EVERY).await
            }
            Err(error) => return Err(error),
        }
    }
}

fn split(word: &str) -> Option<(&str, &Path)> {
    let (name, rest) = word.split_once('=')?;
    Some((name, Path::new(rest.strip_prefix('@')?)))
}

/// Without a byte order mark, or the line ending that an editor or `echo` adds.
fn read(path: &Path) -> anyhow::Result<SecretString> {
    let (mut bytes, most) = (Vec::new(), 4 * JobSecrets::MAX_BYTES);
    ensure!(path != "-", "for stdin, write /dev/stdin");
    File::open(path)?.take(most as u64).read_to_end(&mut bytes)?;
    ensure!(bytes.len() < most, "it is over 32 KiB; push it as a file");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not text; encode it, as with base64");
    Ok(SecretString(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).into()))
}
