//! `covey job pending`: all that an approver is asked to approve.

use std::io::Write;

use anyhow::ensure;
use covey_api::{Client, Pending, PendingFile};
use covey_types::{JobId, JobReference};

use crate::common::output::{self, Format};

#[derive(clap::Args)]
pub(crate) struct PendingArgs {
    /// Only this job or change
    id: Option<JobReference>,
    /// Write all the bytes of one of its files to stdout: a script's name or id, or `stdin`
    #[arg(long, value_name = "FILE", requires = "id", conflicts_with = "json")]
    print: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub(super) async fn show(
    client: &Client,
    PendingArgs { id, print, format }: PendingArgs,
) -> anyhow::Result<()> {
    let mut pending = client.pending_approvals().await?;
    if let Some(reference) = id {
        let id = find(client, reference).await?;
        pending.retain(|it| it.id == id);
        ensure!(!pending.is_empty(), "nothing with the id {id} waits for your approval");
    }
    if let Some(name) = print {
        return print_file(client, &pending[0], &name).await;
    }
    pending
        .iter()
        .try_for_each(|it| format.print(it, format_args!("{}{}", describe(it), describe_files(it))))
}

/// Finds a job or a change among those that wait. `last` stands for one only while no other waits, since a new
/// one may come between reading the list and approving.
pub(super) async fn find(client: &Client, reference: JobReference) -> anyhow::Result<JobId> {
    if let Some(id) = reference.whole() {
        return Ok(id);
    }
    let mut pending = client.pending_approvals().await?;
    pending.retain(|it| reference.ids().is_none_or(|ids| ids.contains(&it.id)));
    match &pending[..] {
        [one] => Ok(one.id),
        [] => anyhow::bail!("nothing like {reference} waits for your approval"),
        [one, other, ..] => {
            anyhow::bail!("several wait, such as {} and {}; give the id", one.id, other.id)
        }
    }
}

async fn print_file(client: &Client, pending: &Pending, name: &str) -> anyhow::Result<()> {
    // Ids are searched before names, so that no script can stand in for the input by its name.
    let by_id = pending.files.iter().find(|it| it.file == name);
    let Some(file) = by_id.or_else(|| pending.files.iter().find(|it| it.name == name)) else {
        anyhow::bail!("job {} has no script {name:?}, or no stdin that has ended", pending.id);
    };
    let mut body = client.pending_file(pending.id, &file.file).await?;
    let mut size_bytes = 0;
    while let Some(bytes) = body.next_bytes().await? {
        output::check_stdout(std::io::stdout().write_all(&bytes))?;
        size_bytes += bytes.len() as u64;
    }
    ensure!(
        size_bytes == file.size_bytes,
        "only {size_bytes} of its {} bytes came; try again",
        file.size_bytes
    );
    output::check_stdout(std::io::stdout().flush())
}

/// The request, and the text of a flow. Nothing of either is cut short or left out.
pub(super) fn describe(Pending { id, user, created, hosts, request, .. }: &Pending) -> String {
    let hosts = hosts.as_ref().map_or(String::new(), |set| format!(", on {set}"));
    let mut request = request.clone();
    let flow = request.as_object_mut().and_then(|it| it.remove("flow"));
    let flow = flow.as_ref().and_then(|it| it.as_str()).unwrap_or_default();
    // A flow's lines may end in CR too.
    let flow = quoted(&flow.replace("\r\n", "\n").replace('\r', "\n"));
    format!("{id}, by {user} at {created}{hosts}: {}{flow}", visible(&request.to_string()))
}

fn describe_files(pending: &Pending) -> String {
    let mut lines = String::new();
    for PendingFile { file, name, size_bytes, text, omitted_bytes } in &pending.files {
        let title = if file == PendingFile::STDIN {
            "stdin".into()
        } else {
            format!("script {}", visible(name))
        };
        lines += &format!("\n  {title}, {size_bytes} bytes:{}", quoted(text));
        if *omitted_bytes > 0 {
            lines += &format!(
                "\n  {omitted_bytes} more bytes are NOT SHOWN; to see them all: covey job pending {} --print {}",
                pending.id,
                visible(file)
            );
        }
    }
    if pending.input.as_ref().is_some_and(|input| input.open) {
        lines += "\n  stdin has not ended, so the job cannot be approved yet";
    }
    lines
}

/// Marks each line of a text, so that none can pass for Covey's own.
fn quoted(text: &str) -> String {
    text.split_terminator('\n').map(|line| format!("\n  | {}", visible(line))).collect()
}

/// Escapes whatever a terminal would obey or hide, such as a carriage return or a change of direction.
fn visible(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        match c {
            '\t' | '\\' | '\'' | '"' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_cannot_hide_a_line_from_its_approver() {
        assert_eq!(
            super::quoted("rm x #\r\x1b[Kecho 'é'\n\u{202e}a\\\tb"),
            "\n  | rm x #\\r\\u{1b}[Kecho 'é'\n  | \\u{202e}a\\\tb"
        );
    }
}
