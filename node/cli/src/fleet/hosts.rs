//! `covey hosts`: lists, labels, drains and revokes hosts, and expands and folds sets.

use std::collections::BTreeSet;

use covey_api::{
    Amounts, Capacity, Client, DrainRequest, HostInfo, HostSearch, LabelRequest, RevokeRequest,
    Revoked, UndrainRequest,
};
use covey_args::{SelectionFlags, parse_pair};
use covey_hosts::{HostSet, Selection, fold, natural_key};
use serde_json::json;

use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, host_count};
use crate::common::selection;
use crate::view::print_capacity;

/// The least skew of a host's clock that is shown. Less may come of a busy relay. A host that is 300 s ahead refuses every job.
const NOTABLE_SKEW_SECONDS: u64 = 30;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct HostsArgs {
    #[command(subcommand)]
    command: Option<HostsCommand>,
    /// Print a set's hosts, one on each line. A set of plain names needs no master
    #[arg(long, value_name = "SET", conflicts_with_all = ["fold", "SelectionFlags"])]
    expand: Option<String>,
    /// Print a set in its shortest form. A set of plain names needs no master
    #[arg(long, value_name = "SET", conflicts_with = "SelectionFlags")]
    fold: Option<String>,
    /// List each host's facts, under the keys that --where accepts
    #[arg(long, conflicts_with_all = ["expand", "fold"])]
    facts: bool,
    /// List only what each host offers to workloads, and how much of that is requested, used and lent
    #[arg(long, conflicts_with_all = ["expand", "fold", "facts"])]
    capacity: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    selection: SelectionFlags,
}

#[derive(clap::Subcommand)]
enum HostsCommand {
    /// Set labels on hosts; KEY= removes one
    #[command(after_help = "Example:\n  covey hosts label 'web[01-20]' role=web rack=a3")]
    Label {
        set: String,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_pair)]
        labels: Vec<(String, String)>,
        #[command(flatten)]
        format: Format,
    },
    /// Leave hosts out of every job that does not name them, and silence their alerts
    #[command(after_help = "Example:\n  covey hosts drain web2 --reason 'new disk' --for 2h")]
    Drain {
        set: String,
        /// The reason, which `covey hosts` shows
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// End the drain after this time [default: at `hosts undrain`]
        #[arg(long = "for", value_name = "TIME", value_parser = covey_types::parse_duration)]
        length: Option<std::time::Duration>,
        #[command(flatten)]
        format: Format,
    },
    /// End the drains of hosts
    #[command(after_help = "Example:\n  covey hosts undrain web2")]
    Undrain {
        set: String,
        #[command(flatten)]
        format: Format,
    },
    /// Shut hosts out of the fleet for good, and free their names
    #[command(after_help = "Example:\n  covey hosts revoke web13")]
    Revoke(RevokeArgs),
}

#[derive(clap::Args)]
struct RevokeArgs {
    set: String,
    /// Only show which hosts
    #[arg(long)]
    dry_run: bool,
    /// Needed for more than one host
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn hosts(flags: &ClientFlags, args: HostsArgs) -> anyhow::Result<()> {
    match args.command {
        Some(HostsCommand::Revoke(args)) => revoke(&flags.client()?, args).await,
        Some(HostsCommand::Label { set, labels, format }) => {
            let request = LabelRequest { hosts: set, labels: labels.into_iter().collect() };
            let labelled = flags.client()?.label_hosts(&request).await?;
            format.print(&labelled, format_args!("labelled {}", host_count(labelled.hosts)))
        }
        Some(HostsCommand::Drain { set, reason, length, format }) => {
            let request =
                DrainRequest { hosts: set, reason, for_seconds: length.map(|it| it.as_secs_f64()) };
            let drained = flags.client()?.drain_hosts(&request).await?;
            format.print(&drained, format_args!("drained {}", host_count(drained.hosts)))
        }
        Some(HostsCommand::Undrain { set, format }) => {
            let undrained = flags.client()?.undrain_hosts(&UndrainRequest { hosts: set }).await?;
            format.print(&undrained, format_args!("undrained {}", host_count(undrained.hosts)))
        }
        None => list(flags, args).await,
    }
}

async fn revoke(client: &Client, args: RevokeArgs) -> anyhow::Result<()> {
    let describe = |revoked: &Revoked| format!("{}: {}", host_count(revoked.hosts), revoked.set);
    let mut request = RevokeRequest { hosts: args.set, dry_run: true };
    let preview = client.revoke_hosts(&request).await?;
    if args.dry_run {
        return args.format.print(&preview, format_args!("would revoke {}", describe(&preview)));
    }
    anyhow::ensure!(
        preview.hosts == 1 || args.yes,
        "this cannot be undone, so give --yes to revoke {}",
        describe(&preview)
    );
    request.dry_run = false;
    let revoked = client.revoke_hosts(&request).await?;
    args.format.print(&revoked, format_args!("revoked {}", describe(&revoked)))
}

async fn list(flags: &ClientFlags, args: HostsArgs) -> anyhow::Result<()> {
    let format = args.format;
    if let Some(set) = args.expand {
        let mut names = Vec::from_iter(expand(flags, set).await?);
        names.sort_by_cached_key(|name| natural_key(name));
        return names.iter().try_for_each(|name| format.print(&json!({ "host": name }), name));
    }
    if let Some(set) = args.fold {
        let set = fold(expand(flags, set).await?.iter().map(String::as_str));
        return format.print(&json!({ "set": set }), &set);
    }

    let mut selection = selection::from_flags(args.selection)?;
    selection.all |= selection.hosts.is_empty();
    // A selection must match a host, and a list of all hosts may be empty.
    let is_all = selection == Selection { all: true, ..Selection::default() };
    let search = HostSearch { selection: (!is_all).then_some(selection), ..HostSearch::default() };
    let mut hosts = flags.client()?.search_hosts(search).await?;
    hosts.sort_by_cached_key(|host| natural_key(&host.host));
    let capacities = || hosts.iter().filter_map(|it| Some((it.host.as_str(), it.capacity?)));
    if args.facts {
        return print_facts(&hosts, format);
    }
    if args.capacity && !format.json {
        return print_capacity("HOST", capacities());
    }
    print_states(&hosts, format)?;
    let is_in_use = |(_, it): &(_, Capacity)| {
        it.requested != Amounts::default() || it.used != Amounts::default()
    };
    if !format.json && capacities().any(|it| is_in_use(&it)) {
        output::line("")?;
        print_capacity("HOST", capacities().filter(is_in_use))?;
    }
    Ok(())
}

fn print_facts(hosts: &[HostInfo], format: Format) -> anyhow::Result<()> {
    const KEYS: [&str; 12] = [
        "HOST",
        "os",
        "distro",
        "arch",
        "kernel",
        "cpus",
        "load",
        "memory_mb",
        "memory_free_mb",
        "disk_mb",
        "disk_free_mb",
        "addresses",
    ];
    format.table(hosts, KEYS, |host| {
        let fact = |key| host.facts.get(key).map_or("-", String::as_str);
        KEYS.map(|key| if key == KEYS[0] { &host.host } else { fact(key) }.into())
    })
}

fn print_states(hosts: &[HostInfo], format: Format) -> anyhow::Result<()> {
    format.table(hosts, ["HOST", "IP", "ZONE", "STATE", "VERSION", "LABELS"], |host| {
        let or_dash = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
        let labels =
            Vec::from_iter(host.labels.iter().map(|(key, value)| format!("{key}={value}")));
        let skew = host.facts.get("clock_skew_seconds").and_then(|it| it.parse::<i64>().ok());
        let state = match skew.filter(|skew| skew.unsigned_abs() >= NOTABLE_SKEW_SECONDS) {
            _ if !host.online => "offline".into(),
            Some(skew) => format!("online, clock {skew:+}s"),
            None => "online".into(),
        };
        let drain = host.drain.as_ref().map(|drain| {
            let end = drain.until.as_ref().map(|time| format!(" until {time}")).unwrap_or_default();
            let reason =
                drain.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            format!("(drained by {}{end}{reason})", drain.by)
        });
        [
            host.host.clone(),
            or_dash(&host.ip),
            host.zone.clone(),
            if host.drained { state + ", drained" } else { state },
            or_dash(&host.version),
            Vec::from_iter(labels.into_iter().chain(drain)).join(" "),
        ]
    })
}

/// The names in a set. The fleet is asked only if the set needs that.
async fn expand(flags: &ClientFlags, set: String) -> anyhow::Result<BTreeSet<String>> {
    match set.parse::<HostSet>()?.plain_names() {
        Some(names) => Ok(names),
        None => selection::resolve(&flags.client()?, Selection::of(set)).await,
    }
}
