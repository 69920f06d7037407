//! `covey group`: names for sets of hosts.

use covey_api::Group;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, host_count};

#[derive(clap::Subcommand)]
pub(crate) enum GroupCommand {
    /// Define @NAME. The set is stored as written, so hosts that match it later join the group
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

pub(crate) async fn group(flags: &ClientFlags, command: GroupCommand) -> anyhow::Result<()> {
    let client = flags.client()?;
    match command {
        GroupCommand::Set { name, set, format } => {
            let group = Group { name, hosts: set };
            let members = client.set_group(&group).await?;
            let text = format!("@{} has {}", group.name, host_count(members.hosts));
            format.print(&members, text)
        }
        GroupCommand::List(format) => {
            let cells = |group: &Group| [group.name.clone(), group.hosts.clone()];
            format.table(&client.groups().await?, ["GROUP", "SET"], cells)
        }
        GroupCommand::Remove { name, format } => {
            covey_hosts::check_name("group name", &name)?;
            let group = client.remove_group(&name).await?;
            format.print(&group, format_args!("removed @{name}, which was {}", group.hosts))
        }
    }
}
