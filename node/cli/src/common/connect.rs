//! Finds the user's profile.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use covey_api::{Client, Profile};

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the fleet")]
pub(crate) struct ClientFlags {
    /// The user's profile [default: covey/profile.toml in the user's config folder]
    #[arg(long, global = true, env = "COVEY_PROFILE", hide_env_values = true, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Reach the API through the agent at this address [default port: 7442]
    #[arg(long, global = true, env = "COVEY_VIA", hide_env_values = true, value_name = "IP:PORT")]
    #[arg(value_parser = |text: &str| covey_hosts::with_port(text, covey_link::PEER_PORT))]
    pub(crate) via: Option<String>,
    /// How long to look for a master that is lost during a job
    #[arg(
        long,
        global = true,
        env = "COVEY_RECONNECT_FOR",
        hide_env_values = true,
        value_name = "TIME"
    )]
    #[arg(default_value = "30s", value_parser = covey_types::parse_duration)]
    pub(crate) reconnect_for: Duration,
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
