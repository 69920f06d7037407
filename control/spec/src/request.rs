//! A job as it is submitted. A request with an unknown field is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use covey_chunking::{FilterRules, PayloadDescriptor};
use covey_hosts::Selection;
use covey_report::Status;
use covey_types::{JobId, parse_mode};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use crate::{
    Amount, CpuPriority, JobSecrets, Pace, Pause, SecretString, SecretsSummary, WriteOptions,
};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    #[default]
    Ping,
    Exec,
    Push,
    Pull,
    Flow,
    Upgrade,
}

impl std::fmt::Display for JobKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    pub kind: JobKind,
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(with = "crate::schema::Strings")]
    pub hosts: Vec<String>,
    #[serde(default)]
    pub all: bool,
    #[serde(default, rename = "where", deserialize_with = "one_or_many")]
    #[schemars(with = "crate::schema::Strings")]
    pub filters: Vec<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(with = "crate::schema::Strings")]
    pub exclude: Vec<String>,
    pub pick: Option<usize>,
    #[serde(default)]
    pub skip_offline: bool,
    #[serde(default)]
    pub dry_run: bool,
    pub run_as: Option<String>,
    pub wait_seconds: Option<f64>,
    pub lost_after_seconds: Option<f64>,
    pub limit_seconds: Option<f64>,
    pub fanout: Option<u32>,
    #[serde(default)]
    pub batch: Vec<Amount>,
    pub pause: Option<Pause>,
    pub max_errors: Option<Amount>,
    /// The submitter's time zone, for dates in paths.
    #[serde(default)]
    pub utc_offset_seconds: i32,
    /// For a push or a pull. A push's `source` and a pull's `dest` are `HOST:PATH`, or else are the
    /// submitter's, who must then serve the job with its certificate's key.
    pub source: Option<String>,
    pub dest: Option<String>,
    /// The master stands in for the submitter. A push's `source` is then among their uploads, and a pull,
    /// which takes no `dest`, is kept for them to download.
    #[serde(default)]
    pub on_master: bool,
    /// A push that takes no `dest`, and leaves its file with each agent for an `upgrade` to start.
    #[serde(default)]
    pub for_upgrade: bool,
    /// For an upgrade: the hash of the program, in hex.
    pub blake3: Option<String>,
    /// The text of that program's `.minisig` file.
    pub signature: Option<String>,
    /// How long it has to show that it works, before the old one is put back. The default is 30.
    pub healthy_seconds: Option<f64>,
    #[serde(default)]
    pub filter: FilterRules,
    pub bytes_per_second: Option<u64>,
    /// For a push from the submitter: what it will send.
    pub shape: Option<PayloadDescriptor>,
    #[serde(default)]
    pub delete: bool,
    #[serde(default)]
    pub atomic: bool,
    pub owner: Option<String>,
    /// In octal.
    pub mode: Option<String>,
    pub basis: Option<String>,
    pub source_user: Option<String>,
    /// For a push from `HOST:PATH`: it fails if the source is not as this earlier job delivered it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub same_source_as: Option<JobId>,
    /// Each host only says what the push would do.
    #[serde(default)]
    pub rehearse: bool,
    /// For an exec: one of these three.
    pub command: Option<String>,
    pub argv: Option<Vec<String>>,
    pub script: Option<ScriptName>,
    pub cwd: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub ok_codes: Option<Vec<u8>>,
    /// The submitter will send input, and then its end.
    #[serde(default)]
    pub stdin: bool,
    /// The input is that of this earlier job.
    pub stdin_of: Option<JobId>,
    pub cpus: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub priority: Option<CpuPriority>,
    #[serde(default)]
    pub allow_dangerous: bool,
    /// The master seals these two at once, and keeps neither.
    #[serde(default, skip_serializing)]
    pub password: Option<SecretString>,
    #[serde(default, skip_serializing)]
    pub secrets: BTreeMap<String, SecretString>,
    /// In their place: what the submitter will seal for each host. The job waits for that.
    pub sealed: Option<SecretsSummary>,
    /// For a flow: its text. The fields above that every kind has are defaults for its steps.
    pub flow: Option<String>,
    /// What lists and errors call the flow.
    pub name: Option<String>,
    #[serde(default)]
    pub params: BTreeMap<String, String>,
    /// For each `--script` in the flow, by its path: the stored script's id.
    #[serde(default)]
    pub scripts: BTreeMap<String, String>,
    /// For each `--hostfile` in the flow, by its path: the sets that it lists.
    #[serde(default)]
    pub hostfiles: BTreeMap<String, Vec<String>>,
    /// The submitter stays, to serve the steps that need its files or its secrets.
    #[serde(default)]
    pub attended: bool,
    /// An earlier run of the same flow, whose passed steps are not run again.
    pub resume: Option<JobId>,
    /// With `resume`: a step is also run again on the hosts that were lost.
    #[serde(default)]
    pub include_lost: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScriptName {
    /// As `POST /v1/scripts` gave it.
    pub id: String,
    /// The file's name on each host. Its extension may choose the interpreter.
    pub name: String,
    #[serde(default)]
    pub args: Vec<String>,
}

impl JobRequest {
    pub const TRANSFER_LOST_AFTER_MS: u64 = 600_000;

    /// Of a transfer that the master has accepted.
    pub fn transfer_lost_after(&self) -> Duration {
        let usual = Duration::from_millis(Self::TRANSFER_LOST_AFTER_MS);
        self.lost_after_seconds.map_or(usual, Duration::from_secs_f64)
    }

    pub fn selection(&self) -> Selection {
        let Self { hosts, all, filters, exclude, pick, .. } = self.clone();
        Selection { hosts, all, filters, exclude, pick }
    }

    pub fn with_selection(
        self,
        Selection { hosts, all, filters, exclude, pick }: Selection,
    ) -> Self {
        Self { hosts, all, filters, exclude, pick, ..self }
    }

    /// Without the fields that are unset, which an older version might not know.
    pub fn to_json(&self) -> Value {
        let mut json = json!(self);
        let unset =
            [Value::Null, json!(false), json!([]), json!({}), json!(FilterRules::default())];
        json.as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|_, value| !unset.contains(value)));
        json
    }

    /// Takes out a plain password and secrets, and leaves only their names.
    pub fn take_secrets(&mut self) -> Result<Option<JobSecrets>, String> {
        let secrets = JobSecrets {
            password: self.password.take(),
            secrets: std::mem::take(&mut self.secrets),
        };
        let Some(outline) = secrets.outline() else { return Ok(None) };
        match self.sealed.replace(outline) {
            Some(_) => Err("give sealed, or else password and secrets".into()),
            None => secrets.check().map(|()| Some(secrets)),
        }
    }

    /// The same as job `id`, with its input, for the hosts on which that did not succeed.
    pub fn again(self, id: JobId, include_lost: bool) -> Self {
        let is_retried =
            |&status: &Status| status != Status::Ok && (include_lost || status != Status::Lost);
        let statuses = Status::ALL.into_iter().filter(is_retried);
        Self {
            hosts: statuses.map(|it| format!("@job:{id}:{it}")).collect(),
            same_source_as: (self.kind == JobKind::Push && self.shape.is_none()).then_some(id),
            skip_offline: false,
            stdin: false,
            stdin_of: (self.stdin || self.stdin_of.is_some()).then_some(id),
            ..self
        }
    }

    pub fn pace(&self) -> Pace {
        let Self { fanout, pause, max_errors, .. } = *self;
        Pace {
            fanout,
            batch: self.batch.clone(),
            pause,
            max_errors,
            fixed_waves: self.kind == JobKind::Upgrade,
        }
    }

    pub fn write_options(&self) -> Result<WriteOptions, String> {
        let Self { delete, atomic, rehearse, .. } = *self;
        if delete && atomic && self.filter != FilterRules::default() {
            return Err(
                "--delete spares what a filter leaves out, and --atomic does not; give one of them"
                    .into(),
            );
        }
        let mode = self.mode.as_deref().map(parse_mode).transpose()?;
        let write_options = WriteOptions {
            delete,
            atomic,
            owner: self.owner.clone(),
            mode,
            basis: self.basis.clone(),
            rehearse,
        };
        write_options.check().map(|()| write_options)
    }

    /// The paths that may hold macros.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        [&self.source, &self.dest, &self.basis, &self.cwd].into_iter().flatten()
    }

    /// A field that is set, and belongs to another kind of job.
    pub fn foreign_field(&self) -> Option<&'static str> {
        let (exec, push) = (self.kind == JobKind::Exec, self.kind == JobKind::Push);
        let transfer = push || self.kind == JobKind::Pull;
        let (flow, upgrade) = (self.kind == JobKind::Flow, self.kind == JobKind::Upgrade);
        let fields = [
            (!flow, "hosts", self.selection() != Selection::default()),
            (flow, "flow", self.flow.is_some()),
            (flow, "name", self.name.is_some()),
            (flow, "params", !self.params.is_empty()),
            (flow, "scripts", !self.scripts.is_empty()),
            (flow, "hostfiles", !self.hostfiles.is_empty()),
            (flow, "attended", self.attended),
            (flow, "resume", self.resume.is_some()),
            (self.resume.is_some(), "include_lost", self.include_lost),
            (upgrade, "blake3", self.blake3.is_some()),
            (upgrade, "signature", self.signature.is_some()),
            (upgrade, "healthy_seconds", self.healthy_seconds.is_some()),
            (!upgrade && !self.for_upgrade, "run_as", self.run_as.is_some()),
            (push, "for_upgrade", self.for_upgrade),
            (transfer, "on_master", self.on_master),
            (transfer, "source", self.source.is_some()),
            (transfer, "dest", self.dest.is_some()),
            (transfer, "filter", self.filter != FilterRules::default()),
            (transfer, "bytes_per_second", self.bytes_per_second.is_some()),
            (push, "shape", self.shape.is_some()),
            (push, "delete", self.delete),
            (push, "atomic", self.atomic),
            (push, "owner", self.owner.is_some()),
            (push, "mode", self.mode.is_some()),
            (push, "basis", self.basis.is_some()),
            (push, "source_user", self.source_user.is_some()),
            (push, "same_source_as", self.same_source_as.is_some()),
            (push, "rehearse", self.rehearse),
            (exec, "command", self.command.is_some()),
            (exec, "argv", self.argv.is_some()),
            (exec, "script", self.script.is_some()),
            (exec || flow, "secret", self.sealed.as_ref().is_some_and(|it| !it.secrets.is_empty())),
            (exec || transfer || flow, "password", self.sealed.is_some()),
            (exec, "cwd", self.cwd.is_some()),
            (exec, "env", !self.env.is_empty()),
            (exec, "ok_codes", self.ok_codes.is_some()),
            (exec, "stdin", self.stdin),
            (exec, "stdin_of", self.stdin_of.is_some()),
            (exec, "cpus", self.cpus.is_some()),
            (exec, "memory_bytes", self.memory_bytes.is_some()),
            (exec, "priority", self.priority.is_some()),
            (exec, "allow_dangerous", self.allow_dangerous),
        ];
        fields.into_iter().find(|&(belongs, _, set)| set && !belongs).map(|(_, name, _)| name)
    }
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Either {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Either::deserialize(deserializer)? {
        Either::One(one) => vec![one],
        Either::Many(many) => many,
    })
}
