//! Tells a command that needs `covey shell` from one that suits `covey exec`.

/// Programs that need a terminal whatever their arguments.
const FULL_SCREEN: [&str; 12] = [
    "vi", "vim", "nvim", "nano", "emacs", "less", "more", "htop", "watch", "passwd", "visudo",
    "top",
];
/// Programs that take commands from a terminal, and with no input end at once, as if all were well.
const INTERPRETERS: [&str; 17] = [
    "psql",
    "mysql",
    "mariadb",
    "sqlite3",
    "redis-cli",
    "mongosh",
    "sh",
    "bash",
    "zsh",
    "fish",
    "su",
    "python",
    "python3",
    "node",
    "irb",
    "tmux",
    "screen",
];

/// Whether a command looks like one that waits for a person.
pub(super) fn is_interactive(words: &[String]) -> bool {
    let text = words.join(" ");
    let words = Vec::from_iter(text.split_whitespace());
    // The program may come after `sudo` and its flags.
    let mut candidates = words.iter().take(if words.first() == Some(&"sudo") { 5 } else { 1 });
    let name_of = |word: &str| word.rsplit('/').next().unwrap_or(word).to_owned();
    let Some(at) = candidates
        .position(|word| FULL_SCREEN.iter().chain(&INTERPRETERS).any(|it| *it == name_of(word)))
    else {
        return matches!(words[..], ["sudo", "-i" | "-s"]);
    };
    let (program, arguments) = (name_of(words[at]), &words[at + 1..]);
    let has_flag = |flags: &[&str]| {
        arguments.iter().any(|word| flags.iter().any(|flag| word.starts_with(flag)))
    };
    match &*program {
        _ if text.contains(['|', '<']) => false,
        "top" => !has_flag(&["-b"]),
        "psql" | "mysql" | "mariadb" => !has_flag(&[
            "-c",
            "-f",
            "-e",
            "-l",
            "-A",
            "-t",
            "--command",
            "--file",
            "--execute",
            "--version",
        ]),
        program => FULL_SCREEN.contains(&program) || arguments.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_command_that_waits_for_a_person_counts_as_interactive() {
        let is_interactive = |command: &str| super::is_interactive(&[command.into()]);
        for command in [
            "psql",
            "sudo -u postgres psql shop",
            "/usr/bin/vim /etc/hosts",
            "bash",
            "top",
            "sudo -i",
        ] {
            assert!(is_interactive(command), "{command}");
        }
        for command in [
            "psql -c 'select 1'",
            "psql <dump",
            "bash deploy.sh",
            "top -bn1",
            "which psql",
            "uptime",
            "",
        ] {
            assert!(!is_interactive(command), "{command}");
        }
    }
}
