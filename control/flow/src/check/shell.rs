//! Warnings about a command's text. Values are never filled into that text, so a likely slip is all
//! that can be pointed out.

use covey_args::warn_of_quotes;

use super::Checker;
use crate::ast::StepId;
use crate::diagnostic::fault;
use crate::fill;
use crate::words::Word;

impl Checker<'_> {
    pub(super) fn check_shell_text(&mut self, id: StepId, operands: &[Word], has_shell: bool) {
        let words = Vec::from_iter(operands.iter().map(|word| word.text.clone()));
        for word in operands {
            self.check_spelling(word, has_shell);
            for name in variables(&word.text) {
                let is_output = name.ends_with("_output");
                let is_set = || words.iter().any(|it| it.contains(&format!("{name}=")));
                if self.flow.value_or_placeholder(name).is_some() {
                    if is_output {
                        self.check_value(id, name, word.at);
                    }
                } else if name.contains(char::is_lowercase)
                    && self.diagnostics.takes_warnings()
                    && !is_set()
                {
                    let otherwise =
                        if is_output { "it is empty unless the host sets it" } else { "" };
                    self.warn_of_unknown(
                        format!("nothing in the flow sets ${name}"),
                        name,
                        otherwise,
                        word.at,
                    );
                }
            }
        }
        if let Some(warning) = warn_of_quotes(&words).filter(|_| has_shell) {
            let (message, hint) = warning.rsplit_once("; ").unwrap_or_default();
            self.diagnostics.add(fault(message, hint).warning_at(operands[0].at));
        }
    }

    /// Warns where a word mentions one of the flow's values in a way that will not give the value.
    fn check_spelling(&mut self, Word { text, at, quoted, .. }: &Word, has_shell: bool) {
        let mut warn = |message: String, name: &str| {
            let hint = if has_shell {
                format!("write '\"${name}\"', so that the host's shell gets the quotes")
            } else {
                format!("no shell reads these words; the program has {name} in its environment")
            };
            self.diagnostics.add(fault(message, hint).warning_at(*at));
        };
        let is_value = |name: &str| self.flow.value_or_placeholder(name).is_some();
        for (offset, name) in fill::names(text) {
            if !text[..offset].ends_with('$') && is_value(name) {
                warn(format!("{{{name}}} goes to the host as it is written"), name);
            }
        }
        // Longer text is a script of its own, whose author has seen to its quotes.
        let is_one_word = !text.contains(['"', ' ', '\n']);
        for name in variables(text).filter(|name| is_one_word && is_value(name)) {
            if !has_shell {
                warn(format!("${name} goes to the program as it is written"), name);
            } else if quoted.is_some() && name != "each" {
                warn(
                    format!("these quotes end here, and the host's shell may split ${name}"),
                    name,
                );
            }
        }
    }
}

/// The names after `$` or `${` in a shell's text.
pub(crate) fn variables(text: &str) -> impl Iterator<Item = &str> {
    let is_end = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    text.split('$')
        .skip(1)
        .filter_map(move |rest| rest.trim_start_matches('{').split(is_end).next())
}
