//! What most commands need: the way to the fleet, the choice of hosts, output and questions.

pub(crate) mod connect;
pub(crate) mod history;
pub(crate) mod output;
pub(crate) mod prompt;
pub(crate) mod selection;

use std::path::Path;

use covey_hosts::InvalidName;

/// Reads a file as UTF-8, or in whatever encoding its byte order mark names.
pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    read_text_from(std::fs::File::open(path)?)
}

fn read_text_from(mut reader: impl std::io::Read) -> anyhow::Result<String> {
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
