//! The CA as the core stores it, and as `covey-pki` signs with it.

use std::time::Duration;

use anyhow::Context;
use covey_base::frame;
use covey_master_core::{CertificateOrder, Subject};
use covey_pki::{Authority, Credentials, Principal, PublicKey};

use crate::store::AuthorityRecord;

/// The record is the serialized form of an [`Authority`], which the core cannot depend on.
pub(crate) fn load_authority(record: &AuthorityRecord) -> anyhow::Result<Authority> {
    frame::decode(&frame::encode(record)).context("the stored CA cannot be read")
}

pub(crate) fn to_record(authority: &Authority) -> anyhow::Result<AuthorityRecord> {
    frame::decode(&frame::encode(authority)).context("the CA cannot be stored")
}

/// Issues the certificate that the core has ordered. A user's outlasts `daemon_lifetime`.
pub(crate) fn issue(
    order: &CertificateOrder,
    key: PublicKey,
    daemon_lifetime: Duration,
) -> anyhow::Result<Credentials> {
    let (principal, lifetime) = match order.subject {
        Subject::Host(host) => (Principal::Host(host.0), daemon_lifetime),
        Subject::Master(number) => (Principal::Master(number), daemon_lifetime),
        Subject::User(id) => (Principal::User(id), Authority::LONG),
    };
    load_authority(&order.authority)?.issue(principal, &order.name, key, lifetime, order.issued_at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_record_keeps_every_field_of_an_authority() {
        let mut authority = Authority::generate(covey_base::wall_time()).unwrap();
        authority.rotate(covey_base::wall_time()).unwrap();
        let record = to_record(&authority).unwrap();
        assert!(record.is_rotating());
        assert_eq!(frame::encode(&load_authority(&record).unwrap()), frame::encode(&authority));
    }
}
