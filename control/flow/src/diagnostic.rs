//! What is wrong with a flow's text, and where.

use std::fmt::Write;

use covey_report::plain_text;
use serde::Serialize;

const MAX_DIAGNOSTICS: usize = 100;
const MAX_SHOWN_CHARS: usize = 200;

/// A position in a flow's text. Lines and columns count from 1, and a column counts characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Position {
    pub(crate) line: u32,
    pub(crate) column: u32,
}

impl Position {
    pub(crate) const START: Self = Self { line: 1, column: 1 };
}

/// A diagnostic that has no position yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}; {hint}")]
pub(crate) struct Fault {
    pub(crate) message: String,
    /// What to write instead.
    pub(crate) hint: String,
}

pub(crate) fn fault(message: impl Into<String>, hint: impl Into<String>) -> Fault {
    Fault { message: message.into(), hint: hint.into() }
}

impl Fault {
    pub(crate) fn at(self, at: Position) -> Diagnostic {
        Diagnostic { at, is_warning: false, message: self.message, hint: self.hint }
    }

    pub(crate) fn warning_at(self, at: Position) -> Diagnostic {
        Diagnostic { is_warning: true, ..self.at(at) }
    }
}

/// An error or a warning at a position. `Display` leaves the position out, which suits a fault that
/// shows only while the flow runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{message}; {hint}")]
pub struct Diagnostic {
    #[serde(flatten)]
    at: Position,
    #[serde(rename = "warning")]
    is_warning: bool,
    message: String,
    hint: String,
}

#[derive(Debug, Default)]
pub struct Diagnostics(Vec<Diagnostic>);

impl Diagnostics {
    pub(crate) fn add(&mut self, diagnostic: Diagnostic) {
        let has_room =
            if diagnostic.is_warning { self.takes_warnings() } else { self.takes_errors() };
        if has_room && !self.0.contains(&diagnostic) {
            self.0.insert(self.0.partition_point(|it| it.at <= diagnostic.at), diagnostic);
        }
    }

    /// Whether one more error would be kept. A caller asks before it works out a hint, which is slow.
    pub(crate) fn takes_errors(&self) -> bool {
        self.0.len() < MAX_DIAGNOSTICS
    }

    /// Warnings get only half the room, so that they cannot crowd out the error that stops the flow.
    pub(crate) fn takes_warnings(&self) -> bool {
        self.0.len() < MAX_DIAGNOSTICS / 2
    }

    pub(crate) fn has_errors(&self) -> bool {
        self.0.iter().any(|it| !it.is_warning)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Diagnostic> {
        self.0.iter()
    }

    /// Writes the diagnostics as a compiler would, each with its line of `text`.
    pub fn render(&self, name: &str, text: &str) -> String {
        let text = crate::words::normalize(text);
        let name = plain_text(name);
        let mut shown = String::new();
        for Diagnostic { at: Position { line, column }, is_warning, message, hint } in &self.0 {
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
