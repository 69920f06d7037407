//! The one binary, `covey`: the list of its commands, and the function that runs each.

mod access;
mod artifact;
mod common;
mod daemon;
#[cfg(feature = "master")]
mod demo;
mod exit;
mod fleet;
mod job;
mod masters;
mod monitor;
mod os;
mod reference;
mod view;
mod workload;

use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::access::{audit, quotas, rules, secrets, users};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, StdoutClosed, note};
use crate::common::prompt;
use crate::daemon::service;
use crate::exit::Exit;
use crate::fleet::{bootstrap, groups, hosts, join_tokens, topology};
use crate::job::{manage, schedule, shell, start};
use crate::masters::{backup, ca, cluster};
use crate::monitor::{console, stats, status};

/// Moves files to, and runs commands on, fleets of servers.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  covey push -w 'web[1-32]' app.tar /srv/")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command or a script on hosts, and show their output as it comes
    #[command(
        after_help = "Examples:\n  covey exec -w 'web[1-32]' -b uname -r\n  covey exec -g web --batch 1,25% -- 'systemctl restart app && ./check'\n  covey exec -a --script audit.py -- --verbose"
    )]
    Exec(covey_args::ExecArgs),
    /// Open a terminal on a host or in an instance of a workload, and exit with its command's code. Its output is recorded
    #[command(
        after_help = "Examples:\n  covey shell web3\n  covey shell db1 -l postgres -- psql\n  covey shell web/0\n\nTo leave a shell that does not answer, press Enter and type ~."
    )]
    Shell(shell::ShellArgs),
    /// Send a file or a folder to hosts, which pass it among themselves
    #[command(
        after_help = "Examples:\n  covey push -w 'web[1-32]' app.tar /srv/\n  covey push -g web --atomic build1:/out/site/ /srv/site\n  covey push -w 'bk[1-2]' --from-exec 'db1:pg_dump shop' '/backup/shop-{date}.sql'"
    )]
    Push(covey_args::PushArgs),
    /// Collect a file or a folder from each host
    #[command(
        after_help = "Example:\n  covey pull -w @game /var/log/game/ 'logs/{date}/{ip}/' --match '.*\\.log'"
    )]
    Pull(covey_args::PullArgs),
    /// Compare hosts' copies with a source. It reads every byte, writes nothing, and exits with 1 if one differs
    #[command(
        after_help = "Example:\n  covey verify -w 'bk[1-2]' --delete db1:/srv/dumps/ /backup/dumps"
    )]
    Verify(covey_args::CopyArgs),
    /// Check that hosts can take a job
    #[command(after_help = "Example:\n  covey ping -a -t 2")]
    Ping(covey_args::PingArgs),
    /// Run a flow: a file of steps, on different hosts, in order or at once
    #[command(
        after_help = "Examples:\n  covey run release.flow --check\n  covey run release.flow --param version=1.4\n\nJob options are defaults for the steps."
    )]
    Run(start::RunArgs),
    /// Run flows at set times
    #[command(subcommand, after_help = "Example:\n  covey schedule list")]
    Schedule(schedule::ScheduleCommand),
    /// Publish files, folders and container images, and tag, share or fetch them
    #[command(subcommand, after_help = "Example:\n  covey artifact put app:1.4 build/")]
    Artifact(Box<artifact::ArtifactCommand>),
    /// Keep a path on hosts equal to an artifact's tag, including on hosts that join later
    #[command(
        subcommand,
        after_help = "Example:\n  covey sync add app -g web artifact://app:prod /srv/app"
    )]
    Sync(Box<artifact::SyncCommand>),
    /// Deploy a workload from its file, and wait until it is healthy, has finished or has failed
    #[command(
        after_help = "Examples:\n  covey deploy web.toml --dry-run\n  covey deploy web.toml --param version=1.4"
    )]
    Deploy(workload::DeployArgs),
    /// Run a command many times, wherever there is room, and show its output as it comes
    #[command(
        after_help = "Examples:\n  covey batch -w @workers --count 100 --cpus 1 --memory 1GB -- './render $COVEY_INDEX'\n  covey batch -w @workers --artifact tests:1.4 --count 8 -- ./run-shard\n\nCtrl-C stops the batch."
    )]
    Batch(Box<workload::BatchArgs>),
    /// List, show, scale, roll back or stop workloads, and read their logs
    #[command(subcommand, after_help = "Example:\n  covey workload show web")]
    Workload(workload::WorkloadCommand),
    /// List the addresses of a workload's healthy instances
    #[command(after_help = "Example:\n  covey endpoints web --watch --json")]
    Endpoints(workload::EndpointsArgs),
    /// Store secrets for your workloads and scheduled flows
    #[command(subcommand, after_help = "Example:\n  covey secret set DB_PASSWORD password.txt")]
    Secret(secrets::SecretCommand),
    /// Set or list how much each user's workloads may ask for
    #[command(
        subcommand,
        after_help = "Example:\n  covey quota set ann --priority production --cpus 16 --memory 64GB"
    )]
    Quota(quotas::QuotaCommand),
    /// List the alerts that fire, and those that were resolved in the last day
    #[command(after_help = "Example:\n  covey alerts --json")]
    Alerts(output::Format),
    /// List, show, follow, approve, cancel or retry jobs
    #[command(subcommand, after_help = "Example:\n  covey job list")]
    Job(manage::JobCommand),
    /// List or label hosts, or expand and fold a set
    #[command(
        after_help = "Examples:\n  covey hosts -w 'web*'\n  covey hosts --expand 'web[01-20]!web13'"
    )]
    Hosts(hosts::HostsArgs),
    /// Name sets of hosts
    #[command(subcommand, after_help = "Example:\n  covey group set web 'web[01-20]'")]
    Group(groups::GroupCommand),
    /// Declare zones and their relays, and show their health
    #[command(subcommand, after_help = "Example:\n  covey topology show")]
    Topology(topology::TopologyCommand),
    /// Let new hosts or masters join
    #[command(subcommand, after_help = "Example:\n  covey token create --uses 20")]
    Token(join_tokens::TokenCommand),
    /// Add users, and grant or revoke their rights
    #[command(subcommand, after_help = "Example:\n  covey user list")]
    User(users::UserCommand),
    /// Set what needs a second person, and which commands are dangerous
    #[command(subcommand, after_help = "Example:\n  covey rules show")]
    Rules(rules::RulesCommand),
    /// Read and check the log of who did what
    #[command(subcommand, after_help = "Example:\n  covey audit verify")]
    Audit(audit::AuditCommand),
    /// List the masters, or take one out
    #[command(subcommand, after_help = "Example:\n  covey cluster list")]
    Cluster(cluster::ClusterCommand),
    /// Save the masters' state, with the fleet's keys and without the bytes of artifacts
    #[command(after_help = "Example:\n  covey backup /backups/covey.backup")]
    Backup(backup::BackupArgs),
    /// Show or replace the fleet's certificate authority
    #[command(subcommand, after_help = "Example:\n  covey ca show")]
    Ca(ca::CaCommand),
    /// Show the fleet at a glance
    #[command(after_help = "Example:\n  covey status --json")]
    Status(output::Format),
    /// Show rolled-up history: success, latency and bytes; the hosts that fail most; relays' headroom
    #[command(
        after_help = "Examples:\n  covey stats --since 30d --by zone\n  covey stats --since 7d --export > results.jsonl"
    )]
    Stats(stats::StatsArgs),
    /// Print a link that logs a browser in to the console, once
    #[command(after_help = "Example:\n  covey console")]
    Console(console::ConsoleArgs),
    /// Check this host's connection to the fleet, and its clock, certificate, UDP, socket buffers and disk
    #[command(
        after_help = "Examples:\n  covey doctor --data /var/lib/covey\n  covey doctor --join master1"
    )]
    Doctor(daemon::DoctorArgs),
    /// Install and enrol agents, over your own ssh
    #[command(
        after_help = "Examples:\n  covey bootstrap -w 'web[01-20]' --label role=web\n  covey bootstrap --hostfile old.txt -l deploy --binary covey-linux-i686 -- --workdir /srv"
    )]
    Bootstrap(Box<bootstrap::BootstrapArgs>),
    /// Send agents a new covey, and restart them into it in waves, relays last
    #[command(
        after_help = "Example:\n  covey upgrade -a --where arch=x86_64 ./covey\n\nThe waves are 1,10%,25% unless --batch gives others."
    )]
    Upgrade(start::UpgradeArgs),
    /// Run the daemon of a host
    #[command(
        after_help = "Example:\n  covey agent --data /var/lib/covey --join master1 --token \"$TOKEN\""
    )]
    Agent(Box<daemon::AgentArgs>),
    /// Install this host's agent, so that it runs at every boot
    #[command(
        subcommand,
        after_help = "Example:\n  covey service install --join master1 --token \"$TOKEN\""
    )]
    Service(service::ServiceCommand),
    /// Run a master, creating its fleet at the first start
    #[cfg(feature = "master")]
    #[command(
        after_help = "Examples:\n  covey master --data /var/lib/covey-master\n  covey master --data /var/lib/covey-master --join master1 --token \"$TOKEN\""
    )]
    Master(Box<daemon::MasterArgs>),
    /// Start a small fleet on this machine, push a file to it, and run a command
    #[cfg(feature = "master")]
    #[command(after_help = "Example:\n  covey demo --hosts 16 --keep")]
    Demo(demo::DemoArgs),
    /// Print a script that completes covey's commands and flags in a shell
    #[command(after_help = "Example:\n  covey completions bash > /etc/bash_completion.d/covey")]
    Completions(reference::CompletionsArgs),
    /// Write a man page for each command
    #[command(after_help = "Example:\n  covey man /usr/local/share/man/man1")]
    Man(reference::ManArgs),
}

fn main() -> ExitCode {
    os::enter(dispatch).into()
}

/// Runs one of the agent's helper processes, which take no flags, or else a command.
fn dispatch() -> Exit {
    let ended = match std::env::args_os().nth(1) {
        Some(word) if word == covey_agent::SUPERVISE => covey_agent::supervise().map(|()| Exit::Ok),
        Some(word) if word == covey_agent::SUPERVISE_TASKS => {
            covey_agent::supervise_tasks().map(|()| Exit::Ok)
        }
        Some(word) if word == covey_agent::CHECK_SANDBOX => {
            covey_agent::check_sandbox().map(|()| Exit::Ok)
        }
        Some(word) if word == covey_agent::CHECK_PASSWORD => {
            covey_agent::check_password().map(|()| Exit::Ok)
        }
        Some(word) if word == covey_agent::GUARD => Err(covey_agent::guard()),
        word => {
            if word.is_some_and(|it| it == "agent") {
                covey_agent::hand_over(&daemon::find_agent_data());
            }
            parse_and_run()
        }
    };
    ended.unwrap_or_else(|error| {
        if error.is::<StdoutClosed>() {
            return Exit::Ok;
        }
        if error.is::<prompt::Interrupted>() {
            return Exit::Interrupted;
        }
        note(format_args!("covey: {error:#}"));
        Exit::NothingStarted
    })
}

/// Runs the command. If it has `--json` and the master refuses it, the problem is printed as JSON too.
fn parse_and_run() -> anyhow::Result<Exit> {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let ended = run(cli);
    if let Err(error) = &ended
        && has_json_flag(&matches)
    {
        output::print_problem(error);
    }
    ended
}

fn has_json_flag(matches: &ArgMatches) -> bool {
    match matches.subcommand() {
        Some((_, inner)) => has_json_flag(inner),
        None => matches!(matches.try_get_one("json"), Ok(Some(true))),
    }
}

fn run(Cli { command, client }: Cli) -> anyhow::Result<Exit> {
    let builder = match command {
        #[cfg(feature = "master")]
        Command::Master(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let done = |()| Exit::Ok;
    block_on(builder, async {
        match command {
            Command::Exec(args) => start::exec(&client, args).await,
            Command::Shell(args) => shell::shell(&client, args).await,
            Command::Push(args) => start::push(&client, args).await,
            Command::Pull(args) => start::pull(&client, args).await,
            Command::Verify(args) => start::verify(&client, args).await,
            Command::Ping(args) => start::ping(&client, args).await,
            Command::Run(args) => start::run(&client, args).await,
            Command::Schedule(command) => schedule::schedule(&client, command).await,
            Command::Artifact(command) => artifact::artifact(&client, *command).await,
            Command::Sync(command) => artifact::sync(&client, *command).await,
            Command::Deploy(args) => workload::deploy(&client, args).await,
            Command::Batch(args) => workload::batch(&client, *args).await,
            Command::Secret(command) => secrets::secret(&client, command).await,
            Command::Quota(command) => quotas::quota(&client, command).await.map(done),
            Command::Workload(command) => workload::workload(&client, command).await,
            Command::Endpoints(args) => workload::endpoints(&client, args).await,
            Command::Alerts(format) => status::alerts(&client, format).await.map(done),
            Command::Job(command) => manage::manage(&client, command).await,
            Command::Hosts(args) => hosts::hosts(&client, args).await.map(done),
            Command::Group(command) => groups::group(&client, command).await.map(done),
            Command::Topology(command) => topology::topology(&client, command).await,
            Command::Token(command) => join_tokens::token(&client, command).await.map(done),
            Command::User(command) => users::user(&client, command).await.map(done),
            Command::Rules(command) => rules::rules(&client, command).await.map(done),
            Command::Audit(command) => audit::audit(&client, command).await,
            Command::Cluster(command) => cluster::cluster(&client, command).await.map(done),
            Command::Backup(args) => backup::backup(&client, args).await.map(done),
            Command::Ca(command) => ca::ca(&client, command).await.map(done),
            Command::Status(format) => status::status(&client, format).await.map(done),
            Command::Stats(args) => stats::stats(&client, args).await.map(done),
            Command::Console(args) => console::console(&client, args).await.map(done),
            Command::Doctor(args) => daemon::doctor(args).await,
            Command::Upgrade(args) => start::upgrade(&client, args).await,
            Command::Agent(args) => daemon::agent(*args).await.map(done),
            Command::Service(command) => service::service(command).await.map(done),
            Command::Bootstrap(args) => bootstrap::bootstrap(&client, *args).await,
            Command::Completions(args) => reference::completions(args).map(done),
            Command::Man(args) => reference::man(args).map(done),
            #[cfg(feature = "master")]
            Command::Master(args) => daemon::master(*args).await.map(done),
            #[cfg(feature = "master")]
            Command::Demo(args) => demo::run(args).await,
        }
    })
}

fn block_on<T>(
    mut builder: tokio::runtime::Builder,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let runtime = builder.enable_all().build()?;
    let exit = runtime.block_on(work);
    // A name lookup that is still out must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_millis(500));
    exit
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("  covey "), "{} has no example", command.get_name());
            command.get_subcommands().for_each(check);
        }
        check(&Cli::command());
        Cli::command().debug_assert();
    }
}
