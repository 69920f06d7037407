//! `--dry-run`: what the master would do with a request.

use covey_api::{DryRunStep, Submitted};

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
