//! Works out how a shipped program is run, and undoes what an editor did to a script.

use serde::{Deserialize, Serialize};

use crate::elf::{ELF_MAGIC, ElfMachine};

const EXE_MAGIC: &[u8] = b"MZ";
const MAX_SHEBANG_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runner {
    /// The kernel runs the program. `machine` is only for the error when the kernel cannot.
    Elf { machine: String },
    /// Windows runs the program.
    Exe,
    /// The first of `programs` that the host has runs the script.
    Interpreter { programs: Vec<String>, argument: Option<String> },
}

/// Why a program cannot be run. Each variant has the program's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScriptError {
    #[error("{0} is empty")]
    Empty(String),
    #[error("{0} is an ELF file that is cut short")]
    TruncatedElf(String),
    #[error("the #! line of {0} names no interpreter")]
    BadShebang(String),
    #[error("{0} is not a program for Windows")]
    NotExe(String),
    #[error(
        "cannot tell how to run {0}: it is not ELF, has no #! line, and does not \
         end in .sh, .py, .pl, .exe, .bat, .cmd or .ps1"
    )]
    UnknownKind(String),
}

impl Runner {
    /// How much of a program's start is enough to judge it by.
    pub const HEAD_BYTES: usize = 64 << 10;

    /// `head` is the start of a program that has been through [`clean_script`].
    pub fn recognise(name: &str, head: &[u8]) -> Result<Self, ScriptError> {
        if head.is_empty() {
            return Err(ScriptError::Empty(name.into()));
        }
        if head.starts_with(ELF_MAGIC) {
            let cut_short = || ScriptError::TruncatedElf(name.into());
            let machine = ElfMachine::of_program(head).ok_or_else(cut_short)?.to_string();
            return Ok(Self::Elf { machine });
        }
        if let Some(rest) = head.strip_prefix(b"#!") {
            let line = rest.split(|&byte| byte == b'\n').next().unwrap_or_default();
            let line = str::from_utf8(line).map(str::trim).unwrap_or_default();
            if line.is_empty() || line.len() > MAX_SHEBANG_BYTES || line.contains('\0') {
                return Err(ScriptError::BadShebang(name.into()));
            }
            // As in the kernel, all that follows the interpreter is one argument.
            let (program, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
            let argument = Some(argument.trim().to_owned()).filter(|text| !text.is_empty());
            return Ok(Self::Interpreter { programs: vec![program.into()], argument });
        }
        let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
        let programs: &[&str] = match extension.as_deref() {
            Some("sh") => &["bash", "sh"],
            Some("py") => &["python3", "python"],
            Some("pl") => &["perl"],
            Some("bat" | "cmd") => &["cmd"],
            Some("ps1") => &["powershell", "pwsh"],
            Some("exe") if is_exe(head) => return Ok(Self::Exe),
            Some("exe") => return Err(ScriptError::NotExe(name.into())),
            _ => return Err(ScriptError::UnknownKind(name.into())),
        };
        let programs = programs.iter().map(|&program| program.into()).collect();
        Ok(Self::Interpreter { programs, argument: None })
    }
}

/// Whether a program that starts with `head` was saved with a byte order mark or with CRLF. A script with
/// plain line ends is left alone, since it may carry an archive or mean its carriage returns.
pub fn script_needs_cleaning(head: &[u8]) -> bool {
    !head.starts_with(ELF_MAGIC)
        && !is_exe(head)
        && (encoding_rs::Encoding::for_bom(head).is_some()
            || has_crlf_lines(head)
            || has_cr_lines(head))
}

/// Gives a script with no byte order mark, in UTF-8 if it was UTF-16, and with plain line ends.
pub fn clean_script(saved: &[u8]) -> Vec<u8> {
    let mut text = match encoding_rs::Encoding::for_bom(saved) {
        Some((encoding, mark)) if encoding == encoding_rs::UTF_8 => saved[mark..].to_vec(),
        Some((encoding, _)) => encoding.decode(saved).0.into_owned().into_bytes(),
        None => saved.to_vec(),
    };
    if has_crlf_lines(&text) {
        text = crlf_to_lf(&text);
    } else if has_cr_lines(&text) {
        text.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
    text
}

/// A script may start with `MZ` too, but has no NUL.
fn is_exe(head: &[u8]) -> bool {
    head.starts_with(EXE_MAGIC) && head.contains(&0)
}

fn has_cr_lines(head: &[u8]) -> bool {
    head.contains(&b'\r') && !head.contains(&b'\n')
}

/// Only the first line tells how a script was saved: later ones may be data, as in a here-document.
fn has_crlf_lines(head: &[u8]) -> bool {
    head.split_inclusive(|&byte| byte == b'\n').next().is_some_and(|it| it.ends_with(b"\r\n"))
}

/// Stops at the first line with a NUL, where an archive that the script carries has begun.
fn crlf_to_lf(script: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(script.len());
    let mut is_text = true;
    for line in script.split_inclusive(|&byte| byte == b'\n') {
        is_text &= !line.contains(&0);
        match line.strip_suffix(b"\r\n") {
            Some(start) if is_text => plain.extend(start.iter().chain(b"\n")),
            _ => plain.extend(line),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prepared(saved: &[u8]) -> Vec<u8> {
        if script_needs_cleaning(saved) { clean_script(saved) } else { saved.to_vec() }
    }

    fn runner(name: &str, saved: &[u8]) -> String {
        match Runner::recognise(name, &prepared(saved)) {
            Ok(Runner::Elf { machine }) => machine,
            Ok(Runner::Exe) => "Windows".into(),
            Ok(Runner::Interpreter { programs, argument }) => {
                format!("{} {argument:?}", programs.join("|"))
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn content_decides_and_then_the_extension() {
        let elf = b"\x7fELF\x01\x01\r\n\0\0\0\0\0\0\0\0\x02\0\x03\0";
        assert_eq!((runner("a.sh", elf), prepared(elf)), ("32-bit x86".into(), elf.to_vec()));
        assert_eq!(runner("a.py", b"#! /bin/sh\n"), "/bin/sh None");
        assert_eq!(
            runner("a", b"\xef\xbb\xbf#!/bin/env -S a  b\r\n"),
            r#"/bin/env Some("-S a  b")"#
        );
        let exe = b"MZ\x90\0mode.\r\r\n$";
        assert_eq!((runner("a.EXE", exe), prepared(exe)), ("Windows".into(), exe.to_vec()));
        assert_eq!(runner("a.exe", b"MZ=1"), "a.exe is not a program for Windows");
        assert_eq!(runner("a.cmd", b"@echo off\r\n"), "cmd None");
        assert_eq!(runner("A.PY", b"pass"), "python3|python None");
        assert_eq!(runner("a.sh", b"\xef\xbb\xbf"), "a.sh is empty");
        assert_eq!(runner("a.sh", b"#!\n"), "the #! line of a.sh names no interpreter");
        assert_eq!(runner("a", &elf[..19]), "a is an ELF file that is cut short");
        assert!(runner("sh", b"true").starts_with("cannot tell how to run sh"));
    }

    #[test]
    fn only_what_an_editor_added_is_taken_away() {
        for (saved, meant) in [
            (&b"a\r\nb '\r'\r\n\xe9"[..], &b"a\nb '\r'\n\xe9"[..]),
            (b"a\rb\r", b"a\nb\n"),
            (b"cat <<E\nGET /\r\nHost: a\r\n\r\nE\n", b"cat <<E\nGET /\r\nHost: a\r\n\r\nE\n"),
            (b"\xef\xbb\xbfcat <<E\na\r\nb\r\nE\n", b"cat <<E\na\r\nb\r\nE\n"),
            (b"a\r\nb\nc\r\n", b"a\nb\nc\n"),
            (b"exit\r\n\x1f\x8b\0\r\n\r\n", b"exit\n\x1f\x8b\0\r\n\r\n"),
            (b"\xff\xfea\0\r\0\n\0\xe9\0", "a\né".as_bytes()),
            (b"a\nb\ncat <<E\nGET /\r\nE\n", b"a\nb\ncat <<E\nGET /\r\nE\n"),
            (b"exit\n\0\r\n\r\n", b"exit\n\0\r\n\r\n"),
        ] {
            assert_eq!(prepared(saved), meant);
        }
    }
}
