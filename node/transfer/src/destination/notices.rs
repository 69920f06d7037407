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

/// Writes a byte that is not UTF-8 as DEST takes it, so that no two such names look alike.
pub(super) fn spell_path(path: &[u8]) -> String {
    let mut text = String::new();
    for chunk in path.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().iter().map(|byte| format!("{{byte:{byte:02X}}}")));
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn bytes_that_are_not_utf8_are_spelled_out() {
        assert_eq!(super::spell_path(b"caf\xe9/caf\xc3\xa9"), "caf{byte:E9}/café");
    }
}
