//! What a result says of single files: the first few by name, and the rest by count.

use std::collections::BTreeMap;

use covey_report::Outcome;

/// Leaves room for a count under each verb.
const MAX_NAMED: usize = Outcome::MAX_NOTICES - 8;
const MAX_PATH_BYTES: usize = 200;

#[derive(Default)]
pub(super) struct Notices {
    named: Vec<String>,
    unnamed: BTreeMap<&'static str, usize>,
    warning: Option<String>,
}

impl Notices {
    pub(super) fn add(&mut self, verb: &'static str, path: &[u8], remark: &str) {
        if self.named.len() >= MAX_NAMED {
            return self.add_unnamed(verb, 1);
        }
        let end = &path[path.len().saturating_sub(MAX_PATH_BYTES)..];
        let start = if end.len() < path.len() {
            "…"
        } else if path.is_empty() {
            "."
        } else {
            ""
        };
        self.named.push(format!("{verb} {start}{}{remark}", String::from_utf8_lossy(end)));
    }

    pub(super) fn add_unnamed(&mut self, verb: &'static str, count: usize) {
        if count > 0 {
            *self.unnamed.entry(verb).or_default() += count;
        }
    }

    /// Sets a warning, which is shown however many notices there are.
    pub(super) fn warn(&mut self, text: String) {
        self.warning = Some(text);
    }

    pub(super) fn count(&self) -> usize {
        self.named.len() + self.unnamed.values().sum::<usize>()
    }

    pub(super) fn into_lines(self) -> Vec<String> {
        let more = self.unnamed.iter().map(|(verb, count)| format!("{verb} {count} more"));
        self.named.into_iter().chain(more).chain(self.warning).collect()
    }
}
