//! All that a job must pass before this host takes part: its grant, the journal, the policy, its seal
//! and a password.

use anyhow::ensure;
use covey_base::{frame, steady_ms};
use covey_pki::Identity;
use covey_report::{Outcome, Status};
use covey_spec::{JobSecrets, JobSpec, Operation, binding_of};
use covey_types::{HostId, JobId};
use covey_wire::{CheckedJob, Down, GRANT_PURPOSE, Grant, GrantError, Up};
use serde_bytes::ByteBuf;

use super::{News, Tasks};
use crate::journal::Stage;
use crate::os;

pub(super) const FORGOTTEN: &str =
    "the job is older than this host's journal, so it may have run before";
const MAX_HELD_ORDERS: usize = 4096;

/// A host may play both in one job.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Target,
    /// A transfer's source or sink.
    End,
}

/// A job's seal and its sealed body, which come just before its grant.
#[derive(Default)]
pub(super) struct Parcel {
    pub(super) seal: Option<(JobId, ByteBuf)>,
    pub(super) body: Option<(JobId, ByteBuf)>,
}

#[derive(Debug, thiserror::Error)]
#[error("its secrets were not sealed for this job and host")]
struct BadSeal;

/// A job whose password is being checked.
pub(super) struct Applicant {
    job: CheckedJob,
    secrets: JobSecrets,
    /// What the master has said since, taking it to have started.
    orders: Vec<Down>,
}

impl Tasks {
    /// Gives the result, if there is one that needs no record.
    pub(super) fn start(
        &mut self,
        id: JobId,
        spec: &[u8],
        grant: &[u8],
        by_ms: Option<u64>,
    ) -> Option<Outcome> {
        match self.journal.stage(id) {
            // It is running, or its result is on its way.
            Some(Stage::Receiving | Stage::Running(_) | Stage::Ended(_)) => return None,
            Some(Stage::Recorded(outcome)) => {
                let outcome = recall(outcome);
                self.raise_alarm(id, "refused a job that this host has already run".into());
                return Some(outcome);
            }
            Some(Stage::Repeatable) | None => {}
        }
        // The last supervisor of a command that never began may still be being let go.
        if self.pulled.contains_key(&id)
            || self.upgrading == Some(id)
            || self.commands.contains_key(&id)
            || self.applicants.contains_key(&(id, Part::Target))
        {
            return None;
        }
        let (status, error) = match self.check(id, spec, grant) {
            Err(error) => (Status::Denied, format!("{error:#}")),
            Ok(None) => return None,
            Ok(Some((job, _))) if let Some(error) = unsupported(&job) => {
                let outcome = Outcome::failed(error).with_code(covey_report::Reason::Unsupported);
                self.forestall(id, outcome);
                return None;
            }
            Ok(Some((job, _))) if job.operation == Operation::Ping => return Some(Outcome::ok()),
            Ok(Some((job, _))) if let Err(denial) = self.check_policy(&job) => {
                (Status::Denied, denial.to_string())
            }
            Ok(_) if self.journal.is_forgotten(id) => {
                self.raise_alarm(id, FORGOTTEN.into());
                return Some(Outcome::not_ok(Status::Lost, FORGOTTEN));
            }
            Ok(_) if by_ms.is_some_and(|by_ms| self.master_clock.at_least(steady_ms()) > by_ms) => {
                (
                    Status::Unreachable,
                    "the host or its link stalled, and the job came too late to start".into(),
                )
            }
            // It acts as no user, and so has no password.
            Ok(Some((job, secrets))) if job.operation.is_for_upgrade() => {
                self.take_part(Part::Target, &job, secrets);
                return None;
            }
            Ok(Some((job, secrets))) => {
                self.apply(Part::Target, job.run_as.clone(), job, secrets);
                return None;
            }
        };
        self.forestall(id, Outcome::not_ok(status, error));
        None
    }

    /// `None` if the grant is not the master's for this job and host, or its seal was lost with an earlier link.
    pub(super) fn check(
        &mut self,
        id: JobId,
        spec: &[u8],
        grant: &[u8],
    ) -> anyhow::Result<Option<(CheckedJob, JobSecrets)>> {
        let (known, parcel) = ((self.id, self.journal.epoch()), std::mem::take(&mut self.parcel));
        let checked =
            check_grant(&self.identity, known, id, spec, grant).and_then(|(job, grant)| {
                self.journal.raise_epoch(grant.epoch());
                if let Some(ms) =
                    grant.first_granted_at().filter(|_| job.operation != Operation::Ping)
                {
                    self.journal.note_late_grant(id, ms.as_ms());
                }
                let secrets = match (&job.sealed, parcel.seal, parcel.body) {
                    (None, ..) => JobSecrets::default(),
                    (_, Some((one, seal)), Some((other, body))) if [one, other] == [id; 2] => {
                        let text = self.identity.key().unseal(&seal, &binding_of(spec), &body);
                        let secrets = text.and_then(|text| frame::decode::<JobSecrets>(&text).ok());
                        let fits =
                            |it: &JobSecrets| it.summary() == job.sealed && it.check().is_ok();
                        secrets.filter(fits).ok_or(BadSeal)?
                    }
                    _ => return Ok(None),
                };
                Ok(Some((job, secrets)))
            });
        let Err(error) = checked else { return checked };
        // Anyone on the way can make up the others, for any id, and the true grant may yet come.
        let is_final = error.is::<BadSeal>()
            || matches!(
                error.downcast_ref(),
                Some(GrantError::Expired(_) | GrantError::OldEpoch | GrantError::Unreadable)
            );
        let error = error.context("refused the grant");
        self.raise_alarm(id, format!("{error:#}"));
        if is_final { Err(error) } else { Ok(None) }
    }

    fn check_policy(&self, job: &CheckedJob) -> anyhow::Result<()> {
        match job.operation.is_for_upgrade() {
            true => self.policy.check_upgrade().map_err(anyhow::Error::msg),
            false => self.check_user(&job.run_as),
        }
    }

    /// With no name, it is the agent's own user.
    pub(super) fn check_user(&self, name: &Option<String>) -> anyhow::Result<()> {
        let name = match name {
            _ if !self.policy.limits_users() => return Ok(()),
            Some(name) => name.clone(),
            None => os::Account::find(None)?.name,
        };
        self.policy.check_user(&name).map_err(anyhow::Error::msg)
    }

    /// Takes up the part at once, or else when `user`'s password has passed.
    pub(super) fn apply(
        &mut self,
        part: Part,
        user: Option<String>,
        job: CheckedJob,
        secrets: JobSecrets,
    ) {
        if !self.passwords.may_matter(&user) {
            return self.take_part(part, &job, secrets);
        }
        let check = self.passwords.clone().check(user, secrets.password.clone());
        let (id, news) = (job.id, self.newsman.clone());
        tokio::spawn(async move { _ = news.send(News::Password(id, part, check.await)) });
        self.applicants.insert((id, part), Applicant { job, secrets, orders: Vec::new() });
    }

    pub(super) fn handle_password(&mut self, id: JobId, part: Part, verdict: Result<(), String>) {
        let Some(Applicant { job, secrets, orders }) = self.applicants.remove(&(id, part)) else {
            return;
        };
        match (verdict, part) {
            (Ok(()), _) => {
                self.take_part(part, &job, secrets);
                orders.into_iter().for_each(|order| self.handle_message(order));
            }
            (Err(denial), Part::Target) => self.finish(id, Outcome::not_ok(Status::Denied, denial)),
            (Err(denial), Part::End) => {
                self.journal.close_end(id);
                self.fail_as_end(id, denial, true);
            }
        }
    }

    /// Gives the message back, unless it is for a part that has yet to be taken up.
    pub(super) fn hold_for_applicant(&mut self, message: Down) -> Option<Down> {
        let key = match message {
            Down::Uploaders { job, .. } | Down::BanPeer { job, .. } => (job, Part::Target),
            Down::Endpoint { job, message: covey_wire::ToEndpoint::Stop } => {
                if self.applicants.remove(&(job, Part::End)).is_some()
                    || self.ends.contains_key(&job)
                {
                    self.journal.close_end(job);
                }
                return Some(message);
            }
            Down::Endpoint { job, .. } => (job, Part::End),
            _ => return Some(message),
        };
        let Some(Applicant { orders, .. }) = self.applicants.get_mut(&key) else {
            return Some(message);
        };
        orders.extend(Some(message).filter(|_| orders.len() < MAX_HELD_ORDERS));
        None
    }

    /// Ends a job that has not started, so that no later grant can make the result untrue.
    pub(super) fn forestall(&mut self, job: JobId, outcome: Outcome) {
        self.applicants.remove(&(job, Part::Target));
        match self.journal.is_forgotten(job) {
            true => self.announce(job, Outcome::not_ok(Status::Lost, FORGOTTEN)),
            false => self.finish(job, outcome),
        }
    }

    pub(super) fn raise_alarm(&mut self, job: JobId, reason: String) {
        tracing::warn!(%job, "{reason}");
        self.send(Up::Alarm { job, reason: covey_report::plain_text(&reason) });
    }

    fn take_part(&mut self, part: Part, job: &CheckedJob, secrets: JobSecrets) {
        self.has_worked = true;
        // Nowhere else has it any use past its check.
        let password = secrets.password.clone().filter(|_| cfg!(windows));
        let started = match &job.operation {
            _ if part == Part::End => return self.start_as_end(job, password),
            task if task.is_for_upgrade() && !os::CAN_UPGRADE => Err(anyhow::anyhow!(
                "on Windows, an agent is upgraded by running the new program's `service install`"
            )),
            Operation::Exec(exec) => self.start_exec(job, exec, secrets, password),
            Operation::Pull(pull) => self.start_pull(job, pull, password),
            Operation::Push(push) if push.for_upgrade => self.start_staging(job, push),
            Operation::Push(push) => self.start_push(job, push, password),
            Operation::Upgrade(upgrade) => self.start_upgrade(job.id, upgrade.clone()),
            Operation::Ping | Operation::Unknown => Err(anyhow::anyhow!(
                "covey {} on this host does not know this kind of job",
                env!("CARGO_PKG_VERSION")
            )),
        };
        if let Err(error) = started {
            self.finish(job.id, Outcome::failed(error));
        }
    }
}

/// Names the first capability that the job requires and this agent lacks.
pub(super) fn unsupported(job: &JobSpec) -> Option<String> {
    let missing = job.requires.first_missing_from(&covey_spec::Capabilities::all())?;
    Some(format!("covey {} on this host lacks the capability {missing}", env!("CARGO_PKG_VERSION")))
}

/// What to tell a master that has lost a result which it once had.
pub(super) fn recall(recorded: &Option<Box<Outcome>>) -> Outcome {
    recorded
        .as_deref()
        .cloned()
        .unwrap_or_else(|| Outcome::not_ok(Status::Lost, "this host has already run the job"))
}

/// `epoch` is the host's newest.
pub(crate) fn check_grant(
    identity: &Identity,
    (host, epoch): (HostId, u64),
    id: JobId,
    spec: &[u8],
    grant: &[u8],
) -> anyhow::Result<(CheckedJob, Grant)> {
    let grant: Grant = identity.open(GRANT_PURPOSE, grant)?;
    ensure!(JobSpec::id_of(spec) == Some(id), "it is for another job");
    let job = grant.check(covey_base::wall_time(), epoch, host, spec)?;
    Ok((job, grant))
}

#[cfg(test)]
mod tests {
    use covey_base::unix_ms;
    use covey_pki::{Principal, testing};
    use covey_wire::HostSecret;

    use super::*;
    use crate::Config;
    use crate::host::Reach;
    use crate::journal::Journal;

    #[tokio::test]
    async fn a_job_that_was_denied_as_expired_stays_denied() {
        let (fleet, data) = (testing::authority(), tempfile::tempdir().unwrap());
        let [master, host] =
            [Principal::Master(1), Principal::Host(1)].map(|it| testing::identity(&fleet, it));
        Journal::create(data.path()).unwrap();
        let config = Config { data: data.path().into(), ..Config::default() };
        let (reach, journal) =
            (Reach::new(([127, 0, 0, 1], 1).into(), None), Journal::open(data.path(), 0));
        let mut tasks = Tasks::new(
            host.into(),
            ("test".into(), HostSecret(Default::default())),
            config,
            reach.unwrap(),
            journal.unwrap(),
        )
        .unwrap();
        let mut start = |id, signed_ms| {
            let spec = JobSpec {
                flow: None,
                id,
                created_at: Default::default(),
                utc_offset_seconds: 0,
                run_as: None,
                limit_ms: None,
                lost_after_ms: 0,
                sealed: None,
                requires: Default::default(),
                operation: Operation::Ping,
            }
            .encode();
            let grant = master.sign(
                GRANT_PURPOSE,
                &Grant::new(covey_types::Timestamp::from_ms(signed_ms), 0, &spec, &[HostId(1)]),
            );
            tasks.start(id, &spec, &grant, None)
        };
        assert_eq!([start(JobId(1), 0), start(JobId(1), unix_ms())], [None, None]);
        assert_eq!(start(JobId(2), unix_ms()), Some(Outcome::ok()));
        let ended = Vec::from_iter(tasks.journal.unrecorded().map(|(job, it)| (job, it.status)));
        assert_eq!(ended, [(JobId(1), Status::Denied)]);
    }
}
