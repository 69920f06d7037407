//! Who may do what: users' rights, hosts' policies, and the rules for dangerous commands.

pub mod danger;
mod login_throttle;
mod policy;
mod rights;
mod scope;

pub use login_throttle::LoginThrottle;
pub use policy::{Ldap, Pam, PasswordCheck, Policy, PolicyDenial, PolicyError};
pub use rights::{ANY_USER, Ability, Right, RightError, is_user_name};
pub use scope::Scope;
