//! `--match` and `--exclude`, over paths from the root of a transfer.

mod error;
mod exclude;
mod glob;

use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::error::{FilterError, PatternError};
use self::exclude::Excludes;
pub use self::glob::Glob;

const MAX_RULES_BYTES: usize = 32 << 10;
const MAX_COMPILED_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FilterRules {
    /// If there are any of these patterns, only the files that match one are taken.
    #[serde(rename = "match")]
    pub matches: Vec<String>,
    pub exclude: Vec<String>,
}

impl FilterRules {
    pub const MAX_RULES: usize = 2048;
    /// Each of these may take megabytes to compile.
    const MAX_MATCHES: usize = 256;

    /// Whether each exclusion is a name with at most single stars, which covey 0.1 reads as rsync does.
    pub fn has_only_plain_names(&self) -> bool {
        let is_special = |c: char| "/?[{\\!".contains(c);
        self.exclude.iter().map(|it| it.strip_suffix('/').unwrap_or(it)).all(|name| {
            !name.contains(is_special) && !["**", "+ ", "- "].iter().any(|it| name.contains(it))
        })
    }

    /// An exclusion that spared more in covey 0.1, which had `{a,b}` for alternatives, and matched `a/b` by `a/**/b`.
    pub fn narrowed_exclusion(&self) -> Option<&str> {
        let is_narrowed =
            |it: &&str| it.contains(['{', '\\']) || it.contains("/**/") || it.starts_with("+ ");
        self.exclude.iter().map(String::as_str).find(is_narrowed)
    }
}

pub struct Filter {
    matches: Vec<Match>,
    excludes: Excludes,
}

struct Match {
    regex: Regex,
    /// The regex is for the whole path from the source, and not for the name alone.
    is_for_path: bool,
}

impl Filter {
    pub fn new(FilterRules { matches, exclude }: &FilterRules) -> Result<Self, FilterError> {
        let rules = || matches.iter().chain(exclude);
        if matches.len() > FilterRules::MAX_MATCHES
            || rules().count() > FilterRules::MAX_RULES
            || rules().map(String::len).sum::<usize>() > MAX_RULES_BYTES
        {
            return Err(FilterError::TooLarge);
        }
        let regex = |text: &String| {
            let build = |text: &str| {
                RegexBuilder::new(text)
                    .dot_matches_new_line(true)
                    .size_limit(MAX_COMPILED_BYTES)
                    .build()
            };
            // Compile the pattern alone first, or a stray bracket could close the group that
            // anchors it.
            let whole = build(text).and_then(|_| build(&format!("^(?:{text})$")));
            whole.map(|regex| Match { regex, is_for_path: text.contains('/') }).map_err(|error| {
                FilterError::BadMatch { regex: text.clone(), cause: error.to_string() }
            })
        };
        Ok(Self {
            matches: matches.iter().map(regex).collect::<Result<_, _>>()?,
            excludes: Excludes::new(exclude)?,
        })
    }

    /// The filter for the contents of a source folder that is sent under this name, which is empty
    /// if the source ends with a slash. As in rsync, `--exclude` sees that name before each path.
    pub fn in_folder(mut self, name: &[u8]) -> Result<Self, FilterError> {
        if !name.is_empty() {
            self.excludes.enter(name)?;
        }
        Ok(self)
    }

    /// rsync's wildcards, without the rules by which `--exclude` anchors them.
    pub fn glob(text: &str) -> Result<Glob, PatternError> {
        Glob::new(&glob::parse(text)?)
    }

    pub fn is_empty(&self) -> bool {
        self.matches.is_empty() && self.excludes.is_empty()
    }

    /// Whether the filter names the files to take, so that a folder is taken only for what is in
    /// it.
    pub fn picks_files(&self) -> bool {
        !self.matches.is_empty()
    }

    /// Whether the filter takes a path. The caller must not look inside a folder that is not taken.
    pub fn takes(&self, path: &[u8], is_folder: bool) -> bool {
        !self.excludes.excludes(path, is_folder)
            && (is_folder || !self.picks_files() || self.is_matched(path))
    }

    /// A byte that is not UTF-8 counts as one unknown character.
    fn is_matched(&self, path: &[u8]) -> bool {
        let path = String::from_utf8_lossy(path);
        let name = path.rsplit('/').next().unwrap_or_default();
        self.matches.iter().any(|it| it.regex.is_match(if it.is_for_path { &path } else { name }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(matches: &[&str], exclude: &[&str]) -> Result<Filter, String> {
        let owned = |rules: &[&str]| rules.iter().map(|&rule| rule.into()).collect();
        Filter::new(&FilterRules { matches: owned(matches), exclude: owned(exclude) })
            .map_err(|error| error.to_string())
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

    /// Paths are separated by spaces, and a folder's ends with a slash.
    #[track_caller]
    fn check(filter: &Filter, excluded: &str, taken: &str) {
        let takes =
            |path: &str| filter.takes(path.trim_end_matches('/').as_bytes(), path.ends_with('/'));
        for path in excluded.split(' ') {
            assert!(!takes(path), "{path} is taken");
        }
        for path in taken.split(' ') {
            assert!(takes(path), "{path} is excluded");
        }
    }

    #[test]
    fn an_exclusion_follows_rsync() {
        for (pattern, excluded, taken) in [
            ("*.tmp", "x/.b.tmp a.tmp/", "a.tmp.1"),
            ("/top", "top top/", "x/top"),
            ("cache/", "x/cache/", "x/cache"),
            ("a/*/c", "a/b/c x/y/a/b/c", "a/b/b/c xa/b/c"),
            ("logs/**.log", "logs/a.log logs/2026/b.log x/logs/c.log", "a.log xlogs/a.log"),
            ("a/**/b", "a/x/b a/x/y/b", "a/b"),
            ("**/b", "b a/b", "ab"),
            ("a**z", "az a/b/z x/a/z", "xa/z"),
            ("a/***", "a/ a/b x/a/b/", "a ab/"),
            ("*.{a,b}", "x.{a,b}", "x.a"),
            ("[!a-c][[:digit:]]", "d1", "b1 dd"),
            ("[]-]", "] -", "a"),
            (r"a\b", r"a\b", "ab"),
            (r"a\*?", "a*b", "abb"),
            ("??", "é", "éé"),
        ] {
            check(&filter(&[], &[pattern]).unwrap(), excluded, taken);
        }
    }

    #[test]
    fn the_first_rule_that_matches_decides() {
        let rules = ["a", "!", "", "+ keep.log", "- *.log"];
        check(&filter(&[], &rules).unwrap(), "b.log", "a keep.log");
    }

    #[test]
    fn a_source_with_no_slash_at_its_end_starts_each_path() {
        let in_site = |pattern| filter(&[], &[pattern]).unwrap().in_folder(b"site");
        check(&in_site("/site/a").unwrap(), "a", "b/a site/a");
        check(&in_site("site/a").unwrap(), "a b/site/a", "b/a");
        check(&in_site("/s**a").unwrap(), "a b/a", "b");
        assert!(in_site("/a").err().unwrap().to_string().ends_with("write /site/a"));
        assert!(
            in_site("s*").err().unwrap().to_string().contains("leaves out the source site itself")
        );
        let by_path = filter(&["a/b"], &[]).unwrap().in_folder(b"site").unwrap();
        check(&by_path, "site/a/b", "a/b");
    }

    #[test]
    fn a_pattern_that_can_match_nothing_is_refused() {
        for pattern in ["./a", "a//b", "a/../b", "/", "[a", r"*\", "[[:odd:]]", "[^/]*", "+ "] {
            let error = filter(&[], &[pattern]).err().expect(pattern);
            assert!(error.starts_with(&format!("bad --exclude `{pattern}`: ")), "{error}");
        }
    }

    /// A matcher that backtracks would need about 250^60 steps.
    #[test]
    fn many_stars_take_no_exponential_time() {
        let patterns = ["*a".repeat(60) + "b", "**a".repeat(60) + "b"];
        let filter = filter(&[], &[&patterns[0], &patterns[1]]).unwrap();
        assert!(filter.takes("a".repeat(250).as_bytes(), false));
    }

    #[test]
    fn a_glob_is_for_a_whole_name() {
        let glob = Filter::glob("night-[0-9]*.{tar}").unwrap();
        assert!(glob.is_match("night-1.{tar}"));
        assert!(!glob.is_match("night-1.tar") && !glob.is_match("a-night-1.{tar}"));
    }

    #[test]
    fn a_bad_rule_is_named() {
        assert!(filter(&["*.log"], &[]).err().unwrap().ends_with("write .* for *"));
        assert!(filter(&["a)|(b"], &[]).is_err() && filter(&[], &["[a"]).is_err());
    }
}
