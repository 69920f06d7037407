//! Capabilities: what a host's agent can do, and what a job requires of it.
//!
//! An agent ignores the fields of a spec that it does not know. A field that would be wrong to ignore
//! therefore comes with a capability, and a host that lacks the capability fails the job by that name.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A feature that covey 0.1 lacks, and that some jobs cannot do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    /// A push that only reports what it would change. Covey 0.1 compares no contents, and so
    /// misses some changes.
    DryRun,
    /// Exclusions with slashes, `**`, `?` or classes, read as rsync reads them. Covey 0.1 reads them
    /// otherwise, and would delete or send files that are excluded.
    RsyncExcludes,
    /// A transfer that keeps owners, attributes and special files.
    Archive,
    /// A push whose unchanged files become hard links to those of an earlier one.
    LinkDest,
    /// A transfer of more than one source.
    SeveralSources,
    /// A push of stdin or of a command's output, a pull to stdout, and a bridge for any payload with a window.
    Streams,
    /// A push of files that are in use.
    Live,
    /// A push that writes into the files that are there.
    InPlace,
    /// A change of a running transfer's rate.
    SetRate,
    /// Jobs and payloads that no relay can read.
    Encryption,
    /// A command on a terminal.
    Shell,
    /// Fetching, keeping and serving artifacts, and being the source of one.
    Artifacts,
    /// Running the instances of workloads.
    Workloads,
    /// A command that gets secrets which the master keeps.
    StoredSecrets,
}

impl Capability {
    pub const ALL: [Self; 14] = [
        Self::DryRun,
        Self::RsyncExcludes,
        Self::Archive,
        Self::LinkDest,
        Self::SeveralSources,
        Self::Streams,
        Self::Live,
        Self::InPlace,
        Self::SetRate,
        Self::Encryption,
        Self::Shell,
        Self::Artifacts,
        Self::Workloads,
        Self::StoredSecrets,
    ];

    /// The name on the wire and in messages. It is signed, so it never changes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::DryRun => "dry_run",
            Self::RsyncExcludes => "rsync_excludes",
            Self::Archive => "archive",
            Self::LinkDest => "link_dest",
            Self::SeveralSources => "several_sources",
            Self::Streams => "streams",
            Self::Live => "live",
            Self::InPlace => "inplace",
            Self::SetRate => "set_rate",
            Self::Encryption => "encryption",
            Self::Shell => "shell",
            Self::Artifacts => "artifacts",
            Self::Workloads => "workloads",
            Self::StoredSecrets => "stored_secrets",
        }
    }

    fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A set of capabilities, sent as a list of names. It allocates only for names from a newer version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// One bit for each [`Capability`].
    known: u32,
    /// The names that this version does not know, sorted and without repeats.
    unknown: Box<[String]>,
}

impl Capabilities {
    /// Every capability of this version.
    pub fn all() -> Self {
        Capability::ALL.into_iter().collect()
    }

    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut known = 0;
        let mut unknown = Vec::new();
        for name in names {
            match Capability::ALL.into_iter().find(|capability| capability.name() == name) {
                Some(capability) => known |= capability.bit(),
                None => unknown.push(name.to_owned()),
            }
        }
        unknown.sort_unstable();
        unknown.dedup();
        Self { known, unknown: unknown.into() }
    }

    pub fn is_empty(&self) -> bool {
        self.known == 0 && self.unknown.is_empty()
    }

    pub fn contains(&self, capability: Capability) -> bool {
        self.known & capability.bit() != 0
    }

    pub fn insert(&mut self, capability: Capability) {
        self.known |= capability.bit();
    }

    /// Adds each capability whose condition holds.
    pub(crate) fn extend_where(&mut self, cases: impl IntoIterator<Item = (bool, Capability)>) {
        for (_, capability) in cases.into_iter().filter(|&(holds, _)| holds) {
            self.insert(capability);
        }
    }

    /// The set without the names that this version does not know. A master keeps this much of a hello:
    /// it can require nothing else, and a host must not choose how much memory it takes.
    pub fn only_known(&self) -> Self {
        Self { known: self.known, unknown: Box::default() }
    }

    /// The name of the first capability in this set that `host` lacks.
    pub fn first_missing_from(&self, host: &Self) -> Option<&str> {
        if let Some(missing) = self.known().find(|&capability| !host.contains(capability)) {
            return Some(missing.name());
        }
        let is_missing = |name: &&String| host.unknown.binary_search(name).is_err();
        self.unknown.iter().find(is_missing).map(String::as_str)
    }

    /// Every name, sorted, so that all versions give the same list whichever names they know.
    pub fn names(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.known().map(Capability::name).collect();
        names.extend(self.unknown.iter().map(String::as_str));
        names.sort_unstable();
        names
    }

    fn known(&self) -> impl Iterator<Item = Capability> {
        Capability::ALL.into_iter().filter(|&capability| self.contains(capability))
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Capability>>(capabilities: I) -> Self {
        let mut set = Self::default();
        for capability in capabilities {
            set.insert(capability);
        }
        set
    }
}

impl Serialize for Capabilities {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.names().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Capabilities {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let names = Vec::<String>::deserialize(deserializer)?;
        Ok(Self::from_names(names.iter().map(String::as_str)))
    }
}

#[cfg(test)]
mod tests {
    use covey_types::cbor::{decode, encode};

    use super::*;

    #[test]
    fn a_name_from_a_newer_version_is_kept_and_is_missing_from_this_one() {
        let required: Capabilities = decode(&encode(&["xattrs", "dry_run", "acls"])).unwrap();
        assert!(required.contains(Capability::DryRun));
        assert_eq!(encode(&required), encode(&["acls", "dry_run", "xattrs"]));
        assert_eq!(required.first_missing_from(&Capabilities::all()), Some("acls"));
        assert_eq!(required.first_missing_from(&required), None);
        assert_eq!(required.only_known().names(), ["dry_run"]);
    }

    #[test]
    fn a_host_that_lists_nothing_lacks_everything() {
        let first_release = Capabilities::default();
        assert_eq!(Capabilities::all().first_missing_from(&first_release), Some("dry_run"));
        assert_eq!(first_release.first_missing_from(&first_release), None);
    }
}
