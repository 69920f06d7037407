//! The flags that every job takes.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::parse_duration;

#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
#[command(next_help_heading = "Choosing hosts")]
pub struct SelectionFlags {
    /// These hosts: web[01-20], web*, 10.1.0.0/16, @group, @KEY:VALUE, joined by , ! & ^
    #[arg(short = 'w', value_name = "SET")]
    pub sets: Vec<String>,
    /// All hosts
    #[arg(short = 'a')]
    pub all: bool,
    /// The hosts of a group
    #[arg(short = 'g', value_name = "GROUP")]
    pub groups: Vec<String>,
    /// The hosts that a file lists
    #[arg(long, value_name = "FILE")]
    pub hostfile: Vec<PathBuf>,
    /// Only hosts with this label or fact
    #[arg(long = "where", value_name = "KEY=VALUE")]
    pub filters: Vec<String>,
    /// Not these hosts
    #[arg(short = 'x', value_name = "SET")]
    pub exclude: Vec<String>,
    /// Only this many of them, at random
    #[arg(long, value_name = "N")]
    pub pick: Option<usize>,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Job options")]
pub struct JobFlags {
    /// Run as this OS user [default: the agent's own]
    #[arg(short = 'l', value_name = "USER")]
    pub run_as: Option<String>,
    /// How long to wait for an offline host [default: 15s]
    #[arg(short = 't', value_name = "TIME", value_parser = parse_duration)]
    pub wait: Option<Duration>,
    /// How long a started host may be out of touch [default: 1m; transfers 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub lost_after: Option<Duration>,
    /// Limit on each host's task
    #[arg(short = 'u', value_name = "TIME", value_parser = parse_duration)]
    pub limit: Option<Duration>,
    /// Leave offline hosts out, and say which
    #[arg(long)]
    pub skip_offline: bool,
    /// A repeat with the same key attaches to the first job
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// Print the job's id and leave it running
    #[arg(long)]
    pub detach: bool,
    /// Make every check and show the hosts, but start nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print only what went wrong
    #[arg(long)]
    pub quiet: bool,
    /// Print events as JSON, one a line
    #[arg(long)]
    pub json: bool,
    /// Do not ask before changing more than 100 hosts
    #[arg(long)]
    pub yes: bool,
}
