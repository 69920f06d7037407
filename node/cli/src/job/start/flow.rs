//! `covey run`: checks a flow, and sends it to the master with the files that it names.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use covey_api::Client;
use covey_args::{JobFlags, ShowFlags, parse_pair};
use covey_flow::{Flow, MAX_FLOW_BYTES, StepAction, StepRequest};
use covey_spec::{FlowRequest, JobOptions, JobRequest};

use super::exec;
use super::transfer::read_exclude_files;
use crate::common::connect::ClientFlags;
use crate::common::output::{self, Format, note};
use crate::common::selection;
use crate::exit::Exit;
use crate::job::launch::{Attachment, Launch};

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
    if check {
        let missing = flow.missing_params();
        let message = if missing.is_empty() {
            read_files(&flow, &mut request, None).await?;
            "covey: no errors".into()
        } else {
            format!("covey: no errors; to run, it needs --param for {}", missing.join(", "))
        };
        if !job.quiet {
            note(message);
        }
        return Ok(Exit::Ok);
    }
    let client = flags.client()?;
    check_params(&flow)?;
    if job.detach {
        check_needs_no_client(&flow, "be detached")?;
    }
    read_files(&flow, &mut request, Some(&client)).await?;
    let attachment = Attachment::Flow { first_run: None };
    let request = JobRequest::new(request).with_rsync_patterns();
    Launch::new(client, request, attachment).shown_as(show).run(flags, &job).await
}

impl FlowArgs {
    pub(crate) fn read(&self) -> anyhow::Result<FlowRequest> {
        let mut bytes = Vec::new();
        // More than the limit is read, since UTF-16 takes two bytes for a letter. `Flow::check` enforces the limit.
        let read = std::fs::File::open(&self.flow)
            .and_then(|it| it.take(4 * MAX_FLOW_BYTES as u64).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read the flow {}", self.flow.display()))?;
        let mut params = BTreeMap::new();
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
    let (flow, diagnostics) = Flow::check(&request);
    let name = source.file_name();
    match diagnostics.render(name, source.text()) {
        _ if format.json => diagnostics.iter().try_for_each(output::json)?,
        text if !text.is_empty() => note(text),
        _ => {}
    }
    flow.with_context(|| format!("{name} has errors, so nothing was started"))
}

pub(in crate::job) fn check_params(flow: &Flow) -> anyhow::Result<()> {
    match flow.missing_params().first() {
        Some(name) => bail!("the parameter {name} has no value; give --param {name}=VALUE"),
        None => Ok(()),
    }
}

/// `wanted` is what a flow that needs its client cannot do, like `be detached`.
pub(in crate::job) fn check_needs_no_client(flow: &Flow, wanted: &str) -> anyhow::Result<()> {
    match flow.needs_client() {
        Some(reason) => bail!("this flow cannot {wanted}: {reason}"),
        None => Ok(()),
    }
}

/// Puts the flow's host files in the request, and uploads its scripts. Without a client, scripts are only read.
pub(in crate::job) async fn read_files(
    flow: &Flow,
    request: &mut FlowRequest,
    client: Option<&Client>,
) -> anyhow::Result<()> {
    let key = |path: &Path| path.to_string_lossy().into_owned();
    for step in flow.outline() {
        let Some(StepRequest { client: needs, action, .. }) = step.job else { continue };
        let position = format!("{}:{}", request.file_name(), step.line);
        for path in &needs.hostfiles {
            let sets = selection::read_host_file(path).context(position.clone())?;
            request.hostfiles.insert(key(path), sets);
        }
        if let Some(path) = &needs.workload {
            let text = crate::common::read_text(path.as_ref())
                .with_context(|| format!("{position}: cannot read {path}"))?;
            if let Some(StepAction::Deploy { params, .. }) =
                action.filter(|_| !step.has_late_values)
                && let Err(mistakes) = covey_workload::parse_file(&text, &params)
            {
                let lines = mistakes.iter().map(|it| format!("{path}:{}: {}", it.line, it.message));
                bail!("{position}: {}", Vec::from_iter(lines).join("\n"));
            }
            request.workloads.insert(path.clone(), text);
        }
        let exclude_files = read_exclude_files(needs.exclude_files.iter().map(String::as_str));
        request.exclude_files.extend(exclude_files.context(position.clone())?);
        if let Some(path) = needs.script
            && !request.scripts.contains_key(&key(&path))
        {
            let script = exec::read_script(&path).context(position)?;
            if let Some(client) = client {
                request.scripts.insert(key(&path), client.upload_script(script.into()).await?.id);
            }
        }
    }
    Ok(())
}
