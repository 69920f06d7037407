//! A push or a pull, as its hosts see it.

use covey_chunking::{Filter, FilterRules, PayloadDescriptor};
use covey_types::{CipherKey, HostId, Key};
use serde::{Deserialize, Serialize};

use crate::{ArtifactContent, ArtifactSource, Exec, PathTemplate, TemplateError};

/// The one end of a transfer that is not among its targets: a push's source, or a pull's sink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The key that the endpoint's links present, and that signs a source's piece hashes.
    pub key: Key,
    /// `None` for the client.
    pub host: Option<HostId>,
    pub user: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Push {
    pub from: Endpoint,
    /// The source's path as a [`PathTemplate`], if the source is a host. Otherwise it is empty.
    pub source: String,
    /// Further sources, like `source`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_sources: Vec<String>,
    pub filter: FilterRules,
    #[serde(default, skip_serializing_if = "ReadOptions::is_default")]
    pub read_options: ReadOptions,
    /// What the source will send. No target is granted the job until the source has given this.
    pub shape: Option<PayloadDescriptor>,
    /// The path on each target, as a [`PathTemplate`].
    pub dest: String,
    #[serde(rename = "placing")]
    pub write_options: WriteOptions,
    pub bytes_per_second: Option<u64>,
    /// Both ends read every byte, and trust no remembered hash.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rehash: bool,
    /// The file goes where the agent keeps its next program, whatever `dest` says.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub for_upgrade: bool,
    /// The command whose stdout the source sends, in place of any files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<Box<Exec>>,
    /// Encrypts the payload's hashes, and all that passes a bridge. Absent if a host of the job is too old to use it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload_key: Option<CipherKey>,
    /// With this, each host fetches the payload into its cache, and `from` has only the key that has signed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<ArtifactSource>,
}

impl Push {
    pub fn artifact_content(&self) -> Option<ArtifactContent> {
        let &ArtifactSource { id, family, .. } = self.artifact.as_ref()?;
        let (shape, payload_key) = self.shape.clone().zip(self.payload_key)?;
        Some(ArtifactContent { id, family, shape, signer: self.from.key, payload_key })
    }

    pub fn is_stream(&self) -> bool {
        self.producer.is_some() || self.shape.as_ref().is_some_and(|shape| shape.is_stream)
    }

    /// Whether the source reads each piece only once, and so must hold it until every host has it.
    pub fn has_window(&self) -> bool {
        self.is_stream() || self.read_options.live
    }
}

/// What a source sends, besides names, contents, modes and times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReadOptions {
    /// Owners, groups, set-id bits, extended attributes and special files are sent too.
    pub archive: bool,
    /// An archive has no names for its users and groups, so they keep their numbers.
    pub numeric_ids: bool,
    /// Files may change or vanish while they are read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub live: bool,
    /// A folder stands for its contents, with or without a slash at its end.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub contents_only: bool,
}

impl ReadOptions {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// What a push does at its destination, besides writing files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WriteOptions {
    pub delete: bool,
    pub atomic: bool,
    /// `USER`, `USER:GROUP` or `:GROUP`.
    pub owner: Option<String>,
    pub mode: Option<u16>,
    /// Where to find old files whose bytes can be reused, as a [`PathTemplate`] with wildcards.
    pub basis: Option<String>,
    /// Like `basis`, for folders whose unchanged files are to be linked to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_dest: Option<String>,
    /// Each host only says what it would do.
    #[serde(rename = "rehearse")]
    pub dry_run: bool,
    /// The dry run fails where it finds a difference, and does not ask whether the host could be written to.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub verify: bool,
    /// The dry run also shows how text files differ.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub diff: bool,
    /// A file that is there is written into, and not replaced.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_place: bool,
    /// The source is a pipe, which does not show whether its writer has failed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_from_stdin: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    /// The path on each target, as a [`PathTemplate`].
    pub source: String,
    /// Further sources, like `source`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_sources: Vec<String>,
    pub filter: FilterRules,
    #[serde(default, skip_serializing_if = "ReadOptions::is_default")]
    pub read_options: ReadOptions,
    pub to: Endpoint,
    /// The path at the sink, as a [`PathTemplate`] that differs for each host.
    pub dest: String,
    pub bytes_per_second: Option<u64>,
    /// Both ends read every byte, and trust no remembered hash.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rehash: bool,
    /// The sink cannot take back what it has written, so a file that changes must end the transfer at once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub to_stdout: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteOptionsError {
    #[error("{0:?} is not an owner like USER, USER:GROUP or :GROUP")]
    Owner(String),
    #[error(transparent)]
    BasisTemplate(#[from] TemplateError),
    #[error("bad {0}: {1}")]
    Glob(&'static str, covey_chunking::PatternError),
    #[error("the folder of --link-dest is the basis too; give one of them")]
    BasisAndLinkDest,
    #[error("--inplace changes files that {0} needs left as they are; give one of them")]
    InPlaceWith(&'static str),
    #[error("--diff is for --dry-run and `verify`")]
    DiffWithoutDryRun,
}

impl WriteOptions {
    pub fn check(&self) -> Result<(), WriteOptionsError> {
        if let Some(owner) = &self.owner
            && !is_owner(owner)
        {
            return Err(WriteOptionsError::Owner(owner.clone()));
        }
        if self.diff && !self.dry_run {
            return Err(WriteOptionsError::DiffWithoutDryRun);
        }
        for (flag, is_given) in
            [("--atomic", self.atomic), ("--link-dest", self.link_dest.is_some())]
        {
            if self.in_place && is_given {
                return Err(WriteOptionsError::InPlaceWith(flag));
            }
        }
        let (flag, glob) = match (&self.basis, &self.link_dest) {
            (None, None) => return Ok(()),
            (Some(basis), None) => ("--basis", basis),
            (None, Some(link_dest)) => ("--link-dest", link_dest),
            (Some(_), Some(_)) => return Err(WriteOptionsError::BasisAndLinkDest),
        };
        glob.parse::<PathTemplate>()?;
        Filter::glob(&glob.replace(['{', '}'], ""))
            .map_err(|error| WriteOptionsError::Glob(flag, error))?;
        Ok(())
    }

    /// Whether the push removes from the destination whatever the source does not have.
    pub fn removes(&self) -> bool {
        self.delete || self.atomic
    }
}

fn is_owner(text: &str) -> bool {
    text.len() < 512
        && !text.contains(char::is_control)
        && text.matches(':').count() < 2
        && !matches!(text, "" | ":")
}

impl Pull {
    /// Gives each host a folder of its own, unless `dest` already tells hosts apart.
    pub fn dest_per_host(dest: &str) -> Result<String, TemplateError> {
        if dest.parse::<PathTemplate>()?.names_the_host() {
            return Ok(dest.into());
        }
        Ok(format!("{}/{{host}}/", dest.trim_end_matches('/')))
    }
}

/// As a push's source this path stands for stdin, and as a pull's destination for stdout.
pub const STANDARD_STREAM: &str = "-";

/// Whether a path starts as `C:\`, `c:\` or `C:/` does. `c:/` is a path on the host `c`.
pub fn has_drive(path: &str) -> bool {
    matches!(
        path.as_bytes(),
        [b'A'..=b'Z', b':', b'\\' | b'/', ..] | [b'a'..=b'z', b':', b'\\', ..]
    )
}

/// Whether a source has `*` or `?`. A bracket does not count, since real names often have one.
pub fn has_star_or_question_mark(source: &str) -> bool {
    source.contains(['*', '?'])
}

/// Splits `HOST:PATH`. As in rsync, a local name with a colon needs a slash before it.
pub fn split_host(text: &str) -> (Option<&str>, &str) {
    if has_drive(text) {
        return (None, text);
    }
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once("]:"));
    let bracketed = bracketed.filter(|(ip, _)| ip.parse::<std::net::IpAddr>().is_ok());
    let named =
        || text.split_once(':').filter(|(host, _)| covey_hosts::check_name("", host).is_ok());
    match bracketed.or_else(named) {
        Some((host, "")) => (Some(host), "."),
        Some((host, path)) => (Some(host), path),
        None => (None, text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_comes_before_the_first_colon_and_any_slash() {
        assert_eq!(split_host("db1:/a:b"), (Some("db1"), "/a:b"));
        assert_eq!(split_host("[fd00::1]:"), (Some("fd00::1"), "."));
        assert_eq!(split_host(r"win1:C:\a"), (Some("win1"), r"C:\a"));
        assert_eq!(split_host("c:/a"), (Some("c"), "/a"));
        for local in [r"c:\a", "C:/a", "./a:b", "{date:%F}/x", "/a", ":a", "[a]:b"] {
            assert_eq!(split_host(local), (None, local));
        }
    }

    #[test]
    fn destinations_read_as_written() {
        let dests = ["a", "/", "{ip}.log", "{{host}}"].map(|it| Pull::dest_per_host(it).unwrap());
        assert_eq!(dests, ["a/{host}/", "/{host}/", "{ip}.log", "{{host}}/{host}/"]);
    }
}
