//! `covey completions` and `covey man`, both made from the commands' own definitions.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, output};

#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    shell: Shell,
}

#[derive(clap::Args)]
pub(crate) struct ManArgs {
    /// Where to write them
    folder: PathBuf,
}

pub(crate) fn completions(args: CompletionsArgs) -> anyhow::Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "covey", &mut script);
    output::judge(std::io::stdout().write_all(&script))
}

pub(crate) fn man(ManArgs { folder }: ManArgs) -> anyhow::Result<()> {
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
        .with_context(|| format!("cannot write man pages to {}", folder.display()))
}
