//! `covey agent` and `covey master`, and `covey doctor`, which takes an agent's settings.
//! A flag beats its variable, which beats the config file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use covey_agent::{Health, Policy, SpoolLimits};
use covey_job::tree::parse_proxy;
use covey_job::{parse_duration, parse_rate, parse_size, plain_text};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Exit;
use crate::output::Format;
use crate::signals::Signals;

const NO_DATA: &str = "a data folder is needed: give --data DIR";

const AGENT_DATA: &str = "/var/lib/covey";

#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AgentArgs {
    /// Where this host keeps its key, its journal and its commands' output
    #[arg(long, env = "COVEY_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// The master, or a relay of this host's zone; remembered [default ports: 7440 and 7442]
    #[arg(long, env = "COVEY_JOIN", value_name = "HOST:PORT")]
    join: Option<String>,
    /// A jump host on the way to --join, as `ssh -D` offers one
    #[arg(long, env = "COVEY_PROXY", value_name = "socks5://HOST:PORT")]
    proxy: Option<String>,
    /// From `covey token create`; needed at the first start only
    #[arg(long, env = "COVEY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The name to enrol under [default: the host name]
    #[arg(long, env = "COVEY_NAME")]
    name: Option<String>,
    /// Where peers connect [default: port 7442 of all addresses]
    #[arg(long, env = "COVEY_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The address that peers should dial, where it is not this host's own
    #[arg(long, env = "COVEY_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Where relative paths start [default: the run-as user's home]
    #[arg(long, env = "COVEY_WORKDIR", value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// A TOML file that limits what any job may do on this host; remembered
    #[arg(long, env = "COVEY_POLICY", value_name = "FILE")]
    policy: Option<PathBuf>,
    /// How much of a command's stdout, and of its stderr, is kept [default: 256MiB]
    #[arg(long, env = "COVEY_SPOOL_SIZE", value_name = "SIZE")]
    #[serde(rename = "spool-size", alias = "spool_size")]
    spool_size: Option<String>,
    /// How much output is kept of all ended commands [default: 8 × --spool-size]
    #[arg(long, env = "COVEY_SPOOL_TOTAL", value_name = "SIZE")]
    #[serde(rename = "spool-total", alias = "spool_total")]
    spool_total: Option<String>,
    /// How long output is kept [default: 7d]
    #[arg(long, env = "COVEY_SPOOL_KEEP", value_name = "TIME")]
    #[serde(rename = "spool-keep", alias = "spool_keep")]
    spool_keep: Option<String>,
    /// At most this much for all transfers together, in each direction, like 50MB/s
    #[arg(long, env = "COVEY_LIMIT_RATE", value_name = "RATE")]
    #[serde(rename = "limit-rate", alias = "limit_rate")]
    limit_rate: Option<String>,
    /// How long an interrupted transfer's staging waits to be resumed [default: 1d]
    #[arg(long, env = "COVEY_STAGING_KEEP", value_name = "TIME")]
    #[serde(rename = "staging-keep", alias = "staging_keep")]
    staging_keep: Option<String>,
    /// The disk that pushes may use on their way between zones [default: 1GiB]
    #[arg(long, env = "COVEY_RELAY_CACHE", value_name = "SIZE")]
    #[serde(rename = "relay-cache", alias = "relay_cache")]
    relay_cache: Option<String>,
    /// Serve Prometheus metrics there, over plain HTTP and to anyone
    #[arg(long, env = "COVEY_METRICS", value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// error, warn, info or debug [default: info]
    #[arg(long, env = "COVEY_LOG", value_name = "LEVEL")]
    log: Option<String>,
    /// A TOML file with any of these flags as keys
    #[arg(long, env = "COVEY_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

pub(crate) async fn agent(args: AgentArgs) -> anyhow::Result<()> {
    let file: AgentArgs = read_config(args.config.as_deref())?;
    let spool = SpoolLimits::new(
        read("--spool-size", args.spool_size.or(file.spool_size), parse_size)?,
        read("--spool-total", args.spool_total.or(file.spool_total), parse_size)?,
        read("--spool-keep", args.spool_keep.or(file.spool_keep), parse_duration)?,
    )?;
    let (data, stop) =
        (args.data.or(file.data).context(NO_DATA)?, become_daemon(args.log.or(file.log))?);
    let config = covey_agent::Config {
        join: args.join.or(file.join),
        proxy: read("--proxy", args.proxy.or(file.proxy), parse_proxy)?,
        token: args.token.or(file.token),
        name: args.name.or(file.name),
        listen: args.listen.or(file.listen),
        advertise: args.advertise.or(file.advertise),
        relay_cache_bytes: read(
            "--relay-cache",
            args.relay_cache.or(file.relay_cache),
            parse_size,
        )?,
        workdir: args.workdir.or(file.workdir),
        metrics: args.metrics.or(file.metrics),
        policy: find_policy(&data, args.policy.or(file.policy))?,
        data,
        spool,
        bytes_per_second: read("--limit-rate", args.limit_rate.or(file.limit_rate), parse_rate)?,
        staging_keep: read(
            "--staging-keep",
            args.staging_keep.or(file.staging_keep),
            parse_duration,
        )?
        .unwrap_or(Duration::from_secs(86_400)),
    };
    covey_agent::run(config, stop).await
}

#[derive(clap::Args)]
pub(crate) struct DoctorArgs {
    /// The agent's data folder [default: /var/lib/covey]
    #[arg(long, env = "COVEY_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// The master or relay to try [default: those that the agent knows]
    #[arg(long, value_name = "HOST:PORT")]
    join: Option<String>,
    /// As the agent is given it
    #[arg(long, env = "COVEY_PROXY", value_name = "socks5://HOST:PORT")]
    proxy: Option<String>,
    /// The same
    #[arg(long, env = "COVEY_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The same
    #[arg(long, env = "COVEY_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// The agent's config file
    #[arg(long, env = "COVEY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// It exits with 1 if any check has failed.
pub(crate) async fn doctor(args: DoctorArgs) -> anyhow::Result<Exit> {
    let file: AgentArgs = read_config(args.config.as_deref())?;
    let config = covey_agent::Config {
        data: args.data.or(file.data).unwrap_or(AGENT_DATA.into()),
        join: file.join,
        proxy: read("--proxy", args.proxy.or(file.proxy), parse_proxy)?,
        listen: args.listen.or(file.listen),
        advertise: args.advertise.or(file.advertise),
        ..Default::default()
    };
    let checks = covey_agent::examine(&config, args.join).await?;
    for it in &checks {
        let advice =
            it.advice.as_ref().map_or(String::new(), |advice| format!("\n{:25}-> {advice}", ""));
        args.format.print(
            it,
            format_args!(
                "{:9}{:16}{}{advice}",
                it.status.to_string(),
                it.check,
                plain_text(&it.detail)
            ),
        )?;
    }
    Ok(if checks.iter().any(|it| it.status == Health::Failed) { Exit::SomeNotOk } else { Exit::Ok })
}

#[cfg(feature = "master")]
#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MasterArgs {
    /// Where the fleet's store, ca.pem and admin.toml are kept
    #[arg(long, env = "COVEY_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// Where agents connect [default: port 7440 of all addresses]
    #[arg(long, env = "COVEY_LISTEN", value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Where the HTTPS API is served [default: port 7441 of all addresses]
    #[arg(long, env = "COVEY_API", value_name = "IP:PORT")]
    api: Option<SocketAddr>,
    /// This master's name [default: the host name]
    #[arg(long, env = "COVEY_NAME")]
    name: Option<String>,
    /// The address that others should dial, where it is not this host's own
    #[arg(long, env = "COVEY_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// The disk that pushes may use on their way between zones [default: 1GiB]
    #[arg(long, env = "COVEY_RELAY_CACHE", value_name = "SIZE")]
    #[serde(rename = "relay-cache", alias = "relay_cache")]
    relay_cache: Option<String>,
    /// A master of the fleet to join; needed at the first start only [default port: 7440]
    #[arg(long, env = "COVEY_JOIN", value_name = "HOST:PORT")]
    join: Option<String>,
    /// From `covey token create --role master`
    #[arg(long, env = "COVEY_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Join as a copy that has no vote, for when the other masters' site is lost
    #[arg(long, env = "COVEY_STANDBY")]
    standby: bool,
    /// Make this standby the only master, and shut the others out for good
    #[arg(long, conflicts_with = "restore")]
    #[serde(skip)]
    promote: bool,
    /// Bring the fleet back from what `covey backup` wrote, into an empty data folder
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    restore: Option<PathBuf>,
    /// How long ended jobs are kept [default: 90d]
    #[arg(long, env = "COVEY_KEEP_JOBS", value_name = "TIME")]
    #[serde(rename = "keep-jobs", alias = "keep_jobs")]
    keep_jobs: Option<String>,
    /// How long audit records are kept [default: 400d]
    #[arg(long, env = "COVEY_KEEP_AUDIT", value_name = "TIME")]
    #[serde(rename = "keep-audit", alias = "keep_audit")]
    keep_audit: Option<String>,
    /// How much is kept of ended jobs, and again of audit records [default: 10GB]
    #[arg(long, env = "COVEY_KEEP_SIZE", value_name = "SIZE")]
    #[serde(rename = "keep-size", alias = "keep_size")]
    keep_size: Option<String>,
    /// How long the certificates of hosts and masters last [default: 7d]
    #[arg(long, env = "COVEY_CERTIFICATE_LIFETIME", value_name = "TIME")]
    #[serde(rename = "certificate-lifetime", alias = "certificate_lifetime")]
    certificate_lifetime: Option<String>,
    /// How often each host's journal is compared with the store; 0 is never [default: 1h]
    #[arg(long, env = "COVEY_RECONCILE_EVERY", value_name = "TIME")]
    #[serde(rename = "reconcile-every", alias = "reconcile_every")]
    reconcile_every: Option<String>,
    /// Your own certificate chain for browsers and other HTTPS clients, in PEM; read again when it changes
    #[arg(long, env = "COVEY_API_CERT", value_name = "FILE")]
    #[serde(rename = "api-cert", alias = "api_cert")]
    api_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "COVEY_API_KEY", value_name = "FILE")]
    #[serde(rename = "api-key", alias = "api_key")]
    api_key: Option<PathBuf>,
    /// The disk that the API's uploads and downloads may use [default: 10GB]
    #[arg(long, env = "COVEY_FILES_SIZE", value_name = "SIZE")]
    #[serde(rename = "files-size", alias = "files_size")]
    files_size: Option<String>,
    /// How long trouble must last to raise an alert [default: 1m]
    #[arg(long, env = "COVEY_ALERT_AFTER", value_name = "TIME")]
    #[serde(rename = "alert-after", alias = "alert_after")]
    alert_after: Option<String>,
    /// Post each alert there when it fires, and when it is resolved
    #[arg(long, env = "COVEY_WEBHOOK", value_name = "URL", hide_env_values = true)]
    webhook: Option<String>,
    /// A file with the secret that signs those posts
    #[arg(long, env = "COVEY_WEBHOOK_SECRET", value_name = "FILE")]
    #[serde(rename = "webhook-secret", alias = "webhook_secret")]
    webhook_secret: Option<PathBuf>,
    /// Serve Prometheus metrics there, over plain HTTP and to anyone
    #[arg(long, env = "COVEY_METRICS", value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// error, warn, info or debug [default: info]
    #[arg(long, env = "COVEY_LOG", value_name = "LEVEL")]
    log: Option<String>,
    /// A TOML file with any of these flags as keys
    #[arg(long, env = "COVEY_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

#[cfg(feature = "master")]
pub(crate) async fn master(args: MasterArgs) -> anyhow::Result<()> {
    let file: MasterArgs = read_config(args.config.as_deref())?;
    let usual = covey_master::Retention::default();
    let webhook = both(
        "--webhook and --webhook-secret",
        args.webhook.or(file.webhook),
        args.webhook_secret.or(file.webhook_secret),
    )?;
    let config = covey_master::Config {
        join: args.join.or(file.join),
        token: args.token.or(file.token),
        standby: args.standby || file.standby,
        api_certificate: both(
            "--api-cert and --api-key",
            args.api_cert.or(file.api_cert),
            args.api_key.or(file.api_key),
        )?,
        files_bytes: read("--files-size", args.files_size.or(file.files_size), parse_size)?,
        alert_after: read("--alert-after", args.alert_after.or(file.alert_after), parse_duration)?,
        webhook: webhook
            .map(|(url, secret)| covey_master::Webhook::new(&url, &secret))
            .transpose()?,
        metrics: args.metrics.or(file.metrics),
        promote: args.promote,
        restore: args.restore,
        retention: covey_master::Retention {
            jobs: read("--keep-jobs", args.keep_jobs.or(file.keep_jobs), parse_age)?
                .unwrap_or(usual.jobs),
            audit: read("--keep-audit", args.keep_audit.or(file.keep_audit), parse_age)?
                .unwrap_or(usual.audit),
            bytes: read("--keep-size", args.keep_size.or(file.keep_size), parse_size)?
                .unwrap_or(usual.bytes),
        },
        data: args.data.or(file.data).context(NO_DATA)?,
        name: args.name.or(file.name),
        listen: args.listen.or(file.listen),
        api: args.api.or(file.api),
        certificate_lifetime: read(
            "--certificate-lifetime",
            args.certificate_lifetime.or(file.certificate_lifetime),
            parse_duration,
        )?,
        reconcile_every: read(
            "--reconcile-every",
            args.reconcile_every.or(file.reconcile_every),
            parse_duration,
        )?,
        advertise: args.advertise.or(file.advertise),
        relay_cache_bytes: read(
            "--relay-cache",
            args.relay_cache.or(file.relay_cache),
            parse_size,
        )?,
    };
    covey_master::run(config, become_daemon(args.log.or(file.log))?).await
}

#[cfg(feature = "master")]
fn both<A, B>(flags: &str, one: Option<A>, other: Option<B>) -> anyhow::Result<Option<(A, B)>> {
    anyhow::ensure!(one.is_some() == other.is_some(), "{flags} go together");
    Ok(one.zip(other))
}

/// A bare number would be seconds, and a forgotten `d` would then erase the history.
#[cfg(feature = "master")]
fn parse_age(text: &str) -> Result<std::time::Duration, String> {
    if text.trim().parse::<f64>().is_ok() {
        Err(format!("give a unit, like {text}d"))
    } else {
        parse_duration(text)
    }
}

fn read<T>(
    flag: &str,
    text: Option<String>,
    parse: fn(&str) -> Result<T, String>,
) -> anyhow::Result<Option<T>> {
    text.map(|text| parse(&text))
        .transpose()
        .map_err(|error| anyhow::anyhow!("bad {flag}: {error}"))
}

/// Its path is remembered, so that a start without the flag does not open the host.
fn find_policy(data: &Path, given: Option<PathBuf>) -> anyhow::Result<Policy> {
    let link = data.join("policy.link");
    let Some(path) = given.map(std::path::absolute).transpose()?.or_else(|| link.read_link().ok())
    else {
        return Ok(Policy::default());
    };
    let read = || crate::selection::read_text(&path)?.parse().map_err(anyhow::Error::msg::<String>);
    let policy = read().with_context(|| format!("cannot use the policy {}", path.display()))?;
    if path != std::path::absolute(&link)? && link.read_link().ok().as_ref() != Some(&path) {
        covey_link::disk::relink(&link, &path)?;
    }
    tracing::info!("the policy is {}", path.display());
    Ok(policy)
}

/// The agent's data folder, whatever its other settings are.
pub(crate) fn agents_data() -> PathBuf {
    #[derive(Default, Deserialize)]
    struct Only {
        data: Option<PathBuf>,
    }
    let given = |flag: &str, variable: &str| {
        let joined = std::env::args_os()
            .find_map(|it| Some(it.to_str()?.strip_prefix(flag)?.strip_prefix('=')?.into()));
        let next = std::env::args_os().skip_while(|it| it != flag).nth(1);
        joined.or(next).or(std::env::var_os(variable)).map(PathBuf::from)
    };
    let from_file = || read_config::<Only>(given("--config", "COVEY_CONFIG").as_deref()).ok()?.data;
    given("--data", "COVEY_DATA").or_else(from_file).unwrap_or(AGENT_DATA.into())
}

fn read_config<T: DeserializeOwned + Default>(path: Option<&Path>) -> anyhow::Result<T> {
    let Some(path) = path else { return Ok(T::default()) };
    let read = || anyhow::Ok(toml::from_str(&crate::selection::read_text(path)?)?);
    read().with_context(|| format!("cannot use the config file {}", path.display()))
}

/// Starts the log, and gives what completes when the daemon is asked to stop.
fn become_daemon(log: Option<String>) -> anyhow::Result<impl Future<Output = ()>> {
    let level = log.map_or(Ok(LevelFilter::INFO), |level| level.parse()).context("bad --log")?;
    let targets =
        Targets::new().with_target("covey", level).with_default(level.min(LevelFilter::ERROR));
    // It tells of every failed try. The master tells of the first, and of all that stops it.
    let targets = targets.with_target(
        "openraft",
        if level >= LevelFilter::DEBUG { LevelFilter::WARN } else { LevelFilter::OFF },
    );
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry().with(layer.log_internal_errors(false)).with(targets).init();
    if let Err(error) = covey_link::raise_file_limit() {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let mut signals = Signals::catch()?;
    Ok(async move {
        signals.next().await;
        tracing::info!("stopping");
    })
}
