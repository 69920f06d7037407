//! Conversions between the API's types and the store's records.
//!
//! Each one names every field, so a new field of the API does not compile until someone has decided
//! whether, and how, it is stored.

use covey_api_types::{
    Alert, GrantRequest, Group, LabelRequest, QuotaRequest, Rules, ScheduledRun, Submitted,
    TopologyRequest, UserInfo, UserLimits,
};

use super::values::Proposal;
use crate::store::{
    AlertRecord, ChangeRecord, GroupRecord, LimitsRecord, RightsChange, RulesRecord, RunRecord,
    SubmissionAnswer, UserRecord,
};

impl From<&UserRecord> for UserInfo {
    fn from(user: &UserRecord) -> Self {
        let UserRecord { name, rights, limits, revoked, id: _, key: _, quotas: _ } = user.clone();
        let LimitsRecord { max_tasks, max_rate, needs_approval } = limits;
        let limits = UserLimits { max_tasks, max_rate, needs_approval };
        Self { name, rights, limits, revoked, certificate: None }
    }
}

impl From<RunRecord> for ScheduledRun {
    fn from(RunRecord { time, status, job, error }: RunRecord) -> Self {
        Self { time, status, job, error }
    }
}

impl From<AlertRecord> for Alert {
    fn from(record: AlertRecord) -> Self {
        let AlertRecord { kind, subject, detail, since, resolved, user } = record;
        Self { alert: kind, subject, detail, since, resolved, user }
    }
}

impl From<Rules> for RulesRecord {
    fn from(Rules { approve_above, approve_changes, dangerous }: Rules) -> Self {
        Self { approve_above, approve_changes, dangerous }
    }
}

impl From<RulesRecord> for Rules {
    fn from(RulesRecord { approve_above, approve_changes, dangerous }: RulesRecord) -> Self {
        Self { approve_above, approve_changes, dangerous }
    }
}

impl From<Submitted> for SubmissionAnswer {
    fn from(answer: Submitted) -> Self {
        let Submitted {
            id,
            hosts,
            offline,
            drained,
            absent,
            queued,
            awaits_approval,
            warnings,
            repeat: _,
            // Only a dry run has the last two, and a dry run is not stored.
            set: _,
            steps: _,
        } = answer;
        Self { id, hosts, offline, drained, absent, queued, awaits_approval, warnings }
    }
}

impl From<SubmissionAnswer> for Submitted {
    fn from(answer: SubmissionAnswer) -> Self {
        let SubmissionAnswer {
            id,
            hosts,
            offline,
            drained,
            absent,
            queued,
            awaits_approval,
            warnings,
        } = answer;
        Self {
            id,
            hosts,
            offline,
            drained,
            absent,
            queued,
            awaits_approval,
            warnings,
            ..Self::default()
        }
    }
}

/// A dry run is answered at once, and is never stored.
impl From<Proposal> for ChangeRecord {
    fn from(proposal: Proposal) -> Self {
        match proposal {
            Proposal::Grant { user, request } => {
                let GrantRequest {
                    right,
                    replace,
                    max_tasks,
                    max_rate,
                    needs_approval,
                    dry_run: _,
                } = request;
                let change = RightsChange { right, replace, max_tasks, max_rate, needs_approval };
                Self::Rights { user, change }
            }
            Proposal::Labels(LabelRequest { hosts, labels }) => Self::Labels { hosts, labels },
            Proposal::Group(Group { name, hosts }) => Self::Group(GroupRecord { name, hosts }),
            Proposal::RemoveGroup(name) => Self::RemoveGroup(name),
            Proposal::Topology(TopologyRequest { text, dry_run: _ }) => Self::Topology { text },
            Proposal::Rules(rules) => Self::Rules(rules.into()),
            Proposal::Workload(change) => Self::Workload(change),
            Proposal::Quota(QuotaRequest { user, priority, cpus, memory_bytes }) => {
                Self::Quota { user, priority, cpus, memory_bytes }
            }
            Proposal::RemoveQuota { user, priority } => Self::RemoveQuota { user, priority },
        }
    }
}

impl From<ChangeRecord> for Proposal {
    fn from(record: ChangeRecord) -> Self {
        let dry_run = false;
        match record {
            ChangeRecord::Rights { user, change } => {
                let RightsChange { right, replace, max_tasks, max_rate, needs_approval } = change;
                let request =
                    GrantRequest { right, replace, max_tasks, max_rate, needs_approval, dry_run };
                Self::Grant { user, request }
            }
            ChangeRecord::Labels { hosts, labels } => Self::Labels(LabelRequest { hosts, labels }),
            ChangeRecord::Group(GroupRecord { name, hosts }) => Self::Group(Group { name, hosts }),
            ChangeRecord::RemoveGroup(name) => Self::RemoveGroup(name),
            ChangeRecord::Topology { text } => Self::Topology(TopologyRequest { text, dry_run }),
            ChangeRecord::Rules(rules) => Self::Rules(rules.into()),
            ChangeRecord::Workload(change) => Self::Workload(change),
            ChangeRecord::Quota { user, priority, cpus, memory_bytes } => {
                Self::Quota(QuotaRequest { user, priority, cpus, memory_bytes })
            }
            ChangeRecord::RemoveQuota { user, priority } => Self::RemoveQuota { user, priority },
        }
    }
}

#[cfg(test)]
mod tests {
    use covey_types::cbor::{decode, encode};
    use serde_json::json;

    use super::*;

    /// Covey 0.1 stored a proposal as the API shows it.
    #[test]
    fn each_proposal_comes_back_from_its_record_and_from_that_of_the_first_release() {
        let rules = Rules { approve_above: Some(3), approve_changes: true, dangerous: Vec::new() };
        let request = GrantRequest { replace: true, max_rate: Some(2), ..GrantRequest::default() };
        let labels = [("rack".into(), "r1".into())].into();
        for proposal in [
            Proposal::Grant { user: "ann".into(), request },
            Proposal::Labels(LabelRequest { hosts: "web1".into(), labels }),
            Proposal::Group(Group { name: "web".into(), hosts: "web*".into() }),
            Proposal::RemoveGroup("web".into()),
            Proposal::Topology(TopologyRequest { text: "[zones.a]".into(), dry_run: false }),
            Proposal::Rules(rules),
        ] {
            for stored in [encode(&ChangeRecord::from(proposal.clone())), encode(&proposal)] {
                let record: ChangeRecord = decode(&stored).unwrap();
                assert_eq!(json!(Proposal::from(record)), json!(proposal));
            }
        }
    }
}
