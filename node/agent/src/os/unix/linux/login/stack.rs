//! The modules that sshd's PAM stack runs for a login.

use std::path::Path;

const FOLDER: &str = "/etc/pam.d";
/// The stack for a host that has no sshd: what Debian's and Red Hat's packages of it would set up.
const USUAL_STACK: &str = "
    session required pam_limits.so
    session required pam_env.so
    session required pam_env.so envfile=/etc/default/locale";
/// This limit ends a loop of files that include each other.
const MAX_FILES: usize = 64;

type Read<'a> = &'a mut dyn FnMut(&Path) -> Option<Vec<u8>>;

pub(super) struct Module {
    /// The module's file, like `pam_env.so`.
    pub(super) name: String,
    arguments: Vec<String>,
}

impl Module {
    /// The value of the last `key=VALUE`.
    pub(super) fn option(&self, key: &str) -> Option<&str> {
        self.arguments.iter().rev().find_map(|it| it.strip_prefix(key)?.strip_prefix('='))
    }

    pub(super) fn has_flag(&self, flag: &str) -> bool {
        self.arguments.iter().any(|it| it == flag)
    }
}

/// The modules, in the order in which sshd runs them. A module counts even if an earlier one could skip it.
pub(super) fn of_sshd(read: Read) -> Vec<Module> {
    let text = read(&Path::new(FOLDER).join("sshd")).unwrap_or(USUAL_STACK.into());
    let mut walk = Walk { read, files_left: MAX_FILES, modules: Vec::new() };
    // Red Hat has pam_env among the `auth` modules, where it acts when sshd sets credentials.
    for kind in ["auth", "session"] {
        walk.visit(&text, kind);
    }
    walk.modules
}

struct Walk<'a> {
    read: Read<'a>,
    files_left: usize,
    modules: Vec<Module>,
}

impl Walk<'_> {
    fn visit(&mut self, text: &[u8], kind: &str) {
        for line in super::variables::logical_lines(text) {
            let line = String::from_utf8_lossy(&line);
            let (first, rest) = split_word(&line);
            if first == "@include" {
                self.include(rest.trim(), kind);
            }
            // A dash before the kind only keeps a missing module out of the log.
            if !first.trim_start_matches('-').eq_ignore_ascii_case(kind) {
                continue;
            }
            let (control, rest) = split_word(rest);
            let (path, arguments) = split_word(rest);
            if ["include", "substack"].iter().any(|it| it.eq_ignore_ascii_case(control)) {
                self.include(path, kind);
            } else {
                self.modules.push(Module {
                    name: path.rsplit('/').next().unwrap_or_default().into(),
                    arguments: arguments.split_whitespace().map(String::from).collect(),
                });
            }
        }
    }

    fn include(&mut self, name: &str, kind: &str) {
        if self.files_left > 0 {
            self.files_left -= 1;
            let text = (self.read)(&Path::new(FOLDER).join(name));
            self.visit(&text.unwrap_or_default(), kind);
        }
    }
}

/// Splits off the first word. A word in square brackets may hold spaces.
fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    let split = match text.strip_prefix('[') {
        Some(inside) => inside.split_once(']'),
        None => text.split_once(char::is_whitespace),
    };
    split.unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn modules(files: &[(&str, &str)]) -> Vec<String> {
        let mut read = |path: &Path| {
            files.iter().find(|it| Path::new(FOLDER).join(it.0) == path).map(|it| it.1.into())
        };
        let describe = |it: Module| format!("{} {}", it.name, it.option("a").unwrap_or("-"));
        of_sshd(&mut read).into_iter().map(describe).collect()
    }

    #[test]
    fn includes_are_followed_for_their_own_kind_and_auth_comes_first() {
        let sshd = "-session [success=1 default=ignore] /lib/one.so a=1 a=2 # a=3\n\
                    #session required no.so\nauth substack both\n@include more\naccount include both";
        let both = "auth required two.so \\\n a=4\nsession required no.so\naccount required no.so";
        assert_eq!(
            modules(&[("sshd", sshd), ("both", both), ("more", "session optional three.so")]),
            ["two.so 4", "one.so 2", "three.so -"]
        );
    }

    #[test]
    fn a_loop_ends_and_a_host_without_sshd_has_the_usual_stack() {
        assert!(modules(&[("sshd", "@include sshd\n@include sshd")]).is_empty());
        assert_eq!(modules(&[]), ["pam_limits.so -", "pam_env.so -", "pam_env.so -"]);
    }
}
