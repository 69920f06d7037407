//! Serves the steps of a flow that need this client: its files, and its secrets. What a step may read or
//! write here follows from the client's own copy of the flow, whatever the master says.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use covey_api::{Client, EventsRequest};
use covey_flow::{Flow, StepRequest};
use covey_report::{Event, Step, Tag, Tagged};
use covey_spec::{JobRequest, JobSecrets, PathTemplate, PathVariables};
use covey_types::JobId;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::endpoint::{ClientEndpoint, absolute_template};
use super::follow::ResumableEvents;
use super::{RETRY_EVERY, secrets};
use crate::common::output::note;
use crate::view::StepStyle;

pub(in crate::job) struct StepServer {
    client: Arc<Client>,
    flow: Flow,
    /// The first run of the flow, if this run resumes another. Paths name that job.
    first_run: Option<JobId>,
    /// The secrets of each step that has any, by the step's name.
    secrets: BTreeMap<String, Arc<JobSecrets>>,
    reconnect_for: Duration,
    /// The steps' jobs that are being served. Dropping a sender ends the service of its job.
    serving: HashMap<JobId, oneshot::Sender<()>>,
    tasks: JoinSet<()>,
}

impl StepServer {
    /// Reads all the steps' secrets now, so that a missing one stops the flow before it starts.
    pub(in crate::job) async fn new(
        client: Arc<Client>,
        request: &JobRequest,
        first_run: Option<JobId>,
        flow_secrets: &JobSecrets,
        reconnect_for: Duration,
    ) -> anyhow::Result<Self> {
        let (flow, diagnostics) = Flow::check(request);
        let text = request.as_flow().map_or("", |flow| flow.text());
        let flow = flow.with_context(|| diagnostics.render("flow", text))?;
        Ok(Self {
            secrets: read_step_secrets(&flow, flow_secrets).await?,
            client,
            flow,
            first_run,
            reconnect_for,
            serving: HashMap::new(),
            tasks: JoinSet::new(),
        })
    }

    /// How each step asks to be shown, by the step's name.
    pub(in crate::job) fn step_styles(&self) -> BTreeMap<String, StepStyle> {
        let mut styles = BTreeMap::new();
        for step in self.flow.outline() {
            if let Some(StepRequest { client, .. }) = step.job {
                styles.insert(
                    step.step,
                    StepStyle { output: client.output, quiet: client.flags.quiet },
                );
            }
        }
        styles
    }

    /// Serves the steps of the flow `id` until it ends. The server reads events of its own, so that no
    /// step waits behind output that is slow to print.
    pub(super) async fn serve(&mut self, id: JobId) {
        if self.flow.needs_client().is_none() {
            return;
        }
        let request = EventsRequest { output: false, ..EventsRequest::default() };
        let mut events = ResumableEvents::new(self.client.clone(), id, request);
        loop {
            match events.next().await {
                Ok((Tagged { event: Event::Summary { .. }, .. }, _)) => return,
                Ok((Tagged { event: Event::Step(step), tag: Some(tag) }, _)) => {
                    self.handle_step(id, &tag, &step);
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(RETRY_EVERY).await,
            }
        }
    }

    pub(super) async fn stop(mut self) {
        self.serving.clear();
        self.tasks.join_all().await;
    }

    fn handle_step(&mut self, flow_id: JobId, tag: &Tag, step: &Step) {
        let Some(job) = tag.job else { return };
        while self.tasks.try_join_next().is_some() {}
        if !step.status.is_running() {
            self.serving.remove(&job);
            return;
        }
        let secrets = self.secrets.get(&tag.step).cloned();
        let is_transfer = matches!(step.kind.as_str(), "push" | "verify" | "pull" | "artifact put");
        let endpoint =
            if is_transfer { self.open_endpoint(flow_id, job, tag, step) } else { Ok(None) };
        if secrets.is_none() && matches!(endpoint, Ok(None)) {
            return;
        }
        let (sender, step_ended) = oneshot::channel();
        self.serving.insert(job, sender);
        let service = StepService {
            client: self.client.clone(),
            job,
            secrets,
            reconnect_for: self.reconnect_for,
        };
        self.tasks.spawn(service.run(endpoint, step_ended));
    }

    /// `None` if the step's source or sink is on a host.
    fn open_endpoint(
        &self,
        flow_id: JobId,
        job: JobId,
        tag: &Tag,
        step: &Step,
    ) -> anyhow::Result<Option<ClientEndpoint>> {
        let request = self.flow.step_request(&tag.step, &step.values)?.request;
        let Some(path) = request.client_path() else { return Ok(None) };
        let client = self.client.clone();
        let outermost_id = self.first_run.unwrap_or(flow_id);
        let Some(push) = request.as_push() else {
            let dest = absolute_template(path)?;
            return ClientEndpoint::sink(client, job, outermost_id, &request, &dest).map(Some);
        };
        // The flow's check has refused the macros that differ by host.
        let variables = PathVariables {
            host: "",
            ip: "",
            zone: "",
            job: outermost_id,
            created: outermost_id.created(),
            utc_offset_seconds: request.options.utc_offset_seconds,
        };
        let expand = |path: &String| {
            anyhow::Ok(absolute_template(path)?.parse::<PathTemplate>()?.expand(variables)?)
        };
        let paths =
            push.source.iter().chain(&push.more_sources).map(expand).collect::<Result<_, _>>()?;
        ClientEndpoint::unlisted_source(client, job, push, paths).map(Some)
    }
}

/// The service of one step's job.
struct StepService {
    client: Arc<Client>,
    job: JobId,
    secrets: Option<Arc<JobSecrets>>,
    reconnect_for: Duration,
}

impl StepService {
    async fn run(
        self,
        endpoint: anyhow::Result<Option<ClientEndpoint>>,
        step_ended: oneshot::Receiver<()>,
    ) {
        let Self { client, job, secrets, reconnect_for } = self;
        let mut endpoint = match endpoint {
            Ok(endpoint) => endpoint,
            Err(error) => {
                note(format_args!("covey: cannot serve a step: {error:#}"));
                _ = client.cancel(job).await;
                return;
            }
        };
        let serve = async {
            if let Some(secrets) = secrets
                && let Err(error) =
                    secrets::seal_for_hosts(&client, job, &secrets, reconnect_for).await
            {
                note(format_args!("covey: cannot send a step its secrets: {error}"));
            }
            if let Some(endpoint) = &mut endpoint {
                endpoint.serve().await;
            }
        };
        tokio::select! {
            () = serve => {}
            _ = step_ended => {}
        }
        if let Some(endpoint) = endpoint {
            endpoint.stop().await;
        }
    }
}

/// Each step gets the secrets that its own flags name, and those of the whole flow that it can use.
async fn read_step_secrets(
    flow: &Flow,
    flow_secrets: &JobSecrets,
) -> anyhow::Result<BTreeMap<String, Arc<JobSecrets>>> {
    let mut by_step = BTreeMap::new();
    // A person is asked once for each OS user's password.
    let mut typed_passwords = HashMap::new();
    for step in flow.outline() {
        let Some(StepRequest { mut request, client: needs, .. }) = step.job else { continue };
        let Some(wanted) = request.sealed.take() else { continue };
        let mut flags = needs.flags;
        let user = request.options.run_as.clone();
        let typed = if flags.ask_password { typed_passwords.get(&user).cloned() } else { None };
        flags.ask_password &= typed.is_none();
        let own = secrets::read(&flags, &mut request).await;
        let own = own.with_context(|| format!("line {}", step.line))?;
        if flags.ask_password
            && let Some(password) = &own.password
        {
            typed_passwords.insert(user, password.clone());
        }
        let mut all = flow_secrets.clone();
        all.password = own.password.or(typed).or(all.password).filter(|_| wanted.password);
        all.secrets.extend(own.secrets);
        all.secrets.retain(|name, _| wanted.secrets.contains(name));
        all.check()?;
        by_step.insert(step.step, all.into());
    }
    Ok(by_step)
}
