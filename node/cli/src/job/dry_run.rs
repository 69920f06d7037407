//! `--dry-run`: what the master would do with a request, and which files a push would send.

use covey_api::{DryRunStep, Submitted};
use covey_chunking::{Kind, Manifest};
use covey_report::plain_text;
use indicatif::DecimalBytes;

use crate::common::output::{Format, host_count};

/// Prints the hosts that the job would run on and, for a flow, each of its steps.
pub(super) fn print_answer(mut answer: Submitted, format: Format) -> anyhow::Result<()> {
    let steps = std::mem::take(&mut answer.steps);
    let hosts = host_count(answer.hosts as usize);
    let set = answer.set.as_deref().unwrap_or_default();
    format.print(&answer, format_args!("would run on {hosts}: {set}"))?;
    steps.iter().try_for_each(|step| format.print(step, describe_step(step)))
}

fn describe_step(
    DryRunStep { step, line, depth, text, set, hosts_come_later }: &DryRunStep,
) -> String {
    // A step with no label is named by its line, and an `else` by its `if`.
    let has_label = !step.starts_with(|c: char| c.is_ascii_digit()) && !text.starts_with("else");
    let label = if has_label { format!("{step}: ") } else { String::new() };
    let hosts = match set {
        Some(set) => format!("  -> {set}"),
        None if *hosts_come_later => "  -> hosts that are known when it runs".into(),
        None => String::new(),
    };
    let indent = "  ".repeat(*depth as usize);
    let text = if text.is_empty() { "{ … }" } else { text };
    format!("{line:>4}  {indent}{label}{text}{hosts}")
}

/// Prints what a push would do with each entry of a folder.
pub(super) fn print_files(manifest: &Manifest, format: Format) -> anyhow::Result<()> {
    for id in manifest.ids().skip(1) {
        let path = String::from_utf8_lossy(&manifest.path(id)).into_owned();
        let (kind, verb, remark) = match manifest.entry(id).kind {
            Kind::Folder { .. } => ("folder", "send", "/".into()),
            Kind::File { size_bytes } => {
                ("file", "send", format!(" ({})", DecimalBytes(size_bytes)))
            }
            Kind::Symlink { .. } => ("symlink", "send", " (a symlink)".into()),
            Kind::HardLink { .. } => ("hard_link", "send", " (a hard link)".into()),
            Kind::Special(_) => ("special", "send", " (a socket, device or FIFO)".into()),
            Kind::Skipped(_) => ("skipped", "skip", ": it is a socket, device or FIFO".into()),
        };
        let entry =
            serde_json::json!({"path": path, "kind": kind, "size_bytes": manifest.size(id)});
        format.print(&entry, format_args!("would {verb} {}{remark}", plain_text(&path)))?;
    }
    Ok(())
}
