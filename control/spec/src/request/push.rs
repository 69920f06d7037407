//! A push: files go from one source to each host.

use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_types::{JobId, parse_mode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::transfer::{self, EndpointPath, TransferRequestError};
use super::{JobAction, JobRequest, RequestError, shorten};
use crate::{Endpoint, PathTemplate, Push, ReadOptions, WriteOptions};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PushRequest {
    /// A push's `source` and a pull's `dest` are `HOST:PATH`, or else are the submitter's, who must then
    /// serve the job with its certificate's key.
    pub source: Option<String>,
    /// Further sources, on the same machine as `source`. They all land in the folder `dest`.
    pub more_sources: Vec<String>,
    pub dest: Option<String>,
    /// The master stands in for the submitter. A push's `source` is then among their uploads, and a pull,
    /// which takes no `dest`, is kept for them to download.
    pub on_master: bool,
    /// The push takes no `dest`, and leaves its file with each agent for an `upgrade` to start.
    pub for_upgrade: bool,
    pub filter: FilterRules,
    /// The limit for each host and direction.
    pub bytes_per_second: Option<u64>,
    /// Both ends read every byte, and trust no remembered hash.
    pub rehash: bool,
    /// Also sends owners, groups, set-id bits, ACLs, extended attributes, devices and FIFOs.
    pub archive: bool,
    /// With `archive`, owners and groups keep their numbers, and not their names.
    pub numeric_ids: bool,
    /// What the submitter will send, if the source is the submitter's.
    pub shape: Option<PayloadDescriptor>,
    /// Removes what the source does not have, except what the filter leaves out.
    pub delete: bool,
    /// Switches the whole folder at once.
    pub atomic: bool,
    /// `USER`, `USER:GROUP` or `:GROUP`.
    pub owner: Option<String>,
    /// The files' mode, in octal.
    pub mode: Option<String>,
    /// A glob for a file or folder on each host, whose bytes are reused.
    pub basis: Option<String>,
    /// A glob for folders on each host. Files that are unchanged in the newest become hard links to it.
    pub link_dest: Option<String>,
    /// The OS user that reads a source like `HOST:PATH`. The default is `run_as`.
    pub source_user: Option<String>,
    /// An earlier push from `HOST:PATH`. This one fails if the source is not as that one delivered it.
    pub same_source_as: Option<JobId>,
    /// Each host only says what the push would do.
    #[serde(rename = "rehearse")]
    pub dry_run_on_hosts: bool,
}

impl PushRequest {
    pub fn source_path(&self) -> Result<EndpointPath<'_>, TransferRequestError> {
        let source = self.source.as_deref().ok_or(TransferRequestError::MissingPath)?;
        Ok(EndpointPath::parse(source, self.on_master))
    }

    pub fn write_options(&self) -> Result<WriteOptions, TransferRequestError> {
        if self.delete && self.atomic && self.filter != FilterRules::default() {
            return Err(TransferRequestError::DeleteAndAtomicWithFilter);
        }
        let mode = self.mode.as_deref().map(parse_mode).transpose();
        let options = WriteOptions {
            delete: self.delete,
            atomic: self.atomic,
            owner: self.owner.clone(),
            mode: mode.map_err(TransferRequestError::Mode)?,
            basis: self.basis.clone(),
            link_dest: self.link_dest.clone(),
            dry_run: self.dry_run_on_hosts,
        };
        options.check()?;
        Ok(options)
    }

    /// Fails if the files are the client's, and it has not described them. A flow's step is exempt
    /// from this check, because its client lists the files only when the step begins.
    pub fn require_shape(&self) -> Result<(), TransferRequestError> {
        match self.source_path()? {
            EndpointPath::Client(_) if self.shape.is_none() => {
                Err(TransferRequestError::NeitherHostNorShape)
            }
            _ => Ok(()),
        }
    }

    pub fn read_options(&self) -> ReadOptions {
        ReadOptions { archive: self.archive, numeric_ids: self.numeric_ids }
    }

    /// What hosts receive. `from` is the endpoint that [`Self::source_path`] stands for.
    pub fn to_push(&self, from: Endpoint) -> Result<Push, TransferRequestError> {
        Ok(Push {
            from,
            source: self.source_for_hosts()?,
            more_sources: self.more_sources_for_hosts()?,
            filter: self.filter.clone(),
            shape: self.shape.clone(),
            dest: transfer::target_path(self.dest()?)?,
            write_options: self.write_options()?,
            bytes_per_second: self.bytes_per_second,
            rehash: self.rehash,
            read_options: self.read_options(),
            for_upgrade: self.for_upgrade,
        })
    }

    fn dest(&self) -> Result<&str, TransferRequestError> {
        transfer::given_dest(self.dest.as_deref(), self.for_upgrade)
    }

    /// The paths of `more_sources` if a host is the source. One empty path stands for a client's. Fails unless they are where `source` is.
    fn more_sources_for_hosts(&self) -> Result<Vec<String>, TransferRequestError> {
        let first = self.source_path()?;
        let mut paths = Vec::new();
        for written in &self.more_sources {
            match (first, EndpointPath::parse(written, self.on_master)) {
                (EndpointPath::Host { name, .. }, EndpointPath::Host { name: other, path, .. })
                    if name == other =>
                {
                    path.parse::<PathTemplate>()?;
                    paths.push(path.into());
                }
                (EndpointPath::Client(_), EndpointPath::Client(_)) => {}
                (EndpointPath::Master(_), _) => return Err(TransferRequestError::SeveralUploads),
                _ => return Err(TransferRequestError::SourcesApart(written.clone())),
            }
        }
        if let EndpointPath::Client(path) = first
            && (!self.more_sources.is_empty() || crate::has_star_or_question_mark(path))
        {
            paths.push(String::new());
        }
        transfer::check_size(&paths).map(|()| paths)
    }

    /// The source's path if a host is the source. Hosts are not told the client's or the master's paths.
    fn source_for_hosts(&self) -> Result<String, TransferRequestError> {
        match (self.source_path()?, &self.shape) {
            (EndpointPath::Host { path, .. }, None) => {
                path.parse::<PathTemplate>()?;
                Ok(path.into())
            }
            (EndpointPath::Host { .. }, Some(_)) => Err(TransferRequestError::NeitherHostNorShape),
            (EndpointPath::Master(_), Some(_)) => Err(TransferRequestError::ShapeOnMaster),
            _ if self.source_user.is_some() => Err(TransferRequestError::SourceUserWithoutHost),
            (EndpointPath::Client(_), Some(shape)) => match shape.check() {
                Ok(()) => Ok(String::new()),
                Err(error) => Err(TransferRequestError::BadShape(error.to_string())),
            },
            (EndpointPath::Client(_) | EndpointPath::Master(_), None) => Ok(String::new()),
        }
    }
}

impl JobRequest {
    pub fn as_push(&self) -> Option<&PushRequest> {
        match &self.action {
            JobAction::Push(push) => Some(push),
            _ => None,
        }
    }

    pub fn as_push_mut(&mut self) -> Option<&mut PushRequest> {
        match &mut self.action {
            JobAction::Push(push) => Some(push),
            _ => None,
        }
    }
}

impl KindRules for PushRequest {
    fn describe(&self) -> String {
        let flags = [
            (self.dry_run_on_hosts, "--dry-run "),
            (self.archive, "--archive "),
            (self.delete, "--delete "),
            (self.atomic, "--atomic "),
        ];
        let flags =
            String::from_iter(flags.iter().filter_map(|&(is_set, it)| is_set.then_some(it)));
        let paths = self.source.iter().chain(&self.more_sources).chain(&self.dest);
        let paths = transfer::describe_paths(paths, &self.filter);
        let purpose = if self.for_upgrade { ", for an upgrade" } else { "" };
        format!("push {flags}{paths}{purpose}")
    }

    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        if self.for_upgrade && request.options.run_as.is_some() {
            return Some("run_as");
        }
        request.secret_field()
    }

    fn check(&self, _request: &JobRequest) -> Result<(), RequestError> {
        transfer::check_filter_and_rate(&self.filter, self.bytes_per_second)?;
        transfer::check_read_options(self.read_options(), self.on_master || self.for_upgrade)?;
        self.dest()?;
        if self.for_upgrade && self.write_options()? != WriteOptions::default() {
            return Err(TransferRequestError::WriteOptionsForUpgrade.into());
        }
        self.more_sources_for_hosts()?;
        Ok(())
    }

    fn default_lost_after_ms(&self) -> u64 {
        transfer::DEFAULT_LOST_AFTER_MS
    }

    fn endpoint_path(&self) -> Option<EndpointPath<'_>> {
        self.source_path().ok()
    }

    fn templates(&self) -> Vec<&String> {
        [&self.source, &self.dest, &self.basis, &self.link_dest]
            .into_iter()
            .flatten()
            .chain(&self.more_sources)
            .collect()
    }

    fn audited_settings(&self) -> Vec<String> {
        let settings = [
            ("read as", &self.source_user),
            ("owner", &self.owner),
            ("mode", &self.mode),
            ("links to", &self.link_dest),
        ];
        let note = |(label, value): (&str, &Option<String>)| {
            Some(format!("{label} {}", shorten(value.as_ref()?)))
        };
        settings.into_iter().filter_map(note).collect()
    }

    fn prepare_retry(&mut self, earlier: JobId, _include_lost: bool) {
        // A shape already pins the files.
        self.same_source_as = self.shape.is_none().then_some(earlier);
    }
}
