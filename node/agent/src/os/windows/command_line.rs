//! Finds the program for a call, and writes the one line that it is given.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::facts::{cygwin, system_root};
use crate::os::Call;
use crate::os::windows_text::quoting::{for_batch, for_cygwin, for_program};

/// The extensions that are tried in turn after a name that has none of [`RUNNABLE`].
const IMPLIED: [&str; 4] = ["exe", "com", "bat", "cmd"];
const RUNNABLE: [&str; 6] = ["exe", "com", "bat", "cmd", "ps1", "sh"];
const BATCH_LINE: &str = "COVEY_BATCH_LINE";
const MAX_CMD_UNITS: usize = 8000;

/// Variables, keyed by the upper case of each name, which is also the order that Windows needs.
#[derive(Default)]
pub(super) struct Environment(pub(super) BTreeMap<String, (String, OsString)>);

impl Environment {
    pub(super) fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.to_uppercase(), (name.into(), value.into()));
    }

    pub(super) fn get(&self, upper_case: &str) -> OsString {
        self.0.get(upper_case).map(|(_, value)| value.clone()).unwrap_or_default()
    }
}

pub(super) struct CommandLine {
    pub(super) program: PathBuf,
    pub(super) line: String,
}

impl CommandLine {
    /// A relative name with a slash starts at `folder`. A bare one is never looked for there.
    pub(super) fn of(call: &Call, folder: &Path, env: &mut Environment) -> io::Result<Self> {
        let text =
            |words: &[OsString]| Vec::from_iter(words.iter().map(|it| it.to_string_lossy().into()));
        match call {
            Call::Shell(command) => Self::of_cmd(command.trim_end()),
            Call::Program { names, arguments } => {
                Self::of_program(&text(names), &text(arguments), folder, env)
            }
        }
    }

    fn of_cmd(command: &str) -> io::Result<Self> {
        if command.contains(['\r', '\n']) || command.encode_utf16().count() > MAX_CMD_UNITS {
            return Err(io::Error::other(
                "cmd takes one line of up to 8,000 characters; use --script",
            ));
        }
        let program = system_root().join(r"System32\cmd.exe");
        Ok(Self { program, line: format!("cmd.exe /d /e:on /v:off /s /c \"{command}\"") })
    }

    fn of_program(
        names: &[String],
        words: &[String],
        folder: &Path,
        env: &mut Environment,
    ) -> io::Result<Self> {
        match (names, words) {
            // A `#!` line names a place that Windows does not have.
            ([env_path], [name, rest @ ..])
                if env_path.starts_with('/') && env_path.ends_with("/env") =>
            {
                let mut named = name.split_whitespace().filter(|&it| it != "-S").map(String::from);
                let name = named.next().unwrap_or_default();
                Self::of_program(&[name], &Vec::from_iter(named.chain(rest.to_vec())), folder, env)
            }
            ([cmd], [script, rest @ ..]) if cmd == "cmd" && is_batch(script.as_ref()) => {
                Self::of_file(script.into(), rest, folder, env)
            }
            _ => {
                let path = names.iter().find_map(|name| find(name, folder, env));
                Self::of_file(path.ok_or(ErrorKind::NotFound)?, words, folder, env)
            }
        }
    }

    fn of_file(
        path: PathBuf,
        words: &[String],
        folder: &Path,
        env: &mut Environment,
    ) -> io::Result<Self> {
        let all = [&[path.to_string_lossy().into()], words].concat();
        if is_batch(&path) {
            let words: Result<Vec<_>, _> = all.iter().map(|it| for_batch(it)).collect();
            let line = words.map_err(io::Error::other)?.join(" ");
            Self::of_cmd(&line)?;
            env.set(BATCH_LINE, line);
            return Self::of_cmd(&format!("%{BATCH_LINE}%"));
        }
        let interpreters = match &*extension_of(&path) {
            "ps1" => ["powershell", "pwsh"],
            "sh" => ["bash", "sh"],
            _ => return Ok(Self::of_exe(path, words, env)),
        };
        Self::of_program(&interpreters.map(String::from), &all, folder, env).map_err(|error| {
            io::Error::other(format!("cannot start {}: {error}", interpreters.join(" or ")))
        })
    }

    fn of_exe(program: PathBuf, words: &[String], env: &mut Environment) -> Self {
        let mut line = vec![format!("\"{}\"", program.display())];
        let stem = program.file_stem().unwrap_or_default().to_ascii_lowercase();
        if let Some(bin) = program.parent().filter(|it| it.join("cygwin1.dll").exists()) {
            // Without this, a script's `find` and `sort` would be Windows' own.
            env.set("PATH", [bin.into(), env.get("PATH")].join(";".as_ref() as &std::ffi::OsStr));
            line.extend(words.iter().map(|it| for_cygwin(it)));
            return Self { program, line: line.join(" ") };
        }
        let is_script = words.first().is_some_and(|it| extension_of(it.as_ref()) == "ps1");
        if is_script && (stem == "powershell" || stem == "pwsh") {
            line.push("-NoProfile -NonInteractive -ExecutionPolicy Bypass -File".into());
        }
        line.extend(words.iter().map(|it| for_program(it)));
        Self { program, line: line.join(" ") }
    }
}

/// A path's extension, in lower case.
pub(super) fn extension_of(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn is_batch(path: &Path) -> bool {
    matches!(&*extension_of(path), "bat" | "cmd")
}

fn find(name: &str, folder: &Path, env: &Environment) -> Option<PathBuf> {
    let bare = match name {
        // A Unix path, as in a `#!` line, would be on the current drive, in whose root any user may make `\bin`.
        _ if name.starts_with('/') && !name.starts_with("//") => name.rsplit('/').next()?,
        _ if name.contains(['/', '\\']) => return runnable(&folder.join(name)),
        _ => name,
    };
    let path =
        Vec::from_iter(std::env::split_paths(&env.get("PATH")).filter(|it| it.is_absolute()));
    let places = match bare {
        // The `bash` in System32 starts a Linux machine, which has none of these files.
        "bash" | "sh" => {
            let cygwins = path.into_iter().filter(|it| it.join("cygwin1.dll").exists());
            Vec::from_iter(cygwins.chain(cygwin()))
        }
        _ => path.into_iter().chain(cygwin()).collect(),
    };
    places.into_iter().find_map(|place| runnable(&place.join(bare)))
}

/// Windows drops a name's last dots and spaces, and would then find a batch file where none was seen.
fn runnable(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    if RUNNABLE.contains(&&*extension_of(&path)) {
        path.is_file().then_some(path)
    } else {
        IMPLIED.iter().map(|it| path.with_added_extension(it)).find(|it| it.is_file())
    }
}
