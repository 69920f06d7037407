//! Divides a flow's text into words, which are quoted as in a POSIX shell.

use std::iter::Peekable;
use std::ops::Range;
use std::str::CharIndices;

use crate::diagnostic::{Diagnostics, Position, fault};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Word {
    pub(crate) text: String,
    pub(crate) at: Position,
    /// The bytes of `text` from the first that was quoted to the last.
    pub(crate) quoted: Option<Range<usize>>,
    /// Where the word is in the flow's text, in bytes.
    pub(crate) span: Range<usize>,
}

impl Word {
    /// The word's text, if no part is quoted. Only such a word can be a keyword.
    pub(crate) fn bare(&self) -> Option<&str> {
        self.quoted.is_none().then_some(&self.text)
    }

    pub(crate) fn is(&self, keyword: &str) -> bool {
        self.bare() == Some(keyword)
    }

    /// A part of the word, as a word of its own.
    pub(crate) fn part(&self, bytes: Range<usize>) -> Self {
        let before = self.text[..bytes.start].chars().count() as u32;
        let is_quoted = |it: &Range<usize>| it.start <= bytes.end && bytes.start <= it.end;
        Self {
            quoted: self.quoted.clone().filter(is_quoted).map(|_| 0..bytes.len()),
            text: self.text[bytes].into(),
            at: Position { column: self.at.column + before, ..self.at },
            span: self.span.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Word(Word),
    /// A new line, or `;`.
    End,
    Open(Position),
    Close(Position),
}

/// Removes byte order marks from the starts of lines, and makes every line end in LF.
pub(crate) fn normalize(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    text.replace("\n\u{feff}", "\n")
}

/// Splits a text that has been through [`normalize`].
pub(crate) fn split(text: &str, diagnostics: &mut Diagnostics) -> Vec<Token> {
    let mut reader =
        Reader { text, chars: text.char_indices().peekable(), at: Position::START, diagnostics };
    let mut tokens = Vec::new();
    while let Some(c) = reader.peek() {
        match c {
            ' ' | '\t' => _ = reader.next(),
            '\\' if reader.rest().starts_with("\\\n") => {
                reader.next();
                reader.next();
            }
            '#' => {
                while reader.peek().is_some_and(|c| c != '\n') {
                    reader.next();
                }
            }
            '\n' | ';' => {
                reader.next();
                tokens.push(Token::End);
            }
            _ => tokens.push(match reader.word() {
                word if word.is("{") => Token::Open(word.at),
                word if word.is("}") => Token::Close(word.at),
                word => Token::Word(word),
            }),
        }
    }
    tokens
}

struct Reader<'a> {
    text: &'a str,
    chars: Peekable<CharIndices<'a>>,
    at: Position,
    diagnostics: &'a mut Diagnostics,
}

impl Reader<'_> {
    fn word(&mut self) -> Word {
        let at = self.at;
        let start = self.offset();
        let mut text = String::new();
        let mut quoted = None::<Range<usize>>;
        while let Some(c) = self.peek().filter(|c| !" \t\n;".contains(*c)) {
            let position = self.at;
            let length = text.len();
            self.next();
            match c {
                '\\' if self.peek() == Some('\n') => {
                    self.next();
                    continue;
                }
                '\\' => self.escaped(position, &mut text),
                '\'' | '"' => self.quotation(c, position, &mut text),
                _ => {
                    self.check_bare(c, position, length == 0);
                    text.push(c);
                    continue;
                }
            }
            quoted = Some(quoted.map_or(length, |it| it.start)..text.len());
        }
        if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            let hint = "save the flow as UTF-8 text";
            self.diagnostics.add(fault("this word has bytes that are not text", hint).at(at));
        }
        Word { text, at, quoted, span: start..self.offset() }
    }

    fn escaped(&mut self, at: Position, text: &mut String) {
        let rest = self.rest().split('\n').next().unwrap_or_default();
        if rest.trim().is_empty() {
            let hint = "to go on in the next line, make it this line's very last character";
            self.diagnostics.add(fault("this backslash quotes nothing", hint).at(at));
        }
        text.extend(self.next());
    }

    fn quotation(&mut self, quote: char, at: Position, text: &mut String) {
        while let Some(c) = self.next() {
            match (c, self.peek()) {
                _ if c == quote => return,
                ('\\', Some('\n')) if quote == '"' => _ = self.next(),
                ('\\', Some('$' | '`' | '"' | '\\')) if quote == '"' => text.extend(self.next()),
                _ => text.push(c),
            }
        }
        let hint = format!("close it, or write \\{quote} for the character itself");
        self.diagnostics.add(fault(format!("this {quote} is never closed"), hint).at(at));
    }

    /// Refuses the characters from word processors and web pages that look like a space, a quote or a dash.
    fn check_bare(&mut self, c: char, at: Position, is_first: bool) {
        let is_unseen = c.is_whitespace() || c.is_control() || "\u{200b}\u{feff}".contains(c);
        if is_unseen || (is_first && "‘’“”–—".contains(c)) {
            let message = format!("the character {} has no meaning here", c.escape_unicode());
            let hint = "write a plain space, quote or dash; if it is meant, put it in quotes";
            self.diagnostics.add(fault(message, hint).at(at));
        }
    }

    fn peek(&mut self) -> Option<char> {
        self.chars.peek().map(|&(_, c)| c)
    }

    fn offset(&mut self) -> usize {
        self.chars.peek().map_or(self.text.len(), |&(offset, _)| offset)
    }

    fn rest(&mut self) -> &str {
        &self.text[self.offset()..]
    }

    fn next(&mut self) -> Option<char> {
        let (_, c) = self.chars.next()?;
        self.at = match c {
            '\n' => Position { line: self.at.line + 1, column: 1 },
            _ => Position { column: self.at.column + 1, ..self.at },
        };
        Some(c)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        let mut diagnostics = Diagnostics::default();
        let show = |token| match token {
            Token::Word(word) => word.text,
            Token::End => "END".into(),
            Token::Open(_) => "OPEN".into(),
            Token::Close(_) => "CLOSE".into(),
        };
        let words = Vec::from_iter(split(&normalize(text), &mut diagnostics).into_iter().map(show));
        assert_eq!(diagnostics.render("", text), "");
        words
    }

    #[test]
    fn words_are_quoted_as_in_a_shell() {
        assert_eq!(words(r#"a'b c'"d\"\$\e" \; '' $x|y"#), [r#"ab cd"$\e"#, ";", "", "$x|y"]);
        assert_eq!(
            words("{ {} '{' a#b }; # é\r\nc"),
            ["OPEN", "{}", "{", "a#b", "CLOSE", "END", "END", "c"]
        );
        assert_eq!(words("\u{feff}a \\\r\n\tb\\\nc 'd\r\ne'"), ["a", "bc", "d\ne"]);
    }

    #[test]
    fn any_text_in_single_quotes_comes_back_whole() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let alphabet = Vec::from_iter("a '\"\\;#{}$\n\té".chars());
            let text = String::from_iter(
                (0..random.usize(..12)).map(|_| alphabet[random.usize(..alphabet.len())]),
            );
            assert_eq!(words(&format!("'{}'", text.replace('\'', r"'\''"))), [text], "seed {seed}");
        }
    }
}
