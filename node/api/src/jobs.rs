//! The bodies of requests and responses about jobs. A request with an unknown field is refused.

use std::collections::BTreeMap;
use std::fmt::Write;

use covey_chunking::{FilterRules, Shape};
use covey_hosts::Selection;
use covey_job::{
    Amount, Confided, Hidden, HostResult, JobId, Pace, Pause, Placing, Priority, Sealed, Summary,
    parse_mode,
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    #[default]
    Ping,
    Exec,
    Push,
    Pull,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    pub kind: JobKind,
    #[serde(default, deserialize_with = "one_or_many")]
    pub hosts: Vec<String>,
    #[serde(default)]
    pub all: bool,
    #[serde(default, rename = "where", deserialize_with = "one_or_many")]
    pub filters: Vec<String>,
    #[serde(default, deserialize_with = "one_or_many")]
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
    #[serde(default)]
    pub filter: FilterRules,
    pub bytes_per_second: Option<u64>,
    /// For a push from the submitter: what it will send.
    pub shape: Option<Shape>,
    #[serde(default)]
    pub delete: bool,
    #[serde(default)]
    pub atomic: bool,
    pub owner: Option<String>,
    /// In octal.
    pub mode: Option<String>,
    pub basis: Option<String>,
    pub source_user: Option<String>,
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
    pub priority: Option<Priority>,
    #[serde(default)]
    pub allow_dangerous: bool,
    /// The master seals these two at once, and keeps neither.
    #[serde(default, skip_serializing)]
    pub password: Option<Hidden>,
    #[serde(default, skip_serializing)]
    pub secrets: BTreeMap<String, Hidden>,
    /// In their place: what the submitter will seal for each host. The job waits for that.
    pub sealed: Option<Sealed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScriptName {
    /// From [`StoredScript`].
    pub id: String,
    /// The file's name on each host. Its extension may choose the interpreter.
    pub name: String,
    #[serde(default)]
    pub args: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredScript {
    pub id: String,
    pub size_bytes: u64,
}

impl StoredScript {
    pub const MAX_BYTES: u64 = 256 << 20;
    pub const TOO_LARGE: &str = "a script can have at most 256 MiB; push a larger program instead";
}

/// How much of a job's input the master has, and whether it takes more.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InputState {
    pub bytes: u64,
    pub open: bool,
}

impl JobRequest {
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
    pub fn take_confided(&mut self) -> Result<Option<Confided>, String> {
        let confided =
            Confided { password: self.password.take(), secrets: std::mem::take(&mut self.secrets) };
        let Some(outline) = confided.outline() else { return Ok(None) };
        match self.sealed.replace(outline) {
            Some(_) => Err("give sealed, or else password and secrets".into()),
            None => confided.check().map(|()| Some(confided)),
        }
    }

    pub fn pace(&self) -> Pace {
        let Self { fanout, pause, max_errors, .. } = *self;
        Pace { fanout, batch: self.batch.clone(), pause, max_errors }
    }

    pub fn placing(&self) -> Result<Placing, String> {
        let Self { delete, atomic, rehearse, .. } = *self;
        if delete && atomic && self.filter != FilterRules::default() {
            return Err(
                "--delete spares what a filter leaves out, and --atomic does not; give one of them"
                    .into(),
            );
        }
        let mode = self.mode.as_deref().map(parse_mode).transpose()?;
        let placing = Placing {
            delete,
            atomic,
            owner: self.owner.clone(),
            mode,
            basis: self.basis.clone(),
            rehearse,
        };
        placing.check().map(|()| placing)
    }

    /// A field that is set, and belongs to another kind of job.
    pub fn foreign_field(&self) -> Option<&'static str> {
        let (exec, push) = (self.kind == JobKind::Exec, self.kind == JobKind::Push);
        let transfer = push || self.kind == JobKind::Pull;
        let fields = [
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
            (push, "rehearse", self.rehearse),
            (exec, "command", self.command.is_some()),
            (exec, "argv", self.argv.is_some()),
            (exec, "script", self.script.is_some()),
            (exec, "secret", self.sealed.as_ref().is_some_and(|it| !it.secrets.is_empty())),
            (exec || transfer, "password", self.sealed.is_some()),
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submitted {
    /// Absent after a dry run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<JobId>,
    pub hosts: u32,
    /// After a dry run: the hosts, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set: Option<String>,
    /// The hosts that `skip_offline` left out, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offline: Option<String>,
    /// The hosts that are offline and will be waited for, as one set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub absent: Option<String>,
    /// The idempotency key had been used, and this is that job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeat: bool,
    /// Nothing starts until a second person has approved it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_approval: bool,
    /// The rules for dangerous commands that it matches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    pub id: JobId,
    pub kind: JobKind,
    /// The job in a few words, for people.
    pub description: String,
    pub user: String,
    pub created: String,
    pub hosts: u32,
    /// Absent while the job runs.
    pub summary: Option<Summary>,
    /// The job is between two waves.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_approval: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approved_by: Option<String>,
    /// The hosts that are running, and those that have yet to start, each as one set. Lists leave
    /// them out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub running: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// How much of a command's input has come, and whether that is all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<InputState>,
    /// What was asked for, without the choice of hosts. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Value>,
    /// Results that came after their host was recorded as `lost`. Lists leave them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub late_results: Vec<HostResult>,
}

/// Which of a job's events to send.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EventsRequest {
    /// How many results the client already has.
    pub after: u32,
    /// How much stdout and stderr it already has from other hosts, like `web1:12:0,web2:7:3`.
    pub seen: String,
    /// With `false`, the stream ends at what has happened so far.
    pub follow: bool,
    pub output: bool,
    /// Only the output of this set of hosts.
    pub hosts: Option<String>,
    /// Output is not encoded, and follows its event's line.
    pub raw: bool,
    /// A task whose spool is full waits for this client.
    pub hold: bool,
}

impl Default for EventsRequest {
    fn default() -> Self {
        Self {
            after: 0,
            seen: String::new(),
            follow: true,
            output: true,
            hosts: None,
            raw: false,
            hold: false,
        }
    }
}

impl EventsRequest {
    pub fn seen(&self) -> Result<Vec<(String, [u64; 2])>, String> {
        let entry = |text: &str| {
            let ((host, stdout), stderr) = text
                .rsplit_once(':')
                .and_then(|(rest, last)| Some((rest.split_once(':')?, last)))?;
            Some((host.to_owned(), [stdout.parse().ok()?, stderr.parse().ok()?]))
        };
        let entries = self.seen.split_terminator(',').map(entry).collect::<Option<_>>();
        entries.ok_or_else(|| "seen must be like web1:12:0,web2:7:3".into())
    }

    pub fn set_seen<'a>(&mut self, seen: impl IntoIterator<Item = (&'a String, &'a [u64; 2])>) {
        self.seen.clear();
        for (host, [stdout, stderr]) in seen {
            _ = write!(self.seen, "{host}:{stdout}:{stderr},");
        }
    }
}
