//! `covey completions` and `covey man`, both made from the commands' own definitions.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::Cli;
use crate::common::output;

const EXIT_STATUS: &str = "0    Done, and in a job every host is ok
    1    Some host is not ok, or a check has failed
    2    Nothing was started
    3    The job was accepted, but the master was lost
    130  Interrupted";
const SEE_ALSO: &str = "covey(1), and the manual in /usr/share/doc/covey";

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
    output::check_stdout(io::stdout().write_all(&script))
}

pub(crate) fn man(ManArgs { folder }: ManArgs) -> anyhow::Result<()> {
    let mut all = Cli::command().disable_help_subcommand(true);
    all.build();
    std::fs::create_dir_all(&folder)
        .and_then(|()| write_pages(all, &folder))
        .with_context(|| format!("cannot write man pages to {}", folder.display()))
}

/// Writes the pages of a command and of its subcommands, a section at a time, because the generator's
/// own synopsis leaves out values, and it has no heading for examples.
fn write_pages(mut command: clap::Command, folder: &Path) -> io::Result<()> {
    let shown = Vec::from_iter(command.get_subcommands().filter(|it| !it.is_hide_set()).cloned());
    let man = Man::new(command.clone()).source(concat!("covey ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    let usage = command.render_usage().to_string();
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    section(&mut page, "SYNOPSIS", usage.trim_start_matches("Usage:").lines())?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if !shown.is_empty() {
        man.render_subcommands_section(&mut page)?;
    }
    section(&mut page, "EXAMPLES", examples.lines().skip(1))?;
    section(&mut page, "EXIT STATUS", EXIT_STATUS.lines())?;
    section(&mut page, "SEE ALSO", SEE_ALSO.lines())?;
    std::fs::write(folder.join(man.get_filename()), page)?;
    shown.into_iter().try_for_each(|it| write_pages(it, folder))
}

fn section<'a>(
    page: &mut Vec<u8>,
    title: &str,
    lines: impl Iterator<Item = &'a str>,
) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", [title]).control("nf", []);
    for line in lines {
        roff.text([roman(line.trim())]);
    }
    roff.control("fi", []).to_writer(page)
}
