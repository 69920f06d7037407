//! What most commands need: the way to the fleet, the choice of hosts, output and questions.

pub(crate) mod connect;
pub(crate) mod history;
pub(crate) mod output;
pub(crate) mod prompt;
pub(crate) mod selection;

use std::io::Read;
use std::path::Path;

use covey_hosts::InvalidName;
use covey_spec::{JobSecrets, SecretString};

/// Reads a file as UTF-8, or in whatever encoding its byte order mark names.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    read_text_from(std::fs::File::open(path)?)
}

fn read_text_from(mut reader: impl Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A parser for an argument that names a user, a master or the like. `role` is what an error calls it.
pub(crate) fn name_parser(
    role: &'static str,
) -> impl Fn(&str) -> Result<String, InvalidName> + Clone {
    move |name| covey_hosts::check_name(role, name).map(|()| name.to_owned())
}

/// A file's text, without a byte order mark or the line ending that an editor or `echo` adds.
pub(crate) fn read_secret(path: &Path) -> anyhow::Result<SecretString> {
    let mut bytes = Vec::new();
    // A file in UTF-16 is longer than its text.
    let most = 4 * JobSecrets::MAX_BYTES;
    anyhow::ensure!(path != "-", "for stdin, write /dev/stdin");
    std::fs::File::open(path)?.take(most as u64).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() < most, "it is over 32 KiB; push it as a file");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(!is_malformed, "it is not text; encode it, as with base64");
    Ok(SecretString(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).into()))
}
