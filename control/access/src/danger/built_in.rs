//! The dangers that every fleet knows.

use super::shell::Command;
use super::{RuleAction, windows};

type Test = fn(&str, &[&str]) -> bool;

pub(super) const RULES: [(&str, RuleAction, Test); 7] = [
    ("remove-system", RuleAction::Block, removes_the_system),
    ("remove-variable", RuleAction::Warn, removes_under_a_variable),
    ("format", RuleAction::Block, formats),
    (OVERWRITE, RuleAction::Block, overwrites_a_device),
    ("reboot", RuleAction::Block, reboots),
    ("own-system", RuleAction::Block, changes_the_systems_modes),
    ("kill-all", RuleAction::Block, kills_everything),
];
const OVERWRITE: &str = "overwrite-device";
const SYSTEM: [&str; 13] = [
    "bin", "boot", "dev", "etc", "home", "lib", "lib64", "opt", "root", "sbin", "srv", "usr", "var",
];
const HARMLESS_DEVICES: [&str; 13] = [
    "null", "zero", "full", "random", "urandom", "std", "fd/", "shm/", "tty", "pts/", "tcp/",
    "udp/", "kmsg",
];

pub(super) fn matches(name: &str, test: Test, Command { words, writes }: &Command) -> bool {
    let words = Vec::from_iter(words.iter().map(String::as_str));
    let only_asks = words.iter().any(|word| matches!(*word, "--help" | "--version"));
    (name == OVERWRITE && writes.iter().any(|path| is_device(path)))
        || words.split_first().is_some_and(|(program, rest)| !only_asks && test(program, rest))
}

fn removes_the_system(program: &str, rest: &[&str]) -> bool {
    match program {
        "rm" => is_recursive(rest) && rest.iter().any(|path| is_system(path)),
        "find" => {
            let narrows =
                |it: &&str| it.starts_with('-') && !matches!(*it, "-delete" | "-xdev" | "-depth");
            rest.first().is_some_and(|it| is_system(it))
                && rest.contains(&"-delete")
                && !rest.iter().any(narrows)
        }
        _ => windows::removes_the_system(program, rest),
    }
}

/// Finds a removal under `$NAME/`, which is the root if the variable is unset. `${NAME:?}` is safe.
fn removes_under_a_variable(program: &str, rest: &[&str]) -> bool {
    let is_bare = |path: &&str| {
        let split = path.strip_prefix('$').and_then(|path| path.split_once('/'));
        let is_bare =
            split.is_some_and(|(name, below)| !name.contains(':') && matches!(below, "" | "*"));
        is_bare && !is_system(path)
    };
    program == "rm" && is_recursive(rest) && rest.iter().any(is_bare)
}

fn formats(program: &str, rest: &[&str]) -> bool {
    match program {
        "mkfs" | "mke2fs" | "blkdiscard" => true,
        "mkswap" => rest.iter().any(|path| is_device(path)),
        "wipefs" => rest.iter().any(|it| *it == "--all" || has_flag(it, &['a', 'o'])),
        _ => program.starts_with("mkfs.") || windows::formats(program, rest),
    }
}

fn overwrites_a_device(program: &str, rest: &[&str]) -> bool {
    match program {
        "dd" => rest.iter().filter_map(|word| word.strip_prefix("of=")).any(is_device),
        "shred" | "tee" => rest.iter().any(|path| is_device(path)),
        "cp" => rest.last().is_some_and(|path| is_device(path)),
        _ => false,
    }
}

fn reboots(program: &str, rest: &[&str]) -> bool {
    let verb = rest.iter().copied().find(|word| !word.starts_with('-'));
    match program {
        "reboot" | "halt" | "poweroff" | "restart-computer" | "stop-computer" => true,
        "shutdown" => {
            !rest.iter().any(|word| matches!(*word, "-c" | "-k" | "--show" | "/a" | "/A" | "/?"))
        }
        "init" | "telinit" => matches!(verb, Some("0" | "6")),
        "systemctl" => matches!(verb, Some("reboot" | "halt" | "poweroff" | "kexec")),
        _ => false,
    }
}

fn changes_the_systems_modes(program: &str, rest: &[&str]) -> bool {
    let is_deep = rest.iter().any(|it| *it == "--recursive" || has_flag(it, &['R']));
    let is_ones_own = |path: &str| {
        path.starts_with(['~', '$'])
            || path.strip_prefix("/home/").is_some_and(|it| it.starts_with(char::is_alphabetic))
    };
    matches!(program, "chmod" | "chown" | "chgrp")
        && is_deep
        && rest.iter().any(|it| is_system(it) && !is_ones_own(it))
}

fn kills_everything(program: &str, rest: &[&str]) -> bool {
    program == "killall5" || (program == "kill" && rest.len() > 1 && rest.last() == Some(&"-1"))
}

fn is_recursive(words: &[&str]) -> bool {
    words.iter().any(|word| *word == "--recursive" || has_flag(word, &['r', 'R']))
}

fn has_flag(word: &str, letters: &[char]) -> bool {
    word.starts_with('-') && !word.starts_with("--") && word.contains(letters)
}

/// Whether a path is the root, a home, or a folder of the system's, or all that is in one.
fn is_system(path: &str) -> bool {
    let (top, below) = path.split_once('/').unwrap_or((path, ""));
    let mut names = Vec::new();
    for name in below.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    while names.pop_if(|it| *it == "*").is_some() {}
    match (top, &names[..]) {
        ("$HOME" | "${HOME}", []) => true,
        (_, []) if top.starts_with('~') => true,
        ("", ["home", _] | ["usr", "bin" | "sbin" | "lib"] | ["var", "lib"]) => true,
        ("", []) => !path.is_empty(),
        ("", [name]) => SYSTEM.contains(name),
        _ => false,
    }
}

fn is_device(path: &str) -> bool {
    let name = path.strip_prefix("/dev/");
    name.is_some_and(|name| {
        name != "console" && !HARMLESS_DEVICES.iter().any(|it| name.starts_with(it))
    })
}
