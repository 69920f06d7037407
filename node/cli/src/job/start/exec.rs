//! `covey exec`: runs a command or a script on hosts.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use covey_api::StoredScript;
use covey_args::{ExecArgs, SelectionFlags, warn_of_quotes};
use covey_spec::JobRequest;

use super::interactive::is_interactive;
use crate::common::connect::ClientFlags;
use crate::common::output::{note, quote};
use crate::common::selection;
use crate::exit::Exit;
use crate::job::attached::secrets;
use crate::job::launch::{Attachment, Launch};
use crate::os;

/// Flags of covey's own, which it would be dangerous to send to the hosts by mistake.
const SAFETY_FLAGS: [&str; 6] = [
    "--dry-run",
    "--profile",
    "--secret",
    "--password-file",
    "--ask-password",
    "--allow-dangerous",
];

pub(crate) async fn exec(flags: &ClientFlags, args: ExecArgs) -> anyhow::Result<Exit> {
    let mut request = args.request()?;
    let ExecArgs { selection, exec, show, job } = args;
    check_misplaced_flags(&exec.words, &selection)?;
    let is_stdin_taken = secrets::are_read_from_stdin(&job) || selection::reads_stdin(&selection);
    let is_piped = !exec.no_stdin && os::is_stdin_piped() && !is_stdin_taken;
    if !exec.no_stdin
        && exec.script.is_none()
        && std::io::stdin().is_terminal()
        && is_interactive(&exec.words)
    {
        let host = if let [set] = &selection.sets[..] { quote(set) } else { "HOST".into() };
        note(format_args!(
            "covey: `exec` gives a command no terminal and no keys; for those, use: covey shell {host} -- {}",
            exec.words.join(" ")
        ));
    }
    // A detached job is sent no input. Its tasks must not take that for an empty one, unless it is.
    request.stdin = is_piped && !(job.detach && os::is_stdin_empty());
    let selection = selection::from_flags(selection)?;
    let client = flags.client()?;
    if let (Some(script), Some(path)) = (&mut request.script, &exec.script) {
        script.id = client.upload_script(read_script(path)?.into()).await?.id;
    }
    if request.command.is_some()
        && let Some(warning) = warn_of_quotes(&exec.words)
    {
        note(format_args!("covey: warning: {warning}"));
    }
    let attachment = if request.stdin { Attachment::Stdin } else { Attachment::None };
    let request = JobRequest::new(request).with_selection(selection);
    Launch::new(client, request, attachment).shown_as(show).run(flags, &job).await
}

/// Looks among the command's words for flags that were probably meant for covey.
fn check_misplaced_flags(words: &[String], selection: &SelectionFlags) -> anyhow::Result<()> {
    let chooses_hosts = words.iter().any(|word| ["-w", "-a", "-g"].contains(&word.as_str()));
    ensure!(
        !chooses_hosts || *selection != SelectionFlags::default(),
        "no hosts were chosen; exec's options must come before the command"
    );
    let has_separator = std::env::args_os().any(|argument| argument == "--");
    let mut flags = words.iter().filter_map(|word| word.split('=').next());
    if !has_separator && let Some(flag) = flags.find(|flag| SAFETY_FLAGS.contains(flag)) {
        note(format_args!(
            "covey: warning: {flag} comes after the command's first word, and so goes to the hosts; put covey's own \
             options first, and -- before the command"
        ));
    }
    Ok(())
}

pub(super) fn read_script(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(StoredScript::MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the script {}", path.display()))?;
    ensure!(bytes.len() as u64 <= StoredScript::MAX_BYTES, StoredScript::TOO_LARGE);
    Ok(bytes)
}
