//! Commands, and what all kinds of job share.

mod drains;
mod durability;
mod error_codes;
mod exec;
mod history;
mod host_sets;
mod input;
mod lifecycle;
mod login_environment;
mod offline_hosts;
mod output;
mod rollouts;
mod shell;
