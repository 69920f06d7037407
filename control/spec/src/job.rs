//! A job as its hosts see it.

use ciborium::Value;
use covey_types::{HostId, JobId, UnixMs};
use serde::{Deserialize, Serialize};

use crate::{Exec, Pull, Push, SecretsSummary, Upgrade};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: JobId,
    pub created_ms: UnixMs,
    /// The submitter's time zone, for dates in paths.
    pub utc_offset_seconds: i32,
    pub run_as: Option<String>,
    pub limit_ms: Option<u64>,
    pub lost_after_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<SecretsSummary>,
    pub task: Operation,
    /// The flow of which it is a step or, if that resumes another, the first of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<JobId>,
}

impl JobSpec {
    /// The job that paths and `COVEY_JOB` name, which is the same for all of a flow's steps.
    pub fn whole(&self) -> JobId {
        self.flow.unwrap_or(self.id)
    }

    /// Of an encoded one, even from a version whose other fields this one cannot read.
    pub fn id_of(spec: &[u8]) -> Option<JobId> {
        #[derive(Deserialize)]
        struct Start {
            id: JobId,
        }
        covey_types::cbor::decode::<Start>(spec).map(|it| it.id)
    }

    /// The bytes that hosts receive, and that a grant names by their hash.
    pub fn encode(&self) -> Vec<u8> {
        let Some(kind) = self.task.stricter_kind() else {
            return covey_types::cbor::encode(self).into();
        };
        let mut spec = Value::serialized(self).expect("a spec has only plain values");
        if let Some(own) = field(&mut spec, "task").and_then(|task| field(task, "kind")) {
            *own = kind.into();
        }
        covey_types::cbor::encode(&spec).into()
    }
}

fn field<'a>(map: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    map.as_map_mut()?
        .iter_mut()
        .find(|(key, _)| key.as_text() == Some(name))
        .map(|(_, value)| value)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Operation {
    Ping,
    Exec(Exec),
    #[serde(alias = "push_2")]
    Push(Push),
    #[serde(alias = "pull_2")]
    Pull(Pull),
    Upgrade(Upgrade),
    /// From a newer version. It fails on this host alone.
    #[serde(other)]
    Unknown,
}

impl Operation {
    /// The kind under which to send a transfer that covey 0.1 would get wrong, by deleting or sending what is
    /// excluded, or by writing in a dry run. That version ignores new fields, but fails a kind that it does not know.
    fn stricter_kind(&self) -> Option<&'static str> {
        match self {
            Self::Push(push) => {
                let hosts_filter = push.write_options.delete || push.from.host.is_some();
                (push.write_options.rehearse
                    || (hosts_filter && !push.filter.has_only_plain_names()))
                .then_some("push_2")
            }
            Self::Pull(pull) => (!pull.filter.has_only_plain_names()).then_some("pull_2"),
            _ => None,
        }
    }

    /// It brings, or starts, a new program for the agent.
    pub fn is_for_upgrade(&self) -> bool {
        matches!(self, Self::Upgrade(_) | Self::Push(Push { for_upgrade: true, .. }))
    }

    /// The host that is a transfer's source or sink.
    pub fn endpoint_host(&self) -> Option<HostId> {
        match self {
            Self::Push(Push { from: end, .. }) | Self::Pull(Pull { to: end, .. }) => end.host,
            _ => None,
        }
    }
}

/// Checks that a name can only name an entry of the folder that it is put in.
pub(crate) fn check_file_name(name: &str) -> Result<(), String> {
    let bad = matches!(name, "" | "." | "..") || name.contains(['/', '\0']) || name.len() > 1024;
    if bad { Err(format!("{name:?} is not a file name")) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use covey_chunking::FilterRules;
    use covey_types::Key;

    use super::*;
    use crate::Endpoint;

    #[test]
    fn only_a_transfer_that_the_first_release_would_get_wrong_has_another_kind() {
        for (pattern, kind) in
            [("*.log", "pull"), ("cache/", "pull"), ("/cache", "pull_2"), ("a**", "pull_2")]
        {
            let task = Operation::Pull(Pull {
                source: "a".into(),
                filter: FilterRules { exclude: vec![pattern.into()], ..FilterRules::default() },
                to: Endpoint { key: Key::new([1; 32]), host: None, user: None },
                dest: "b".into(),
                bytes_per_second: None,
            });
            let spec = JobSpec {
                id: JobId(1),
                created_ms: 0,
                utc_offset_seconds: 0,
                run_as: None,
                limit_ms: None,
                lost_after_ms: 0,
                sealed: None,
                task,
                flow: None,
            };
            let mut sent: Value = covey_types::cbor::decode(&spec.encode()).unwrap();
            assert_eq!(
                field(field(&mut sent, "task").unwrap(), "kind").unwrap().as_text(),
                Some(kind)
            );
            assert_eq!(covey_types::cbor::decode(&spec.encode()), Some(spec));
        }
    }
}
