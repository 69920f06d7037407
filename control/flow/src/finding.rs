//! What is wrong with a flow's text, and where.

use std::fmt::Write;

use covey_report::plain_text;
use serde::Serialize;

const MAX_FINDINGS: usize = 100;
const MAX_SHOWN_CHARS: usize = 200;

/// Both count from 1, and a column counts characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Place {
    pub(crate) line: u32,
    pub(crate) column: u32,
}

impl Place {
    pub(crate) const START: Self = Self { line: 1, column: 1 };
}

/// A message, and a hint at what to write instead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Fault(pub(crate) String, pub(crate) String);

pub(crate) fn fault(message: impl Into<String>, hint: impl Into<String>) -> Fault {
    Fault(message.into(), hint.into())
}

impl Fault {
    pub(crate) fn at(self, at: Place) -> Diagnostic {
        Diagnostic { at, is_warning: false, message: self.0, hint: self.1 }
    }

    pub(crate) fn warning_at(self, at: Place) -> Diagnostic {
        Diagnostic { is_warning: true, ..self.at(at) }
    }
}

/// A fault and its place. It is displayed without the place, for a fault that shows only while the flow runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{message}; {hint}")]
pub struct Diagnostic {
    #[serde(flatten)]
    at: Place,
    #[serde(rename = "warning")]
    is_warning: bool,
    message: String,
    hint: String,
}

#[derive(Debug, Default)]
pub struct Diagnostics(Vec<Diagnostic>);

impl Diagnostics {
    pub(crate) fn add(&mut self, finding: Diagnostic) {
        if !self.is_full(finding.is_warning) && !self.0.contains(&finding) {
            self.0.insert(self.0.partition_point(|it| it.at <= finding.at), finding);
        }
    }

    /// Hints take long to find, and there is no use in looking for more.
    pub(crate) fn is_full(&self, of_warnings: bool) -> bool {
        // Warnings must not crowd out the error that stops the flow.
        self.0.len() >= if of_warnings { MAX_FINDINGS / 2 } else { MAX_FINDINGS }
    }

    pub(crate) fn has_errors(&self) -> bool {
        self.0.iter().any(|it| !it.is_warning)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.0.iter()
    }

    /// As a compiler prints them, each with its line of the text.
    pub fn render(&self, name: &str, text: &str) -> String {
        let (text, name, mut shown) = (crate::words::tidy(text), plain_text(name), String::new());
        for Diagnostic { at: Place { line, column }, is_warning, message, hint } in &self.0 {
            let kind = if *is_warning { "warning" } else { "error" };
            _ = writeln!(shown, "{name}:{line}:{column}: {kind}: {}", plain_text(message));
            let source = text.lines().nth(*line as usize - 1).unwrap_or_default();
            if !source.trim().is_empty() && *column as usize <= MAX_SHOWN_CHARS {
                let chars = source.chars().take(MAX_SHOWN_CHARS);
                let source = String::from_iter(chars.map(|c| if c.is_control() { ' ' } else { c }));
                _ = writeln!(shown, "  | {source}\n  | {:>1$}", '^', *column as usize);
            }
            _ = writeln!(shown, "  hint: {}", plain_text(hint));
        }
        shown.trim_end().into()
    }
}

/// A hint that names the nearest of `known`, or else `otherwise`.
pub(crate) fn suggest(
    word: &str,
    known: impl IntoIterator<Item: AsRef<str>>,
    otherwise: &str,
) -> String {
    let near = known.into_iter().filter(|it| it.as_ref().len().abs_diff(word.len()) < 3);
    let distance = |it: &str| strsim::osa_distance(&word.to_lowercase(), &it.to_lowercase());
    match near.map(|it| (distance(it.as_ref()), it.as_ref().to_owned())).min() {
        Some((distance, name)) if distance <= (word.len() / 3).min(2) => {
            format!("did you mean `{name}`?")
        }
        _ => otherwise.into(),
    }
}
