//! `covey secret`: the secrets that the master keeps for a user's workloads and commands.

use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_api::{SecretRequest, SecretRestart, SecretSet};
use covey_report::plain_text;
use covey_spec::check_secret_name;

use crate::common::connect::ClientFlags;
use crate::common::output::{Format, note};
use crate::common::read_secret;
use crate::exit::Exit;
use crate::workload::follow_update;

#[derive(clap::Subcommand)]
pub(crate) enum SecretCommand {
    /// Store a secret. If its value changes, the services that use it restart in waves
    #[command(
        after_help = "Examples:\n  covey secret set DB_PASSWORD password.txt\n  vault read -field=key app | covey secret set API_KEY -"
    )]
    Set {
        /// The secret's name, which is also the name of the variable that tasks see
        name: String,
        /// The file that holds the value, or - for stdin. A final line ending is dropped
        file: PathBuf,
        /// Do not wait until the services are healthy with the new value
        #[arg(long)]
        detach: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List your secrets, and the workloads that use each. No command shows a value
    #[command(after_help = "Example:\n  covey secret list")]
    List(Format),
    /// Remove a secret that no workload uses
    #[command(after_help = "Example:\n  covey secret remove DB_PASSWORD")]
    Remove {
        name: String,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) async fn secret(flags: &ClientFlags, command: SecretCommand) -> anyhow::Result<Exit> {
    match command {
        SecretCommand::Set { name, file, detach, format } => {
            check_secret_name(&name)?;
            // The path is not quoted, since it may be a value that was given in its place.
            let path = if file == Path::new("-") { Path::new("/dev/stdin") } else { &file };
            let value = read_secret(path)
                .with_context(|| format!("cannot read the file that has {name}"))?;
            let client = flags.client()?;
            let mut set = client.set_secret(&name, &SecretRequest { value }).await?;
            for SecretRestart { workload, version, error } in
                set.restarts.iter_mut().filter(|_| !detach)
            {
                let Some(version) = *version else { continue };
                if !format.json {
                    note(format_args!("{workload}: version {version}"));
                }
                let verdict = follow_update(flags, &client, workload, version).await;
                *error = verdict.unwrap_or_else(|error| Err(error.to_string())).err();
            }
            return report(&set, detach, format);
        }
        SecretCommand::List(format) => format.table(
            &flags.client()?.secrets().await?,
            ["NAME", "VERSION", "UPDATED", "WORKLOADS"],
            |it| {
                [
                    it.name.clone(),
                    it.version.to_string(),
                    it.updated.clone(),
                    it.workloads.join(","),
                ]
            },
        )?,
        SecretCommand::Remove { name, format } => {
            check_secret_name(&name)?;
            format.print(
                &flags.client()?.remove_secret(&name).await?,
                format_args!("removed {name}"),
            )?
        }
    }
    Ok(Exit::Ok)
}

/// It is a failure if a service goes on with the old value.
fn report(set: &SecretSet, is_detached: bool, format: Format) -> anyhow::Result<Exit> {
    let mut text = format!(
        "{} {}",
        set.secret.name,
        if set.changed { "is stored" } else { "has this value already" }
    );
    let mut exit = Exit::Ok;
    for SecretRestart { workload, version, error } in &set.restarts {
        if let (Some(version), None) = (version, error) {
            let how = if is_detached { "is restarting" } else { "is healthy" };
            text += &format!("\n{workload} {how} with it, as version {version}");
        } else if let Some(error) = error {
            note(format_args!(
                "covey: {workload} has not taken the new value, which its tasks get at their next start:"
            ));
            error.lines().for_each(|line| note(plain_text(&format!("  {line}"))));
            exit = Exit::SomeNotOk;
        }
    }
    format.print(set, text).map(|()| exit)
}
