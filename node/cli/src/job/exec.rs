//! `covey exec`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use covey_api::{Client, JobKind, JobRequest, ScriptName, StoredScript};
use covey_job::{ExecFlags, JobFlags, SelectionFlags};

use super::{Attachment, Launch, ShowFlags, confide, request, stdin};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::note;

#[derive(clap::Args)]
pub(crate) struct ExecArgs {
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    exec: ExecFlags,
    #[command(flatten)]
    show: ShowFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub(crate) async fn exec(flags: &ClientFlags, args: ExecArgs) -> anyhow::Result<Exit> {
    let ExecArgs { selection, exec, show, job } = args;
    let misplaced = exec.words.iter().any(|word| ["-w", "-a", "-g"].contains(&word.as_str()));
    ensure!(
        !misplaced || selection != SelectionFlags::default(),
        "no hosts were chosen; exec's options must come before the command"
    );
    let is_own = |word: &&String| {
        let flags = [
            "--dry-run",
            "--profile",
            "--secret",
            "--password-file",
            "--ask-password",
            "--allow-dangerous",
        ];
        flags.contains(&word.split('=').next().unwrap_or_default())
    };
    if let Some(flag) =
        exec.words.iter().find(is_own).filter(|_| !std::env::args_os().any(|it| it == "--"))
    {
        note(format_args!(
            "covey: warning: {} comes after the command's first word, and so goes to the hosts; put covey's own \
             options first, and -- before the command",
            flag.split('=').next().unwrap_or_default()
        ));
    }
    let piped = !exec.no_stdin && !job.detach && stdin::is_piped() && !confide::uses_stdin(&job);
    let mut request = JobRequest {
        cwd: exec.cwd,
        env: exec.env.into_iter().collect(),
        ok_codes: Some(exec.ok_codes).filter(|codes| !codes.is_empty()),
        stdin: piped,
        cpus: exec.cpus,
        memory_bytes: exec.memory,
        priority: exec.priority,
        allow_dangerous: exec.allow_dangerous,
        ..request(JobKind::Exec, selection)?
    };
    // JSON has no way to carry these.
    ensure!(exec.cpus.is_none_or(f64::is_finite), "--cpus must be a number");
    let client = flags.client()?;
    match exec.script {
        Some(path) => request.script = Some(upload(&client, &path, exec.words).await?),
        None if exec.argv => request.argv = Some(exec.words),
        None => {
            if let Some(word) = loses_quotes(&exec.words) {
                note(format_args!(
                    "covey: warning: the words are joined with spaces for the host's shell, so the \
                     quotes around {word:?} are dropped; quote the whole command, or use --argv"
                ));
            }
            request.command = Some(exec.words.join(" "));
        }
    }
    let attachment = if piped { Attachment::Stdin } else { Attachment::None };
    Launch { client, request, attachment, show }.run(flags, &job).await
}

async fn upload(client: &Client, path: &Path, args: Vec<String>) -> anyhow::Result<ScriptName> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(StoredScript::MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the script {}", path.display()))?;
    ensure!(bytes.len() as u64 <= StoredScript::MAX_BYTES, StoredScript::TOO_LARGE);
    let stored: StoredScript = client.upload("/v1/scripts", bytes.into()).await?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    Ok(ScriptName { id: stored.id, name, args })
}

/// A word that only quotes kept whole. One that is all operator, like `'|'`, is meant for the host.
fn loses_quotes(words: &[String]) -> Option<&String> {
    let is_operator = |c: char| ";|&".contains(c);
    let splits = |word: &&String| {
        let inside = word.trim_matches(is_operator);
        word.is_empty()
            || word.contains(char::is_whitespace)
            || (inside.contains(is_operator) && !inside.contains(">&"))
    };
    words.iter().find(splits).filter(|_| words.len() > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_word_that_the_hosts_shell_would_split_is_warned_of() {
        let warned = |words: &[&str]| {
            loses_quotes(&Vec::from_iter(words.iter().map(|&it| it.into()))).cloned()
        };
        for word in ["a b", "", "a|b", "a\nb"] {
            assert_eq!(warned(&["grep", word, "file"]).as_deref(), Some(word));
        }
        assert_eq!(warned(&["grep 'a b' file"]), None);
        assert_eq!(
            warned(&["ls", "*.log;", "echo", "$HOME", "2>&1", "|", "wc", "&&", "true"]),
            None
        );
    }
}
