//! `--exclude`, `--include` and `--exclude-from`, whose order on the command line is that of their rules.

use std::collections::BTreeMap;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use covey_chunking::{Filter, FilterError, FilterRules};

/// The rules that each `--exclude-from` holds, by its path.
pub type ExcludeFiles = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug)]
pub struct PatternFlags(Vec<Given>);

#[derive(Clone, Debug)]
enum Given {
    Rule(String),
    File(String),
}

#[derive(Debug, thiserror::Error)]
pub enum BadExcludeFile {
    #[error(
        "line {0} is not UTF-8; save the file as UTF-8, and write ? for each byte of a name that is not"
    )]
    NotText(usize),
    #[error("line {0}: {1}")]
    Rule(usize, FilterError),
}

impl PatternFlags {
    /// The paths of `--exclude-from`.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter_map(|given| if let Given::File(path) = given { Some(&path[..]) } else { None })
    }

    /// The rules as `--exclude` takes them. A file that `files` lacks adds none.
    pub(crate) fn rules(&self, files: &ExcludeFiles) -> Vec<String> {
        let rules = self.0.iter().flat_map(|given| match given {
            Given::Rule(rule) => std::slice::from_ref(rule),
            Given::File(path) => files.get(path).map_or(&[][..], Vec::as_slice),
        });
        rules.cloned().collect()
    }
}

/// What `--exclude` would be given for an `--include`. As in rsync, a rule may say for itself which it is.
fn include_rule(text: &str) -> String {
    let is_explicit = matches!(text, "" | "!") || text.starts_with("+ ") || text.starts_with("- ");
    if is_explicit { text.into() } else { format!("+ {text}") }
}

/// Reads a rule from each line, but for empty ones and those that start with `#` or `;`. `text` has U+FFFD for bytes that were not text.
pub fn parse_exclude_file(text: &str) -> Result<Vec<String>, BadExcludeFile> {
    let mut rules = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        // Files that were joined have a byte order mark at each joint.
        let rule = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if rule.is_empty() || rule.starts_with(['#', ';']) {
            continue;
        }
        if rule.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            return Err(BadExcludeFile::NotText(number));
        }
        let alone = FilterRules { exclude: vec![rule.into()], ..FilterRules::default() };
        Filter::new(&alone).map_err(|error| BadExcludeFile::Rule(number, error))?;
        rules.push(rule.into());
        if rules.len() > FilterRules::MAX_RULES {
            return Err(BadExcludeFile::Rule(number, FilterError::TooLarge));
        }
    }
    Ok(rules)
}

impl Args for PatternFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |id, long, value_name, help| {
            Arg::new(id).long(long).value_name(value_name).help(help).action(ArgAction::Append)
        };
        command
            .arg(flag(
                "exclude_files",
                "exclude",
                "GLOB",
                "Leave out the files and folders that match, as in rsync. They are never deleted at the destination",
            ))
            .arg(flag(
                "include",
                "include",
                "GLOB",
                "Include what matches, even if a later --exclude matches it too",
            ))
            .arg(flag(
                "exclude_from",
                "exclude-from",
                "FILE",
                "Read patterns for --exclude from a file, one on each line",
            ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for PatternFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut in_order = BTreeMap::new();
        let mut add = |id, given: fn(&str) -> Given| {
            let values = matches.get_many::<String>(id).into_iter().flatten();
            in_order.extend(
                matches.indices_of(id).into_iter().flatten().zip(values.map(|it| given(it))),
            );
        };
        add("exclude_files", |text| Given::Rule(text.into()));
        add("include", |text| Given::Rule(include_rule(text)));
        add("exclude_from", |path| Given::File(path.into()));
        Ok(Self(in_order.into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_keep_the_order_of_their_flags() {
        let words = "covey --exclude a --include=b --exclude-from list --include c --exclude=d";
        let matches =
            PatternFlags::augment_args(Command::new("covey")).get_matches_from(words.split(' '));
        let flags = PatternFlags::from_arg_matches(&matches).unwrap();
        let files = ExcludeFiles::from([("list".into(), vec!["x".into(), "+ y".into()])]);
        assert_eq!(flags.rules(&files), ["a", "+ b", "x", "+ y", "+ c", "d"]);
    }

    #[test]
    fn a_file_may_be_untidy_but_not_wrong() {
        let rules =
            parse_exclude_file("# logs\r\n*.log \r\n\r\n ; x\r\n\t+ my file\rtmp/\n\u{feff}a#b");
        assert_eq!(rules.unwrap(), ["*.log", "+ my file", "tmp/", "a#b"]);
        let error = |text| parse_exclude_file(text).unwrap_err().to_string();
        assert!(error("a\ncaf\u{fffd}").starts_with("line 2 is not UTF-8"));
        assert!(error("\n\n./cache").starts_with("line 3: bad --exclude `./cache`"));
    }
}
