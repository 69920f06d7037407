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
pub struct RuleSet(Vec<CompiledRule>);

/// One of a fleet's own rules. Without a pattern, it changes the action of a built-in rule.
struct CompiledRule {
    rule: Rule,
    pattern: Option<Regex>,
}

/// Why a rule, or a pattern in a host's policy, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("a fleet can have at most {MAX_RULES} rules")]
    TooMany,
    #[error(transparent)]
    BadName(#[from] covey_hosts::InvalidName),
    #[error("{0} is a built-in rule, and takes no pattern")]
    BuiltInWithPattern(String),
    #[error("the rule {0} needs a pattern; only these need none: {names}", names = built_in_names().join(", "))]
    NoPattern(String),
    #[error("a pattern can have at most {MAX_PATTERN_BYTES} bytes")]
    PatternTooLong,
    #[error("an empty pattern would match every command")]
    EmptyPattern,
    #[error("{pattern:?} is not a regular expression: {cause}")]
    BadPattern { pattern: String, cause: String },
}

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
                let mut text = format!("{} {}\n", shipped.name, words.join(" "));
                let mut commands = Vec::new();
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

    /// The first line or command that `pattern` matches, shortened for quoting.
    pub fn find(&self, pattern: &Regex) -> Option<String> {
        self.lines.iter().find(|line| pattern.is_match(line)).map(|line| quote(line))
    }
}

impl RuleSet {
    pub fn new(rules: &[Rule]) -> Result<Self, RuleError> {
        if rules.len() > MAX_RULES {
            return Err(RuleError::TooMany);
        }
        rules.iter().map(CompiledRule::new).collect::<Result<_, _>>().map(Self)
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.0.iter().map(|compiled| compiled.rule.clone()).collect()
    }

    /// Returns at most one match for each rule that warns or blocks.
    pub fn check(&self, text: &CommandText) -> Vec<RuleMatch> {
        let mut matches = Vec::new();
        for (name, default_action, test) in built_in::RULES {
            if let Some(found) =
                text.commands.iter().find(|command| built_in::matches(name, test, command))
            {
                let overridden = self.0.iter().find(|compiled| compiled.rule.name == name);
                let action = overridden.map_or(default_action, |compiled| compiled.rule.action);
                let redirections = found.writes.iter().map(|path| format!(">{path}"));
                let words = Vec::from_iter(found.words.iter().cloned().chain(redirections));
                matches.push(RuleMatch {
                    rule: name.into(),
                    action,
                    command: quote(&words.join(" ")),
                });
            }
        }
        for CompiledRule { rule, pattern } in &self.0 {
            if let Some(command) = pattern.as_ref().and_then(|pattern| text.find(pattern)) {
                matches.push(RuleMatch { rule: rule.name.clone(), action: rule.action, command });
            }
        }
        matches.retain(|found| found.action != RuleAction::Allow);
        matches
    }
}

impl CompiledRule {
    fn new(rule: &Rule) -> Result<Self, RuleError> {
        let name = &rule.name;
        covey_hosts::check_name("rule name", name)?;
        let is_built_in = built_in_names().contains(&name.as_str());
        let pattern = match &rule.pattern {
            Some(_) if is_built_in => return Err(RuleError::BuiltInWithPattern(name.clone())),
            Some(pattern) => Some(compile(pattern)?),
            None if is_built_in => None,
            None => return Err(RuleError::NoPattern(name.clone())),
        };
        Ok(Self { rule: rule.clone(), pattern })
    }
}

fn built_in_names() -> Vec<&'static str> {
    built_in::RULES.iter().map(|&(name, ..)| name).collect()
}

/// Reads the text both as a Unix shell and as `cmd` would, since it may go to hosts of either kind.
fn for_any_shell(text: &str) -> Vec<Command> {
    let mut commands = shell::of_text(text);
    // `cmd` takes only one line, so a longer text cannot be meant for it.
    if !text.trim_end().contains('\n') {
        commands.extend(windows::of_text(text));
    }
    commands
}

pub fn compile(pattern: &str) -> Result<Regex, RuleError> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(RuleError::PatternTooLong);
    }
    if pattern.is_empty() {
        return Err(RuleError::EmptyPattern);
    }
    let built = RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build();
    built.map_err(|error| RuleError::BadPattern {
        pattern: pattern.into(),
        cause: error.to_string(),
    })
}

fn quote(text: &str) -> String {
    covey_report::plain_text(&String::from_iter(text.chars().take(MAX_QUOTED_CHARS)))
}
