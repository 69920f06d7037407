//! Rules for dangerous commands. They catch slips, and are no boundary: anyone can write round them.

mod built_in;
mod shell;
#[cfg(test)]
mod tests;
mod windows;

use covey_spec::{Program, Rule, RuleAction, Runner};
use regex::{Regex, RegexBuilder};

use self::shell::Command;

/// How much of a script is checked.
pub const MAX_SCRIPT_BYTES: usize = 1 << 20;
/// The rules go to every host with each command.
const MAX_RULES: usize = 64;
const MAX_PATTERN_BYTES: usize = 256;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_QUOTED_CHARS: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{command}` matches the rule {rule} for dangerous commands")]
pub struct RuleMatch {
    pub rule: String,
    pub action: RuleAction,
    command: String,
}

/// What a job would run, as far as its text shows.
pub struct CommandText {
    commands: Vec<Command>,
    /// Each line as it is written, and then each command as plain words.
    lines: Vec<String>,
}

/// The built-in rules, and a fleet's own.
#[derive(Default)]
pub struct RuleSet(Vec<(Rule, Option<Regex>)>);

impl CommandText {
    /// `script` is the start of the program's script, if it has one.
    pub fn of(program: &Program, script: &[u8]) -> Self {
        let (text, commands) = match program {
            Program::Shell(text) => (text.clone(), for_any_shell(text)),
            Program::Argv(words) => {
                let quoted = Vec::from_iter(words.iter().map(|word| format!("\"{word}\"")));
                let mut commands = shell::of_words(words.clone());
                commands.extend(windows::of_text(&quoted.join(" ")));
                (words.join(" "), commands)
            }
            Program::Script(shipped, words) => {
                let (mut text, mut commands) =
                    (format!("{} {}\n", shipped.name, words.join(" ")), Vec::new());
                if let Runner::Interpreter { programs, argument } = &shipped.runner {
                    let script =
                        String::from_utf8_lossy(&script[..script.len().min(MAX_SCRIPT_BYTES)]);
                    if programs
                        .iter()
                        .chain(argument)
                        .flat_map(|it| it.split_whitespace())
                        .any(shell::is_shell)
                    {
                        commands = shell::of_text(&script);
                    } else if programs.iter().any(|it| windows::is_shell(it)) {
                        commands = windows::of_text(&script);
                    }
                    text += &script;
                }
                (text, commands)
            }
        };
        let written =
            text.lines().map(str::trim).filter(|line| !line.starts_with('#')).map(String::from);
        Self {
            lines: written.chain(commands.iter().map(|it| it.words.join(" "))).collect(),
            commands,
        }
    }

    /// The first line or command that it matches, cut short.
    pub fn find(&self, pattern: &Regex) -> Option<String> {
        self.lines.iter().find(|line| pattern.is_match(line)).map(|line| quote(line))
    }
}

impl RuleSet {
    pub fn new(rules: &[Rule]) -> Result<Self, String> {
        if rules.len() > MAX_RULES {
            return Err(format!("a fleet can have at most {MAX_RULES} rules"));
        }
        let names = built_in::RULES.map(|rule| rule.0);
        let read = |rule @ Rule { name, pattern, .. }: &Rule| {
            covey_hosts::check_name("rule name", name).map_err(|error| error.to_string())?;
            match (pattern, names.contains(&name.as_str())) {
                (Some(pattern), false) => Ok((rule.clone(), Some(compile(pattern)?))),
                (None, true) => Ok((rule.clone(), None)),
                (Some(_), true) => Err(format!("{name} is a built-in rule, and takes no pattern")),
                (None, false) => Err(format!(
                    "the rule {name} needs a pattern; only these need none: {}",
                    names.join(", ")
                )),
            }
        };
        rules.iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.0.iter().map(|(rule, _)| rule.clone()).collect()
    }

    /// At most one for each rule.
    pub fn check(&self, suspect: &CommandText) -> Vec<RuleMatch> {
        let known = built_in::RULES.into_iter().filter_map(|(name, usual, test)| {
            let found = suspect.commands.iter().find(|it| built_in::matches(name, test, it))?;
            let action = self.0.iter().find(|it| it.0.name == name).map_or(usual, |it| it.0.action);
            let writes = found.writes.iter().map(|path| format!(">{path}"));
            let command =
                quote(&Vec::from_iter(found.words.iter().cloned().chain(writes)).join(" "));
            Some(RuleMatch { rule: name.into(), action, command })
        });
        let own = self.0.iter().filter_map(|(Rule { name, action, .. }, pattern)| {
            Some(RuleMatch {
                rule: name.clone(),
                action: *action,
                command: suspect.find(pattern.as_ref()?)?,
            })
        });
        known.chain(own).filter(|finding| finding.action != RuleAction::Allow).collect()
    }
}

/// A command may be going to hosts of either kind.
fn for_any_shell(text: &str) -> Vec<Command> {
    let mut commands = shell::of_text(text);
    // Only `cmd` has use for this, and it takes one line.
    if !text.trim_end().contains('\n') {
        commands.extend(windows::of_text(text));
    }
    commands
}

pub fn compile(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern can have at most {MAX_PATTERN_BYTES} bytes"));
    }
    if pattern.is_empty() {
        return Err("an empty pattern would match every command".into());
    }
    let built = RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    built.map_err(|error| format!("{pattern:?} is not a regular expression: {error}"))
}

fn quote(text: &str) -> String {
    covey_report::plain_text(&String::from_iter(text.chars().take(MAX_QUOTED_CHARS)))
}
