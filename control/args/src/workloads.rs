//! The words of `covey deploy`.

use clap::Args;

#[derive(Args)]
pub struct DeployArgs {
    /// The workload's file, in TOML
    pub file: String,
    /// A value for each {NAME} in the file
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parse_param)]
    pub params: Vec<(String, String)>,
    /// Run its commands even if a rule for dangerous commands blocks them
    #[arg(long)]
    pub allow_dangerous: bool,
    /// Replace its instances, or run a batch afresh, even if the file has not changed
    #[arg(long)]
    pub restart: bool,
}

fn parse_param(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write it as NAME=VALUE")
}
