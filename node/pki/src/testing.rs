//! Shortcuts for tests and fuzzing. The product makes each key on the machine that will hold it.

use covey_base::wall_time;

use crate::{Authority, Identity, Principal, SecretKey};

pub fn authority() -> Authority {
    Authority::generate(wall_time()).expect("a CA can be made")
}

/// Makes a key, and has `authority` give it a long-lived certificate.
pub fn identity(authority: &Authority, principal: Principal) -> Identity {
    let key = SecretKey::generate();
    let issued = authority.issue(principal, "test", key.public(), Authority::LONG, wall_time());
    Identity::new(key, issued.expect("the CA can sign")).expect("the certificate is for this key")
}
