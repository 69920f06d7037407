//! The words that a user has typed into a search.

/// Matches whatever has all the words, in any order and any case. With none, it matches everything.
#[derive(Default)]
pub struct SearchWords(Vec<String>);

impl SearchWords {
    pub fn new(typed: Option<&str>) -> Self {
        Self(typed.unwrap_or_default().split_whitespace().map(str::to_lowercase).collect())
    }

    /// `text` is not called if there are no words.
    pub fn are_in(&self, text: impl FnOnce() -> String) -> bool {
        self.0.is_empty() || {
            let text = text().to_lowercase();
            self.0.iter().all(|word| text.contains(word))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_order_and_spaces_do_not_matter() {
        let finds = |typed| SearchWords::new(Some(typed)).are_in(|| "ann exec Zürich.sh".into());
        assert!(["", "  ", " ANN ", "zÜrich   exec"].into_iter().all(finds));
        assert!(!["bob", "ann push"].into_iter().any(finds));
    }
}
