//! Jobs in words, for lists, alerts and the audit log.

use covey_api::JobRequest;
use covey_spec::{Exec, Operation, Program};

const MAX_DESCRIPTION_CHARS: usize = 200;

pub(super) fn describe(task: &Operation, request: &JobRequest) -> String {
    match task {
        Operation::Exec(Exec { program, .. }) => match program {
            Program::Shell(command) => format!("exec {command}"),
            Program::Argv(words) => format!("exec --argv {}", words.join(" ")),
            Program::Script(script, words) => {
                format!("exec --script {} {}", script.name, words.join(" "))
            }
        },
        Operation::Upgrade(upgrade) => {
            format!("upgrade to {}", blake3::Hash::from(*upgrade.blake3))
        }
        Operation::Push(push) if push.for_upgrade => {
            format!("push {}, for an upgrade", transfer_words(request))
        }
        Operation::Push(_) => format!("push {}", transfer_words(request)),
        Operation::Pull(_) => format!("pull {}", transfer_words(request)),
        Operation::Ping | Operation::Unknown => "ping".into(),
    }
}

pub(super) fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_DESCRIPTION_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.trim_end().into(),
    }
}

/// The paths, and the flags that decide what is written or removed.
fn transfer_words(request: &JobRequest) -> String {
    let JobRequest { rehearse, delete, atomic, source, dest, filter, .. } = request;
    let flags = [(rehearse, "--dry-run"), (delete, "--delete"), (atomic, "--atomic")];
    let flags = flags.into_iter().filter_map(|(is_given, flag)| is_given.then_some(flag));
    let matches = filter.matches.iter().flat_map(|rule| ["--match", rule]);
    let excludes = filter.exclude.iter().flat_map(|rule| ["--exclude", rule]);
    let paths = source.iter().chain(dest).map(String::as_str);
    Vec::from_iter(flags.chain(paths).chain(matches).chain(excludes)).join(" ")
}
