//! What an `if` asks. `not` binds tightest, then `and`, then `or`.

use std::cmp::Ordering;
use std::collections::VecDeque;

use regex::bytes::RegexBuilder;

use crate::ast::{Flow, MAX_DEPTH};
use crate::diagnostic::{Diagnostic, Position, fault, suggest};
use crate::fill;
use crate::words::Word;

const MAX_PATTERNS: usize = 64;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const FORMS: &str = "after a label comes ok, failed, skipped, exit == N or output =~ 'REGEX'";

pub(crate) enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    /// A test of the step, the parameter or the `each` that the word names.
    Test(Word, Test),
}

#[derive(PartialEq)]
pub(crate) enum Test {
    Ok,
    Failed,
    Skipped,
    /// The step's exit code compares with `code` in one of these ways.
    Exit {
        orderings: &'static [Ordering],
        code: i32,
    },
    /// The step's output matches the flow's pattern with this index.
    Output {
        pattern: usize,
        is_negated: bool,
    },
    /// A value is this text.
    Equals {
        text: String,
        is_negated: bool,
    },
}

impl Test {
    /// The label of the step that the test asks about, if it asks about one.
    pub(crate) fn label<'a>(&self, subject: &'a Word) -> Option<&'a str> {
        match self {
            Self::Equals { .. } => subject.text.strip_suffix("_output"),
            _ => Some(&subject.text),
        }
    }
}

type Parsed<T> = Result<T, Diagnostic>;

impl Condition {
    pub(crate) fn parse(at: Position, words: VecDeque<Word>, flow: &mut Flow) -> Parsed<Self> {
        let mut reader =
            Reader { words: words.iter().flat_map(split_brackets).collect(), at, flow };
        let condition = reader.any(0)?;
        let Some(word) = reader.words.front() else { return Ok(condition) };
        let hint = "join tests with `and` or `or`, and put a space before `{`";
        Err(fault(format!("`{}` has no place in this condition", word.text), hint).at(word.at))
    }

    pub(crate) fn tests(&self) -> Vec<(&Word, &Test)> {
        match self {
            Self::Any(parts) | Self::All(parts) => parts.iter().flat_map(Self::tests).collect(),
            Self::Not(inner) => inner.tests(),
            Self::Test(word, test) => vec![(word, test)],
        }
    }

    /// Evaluates the condition, and stops at the first part that decides it. `evaluate` is given each
    /// test with its subject's name, and its error is a message for the user.
    pub(crate) fn holds(
        &self,
        evaluate: &impl Fn(&str, &Test) -> Result<bool, String>,
    ) -> Result<bool, String> {
        match self {
            Self::Any(parts) => {
                for part in parts {
                    if part.holds(evaluate)? {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            Self::All(parts) => {
                for part in parts {
                    if !part.holds(evaluate)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Self::Not(inner) => Ok(!inner.holds(evaluate)?),
            Self::Test(subject, test) => evaluate(&subject.text, test),
        }
    }
}

/// Makes each unquoted bracket at a word's start or end a word of its own.
fn split_brackets(word: &Word) -> Vec<Word> {
    let length = word.text.len();
    let quoted = word.quoted.clone().unwrap_or(length..0);
    let start = (length - word.text.trim_start_matches('(').len()).min(quoted.start);
    let end = word.text.trim_end_matches(')').len().max(quoted.end).max(start);
    let bracket =
        |at: usize| Word { text: word.text[at..=at].into(), quoted: None, at: word.at, span: 0..0 };
    let middle = (start < end || word.quoted.is_some()).then(|| word.part(start..end));
    (0..start).map(bracket).chain(middle).chain((end..length).map(bracket)).collect()
}

struct Reader<'a> {
    words: VecDeque<Word>,
    /// The position of the last word that was read.
    at: Position,
    flow: &'a mut Flow,
}

impl Reader<'_> {
    fn any(&mut self, depth: usize) -> Parsed<Condition> {
        let mut parts = vec![self.all(depth)?];
        while self.take("or") {
            parts.push(self.all(depth)?);
        }
        Ok(Condition::Any(parts))
    }

    fn all(&mut self, depth: usize) -> Parsed<Condition> {
        let mut parts = vec![self.one(depth)?];
        while self.take("and") {
            parts.push(self.one(depth)?);
        }
        Ok(Condition::All(parts))
    }

    fn one(&mut self, depth: usize) -> Parsed<Condition> {
        if depth > MAX_DEPTH {
            let message = format!("a condition can nest at most {MAX_DEPTH} deep");
            return Err(fault(message, "simplify it").at(self.at));
        }
        if self.take("not") {
            return Ok(Condition::Not(self.one(depth + 1)?.into()));
        }
        if self.take("(") {
            let open = self.at;
            let inner = self.any(depth + 1)?;
            if !self.take(")") {
                return Err(fault("this `(` is never closed", "add a `)`").at(open));
            }
            return Ok(inner);
        }
        let subject = self.next("a label")?;
        let word = self.next("a test")?;
        let test = match word.text.as_str() {
            "ok" => Test::Ok,
            "failed" => Test::Failed,
            "skipped" => Test::Skipped,
            "exit" => self.exit()?,
            "output" => self.output(&subject.text)?,
            "==" | "!=" => {
                Test::Equals { text: self.next("a text")?.text, is_negated: word.text == "!=" }
            }
            other => {
                let hint = suggest(other, ["ok", "failed", "skipped", "exit", "output"], FORMS);
                return Err(fault(format!("`{other}` is not a test"), hint).at(word.at));
            }
        };
        Ok(Condition::Test(subject, test))
    }

    fn exit(&mut self) -> Parsed<Test> {
        use Ordering::*;
        let hint = "write it like `exit == 3`; there are also != < <= > >=";
        let orderings: &[Ordering] = match self.next("a comparison")?.text.as_str() {
            "==" => &[Equal],
            "!=" => &[Less, Greater],
            "<" => &[Less],
            "<=" => &[Less, Equal],
            ">" => &[Greater],
            ">=" => &[Greater, Equal],
            other => return Err(fault(format!("`{other}` is not a comparison"), hint).at(self.at)),
        };
        let code = self.next("an exit code")?.text;
        let wrong = |_| fault(format!("`{code}` is not an exit code"), hint).at(self.at);
        code.parse().map(|code| Test::Exit { orderings, code }).map_err(wrong)
    }

    fn output(&mut self, label: &str) -> Parsed<Test> {
        let sign = self.next("=~")?;
        if sign.text != "=~" && sign.text != "!~" {
            let hint = "write it like `output =~ '^ready'`, or !~ for no match";
            return Err(fault(format!("`{}` is not =~ or !~", sign.text), hint).at(sign.at));
        }
        let word = self.next("a regex")?;
        if self.flow.patterns.len() == MAX_PATTERNS {
            let message = format!("a flow can test output at most {MAX_PATTERNS} times");
            return Err(fault(message, "test exit codes instead").at(word.at));
        }
        let value =
            |name: &str| Ok(self.flow.params.get(name).map(|it| it.clone().unwrap_or("x".into())));
        let pattern = fill::regex(&word.text, &value).map_err(|fault| fault.at(word.at))?;
        let built = RegexBuilder::new(&pattern)
            .multi_line(true)
            .crlf(true)
            .size_limit(MAX_COMPILED_BYTES)
            .build();
        let hint = "write \\ before a character that stands for itself; {NAME} is a parameter declared above";
        let regex = built.map_err(|error| {
            let error = error.to_string();
            fault(format!("bad regex: {}", regex_cause(&error).unwrap_or(&error)), hint).at(word.at)
        })?;
        self.flow.patterns.push((label.into(), regex));
        Ok(Test::Output { pattern: self.flow.patterns.len() - 1, is_negated: sign.text == "!~" })
    }

    /// Reads the next word if it is this keyword.
    fn take(&mut self, keyword: &str) -> bool {
        let Some(word) = self.words.pop_front_if(|word| word.is(keyword)) else { return false };
        self.at = word.at;
        true
    }

    /// Reads the next word. `what` is what the error calls it if there is none.
    fn next(&mut self, what: &str) -> Parsed<Word> {
        let Some(word) = self.words.pop_front() else {
            return Err(fault(format!("{what} must follow this"), FORMS).at(self.at));
        };
        self.at = word.at;
        Ok(word)
    }
}

/// The cause in a regex's syntax error, without the drawing of the pattern that comes before it.
pub(crate) fn regex_cause(error: &str) -> Option<&str> {
    error.lines().rev().find_map(|line| line.strip_prefix("error: "))
}
