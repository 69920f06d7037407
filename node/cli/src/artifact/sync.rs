//! `covey sync`: keeps hosts' copies equal to a tag.

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::builder::Resettable;
use covey_api::{Client, SyncHost, SyncHostState, SyncInfo, SyncRequest, SyncState};
use covey_args::{PushArgs, SyncWaitArgs};
use covey_hosts::natural_key;
use covey_report::plain_text;
use covey_spec::JobRequest;
use covey_types::parse_duration;

use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, note};
use crate::common::{name_parser, selection};
use crate::exit::Exit;
use crate::job::start::read_exclude_files;

/// How often a wait says how far the sync has got, if that has changed.
const REPORT_EVERY: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_millis(200);
/// How many failed hosts a wait names.
const MAX_FAILURES_SHOWN: usize = 10;
/// The flags of a push that mean nothing in a sync.
const PUSH_ONLY_FLAGS: [&str; 17] = [
    "archive",
    "numeric_ids",
    "diff",
    "source_user",
    "on_master",
    "live",
    "from_exec",
    "env",
    "pick",
    "skip_offline",
    "ask_password",
    "password_file",
    "idempotency_key",
    "detach",
    "dry_run",
    "quiet",
    "yes",
];

#[derive(clap::Subcommand)]
pub(crate) enum SyncCommand {
    /// Keep DEST equal to a tag on every selected host, including hosts that match later
    #[command(
        after_help = "Example:\n  covey sync add app -g web artifact://app:prod /srv/app --atomic --batch 1,25% --then 'systemctl restart app'"
    )]
    Add(Box<AddArgs>),
    /// List syncs and their states
    #[command(after_help = "Example:\n  covey sync list")]
    List(Format),
    /// Show the state of each of a sync's hosts
    #[command(after_help = "Example:\n  covey sync show app")]
    Show(OneSync),
    /// Wait until every online host is current. It exits with 1 if the sync fails, halts or is paused
    #[command(after_help = "Example:\n  covey sync wait app -u 10m")]
    Wait {
        #[command(flatten)]
        args: SyncWaitArgs,
        #[command(flatten)]
        format: Format,
    },
    /// Start no more work until it is resumed
    #[command(after_help = "Example:\n  covey sync pause app")]
    Pause(OneSync),
    /// Resume a paused sync or start its next wave, and try its failed hosts again
    #[command(after_help = "Example:\n  covey sync resume app")]
    Resume(OneSync),
    /// Forget a sync. The hosts' files stay as they are
    #[command(after_help = "Example:\n  covey sync remove app")]
    Remove(OneSync),
}

#[derive(clap::Args)]
#[command(override_usage = "covey sync add [OPTIONS] <NAME> <artifact://NAME:TAG> <DEST>")]
#[command(mut_args = adapt_flag)]
pub(crate) struct AddArgs {
    #[arg(value_parser = name_parser("sync name"))]
    name: String,
    /// A command that each host runs once after each change. If the command fails, the host counts as failed
    #[arg(long, value_name = "COMMAND")]
    then: Option<String>,
    /// Compare each host's files with the artifact this often, and repair the files that differ
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    every: Option<Duration>,
    #[command(flatten)]
    push: PushArgs,
}

#[derive(clap::Args)]
pub(crate) struct OneSync {
    #[arg(value_parser = name_parser("sync name"))]
    name: String,
    #[command(flatten)]
    format: Format,
}

fn adapt_flag(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "source" => {
            flag.value_name("artifact://NAME:TAG").help("The tag to follow, or one version")
        }
        "rest" => flag.help(
            "A folder, or the new name of a single file. It may contain {host}, {ip} and {zone}",
        ),
        "allow_dangerous" => flag
            .requires(Resettable::Reset)
            .requires("then")
            .help("Run --then even if a rule for dangerous commands blocks it"),
        "pause" => flag.help("Wait between waves: for a time, or for `covey sync resume`"),
        "lost_after" => flag.help(
            "How long a host may be out of contact while it installs a version [default: 1m]",
        ),
        "json" => flag.help("Print the sync as JSON"),
        id if PUSH_ONLY_FLAGS.contains(&id) => flag.hide(true),
        _ => flag,
    }
}

pub(crate) async fn sync(flags: &ClientFlags, command: SyncCommand) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        SyncCommand::Add(args) => {
            let format = Format { json: args.push.copy.job.json };
            print(&client.add_sync(&request_of(*args)?).await?, format)?
        }
        SyncCommand::List(format) => list(&client.syncs().await?, format)?,
        SyncCommand::Show(one) => show(&client, one).await?,
        SyncCommand::Wait { args, format } => {
            return wait(&client, args, format, flags.reconnect_for).await;
        }
        SyncCommand::Pause(one) => print(&client.pause_sync(&one.name).await?, one.format)?,
        SyncCommand::Resume(one) => print(&client.resume_sync(&one.name).await?, one.format)?,
        SyncCommand::Remove(one) => one
            .format
            .print(&client.remove_sync(&one.name).await?, format_args!("removed {}", one.name))?,
    }
    Ok(Exit::Ok)
}

fn request_of(AddArgs { name, then, every, push: args }: AddArgs) -> anyhow::Result<SyncRequest> {
    let job = &args.copy.job;
    ensure!(
        !job.ask_password && job.password_file.is_none() && job.secret.is_empty(),
        "a sync runs by itself, so it takes no password or secret"
    );
    let mut push = args.request(&read_exclude_files(args.copy.transfer.patterns.files())?);
    let allow_dangerous = std::mem::take(&mut push.allow_dangerous);
    let options = job.options_over(Default::default());
    let job = JobRequest { options, ..JobRequest::new(push) }
        .with_selection(selection::from_flags(args.copy.selection)?)
        .with_rsync_patterns();
    Ok(SyncRequest {
        name,
        job,
        then,
        allow_dangerous,
        every_seconds: every.map(|time| time.as_secs_f64()),
    })
}

fn print(info: &SyncInfo, format: Format) -> anyhow::Result<()> {
    format.print(info, plain_text(&info.summary()))
}

fn list(syncs: &[SyncInfo], format: Format) -> anyhow::Result<()> {
    format.table(
        syncs,
        ["NAME", "ARTIFACT", "VERSION", "STATE", "CURRENT", "FAILED", "USER", "DEST"],
        |it| {
            let SyncInfo {
                name, artifact, version, state, current, hosts, failed, user, dest, ..
            } = it.clone();
            [
                name,
                artifact,
                version,
                state.to_string(),
                format!("{current}/{hosts}"),
                failed.to_string(),
                user,
                dest,
            ]
        },
    )
}

async fn show(client: &Client, OneSync { name, format }: OneSync) -> anyhow::Result<()> {
    if !format.json {
        let info = client.sync(&name, Duration::ZERO).await?;
        let then = info
            .then
            .as_ref()
            .map(|command| format!(", and then runs: {command}"))
            .unwrap_or_default();
        print(&info, format)?;
        output::line(plain_text(&format!(
            "It keeps {} equal to {}, as {}{then}",
            info.dest, info.artifact, info.user
        )))?;
    }
    format.table(
        &hosts_of(client, &name).await?,
        ["HOST", "VERSION", "STATE", "JOB", "CAUSE"],
        |it| {
            let SyncHost { host, version, state, job, error } = it.clone();
            [
                host,
                version.unwrap_or("-".into()),
                state.to_string(),
                job.map_or("-".into(), String::from),
                error.unwrap_or_default(),
            ]
        },
    )
}

async fn wait(
    client: &Client,
    SyncWaitArgs { name, mut version, limit }: SyncWaitArgs,
    format: Format,
    reconnect_for: Duration,
) -> anyhow::Result<Exit> {
    covey_hosts::check_name("sync name", &name)?;
    let began = Instant::now();
    let (mut last_answer, mut last_report) = (began, String::new());
    let info = loop {
        let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(began.elapsed()));
        let wait = if version.is_some() { left.min(REPORT_EVERY) } else { Duration::ZERO };
        match client.sync(&name, wait).await {
            Ok(info) if *version.get_or_insert_with(|| info.version.clone()) != info.version => {
                print(&info, format)?;
                note(plain_text(&format!("covey: {}", info.tag_has_moved())));
                return Ok(Exit::SomeNotOk);
            }
            Ok(info) if info.state != SyncState::Rolling || left <= wait => break info,
            Ok(_) if wait.is_zero() => {}
            Ok(info) => {
                last_answer = Instant::now();
                if !format.json
                    && std::mem::replace(&mut last_report, info.summary()) != last_report
                {
                    note(plain_text(&last_report));
                }
            }
            Err(error) if !error.is_retryable() => return Err(error.into()),
            Err(error) if last_answer.elapsed() > reconnect_for => {
                note(format_args!(
                    "covey: the master is lost, and the sync goes on without this command: {error}"
                ));
                return Ok(Exit::MasterLost);
            }
            Err(_) => tokio::time::sleep(RETRY_EVERY).await,
        }
    };
    print(&info, format)?;
    if info.state == SyncState::Rolling {
        note("covey: the time of -u is up, and the sync goes on");
    }
    // The artifact's publisher may see how a sync stands, and not its hosts.
    if info.failed > 0
        && let Ok(hosts) = hosts_of(client, &name).await
    {
        for SyncHost { host, error, job, .. } in hosts
            .into_iter()
            .filter(|it| it.state == SyncHostState::Failed)
            .take(MAX_FAILURES_SHOWN)
        {
            let hint = job.map(|job| format!("; see `covey job output {job}`")).unwrap_or_default();
            note(plain_text(&format!("{host}: {}{hint}", error.unwrap_or_default())));
        }
    }
    Ok(if info.state == SyncState::Current { Exit::Ok } else { Exit::SomeNotOk })
}

async fn hosts_of(client: &Client, name: &str) -> anyhow::Result<Vec<SyncHost>> {
    let mut hosts = client.sync_hosts(name).await?;
    hosts.sort_by_cached_key(|it| natural_key(&it.host));
    Ok(hosts)
}
