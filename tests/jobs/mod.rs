//! Commands, and what all kinds of job share.

mod durability;
mod error_codes;
mod exec;
mod host_sets;
mod input;
mod lifecycle;
mod login_environment;
mod offline_hosts;
mod output;
mod rollouts;
