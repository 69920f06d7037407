//! `covey agent`: the agent's settings, from its flags and its config file.

use covey_workload::Reclaiming;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use covey_agent::{Policy, SpoolLimits};
use covey_base::disk;
use covey_types::{parse_duration, parse_rate, parse_size};
use covey_wire::tree::parse_proxy;
use serde::{Deserialize, Serialize};

use super::log::{LogFile, read_level};
use super::{NO_DATA, become_daemon, parse_flag, read_config, store_limits};

const DEFAULT_LOG_BYTES: u64 = 16_000_000;
const MIN_LOG_BYTES: u64 = 4096;

#[derive(clap::Args, Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct AgentArgs {
    /// Where this host keeps its key, its journal and its commands' output
    #[arg(long, env = "COVEY_DATA", value_name = "DIR")]
    pub(crate) data: Option<PathBuf>,
    /// The master, or a relay of this host's zone; remembered [default ports: 7440 and 7442]
    #[arg(long, env = "COVEY_JOIN", value_name = "HOST:PORT")]
    pub(super) join: Option<String>,
    /// A jump host on the way to --join, as `ssh -D` offers one
    #[arg(long, env = "COVEY_PROXY", value_name = "socks5://HOST:PORT")]
    pub(super) proxy: Option<String>,
    /// From `covey token create`; needed at the first start only
    #[arg(long, env = "COVEY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The name to enrol under [default: the host name]
    #[arg(long, env = "COVEY_NAME")]
    name: Option<String>,
    /// Where peers connect [default: port 7442 of all addresses]
    #[arg(long, env = "COVEY_LISTEN", value_name = "IP:PORT")]
    pub(super) listen: Option<SocketAddr>,
    /// The address that peers should dial, where it is not this host's own
    #[arg(long, env = "COVEY_ADVERTISE", value_name = "HOST[:PORT]")]
    pub(super) advertise: Option<String>,
    /// The folder in which commands start, and from which relative paths lead [default: the home of the job's OS user]
    #[arg(long, env = "COVEY_WORKDIR", value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// A TOML file that limits what any job may do on this host; remembered
    #[arg(long, env = "COVEY_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// How much of a command's stdout, and of its stderr, is kept [default: 256MiB]
    #[arg(long, env = "COVEY_SPOOL_SIZE", value_name = "SIZE")]
    spool_size: Option<String>,
    /// How much output is kept of all ended commands [default: 8 × --spool-size]
    #[arg(long, env = "COVEY_SPOOL_TOTAL", value_name = "SIZE")]
    spool_total: Option<String>,
    /// How long output is kept [default: 7d]
    #[arg(long, env = "COVEY_SPOOL_KEEP", value_name = "TIME")]
    spool_keep: Option<String>,
    /// At most this much for all transfers together, in each direction, like 50MB/s
    #[arg(long, env = "COVEY_LIMIT_RATE", value_name = "RATE")]
    limit_rate: Option<String>,
    /// How long an interrupted transfer's staging waits to be resumed [default: 1d]
    #[arg(long, env = "COVEY_STAGING_KEEP", value_name = "TIME")]
    staging_keep: Option<String>,
    /// The disk space that pushes may use on their way between zones [default: 1GiB]
    #[arg(long, env = "COVEY_RELAY_CACHE", value_name = "SIZE")]
    relay_cache: Option<String>,
    /// The disk space that artifacts may use, besides those that are kept or in use [default: 10GB]
    #[arg(long, env = "COVEY_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<String>,
    /// The disk space that kept artifacts may use, if this host is a keeper [default: 100GB]
    #[arg(long, env = "COVEY_KEEPER_SIZE", value_name = "SIZE")]
    keeper_size: Option<String>,
    /// How often each kept artifact is read and verified [default: 7d]
    #[arg(long, env = "COVEY_SCRUB_EVERY", value_name = "TIME")]
    scrub_every: Option<String>,
    /// Serve the container images that are shared with this host there, on a loopback address
    #[arg(long, env = "COVEY_REGISTRY", value_name = "IP:PORT")]
    registry: Option<SocketAddr>,
    /// Exactly what this host offers to workloads, like cpus=4, memory=8GB or gpu=2 [default: the CPUs and memory that are not in use]
    #[arg(long, env = "COVEY_RESOURCE", value_name = "NAME=AMOUNT", value_delimiter = ',')]
    resource: Option<Vec<String>>,
    /// How long a production task keeps its whole request, before what it leaves idle is lent to batch work [default: 5m]
    #[arg(long, env = "COVEY_RECLAIM_AFTER", value_name = "TIME")]
    reclaim_after: Option<String>,
    /// How much of the output of each of a workload's tasks is kept [default: 16MB]
    #[arg(long, env = "COVEY_LOG_SIZE", value_name = "SIZE")]
    log_size: Option<String>,
    /// Serve DNS for workloads' endpoints there, to anyone
    #[arg(long, env = "COVEY_DNS", value_name = "IP:PORT")]
    dns: Option<SocketAddr>,
    /// Serve Prometheus metrics there, over plain HTTP and to anyone
    #[arg(long, env = "COVEY_METRICS", value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// error, warn, info or debug [default: info]
    #[arg(long, env = "COVEY_LOG", value_name = "LEVEL")]
    log: Option<String>,
    /// Log there and not to stderr. At 10 MiB it becomes FILE.1, and starts anew
    #[arg(long, env = "COVEY_LOG_FILE", value_name = "FILE")]
    pub(crate) log_file: Option<PathBuf>,
    /// A TOML file with any of these flags as keys
    #[arg(long, env = "COVEY_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

pub(crate) async fn agent(args: AgentArgs) -> anyhow::Result<()> {
    let args = args.on_top_of(AgentArgs::default())?;
    let log = args.log_file.clone().map(LogFile::open).transpose()?;
    let ended = async {
        let stop = become_daemon(args.log.clone(), log.clone())?;
        covey_agent::run(args.into_config()?, stop).await
    };
    let ended = ended.await;
    if let (Err(error), Some(log)) = (&ended, &log) {
        log.line(format_args!("{error:#}"));
    }
    ended
}

impl AgentArgs {
    pub(crate) fn in_file(config: &Path) -> Self {
        Self { config: Some(config.into()), ..Self::default() }
    }

    /// Takes each setting from these flags, or else from their config file, or else from `others`.
    pub(crate) fn on_top_of(self, others: Self) -> anyhow::Result<Self> {
        let file: Self = read_config(self.config.as_deref())?;
        macro_rules! first_given {
            ($($field:ident)*) => {
                Self { $($field: self.$field.or(file.$field).or(others.$field),)* config: None }
            };
        }
        Ok(first_given!(data join proxy token name listen advertise workdir policy spool_size
            spool_total spool_keep limit_rate staging_keep relay_cache cache_size keeper_size scrub_every registry resource reclaim_after log_size dns metrics log log_file))
    }

    /// The text of a config file that means the same in any folder, and has no token.
    pub(crate) fn to_file(&self) -> anyhow::Result<String> {
        let mut args = Self { token: None, ..self.clone() };
        let paths = [&mut args.data, &mut args.workdir, &mut args.policy, &mut args.log_file];
        for path in paths.into_iter().flatten() {
            *path = std::path::absolute(&path)?;
        }
        Ok(toml::to_string(&args)?)
    }

    pub(crate) fn into_config(self) -> anyhow::Result<covey_agent::Config> {
        read_level(self.log)?;
        let data = self.data.context(NO_DATA)?;
        anyhow::ensure!(
            self.registry.is_none_or(|it| it.ip().is_loopback()),
            "--registry asks no one who they are, so it must be a loopback address, like 127.0.0.1:5000"
        );
        Ok(covey_agent::Config {
            join: self.join,
            proxy: parse_flag("--proxy", self.proxy, parse_proxy)?,
            token: self.token,
            name: self.name,
            listen: self.listen,
            advertise: self.advertise,
            relay_cache_bytes: parse_flag("--relay-cache", self.relay_cache, parse_size)?,
            workdir: self.workdir,
            metrics: self.metrics,
            registry: self.registry,
            resources: offered_resources(&self.resource.unwrap_or_default())
                .context("--resource")?,
            reclaiming: parse_flag("--reclaim-after", self.reclaim_after, parse_duration)?
                .map_or_else(Reclaiming::default, |time| Reclaiming {
                    after_ms: time.as_millis() as u64,
                    ..Reclaiming::default()
                }),
            log_bytes: parse_flag("--log-size", self.log_size, parse_size)?
                .unwrap_or(DEFAULT_LOG_BYTES)
                .max(MIN_LOG_BYTES),
            dns: self.dns,
            artifacts: store_limits(self.cache_size, self.keeper_size, self.scrub_every)?,
            spool: SpoolLimits::new(
                parse_flag("--spool-size", self.spool_size, parse_size)?,
                parse_flag("--spool-total", self.spool_total, parse_size)?,
                parse_flag("--spool-keep", self.spool_keep, parse_duration)?,
            )?,
            bytes_per_second: parse_flag("--limit-rate", self.limit_rate, parse_rate)?,
            staging_keep: parse_flag("--staging-keep", self.staging_keep, parse_duration)?
                .unwrap_or(Duration::from_secs(86_400)),
            policy: find_policy(&data, self.policy)?,
            data,
        })
    }
}

fn offered_resources(words: &[String]) -> anyhow::Result<covey_agent::OfferedResources> {
    let mut given = covey_workload::Resources::default();
    words.iter().try_for_each(|word| given.assign(word))?;
    let has = |prefix: &str| words.iter().any(|word| word.starts_with(prefix));
    Ok(covey_agent::OfferedResources {
        millicpus: has("cpus=").then_some(given.millicpus),
        memory_bytes: has("memory=").then_some(given.memory_bytes),
        named: given.named,
    })
}

/// Refuses a flag that no agent takes, or that `covey bootstrap` itself gives.
pub(crate) fn check_agent_flags(words: &[String]) -> anyhow::Result<()> {
    let command = clap::Command::new("covey agent").no_binary_name(true).disable_help_flag(true);
    let given = <AgentArgs as clap::Args>::augment_args(command).try_get_matches_from(words);
    let given = given.map_err(|error| {
        let text = error.to_string();
        anyhow::anyhow!(
            "after --: {}",
            text.lines().next().unwrap_or_default().trim_start_matches("error: ")
        )
    })?;
    for flag in ["join", "name", "token"] {
        let is_given = given.value_source(flag) == Some(clap::parser::ValueSource::CommandLine);
        anyhow::ensure!(!is_given, "after --: bootstrap gives each agent its --{flag}");
    }
    Ok(())
}

pub(crate) fn read_policy(path: &Path) -> anyhow::Result<(String, Policy)> {
    let read = || {
        let text = crate::common::read_text(path)?;
        text.parse()
            .map(|policy| (text, policy))
            .map_err(anyhow::Error::new::<covey_agent::PolicyError>)
    };
    read().with_context(|| format!("cannot use the policy {}", path.display()))
}

/// Reads the host's policy. Its path is remembered, so that a start without the flag does not open the host.
fn find_policy(data: &Path, given: Option<PathBuf>) -> anyhow::Result<Policy> {
    let link = data.join("policy.link");
    let Some(path) =
        given.map(std::path::absolute).transpose()?.or_else(|| disk::read_link(&link).ok())
    else {
        return Ok(Policy::default());
    };
    let (_, policy) = read_policy(&path)?;
    if path != std::path::absolute(&link)? && disk::read_link(&link).ok().as_ref() != Some(&path) {
        disk::relink(&link, &path)?;
    }
    tracing::info!("the policy is {}", path.display());
    Ok(policy)
}

/// Finds the agent's data folder without parsing its other settings, which may be a later version's.
pub(crate) fn find_agent_data() -> PathBuf {
    #[derive(Default, Deserialize)]
    struct DataSetting {
        data: Option<PathBuf>,
    }
    let given = |flag: &str, variable: &str| {
        let joined = std::env::args_os()
            .find_map(|it| Some(it.to_str()?.strip_prefix(flag)?.strip_prefix('=')?.into()));
        let next = std::env::args_os().skip_while(|it| it != flag).nth(1);
        joined.or(next).or(std::env::var_os(variable)).map(PathBuf::from)
    };
    let from_file =
        || read_config::<DataSetting>(given("--config", "COVEY_CONFIG").as_deref()).ok()?.data;
    given("--data", "COVEY_DATA").or_else(from_file).unwrap_or_else(crate::os::agent_data)
}
