//! `covey run`: checks a flow, and sends it to the master with the files that it names.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_api::{Client, PlannedStep};
use covey_args::{JobFlags, ShowFlags, parse_pair};
use covey_flow::{Flow, MAX_FLOW_BYTES};
use covey_spec::{FlowRequest, JobOptions, JobRequest};

use super::{Attachment, Launch, exec};
use crate::connect::ClientFlags;
use crate::output::{self, Format, note};
use crate::{Exit, selection};

#[derive(clap::Args)]
pub(crate) struct FlowArgs {
    /// The flow's file
    flow: PathBuf,
    /// Give a parameter its value
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    param: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    flow: FlowArgs,
    /// Only look for errors. It needs no master, and no values for parameters
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    show: ShowFlags,
    #[command(flatten)]
    job: JobFlags,
}

pub(crate) async fn run(flags: &ClientFlags, args: RunArgs) -> anyhow::Result<Exit> {
    let RunArgs { flow, check, show, job } = args;
    ensure!(
        !show.largest_code,
        "a flow's exit code says whether it reached its end, so it takes no -S"
    );
    let mut request = flow.read()?;
    let flow = compile(
        &request,
        &job.options_over(JobOptions::default()),
        Format { json: job.json && check },
    )?;
    match flow.missing_params() {
        missing if check && !missing.is_empty() => {
            (!job.quiet).then(|| {
                note(format_args!(
                    "covey: no errors; to run, it needs --param for {}",
                    missing.join(", ")
                ))
            });
            return Ok(Exit::Ok);
        }
        _ if check => {
            read_files(&flow, &mut request, None).await?;
            (!job.quiet).then(|| note("covey: no errors"));
            return Ok(Exit::Ok);
        }
        _ => {}
    }
    let client = flags.client()?;
    attach_files(&client, &flow, &mut request, job.detach.then_some("be detached")).await?;
    let request = JobRequest::new(request);
    Launch { client, request, attachment: Attachment::Flow(None), show }.run(flags, &job).await
}

impl FlowArgs {
    pub(crate) fn read(&self) -> anyhow::Result<FlowRequest> {
        let (mut bytes, mut params) = (Vec::new(), BTreeMap::new());
        // UTF-16 takes two bytes for a letter. The check names the limit.
        let read = std::fs::File::open(&self.flow)
            .and_then(|it| it.take(4 * MAX_FLOW_BYTES as u64).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read the flow {}", self.flow.display()))?;
        for (name, value) in &self.param {
            ensure!(
                params.insert(name.clone(), value.clone()).is_none(),
                "--param {name} is given twice"
            );
        }
        Ok(FlowRequest {
            text: Some(encoding_rs::UTF_8.decode(&bytes).0.into()),
            name: Some(self.flow.to_string_lossy().into()),
            params,
            ..FlowRequest::default()
        })
    }
}

/// Checks a flow, and prints all that is wrong with it.
pub(crate) fn compile(
    source: &FlowRequest,
    options: &JobOptions,
    format: Format,
) -> anyhow::Result<Flow> {
    let request = JobRequest { options: options.clone(), ..JobRequest::new(source.clone()) };
    let (flow, findings) = Flow::check(&request);
    let name = source.file_name();
    match findings.render(name, source.text()) {
        _ if format.json => findings.iter().try_for_each(output::json)?,
        text if !text.is_empty() => note(text),
        _ => {}
    }
    flow.with_context(|| format!("{name} has errors, so nothing was started"))
}

/// `unattended` is what a flow that needs its client then cannot do.
pub(crate) async fn attach_files(
    client: &Client,
    flow: &Flow,
    request: &mut FlowRequest,
    unattended: Option<&str>,
) -> anyhow::Result<()> {
    if let Some(name) = flow.missing_params().first() {
        bail!("the parameter {name} has no value; give --param {name}=VALUE");
    }
    if let Some((what, why)) = unattended.zip(flow.needs_client()) {
        bail!("this flow cannot {what}: {why}");
    }
    read_files(flow, request, Some(client)).await
}

/// Without a client, scripts are only read.
async fn read_files(
    flow: &Flow,
    request: &mut FlowRequest,
    client: Option<&Client>,
) -> anyhow::Result<()> {
    let key = |path: &Path| path.to_string_lossy().into_owned();
    for (line, order) in flow.outline().into_iter().filter_map(|it| Some((it.line, it.job?))) {
        let place = || format!("{}:{line}", request.name.as_deref().unwrap_or_default());
        for path in &order.client.hostfiles {
            request
                .hostfiles
                .insert(key(path), selection::read_host_file(path).with_context(place)?);
        }
        if let Some(path) =
            order.client.script.filter(|path| !request.scripts.contains_key(&key(path)))
        {
            let script = exec::read_script(&path).with_context(place)?;
            if let Some(client) = client {
                request.scripts.insert(key(&path), exec::upload(client, script).await?);
            }
        }
    }
    Ok(())
}

/// What a dry run says of a flow.
pub(super) fn print_plan(steps: &[PlannedStep], format: Format) -> anyhow::Result<()> {
    for planned @ PlannedStep { step, line, depth, text, set, hosts_come_later } in steps {
        let label = if step.starts_with(|c: char| c.is_ascii_digit()) || text.starts_with("else") {
            String::new()
        } else {
            format!("{step}: ")
        };
        let hosts = match set {
            Some(set) => format!("  -> {set}"),
            None if *hosts_come_later => "  -> hosts that are known when it runs".into(),
            None => String::new(),
        };
        let (indent, text) =
            ("  ".repeat(*depth as usize), if text.is_empty() { "{ … }" } else { text });
        format.print(planned, format_args!("{line:>4}  {indent}{label}{text}{hosts}"))?;
    }
    Ok(())
}
