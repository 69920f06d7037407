//! `covey master`: the master's settings, from its flags and its config file.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use covey_types::{parse_duration, parse_size};
use serde::Deserialize;

use super::{NO_DATA, become_daemon, parse_flag, read_config};

#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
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
    /// The disk space that pushes may use on their way between zones [default: 1GiB]
    #[arg(long, env = "COVEY_RELAY_CACHE", value_name = "SIZE")]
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
    keep_jobs: Option<String>,
    /// How long audit records are kept [default: 400d]
    #[arg(long, env = "COVEY_KEEP_AUDIT", value_name = "TIME")]
    keep_audit: Option<String>,
    /// The size limit for ended jobs, and separately for audit records [default: 10GB]
    #[arg(long, env = "COVEY_KEEP_SIZE", value_name = "SIZE")]
    keep_size: Option<String>,
    /// How long the certificates of hosts and masters last [default: 7d]
    #[arg(long, env = "COVEY_CERTIFICATE_LIFETIME", value_name = "TIME")]
    certificate_lifetime: Option<String>,
    /// How often each host's journal is compared with the store; 0 is never [default: 1h]
    #[arg(long, env = "COVEY_RECONCILE_EVERY", value_name = "TIME")]
    reconcile_every: Option<String>,
    /// Your own certificate chain for browsers and other HTTPS clients, in PEM; read again when it changes
    #[arg(long, env = "COVEY_API_CERT", value_name = "FILE")]
    api_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, env = "COVEY_API_KEY", value_name = "FILE")]
    api_key: Option<PathBuf>,
    /// The disk space that the API's uploads and downloads may use [default: 10GB]
    #[arg(long, env = "COVEY_FILES_SIZE", value_name = "SIZE")]
    files_size: Option<String>,
    /// The disk space that artifacts may use, besides those that are kept or in use [default: 10GB]
    #[arg(long, env = "COVEY_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<String>,
    /// The disk space that kept artifacts may use [default: 100GB]
    #[arg(long, env = "COVEY_KEEPER_SIZE", value_name = "SIZE")]
    keeper_size: Option<String>,
    /// How often each kept artifact is read and verified [default: 7d]
    #[arg(long, env = "COVEY_SCRUB_EVERY", value_name = "TIME")]
    scrub_every: Option<String>,
    /// How long trouble must last to raise an alert [default: 1m]
    #[arg(long, env = "COVEY_ALERT_AFTER", value_name = "TIME")]
    alert_after: Option<String>,
    /// Post each alert there when it fires, and when it is resolved
    #[arg(long, env = "COVEY_WEBHOOK", value_name = "URL", hide_env_values = true)]
    webhook: Option<String>,
    /// A file with the secret that signs those posts
    #[arg(long, env = "COVEY_WEBHOOK_SECRET", value_name = "FILE")]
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

pub(crate) async fn master(args: MasterArgs) -> anyhow::Result<()> {
    let file: MasterArgs = read_config(args.config.as_deref())?;
    let defaults = covey_master::Retention::default();
    let webhook = both_or_neither(
        "--webhook and --webhook-secret",
        args.webhook.or(file.webhook),
        args.webhook_secret.or(file.webhook_secret),
    )?;
    let config = covey_master::Config {
        join: args.join.or(file.join),
        token: args.token.or(file.token),
        standby: args.standby || file.standby,
        api_certificate: both_or_neither(
            "--api-cert and --api-key",
            args.api_cert.or(file.api_cert),
            args.api_key.or(file.api_key),
        )?,
        artifacts: super::store_limits(
            args.cache_size.or(file.cache_size),
            args.keeper_size.or(file.keeper_size),
            args.scrub_every.or(file.scrub_every),
        )?,
        files_bytes: parse_flag("--files-size", args.files_size.or(file.files_size), parse_size)?,
        alert_after: parse_flag(
            "--alert-after",
            args.alert_after.or(file.alert_after),
            parse_duration,
        )?,
        webhook: webhook
            .map(|(url, secret)| covey_master::Webhook::new(&url, &secret))
            .transpose()?,
        metrics: args.metrics.or(file.metrics),
        promote: args.promote,
        restore: args.restore,
        retention: covey_master::Retention {
            jobs: parse_flag("--keep-jobs", args.keep_jobs.or(file.keep_jobs), parse_age)?
                .unwrap_or(defaults.jobs),
            audit: parse_flag("--keep-audit", args.keep_audit.or(file.keep_audit), parse_age)?
                .unwrap_or(defaults.audit),
            bytes: parse_flag("--keep-size", args.keep_size.or(file.keep_size), parse_size)?
                .unwrap_or(defaults.bytes),
        },
        data: args.data.or(file.data).context(NO_DATA)?,
        name: args.name.or(file.name),
        listen: args.listen.or(file.listen),
        api: args.api.or(file.api),
        certificate_lifetime: parse_flag(
            "--certificate-lifetime",
            args.certificate_lifetime.or(file.certificate_lifetime),
            parse_duration,
        )?,
        audit_journals_every: parse_flag(
            "--reconcile-every",
            args.reconcile_every.or(file.reconcile_every),
            parse_duration,
        )?,
        advertise: args.advertise.or(file.advertise),
        relay_cache_bytes: parse_flag(
            "--relay-cache",
            args.relay_cache.or(file.relay_cache),
            parse_size,
        )?,
    };
    covey_master::run(config, become_daemon(args.log.or(file.log), None)?).await
}

fn both_or_neither<A, B>(
    flags: &str,
    one: Option<A>,
    other: Option<B>,
) -> anyhow::Result<Option<(A, B)>> {
    anyhow::ensure!(one.is_some() == other.is_some(), "{flags} go together");
    Ok(one.zip(other))
}

/// Reads how long something is kept. A bare number would be seconds, and a forgotten `d` would then erase the history.
fn parse_age(text: &str) -> anyhow::Result<std::time::Duration> {
    anyhow::ensure!(text.trim().parse::<f64>().is_err(), "give a unit, like {text}d");
    Ok(parse_duration(text)?)
}
