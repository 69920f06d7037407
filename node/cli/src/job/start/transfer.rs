//! `covey push` and `covey pull`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_args::{ExcludeFiles, PullArgs, PushArgs, parse_exclude_file};
use covey_spec::{JobRequest, PullRequest, PushRequest, split_host};
use covey_transfer::Source;

use crate::common::connect::ClientFlags;
use crate::common::{read_text, selection};
use crate::exit::Exit;
use crate::job::attached::endpoint::absolute_template;
use crate::job::launch::{Attachment, Launch};

pub(crate) async fn push(flags: &ClientFlags, args: PushArgs) -> anyhow::Result<Exit> {
    let sources = args.sources();
    ensure!(args.dest().to_str().is_some(), "DEST is not UTF-8: {}", args.dest().display());
    ensure!(sources.iter().all(|it| !it.as_os_str().is_empty()), "a source is empty");
    let is_remote = |path: &Path| path.to_str().is_some_and(|path| split_host(path).0.is_some());
    let in_request = |path: &PathBuf| {
        let path = if is_remote(path) { path.clone() } else { absolute(path)? };
        anyhow::Ok(path.to_string_lossy().into_owned())
    };
    let exclude_files = read_exclude_files(args.transfer.patterns.files())?;
    let mut push = PushRequest {
        source: Some(in_request(&sources[0])?),
        more_sources: sources[1..].iter().map(in_request).collect::<Result<_, _>>()?,
        // Only the hosts know what they would delete.
        dry_run_on_hosts: args.job.dry_run && (args.push.delete || args.push.atomic),
        ..args.request(&exclude_files)
    };
    let selection = selection::from_flags(args.selection)?;
    let client = flags.client()?;
    let attachment = if sources.iter().any(|it| is_remote(it)) {
        Attachment::None
    } else {
        attach_source(&sources, &mut push)?
    };
    let request = JobRequest::new(push).with_selection(selection).with_rsync_patterns();
    Launch::new(client, request, attachment).run(flags, &args.job).await
}

pub(crate) async fn pull(flags: &ClientFlags, args: PullArgs) -> anyhow::Result<Exit> {
    let (dest, attachment) = match split_host(args.dest()) {
        (Some(_), _) => (args.dest().into(), Attachment::None),
        _ => (absolute_template(args.dest())?, Attachment::Sink),
    };
    let exclude_files = read_exclude_files(args.transfer.patterns.files())?;
    let pull = PullRequest { dest: Some(dest), ..args.request(&exclude_files) };
    let request = JobRequest::new(pull)
        .with_selection(selection::from_flags(args.selection)?)
        .with_rsync_patterns();
    Launch::new(flags.client()?, request, attachment).run(flags, &args.job).await
}

pub(super) fn read_exclude_files<'a>(
    paths: impl Iterator<Item = &'a str>,
) -> anyhow::Result<ExcludeFiles> {
    let read = |path: &str| {
        let rules = read_text(path.as_ref()).and_then(|text| Ok(parse_exclude_file(&text)?));
        Ok((path.into(), rules.with_context(|| format!("cannot use the patterns in {path}"))?))
    };
    paths.map(read).collect()
}

/// Lists local sources, and puts their shape in the request.
pub(super) fn attach_source(
    paths: &[PathBuf],
    request: &mut PushRequest,
) -> anyhow::Result<Attachment> {
    // Each level of a deep tree takes a file descriptor.
    _ = covey_base::raise_file_limit();
    let source = Source::for_push(
        paths,
        &request.filter,
        request.read_options(),
        &request.write_options()?,
    )?;
    request.shape = Some(source.descriptor().clone());
    Ok(Attachment::Source(source.into()))
}

/// Unlike `std::path::absolute`, this keeps a last `.`, which stands for a folder's contents.
fn absolute(path: &Path) -> anyhow::Result<PathBuf> {
    Ok(if path.is_absolute() { path.into() } else { std::env::current_dir()?.join(path) })
}
