//! Finds the commands in shell text. The scan expands nothing, and never fails: bad syntax gives odd words.

use std::iter::Peekable;
use std::str::Chars;

/// The deepest nesting of substitutions, and of shells within shells.
const MAX_DEPTH: usize = 8;
const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "ksh", "zsh", "su"];
const KEYWORDS: [&str; 9] = ["if", "then", "elif", "else", "while", "until", "do", "!", "{"];
/// Programs that run their arguments, each with its options that take a value.
const WRAPPERS: [(&str, &[&str]); 15] = [
    ("sudo", &["-u", "-g", "-C", "-D", "-p"]),
    ("doas", &["-u"]),
    ("env", &["-u", "-C"]),
    ("nice", &["-n"]),
    ("ionice", &["-c", "-n"]),
    ("timeout", &["-s", "-k"]),
    ("xargs", &["-n", "-P", "-I", "-d"]),
    ("stdbuf", &[]),
    ("nohup", &[]),
    ("setsid", &[]),
    ("time", &[]),
    ("exec", &[]),
    ("command", &[]),
    ("busybox", &[]),
    ("systemd-run", &[]),
];

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Command {
    /// The words, without quotes or wrappers. The first is the program's name, without its folder.
    pub(super) words: Vec<String>,
    /// The files to which the command's output is redirected.
    pub(super) writes: Vec<String>,
}

pub(super) fn is_shell(program: &str) -> bool {
    SHELLS.contains(&name_of(program))
}

pub(super) fn of_text(text: &str) -> Vec<Command> {
    let mut found = Vec::new();
    scan(text, 0, &mut found);
    found
}

pub(super) fn of_words(words: Vec<String>) -> Vec<Command> {
    let mut found = Vec::new();
    unwrap(Command { words, writes: Vec::new() }, 0, &mut found);
    found
}

fn scan(text: &str, depth: usize, found: &mut Vec<Command>) {
    Scanner::new(&mut text.chars().peekable(), depth, found).run(None);
}

fn name_of(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

fn unwrap(Command { words, writes }: Command, depth: usize, found: &mut Vec<Command>) {
    let mut rest = &words[..];
    while let [first, after @ ..] = rest {
        let is_assignment = first.split_once('=').is_some_and(|(name, _)| !name.contains('/'));
        if is_assignment || KEYWORDS.contains(&first.as_str()) {
            rest = after;
            continue;
        }
        let Some((name, valued)) = WRAPPERS.iter().find(|it| it.0 == name_of(first)) else { break };
        // `command -v` only looks a program up.
        rest = if *name == "command"
            && after.first().is_some_and(|it| it.eq_ignore_ascii_case("-v"))
        {
            &[]
        } else {
            after
        };
        while let Some(word) =
            rest.first().filter(|it| it.starts_with(|c: char| c == '-' || c.is_ascii_digit()))
        {
            rest = rest.get(1 + usize::from(valued.contains(&word.as_str()))..).unwrap_or(&[]);
        }
    }
    let mut words = rest.to_vec();
    if let Some(program) = words.first_mut() {
        *program = name_of(program).into();
    }
    let inner = match words.split_first() {
        Some((program, rest)) if program == "eval" => Some(rest.join(" ")),
        Some((program, rest)) if is_shell(program) => {
            let is_flag =
                |it: &String| it.starts_with('-') && !it.starts_with("--") && it.ends_with('c');
            rest.iter().skip_while(|it| !is_flag(it)).nth(1).cloned()
        }
        _ => None,
    };
    if let Some(text) = inner
        && depth < MAX_DEPTH
    {
        scan(&text, depth + 1, found);
    }
    if !words.is_empty() || !writes.is_empty() {
        found.push(Command { words, writes });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Argument,
    Written,
    Read,
    /// The word ends a here-document.
    Delimiter,
}

struct Scanner<'a, 'b> {
    text: &'a mut Peekable<Chars<'b>>,
    found: &'a mut Vec<Command>,
    depth: usize,
    command: Command,
    /// Whether one of the command's words names a shell.
    has_shell: bool,
    word: Option<String>,
    role: Role,
    /// The delimiters of this line's here-documents, each with whether a shell reads it.
    documents: Vec<(String, bool)>,
}

impl<'a, 'b> Scanner<'a, 'b> {
    fn new(text: &'a mut Peekable<Chars<'b>>, depth: usize, found: &'a mut Vec<Command>) -> Self {
        let (command, word, documents) = Default::default();
        Self {
            text,
            found,
            depth,
            command,
            has_shell: false,
            word,
            role: Role::Argument,
            documents,
        }
    }

    fn run(mut self, until: Option<char>) {
        while let Some(c) = self.text.next().filter(|&c| Some(c) != until) {
            match c {
                ' ' | '\t' | '\r' => self.end_word(),
                '\n' => {
                    self.end_command();
                    self.pass_documents();
                }
                // What stands before `()` is a function's name, or a pattern of `case`.
                '(' if self.text.next_if_eq(&')').is_some() => {
                    (self.word, self.command, self.has_shell) = Default::default()
                }
                ')' => (self.word, self.command, self.has_shell) = Default::default(),
                '(' => {
                    let is_array = self.word.take_if(|word| word.ends_with('=')).is_some();
                    let before = self.found.len();
                    self.nest(')');
                    self.found.truncate(if is_array { before } else { usize::MAX });
                }
                ';' | '&' | '|' => self.end_command(),
                '#' if self.word.is_none() => while self.text.next_if(|&c| c != '\n').is_some() {},
                '<' | '>' => self.redirect(c),
                '\'' => self
                    .word
                    .get_or_insert_default()
                    .extend(self.text.by_ref().take_while(|&c| c != '\'')),
                '"' => {
                    self.word.get_or_insert_default();
                    while let Some(c) = self.text.next().filter(|&c| c != '"') {
                        self.add(c);
                    }
                }
                _ => self.add(c),
            }
        }
        self.end_command();
    }

    /// Adds a character that means the same inside double quotes and outside.
    fn add(&mut self, c: char) {
        let added = match c {
            '\\' => self.text.next().filter(|&c| c != '\n'),
            '`' => Some(self.nest('`')),
            '$' if self.text.next_if_eq(&'(').is_some() => Some(self.nest(')')),
            _ => Some(c),
        };
        if let Some(c) = added {
            self.word.get_or_insert_default().push(c);
        }
    }

    /// Scans a nested substitution, and returns the character that stands for its output.
    fn nest(&mut self, until: char) -> char {
        if self.depth < MAX_DEPTH {
            Scanner::new(self.text, self.depth + 1, self.found).run(Some(until));
        }
        '…'
    }

    fn redirect(&mut self, sign: char) {
        self.word.take_if(|word| word.chars().all(|c| c.is_ascii_digit()));
        self.end_word();
        let signs = 1 + std::iter::from_fn(|| self.text.next_if_eq(&sign)).count();
        self.text.next_if(|&c| matches!(c, '&' | '|' | '-'));
        self.role = match (sign, signs) {
            ('>', _) => Role::Written,
            (_, 2) => Role::Delimiter,
            _ => Role::Read,
        };
    }

    fn end_word(&mut self) {
        let Some(word) = self.word.take() else { return };
        match std::mem::replace(&mut self.role, Role::Argument) {
            Role::Argument => {
                self.has_shell |= is_shell(&word);
                self.command.words.push(word);
            }
            Role::Written => self.command.writes.push(word),
            // In `$((1 << 4))`, `<<` is a shift and starts no here-document.
            Role::Delimiter if word.starts_with(|c: char| c.is_alphabetic() || c == '_') => {
                self.documents.push((word, self.has_shell))
            }
            Role::Delimiter | Role::Read => {}
        }
    }

    fn end_command(&mut self) {
        self.end_word();
        self.has_shell = false;
        unwrap(std::mem::take(&mut self.command), self.depth, self.found);
    }

    fn pass_documents(&mut self) {
        for (delimiter, _) in std::mem::take(&mut self.documents).into_iter().filter(|it| !it.1) {
            while self.text.peek().is_some()
                && String::from_iter(self.text.by_ref().take_while(|&c| c != '\n')).trim()
                    != delimiter
            {}
        }
    }
}
