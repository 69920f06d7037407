//! `covey agent` and `covey master`; and `covey doctor` and `covey service`, which take an agent's settings.
//! A flag overrides its environment variable, which overrides the config file.

mod agent;
mod doctor;
mod log;
#[cfg(feature = "master")]
mod master;
pub(crate) mod service;

use covey_transfer::StoreLimits;
use covey_types::{parse_duration, parse_size};
use std::path::Path;

use anyhow::Context;
use serde::de::DeserializeOwned;

pub(crate) use self::agent::{AgentArgs, agent, check_agent_flags, find_agent_data, read_policy};
pub(crate) use self::doctor::{DoctorArgs, doctor};
pub(crate) use self::log::start_log;
#[cfg(feature = "master")]
pub(crate) use self::master::{MasterArgs, master};
use futures_util::future::LocalBoxFuture;

use crate::os::Signals;

const NO_DATA: &str = "a data folder is needed: give --data DIR";

/// Parses a setting that is kept as text, since it may come from the config file.
fn parse_flag<T, E: std::fmt::Display>(
    flag: &str,
    text: Option<String>,
    parse: fn(&str) -> Result<T, E>,
) -> anyhow::Result<Option<T>> {
    text.map(|text| parse(&text))
        .transpose()
        .map_err(|error| anyhow::anyhow!("bad {flag}: {error}"))
}

fn read_config<T: DeserializeOwned + Default>(path: Option<&Path>) -> anyhow::Result<T> {
    let Some(path) = path else { return Ok(T::default()) };
    let read = || anyhow::Ok(toml::from_str(&crate::common::read_text(path)?)?);
    read().with_context(|| format!("cannot use the config file {}", path.display()))
}

/// Starts the log, and gives what completes when the daemon is asked to stop.
fn become_daemon(
    level: Option<String>,
    file: Option<log::LogFile>,
) -> anyhow::Result<LocalBoxFuture<'static, ()>> {
    start_log(log::read_level(level)?, file);
    if let Err(error) = covey_base::raise_file_limit() {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let mut signals = Signals::catch()?;
    Ok(Box::pin(async move {
        signals.next().await;
        tracing::info!("stopping");
    }))
}

/// Reads `--cache-size`, `--keeper-size` and `--scrub-every`, which agents and masters share.
fn store_limits(
    cache_size: Option<String>,
    keeper_size: Option<String>,
    scrub_every: Option<String>,
) -> anyhow::Result<StoreLimits> {
    let default = StoreLimits::default();
    let scrub_every =
        parse_flag("--scrub-every", scrub_every, parse_duration)?.unwrap_or(default.scrub_every);
    anyhow::ensure!(scrub_every.as_secs() >= 1, "--scrub-every must be at least 1s");
    Ok(StoreLimits {
        cache_bytes: parse_flag("--cache-size", cache_size, parse_size)?
            .unwrap_or(default.cache_bytes),
        kept_bytes: parse_flag("--keeper-size", keeper_size, parse_size)?
            .unwrap_or(default.kept_bytes),
        scrub_every,
    })
}
