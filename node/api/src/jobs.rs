//! The bodies of requests and responses about jobs. A request with an unknown field is refused.

use std::collections::BTreeMap;
use std::fmt::Write;

use covey_hosts::Selection;
use covey_job::{Amount, HostId, HostResult, JobId, Pace, Pause, Priority, SourceFile, Summary};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    #[default]
    Ping,
    Exec,
    Push,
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
    /// For a push: the file that the submitter will serve, with its certificate's key.
    pub file: Option<SourceFile>,
    pub dest: Option<String>,
    /// For a push: where the submitter reads the file. It is kept only for a retry.
    pub source_path: Option<String>,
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
        let unset = [Value::Null, json!(false), json!([]), json!({})];
        json.as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|_, value| !unset.contains(value)));
        json
    }

    pub fn pace(&self) -> Pace {
        let Self { fanout, pause, max_errors, .. } = *self;
        Pace { fanout, batch: self.batch.clone(), pause, max_errors }
    }

    /// A field that is set, and belongs to another kind of job.
    pub fn foreign_field(&self) -> Option<&'static str> {
        use JobKind::{Exec, Push};
        let fields = [
            (Push, "file", self.file.is_some()),
            (Push, "dest", self.dest.is_some()),
            (Push, "source_path", self.source_path.is_some()),
            (Exec, "command", self.command.is_some()),
            (Exec, "argv", self.argv.is_some()),
            (Exec, "script", self.script.is_some()),
            (Exec, "cwd", self.cwd.is_some()),
            (Exec, "env", !self.env.is_empty()),
            (Exec, "ok_codes", self.ok_codes.is_some()),
            (Exec, "stdin", self.stdin),
            (Exec, "stdin_of", self.stdin_of.is_some()),
            (Exec, "cpus", self.cpus.is_some()),
            (Exec, "memory_bytes", self.memory_bytes.is_some()),
            (Exec, "priority", self.priority.is_some()),
        ];
        fields.into_iter().find(|&(kind, _, set)| set && kind != self.kind).map(|(_, name, _)| name)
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
    /// For a push: the size of the pieces that the source must serve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub piece_bytes: Option<u32>,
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

/// What a push's source tells the master.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case", deny_unknown_fields)]
pub enum SourceNews {
    TakerLost { host: HostId, error: String },
    Failed { error: String },
}
