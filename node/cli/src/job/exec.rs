//! `covey exec`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use covey_api::{Client, StoredScript};
use covey_args::{ExecArgs, SelectionFlags, warn_of_quotes};
use covey_spec::JobRequest;

use super::{Attachment, Launch, confide};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::note;

pub(crate) async fn exec(flags: &ClientFlags, args: ExecArgs) -> anyhow::Result<Exit> {
    let mut request = args.request()?;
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
    let is_piped = !exec.no_stdin && crate::os::is_stdin_piped() && !confide::uses_stdin(&job);
    // A detached job is sent no input. Its tasks must not take that for an empty one, unless it is.
    let piped = is_piped && !(job.detach && crate::os::is_stdin_empty());
    request.stdin = piped;
    let selection = crate::selection::from_flags(selection)?;
    let client = flags.client()?;
    if let Some((script, path)) = request.script.as_mut().zip(exec.script) {
        script.id = upload(&client, read_script(&path)?).await?;
    }
    if let Some(warning) = request.command.as_ref().and_then(|_| warn_of_quotes(&exec.words)) {
        note(format_args!("covey: warning: {warning}"));
    }
    let request = JobRequest::new(request).with_selection(selection);
    let attachment = if piped { Attachment::Stdin } else { Attachment::None };
    Launch { client, request, attachment, show }.run(flags, &job).await
}

pub(super) fn read_script(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(StoredScript::MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the script {}", path.display()))?;
    ensure!(bytes.len() as u64 <= StoredScript::MAX_BYTES, StoredScript::TOO_LARGE);
    Ok(bytes)
}

/// Gives its id.
pub(super) async fn upload(client: &Client, script: Vec<u8>) -> anyhow::Result<String> {
    Ok(client.upload::<StoredScript>("/v1/scripts", script.into()).await?.id)
}
