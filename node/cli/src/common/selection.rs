//! Turns the flags that choose hosts into a selection, reading any host files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_api::{Client, HostSearch};
use covey_args::SelectionFlags;
use covey_hosts::{HostFileItem, HostSet, ListedHosts, Selection, parse_host_file};
use covey_spec::STANDARD_STREAM;

use super::output::note;
use super::{read_text, read_text_from};

pub(crate) fn from_flags(flags: SelectionFlags) -> anyhow::Result<Selection> {
    let mut selection = flags.without_files();
    // A typo is reported at once, even where no master is in reach.
    for set in selection.hosts.iter().chain(&selection.exclude) {
        set.parse::<HostSet>()?;
    }
    for path in flags.hostfile {
        selection.hosts.extend(read_host_file(&path)?);
    }
    Ok(selection)
}

/// Asks the master for the names of a selection's hosts.
pub(crate) async fn resolve(
    client: &Client,
    selection: Selection,
) -> anyhow::Result<BTreeSet<String>> {
    let search = HostSearch { selection: Some(selection), ..HostSearch::default() };
    Ok(client.search_hosts(search).await?.into_iter().map(|host| host.host).collect())
}

/// The sets that a file lists. `-` is stdin, and `FILE:GROUP` one group of an Ansible inventory.
pub(crate) fn read_host_file(path: &Path) -> anyhow::Result<Vec<String>> {
    Ok(read_listed_hosts(path)?.into_iter().map(|hosts| hosts.set).collect())
}

pub(crate) fn read_listed_hosts(given: &Path) -> anyhow::Result<Vec<ListedHosts>> {
    let with_group = given.to_str().and_then(|text| text.rsplit_once(':'));
    let with_group = with_group.filter(|(file, _)| {
        !given.exists() && (*file == STANDARD_STREAM || Path::new(file).exists())
    });
    let (path, group) =
        with_group.map_or((given, None), |(file, group)| (Path::new(file), Some(group)));
    let mut listed = Vec::new();
    let read = add_listed(path, group, &mut BTreeSet::new(), &mut listed).and_then(|()| {
        ensure!(!listed.is_empty(), "it lists no hosts");
        Ok(listed)
    });
    read.with_context(|| format!("cannot use the host file {}", given.display()))
}

/// Whether a host file is read from stdin, which then has nothing left for the hosts.
pub(crate) fn reads_stdin(flags: &SelectionFlags) -> bool {
    flags.hostfile.iter().any(|path| {
        path.to_string_lossy().split(':').next() == Some(STANDARD_STREAM)
            || crate::os::is_stdin(path)
    })
}

/// `seen` has the files that have been included, each of which counts once.
fn add_listed(
    path: &Path,
    group: Option<&str>,
    seen: &mut BTreeSet<PathBuf>,
    listed: &mut Vec<ListedHosts>,
) -> anyhow::Result<()> {
    let text =
        if path == STANDARD_STREAM { read_text_from(std::io::stdin())? } else { read_text(path)? };
    for item in parse_host_file(&text, group)? {
        match item {
            HostFileItem::Hosts(hosts) => listed.push(hosts),
            HostFileItem::Heading(line) => note(format_args!(
                "covey: {}: taking {line:?} for a heading, and not a host",
                path.display()
            )),
            HostFileItem::Include(name) => {
                let included = path.parent().unwrap_or(path).join(&name);
                let cannot_include = || format!("cannot include {}", included.display());
                if seen.insert(included.canonicalize().with_context(cannot_include)?) {
                    add_listed(&included, None, seen, listed).with_context(cannot_include)?;
                }
            }
        }
    }
    Ok(())
}
