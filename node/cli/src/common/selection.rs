//! Turns the flags that choose hosts into a selection, reading any host files.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, ensure};
use covey_api::{Client, HostSearch};
use covey_args::SelectionFlags;
use covey_hosts::{HostSet, Selection};

use super::read_text;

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

pub(crate) fn read_host_file(path: &Path) -> anyhow::Result<Vec<String>> {
    let listed = read_text(path).and_then(|text| parse_host_file(&text));
    listed.with_context(|| format!("cannot use the host file {}", path.display()))
}

/// Reads sets that are separated by lines, commas or spaces. `#` starts a comment.
fn parse_host_file(text: &str) -> anyhow::Result<Vec<String>> {
    let mut sets = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let mut in_brackets = false;
        let words = line.split('#').next().unwrap_or_default().split(|c: char| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            // Files that were joined have a byte order mark at each joint.
            !in_brackets && (c.is_whitespace() || c == '\u{feff}')
        });
        for word in words.map(|word| word.trim_matches(',')).filter(|word| !word.is_empty()) {
            word.parse::<HostSet>().with_context(|| format!("line {number}"))?;
            sets.push(word.to_owned());
        }
    }
    ensure!(!sets.is_empty(), "it lists no hosts");
    Ok(sets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_file_may_be_untidy_but_not_wrong_or_empty() {
        let sets =
            parse_host_file("# web\r\n web1, web2,\r\n\r\ndb[1, 3]\tlb1 # spare\r\u{feff}lb2")
                .unwrap();
        assert_eq!(sets, ["web1", "web2", "db[1, 3]", "lb1", "lb2"]);
        let error = |text| format!("{:#}", parse_host_file(text).unwrap_err());
        assert_eq!(error("web1\nweb[2"), "line 2: bad host set `web[2`: a `[` is never closed");
        assert_eq!(error("# none\n"), "it lists no hosts");
    }
}
