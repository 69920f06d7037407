//! `covey rules`: what needs a second person, and which commands are dangerous.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_api::Rules;

use crate::common::connect::ClientFlags;
use crate::common::output::Format;
use crate::common::read_text;

#[derive(clap::Subcommand)]
pub(crate) enum RulesCommand {
    /// Put a file of rules in force, in place of the old ones
    #[command(after_help = "Example:\n  covey rules apply rules.toml")]
    Apply {
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Print the rules that are in force
    #[command(after_help = "Example:\n  covey rules show > rules.toml")]
    Show(Format),
}

pub(crate) async fn rules(flags: &ClientFlags, command: RulesCommand) -> anyhow::Result<()> {
    let (rules, format) = match command {
        RulesCommand::Show(format) => (flags.client()?.rules().await?, format),
        RulesCommand::Apply { file, format } => {
            let rules =
                read_rules(&file).with_context(|| format!("cannot use {}", file.display()))?;
            (flags.client()?.set_rules(&rules).await?, format)
        }
    };
    format.print(&rules, toml::to_string(&rules)?.trim_end())
}

fn read_rules(path: &Path) -> anyhow::Result<Rules> {
    let text = read_text(path)?;
    ensure!(!text.trim().is_empty(), "it is empty; for no rules, write approve_changes = false");
    Ok(toml::from_str(&text)?)
}
