//! Builds a flow's tree from its words. After a fault it goes on at the next step, to find the others.

use std::collections::{BTreeMap, VecDeque};

use covey_spec::{JobRequest, PathTemplate};
use covey_types::parse_duration;

use crate::ast::{Arm, Block, Flow, Kind, MAX_DEPTH, MAX_STEPS, Node, ROOT, Retry, StepId};
use crate::condition::Condition;
use crate::diagnostic::{Diagnostic, Diagnostics, Position, fault, suggest};
use crate::fill::{self, is_name};
use crate::options::{Command, Verb};
use crate::words::{self, Token, Word};

const KEYWORDS: [&str; 19] = [
    "deploy", "artifact", "sync", "exec", "push", "pull", "verify", "ping", "parallel", "each",
    "if", "else", "wait", "confirm", "abort", "finally", "param", "try", "retry",
];
/// The variables that decide what a command runs. No parameter may have one of these names.
const UNSAFE_VARIABLES: [&str; 7] = ["PATH", "HOME", "SHELL", "IFS", "ENV", "BASH_ENV", "ZDOTDIR"];
const MAX_RETRIES: u32 = 1000;
const MAX_PARAM_BYTES: usize = 32 << 10;
const DEFAULT_EVERY_MS: u64 = 1000;
const LEAST_EVERY_MS: u64 = 10;
const MAX_TEXT_CHARS: usize = 200;

type Parsed<T> = Result<T, Diagnostic>;

struct Parser<'a> {
    text: &'a str,
    tokens: VecDeque<Token>,
    flow: Flow,
    diagnostics: &'a mut Diagnostics,
    /// The line of the last step.
    line: u32,
    /// How many steps have begun on that line.
    steps_on_line: u32,
    depth: usize,
}

/// The words of one step, up to its end or its brace.
struct Head {
    words: VecDeque<Word>,
    at: Position,
}

/// Parses a text that has been through [`words::normalize`].
pub(crate) fn parse(text: &str, request: &JobRequest, diagnostics: &mut Diagnostics) -> Flow {
    let flow = Flow {
        steps: Vec::new(),
        labels: BTreeMap::new(),
        params: BTreeMap::new(),
        patterns: Vec::new(),
        request: request.clone(),
    };
    let tokens = words::split(text, diagnostics).into();
    let mut parser =
        Parser { text, tokens, flow, diagnostics, line: 0, steps_on_line: 0, depth: 0 };
    parser.add_node(ROOT, Position::START, String::new());
    // The root does not count among the steps of line 1.
    parser.steps_on_line = 0;
    let block = parser.block(ROOT, None);
    parser.close_node(ROOT, Kind::Block(block));
    parser.flow
}

impl Parser<'_> {
    /// The steps up to the brace that closes the one at `open`, or else up to the text's end.
    fn block(&mut self, owner: StepId, open: Option<Position>) -> Block {
        let mut block = Block::default();
        loop {
            match (self.tokens.front(), open) {
                (Some(Token::End), _) => _ = self.tokens.pop_front(),
                (Some(&Token::Close(at)), _) => {
                    self.tokens.pop_front();
                    if open.is_some() {
                        return block;
                    }
                    let hint = "remove it, or quote it if it is a command's word";
                    self.diagnostics.add(fault("this `}` closes nothing", hint).at(at));
                }
                (Some(Token::Word(Word { at, .. }) | Token::Open(at)), _) => {
                    if let Err(diagnostic) = self.statement(owner, *at, &mut block) {
                        self.diagnostics.add(diagnostic);
                    }
                }
                (None, None) => return block,
                (None, Some(at)) => {
                    let hint = "add a `}`, with a space before it";
                    self.diagnostics.add(fault("this `{` is never closed", hint).at(at));
                    return block;
                }
            }
        }
    }

    fn statement(&mut self, owner: StepId, at: Position, block: &mut Block) -> Parsed<()> {
        let mut head = self.head(at);
        if head.take("param").is_some() {
            return self.param(owner, head);
        }
        if self.flow.steps.len() > MAX_STEPS {
            self.tokens.clear();
            let message = format!("a flow can have at most {MAX_STEPS} steps");
            return Err(fault(message, "use `each` or a script for what repeats").at(at));
        }
        let label = head.words.pop_front_if(|word| word.bare().is_some_and(|it| it.ends_with(':')));
        let id = self.add_node(owner, at, self.written(&head));
        if let Some(label) = label
            && let Err(diagnostic) = self.label(id, &label)
        {
            self.diagnostics.add(diagnostic);
        }
        let kind = self.prefixes(id, &mut head).and_then(|()| self.kind(id, head));
        let kind = kind.unwrap_or_else(|diagnostic| {
            self.diagnostics.add(diagnostic);
            // What is inside is still checked, and its labels still count.
            match self.tokens.front() {
                Some(Token::Open(_)) => Kind::Block(self.body(id, at).unwrap_or_default()),
                _ => Kind::Block(Block::default()),
            }
        });
        let is_finally = matches!(kind, Kind::Finally(_));
        self.close_node(id, kind);
        if !is_finally {
            block.steps.push(id);
        } else if block.finally.replace(id).is_some() {
            return Err(fault("this block already has a `finally`", "join the two").at(at));
        }
        self.end_of_step()
    }

    fn prefixes(&mut self, id: StepId, head: &mut Head) -> Parsed<()> {
        self.flow.steps[id].is_tried = head.take("try").is_some();
        if let Some(retry) = head.take("retry") {
            let wrong = |at| {
                let message = format!("`retry` needs a number from 0 to {MAX_RETRIES}");
                fault(message, "write it like `retry 3 every 10s exec …`").at(at)
            };
            let word = head.words.pop_front().ok_or_else(|| wrong(retry.at))?;
            let retries = self.with_params(&word)?.parse().ok().filter(|&it| it <= MAX_RETRIES);
            let retries = retries.ok_or_else(|| wrong(word.at))?;
            let every_ms = self.every(head)?;
            self.flow.steps[id].retry = Retry::Times { retries, every_ms };
            self.flow.steps[id].is_tried |= head.take("try").is_some();
        }
        Ok(())
    }

    fn kind(&mut self, id: StepId, mut head: Head) -> Parsed<Kind> {
        let Some(first) = head.words.pop_front() else {
            return match self.tokens.front() {
                Some(Token::Open(_)) => self.body(id, head.at).map(Kind::Block),
                _ => Err(fault("a step is missing here", "put it on the same line").at(head.at)),
            };
        };
        let Node { is_tried, retry, .. } = self.flow.steps[id];
        let keyword = first.bare().unwrap_or_default();
        let at = first.at;
        let takes_no_retry =
            ["each", "if", "wait", "confirm", "abort", "finally"].contains(&keyword);
        if takes_no_retry && !matches!(retry, Retry::Never) {
            let hint = "it goes before a job, a block or `parallel`";
            return Err(fault(format!("`{keyword}` cannot have `retry`"), hint).at(at));
        }
        match keyword {
            "parallel" => head.done().and_then(|()| self.body(id, at)).map(Kind::Parallel),
            "finally" => {
                self.flow.steps[id].is_cleanup = true;
                head.done().and_then(|()| self.body(id, at)).map(Kind::Finally)
            }
            "each" if self.flow.steps[id].each.is_some() => {
                let hint = "give the inner steps their hosts with -w, and -f 1 for one at a time";
                Err(fault("an `each` cannot be inside another", hint).at(at))
            }
            "each" => {
                let command = Command::new(Verb::Each, first.at).scan(head.words, self.diagnostics);
                self.flow.steps[id].kind = Kind::Each(command.clone(), Block::default());
                Ok(Kind::Each(command, self.body(id, at)?))
            }
            "if" => self.arms(id, head).map(Kind::If),
            "wait" => self.wait(id, at, head),
            "abort" if is_tried => {
                Err(fault("nothing catches an `abort`", "remove the `try`").at(at))
            }
            "abort" => Ok(Kind::Abort(head.message())),
            "confirm" => Ok(Kind::Confirm(head.message())),
            _ => self.job(&first, head),
        }
    }

    fn job(&mut self, verb: &Word, mut head: Head) -> Parsed<Kind> {
        let known = match verb.text.as_str() {
            "exec" => Verb::Exec,
            "push" => Verb::Push,
            "verify" => Verb::Verify,
            "pull" => Verb::Pull,
            "ping" => Verb::Ping,
            "deploy" => Verb::Deploy,
            first @ ("artifact" | "sync") => {
                match (first, head.words.pop_front().as_ref().map(|it| it.text.as_str())) {
                    ("artifact", Some("put")) => Verb::Put,
                    ("artifact", Some("tag")) => Verb::Tag,
                    ("sync", Some("wait")) => Verb::SyncWait,
                    _ => {
                        let hint = "the steps are `artifact put`, `artifact tag` and `sync wait`";
                        return Err(
                            fault(format!("this `{first}` is not a step"), hint).at(verb.at)
                        );
                    }
                }
            }
            other => {
                let hint = match other {
                    "covey" => "leave `covey` out".into(),
                    "else" => "it follows the `}` of an `if`".into(),
                    "try" | "retry" | "param" => "the order is LABEL: try retry N STEP".into(),
                    _ if other.contains(['{', '}']) => "put spaces around a brace".into(),
                    _ if other.contains(':') => "put a space after a label's colon".into(),
                    _ => suggest(
                        other,
                        KEYWORDS,
                        "to run a command, write `exec -w SET -- COMMAND`, and quote any `;` in it",
                    ),
                };
                return Err(fault(format!("`{other}` is not a step"), hint).at(verb.at));
            }
        };
        Ok(Kind::Job(Command::new(known, verb.at).scan(head.words, self.diagnostics)))
    }

    fn wait(&mut self, id: StepId, at: Position, mut head: Head) -> Parsed<Kind> {
        let within_ms = self.time(&mut head, at)?;
        if head.words.is_empty() {
            return Ok(Kind::Wait(within_ms));
        }
        let every_ms = self.every(&mut head)?;
        let verb = head.take("until").and_then(|_| head.words.pop_front()).ok_or_else(|| {
            let hint = "write it like `wait 2m every 5s until exec …`";
            fault("after its time, `wait` takes `until` and a job", hint).at(at)
        })?;
        self.flow.steps[id].retry = Retry::Until { within_ms, every_ms };
        self.job(&verb, head)
    }

    fn arms(&mut self, id: StepId, mut head: Head) -> Parsed<Vec<Arm>> {
        let mut arms = Vec::new();
        let mut is_else = false;
        loop {
            let at = head.at;
            let condition = if is_else {
                head.done().map(|()| None)
            } else {
                Condition::parse(at, head.words, &mut self.flow).map(Some)
            };
            let condition = condition.unwrap_or_else(|diagnostic| {
                self.diagnostics.add(diagnostic);
                None
            });
            arms.push(Arm { condition, block: self.body(id, at)? });
            match self.peek_past_ends() {
                Some((index, Token::Word(word))) if !is_else && word.is("else") => {
                    let at = word.at;
                    self.tokens.drain(..=index);
                    head = self.head(at);
                    is_else = head.take("if").is_none();
                }
                _ => return Ok(arms),
            }
        }
    }

    /// The next token that is no end of a line or of a step, with its index.
    fn peek_past_ends(&self) -> Option<(usize, &Token)> {
        self.tokens.iter().enumerate().find(|(_, token)| **token != Token::End)
    }

    fn body(&mut self, owner: StepId, at: Position) -> Parsed<Block> {
        let Some((index, &Token::Open(open))) = self.peek_past_ends() else {
            let hint = "write `{ … }`, with spaces around each brace";
            return Err(fault("a block must follow", hint).at(at));
        };
        self.tokens.drain(..=index);
        if self.depth == MAX_DEPTH {
            self.tokens.clear();
            let message = format!("blocks can nest at most {MAX_DEPTH} deep");
            return Err(fault(message, "flatten some").at(open));
        }
        self.depth += 1;
        let block = self.block(owner, Some(open));
        self.depth -= 1;
        Ok(block)
    }

    fn param(&mut self, owner: StepId, head: Head) -> Parsed<()> {
        let form = "write `param NAME` or `param NAME = DEFAULT`, with spaces around the =";
        let (name, default) = match &Vec::from(head.words)[..] {
            [name] if !name.text.contains('=') => (name.clone(), None),
            [name, sign, default] if sign.is("=") => (name.clone(), Some(default.text.clone())),
            _ => return Err(fault("this is not a parameter", form).at(head.at)),
        };
        self.check_name("parameter", &name.text, name.at)?;
        let wrong = |message: &str, hint: &str| {
            Err(fault(format!("`{}` {message}", name.text), hint).at(name.at))
        };
        if PathTemplate::MACROS.contains(&name.text.as_str()) {
            return wrong("is a path macro", "give the parameter another name");
        }
        if name.text.starts_with("COVEY_") || name.text.ends_with("_output") {
            return wrong(
                "is kept for Covey's own variables",
                "no name starts with COVEY_ or ends with _output",
            );
        }
        if UNSAFE_VARIABLES.contains(&name.text.as_str()) || name.text.starts_with("LD_") {
            return wrong(
                "is a variable that decides what a command runs",
                "write the name in small letters",
            );
        }
        let value = self.flow.source().params.get(&name.text).cloned().or(default);
        let is_unfit =
            value.as_ref().is_some_and(|it| it.len() > MAX_PARAM_BYTES || it.contains('\0'));
        self.flow.params.insert(name.text.clone(), value);
        if is_unfit {
            return wrong("is over 32 KiB, or holds a NUL", "push it as a file");
        }
        if owner != ROOT {
            return wrong("is declared inside a block", "move it to the top of the flow");
        }
        Ok(())
    }

    fn label(&mut self, id: StepId, word: &Word) -> Parsed<()> {
        let name = &word.text[..word.text.len() - 1];
        self.check_name("label", name, word.at)?;
        self.flow.labels.insert(name.into(), id);
        self.flow.steps[id].name = name.into();
        self.flow.steps[id].is_labelled = true;
        Ok(())
    }

    fn check_name(&self, what: &str, name: &str, at: Position) -> Parsed<()> {
        let taken = |by: String| {
            fault(format!("`{name}` is already {by}"), format!("give this {what} another name"))
        };
        let fault = match self.flow.labels.get(name) {
            _ if !is_name(name) => fault(
                format!("`{name}` cannot name a {what}"),
                "it becomes a variable's name: use letters, digits and _, and no digit first",
            ),
            _ if ["each", "not"].contains(&name) => taken("a keyword".into()),
            Some(&id) => taken(format!("the label of line {}", self.flow.steps[id].at.line)),
            None if self.flow.params.contains_key(name) => taken("a parameter".into()),
            None => return Ok(()),
        };
        Err(fault.at(at))
    }

    fn every(&self, head: &mut Head) -> Parsed<u64> {
        let time = head.take("every").map(|every| self.time(head, every.at)).transpose()?;
        Ok(time.unwrap_or(DEFAULT_EVERY_MS).max(LEAST_EVERY_MS))
    }

    fn time(&self, head: &mut Head, after: Position) -> Parsed<u64> {
        let hint = "write it like `wait 30s`, or `wait 2m every 5s until exec …`";
        let word =
            head.words.pop_front().ok_or_else(|| fault("a time must follow", hint).at(after))?;
        let time = parse_duration(&self.with_params(&word)?);
        time.map(|it| it.as_millis() as u64)
            .map_err(|error| fault(error.to_string(), hint).at(word.at))
    }

    /// A parameter with no value stands for 1, which is both a number and a time.
    fn with_params(&self, word: &Word) -> Parsed<String> {
        let value =
            |name: &str| Ok(self.flow.params.get(name).map(|it| it.clone().unwrap_or("1".into())));
        fill::text(&word.text, &value).map_err(|fault| fault.at(word.at))
    }

    fn head(&mut self, at: Position) -> Head {
        let mut words = VecDeque::new();
        while let Some(Token::Word(word)) =
            self.tokens.pop_front_if(|it| matches!(it, Token::Word(_)))
        {
            words.push_back(word);
        }
        Head { words, at }
    }

    fn end_of_step(&self) -> Parsed<()> {
        match self.tokens.front() {
            Some(Token::Word(Word { at, .. }) | Token::Open(at)) => {
                let hint =
                    "start a new line or write `;`, or quote a brace that is a command's word";
                Err(fault("the step before this has not ended", hint).at(*at))
            }
            _ => Ok(()),
        }
    }

    fn written(&self, head: &Head) -> String {
        let words = Vec::from_iter(head.words.iter().map(|word| &self.text[word.span.clone()]));
        let text = words.join(" ").replace("\\\n", "").replace('\n', " ↵ ");
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        let end = text.char_indices().nth(MAX_TEXT_CHARS);
        covey_report::plain_text(&end.map_or(text.clone(), |(end, _)| format!("{}…", &text[..end])))
    }

    /// Adds a step whose kind is not known yet. [`Self::close_node`] completes it.
    fn add_node(&mut self, parent: StepId, at: Position, text: String) -> StepId {
        if self.line != at.line {
            self.line = at.line;
            self.steps_on_line = 0;
        }
        self.steps_on_line += 1;
        let name = match self.steps_on_line {
            1 => at.line.to_string(),
            count => format!("{}.{count}", at.line),
        };
        let id = self.flow.steps.len();
        let outer = self.flow.steps.get(parent);
        let each =
            outer.and_then(|it| if let Kind::Each(..) = it.kind { Some(parent) } else { it.each });
        let is_cleanup = outer.is_some_and(|it| it.is_cleanup);
        self.flow.steps.push(Node {
            kind: Kind::Wait(0),
            name,
            is_labelled: false,
            at,
            text,
            is_tried: false,
            retry: Retry::Never,
            parent,
            end: id + 1,
            each,
            is_cleanup,
        });
        id
    }

    fn close_node(&mut self, id: StepId, kind: Kind) {
        self.flow.steps[id].kind = kind;
        self.flow.steps[id].end = self.flow.steps.len();
    }
}

impl Head {
    fn take(&mut self, keyword: &str) -> Option<Word> {
        self.words.pop_front_if(|word| word.is(keyword))
    }

    /// Fails if any word is left.
    fn done(&self) -> Parsed<()> {
        let Some(word) = self.words.front() else { return Ok(()) };
        let hint = "a `{` comes next, with spaces around it";
        Err(fault(format!("`{}` has no place here", word.text), hint).at(word.at))
    }

    fn message(self) -> String {
        Vec::from_iter(self.words.into_iter().map(|word| word.text)).join(" ")
    }
}
