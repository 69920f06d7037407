//! `covey batch`: deploys a batch that flags describe, in place of a file.

use anyhow::{Context, ensure};
use covey_api::DeployRequest;
use covey_args::{parse_pair, warn_of_quotes};
use covey_workload::{Priority, check_label};
use toml::{Table, Value};

use super::deploy::{report, submit};
use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};
use crate::exit::Exit;
use crate::os::Signals;

/// The batch, with its results, is removed this long after it has ended.
const KEEP_FOR: &str = "7d";
const TASK: &str = "main";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("hosts").required(true).multiple(true))]
pub(crate) struct BatchArgs {
    /// The command. Its words are joined with spaces for the shell. $COVEY_INDEX is each instance's number, from 0
    #[arg(value_name = "COMMAND", required = true, last = true)]
    words: Vec<String>,
    /// The hosts that it may use: web[01-20], web*, @group, @KEY:VALUE
    #[arg(short = 'w', value_name = "SET", group = "hosts")]
    sets: Vec<String>,
    /// The hosts of a group
    #[arg(short = 'g', long = "group", value_name = "GROUP", group = "hosts")]
    groups: Vec<String>,
    /// All hosts
    #[arg(short = 'a', long, group = "hosts")]
    all: bool,
    /// Only hosts with this label or fact
    #[arg(long = "where", value_name = "KEY=VALUE")]
    filters: Vec<String>,
    /// How many instances to run [default: 1]
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// The CPUs that each instance reserves [default: none; a host then runs ten instances for each CPU]
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// The memory that each instance reserves, which is also its limit
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Units of a resource that hosts offer, like gpu=1
    #[arg(long, value_name = "NAME=N", value_parser = parse_pair)]
    resource: Vec<(String, String)>,
    /// Unpack this artifact into each instance's folder
    #[arg(long, value_name = "REF")]
    artifact: Option<String>,
    /// Run in this artifact or image, in place of the host's system folders
    #[arg(long, value_name = "REF")]
    root: Option<String>,
    /// Mount a folder of the host in the sandbox; add :ro to make it read-only
    #[arg(long, value_name = "HOST_PATH:PATH")]
    volume: Vec<String>,
    /// Set a variable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// Set a variable from your stored secret of that name
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// monitoring, production, batch or best-effort [default: batch]
    #[arg(long, value_name = "P")]
    priority: Option<Priority>,
    /// Run within this reservation, and in its band
    #[arg(long, value_name = "NAME", conflicts_with = "priority")]
    inside: Option<String>,
    /// With none, the command can do all that its user can [default: sandbox]
    #[arg(long, value_parser = ["sandbox", "none"])]
    isolation: Option<String>,
    /// How many times an index that fails is run again [default: 3]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// The time from TERM to KILL when an instance is preempted or stopped [default: 10s]
    #[arg(long, value_name = "TIME")]
    stop_within: Option<String>,
    /// Run as this OS user [default: as for exec]
    #[arg(short = 'l', long, value_name = "USER")]
    user: Option<String>,
    /// The batch's name, which no other workload may have [default: batch- and eight digits]
    #[arg(long, value_parser = check_label)]
    name: Option<String>,
    /// Run the command even if a rule for dangerous commands blocks it
    #[arg(long)]
    allow_dangerous: bool,
    /// Print the batch's name, and leave it running
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn batch(flags: &ClientFlags, args: BatchArgs) -> anyhow::Result<Exit> {
    if let Some(warning) = warn_of_quotes(&args.words) {
        note(format_args!("covey: warning: {warning}"));
    }
    let (client, format) = (flags.client()?, args.format);
    let name = args
        .name
        .clone()
        .unwrap_or_else(|| format!("batch-{:08x}", covey_base::random_u64() as u32));
    let file = args.to_file(&name)?;
    let is_taken = args.name.is_some() && client.workload(&name).await.is_ok();
    ensure!(
        !is_taken,
        "there is already a workload named {name}; `covey workload remove {name}` frees the name"
    );
    let request =
        DeployRequest { file, allow_dangerous: args.allow_dangerous, ..DeployRequest::default() };
    let Some(deployed) =
        submit(&client, request, args.detach, format).await.map_err(without_lines)?
    else {
        return Ok(Exit::Ok);
    };
    if args.detach {
        deployed.warnings.iter().for_each(|warning| note(format_args!("covey: {warning}")));
        return format.print(&deployed, &name).map(|()| Exit::Ok);
    }
    let mut signals = Signals::catch()?;
    tokio::select! {
        exit = report(flags, &client, &deployed, true, format) => exit,
        _ = signals.next() => {
            client.stop_workload(&name).await.with_context(|| format!("{name} goes on"))?;
            note(format_args!("covey: {name} is being stopped"));
            Ok(Exit::Interrupted)
        }
    }
}

impl BatchArgs {
    fn to_file(&self, name: &str) -> anyhow::Result<String> {
        let list = |items: &[String]| (!items.is_empty()).then(|| Value::from(items.to_vec()));
        let pairs = |pairs: &[(String, String)]| {
            Some(Value::from(Table::from_iter(
                pairs.iter().map(|(key, value)| (key.clone(), value.as_str().into())),
            )))
        };
        let text = |value: &Option<String>| value.as_deref().map(Value::from);
        let task = table([
            ("command", Some(self.words.join(" ").into())),
            ("cpus", text(&self.cpus)),
            ("memory", text(&self.memory)),
            ("resources", pairs(&self.resource)),
            ("artifact", text(&self.artifact)),
            ("root", text(&self.root)),
            ("volumes", list(&self.volume)),
            ("env", pairs(&self.env)),
            ("secrets", list(&self.secret)),
            ("isolation", text(&self.isolation)),
            ("stop_within", text(&self.stop_within)),
        ]);
        let groups = self.groups.iter().map(|group| format!("@{group}"));
        let sets = Vec::from_iter(
            self.sets.iter().cloned().chain(groups).chain(self.all.then(|| "*".into())),
        );
        // An operator in a later set would also act on the earlier ones.
        ensure!(
            !sets[1..].iter().any(|set| set.contains(['!', '&', '^'])),
            "a set with !, & or ^ must be the first -w"
        );
        let file = table([
            ("name", Some(name.into())),
            ("kind", Some("batch".into())),
            ("hosts", Some(sets.join(",").into())),
            ("where", list(&self.filters)),
            ("count", self.count.map(Value::from)),
            ("priority", self.priority.map(|it| it.to_string().into())),
            ("inside", text(&self.inside)),
            ("retries", self.retries.map(Value::from)),
            ("user", text(&self.user)),
            ("keep_for", Some(KEEP_FOR.into())),
            ("task", Some(table([(TASK, Some(task.into()))]).into())),
        ]);
        Ok(toml::to_string(&file)?)
    }
}

fn table<const N: usize>(fields: [(&str, Option<Value>); N]) -> Table {
    fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

/// The user has written no file, so an error names the key alone.
fn without_lines(error: anyhow::Error) -> anyhow::Error {
    let text = error.to_string();
    let key_and_cause = |line: &str| {
        let rest = line
            .strip_prefix("the file:")
            .and_then(|it| it.split_once(": "))
            .map_or(line, |it| it.1);
        rest.trim_start_matches(&format!("task.{TASK}.")).to_owned()
    };
    let plain = Vec::from_iter(text.lines().map(key_and_cause)).join("\n");
    if plain == text { error } else { anyhow::anyhow!(plain) }
}
