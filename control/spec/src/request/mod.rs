//! A job as a user submits it: the settings that all kinds share, and one struct for each kind.
//!
//! To add a kind, write its file in this folder and add a line to the list in `kind.rs`.

mod error;
mod exec;
mod flat;
mod flow;
mod kind;
mod options;
mod ping;
mod pull;
mod push;
mod shell;
mod stored;
#[cfg(test)]
mod tests;
mod transfer;
mod upgrade;

use covey_chunking::FilterRules;
use covey_hosts::Selection;
use covey_report::Status;
use covey_types::{JobId, cbor};
use serde::Serialize;
use serde_json::{Value, json};

pub use self::error::RequestError;
pub use self::exec::{ExecRequest, ExecRequestError, ScriptName};
pub use self::flow::FlowRequest;
pub use self::kind::{JobAction, JobKind};
pub use self::options::{JobOptions, JobTimeouts};
pub use self::ping::PingRequest;
pub use self::pull::PullRequest;
pub use self::push::PushRequest;
pub use self::shell::ShellRequest;
pub use self::stored::StoredRequest;
pub use self::transfer::{EndpointPath, MAX_COPIES, MIN_BYTES_PER_SECOND, TransferRequestError};
pub use self::upgrade::{UpgradeRequest, UpgradeRequestError};
use crate::{JobSecrets, Pace, SecretsSummary};

const MAX_DESCRIPTION_CHARS: usize = 200;

/// A job as it is submitted. In JSON it is one flat object, which `flat.rs` reads. The default is a ping of no hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct JobRequest {
    #[serde(flatten)]
    pub action: JobAction,
    #[serde(flatten)]
    pub selection: Selection,
    #[serde(flatten)]
    pub options: JobOptions,
    /// The master makes its checks, and starts nothing.
    pub dry_run: bool,
    /// The password and secrets that the submitter will seal for each host. The job waits for them.
    pub sealed: Option<SecretsSummary>,
    /// A password and secrets for the master to seal: see [`Self::take_secrets`]. They are never serialized.
    #[serde(skip)]
    pub plain_secrets: JobSecrets,
}

impl JobRequest {
    /// A request with no hosts, and with the default options.
    pub fn new(action: impl Into<JobAction>) -> Self {
        Self { action: action.into(), ..Self::default() }
    }

    pub fn with_selection(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Marks a request whose patterns a user has just given to this version. The mark is left out where it
    /// cannot matter, since a master of covey 0.1 refuses it.
    pub fn with_rsync_patterns(mut self) -> Self {
        // A step's pattern may be known only while the flow runs.
        let flow_has_patterns =
            self.as_flow().is_some_and(|flow| flow.text().contains("--exclude"));
        self.options.rsync_patterns = flow_has_patterns || self.narrowed_exclusion().is_some();
        self
    }

    fn narrowed_exclusion(&self) -> Option<&str> {
        self.filter()?.narrowed_exclusion()
    }

    pub fn kind(&self) -> JobKind {
        self.action.kind()
    }

    /// The request without the fields that are unset, which an older version might not know.
    pub fn to_json(&self) -> Value {
        flat::without_unset_fields(json!(self))
    }

    /// Makes the checks that need no knowledge of the fleet, apart from those of
    /// [`Self::pace`], of [`Self::timeouts`] and of the kind's `to_*` method.
    pub fn check(&self) -> Result<(), RequestError> {
        if let Some(field) = self.inapplicable_field() {
            return Err(RequestError::ForeignField { kind: self.kind(), field });
        }
        self.action.rules().check(self)?;
        if let Some(pattern) = self.narrowed_exclusion().filter(|_| !self.options.rsync_patterns) {
            return Err(RequestError::NarrowedExclusion(pattern.into()));
        }
        self.options.check()
    }

    /// A field that most kinds share, that is set, and that this kind does not take.
    pub fn inapplicable_field(&self) -> Option<&'static str> {
        self.action.rules().inapplicable_field(self)
    }

    /// The checked pace of the rollout, with the defaults of the job's kind.
    pub fn pace(&self) -> Result<Pace, RequestError> {
        let mut pace = self.options.pace();
        self.action.rules().adjust_pace(&mut pace);
        Ok(pace.validated()?)
    }

    /// The checked timeouts, with the defaults of the job's kind.
    pub fn timeouts(&self) -> Result<JobTimeouts, RequestError> {
        self.options.timeouts(self.action.rules().default_lost_after_ms())
    }

    /// Whether a path, or a flow's text, has a `{date}` macro and so needs the submitter's time zone.
    pub fn uses_date(&self) -> bool {
        self.action.rules().templates().iter().any(|text| text.contains("{date"))
    }

    /// Where a push's source or a pull's sink is.
    pub fn endpoint_path(&self) -> Option<EndpointPath<'_>> {
        self.action.rules().endpoint_path()
    }

    /// The path at the client of a push's source or a pull's sink, if that is where it is.
    pub fn client_path(&self) -> Option<&str> {
        match self.endpoint_path()? {
            EndpointPath::Client(path) => Some(path),
            EndpointPath::Master(_) | EndpointPath::Artifact(_) | EndpointPath::Host { .. } => None,
        }
    }

    /// The rules that choose a push's or a pull's files.
    pub fn filter(&self) -> Option<&FilterRules> {
        self.as_push().map(|push| &push.filter).or(self.as_pull().map(|pull| &pull.filter))
    }

    /// Whether the master stands in for the submitter, as a push's source or a pull's sink.
    pub fn is_on_master(&self) -> bool {
        matches!(self.endpoint_path(), Some(EndpointPath::Master(_)))
    }

    /// The job in words, for lists, alerts and the audit log. It is not shortened.
    pub fn describe(&self) -> String {
        self.action.rules().describe()
    }

    /// What the audit log says of the job besides its hosts and its description. A long record is cut
    /// short, so the parts whose length a user controls come after the `warnings`.
    pub fn audit_notes(&self, warnings: &[String]) -> Vec<String> {
        let rules = self.action.rules();
        let mut notes = Vec::from_iter(self.options.run_as.iter().map(|user| format!("as {user}")));
        notes.extend(rules.audited_settings());
        if let Some(sealed) = &self.sealed {
            if sealed.password {
                notes.push("with a password".into());
            }
            notes.extend(sealed.secrets.iter().map(|name| format!("with the secret {name}")));
        }
        notes.extend_from_slice(warnings);
        notes.extend(rules.audited_content());
        notes
    }

    /// Takes out a plain password and secrets, and leaves only their names, in `sealed`.
    pub fn take_secrets(&mut self) -> Result<Option<JobSecrets>, RequestError> {
        let secrets = std::mem::take(&mut self.plain_secrets);
        let Some(summary) = secrets.summary() else { return Ok(None) };
        if self.sealed.replace(summary).is_some() {
            return Err(RequestError::SealedAndPlainSecrets);
        }
        secrets.check()?;
        Ok(Some(secrets))
    }

    /// Turns the request of the ended job `id` into that of its retry: the same job on the hosts where
    /// it did not succeed or, for a flow, the same flow from where it failed.
    pub fn into_retry(mut self, id: JobId, include_lost: bool) -> Self {
        if self.kind() != JobKind::Flow && !self.is_put() {
            let is_retried =
                |&status: &Status| status != Status::Ok && (include_lost || status != Status::Lost);
            let statuses = Status::ALL.into_iter().filter(is_retried);
            self.selection.hosts = statuses.map(|status| format!("@job:{id}:{status}")).collect();
            self.options.skip_offline = false;
            self.options.retry_of = Some(id);
        }
        self.action.rules_mut().prepare_retry(id, include_lost);
        self
    }

    /// Whether a retry is also for the hosts that were lost.
    pub fn retries_lost_hosts(&self) -> bool {
        let suffix = format!(":{}", Status::Lost);
        self.selection.hosts.iter().any(|set| set.ends_with(&suffix))
    }

    /// Narrows a retry to those of its hosts that are in `set`.
    pub fn retried_only_on(mut self, set: &str) -> Self {
        // A set's operators apply from left to right, so `set` may have any of its own.
        self.selection.hosts.iter_mut().for_each(|retried| *retried = format!("{set}&{retried}"));
        self
    }

    /// Tells whether two uses of an idempotency key asked for the same job. Masters store this hash,
    /// so it must stay the same for the same request in every version.
    pub fn idempotency_hash(&self) -> blake3::Hash {
        // Daylight saving between two tries, or another shell, does not make it another request.
        let mut request = self.clone();
        request.dry_run = false;
        request.options.utc_offset_seconds = 0;
        request.options.rsync_patterns = false;
        request.options.retry_of = None;
        request.action.rules_mut().forget_client();
        blake3::hash(&cbor::encode(&request.to_json()))
    }

    /// The hash that a user's transfers share if the later one supersedes the earlier. Masters store it.
    pub fn supersession_hash(&self, user: &str) -> blake3::Hash {
        let (source, dest, dry_run_on_hosts) = match &self.action {
            JobAction::Push(push) => (&push.source, &push.dest, push.only_compares()),
            JobAction::Pull(pull) => (&pull.source, &pull.dest, false),
            _ => (&None, &None, false),
        };
        let fields = (user, self.kind(), source, dest, &self.options.run_as, dry_run_on_hosts);
        blake3::hash(&cbor::encode(&fields))
    }

    /// `secret` if the request has a secret, which only a command can be given.
    fn secret_field(&self) -> Option<&'static str> {
        self.sealed.as_ref().filter(|sealed| !sealed.secrets.is_empty()).map(|_| "secret")
    }

    /// The field to refuse in a job that takes neither a secret nor a password.
    fn secret_or_password_field(&self) -> Option<&'static str> {
        self.secret_field().or(self.sealed.as_ref().map(|_| "password"))
    }
}

/// Cuts a description, or another text of a user's, to a length that suits lists and the audit log.
pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_DESCRIPTION_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.trim_end().into(),
    }
}
