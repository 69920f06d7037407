//! Finds, in text for `cmd` or PowerShell, the few commands of Windows' that a built-in rule knows.

use super::shell::Command;

const KNOWN: [&str; 11] = [
    "rd",
    "rmdir",
    "del",
    "erase",
    "remove-item",
    "format",
    "format-volume",
    "clear-disk",
    "restart-computer",
    "stop-computer",
    "shutdown",
];
/// Programs that run the words after their options.
const WRAPPERS: [&str; 5] = ["cmd", "powershell", "pwsh", "call", "start"];
const SYSTEM: [&str; 6] = [
    "windows",
    r"windows\system32",
    "users",
    "program files",
    "program files (x86)",
    "programdata",
];
const SYSTEM_VARIABLES: [&str; 6] =
    ["systemdrive", "systemroot", "windir", "programfiles", "programdata", "userprofile"];

pub(super) fn is_shell(program: &str) -> bool {
    matches!(program, "cmd" | "powershell")
}

/// Returns the commands in the text, with their words in lower case.
pub(super) fn of_text(text: &str) -> Vec<Command> {
    let is_remark = |line: &&str| ["#", "::", "rem "].iter().any(|it| line.starts_with(it));
    let text = text.to_lowercase();
    let lines = text.lines().map(str::trim).filter(|line| !is_remark(line));
    lines.flat_map(|line| split(line, "&|;{}")).filter_map(|it| command(&it, true)).collect()
}

fn command(text: &str, may_nest: bool) -> Option<Command> {
    let words = split(text.trim().trim_start_matches('@'), " \t");
    let words = Vec::from_iter(words.iter().map(|it| it.trim_matches(['"', '\''])));
    let (program, rest) = words.split_first()?;
    let name = program.rsplit('\\').next()?.trim_end_matches(".exe").trim_end_matches(".com");
    if WRAPPERS.contains(&name) && may_nest {
        let inner = rest.iter().position(|it| !it.starts_with(['/', '-']))?;
        return command(&rest[inner..].join(" "), false);
    }
    let words = [name].into_iter().chain(rest.iter().copied()).map(String::from).collect();
    KNOWN.contains(&name).then_some(Command { words, writes: Vec::new() })
}

/// Splits the text at any of the `separators`, outside quotes.
fn split(text: &str, separators: &str) -> Vec<String> {
    let mut quote = None;
    let parts = text.split(|c| {
        if quote == Some(c) || (quote.is_none() && matches!(c, '"' | '\'')) {
            quote = quote.xor(Some(c));
        }
        quote.is_none() && separators.contains(c)
    });
    parts.filter(|part| !part.is_empty()).map(String::from).collect()
}

pub(super) fn removes_the_system(program: &str, rest: &[&str]) -> bool {
    let is_deep = |word: &&str| {
        if word.starts_with('/') {
            word.split('/').any(|it| it == "s")
        } else {
            word.len() > 1 && "-recurse".starts_with(word)
        }
    };
    matches!(program, "rd" | "rmdir" | "del" | "erase" | "remove-item")
        && rest.iter().any(is_deep)
        && rest.iter().any(|path| is_system(path))
}

pub(super) fn formats(program: &str, rest: &[&str]) -> bool {
    matches!(program, "format-volume" | "clear-disk")
        || (program == "format" && rest.iter().any(|it| below_drive(it) == Some("")))
}

/// Whether a path is a drive, or a folder of the system's, or all that is in one.
fn is_system(path: &str) -> bool {
    let path = path.trim_end_matches("*.*").trim_end_matches(['*', '\\', '/']);
    let variable =
        path.strip_prefix("$env:").or(path.strip_prefix('%').map(|it| it.trim_end_matches('%')));
    variable.is_some_and(|name| SYSTEM_VARIABLES.contains(&name))
        || below_drive(path).is_some_and(|it| it.is_empty() || SYSTEM.contains(&it))
}

fn below_drive(path: &str) -> Option<&str> {
    let below = path.strip_prefix(|c: char| c.is_ascii_lowercase())?.strip_prefix(':')?;
    Some(below.trim_start_matches(['\\', '/']))
}
