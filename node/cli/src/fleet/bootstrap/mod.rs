//! `covey bootstrap`: installs and enrols agents over the user's ssh.

mod binaries;
mod script;
mod ssh;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use covey_api::{Client, HostInfo, HostSearch, LabelRequest, TokenRequest};
use covey_args::parse_pair;
use covey_hosts::{HostSet, ListedHosts, Selection, SshLogin, check_name, natural_key};
use covey_report::{Event, HostResult, Outcome, Status, Summary};
use covey_types::parse_duration;
use futures_util::StreamExt;

use self::binaries::Binaries;
use self::script::{HostFacts, Install, Installer};
use self::ssh::{Session, Ssh, SshFlags, Unreachable};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, note};
use crate::common::selection;
use crate::daemon;
use crate::exit::Exit;
use crate::view::{FailureSummary, describe};

/// How long an agent has to come online after its start.
const ONLINE_WITHIN: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct BootstrapArgs {
    /// These hosts, as ssh knows them: web[01-20], joined by , ! & ^
    #[arg(short = 'w', value_name = "SET", required_unless_present = "hostfile")]
    sets: Vec<String>,
    /// The hosts that a file lists
    #[arg(long, value_name = "FILE")]
    hostfile: Vec<PathBuf>,
    /// Not these hosts
    #[arg(short = 'x', value_name = "SET")]
    exclude: Vec<String>,
    #[command(flatten)]
    ssh: SshFlags,
    /// Install for the user that logs in. Otherwise that must be root, or have sudo with no password
    #[arg(long)]
    no_root: bool,
    /// A covey to install; each host gets the first that is for its processor [default: this one]
    #[arg(long, value_name = "FILE")]
    binary: Vec<PathBuf>,
    /// The master or relay that the hosts dial [default: a master's own address]
    #[arg(long, value_name = "HOST:PORT")]
    join: Option<String>,
    /// A label for each host
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    label: Vec<(String, String)>,
    /// A policy to install with the agent, which limits what any job may do there
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// At most this many hosts at once
    #[arg(short = 'f', value_name = "N", default_value = "32")]
    fanout: std::num::NonZeroUsize,
    /// Limit on each host
    #[arg(short = 'u', value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    limit: Duration,
    /// Log in and make every check, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print only what went wrong
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    format: Format,
    /// More flags of `covey agent`, to be kept in its settings
    #[arg(last = true, value_name = "AGENT FLAGS")]
    agent_flags: Vec<String>,
}

struct Bootstrap {
    ssh: Ssh,
    logins: BTreeMap<String, SshLogin>,
    args: BootstrapArgs,
    client: Client,
    binaries: Binaries,
    join: String,
    policy: Option<String>,
    /// The hosts that are online, by their names in lower case and by their IPs.
    online: BTreeMap<String, HostInfo>,
}

pub(crate) async fn bootstrap(flags: &ClientFlags, args: BootstrapArgs) -> anyhow::Result<Exit> {
    let logins = target_hosts(&args)?;
    let mut targets = Vec::from_iter(logins.keys().cloned());
    targets.sort_by_cached_key(|name| natural_key(name));
    let client = flags.client()?;
    daemon::check_agent_flags(&args.agent_flags)?;
    ensure!(!args.limit.is_zero(), "-u is also how long each token is good for, so it cannot be 0");
    let ssh = Ssh::open(&args.ssh)?;
    let policy = args.policy.as_deref().map(daemon::read_policy).transpose()?.map(|it| it.0);
    let binaries = Binaries::open(&args.binary)?;
    let masters = client.masters().await?;
    let master = masters.into_iter().find(|it| it.online).map(|it| it.join);
    let join = args.join.clone().or(master).context("no master is online")?;
    let known =
        client.search_hosts(HostSearch::default()).await?.into_iter().filter(|it| it.online);
    let mut online = BTreeMap::new();
    for host in known {
        if let Some(ip) = &host.ip {
            online.insert(ip.clone(), host.clone());
        }
        online.insert(host.host.to_ascii_lowercase(), host);
    }
    let bootstrap = Bootstrap { online, ssh, logins, args, client, binaries, join, policy };

    let BootstrapArgs { fanout, quiet, format, .. } = bootstrap.args;
    let each = futures_util::stream::iter(targets).map(|host| bootstrap.result_of(host));
    let mut results = each.buffer_unordered(fanout.get());
    let mut counts = Summary::default();
    let mut failures = FailureSummary::default();
    while let Some((result, done)) = results.next().await {
        counts.add(result.outcome.status);
        failures.add(&result);
        match done {
            _ if format.json => output::json(&Event::Result(result))?,
            _ if quiet => {}
            Some(done) => output::line(format_args!("{}: ok: {done}", result.host))?,
            None => output::line(describe(&result))?,
        }
    }
    if format.json {
        let mut summary = serde_json::to_value(counts)?;
        summary["event"] = "summary".into();
        output::json(&summary)?;
    } else if !quiet || counts.ok < counts.total() {
        failures.notices().iter().for_each(note);
        note(format_args!("bootstrap: {counts}"));
        failures.lines().iter().for_each(note);
    }
    Ok(if counts.ok == counts.total() { Exit::Ok } else { Exit::SomeNotOk })
}

fn target_hosts(args: &BootstrapArgs) -> anyhow::Result<BTreeMap<String, SshLogin>> {
    let parse_all = |words: &[String]| {
        words.iter().map(|word| ListedHosts::parse(word)).collect::<Result<Vec<_>, _>>()
    };
    let mut listed = parse_all(&args.sets)?;
    for path in &args.hostfile {
        listed.extend(selection::read_listed_hosts(path)?);
    }
    let names = |listed: Vec<ListedHosts>| {
        let mut names = BTreeMap::new();
        for ListedHosts { set, login } in listed {
            let plain = set.parse::<HostSet>()?.plain_names().with_context(|| {
                format!("`{set}` needs hosts that are in the fleet; give names or IPs, and ranges")
            })?;
            for written in plain {
                let name = written.trim_end_matches('.').to_owned();
                let address = login.address.clone().or((name != written).then_some(written));
                // An inventory gives a host's variables once, and may list it again in other groups.
                names
                    .entry(name.to_ascii_lowercase())
                    .or_insert((name, SshLogin { address, ..login.clone() }));
            }
        }
        anyhow::Ok(names)
    };
    let mut chosen = names(listed)?;
    for (key, (name, _)) in names(parse_all(&args.exclude)?)? {
        chosen.remove(&key).with_context(|| format!("-x names {name}, which was not chosen"))?;
    }
    ensure!(!chosen.is_empty(), "the selection matches no hosts");
    for (name, _) in chosen.values().filter(|(name, _)| name.parse::<IpAddr>().is_err()) {
        check_name("host name", name)?;
    }
    Ok(chosen.into_values().collect())
}

impl Bootstrap {
    /// Bootstraps one host. Gives its result and, if that is `ok`, what was done in words.
    async fn result_of(&self, host: String) -> (HostResult, Option<String>) {
        let began = Instant::now();
        let limit = self.args.limit;
        let (outcome, done) = match tokio::time::timeout(limit, self.install_or_update(&host)).await
        {
            Ok(Ok((outcome, done))) => (outcome, Some(done)),
            Ok(Err(error)) => {
                let status =
                    if error.is::<Unreachable>() { Status::Unreachable } else { Status::Failed };
                (Outcome::not_ok(status, format!("{error:#}")), None)
            }
            Err(_) => {
                let error = format!(
                    "it took longer than {}",
                    covey_types::format_duration(limit.as_millis() as u64)
                );
                (Outcome::not_ok(Status::Timeout, error), None)
            }
        };
        let seconds = began.elapsed().as_secs_f64();
        (HostResult { host, outcome: outcome.sanitized().with_implied_code(), seconds }, done)
    }

    async fn install_or_update(&self, host: &str) -> anyhow::Result<(Outcome, String)> {
        if let Some(member) = self.online.get(&host.to_ascii_lowercase()) {
            return self.update(host, member).await;
        }
        let mut session = self.ssh.log_in(host, &self.logins[host]).await?;
        let facts = self.gather_facts(&mut session).await?;
        let name = if host.parse::<IpAddr>().is_ok() { &facts.host_name } else { host };
        check_name("host name", name)?;
        let program = (!facts.has_package).then(|| self.binaries.pick(&facts)).transpose()?;
        if self.args.dry_run {
            let what = program.map_or("its package".into(), |it| it.path.display().to_string());
            return Ok((unchanged(), format!("would join {} as {name}, with {what}", self.join)));
        }
        let installer =
            program.map_or(Installer::Packaged, |it| Installer::Sent { bytes: it.bytes });
        let flags = ["--join", &self.join, "--name", name];
        session.ask(&self.script(&facts, name, installer, &flags).await?).await?;
        let stderr_lines = session.finish(program.map(|it| &*it.path)).await?;
        Ok((self.confirm_online(name, stderr_lines).await?, format!("joined as {name}")))
    }

    /// A host that is online keeps its program and its way to the master, and gets all else that was given.
    async fn update(&self, host: &str, member: &HostInfo) -> anyhow::Result<(Outcome, String)> {
        let name = &member.host;
        let has_settings = self.policy.is_some() || !self.args.agent_flags.is_empty();
        let has_labels = self.args.label.iter().all(|(key, it)| member.labels.get(key) == Some(it));
        if !has_settings && has_labels {
            return Ok((unchanged(), "already in the fleet".into()));
        }
        if self.args.dry_run {
            return Ok((unchanged(), "already in the fleet; would get its settings".into()));
        }
        let mut stderr_lines = Vec::new();
        if has_settings {
            let mut session = self.ssh.log_in(host, &self.logins[host]).await?;
            let facts = self.gather_facts(&mut session).await?;
            let installer =
                if facts.has_package { Installer::Packaged } else { Installer::Installed };
            session.ask(&self.script(&facts, name, installer, &["--name", name]).await?).await?;
            stderr_lines = session.finish(None).await?;
        }
        Ok((
            self.confirm_online(name, stderr_lines).await?,
            "already in the fleet; got its settings".into(),
        ))
    }

    /// The script that installs an agent, with a new token. A host that is already enrolled uses the token only to tell that it is in this fleet.
    async fn script(
        &self,
        facts: &HostFacts,
        name: &str,
        installer: Installer,
        own_flags: &[&str],
    ) -> anyhow::Result<String> {
        let request = TokenRequest {
            names: Some(name.into()),
            ttl_seconds: Some(self.args.limit.as_secs_f64()),
            labels: self.args.label.iter().cloned().collect(),
            ..TokenRequest::default()
        };
        let token = self.client.create_join_token(&request).await?;
        let flags = own_flags.iter().map(|&it| it.into()).chain(self.args.agent_flags.clone());
        let install = Install {
            is_root: facts.is_root,
            installer,
            policy: self.policy.as_deref(),
            token: &token.token,
            flags: &Vec::from_iter(flags),
        };
        Ok(install.script())
    }

    /// Waits for a host to come online, and gives it its labels. `stderr_lines` is what its install printed.
    async fn confirm_online(
        &self,
        name: &str,
        stderr_lines: Vec<String>,
    ) -> anyhow::Result<Outcome> {
        let Some(host) = self.wait_until_online(name).await else {
            bail!(
                "its agent runs, but {name} has not come online; it said: {}",
                stderr_lines.join("; ")
            );
        };
        // A token's labels reach only a host that enrols with it.
        let mut labels = BTreeMap::from_iter(self.args.label.iter().cloned());
        labels.retain(|key, value| host.labels.get(key) != Some(value));
        if !labels.is_empty() {
            let request = LabelRequest { hosts: name.into(), labels };
            self.client.label_hosts(&request).await?;
        }
        let warnings = stderr_lines.iter().filter_map(|it| it.strip_prefix("warning: "));
        let notices = warnings.map(String::from).collect();
        Ok(Outcome { changed: Some(true), notices, ..Outcome::ok() })
    }

    /// Asks the host about itself, and leaves the session as the user that the agent will be.
    async fn gather_facts(&self, session: &mut Session) -> anyhow::Result<HostFacts> {
        let facts = HostFacts::read(&session.ask(&script::print_facts()).await?)?;
        if facts.is_root || self.args.no_root {
            return Ok(facts);
        }
        let as_root = session.ask(&script::become_root()).await;
        as_root
            .context("log in as root with -l, allow sudo with no password, or give --no-root")?;
        Ok(HostFacts { is_root: true, ..facts })
    }

    async fn wait_until_online(&self, name: &str) -> Option<HostInfo> {
        let search = HostSearch { selection: Some(Selection::of(name)), ..HostSearch::default() };
        let began = Instant::now();
        while began.elapsed() < ONLINE_WITHIN {
            match self.client.search_hosts(search.clone()).await {
                Ok(mut hosts) if hosts.iter().any(|host| host.online) => return hosts.pop(),
                Err(error) if !error.is_retryable() => break,
                _ => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
        None
    }
}

fn unchanged() -> Outcome {
    Outcome { changed: Some(false), ..Outcome::ok() }
}
