//! A pull: files go from each host to one sink.

use covey_chunking::FilterRules;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::transfer::{self, EndpointPath, TransferRequestError};
use super::{JobAction, JobRequest, RequestError};
use crate::{Endpoint, Pace, Pull, ReadOptions, STANDARD_STREAM};

/// How many hosts one sink downloads from at once. Each costs the sink a few threads and buffers.
const DEFAULT_FANOUT: u32 = 32;
const MAX_FANOUT: u32 = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PullRequest {
    /// The path on each host.
    pub source: Option<String>,
    /// Further sources, on the same machine as `source`. They all land in the folder `dest`.
    pub more_sources: Vec<String>,
    /// `HOST:PATH`, or else a path of the submitter's, where `-` is its stdout.
    pub dest: Option<String>,
    /// The pull takes no `dest`, and the master keeps its files for the submitter to download.
    pub on_master: bool,
    pub filter: FilterRules,
    /// The limit for each host.
    pub bytes_per_second: Option<u64>,
    /// Both ends read every byte, and trust no remembered hash.
    pub rehash: bool,
    /// Also sends owners, groups, set-id bits, ACLs, extended attributes, devices and FIFOs.
    pub archive: bool,
    /// With `archive`, owners and groups keep their numbers, and not their names.
    pub numeric_ids: bool,
}

impl PullRequest {
    pub fn sink_path(&self) -> Result<EndpointPath<'_>, TransferRequestError> {
        let dest = transfer::given_dest(self.dest.as_deref(), self.on_master)?;
        Ok(EndpointPath::parse(dest, self.on_master))
    }

    pub fn is_to_stdout(&self) -> bool {
        self.dest.as_deref() == Some(STANDARD_STREAM)
    }

    pub fn read_options(&self) -> ReadOptions {
        ReadOptions {
            archive: self.archive,
            numeric_ids: self.numeric_ids,
            live: false,
            contents_only: false,
        }
    }

    /// What hosts receive. `to` is the endpoint that [`Self::sink_path`] stands for.
    pub fn to_pull(&self, to: Endpoint) -> Result<Pull, TransferRequestError> {
        Ok(Pull {
            source: transfer::target_path(self.source()?)?,
            more_sources: self
                .more_sources
                .iter()
                .map(|it| transfer::target_path(it))
                .collect::<Result<_, _>>()?,
            filter: self.filter.clone(),
            to,
            dest: Pull::dest_per_host(self.sink_path()?.path())?,
            bytes_per_second: self.bytes_per_second,
            rehash: self.rehash,
            read_options: self.read_options(),
            to_stdout: self.is_to_stdout(),
        })
    }

    fn source(&self) -> Result<&str, TransferRequestError> {
        self.source.as_deref().ok_or(TransferRequestError::MissingPath)
    }
}

impl JobRequest {
    pub fn as_pull(&self) -> Option<&PullRequest> {
        match &self.action {
            JobAction::Pull(pull) => Some(pull),
            _ => None,
        }
    }
}

impl KindRules for PullRequest {
    fn describe(&self) -> String {
        let flag = if self.archive { "--archive " } else { "" };
        format!("pull {flag}{}", transfer::describe_paths(self.templates(), &self.filter))
    }

    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        request.secret_field()
    }

    fn check(&self, _request: &JobRequest) -> Result<(), RequestError> {
        transfer::check_filter_and_rate(&self.filter, self.bytes_per_second)?;
        transfer::check_read_options(self.read_options(), self.on_master)?;
        self.sink_path()?;
        self.source()?;
        transfer::check_size(&self.more_sources)?;
        let unfit = transfer::first_given([
            ("further source", !self.more_sources.is_empty()),
            ("--archive", self.archive),
        ]);
        match unfit.filter(|_| self.is_to_stdout()) {
            Some(name) => Err(TransferRequestError::NotForStdout(name).into()),
            None => Ok(()),
        }
    }

    fn adjust_pace(&self, pace: &mut Pace) {
        pace.fanout = Some(pace.fanout.unwrap_or(DEFAULT_FANOUT).min(MAX_FANOUT));
    }

    fn default_lost_after_ms(&self) -> u64 {
        transfer::DEFAULT_LOST_AFTER_MS
    }

    fn endpoint_path(&self) -> Option<EndpointPath<'_>> {
        self.sink_path().ok()
    }

    fn templates(&self) -> Vec<&String> {
        self.source.iter().chain(&self.more_sources).chain(&self.dest).collect()
    }
}
