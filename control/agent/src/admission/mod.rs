//! All that a job must pass before this host takes part in it: its grant and sealed secrets, the
//! host's capabilities and policy, the journal, and its deadline.

use std::collections::BTreeMap;

use covey_access::PolicyDenial;
use covey_report::{Outcome, Reason, Status};
use covey_spec::{JobSecrets, JobSpec, Operation, SecretString, binding_of};
use covey_types::cbor::decode;
use covey_types::{CipherKey, JobId, Tag};
use covey_wire::{CheckedJob, Down, GrantError, Up};

use crate::Keys;
use crate::context::{Context, FORGOTTEN, forgotten};
use crate::defect::Defect;
use crate::journal::Stage;

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A job's encoded spec and signed grant, as they came off the link.
#[derive(Clone, Copy)]
pub(crate) struct Offered<'a> {
    pub(crate) job: JobId,
    pub(crate) spec: &'a [u8],
    pub(crate) grant: &'a [u8],
}

/// A job that has passed everything but the check of its password.
pub(crate) struct Admitted {
    pub(crate) spec: CheckedJob,
    pub(crate) secrets: JobSecrets,
    pub(crate) labels: BTreeMap<String, String>,
}

/// What the master tells this host alone, just before a job's start.
pub(crate) struct ContentKey {
    pub(crate) job: JobId,
    pub(crate) key: CipherKey,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) secrets: BTreeMap<String, SecretString>,
}

/// Why a host refuses a job whose grant is authentic.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("refused the grant: {0}")]
    Grant(GrantError),
    #[error("refused the grant: its secrets were not sealed for this job and host")]
    BadSeal,
    #[error("the stored secret {0} has been removed, or the job's secrets have grown past 32 KiB")]
    MissingSecret(String),
    #[error("covey {VERSION} on this host lacks the capability {0}")]
    MissingCapability(String),
    #[error(
        "--exclude {0:?} was accepted by covey 0.1, and spares less on this host; check it, and submit the job anew"
    )]
    OutdatedExclusion(String),
    #[error(transparent)]
    Policy(PolicyDenial),
    #[error("the host or its link stalled, and the job came too late to start")]
    TooLate,
    #[error("the job gives this host no such part")]
    NotTheEndpoint,
    #[error("refused a transfer in which this host has already played its part")]
    EndpointClosed,
    #[error("its agent has restarted, and a stream or a --live source cannot be read again")]
    SourceInterrupted,
}

impl Refusal {
    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Grant(_) | Self::BadSeal | Self::Policy(_) | Self::NotTheEndpoint => {
                Status::Denied
            }
            Self::MissingCapability(_)
            | Self::MissingSecret(_)
            | Self::OutdatedExclusion(_)
            | Self::EndpointClosed
            | Self::SourceInterrupted => Status::Failed,
            Self::TooLate => Status::Unreachable,
        }
    }

    fn outcome(&self) -> Outcome {
        let reason = match self {
            Self::Grant(GrantError::Unreadable)
            | Self::MissingCapability(_)
            | Self::OutdatedExclusion(_) => Reason::Unsupported,
            Self::Grant(_) | Self::NotTheEndpoint | Self::EndpointClosed => Reason::BadGrant,
            Self::BadSeal | Self::MissingSecret(_) => Reason::SecretsMissing,
            Self::Policy(_) => Reason::PolicyDenied,
            Self::TooLate => Reason::HostOffline,
            Self::SourceInterrupted => Reason::SourceFailed,
        };
        Outcome::not_ok(self.status(), self.to_string()).with_code(reason)
    }
}

/// The two messages that bring a job's secrets, just before its grant.
#[derive(Default)]
struct SealedSecrets {
    seal: Option<(JobId, Vec<u8>)>,
    body: Option<(JobId, Vec<u8>)>,
}

pub(crate) struct Admission<K> {
    keys: K,
    sealed: SealedSecrets,
    content_key: Option<ContentKey>,
}

impl<K: Keys> Admission<K> {
    pub(crate) fn new(keys: K) -> Self {
        Self { keys, sealed: SealedSecrets::default(), content_key: None }
    }

    pub(crate) fn keys(&self) -> &K {
        &self.keys
    }

    pub(crate) fn handle_content_key(&mut self, key: ContentKey) {
        self.content_key = Some(key);
    }

    /// Returns `None` for a start that has been altered, or whose key was lost with an earlier link.
    pub(crate) fn decrypt_start(
        &self,
        cx: &mut Context,
        job: JobId,
        frame: &[u8],
        tag: &Tag,
    ) -> Option<Down> {
        let start = covey_wire::decrypt_start(&self.content_key_of(job)?.key, job, frame, tag);
        if start.is_none() {
            cx.raise_alarm(job, format!("refused the grant: {}", GrantError::Altered));
        }
        start
    }

    fn content_key_of(&self, job: JobId) -> Option<&ContentKey> {
        self.content_key.as_ref().filter(|it| it.job == job)
    }

    pub(crate) fn handle_seal(&mut self, job: JobId, seal: Vec<u8>) {
        self.sealed.seal = Some((job, seal));
    }

    pub(crate) fn handle_sealed_body(&mut self, job: JobId, body: Vec<u8>) {
        self.sealed.body = Some((job, body));
    }

    /// Decides on a job for which this host is a target, and which is not live here. Returns the job if
    /// it is to start. In every other case the master has been given whatever answer is due.
    pub(crate) fn admit_target(
        &mut self,
        cx: &mut Context,
        offered: Offered,
        deadline_ms: Option<u64>,
    ) -> Option<Admitted> {
        let job = offered.job;
        match cx.journal.stage(job) {
            // The job is running, or its result is on its way.
            Some(Stage::Receiving | Stage::Running(_) | Stage::Ended(_)) => return None,
            Some(Stage::Recorded(_)) => {
                cx.raise_alarm(job, "refused a job that this host has already run".into());
                cx.send_stored_result(job);
                return None;
            }
            Some(Stage::Repeatable) | None => {}
        }
        self.check_target(cx, offered, deadline_ms).unwrap_or_else(|refusal| {
            cx.refuse(job, refusal.outcome());
            None
        })
    }

    /// Decides on a transfer for which this host is the source or sink, and which is not live here.
    /// Without a window, the part may be repeated until the master has stopped it, and needs no check of the horizon.
    pub(crate) fn admit_endpoint(
        &mut self,
        cx: &mut Context,
        offered: Offered,
    ) -> Result<Option<Admitted>, Refusal> {
        let Some(admitted) = self.open(cx, offered)? else { return Ok(None) };
        let is_closed = cx.journal.is_endpoint_closed(offered.job);
        let has_window =
            matches!(&admitted.spec.operation, Operation::Push(push) if push.has_window());
        if has_window && (is_closed || cx.is_forgotten(offered.job)) {
            return Err(Refusal::SourceInterrupted);
        }
        if is_closed {
            cx.raise_alarm(offered.job, Refusal::EndpointClosed.to_string());
            return Err(Refusal::EndpointClosed);
        }
        match admitted.spec.operation.endpoint() {
            Some(endpoint) if endpoint.host == Some(cx.config.host) => {
                check_user(cx, &endpoint.user)?
            }
            _ => return Err(Refusal::NotTheEndpoint),
        }
        Ok(Some(admitted))
    }

    fn check_target(
        &mut self,
        cx: &mut Context,
        offered: Offered,
        deadline_ms: Option<u64>,
    ) -> Result<Option<Admitted>, Refusal> {
        let job = offered.job;
        let Some(admitted) = self.open(cx, offered)? else { return Ok(None) };
        // A ping changes nothing, so it needs no policy and no record.
        if admitted.spec.operation == Operation::Ping {
            cx.send(Up::Result { job, outcome: Outcome::ok().into() });
            return Ok(None);
        }
        if admitted.spec.operation.is_for_upgrade() {
            cx.config.policy.check_upgrade().map_err(Refusal::Policy)?;
        } else {
            check_user(cx, &admitted.spec.run_as)?;
        }
        if cx.is_forgotten(job) {
            cx.raise_alarm(job, FORGOTTEN.into());
            cx.send(Up::Result { job, outcome: forgotten().into() });
            return Ok(None);
        }
        let is_late = deadline_ms.is_some_and(|ms| cx.session.is_past(cx.now.steady, ms));
        if is_late && !cx.defect.is(Defect::LatenessIsIgnored) {
            return Err(Refusal::TooLate);
        }
        Ok(Some(admitted))
    }

    /// Checks the grant, opens the secrets, and checks the job's requirements. Returns `None` for a start
    /// that must be ignored, because the real one may yet come.
    fn open(&mut self, cx: &mut Context, offered: Offered) -> Result<Option<Admitted>, Refusal> {
        let sealed = std::mem::take(&mut self.sealed);
        let opened = match self.check_grant(cx, offered) {
            Ok(Some(spec)) => self.open_secrets(spec, offered, sealed),
            Ok(None) => Ok(None),
            Err(refusal) => Err(refusal),
        };
        let opened = opened.inspect_err(|refusal| cx.raise_alarm(offered.job, refusal.to_string()));
        let Some(mut admitted) = opened? else { return Ok(None) };
        if let Operation::Exec(exec) = &admitted.spec.operation {
            let mut sent = self
                .content_key
                .as_mut()
                .filter(|it| it.job == offered.job)
                .map(|it| std::mem::take(&mut it.secrets));
            for name in &exec.stored_secrets {
                // Without the message that has them, this start is a relay's replay, and the real one may yet come.
                let Some(sent) = &mut sent else { return Ok(None) };
                let secret =
                    sent.remove_entry(name).ok_or_else(|| Refusal::MissingSecret(name.clone()))?;
                admitted.secrets.secrets.extend([secret]);
            }
        }
        if let Some(pattern) = admitted.spec.outdated_exclusion() {
            return Err(Refusal::OutdatedExclusion(pattern.into()));
        }
        match admitted.spec.requires.first_missing_from(&cx.config.capabilities) {
            Some(name) => Err(Refusal::MissingCapability(name.into())),
            None => Ok(Some(admitted)),
        }
    }

    /// Returns `None` if the grant is not the master's for this job and host. Anyone on the way can make
    /// up such a grant for any id, so it raises an alarm and must not end the job.
    fn check_grant(
        &self,
        cx: &mut Context,
        offered: Offered,
    ) -> Result<Option<CheckedJob>, Refusal> {
        let ignore = |cx: &mut Context, cause: &str| {
            cx.raise_alarm(offered.job, format!("refused the grant: {cause}"));
            Ok(None)
        };
        let grant = match self.keys.open_grant(offered.grant) {
            Ok(grant) => grant,
            Err(cause) => return ignore(cx, &cause),
        };
        if JobSpec::id_of(offered.spec) != Some(offered.job) {
            return ignore(cx, "it is for another job");
        }
        let spec = match grant.check(cx.now.wall, cx.journal.epoch(), cx.config.host, offered.spec)
        {
            Ok(spec) => spec,
            Err(
                error @ (GrantError::Expired(_) | GrantError::OldEpoch | GrantError::Unreadable),
            ) => {
                // A replay of this grant must not run the job, even after the journal has forgotten the refusal.
                if let Some(first_granted_at) = grant.first_granted_at() {
                    cx.journal.note_late_grant(offered.job, first_granted_at);
                }
                return Err(Refusal::Grant(error));
            }
            Err(
                error @ (GrantError::Altered | GrantError::OtherHosts | GrantError::NotTheHolder),
            ) => {
                return ignore(cx, &error.to_string());
            }
        };
        cx.journal.raise_epoch(grant.epoch());
        cx.journal.set_master_decrypts(grant.master_decrypts());
        cx.session.set_encrypts(grant.master_decrypts());
        if let Some(first_granted_at) = grant.first_granted_at()
            && spec.operation != Operation::Ping
        {
            cx.journal.note_late_grant(offered.job, first_granted_at);
        }
        Ok(Some(spec))
    }

    /// Returns `None` if the job's sealed secrets were lost with an earlier link.
    fn open_secrets(
        &self,
        spec: CheckedJob,
        offered: Offered,
        sealed: SealedSecrets,
    ) -> Result<Option<Admitted>, Refusal> {
        let labels =
            self.content_key_of(offered.job).map(|it| it.labels.clone()).unwrap_or_default();
        if spec.sealed.is_none() {
            return Ok(Some(Admitted { spec, secrets: JobSecrets::default(), labels }));
        }
        let of_this_job =
            |part: Option<(JobId, Vec<u8>)>| part.filter(|(job, _)| *job == offered.job);
        let (Some((_, seal)), Some((_, body))) =
            (of_this_job(sealed.seal), of_this_job(sealed.body))
        else {
            return Ok(None);
        };
        let plain = self.keys.unseal(&seal, &binding_of(offered.spec), &body);
        match plain.and_then(|plain| decode::<JobSecrets>(&plain)) {
            Some(secrets) if secrets.summary() == spec.sealed && secrets.check().is_ok() => {
                Ok(Some(Admitted { spec, secrets, labels }))
            }
            _ => Err(Refusal::BadSeal),
        }
    }
}

/// Asks the policy whether jobs may act as `user`. `None` stands for the agent's own user.
fn check_user(cx: &Context, user: &Option<String>) -> Result<(), Refusal> {
    let name = user.as_deref().unwrap_or(cx.session.own_user());
    cx.config.policy.check_user(name).map_err(Refusal::Policy)
}

#[cfg(test)]
mod tests;
