//! The handlers of the API's routes, a module for each resource.

pub(crate) mod approvals;
pub(crate) mod artifacts;
pub(crate) mod audit;
pub(crate) mod ca;
pub(crate) mod cluster;
pub(crate) mod events;
pub(crate) mod files;
pub(crate) mod hosts;
pub(crate) mod input;
pub(crate) mod jobs;
pub(crate) mod monitoring;
pub(crate) mod quotas;
pub(crate) mod schedules;
pub(crate) mod scripts;
pub(crate) mod seals;
pub(crate) mod secrets;
pub(crate) mod submit;
pub(crate) mod syncs;
pub(crate) mod tokens;
pub(crate) mod topology;
pub(crate) mod users;
pub(crate) mod workload_logs;
pub(crate) mod workloads;
