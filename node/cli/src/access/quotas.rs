//! `covey quota`: how much each user's workloads may ask for.

use covey_api::{QuotaInfo, QuotaRequest};
use covey_types::{format_size, parse_size};
use covey_workload::Priority;

use crate::common::connect::ClientFlags;
use crate::common::name_parser;
use crate::common::output::Format;

#[derive(clap::Subcommand)]
pub(crate) enum QuotaCommand {
    /// Give a user a quota in one band. A resource that you leave out keeps its earlier limit, if it had one
    #[command(
        after_help = "Example:\n  covey quota set ann --priority production --cpus 16 --memory 64GB"
    )]
    Set {
        #[command(flatten)]
        account: Account,
        /// The CPUs that all their instances in the band may ask for together
        #[arg(long, value_name = "N", value_parser = parse_cpus)]
        cpus: Option<f64>,
        /// The memory that all their instances in the band may ask for together
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        memory: Option<u64>,
    },
    /// List quotas, and how much of each has been asked for
    #[command(after_help = "Example:\n  covey quota list")]
    List(Format),
    /// Remove a quota. Instances that are running keep running
    #[command(after_help = "Example:\n  covey quota remove ann --priority production")]
    Remove(Account),
}

#[derive(clap::Args)]
pub(crate) struct Account {
    #[arg(value_parser = name_parser("user name"))]
    user: String,
    /// The band: monitoring, production or batch
    #[arg(long, value_name = "P")]
    priority: Priority,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn quota(flags: &ClientFlags, command: QuotaCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    match command {
        QuotaCommand::Set { account: Account { user, priority, format }, cpus, memory } => {
            let old = client
                .quotas()
                .await?
                .into_iter()
                .find(|it| it.user.eq_ignore_ascii_case(&user) && it.priority == priority);
            let (cpus, memory_bytes) = (
                cpus.or(old.as_ref().and_then(|it| it.cpus)),
                memory.or(old.and_then(|it| it.memory_bytes)),
            );
            print(
                &[client.set_quota(&QuotaRequest { user, priority, cpus, memory_bytes }).await?],
                format,
            )
        }
        QuotaCommand::List(format) => print(&client.quotas().await?, format),
        QuotaCommand::Remove(Account { user, priority, format }) => {
            let removed = client.remove_quota(&user, &priority.to_string()).await?;
            format.print(&removed, format_args!("removed {user}'s quota for {priority}"))
        }
    }
}

fn print(quotas: &[QuotaInfo], format: Format) -> anyhow::Result<()> {
    format.table(quotas, ["USER", "PRIORITY", "CPUS", "MEMORY"], |it| {
        let out_of = |requested: String, most: Option<String>| {
            format!("{requested} of {}", most.as_deref().unwrap_or("any"))
        };
        [
            it.user.clone(),
            it.priority.to_string(),
            out_of(it.requested.cpus.to_string(), it.cpus.map(|cpus| cpus.to_string())),
            out_of(format_size(it.requested.memory_bytes), it.memory_bytes.map(format_size)),
        ]
    })
}

fn parse_cpus(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|cpus: &f64| cpus.is_finite() && *cpus >= 0.0)
        .ok_or("write a number of CPUs, like 16 or 0.5")
}
