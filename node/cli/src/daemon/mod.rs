//! `covey agent` and `covey master`, and `covey doctor`, which takes an agent's settings.
//! A flag beats its variable, which beats the config file.

mod agent;
mod doctor;
mod log;
#[cfg(feature = "master")]
mod master;

use std::path::Path;

use anyhow::Context;
use serde::de::DeserializeOwned;

pub(crate) use self::agent::{AgentArgs, agent, agents_data, check_agent_flags, read_policy};
pub(crate) use self::doctor::{DoctorArgs, doctor};
pub(crate) use self::log::start_log;
#[cfg(feature = "master")]
pub(crate) use self::master::{MasterArgs, master};
use futures_util::future::LocalBoxFuture;

use crate::os::Signals;

const NO_DATA: &str = "a data folder is needed: give --data DIR";

fn read<T>(
    flag: &str,
    text: Option<String>,
    parse: fn(&str) -> Result<T, String>,
) -> anyhow::Result<Option<T>> {
    text.map(|text| parse(&text))
        .transpose()
        .map_err(|error| anyhow::anyhow!("bad {flag}: {error}"))
}

fn read_config<T: DeserializeOwned + Default>(path: Option<&Path>) -> anyhow::Result<T> {
    let Some(path) = path else { return Ok(T::default()) };
    let read = || anyhow::Ok(toml::from_str(&crate::selection::read_text(path)?)?);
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
