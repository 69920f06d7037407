//! The scripts that a host's `sh` is given.
//!
//! A shell may read ahead, so each script is one command that prints [`READY`] when it has been read,
//! and nothing more is sent until then. All goes by stdin, so no token is in a process listing.

use anyhow::bail;

use crate::common::output::quote;
use crate::daemon::service::PACKAGED;

pub(super) const READY: &str = "covey-is-ready";

#[derive(Debug, PartialEq)]
pub(super) struct HostFacts {
    pub(super) system: String,
    pub(super) machine: String,
    pub(super) host_name: String,
    pub(super) is_root: bool,
    pub(super) has_package: bool,
}

pub(super) fn print_facts() -> String {
    let facts =
        format!("$(uname -s) $(uname -m) $(uname -n) $(id -u) $(ls {PACKAGED} 2>/dev/null)");
    format!("{{ echo; echo {facts}; echo {READY}; }}\n")
}

impl HostFacts {
    /// Reads the output of [`print_facts`] from the last line, since a login may have printed others first.
    pub(super) fn read(lines: &[String]) -> anyhow::Result<Self> {
        let line = lines.last().map_or("", String::as_str);
        let [system, machine, host_name, uid, package @ ..] = &Vec::from_iter(line.split(' '))[..]
        else {
            bail!("its shell did not run uname and id, but said {line:?}");
        };
        let [system, machine, host_name] = [system, machine, host_name].map(|it| it.to_string());
        Ok(Self {
            system,
            machine,
            host_name,
            is_root: *uid == "0",
            has_package: package == [PACKAGED],
        })
    }
}

/// Replaces the shell with one of root's. A plain `sudo sh` would leave nothing to say that the new shell is reading.
pub(super) fn become_root() -> String {
    format!("exec sudo -n sh -c 'echo {READY}; exec sh'\n")
}

/// Which covey does the installing.
#[derive(Clone, Copy)]
pub(super) enum Installer {
    /// The program of the Debian package.
    Packaged,
    /// The program that an earlier install has left.
    Installed,
    /// A program of this size, which follows the script.
    Sent { bytes: u64 },
}

pub(super) struct Install<'a> {
    pub(super) is_root: bool,
    pub(super) installer: Installer,
    pub(super) policy: Option<&'a str>,
    pub(super) token: &'a str,
    pub(super) flags: &'a [String],
}

impl Install<'_> {
    /// A program that is sent is written beside its final place, since `/tmp` often may not hold programs.
    pub(super) fn script(&self) -> String {
        let (binaries, settings) = if self.is_root {
            ("/usr/local/bin", "/etc/covey")
        } else {
            (r#""$HOME"/.local/bin"#, r#""$HOME"/.config/covey"#)
        };
        let mut lines = vec!["set -e; umask 022".to_owned()];
        let mut flags = Vec::from_iter(self.flags.iter().map(|it| quote(it)));
        lines.push(match self.installer {
            Installer::Packaged => format!("covey={PACKAGED}; echo {READY}"),
            Installer::Installed => format!(
                r#"covey={binaries}/covey; echo {READY}
                [ -x "$covey" ] || {{ echo "it is in the fleet, but has no $covey; give the settings to its agent yourself" >&2; exit 1; }}"#
            ),
            Installer::Sent { bytes } => format!(
                r#"mkdir -p {binaries}; covey=$(mktemp {binaries}/.covey.XXXXXX)
                trap 'rm -f "$covey"' EXIT; trap exit HUP PIPE TERM; echo {READY}; cat >"$covey"
                [ $(wc -c <"$covey") -eq {bytes} ] || {{ echo 'the program came in part' >&2; exit 1; }}
                chmod 700 "$covey"
                "$covey" --version >/dev/null || {{ echo 'give --binary a covey that runs there' >&2; exit 1; }}"#
            ),
        });
        let mut undo = String::new();
        if let Some(policy) = self.policy.map(quote) {
            lines.push(format!(
                r#"mkdir -p {settings}; policy={settings}/policy; printf %s {policy} >"$policy.new"
                rm -f "$policy.old"; [ ! -e "$policy.toml" ] || cp -p "$policy.toml" "$policy.old"
                mv "$policy.new" "$policy.toml""#
            ));
            flags.push(r#"--policy "$policy.toml""#.into());
            undo += r#" || { [ ! -e "$policy.old" ] || mv "$policy.old" "$policy.toml"; exit 1; }
                rm -f "$policy.old""#;
        }
        // The token has a line of its own, since a shell prints the line of a command that a signal has ended.
        lines.push(format!("export COVEY_TOKEN={}", quote(self.token)));
        lines.push(format!(r#""$covey" service install {} </dev/null{undo}"#, flags.join(" ")));
        format!("{{ {}\nexit; }}\n", lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_facts_are_on_the_last_line() {
        let read = |text: &str| HostFacts::read(&Vec::from_iter(text.lines().map(String::from)));
        let facts = read("Welcome to web1\nLinux i686 web1 1000").unwrap();
        assert_eq!((&*facts.machine, facts.is_root, facts.has_package), ("i686", false, false));
        let facts = read("Linux x86_64 web1 0 /usr/bin/covey").unwrap();
        assert_eq!((&*facts.host_name, facts.is_root, facts.has_package), ("web1", true, true));
        assert!(read("0").unwrap_err().to_string().contains("did not run uname"));
    }
}
