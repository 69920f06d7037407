//! `covey push` and `covey pull`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use covey_args::{PullArgs, PushArgs, ShowFlags};
use covey_chunking::{Kind, Manifest};
use covey_report::plain_text;
use covey_spec::{JobRequest, PathTemplate, PullRequest, PushRequest, split_host};
use covey_transfer::Source;
use indicatif::DecimalBytes;

use super::{Attachment, Launch, with_hosts};
use crate::Exit;
use crate::connect::ClientFlags;
use crate::output::Format;

pub(crate) async fn push(flags: &ClientFlags, args: PushArgs) -> anyhow::Result<Exit> {
    let is_remote = args.source.to_str().is_some_and(|source| split_host(source).0.is_some());
    let source = if is_remote { args.source.clone() } else { absolute(&args.source)? };
    let mut push = PushRequest {
        source: Some(source.to_string_lossy().into()),
        // Only the hosts know what they would delete.
        dry_run_on_hosts: args.job.dry_run && (args.push.delete || args.push.atomic),
        ..args.request()
    };
    let selection = crate::selection::from_flags(args.selection)?;
    let client = flags.client()?;
    let attachment =
        if is_remote { Attachment::None } else { attach_source(&args.source, &mut push)? };
    let request = JobRequest::new(push).with_selection(selection);
    Launch { client, request, attachment, show: ShowFlags::default() }.run(flags, &args.job).await
}

pub(crate) async fn pull(flags: &ClientFlags, args: PullArgs) -> anyhow::Result<Exit> {
    let (dest, attachment) = match split_host(&args.dest) {
        (Some(_), _) => (args.dest.clone(), Attachment::None),
        _ => (from_here(&args.dest)?, Attachment::Sink),
    };
    let pull = PullRequest { dest: Some(dest), ..args.request() };
    let request = with_hosts(JobRequest::new(pull), args.selection)?;
    Launch { client: flags.client()?, request, attachment, show: ShowFlags::default() }
        .run(flags, &args.job)
        .await
}

/// Lists a local source, and puts its shape in the request.
pub(super) fn attach_source(path: &Path, request: &mut PushRequest) -> anyhow::Result<Attachment> {
    // Each level of a deep tree takes a descriptor.
    _ = covey_base::raise_file_limit();
    let source = Source::for_push(path, &request.filter, &request.write_options()?)?;
    request.shape = Some(source.descriptor().clone());
    Ok(Attachment::Source(source.into()))
}

/// What a dry run says of a folder.
pub(super) fn list(manifest: &Manifest, format: Format) -> anyhow::Result<()> {
    for id in manifest.ids().skip(1) {
        let path = String::from_utf8_lossy(&manifest.path(id)).into_owned();
        let (kind, verb, remark) = match manifest.entry(id).kind {
            Kind::Folder { .. } => ("folder", "send", "/".into()),
            Kind::File { size_bytes } => {
                ("file", "send", format!(" ({})", DecimalBytes(size_bytes)))
            }
            Kind::Symlink { .. } => ("symlink", "send", " (a symlink)".into()),
            Kind::HardLink { .. } => ("hard_link", "send", " (a hard link)".into()),
            Kind::Skipped(_) => ("skipped", "skip", ": it is a socket, device or FIFO".into()),
        };
        let entry =
            serde_json::json!({"path": path, "kind": kind, "size_bytes": manifest.size(id)});
        format.print(&entry, format_args!("would {verb} {}{remark}", plain_text(&path)))?;
    }
    Ok(())
}

/// Makes a [`PathTemplate`] absolute.
pub(super) fn from_here(path: &str) -> anyhow::Result<String> {
    if Path::new(path).has_root() || path.is_empty() {
        return Ok(path.into());
    }
    let here = std::env::current_dir()?;
    let here = here.to_str().context("the name of the current folder is not UTF-8")?;
    Ok(format!("{}/{path}", PathTemplate::quote(here)))
}

/// Unlike `std::path::absolute`, it keeps a last `.`, which stands for a folder's contents.
fn absolute(path: &Path) -> anyhow::Result<PathBuf> {
    Ok(if path.is_absolute() { path.into() } else { std::env::current_dir()?.join(path) })
}
