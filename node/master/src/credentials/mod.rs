//! Who this master is, and the certificates that it holds and issues.

mod admin_profile;
mod authority;
mod member;
mod own_certificates;

pub(crate) use self::authority::{issue, load_authority, to_record};
pub(crate) use self::member::Member;
pub(crate) use self::own_certificates::OwnCertificates;

/// The file in a master's data folder that has the admin's profile.
pub(crate) const ADMIN_PROFILE: &str = "admin.toml";
