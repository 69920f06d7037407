//! What a master signs: grants, which let hosts start a job; tickets, which let them download pieces;
//! and bridge tickets, which let relays stand in for a source.

use covey_spec::JobSpec;
use covey_types::{HostId, JobId, Key, Timestamp};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

/// Each signature is bound to its purpose, so that none can stand in for another.
pub const GRANT_PURPOSE: &str = "covey-grant-1";
pub const TICKET_PURPOSE: &str = "covey-ticket-1";
pub const BRIDGE_TICKET_PURPOSE: &str = "covey-pass-1";

/// How long a grant or ticket is valid: how far a host's clock may run ahead of the master's, plus the
/// time to deliver.
pub const GRANT_VALID_MS: u64 = 5 * 60_000;

/// The master's permission for some hosts to start one job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    job_hash: ByteArray<32>,
    epoch: u64,
    #[serde(rename = "start_by_ms")]
    expires_at: Timestamp,
    hosts: Vec<HostId>,
    /// For hosts whose turn came well after the submission: when they were first granted the job.
    /// A host that has forgotten only earlier grants then knows that it has not run this one.
    #[serde(rename = "first_granted_ms", default, skip_serializing_if = "Option::is_none")]
    first_granted_at: Option<Timestamp>,
    /// The master takes encrypted messages, which one of covey 0.1 does not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    master_decrypts: bool,
}

/// A job that a grant lets this host start now. Only [`Grant::check`] makes one.
#[derive(Debug)]
pub struct CheckedJob(JobSpec);

impl std::ops::Deref for CheckedJob {
    type Target = JobSpec;

    fn deref(&self) -> &JobSpec {
        &self.0
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrantError {
    #[error("the job is not the one that its grant was signed for")]
    Altered,
    #[error("the grant is for other hosts")]
    OtherHosts,
    #[error("the grant is from an earlier epoch of this fleet")]
    OldEpoch,
    #[error("it expired {0} s ago by this host's clock; check that clock against the master's")]
    Expired(u64),
    #[error("this version cannot read the job")]
    Unreadable,
    #[error("the ticket is for another job or another holder")]
    NotTheHolder,
}

impl Grant {
    /// One signature serves this many hosts.
    pub const MAX_HOSTS: usize = 256;

    pub fn new(now: Timestamp, epoch: u64, spec: &[u8], hosts: &[HostId]) -> Self {
        Self {
            job_hash: hash(spec),
            epoch,
            expires_at: now.plus_ms(GRANT_VALID_MS),
            hosts: hosts.to_vec(),
            first_granted_at: None,
            master_decrypts: false,
        }
    }

    pub fn with_first_granted_at(self, first_granted_at: Option<Timestamp>) -> Self {
        Self { first_granted_at, ..self }
    }

    pub fn asking_for_encryption(self) -> Self {
        Self { master_decrypts: true, ..self }
    }

    pub fn master_decrypts(&self) -> bool {
        self.master_decrypts
    }

    pub fn first_granted_at(&self) -> Option<Timestamp> {
        self.first_granted_at
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Checks a grant whose signature has been verified. `epoch` is the newest that the host has seen.
    pub fn check(
        &self,
        now: Timestamp,
        epoch: u64,
        host: HostId,
        spec: &[u8],
    ) -> Result<CheckedJob, GrantError> {
        if hash(spec) != self.job_hash {
            return Err(GrantError::Altered);
        }
        if !self.hosts.contains(&host) {
            return Err(GrantError::OtherHosts);
        }
        if self.epoch < epoch {
            return Err(GrantError::OldEpoch);
        }
        check_expiry(now, self.expires_at)?;
        covey_types::cbor::decode(spec).map(CheckedJob).ok_or(GrantError::Unreadable)
    }
}

/// Lets the holder of one key open links for one job. Each list of uploaders comes with a fresh one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    job: JobId,
    holder: Key,
    #[serde(rename = "expires_ms")]
    expires_at: Timestamp,
}

impl Ticket {
    pub fn new(now: Timestamp, job: JobId, holder: Key) -> Self {
        Self { job, holder, expires_at: now.plus_ms(GRANT_VALID_MS) }
    }

    /// Checks a ticket whose signature has been verified, against the key of the link it came on.
    pub fn check(&self, now: Timestamp, job: JobId, holder: Key) -> Result<(), GrantError> {
        if (self.job, self.holder) != (job, holder) {
            return Err(GrantError::NotTheHolder);
        }
        check_expiry(now, self.expires_at)
    }
}

/// Makes the holder of one key a bridge for one push, and tells it all that it needs of the payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BridgeTicket {
    pub ticket: Ticket,
    pub source: Key,
    pub piece_count: u32,
    pub listing_pieces: u32,
    pub piece_bytes: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stream: bool,
}

fn hash(spec: &[u8]) -> ByteArray<32> {
    ByteArray::new(blake3::hash(spec).into())
}

fn check_expiry(now: Timestamp, expires_at: Timestamp) -> Result<(), GrantError> {
    if now > expires_at {
        return Err(GrantError::Expired(now.since(expires_at).as_secs()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use covey_spec::Operation;

    use super::*;

    const START: Timestamp = Timestamp::from_ms(0);
    const EXPIRY: Timestamp = Timestamp::from_ms(GRANT_VALID_MS);

    fn spec(run_as: &str) -> Vec<u8> {
        let spec = JobSpec {
            id: JobId(1),
            flow: None,
            created_at: Default::default(),
            utc_offset_seconds: 0,
            run_as: Some(run_as.into()),
            limit_ms: None,
            lost_after_ms: 1,
            sealed: None,
            requires: Default::default(),
            operation: Operation::Ping,
        };
        spec.encode()
    }

    #[test]
    fn a_grant_holds_for_its_job_hosts_epoch_and_time_only() {
        let job = spec("deploy");
        let host = HostId(7);
        let grant = Grant::new(START, 2, &job, &[host]);
        assert_eq!(grant.check(EXPIRY, 2, host, &job).unwrap().id, JobId(1));
        assert_eq!(grant.check(START, 2, host, &spec("root")).unwrap_err(), GrantError::Altered);
        assert_eq!(grant.check(START, 2, HostId(8), &job).unwrap_err(), GrantError::OtherHosts);
        assert_eq!(grant.check(START, 3, host, &job).unwrap_err(), GrantError::OldEpoch);
        assert_eq!(
            grant.check(EXPIRY.plus_ms(9000), 2, host, &job).unwrap_err(),
            GrantError::Expired(9)
        );
    }

    #[test]
    fn a_ticket_holds_for_its_job_holder_and_time_only() {
        let job = JobId(1);
        let key = Key::new([1; 32]);
        let ticket = Ticket::new(START, job, key);
        assert_eq!(ticket.check(START, job, key), Ok(()));
        assert_eq!(ticket.check(START, JobId(2), key), Err(GrantError::NotTheHolder));
        assert_eq!(ticket.check(START, job, Key::new([2; 32])), Err(GrantError::NotTheHolder));
        assert_eq!(ticket.check(EXPIRY.plus_ms(1000), job, key), Err(GrantError::Expired(1)));
    }
}
