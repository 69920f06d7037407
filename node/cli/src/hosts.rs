//! `covey hosts` and `covey group`.

use std::collections::BTreeSet;

use covey_api::{
    Affected, Client, Group, HostInfo, HostSearch, LabelRequest, Page, RevokeRequest, Revoked,
};
use covey_args::{SelectionFlags, parse_pair};
use covey_hosts::{HostSet, Selection, fold, natural_key};
use serde_json::json;

use crate::connect::ClientFlags;
use crate::output::{Format, host_count};
use crate::selection;

/// Less may be a busy relay. A host that is 300 s ahead refuses every job.
const NOTABLE_SKEW_SECONDS: u64 = 30;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct HostsArgs {
    #[command(subcommand)]
    command: Option<HostsCommand>,
    /// Print a set's hosts, a name a line. Plain names need no fleet
    #[arg(long, value_name = "SET", conflicts_with_all = ["fold", "SelectionFlags"])]
    expand: Option<String>,
    /// Print a set in its shortest form. Plain names need no fleet
    #[arg(long, value_name = "SET", conflicts_with = "SelectionFlags")]
    fold: Option<String>,
    /// List what each host says of itself, under the keys that --where takes
    #[arg(long, conflicts_with_all = ["expand", "fold"])]
    facts: bool,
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
    /// Shut hosts out of the fleet for good, and free their names
    #[command(after_help = "Example:\n  covey hosts revoke web13")]
    Revoke {
        set: String,
        /// Only show which hosts
        #[arg(long)]
        dry_run: bool,
        /// Needed for more than one host
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Subcommand)]
pub(crate) enum GroupCommand {
    /// Define @NAME. The set is kept as written, so it follows the fleet
    #[command(after_help = "Example:\n  covey group set web 'web*!web13'")]
    Set {
        name: String,
        set: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the groups
    #[command(after_help = "Example:\n  covey group list")]
    List(Format),
    /// Forget a group
    #[command(after_help = "Example:\n  covey group remove web")]
    Remove {
        name: String,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn hosts(flags: &ClientFlags, args: HostsArgs) -> anyhow::Result<()> {
    let format = args.format;
    if let Some(HostsCommand::Revoke { set, dry_run, yes, format }) = args.command {
        let client = flags.client()?;
        let ask = async |dry_run| {
            client
                .post::<Revoked>("/v1/hosts/revoke", &RevokeRequest { hosts: set.clone(), dry_run })
                .await
        };
        let plan = ask(true).await?;
        let what = |it: &Revoked| format!("{}: {}", host_count(it.hosts), it.set);
        if dry_run {
            return format.print(&plan, format_args!("would revoke {}", what(&plan)));
        }
        anyhow::ensure!(
            plan.hosts == 1 || yes,
            "this cannot be undone, so give --yes to revoke {}",
            what(&plan)
        );
        let revoked = ask(false).await?;
        return format.print(&revoked, format_args!("revoked {}", what(&revoked)));
    }
    if let Some(HostsCommand::Label { set, labels, format }) = args.command {
        let request = LabelRequest { hosts: set, labels: labels.into_iter().collect() };
        let labelled: Affected = flags.client()?.post("/v1/hosts/labels", &request).await?;
        return format.print(&labelled, format_args!("labelled {}", host_count(labelled.hosts)));
    }
    if let Some(set) = args.expand {
        let mut names = names(flags, set).await?;
        names.sort_by_cached_key(|name| natural_key(name));
        return names.iter().try_for_each(|name| format.print(&json!({ "host": name }), name));
    }
    if let Some(set) = args.fold {
        let set = fold(names(flags, set).await?.iter().map(String::as_str));
        return format.print(&json!({ "set": set }), &set);
    }

    let mut selection = selection::from_flags(args.selection)?;
    let chosen = selection != Selection::default()
        && selection != Selection { all: true, ..Selection::default() };
    selection.all |= selection.hosts.is_empty();
    let mut hosts = search(&flags.client()?, chosen.then_some(selection)).await?;
    hosts.sort_by_cached_key(|host| natural_key(&host.host));
    if args.facts {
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
        return format.table(&hosts, KEYS, |host| {
            let fact = |key| host.facts.get(key).map_or("-", String::as_str);
            KEYS.map(|key| if key == KEYS[0] { &host.host } else { fact(key) }.into())
        });
    }
    format.table(&hosts, ["HOST", "IP", "ZONE", "STATE", "VERSION", "LABELS"], |host| {
        let or_dash = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
        let labels =
            Vec::from_iter(host.labels.iter().map(|(key, value)| format!("{key}={value}")));
        let skew = host.facts.get("clock_skew_seconds").and_then(|it| it.parse::<i64>().ok());
        let state = match skew.filter(|skew| skew.unsigned_abs() >= NOTABLE_SKEW_SECONDS) {
            _ if !host.online => "offline".into(),
            Some(skew) => format!("online, clock {skew:+}s"),
            None => "online".into(),
        };
        [
            host.host.clone(),
            or_dash(&host.ip),
            host.zone.clone(),
            state,
            or_dash(&host.version),
            labels.join(" "),
        ]
    })
}

pub(crate) async fn group(flags: &ClientFlags, command: GroupCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    match command {
        GroupCommand::Set { name, set, format } => {
            let group = Group { name, hosts: set };
            let members: Affected = client.post("/v1/groups", &group).await?;
            format
                .print(&members, format_args!("@{} has {}", group.name, host_count(members.hosts)))
        }
        GroupCommand::List(format) => {
            let groups: Vec<Group> = client.list("/v1/groups").await?;
            format
                .table(&groups, ["GROUP", "SET"], |group| [group.name.clone(), group.hosts.clone()])
        }
        GroupCommand::Remove { name, format } => {
            covey_hosts::check_name("group name", &name).map_err(anyhow::Error::msg)?;
            let group: Group = client.delete(&format!("/v1/groups/{name}")).await?;
            format.print(&group, format_args!("removed @{name}, which was {}", group.hosts))
        }
    }
}

async fn names(flags: &ClientFlags, set: String) -> anyhow::Result<Vec<String>> {
    if let Some(names) = set.parse::<HostSet>()?.plain_names() {
        return Ok(names.into_iter().collect());
    }
    let selection = Selection::of(set);
    Ok(names_of(&flags.client()?, selection).await?.into_iter().collect())
}

pub(crate) async fn names_of(
    client: &Client,
    selection: Selection,
) -> anyhow::Result<BTreeSet<String>> {
    Ok(search(client, Some(selection)).await?.into_iter().map(|host| host.host).collect())
}

pub(crate) async fn search(
    client: &Client,
    selection: Option<Selection>,
) -> anyhow::Result<Vec<HostInfo>> {
    let (mut search, mut hosts) = (HostSearch { selection, ..HostSearch::default() }, Vec::new());
    loop {
        let page: Page<HostInfo> = client.post("/v1/hosts/search", &search).await?;
        hosts.extend(page.items);
        search.after = page.next;
        if search.after.is_none() {
            return Ok(hosts);
        }
    }
}
