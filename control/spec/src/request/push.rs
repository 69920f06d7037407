//! A push: files go from one source to each host.

use std::collections::BTreeMap;

use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_types::{JobId, parse_mode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kind::KindRules;
use super::transfer::{self, EndpointPath, TransferRequestError};
use super::{ExecRequest, JobAction, JobRequest, RequestError, shorten};
use crate::{
    ArtifactReference, Endpoint, Exec, PathTemplate, Push, ReadOptions, WriteOptions, split_host,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PushRequest {
    /// A push's `source` may be `artifact://NAME:VERSION`. Otherwise it and a pull's `dest` are `HOST:PATH`, or else are the submitter's, who must then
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
    /// Like `rehearse`, but both ends read every byte, and a host that differs fails.
    pub verify: bool,
    /// With `rehearse` or `verify`, each change to a text file has a unified diff. It needs the right `pull`.
    pub diff: bool,
    /// Files may change or vanish while they are read.
    pub live: bool,
    /// Writes into each file that is there, once all of its new content has been verified.
    pub inplace: bool,
    /// `HOST:COMMAND`, in place of `source`. The command's stdout is sent, and lands only if it exits with 0.
    pub from_exec: Option<String>,
    /// Variables for the command.
    pub env: BTreeMap<String, String>,
    /// The command runs even if a rule for dangerous commands blocks it.
    pub allow_dangerous: bool,
    /// `NAME:VERSION`. The push takes no hosts and no `dest`, and its source becomes that artifact.
    pub publish: Option<String>,
    /// With `publish`, how many keepers must have it. The default is two, or one where there is one keeper.
    pub copies: Option<u32>,
}

impl PushRequest {
    /// For `from_exec`, the path is the command.
    pub fn source_path(&self) -> Result<EndpointPath<'_>, TransferRequestError> {
        if let Some(written) = &self.from_exec {
            return match split_host(written) {
                (Some(name), path) if self.source.is_none() && written.ends_with(path) => {
                    Ok(EndpointPath::Host { name, path, written })
                }
                _ => Err(TransferRequestError::BadFromExec),
            };
        }
        let source = self.source.as_deref().ok_or(TransferRequestError::MissingPath)?;
        Ok(EndpointPath::parse(source, self.on_master))
    }

    pub fn is_stream(&self) -> bool {
        self.from_exec.is_some() || self.shape.as_ref().is_some_and(|shape| shape.is_stream)
    }

    /// Whether the source reads each piece only once.
    pub fn has_window(&self) -> bool {
        self.is_stream() || self.live
    }

    /// Whether the push is a dry run or a `verify`, and so changes nothing.
    pub fn only_compares(&self) -> bool {
        self.dry_run_on_hosts || self.verify
    }

    /// Whether both ends read every byte.
    pub fn rehashes(&self) -> bool {
        self.rehash || self.verify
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
            dry_run: self.only_compares(),
            verify: self.verify,
            diff: self.diff,
            in_place: self.inplace,
            is_from_stdin: self.is_stream() && self.from_exec.is_none(),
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
        ReadOptions {
            archive: self.archive,
            numeric_ids: self.numeric_ids,
            live: self.live,
            contents_only: self.publish.is_some(),
        }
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
            rehash: self.rehashes(),
            read_options: self.read_options(),
            for_upgrade: self.for_upgrade,
            producer: self.producer()?.map(Box::new),
            payload_key: None,
            artifact: None,
        })
    }

    /// The command of `from_exec`, as a request of its own would have it.
    fn producer_request(&self) -> Result<Option<ExecRequest>, TransferRequestError> {
        if self.from_exec.is_none() {
            let given =
                [("--env", !self.env.is_empty()), ("--allow-dangerous", self.allow_dangerous)];
            return transfer::first_given(given)
                .map_or(Ok(None), |name| Err(TransferRequestError::NeedsFromExec(name)));
        }
        Ok(Some(ExecRequest {
            command: Some(self.source_path()?.path().into()),
            env: self.env.clone(),
            allow_dangerous: self.allow_dangerous,
            ..ExecRequest::default()
        }))
    }

    fn producer(&self) -> Result<Option<Exec>, TransferRequestError> {
        let exec = self.producer_request()?.map(|request| request.to_exec(None, 1));
        exec.transpose().map_err(|error| TransferRequestError::Producer(error.to_string()))
    }

    /// Fails if a stream has a setting that only files can have.
    pub fn check_stream(&self) -> Result<(), TransferRequestError> {
        if self.verify || self.diff {
            return Err(TransferRequestError::StreamCompared);
        }
        let unfit = transfer::first_given([
            ("further source", !self.more_sources.is_empty()),
            ("filter", self.filter != FilterRules::default()),
            ("--archive", self.archive),
            ("--delete", self.delete),
            ("--atomic", self.atomic),
            ("--link-dest", self.link_dest.is_some()),
            ("--live", self.live),
            ("--dry-run", self.dry_run_on_hosts),
            ("on_master", self.on_master),
            ("for_upgrade", self.for_upgrade),
        ]);
        match (unfit, self.dest()?) {
            (Some(name), _) => Err(TransferRequestError::NotForStream(name)),
            (None, dest) if dest.ends_with(['/', '\\']) => {
                Err(TransferRequestError::StreamIntoFolder(dest.into()))
            }
            (None, _) => Ok(()),
        }
    }

    /// The reference of the artifact that the push installs, if it does.
    pub fn artifact(&self) -> Option<&str> {
        if let Ok(EndpointPath::Artifact(reference)) = self.source_path() {
            Some(reference)
        } else {
            None
        }
    }

    /// Fails if a push of an artifact, or into one, has a setting that it cannot have.
    pub fn check_artifact(&self) -> Result<(), TransferRequestError> {
        let for_neither = transfer::first_given([
            ("further source", !self.more_sources.is_empty()),
            ("--archive", self.archive),
            ("--live", self.live),
            ("stream", self.is_stream()),
            ("for_upgrade", self.for_upgrade),
        ]);
        if let Some(reference) = self.artifact() {
            ArtifactReference::split(reference)?;
            let unfit = transfer::first_given([
                ("shape", self.shape.is_some()),
                ("publish", self.publish.is_some()),
            ]);
            if let Some(name) = for_neither.or(unfit) {
                return Err(TransferRequestError::NotForArtifact(name));
            }
        }
        let Some(reference) = &self.publish else {
            return self
                .copies
                .map_or(Ok(()), |_| Err(TransferRequestError::NeedsPublish("copies")));
        };
        ArtifactReference::split(reference)?;
        let has_write_options = self.write_options()? != WriteOptions::default();
        let has_wildcard = self.source.as_deref().is_some_and(crate::has_star_or_question_mark);
        match for_neither.or(transfer::first_given([
            ("setting for a destination", has_write_options),
            ("wildcard", has_wildcard),
        ])) {
            Some(name) => Err(TransferRequestError::NotForPut(name)),
            None if self.copies.is_some_and(|it| !(1..=transfer::MAX_COPIES).contains(&it)) => {
                Err(TransferRequestError::Copies)
            }
            None => Ok(()),
        }
    }

    fn dest(&self) -> Result<&str, TransferRequestError> {
        transfer::given_dest(self.dest.as_deref(), self.for_upgrade || self.publish.is_some())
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
            (_, None) if self.from_exec.is_some() => Ok(String::new()),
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
            (EndpointPath::Client(_) | EndpointPath::Master(_), None)
            | (EndpointPath::Artifact(_), _) => Ok(String::new()),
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

    /// Whether the job puts an artifact, and so has the master as its one target.
    pub fn is_put(&self) -> bool {
        self.as_push().is_some_and(|push| push.publish.is_some())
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
            (self.diff, "--diff "),
            (self.live, "--live "),
            (self.inplace, "--inplace "),
            (self.archive, "--archive "),
            (self.delete, "--delete "),
            (self.atomic, "--atomic "),
        ];
        let flags =
            String::from_iter(flags.iter().filter_map(|&(is_set, it)| is_set.then_some(it)));
        let paths = self.source.iter().chain(&self.more_sources).chain(&self.dest);
        let paths = transfer::describe_paths(paths, &self.filter);
        if let Some(reference) = &self.publish {
            return format!("artifact put {reference} {paths}");
        }
        let purpose = if self.for_upgrade { ", for an upgrade" } else { "" };
        let verb = if self.verify { "verify" } else { "push" };
        let producer = self.from_exec.as_ref().map(|it| format!(" --from-exec {it}"));
        format!("{verb} {flags}{paths}{purpose}{}", producer.unwrap_or_default())
    }

    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        if self.for_upgrade && request.options.run_as.is_some() {
            return Some("run_as");
        }
        request.secret_field()
    }

    fn check(&self, request: &JobRequest) -> Result<(), RequestError> {
        transfer::check_filter_and_rate(&self.filter, self.bytes_per_second)?;
        transfer::check_read_options(self.read_options(), self.on_master || self.for_upgrade)?;
        self.check_artifact()?;
        self.dest()?;
        if self.for_upgrade && self.write_options()? != WriteOptions::default() {
            return Err(TransferRequestError::WriteOptionsForUpgrade.into());
        }
        if self.is_stream() {
            self.check_stream()?;
        }
        if self.has_window() && request.options.pace().takes_turns() {
            return Err(TransferRequestError::WindowWithTurns.into());
        }
        if let Some(producer) = self.producer_request()? {
            producer.check(request)?;
        }
        self.more_sources_for_hosts()?;
        Ok(())
    }

    fn default_lost_after_ms(&self) -> u64 {
        if self.has_window() {
            transfer::WINDOW_LOST_AFTER_MS
        } else {
            transfer::DEFAULT_LOST_AFTER_MS
        }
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
        let producer = self.producer_request().into_iter().flatten();
        let of_producer = producer.flat_map(|exec| exec.audited_settings());
        settings.into_iter().filter_map(note).chain(of_producer).collect()
    }

    fn audited_content(&self) -> Vec<String> {
        self.producer_request()
            .into_iter()
            .flatten()
            .flat_map(|exec| exec.audited_content())
            .collect()
    }

    fn prepare_retry(&mut self, earlier: JobId, _include_lost: bool) {
        // A shape or a version already pins the files, and a source with a window is never the same twice.
        let is_pinned = self.shape.is_some() || self.artifact().is_some();
        self.same_source_as = (!is_pinned && !self.has_window()).then_some(earlier);
    }
}
