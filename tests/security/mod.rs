//! Who may do what, and what a hostile member of the fleet cannot do.

mod access;
mod approvals;
mod audit;
mod certificates;
mod confinement;
mod hostile;
mod passwords;
mod policy;
mod relays;
mod secrets;
