//! `--exclude`, with rsync's meaning.
//!
//! A pattern that rsync takes and can never match is refused here, since whoever wrote it meant to
//! keep something from being sent or deleted.

use regex::bytes::Regex;

use super::error::{FilterError, PatternError};
use super::glob::{self, Glob, Token};

/// The first rule that matches a path decides.
pub(super) struct Excludes {
    rules: Vec<Rule>,
    /// What rules see before each path: `/`, or `/NAME/` if the source folder's name is sent too.
    prefix: Vec<u8>,
}

struct Rule {
    /// The rule as the user wrote it.
    text: String,
    /// The rule was written as `+ PATTERN`, and keeps later rules from excluding what it matches.
    is_exception: bool,
    /// Matches a path that has a slash before it.
    regex: Regex,
    /// For a pattern that starts with a slash: the top folders in which it can match.
    top_folders: Option<Glob>,
    only_folders: bool,
    /// The pattern ends with `***`, so it sees a slash after a folder's name, and `a/***` matches `a` itself.
    sees_final_slash: bool,
}

impl Excludes {
    pub(super) fn new(patterns: &[String]) -> Result<Self, FilterError> {
        let mut rules = Vec::new();
        for text in patterns {
            match text.as_str() {
                "" => {}
                "!" => rules.clear(),
                _ => rules.push(Rule::new(text).map_err(|cause| bad_pattern(text, cause))?),
            }
        }
        Ok(Self { rules, prefix: b"/".into() })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// From now on, paths are inside a folder whose name rules see too.
    pub(super) fn enter(&mut self, name: &[u8]) -> Result<(), FilterError> {
        let folder = String::from_utf8_lossy(name).into_owned();
        if let Some(rule) = self.excluding_rule(name, true) {
            return Err(FilterError::ExcludesSource { pattern: rule.text.clone(), folder });
        }
        for rule in self.rules.iter().filter(|rule| !rule.is_exception) {
            if rule.top_folders.as_ref().is_some_and(|it| !it.matches_bytes(name)) {
                let pattern = rule.text.trim_start_matches("- ").into();
                return Err(bad_pattern(
                    &rule.text,
                    PatternError::OutsideSource { pattern, folder },
                ));
            }
        }
        self.prefix.extend(name);
        self.prefix.push(b'/');
        Ok(())
    }

    pub(super) fn excludes(&self, path: &[u8], is_folder: bool) -> bool {
        !self.is_empty() && self.excluding_rule(path, is_folder).is_some()
    }

    fn excluding_rule(&self, path: &[u8], is_folder: bool) -> Option<&Rule> {
        let with_slash = [&self.prefix[..], path, b"/"].concat();
        let without_slash = &with_slash[..with_slash.len() - 1];
        let matches = |rule: &&Rule| {
            if is_folder && rule.sees_final_slash {
                rule.regex.is_match(&with_slash)
            } else {
                (is_folder || !rule.only_folders) && rule.regex.is_match(without_slash)
            }
        };
        self.rules.iter().find(matches).filter(|rule| !rule.is_exception)
    }
}

fn bad_pattern(text: &str, cause: PatternError) -> FilterError {
    FilterError::BadExclude { pattern: text.into(), cause }
}

impl Rule {
    fn new(text: &str) -> Result<Self, PatternError> {
        let is_exception = text.starts_with("+ ");
        let written = if is_exception || text.starts_with("- ") { &text[2..] } else { text };
        let only_folders = written.ends_with('/');
        let pattern = written.strip_suffix('/').unwrap_or(written);
        let is_anchored = pattern.starts_with('/');
        let pattern = pattern.strip_prefix('/').unwrap_or(pattern);
        let tokens = glob::parse(pattern)?;

        let is_slash = |token: &Token| *token == Token::Byte(b'/');
        let dot = Token::Byte(b'.');
        let is_impossible = |name: &[Token]| name.len() <= 2 && name.iter().all(|it| *it == dot);
        if tokens.split(is_slash).any(is_impossible) {
            return Err(PatternError::ImpossibleName);
        }
        // rsync counts every slash to decide how many names to compare, even one in a class.
        let slashes = tokens.iter().filter(|token| is_slash(token)).count();
        if !is_anchored && !pattern.contains("**") && pattern.matches('/').count() != slashes {
            return Err(PatternError::SlashInClass);
        }

        let start = if is_anchored {
            "^/"
        } else if pattern.starts_with("**") {
            // The stars may stand for nothing at all, so that `**/a` matches `a` at the top.
            "^"
        } else {
            "/"
        };
        Ok(Self {
            text: text.into(),
            is_exception,
            regex: glob::compile(start, &tokens)?,
            top_folders: if is_anchored { Some(Glob::new(first_name(&tokens))?) } else { None },
            only_folders,
            sees_final_slash: pattern.ends_with("***"),
        })
    }
}

/// The tokens that a path's first name must match. Those after a `**` may match a later name.
fn first_name(tokens: &[Token]) -> &[Token] {
    for (at, token) in tokens.iter().enumerate() {
        match token {
            Token::Byte(b'/') => return &tokens[..at],
            Token::Any => return &tokens[..=at],
            _ => {}
        }
    }
    tokens
}
