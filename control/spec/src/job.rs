//! A job as its hosts see it.

use ciborium::Value;
use covey_types::{HostId, JobId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    Capabilities, Capability, Endpoint, Exec, Pull, Push, ReadOptions, SecretsSummary, Upgrade,
    WriteOptions,
};

/// What a host is to do. A grant names the encoded spec by its hash, so no relay can alter it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: JobId,
    #[serde(rename = "created_ms")]
    pub created_at: Timestamp,
    /// The submitter's time zone, for dates in paths.
    pub utc_offset_seconds: i32,
    /// The OS user to act as. `None` stands for the agent's own user.
    pub run_as: Option<String>,
    pub limit_ms: Option<u64>,
    /// How long the master waits for word of a running job before it counts the host as lost.
    pub lost_after_ms: u64,
    /// Which secrets are sealed to each host, and sent just before its grant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed: Option<SecretsSummary>,
    #[serde(rename = "task")]
    pub operation: Operation,
    /// The flow of which this job is a step. If that flow resumes another, this is the first of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<JobId>,
    /// A host that lacks one of these capabilities fails the job. Covey 0.1 ignores this field, so
    /// the master also compares it with each host's hello before it grants the job.
    #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
    pub requires: Capabilities,
}

impl JobSpec {
    /// The id that `{job}` in a path and `COVEY_JOB` give: the flow's for a step, or else the job's own.
    pub fn outermost_id(&self) -> JobId {
        self.flow.unwrap_or(self.id)
    }

    /// An exclusion that hosts would apply, that spared more in covey 0.1, and that a master of 0.1 has
    /// accepted: any later master requires a capability for it.
    pub fn outdated_exclusion(&self) -> Option<&str> {
        let filter = match &self.operation {
            Operation::Push(push) => &push.filter,
            Operation::Pull(pull) => &pull.filter,
            _ => return None,
        };
        let lacks_requirement = self.operation.requirements().contains(Capability::RsyncExcludes)
            && !self.requires.contains(Capability::RsyncExcludes);
        filter.narrowed_exclusion().filter(|_| lacks_requirement)
    }

    /// Reads the id of an encoded spec, even from a version whose other fields this one cannot read.
    pub fn id_of(spec: &[u8]) -> Option<JobId> {
        #[derive(Deserialize)]
        struct OnlyId {
            id: JobId,
        }
        covey_types::cbor::decode::<OnlyId>(spec).map(|it| it.id)
    }

    /// The bytes that hosts receive, and that a grant names by their hash.
    pub fn encode(&self) -> Vec<u8> {
        let Some(kind) = self.operation.stricter_kind() else {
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
    #[serde(alias = "exec_2")]
    Exec(Exec),
    #[serde(alias = "push_2")]
    Push(Push),
    #[serde(alias = "pull_2")]
    Pull(Pull),
    Upgrade(Upgrade),
    /// A kind from a newer version. The job fails on this host alone.
    #[serde(other)]
    Unknown,
}

impl Operation {
    /// The capabilities that every host in this operation must have, a source or sink included.
    ///
    /// Every field is named here, so that whoever adds one must decide whether an older agent may ignore it.
    pub fn requirements(&self) -> Capabilities {
        let mut required = Capabilities::default();
        match self {
            Self::Push(
                push @ Push {
                    from,
                    filter,
                    read_options: ReadOptions { archive, live, contents_only, numeric_ids: _ },
                    artifact,
                    producer: _,
                    payload_key,
                    write_options:
                        WriteOptions {
                            delete,
                            dry_run,
                            link_dest,
                            in_place,
                            verify: _,
                            diff: _,
                            is_from_stdin: _,
                            atomic: _,
                            owner: _,
                            mode: _,
                            basis: _,
                        },
                    source,
                    more_sources,
                    shape: _,
                    dest: _,
                    bytes_per_second: _,
                    for_upgrade: _,
                    // An agent that does not know it remembers no hashes.
                    rehash: _,
                },
            ) => {
                let has_several_sources =
                    !more_sources.is_empty() || crate::has_star_or_question_mark(source);
                required.extend_where([
                    (*dry_run, Capability::DryRun),
                    (has_several_sources, Capability::SeveralSources),
                    (*archive, Capability::Archive),
                    (link_dest.is_some(), Capability::LinkDest),
                    (push.is_stream(), Capability::Streams),
                    (*live, Capability::Live),
                    (*in_place, Capability::InPlace),
                    (payload_key.is_some(), Capability::Encryption),
                    (artifact.is_some() || *contents_only, Capability::Artifacts),
                ]);
                // A client applies the filter itself. Hosts read it only to delete, or as the source.
                let hosts_filter = *delete || from.host.is_some();
                if hosts_filter && !filter.has_only_plain_names() {
                    required.insert(Capability::RsyncExcludes);
                }
            }
            Self::Pull(Pull {
                filter,
                read_options: ReadOptions { archive, numeric_ids: _, live: _, contents_only: _ },
                to_stdout,
                source,
                more_sources,
                to: _,
                dest: _,
                bytes_per_second: _,
                rehash: _,
            }) => {
                let has_several_sources =
                    !more_sources.is_empty() || crate::has_star_or_question_mark(source);
                required.extend_where([
                    (has_several_sources, Capability::SeveralSources),
                    (*archive, Capability::Archive),
                    (!filter.has_only_plain_names(), Capability::RsyncExcludes),
                    (*to_stdout, Capability::Streams),
                ]);
            }
            Self::Exec(Exec {
                program: _,
                cwd: _,
                env: _,
                ok_codes: _,
                stdin: _,
                limits: _,
                output_budget: _,
                rules: _,
                allow_dangerous: _,
                terminal,
                stored_secrets,
                beside,
            }) => required.extend_where([
                (terminal.is_some(), Capability::Shell),
                (!stored_secrets.is_empty(), Capability::StoredSecrets),
                (beside.is_some(), Capability::Workloads),
            ]),
            Self::Upgrade(Upgrade { blake3: _, signature: _, healthy_ms: _ })
            | Self::Ping
            | Self::Unknown => {}
        }
        required
    }

    /// The kind under which to send an operation that has requirements. Covey 0.1 ignores new fields,
    /// but fails a kind that it does not know.
    fn stricter_kind(&self) -> Option<&'static str> {
        match self {
            _ if self.requirements().is_empty() => None,
            Self::Exec(_) => Some("exec_2"),
            Self::Push(_) => Some("push_2"),
            Self::Pull(_) => Some("pull_2"),
            _ => None,
        }
    }

    /// Whether the operation brings, or starts, a new program for the agent.
    pub fn is_for_upgrade(&self) -> bool {
        matches!(self, Self::Upgrade(_) | Self::Push(Push { for_upgrade: true, .. }))
    }

    /// The command that targets run, or that a push's source does.
    pub fn command(&self) -> Option<&Exec> {
        match self {
            Self::Exec(exec) => Some(exec),
            Self::Push(push) => push.producer.as_deref(),
            Self::Ping | Self::Pull(_) | Self::Upgrade(_) | Self::Unknown => None,
        }
    }

    /// A push's source, or a pull's sink.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        match self {
            Self::Push(push) => Some(&push.from),
            Self::Pull(pull) => Some(&pull.to),
            Self::Ping | Self::Exec(_) | Self::Upgrade(_) | Self::Unknown => None,
        }
    }

    /// The host that is a transfer's source or sink, unless that is the client.
    pub fn endpoint_host(&self) -> Option<HostId> {
        self.endpoint()?.host
    }
}

#[cfg(test)]
mod tests {
    use covey_chunking::FilterRules;
    use covey_types::Key;

    use super::*;

    fn excluding(pattern: &str) -> FilterRules {
        FilterRules { exclude: vec![pattern.into()], ..FilterRules::default() }
    }

    fn endpoint(host: Option<HostId>) -> Endpoint {
        Endpoint { key: Key::new([1; 32]), host, user: None }
    }

    #[test]
    fn a_pull_requires_rsync_excludes_only_for_a_pattern_that_the_first_release_misreads() {
        for (pattern, is_required) in
            [("*.log", false), ("cache/", false), ("/cache", true), ("a**", true)]
        {
            let pull = Operation::Pull(Pull {
                to_stdout: false,
                source: "a".into(),
                filter: excluding(pattern),
                to: endpoint(None),
                dest: "b".into(),
                bytes_per_second: None,
                rehash: false,
                read_options: Default::default(),
                more_sources: Vec::new(),
            });
            let required = pull.requirements();
            assert_eq!(required.contains(Capability::RsyncExcludes), is_required, "{pattern}");
        }
    }

    #[test]
    fn a_push_requires_only_what_its_hosts_must_do() {
        let check = |source_host, write_options, expected: &[&str]| {
            let push = Operation::Push(Push {
                producer: None,
                payload_key: None,
                artifact: None,
                from: endpoint(source_host),
                source: "a".into(),
                filter: excluding("/cache"),
                shape: None,
                dest: "b".into(),
                write_options,
                bytes_per_second: None,
                rehash: false,
                read_options: Default::default(),
                more_sources: Vec::new(),
                for_upgrade: false,
            });
            assert_eq!(push.requirements().names(), expected);
        };
        let plain = WriteOptions::default;
        check(None, plain(), &[]);
        check(None, WriteOptions { dry_run: true, ..plain() }, &["dry_run"]);
        check(None, WriteOptions { delete: true, ..plain() }, &["rsync_excludes"]);
        check(None, WriteOptions { link_dest: Some("*".into()), ..plain() }, &["link_dest"]);
        check(Some(HostId(1)), plain(), &["rsync_excludes"]);
    }
}
