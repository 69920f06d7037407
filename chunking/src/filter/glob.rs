//! rsync's wildcards. They are compiled to a regex, so a match takes time linear in the path.

use std::ffi::OsStr;

use regex::bytes::{Regex, RegexBuilder};

use super::{MAX_COMPILED_BYTES, PatternError};

/// A pattern for one whole name or path.
pub struct Glob(Regex);

impl Glob {
    pub(super) fn new(tokens: &[Token]) -> Result<Self, PatternError> {
        compile("^", tokens).map(Self)
    }

    pub fn is_match(&self, text: impl AsRef<OsStr>) -> bool {
        self.matches_bytes(text.as_ref().as_encoded_bytes())
    }

    pub(super) fn matches_bytes(&self, text: &[u8]) -> bool {
        self.0.is_match(text)
    }
}

/// As in rsync, a pattern is matched byte by byte, whatever the encoding of the name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Token {
    Byte(u8),
    /// `?` or a class: one of these bytes, which never include the slash.
    OneOf(Vec<u8>),
    /// `*`
    AnyInName,
    /// `**`, or a longer run of stars.
    Any,
}

pub(super) fn parse(pattern: &str) -> Result<Vec<Token>, PatternError> {
    // A backslash escapes only in a pattern that has a wildcard.
    if !pattern.contains(['*', '?', '[']) {
        return Ok(pattern.bytes().map(Token::Byte).collect());
    }
    let mut tokens = Vec::new();
    let mut rest = pattern.as_bytes();
    while let Some(byte) = take(&mut rest) {
        tokens.push(match byte {
            b'\\' => Token::Byte(take(&mut rest).ok_or(PatternError::LoneBackslash)?),
            b'?' => one_of(|_| true),
            b'[' => parse_class(&mut rest)?,
            b'*' if rest.starts_with(b"*") => {
                while let Some(after) = rest.strip_prefix(b"*") {
                    rest = after;
                }
                Token::Any
            }
            b'*' => Token::AnyInName,
            _ => Token::Byte(byte),
        });
    }
    Ok(tokens)
}

fn take(rest: &mut &[u8]) -> Option<u8> {
    rest.split_off_first().copied()
}

fn one_of(is_member: impl Fn(u8) -> bool) -> Token {
    Token::OneOf((0..=u8::MAX).filter(|&byte| byte != b'/' && is_member(byte)).collect())
}

/// Reads what follows a `[`, up to and including its `]`.
fn parse_class(rest: &mut &[u8]) -> Result<Token, PatternError> {
    let is_negated = matches!(rest.first(), Some(b'!' | b'^'));
    if is_negated {
        take(rest);
    }
    let mut members = [false; 256];
    // The last single byte, from which a dash would start a range.
    let mut range_start = None;
    // The first member is read before any `]` is looked for, so it may be a `]` itself.
    loop {
        if let Some(is_member) = parse_named_class(rest)? {
            for byte in (0..=u8::MAX).filter(is_member) {
                members[usize::from(byte)] = true;
            }
            range_start = None;
        } else if let (Some(low), [b'-', next, ..]) = (range_start, *rest)
            && *next != b']'
        {
            take(rest);
            for byte in low..=take_member(rest)? {
                members[usize::from(byte)] = true;
            }
            range_start = None;
        } else {
            let byte = take_member(rest)?;
            members[usize::from(byte)] = true;
            range_start = Some(byte);
        }
        if let Some(after) = rest.strip_prefix(b"]") {
            *rest = after;
            return Ok(one_of(|byte| members[usize::from(byte)] != is_negated));
        }
    }
}

fn take_member(rest: &mut &[u8]) -> Result<u8, PatternError> {
    match take(rest) {
        Some(b'\\') => take(rest),
        other => other,
    }
    .ok_or(PatternError::OpenClass)
}

type IsMember = fn(&u8) -> bool;

/// Reads a member like `[:digit:]`, if one comes next.
fn parse_named_class(rest: &mut &[u8]) -> Result<Option<IsMember>, PatternError> {
    let Some(inside) = rest.strip_prefix(b"[:") else { return Ok(None) };
    let end = inside.iter().position(|&byte| byte == b']').ok_or(PatternError::OpenClass)?;
    let Some(name) = inside[..end].strip_suffix(b":") else { return Ok(None) };
    *rest = &inside[end + 1..];
    Ok(Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| matches!(byte, b' ' | b'\t'),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| matches!(byte, b' '..=b'~'),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| matches!(byte, b' ' | b'\t'..=b'\r'),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => {
            return Err(PatternError::UnknownClass(String::from_utf8_lossy(name).into()));
        }
    }))
}

/// The regex matches `start`, which is regex text, and then the tokens up to the end.
pub(super) fn compile(start: &str, tokens: &[Token]) -> Result<Regex, PatternError> {
    let mut text = start.to_owned();
    for token in tokens {
        match token {
            Token::Byte(byte) => text += &format!(r"\x{byte:02x}"),
            Token::OneOf(bytes) if bytes.is_empty() => {
                return Err(PatternError::EmptyClass);
            }
            Token::OneOf(bytes) => {
                text += "[";
                for run in bytes.chunk_by(|low, high| high - low == 1) {
                    text += &format!(r"\x{:02x}-\x{:02x}", run[0], run[run.len() - 1]);
                }
                text += "]";
            }
            Token::AnyInName => text += "[^/]*",
            Token::Any => text += ".*",
        }
    }
    RegexBuilder::new(&(text + "$"))
        .unicode(false)
        .dot_matches_new_line(true)
        .size_limit(MAX_COMPILED_BYTES)
        .build()
        .map_err(|_| PatternError::TooLong)
}
