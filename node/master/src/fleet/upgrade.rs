//! What is particular to the job that restarts agents into a new program.

use covey_rollout::order_restarts;
use covey_spec::{Amount, JobRequest, Pace, Upgrade};
use covey_types::HostId;

use super::Fleet;

const DEFAULT_HEALTHY_SECONDS: f64 = 30.0;
/// For a request that gives no `batch`.
pub(super) const USUAL_BATCH: [Amount; 3] =
    [Amount::Hosts(1), Amount::Percent(10.0), Amount::Percent(25.0)];

pub(super) fn plan(request: &JobRequest) -> Result<Upgrade, String> {
    let hash = request.blake3.as_ref().and_then(|it| blake3::Hash::from_hex(it).ok());
    let hash = hash.ok_or("an upgrade needs blake3: the program's hash, in 64 hex digits")?;
    let seconds = request.healthy_seconds.unwrap_or(DEFAULT_HEALTHY_SECONDS);
    if !(5.0..=3600.0).contains(&seconds) {
        return Err("the time to come back healthy (healthy_seconds) must be from 5s to 1h".into());
    }
    if request.signature.as_ref().is_some_and(|it| it.len() > Upgrade::MAX_SIGNATURE_BYTES) {
        return Err("the signature is too long to be minisign's".into());
    }
    if request.limit_seconds.is_some() {
        return Err("an upgrade takes no limit on its task, but a time to come back healthy".into());
    }
    Ok(Upgrade {
        blake3: (*hash.as_bytes()).into(),
        signature: request.signature.clone(),
        healthy_ms: (seconds * 1000.0) as u64,
    })
}

impl Fleet {
    /// Puts relays last, in waves of their own.
    pub(super) fn order_upgrade(&self, hosts: &mut Vec<HostId>, pace: &mut Pace) {
        let seated = Vec::from_iter(hosts.iter().map(|&host| (host, self.seat_of(host))));
        (*hosts, pace.batch) = order_restarts(&self.zones.topology, &seated, &pace.batch);
    }
}
