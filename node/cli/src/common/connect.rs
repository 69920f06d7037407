//! Finds the user's profile.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::builder::{OsStr, Resettable};
use covey_api::{Client, Profile};

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the fleet")]
pub(crate) struct ClientFlags {
    /// The user's profile [default: $COVEY_PROFILE, or covey/profile.toml in the config folder]
    #[arg(long, global = true, value_name = "FILE", hide_default_value = true)]
    #[arg(default_value = from_environment("COVEY_PROFILE", None))]
    profile: Option<PathBuf>,
    /// Reach the API through the agent at this address [default: $COVEY_VIA; its port, 7442]
    #[arg(long, global = true, value_name = "IP:PORT", hide_default_value = true)]
    #[arg(default_value = from_environment("COVEY_VIA", None))]
    #[arg(value_parser = |text: &str| covey_hosts::with_port(text, covey_link::PEER_PORT))]
    pub(crate) via: Option<String>,
    /// How long to look for a master that is lost during a job [default: $COVEY_RECONNECT_FOR, or 30s]
    #[arg(long, global = true, value_name = "TIME", hide_default_value = true)]
    #[arg(default_value = from_environment("COVEY_RECONNECT_FOR", Some("30s")))]
    #[arg(value_parser = covey_types::parse_duration)]
    pub(crate) reconnect_for: Duration,
}

/// A variable as a flag's default. With its own `env`, clap shows a flag as required in the usage line of an error.
fn from_environment(name: &str, otherwise: Option<&str>) -> Resettable<OsStr> {
    let value = std::env::var_os(name).filter(|it| !it.is_empty()).or(otherwise.map(Into::into));
    value.map(OsStr::from).into()
}

impl ClientFlags {
    pub(crate) fn client(&self) -> anyhow::Result<Client> {
        Client::new(&self.profile()?, self.via.clone())
    }

    pub(crate) fn profile(&self) -> anyhow::Result<Profile> {
        let default =
            crate::os::config_folder().unwrap_or_default().join("covey").join("profile.toml");
        let path =
            self.profile.as_ref().or(Some(&default).filter(|it| it.is_absolute() && it.exists()));
        Profile::load(path.with_context(|| {
            format!(
                "no profile: give --profile FILE, set COVEY_PROFILE, or copy one to {}. A master \
                 writes the first, admin.toml, in its data folder",
                default.display()
            )
        })?)
    }
}
