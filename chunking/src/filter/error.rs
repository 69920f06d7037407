//! Why a filter, or one pattern of it, is refused.

use super::FilterRules;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FilterError {
    #[error(
        "a filter can have at most {} rules, {} of them for --match, and 32 KiB in all",
        FilterRules::MAX_RULES,
        FilterRules::MAX_MATCHES
    )]
    TooLarge,
    #[error("bad --match: {cause}{}", glob_hint(.regex))]
    BadMatch { regex: String, cause: String },
    #[error("bad --exclude `{pattern}`: {cause}")]
    BadExclude { pattern: String, cause: PatternError },
    #[error(
        "the filter matches nothing, since --exclude `{pattern}` leaves out the source {folder} \
         itself; for what is inside, give the source as {folder}/"
    )]
    ExcludesSource { pattern: String, folder: String },
}

/// What is wrong with one pattern of rsync's wildcards.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error(r"it ends with a backslash; write \\ for one")]
    LoneBackslash,
    #[error(r"it has a [ with no ]; write \[ for a bracket")]
    OpenClass,
    #[error("[:{0}:] is not a class like [:alpha:] or [:digit:]")]
    UnknownClass(String),
    #[error("it has a class that matches nothing, not even a slash")]
    EmptyClass,
    #[error(
        "with a slash in a class it matches nothing; no class matches a slash, so leave that out"
    )]
    SlashInClass,
    #[error(
        "it matches nothing, since no path has an empty name, . or .. in it; \
         for something at the top, write /NAME"
    )]
    ImpossibleName,
    #[error(
        "it matches nothing, since the source has no slash at its end and so every path \
         starts with /{folder}; write /{folder}{pattern}"
    )]
    OutsideSource { pattern: String, folder: String },
    #[error("it is too long; split it into several")]
    TooLong,
}

fn glob_hint(regex: &str) -> &'static str {
    if regex.starts_with('*') { "\nit takes a regex and not a glob: write .* for *" } else { "" }
}
