//! `--match` and `--exclude`, over paths from the root of a transfer.

use globset::{GlobBuilder, GlobMatcher};
use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_RULES: usize = 256;
const MAX_RULES_BYTES: usize = 32 << 10;
const MAX_COMPILED_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FilterRules {
    /// With any of these, only the files that match one are taken.
    #[serde(rename = "match")]
    pub matches: Vec<String>,
    pub exclude: Vec<String>,
}

/// Each rule has whether it is for the whole path, and not for the name.
pub struct Filter {
    matches: Vec<(Regex, bool)>,
    /// Also whether it is for folders alone.
    excludes: Vec<(GlobMatcher, bool, bool)>,
}

impl Filter {
    pub fn new(FilterRules { matches, exclude }: &FilterRules) -> Result<Self, String> {
        let rules = || matches.iter().chain(exclude);
        if rules().count() > MAX_RULES || rules().map(String::len).sum::<usize>() > MAX_RULES_BYTES
        {
            return Err(format!("a filter can have at most {MAX_RULES} rules, of 32 KiB in all"));
        }
        let regex = |text: &String| {
            let build = |text: &str| {
                RegexBuilder::new(text)
                    .dot_matches_new_line(true)
                    .size_limit(MAX_COMPILED_BYTES)
                    .build()
            };
            // Alone first, or a stray bracket could close the group that anchors it.
            let whole = build(text).and_then(|_| build(&format!("^(?:{text})$")));
            let hint = if text.starts_with('*') {
                "\nit takes a regex and not a glob: write .* for *"
            } else {
                ""
            };
            whole
                .map(|regex| (regex, text.contains('/')))
                .map_err(|error| format!("bad --match: {error}{hint}"))
        };
        let glob = |text: &String| {
            let bare = text.trim_end_matches('/');
            let from_root = bare.trim_start_matches("./").trim_start_matches('/');
            let is_floating = from_root == bare && bare.contains('/');
            let glob = Self::glob(&format!("{}{from_root}", if is_floating { "**/" } else { "" }));
            glob.map(|glob| (glob, bare.contains('/'), text.ends_with('/')))
                .map_err(|error| format!("bad --exclude: {error}"))
        };
        Ok(Self {
            matches: matches.iter().map(regex).collect::<Result<_, _>>()?,
            excludes: exclude.iter().map(glob).collect::<Result<_, _>>()?,
        })
    }

    /// A shell's pattern, in which only `**` passes a slash.
    pub fn glob(text: &str) -> Result<GlobMatcher, String> {
        let glob = GlobBuilder::new(text).literal_separator(true).backslash_escape(true).build();
        glob.map(|glob| glob.compile_matcher()).map_err(|error| error.to_string())
    }

    pub fn is_empty(&self) -> bool {
        self.matches.is_empty() && self.excludes.is_empty()
    }

    /// It names the files to take, so a folder is taken only for the sake of what is in it.
    pub fn picks_files(&self) -> bool {
        !self.matches.is_empty()
    }

    /// A byte that is not UTF-8 counts as one unknown character.
    pub fn takes(&self, path: &[u8], is_folder: bool) -> bool {
        if self.is_empty() {
            return true;
        }
        let path = String::from_utf8_lossy(path);
        let part =
            |whole: bool| if whole { &*path } else { path.rsplit('/').next().unwrap_or_default() };
        let excluded = self
            .excludes
            .iter()
            .any(|(glob, whole, folders)| (is_folder || !folders) && glob.is_match(part(*whole)));
        let matched = || self.matches.iter().any(|(regex, whole)| regex.is_match(part(*whole)));
        !excluded && (is_folder || !self.picks_files() || matched())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(matches: &[&str], exclude: &[&str]) -> Result<Filter, String> {
        let owned = |rules: &[&str]| rules.iter().map(|&rule| rule.into()).collect();
        Filter::new(&FilterRules { matches: owned(matches), exclude: owned(exclude) })
    }

    #[test]
    fn a_match_is_of_the_whole_name_or_the_whole_path() {
        let filter = filter(&[r"a|s[0-9]{1,3}\.log", "etc/.*"], &[]).unwrap();
        for yes in [&b"x/s12.log"[..], b"a", b"etc/\xff\n/b"] {
            assert!(filter.takes(yes, false));
        }
        for no in [&b"s12.log.1"[..], b"ab", b"xs1.log", b"s1.log\n", b"x/etc/b"] {
            assert!(!filter.takes(no, false) && filter.takes(no, true));
        }
    }

    #[test]
    fn an_exclusion_follows_rsync() {
        let filter = filter(&[], &["*.tmp", "/top", "cache/", "a/*/c"]).unwrap();
        let taken = |path: &str, is_folder| filter.takes(path.as_bytes(), is_folder);
        assert!(!taken("x/.b.tmp", false) && !taken("top", true) && taken("x/top", true));
        assert!(!taken("x/cache", true) && taken("x/cache", false));
        assert!(!taken("a/b/c", false) && taken("a/b/b/c", false));
        assert!(!taken("x/y/a/b/c", false) && taken("xa/b/c", false));
    }

    #[test]
    fn a_bad_rule_is_named() {
        assert!(filter(&["*.log"], &[]).err().unwrap().ends_with("write .* for *"));
        assert!(filter(&["a)|(b"], &[]).is_err() && filter(&[], &["[a"]).is_err());
    }
}
