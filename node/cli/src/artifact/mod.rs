//! `covey artifact` and `covey sync`.

mod credentials;
mod get;
mod image;
mod registry;
mod sync;

use std::path::PathBuf;

use anyhow::ensure;
use covey_api::{ArtifactInfo, KeeperInfo, KeepersRequest, Sharing};
use covey_args::{JobFlags, PutArgs, TagArgs};
use covey_report::plain_text;
use covey_spec::ArtifactReference;
use covey_types::format_size;

pub(crate) use self::sync::{SyncCommand, sync};
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format};
use crate::common::prompt::Interrupted;
use crate::exit::Exit;
use crate::job::start;
use crate::os::Signals;

const LAYOUT_FOLDER: &str = "layout";

#[derive(clap::Subcommand)]
pub(crate) enum ArtifactCommand {
    /// Publish a version. It returns once the keepers have it on their disks
    #[command(
        after_help = "Examples:\n  covey artifact put app:1.4 build/\n  covey artifact put library/nginx:1.27 docker://nginx:1.27 --platform linux/amd64"
    )]
    Put(PutCommand),
    /// Move a tag to a version, which makes the syncs of that tag roll it out
    #[command(after_help = "Example:\n  covey artifact tag app:1.4 prod")]
    Tag {
        #[command(flatten)]
        args: TagArgs,
        #[command(flatten)]
        format: Format,
    },
    /// Say who else may use a name, or with no flag show that
    #[command(after_help = "Example:\n  covey artifact share app --users alice,bob --hosts @web")]
    Share {
        name: String,
        /// The users who may read and push it, replacing the earlier list. '' clears it
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        users: Option<Vec<String>>,
        /// The hosts whose registries may serve it, replacing the earlier list. '' clears it
        #[arg(long, value_name = "SET")]
        hosts: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List versions, of one name or of all
    #[command(after_help = "Example:\n  covey artifact list app")]
    List {
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show a version: its hash, its size and who keeps it
    #[command(after_help = "Example:\n  covey artifact show app:prod --json")]
    Show(OneArtifact),
    /// Remove a tag, a version, or a name with all its versions, unless something uses it
    #[command(after_help = "Example:\n  covey artifact remove app:1.2")]
    Remove(OneArtifact),
    /// Download a version, as a push would write it
    #[command(after_help = "Example:\n  covey artifact get app:prod ./app")]
    Get {
        #[command(flatten)]
        artifact: OneArtifact,
        /// A folder, or one file's name
        dest: PathBuf,
    },
    /// Make hosts the keepers of all artifacts, or with no set list the keepers
    #[command(
        after_help = "Examples:\n  covey artifact keepers 'store[1-3]'\n  covey artifact keepers --masters"
    )]
    Keepers {
        set: Option<String>,
        /// Make the masters the keepers again
        #[arg(long, conflicts_with = "set")]
        masters: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub(crate) struct PutCommand {
    #[command(flatten)]
    args: PutArgs,
    /// Of an image for several platforms, take only this one, like linux/amd64. It can be repeated [default: all]
    #[arg(long, value_name = "OS/ARCH")]
    platform: Vec<String>,
    /// Print the job's id and leave it running. The source must be on a host
    #[arg(long)]
    detach: bool,
    /// Say nothing unless it fails
    #[arg(long)]
    quiet: bool,
    /// Print the job's events as JSON, one a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct OneArtifact {
    /// NAME:VERSION or NAME:TAG
    #[arg(value_name = "REF")]
    reference: String,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn artifact(
    flags: &ClientFlags,
    command: ArtifactCommand,
) -> anyhow::Result<Exit> {
    let client = flags.client()?;
    match command {
        ArtifactCommand::Put(command) => return put(flags, command).await,
        ArtifactCommand::Get { artifact, dest } => {
            return get::get(&client, checked(&artifact.reference)?, &dest, artifact.format).await;
        }
        ArtifactCommand::Tag { args: TagArgs { reference, tag, from }, format } => {
            let info = client
                .tag_artifact(
                    checked(&reference)?,
                    &covey_api::TagRequest { tag: tag.clone(), from },
                )
                .await?;
            format
                .print(&info, format_args!("{0}:{tag} is now {0}:{1}", info.name, info.version))?;
        }
        ArtifactCommand::Share { name, users, hosts, format } => {
            ensure!(
                name.parse::<ArtifactReference>()?.label.is_none(),
                "a share is for all versions, so give only the name"
            );
            let users = users.map(|users| users.into_iter().filter(|it| !it.is_empty()).collect());
            let sharing = match (Sharing { users, hosts }) {
                Sharing { users: None, hosts: None } => client.sharing(&name).await?,
                change => client.share_artifact(&name, &change).await?,
            };
            let [users, hosts] =
                [sharing.users.as_ref().map(|it| it.join(", ")), sharing.hosts.clone()]
                    .map(or_none);
            format
                .print(&sharing, format_args!("users: {users}\nhosts: {}", plain_text(&hosts)))?;
        }
        ArtifactCommand::List { name, format } => {
            list(&client.artifacts(name.as_deref().map(checked).transpose()?).await?, format)?
        }
        ArtifactCommand::Show(one) => {
            show(&client.artifact(checked(&one.reference)?).await?, one.format)?
        }
        ArtifactCommand::Remove(OneArtifact { reference, format }) => {
            let removed = client.remove_artifact(checked(&reference)?).await?;
            if removed.is_empty() && !format.json {
                output::line(format_args!(
                    "removed {}{reference}",
                    if reference.contains(':') { "the tag " } else { "" }
                ))?;
            }
            removed.iter().try_for_each(|it| {
                format.print(it, format_args!("removed {}:{}", it.name, it.version))
            })?;
        }
        ArtifactCommand::Keepers { set: None, masters: false, format } => {
            list_keepers(&client.keepers().await?, format)?
        }
        ArtifactCommand::Keepers { set, format, .. } => {
            list_keepers(&client.set_keepers(&KeepersRequest { hosts: set }).await?, format)?
        }
    }
    Ok(Exit::Ok)
}

async fn put(
    flags: &ClientFlags,
    PutCommand { args, platform, detach, quiet, json }: PutCommand,
) -> anyhow::Result<Exit> {
    ArtifactReference::split(&args.reference)?;
    let layout = match args.source.to_str().filter(|it| image::is_image(it)) {
        Some(source) => {
            let (source, folder, mut signals) =
                (source.to_owned(), private_folder()?, Signals::catch()?);
            let path = folder.path().join(LAYOUT_FOLDER);
            tokio::select! {
                copied = tokio::task::spawn_blocking(move || image::copy(&source, &platform, &path)) => copied??,
                _ = signals.next() => return Err(Interrupted.into()),
            }
            Some(folder)
        }
        None if platform.is_empty() => None,
        None => anyhow::bail!("--platform is for a source like oci:DIR or docker://IMAGE"),
    };
    let job = JobFlags { detach, quiet, json, ..JobFlags::default() };
    let exit = start::put(
        flags,
        &args,
        layout.as_ref().map(|it| it.path().join(LAYOUT_FOLDER)).as_deref(),
        &job,
    )
    .await?;
    if exit == Exit::Ok
        && !(detach || quiet || json)
        && let Ok(info) = flags.client()?.artifact(&args.reference).await
    {
        output::line(format_args!(
            "{}:{} is kept by {}",
            info.name,
            info.version,
            info.keepers.join(", ")
        ))?;
    }
    Ok(exit)
}

/// An image may be private.
fn private_folder() -> anyhow::Result<tempfile::TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    Ok(builder.prefix("covey-image-").tempdir()?)
}

/// A reference goes into a path of the API, where an empty one would mean another route.
fn checked(reference: &str) -> anyhow::Result<&str> {
    Ok(reference
        .parse::<ArtifactReference>()
        .map(|_| reference.trim_start_matches(covey_spec::ARTIFACT_SCHEME))?)
}

fn or_none(text: Option<String>) -> String {
    text.filter(|it| !it.is_empty()).unwrap_or("none".into())
}

fn list(versions: &[ArtifactInfo], format: Format) -> anyhow::Result<()> {
    format.table(
        versions,
        ["NAME", "VERSION", "SIZE", "COPIES", "OWNER", "CREATED", "TAGS"],
        |it| {
            let ArtifactInfo {
                name,
                version,
                size_bytes,
                copies,
                copies_wanted,
                owner,
                created,
                tags,
                ..
            } = it.clone();
            [
                name,
                version,
                format_size(size_bytes),
                format!("{copies}/{copies_wanted}"),
                owner,
                created,
                tags.join(","),
            ]
        },
    )
}

fn show(info: &ArtifactInfo, format: Format) -> anyhow::Result<()> {
    let ArtifactInfo { name, version, owner, created, blake3, copies, copies_wanted, .. } = info;
    let kind = match (&info.image_digest, info.is_folder) {
        (Some(digest), _) => format!("the container image {digest}"),
        (None, true) => "a folder".into(),
        (None, false) => "a file".into(),
    };
    let [tags, keepers] = [&info.tags, &info.keepers].map(|names| or_none(Some(names.join(", "))));
    let size = format_size(info.size_bytes);
    format.print(info, format_args!(
        "{name}:{version} is {kind}, of {size}\ntags:    {tags}\nowner:   {owner}\ncreated: {created}\nblake3:  {blake3}\ncopies:  {copies} of {copies_wanted}, on {keepers}"
    ))
}

fn list_keepers(keepers: &[KeeperInfo], format: Format) -> anyhow::Result<()> {
    format.table(keepers, ["NAME", "KIND", "STATE", "ARTIFACTS"], |it| {
        let (kind, state) = (
            if it.is_master { "master" } else { "host" },
            if it.online { "online" } else { "offline" },
        );
        [it.name.clone(), kind.into(), state.into(), it.artifacts.to_string()]
    })
}
