//! `covey push`, `covey verify` and `covey pull`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use covey_args::{
    CopyArgs, ExcludeFiles, JobFlags, PullArgs, PushArgs, PutArgs, parse_exclude_file,
};
use covey_chunking::PayloadDescriptor;
use covey_spec::{EndpointPath, JobRequest, PushRequest, STANDARD_STREAM, split_host};
use covey_transfer::Source;

use crate::common::connect::ClientFlags;
use crate::common::{read_text, selection};
use crate::exit::Exit;
use crate::job::attached::endpoint::absolute_template;
use crate::job::launch::{Attachment, Launch};

pub(crate) async fn push(flags: &ClientFlags, args: PushArgs) -> anyhow::Result<Exit> {
    let request = args.request(&read_exclude_files(args.copy.transfer.patterns.files())?);
    launch_push(flags, request, args.copy).await
}

pub(crate) async fn verify(flags: &ClientFlags, args: CopyArgs) -> anyhow::Result<Exit> {
    let request = args.verify_request(&read_exclude_files(args.transfer.patterns.files())?);
    launch_push(flags, request, args).await
}

async fn launch_push(
    flags: &ClientFlags,
    mut push: PushRequest,
    args: CopyArgs,
) -> anyhow::Result<Exit> {
    let sources = args.sources();
    ensure!(sources.iter().all(|it| !it.as_os_str().is_empty()), "a source is empty");
    ensure!(
        !selection::reads_stdin(&args.selection)
            || sources.iter().all(|it| it.as_os_str() != STANDARD_STREAM),
        "stdin is the stream, and cannot also list the hosts"
    );
    let selection = selection::from_flags(args.selection)?;
    let client = flags.client()?;
    let is_remote = |path: &String| split_host(path).0.is_some();
    let is_local = matches!(push.source_path()?, EndpointPath::Client(_))
        && !push.more_sources.iter().any(is_remote);
    let attachment = if !is_local {
        Attachment::None
    } else if sources.iter().any(|it| it.as_os_str() == STANDARD_STREAM) {
        push.shape = Some(PayloadDescriptor::stream());
        Attachment::Stream
    } else {
        for (in_request, path) in push.source.iter_mut().chain(&mut push.more_sources).zip(&sources)
        {
            *in_request = absolute(path)?.to_string_lossy().into();
        }
        attach_source(&sources, &mut push)?
    };
    // A stream cannot be read without using it up, so only the master checks its dry run.
    push.dry_run_on_hosts &= !push.is_stream();
    let request = JobRequest::new(push).with_selection(selection).with_rsync_patterns();
    Launch::new(client, request, attachment).run(flags, &args.job).await
}

/// `local` stands in for the source of `args`, if that is an image.
pub(crate) async fn put(
    flags: &ClientFlags,
    args: &PutArgs,
    local: Option<&Path>,
    job: &JobFlags,
) -> anyhow::Result<Exit> {
    ensure!(!args.source.is_empty(), "the source is empty");
    ensure!(
        args.source != STANDARD_STREAM,
        "an artifact is a file or a folder, and cannot be read from stdin"
    );
    let mut push = args.request(&read_exclude_files(args.patterns.files())?);
    push.check_artifact()?;
    let attachment = match local {
        Some(layout) => attach_source(&[layout.into()], &mut push)
            .inspect(|_| push.source = Some(format!("./{}", args.source.display())))?,
        None if matches!(push.source_path()?, EndpointPath::Client(_)) => {
            push.source = Some(absolute(args.source.as_ref())?.to_string_lossy().into());
            attach_source(&[args.source.clone().into()], &mut push)?
        }
        None => Attachment::None,
    };
    Launch::new(flags.client()?, JobRequest::new(push).with_rsync_patterns(), attachment)
        .run(flags, job)
        .await
}

pub(crate) async fn pull(flags: &ClientFlags, args: PullArgs) -> anyhow::Result<Exit> {
    let mut pull = args.request(&read_exclude_files(args.transfer.patterns.files())?);
    let attachment = match pull.sink_path()? {
        _ if pull.is_to_stdout() => Attachment::Sink,
        EndpointPath::Client(dest) => {
            pull.dest = Some(absolute_template(dest)?);
            Attachment::Sink
        }
        EndpointPath::Master(_) | EndpointPath::Artifact(_) | EndpointPath::Host { .. } => {
            Attachment::None
        }
    };
    let request = JobRequest::new(pull)
        .with_selection(selection::from_flags(args.selection)?)
        .with_rsync_patterns();
    Launch::new(flags.client()?, request, attachment).run(flags, &args.job).await
}

pub(crate) fn read_exclude_files<'a>(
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
