//! Serves the steps of a flow that need this client: its files, and its secrets. What a step may read or
//! write here follows from the client's own copy of the flow, whatever the master says.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use covey_api::{Client, Cursor, EventsRequest};
use covey_args::{JobFlags, OutputFlags};
use covey_flow::{Flow, StepRequest};
use covey_report::{Event, Tag, Tagged};
use covey_spec::{JobRequest, JobSecrets, PathTemplate, PathVariables};
use covey_types::{JobId, Timestamp};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::confide;
use super::end::End;
use super::follow::{RETRY_EVERY, next_event};
use super::transfer::from_here;
use crate::output::note;

pub(super) struct Attendant {
    client: Arc<Client>,
    flow: Flow,
    /// The job that paths name.
    pub(super) whole: Option<JobId>,
    /// By step.
    secrets: BTreeMap<String, Arc<JobSecrets>>,
    patience: Duration,
    /// Dropping one ends the service of that job.
    serving: HashMap<JobId, oneshot::Sender<()>>,
    tasks: JoinSet<()>,
}

impl Attendant {
    /// Reads all the steps' secrets now, so that a missing one stops the flow before it starts.
    pub(super) async fn new(
        client: Arc<Client>,
        request: &JobRequest,
        given: &JobSecrets,
        patience: Duration,
    ) -> anyhow::Result<Self> {
        let (flow, findings) = Flow::check(request);
        let flow = flow.with_context(|| {
            findings.render("flow", request.as_flow().map_or("", |flow| flow.text()))
        })?;
        let (mut step_secrets, mut passwords) = (BTreeMap::new(), HashMap::new());
        for (step, line, StepRequest { mut request, client: local }) in
            flow.outline().into_iter().filter_map(|it| Some((it.step, it.line, it.job?)))
        {
            let Some(sealed) = request.sealed.take() else { continue };
            let asked = passwords
                .get(&request.options.run_as)
                .cloned()
                .filter(|_| local.flags.ask_password);
            let flags = JobFlags {
                ask_password: local.flags.ask_password && asked.is_none(),
                ..local.flags
            };
            let own = confide::gather(&flags, &mut request)
                .await
                .with_context(|| format!("line {line}"))?;
            passwords.extend(
                own.password
                    .clone()
                    .filter(|_| flags.ask_password)
                    .map(|it| (request.options.run_as, it)),
            );
            let password =
                own.password.or(asked).or(given.password.clone()).filter(|_| sealed.password);
            let secrets = given
                .secrets
                .clone()
                .into_iter()
                .chain(own.secrets)
                .filter(|(name, _)| sealed.secrets.contains(name));
            let all = JobSecrets { password, secrets: secrets.collect() };
            all.check()?;
            step_secrets.insert(step, all.into());
        }
        Ok(Self {
            client,
            flow,
            whole: None,
            secrets: step_secrets,
            patience,
            serving: HashMap::new(),
            tasks: JoinSet::new(),
        })
    }

    /// How each step asks to be shown.
    pub(super) fn styles(&self) -> BTreeMap<String, (OutputFlags, bool)> {
        let steps =
            self.flow.outline().into_iter().filter_map(|it| Some((it.step, it.job?.client)));
        steps.map(|(step, local)| (step, (local.output, local.flags.quiet))).collect()
    }

    /// It has events of its own, so that no step waits behind output that is slow to print.
    pub(super) async fn attend(&mut self, id: JobId) {
        let mut request = EventsRequest { output: false, ..EventsRequest::default() };
        let (mut events, mut cursor) = (None, Cursor::default());
        if self.flow.needs_client().is_none() {
            return;
        }
        loop {
            match next_event(&self.client, id, &mut events, &mut request, &cursor).await {
                Ok((Tagged { event: Event::Summary { .. }, .. }, _)) => return,
                Ok((event, _)) => {
                    cursor.note(&event, 0);
                    self.handle(&event);
                }
                Err(_) => tokio::time::sleep(RETRY_EVERY).await,
            }
        }
    }

    fn handle(&mut self, Tagged { event, tag }: &Tagged) {
        let (Event::Step(step), Some(Tag { step: name, job: Some(job), .. })) = (event, tag) else {
            return;
        };
        while self.tasks.try_join_next().is_some() {}
        if !step.status.is_running() {
            self.serving.remove(job);
            return;
        }
        let (client, job, secrets, patience) =
            (self.client.clone(), *job, self.secrets.get(name).cloned(), self.patience);
        let order = self.flow.step_request(name, &step.values).map_err(anyhow::Error::from);
        let is_transfer = matches!(step.kind.as_str(), "push" | "pull");
        let end =
            if is_transfer { order.and_then(|order| self.open_end(job, &order)) } else { Ok(None) };
        if secrets.is_none() && matches!(end, Ok(None)) {
            return;
        }
        let (sender, is_over) = oneshot::channel();
        self.serving.insert(job, sender);
        self.tasks.spawn(async move {
            let mut end = match end {
                Ok(end) => end,
                Err(error) => {
                    note(format_args!("covey: cannot serve a step: {error:#}"));
                    _ = client
                        .post::<serde_json::Value>(&format!("/v1/jobs/{job}/cancel"), &())
                        .await;
                    return;
                }
            };
            let serve = async {
                if let Some(secrets) = secrets
                    && let Err(error) = confide::deliver(&client, job, &secrets, patience).await
                {
                    note(format_args!("covey: cannot send a step its secrets: {error}"));
                }
                if let Some(end) = &mut end {
                    end.serve().await;
                }
            };
            tokio::select! { () = serve => {} _ = is_over => {} }
            if let Some(end) = end {
                end.stop().await;
            }
        });
    }

    pub(super) async fn stop(mut self) {
        self.serving.clear();
        self.tasks.join_all().await;
    }

    fn open_end(&self, job: JobId, order: &StepRequest) -> anyhow::Result<Option<End>> {
        let Some(path) = order.request.client_path() else { return Ok(None) };
        let path = from_here(path)?;
        let client = self.client.clone();
        let whole = self.whole.unwrap_or(job);
        let Some(push) = order.request.as_push() else {
            return End::sink(client, (job, whole), &order.request, &path).map(Some);
        };
        let variables = PathVariables {
            host: "",
            ip: "",
            zone: "",
            job: whole,
            created: Timestamp::from_ms(whole.created_ms()),
            utc_offset_seconds: order.request.options.utc_offset_seconds,
        };
        let path = path.parse::<PathTemplate>()?.expand(variables)?;
        End::unlisted_source(client, job, push, path).map(Some)
    }
}
