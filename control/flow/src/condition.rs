//! What an `if` asks. `not` binds tightest, then `and`, then `or`.

use std::cmp::Ordering;
use std::collections::VecDeque;

use regex::bytes::RegexBuilder;

use crate::fill;
use crate::finding::{Diagnostic, Place, fault, suggest};
use crate::tree::{Flow, MAX_DEPTH};
use crate::words::Word;

const MAX_PATTERNS: usize = 64;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const FORMS: &str = "after a label comes ok, failed, skipped, exit == N or output =~ 'REGEX'";

pub(crate) enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    /// Of the step, parameter or `each` that the word names.
    Test(Word, Test),
}

#[derive(PartialEq)]
pub(crate) enum Test {
    Ok,
    Failed,
    Skipped,
    /// How the step's code may compare with this one.
    Exit(&'static [Ordering], i32),
    /// Its place among the flow's patterns, and whether a match is wanted.
    Output(usize, bool),
    /// A value is this text, or is not.
    Equals(String, bool),
}

impl Test {
    /// That of the step that it asks about, if it asks about one.
    pub(crate) fn label<'a>(&self, subject: &'a Word) -> Option<&'a str> {
        match self {
            Self::Equals(..) => subject.text.strip_suffix("_output"),
            _ => Some(&subject.text),
        }
    }
}

type Parsed<T> = Result<T, Diagnostic>;

impl Condition {
    pub(crate) fn parse(at: Place, words: VecDeque<Word>, flow: &mut Flow) -> Parsed<Self> {
        let mut reader =
            Reader { words: words.iter().flat_map(without_brackets).collect(), at, flow };
        let condition = reader.any(0)?;
        reader.words.front().map_or(Ok(condition), |word| {
            let hint = "join tests with `and` or `or`, and put a space before `{`";
            Err(fault(format!("`{}` has no place in this condition", word.text), hint).at(word.at))
        })
    }

    pub(crate) fn tests(&self) -> Vec<(&Word, &Test)> {
        match self {
            Self::Any(parts) | Self::All(parts) => parts.iter().flat_map(Self::tests).collect(),
            Self::Not(inner) => inner.tests(),
            Self::Test(word, test) => vec![(word, test)],
        }
    }

    /// It stops at the first part that decides it.
    pub(crate) fn holds(
        &self,
        test: &impl Fn(&str, &Test) -> Result<bool, String>,
    ) -> Result<bool, String> {
        let first = |parts: &[Self], deciding: bool| {
            let mut answers = parts.iter().map(|part| part.holds(test));
            answers.find(|it| *it != Ok(!deciding)).unwrap_or(Ok(!deciding))
        };
        match self {
            Self::Any(parts) => first(parts, true),
            Self::All(parts) => first(parts, false),
            Self::Not(inner) => inner.holds(test).map(|it| !it),
            Self::Test(word, kind) => test(&word.text, kind),
        }
    }
}

/// Parts the unquoted brackets at a word's ends from it.
fn without_brackets(word: &Word) -> Vec<Word> {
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
    /// That of the last word that was read.
    at: Place,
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
            let (open, inner) = (self.at, self.any(depth + 1)?);
            let unclosed = || fault("this `(` is never closed", "add a `)`").at(open);
            return self.take(")").then_some(inner).ok_or_else(unclosed);
        }
        let (subject, word) = (self.next("a label")?, self.next("a test")?);
        let test = match word.text.as_str() {
            "ok" => Test::Ok,
            "failed" => Test::Failed,
            "skipped" => Test::Skipped,
            "exit" => self.exit()?,
            "output" => self.output(&subject.text)?,
            "==" | "!=" => Test::Equals(self.next("a text")?.text, word.text == "=="),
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
        let orders: &[Ordering] = match self.next("a comparison")?.text.as_str() {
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
        code.parse().map(|code| Test::Exit(orders, code)).map_err(wrong)
    }

    fn output(&mut self, label: &str) -> Parsed<Test> {
        let (sign, hint) =
            (self.next("=~")?, "write it like `output =~ '^ready'`, or !~ for no match");
        if sign.text != "=~" && sign.text != "!~" {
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
            fault(format!("bad regex: {}", last_line(&error.to_string())), hint).at(word.at)
        })?;
        self.flow.patterns.push((label.into(), regex));
        Ok(Test::Output(self.flow.patterns.len() - 1, sign.text == "=~"))
    }

    fn take(&mut self, keyword: &str) -> bool {
        self.words.pop_front_if(|word| word.is(keyword)).map(|word| self.at = word.at).is_some()
    }

    fn next(&mut self, what: &str) -> Parsed<Word> {
        let missing = || fault(format!("{what} must follow this"), FORMS).at(self.at);
        self.words.pop_front().ok_or_else(missing).inspect(|word| self.at = word.at)
    }
}

/// A regex's error draws the pattern first, and ends with the cause.
pub(crate) fn last_line(error: &str) -> &str {
    let cause = error.lines().rev().find_map(|line| line.strip_prefix("error: "));
    cause.unwrap_or(error)
}
