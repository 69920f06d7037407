//! What the requests for a push and for a pull have in common.

use covey_chunking::{Filter, FilterError, FilterRules};

use crate::{
    ARTIFACT_SCHEME, PathTemplate, ReadOptions, ReferenceError, TemplateError, WriteOptionsError,
    split_host,
};

/// A transfer may be out of touch ten times as long as a command.
pub(super) const DEFAULT_LOST_AFTER_MS: u64 = 600_000;
/// A host that has died holds a stream or a live push up on all the others, until it is given up.
pub(super) const WINDOW_LOST_AFTER_MS: u64 = 30_000;
/// Sources on hosts go in the job, which must fit one message.
const MAX_SOURCES_BYTES: usize = 64 << 10;
pub const MIN_BYTES_PER_SECOND: u64 = 1000;
pub const MAX_COPIES: u32 = 100;

/// Where a push's source or a pull's sink is, and the path there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointPath<'a> {
    /// The submitter's own machine. The submitter must serve the job, with its certificate's key.
    Client(&'a str),
    /// The master, which stands in for the submitter.
    Master(&'a str),
    /// An artifact, by its reference.
    Artifact(&'a str),
    /// A host of the fleet, which the request gave as `written`.
    Host { name: &'a str, path: &'a str, written: &'a str },
}

impl<'a> EndpointPath<'a> {
    pub(super) fn parse(written: &'a str, on_master: bool) -> Self {
        match split_host(written) {
            _ if on_master => Self::Master(written),
            _ if written.starts_with(ARTIFACT_SCHEME) => Self::Artifact(written),
            (Some(name), path) => Self::Host { name, path, written },
            (None, _) => Self::Client(written),
        }
    }

    pub fn path(self) -> &'a str {
        match self {
            Self::Client(path)
            | Self::Master(path)
            | Self::Artifact(path)
            | Self::Host { path, .. } => path,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransferRequestError {
    #[error("a push or a pull needs a source and a dest")]
    MissingPath,
    #[error("it takes no dest, since Covey decides where it lands")]
    NeedlessDest,
    #[error(
        "{0:?} is a path on each chosen host, and cannot name one; choose hosts with -w, \
         or write ./ before a name with a colon"
    )]
    HostInTargetPath(String),
    #[error(transparent)]
    Filter(#[from] FilterError),
    #[error("bytes_per_second must be at least {MIN_BYTES_PER_SECOND}")]
    RateTooLow,
    #[error(transparent)]
    Mode(covey_types::UnitError),
    #[error("--delete spares what a filter leaves out, and --atomic does not; give one of them")]
    DeleteAndAtomicWithFilter,
    #[error("with for_upgrade, the agent decides how the file lands")]
    WriteOptionsForUpgrade,
    #[error(
        "archive is for files at a client or on a host: an upload, a download or an upgrade has no owners"
    )]
    ArchiveWithoutOwners,
    #[error("the sources must all be on one machine, and {0:?} is not where the first is")]
    SourcesApart(String),
    #[error("with on_master it takes one source, which may be a folder of uploads")]
    SeveralUploads,
    #[error(
        "the paths of the sources come to over 64 KiB; quote a wildcard, so that the host expands it"
    )]
    TooManySources,
    #[error("numeric_ids is for an archive")]
    NumericIdsWithoutArchive,
    #[error("with on_master it takes no shape")]
    ShapeOnMaster,
    #[error("cannot send it: {0}")]
    BadShape(String),
    #[error("a push needs either a source like HOST:PATH, or a shape")]
    NeitherHostNorShape,
    #[error("a source user is for a source like HOST:PATH")]
    SourceUserWithoutHost,
    #[error("a stream is one file with no name or rights of its own, and takes no {0}")]
    NotForStream(&'static str),
    #[error("`verify` and --diff compare files, and not a stream; save it to a file first")]
    StreamCompared,
    #[error("a stream has no name, so DEST must name a file, and {0:?} names a folder")]
    StreamIntoFolder(String),
    #[error(
        "a stream or a --live source is read once for all hosts, so they cannot take turns by -f or --batch"
    )]
    WindowWithTurns,
    #[error("write --from-exec as HOST:COMMAND, and give no other source")]
    BadFromExec,
    #[error("{0} is for the command of --from-exec")]
    NeedsFromExec(&'static str),
    #[error("the command of --from-exec cannot be run: {0}")]
    Producer(String),
    #[error("only one file can go to stdout, so the pull takes no {0}")]
    NotForStdout(&'static str),
    #[error("a push of an artifact takes no {0}")]
    NotForArtifact(&'static str),
    #[error("an artifact is one file or folder that stays as it is, so putting one takes no {0}")]
    NotForPut(&'static str),
    #[error("{0} is for a push with publish")]
    NeedsPublish(&'static str),
    #[error("an artifact has from 1 to {MAX_COPIES} copies")]
    Copies,
    #[error("a pull cannot go into an artifact; use `covey artifact put NAME:VERSION HOST:PATH`")]
    PullIntoArtifact,
    #[error(transparent)]
    Reference(#[from] ReferenceError),
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error(transparent)]
    WriteOptions(#[from] WriteOptionsError),
}

pub(super) fn check_filter_and_rate(
    filter: &FilterRules,
    bytes_per_second: Option<u64>,
) -> Result<(), TransferRequestError> {
    Filter::new(filter)?;
    if bytes_per_second.is_some_and(|rate| rate < MIN_BYTES_PER_SECOND) {
        return Err(TransferRequestError::RateTooLow);
    }
    Ok(())
}

/// The name of the first setting that is given.
pub(super) fn first_given<const N: usize>(
    settings: [(&'static str, bool); N],
) -> Option<&'static str> {
    settings.into_iter().find(|&(_, is_given)| is_given).map(|(name, _)| name)
}

pub(super) fn check_size(sources: &[String]) -> Result<(), TransferRequestError> {
    let size_bytes: usize = sources.iter().map(|path| path.len() + 1).sum();
    if size_bytes > MAX_SOURCES_BYTES { Err(TransferRequestError::TooManySources) } else { Ok(()) }
}

pub(super) fn check_read_options(
    ReadOptions { archive, numeric_ids, .. }: ReadOptions,
    has_no_owners: bool,
) -> Result<(), TransferRequestError> {
    match (archive, numeric_ids) {
        (true, _) if has_no_owners => Err(TransferRequestError::ArchiveWithoutOwners),
        (false, true) => Err(TransferRequestError::NumericIdsWithoutArchive),
        _ => Ok(()),
    }
}

/// The destination that a request gives or, if Covey chooses the destination, a placeholder.
pub(super) fn given_dest(
    dest: Option<&str>,
    is_chosen_by_covey: bool,
) -> Result<&str, TransferRequestError> {
    match dest {
        Some(_) if is_chosen_by_covey => Err(TransferRequestError::NeedlessDest),
        Some(dest) => Ok(dest),
        None if is_chosen_by_covey => Ok("."),
        None => Err(TransferRequestError::MissingPath),
    }
}

/// Checks the path that each target writes in a push, or reads in a pull.
pub(super) fn target_path(path: &str) -> Result<String, TransferRequestError> {
    if split_host(path).0.is_some() {
        return Err(TransferRequestError::HostInTargetPath(path.into()));
    }
    path.parse::<PathTemplate>()?;
    Ok(path.into())
}

/// A transfer's paths and filter, as the command line has them.
pub(super) fn describe_paths<'a>(
    paths: impl IntoIterator<Item = &'a String>,
    filter: &'a FilterRules,
) -> String {
    let paths = paths.into_iter().map(String::as_str);
    let matches = filter.matches.iter().flat_map(|rule| ["--match", rule]);
    let excludes = filter.exclude.iter().flat_map(|rule| ["--exclude", rule]);
    Vec::from_iter(paths.chain(matches).chain(excludes)).join(" ")
}
