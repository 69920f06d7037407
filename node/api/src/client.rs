//! The API's routes, each as a method with its own types.

use std::sync::Arc;

use bytes::Bytes;
use covey_pki::Identity;
use covey_types::{JobId, JobReference, Timestamp};
use covey_wire::FromEndpoint;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connection::{Connection, read_json};
use crate::{
    Affected, Alert, Applied, ArtifactInfo, ArtifactTicket, AuditHead, AuditRecord, Bearer,
    BearerRequest, CaState, ClientError, DeployRequest, Deployed, DrainRequest, Endpoints, Events,
    EventsRequest, FleetStatus, GrantRequest, Group, HostInfo, HostSearch, InputState,
    InstanceInfo, JobInfo, JobRequest, JobSettings, JobState, JournalCheckRequest, KeeperInfo,
    KeepersRequest, LabelRequest, Lines, MasterInfo, NewUser, Page, Pending, Profile, QuotaInfo,
    QuotaRequest, Recipients, RestartRequest, RetireRequest, RevokeRequest, Revoked,
    RollbackRequest, RouteInfo, Rules, ScaleRequest, ScheduleInfo, ScheduleRequest, SealBatch,
    SecretInfo, SecretRequest, SecretSet, Sharing, Stats, StoredScript, Submitted, SyncHost,
    SyncInfo, SyncRequest, TagRequest, TerminalRoute, Token, TokenRequest, TopologyInfo,
    TopologyRequest, UndrainRequest, UserInfo, VersionInfo, Why, WorkloadInfo,
};

type Result<T> = std::result::Result<T, ClientError>;

const JSON: &str = "application/json";

/// Which records of the audit log to list.
#[derive(Clone, Debug, Default)]
pub struct AuditQuery {
    /// Only the records after the one with this number.
    pub after: u64,
    pub actor: Option<String>,
    pub action: Option<String>,
    pub scope: HistoryScope,
}

/// Which jobs to list.
#[derive(Clone, Debug, Default)]
pub struct JobQuery {
    pub user: Option<String>,
    pub state: Option<JobState>,
    pub scope: HistoryScope,
}

/// The hosts and the time that a search of history is about.
#[derive(Clone, Debug, Default)]
pub struct HistoryScope {
    pub hosts: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// Which part of the history to report on.
#[derive(Clone, Debug)]
pub struct StatsQuery {
    pub since_seconds: u64,
    pub user: Option<String>,
}

/// A user's way to the fleet. It connects at the first request, and moves to another master when it must.
pub struct Client {
    connection: Connection,
}

impl Client {
    /// With `via`, the client goes through the agent at that address, and not to the profile's masters.
    pub fn new(profile: &Profile, via: Option<String>) -> anyhow::Result<Self> {
        Ok(Self { connection: Connection::new(profile, via)? })
    }

    /// The address that last answered, at which routes to other zones start.
    pub fn address(&self) -> String {
        self.connection.address()
    }

    pub fn identity(&self) -> Arc<Identity> {
        self.connection.identity()
    }

    // Jobs

    /// Submits a job. A repeat with the same `idempotency_key` gives the same job.
    pub async fn submit(&self, job: &JobRequest, idempotency_key: &str) -> Result<Submitted> {
        let key = HeaderValue::from_str(idempotency_key).map_err(|_| {
            ClientError::Malformed("an idempotency key cannot hold control characters".into())
        })?;
        let mut request = post("/v1/jobs", &job.to_json())?;
        request.headers_mut().insert("idempotency-key", key);
        self.call(request).await
    }

    pub async fn job(&self, id: JobId) -> Result<JobInfo> {
        self.call(get(&format!("/v1/jobs/{id}"))?).await
    }

    /// Asks the master only if the reference is not a whole id.
    pub async fn find_job(&self, reference: JobReference) -> Result<JobId> {
        match reference.whole() {
            Some(id) => Ok(id),
            None => self.call(get(&format!("/v1/job-ids/{reference}"))?).await,
        }
    }

    pub async fn job_script(&self, id: JobId, script: &str) -> Result<Lines> {
        self.stream(get(&format!("/v1/jobs/{id}/scripts/{}", escape(script)))?).await
    }

    /// The newest jobs, up to `limit` of them.
    pub async fn jobs(&self, query: &JobQuery, limit: usize) -> Result<Vec<JobInfo>> {
        let state = serde_json::json!(query.state);
        let mut jobs = Vec::new();
        let mut after = None;
        while jobs.len() < limit {
            let wanted = (limit - jobs.len()).to_string();
            let pairs = [
                ("limit", Some(&*wanted)),
                ("after", after.as_deref()),
                ("user", query.user.as_deref()),
                ("state", state.as_str()),
            ];
            let path = query.scope.add_to(with_query("/v1/jobs", pairs));
            let page: Page<JobInfo> = self.call(get(&path)?).await?;
            jobs.extend(page.items);
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        Ok(jobs)
    }

    pub async fn events(&self, id: JobId, which: &EventsRequest) -> Result<Events> {
        self.stream(post(&format!("/v1/jobs/{id}/events"), which)?).await.map(Events::new)
    }

    /// Stops a job. A flow still runs its `finally`.
    pub async fn cancel(&self, id: JobId) -> Result<Affected> {
        self.call(post(&format!("/v1/jobs/{id}/cancel"), &())?).await
    }

    /// Stops a job, or a flow's running steps, on the hosts of a set.
    pub async fn cancel_on(&self, id: JobId, set: &str) -> Result<Affected> {
        let path = with_query(&format!("/v1/jobs/{id}/cancel"), [("hosts", Some(set))]);
        self.call(post(&path, &())?).await
    }

    pub async fn terminal_route(&self, id: JobId) -> Result<TerminalRoute> {
        self.call(get(&format!("/v1/jobs/{id}/terminal"))?).await
    }

    pub async fn set_job(&self, id: JobId, settings: &JobSettings) -> Result<Affected> {
        self.call(post(&format!("/v1/jobs/{id}/set"), settings)?).await
    }

    /// Stops a job, and a flow's `finally` too.
    pub async fn force_cancel(&self, id: JobId) -> Result<Affected> {
        self.call(post(&format!("/v1/jobs/{id}/cancel?force=true"), &())?).await
    }

    /// Starts no more of a job's hosts, and lets those that are running end.
    pub async fn hold(&self, id: JobId) -> Result<Affected> {
        self.call(post(&format!("/v1/jobs/{id}/hold"), &())?).await
    }

    /// Starts the next wave of a job that has paused, or takes a flow past its `confirm`. With no `pause`, it answers the
    /// one that the job is in now, and no later one even if the request has to be sent again.
    pub async fn continue_job(&self, id: JobId, pause: Option<&str>) -> Result<Affected> {
        let pause = match pause {
            Some(name) => Some(name.into()),
            None => self.job(id).await?.pause,
        };
        let path = with_query(&format!("/v1/jobs/{id}/continue"), [("pause", pause.as_deref())]);
        self.call(post(&path, &())?).await
    }

    // What a job needs of its submitter

    pub async fn upload_script(&self, script: Bytes) -> Result<StoredScript> {
        self.call(post_bytes("/v1/scripts", script)?).await
    }

    /// Sends the bytes of a command's stdin that begin at `offset`. With `is_end`, they are its last.
    pub async fn send_input(
        &self,
        id: JobId,
        offset: u64,
        bytes: Bytes,
        is_end: bool,
    ) -> Result<InputState> {
        let path = format!("/v1/jobs/{id}/input?offset={offset}&end={is_end}");
        self.call(post_bytes(&path, bytes)?).await
    }

    /// Says that a command's stdin is cut short, and that no more of it will come.
    pub async fn abort_input(&self, id: JobId) -> Result<InputState> {
        self.call(post_bytes(&format!("/v1/jobs/{id}/input?abort=true"), Bytes::new())?).await
    }

    /// Some of the hosts for which the job's secrets have yet to be sealed.
    pub async fn seal_recipients(&self, id: JobId) -> Result<Recipients> {
        self.call(get(&format!("/v1/jobs/{id}/seals"))?).await
    }

    /// Sends seals, and gives the next hosts that need one.
    pub async fn send_seals(&self, id: JobId, seals: &SealBatch) -> Result<Recipients> {
        self.call(post(&format!("/v1/jobs/{id}/seals"), seals)?).await
    }

    /// The master's messages to the client as a transfer's source or sink: a `ToEndpoint` on each line.
    pub async fn endpoint_messages(&self, id: JobId) -> Result<Lines> {
        self.stream(get(&format!("/v1/jobs/{id}/end"))?).await
    }

    pub async fn send_from_endpoint(&self, id: JobId, message: &FromEndpoint) -> Result<()> {
        self.call(post(&format!("/v1/jobs/{id}/end"), message)?).await
    }

    // Approvals

    pub async fn pending_approvals(&self) -> Result<Vec<Pending>> {
        self.list("/v1/approvals").await
    }

    /// All the bytes of a script or of the input of a job that waits for approval.
    pub async fn pending_file(&self, id: JobId, file: &str) -> Result<Lines> {
        self.stream(get(&format!("/v1/approvals/{id}/files/{}", escape(file)))?).await
    }

    pub async fn approve(&self, id: JobId) -> Result<Pending> {
        self.call(post(&format!("/v1/jobs/{id}/approve"), &())?).await
    }

    pub async fn reject(&self, id: JobId) -> Result<Pending> {
        self.call(post(&format!("/v1/jobs/{id}/reject"), &())?).await
    }

    // Schedules

    pub async fn schedules(&self) -> Result<Vec<ScheduleInfo>> {
        self.list("/v1/schedules").await
    }

    pub async fn schedule(&self, name: &str) -> Result<ScheduleInfo> {
        self.call(get(&format!("/v1/schedules/{}", escape(name)))?).await
    }

    pub async fn add_schedule(&self, schedule: &ScheduleRequest) -> Result<ScheduleInfo> {
        let mut body = serde_json::json!(schedule);
        body["job"] = schedule.job.to_json();
        self.call(post("/v1/schedules", &body)?).await
    }

    pub async fn run_schedule(&self, name: &str) -> Result<Submitted> {
        self.call(post(&format!("/v1/schedules/{}/run", escape(name)), &())?).await
    }

    pub async fn pause_schedule(&self, name: &str) -> Result<ScheduleInfo> {
        self.call(post(&format!("/v1/schedules/{}/pause", escape(name)), &())?).await
    }

    pub async fn resume_schedule(&self, name: &str) -> Result<ScheduleInfo> {
        self.call(post(&format!("/v1/schedules/{}/resume", escape(name)), &())?).await
    }

    pub async fn remove_schedule(&self, name: &str) -> Result<ScheduleInfo> {
        self.call(delete(&format!("/v1/schedules/{}", escape(name)))?).await
    }

    // Artifacts and syncs

    pub async fn artifacts(&self, name: Option<&str>) -> Result<Vec<ArtifactInfo>> {
        self.list(&name.map_or("/v1/artifacts".into(), |name| {
            format!("/v1/artifacts/{}/versions", escape(name))
        }))
        .await
    }

    pub async fn artifact(&self, reference: &str) -> Result<ArtifactInfo> {
        self.call(get(&format!("/v1/artifacts/{}", escape(reference)))?).await
    }

    pub async fn tag_artifact(
        &self,
        reference: &str,
        request: &TagRequest,
    ) -> Result<ArtifactInfo> {
        self.call(post(&format!("/v1/artifacts/{}/tags", escape(reference)), request)?).await
    }

    pub async fn sharing(&self, name: &str) -> Result<Sharing> {
        self.call(get(&format!("/v1/artifacts/{}/share", escape(name)))?).await
    }

    pub async fn share_artifact(&self, name: &str, sharing: &Sharing) -> Result<Sharing> {
        self.call(post(&format!("/v1/artifacts/{}/share", escape(name)), sharing)?).await
    }

    /// Returns the versions that have gone, of which there are none if the reference is a tag.
    pub async fn remove_artifact(&self, reference: &str) -> Result<Vec<ArtifactInfo>> {
        self.call(delete(&format!("/v1/artifacts/{}", escape(reference)))?).await
    }

    pub async fn artifact_ticket(&self, reference: &str) -> Result<ArtifactTicket> {
        self.call(post(&format!("/v1/artifacts/{}/ticket", escape(reference)), &())?).await
    }

    pub async fn keepers(&self) -> Result<Vec<KeeperInfo>> {
        self.list("/v1/keepers").await
    }

    pub async fn set_keepers(&self, request: &KeepersRequest) -> Result<Vec<KeeperInfo>> {
        self.call(post("/v1/keepers", request)?).await
    }

    pub async fn syncs(&self) -> Result<Vec<SyncInfo>> {
        self.list("/v1/syncs").await
    }

    /// While the sync is rolling, the master waits up to `wait` before it answers.
    pub async fn sync(&self, name: &str, wait: std::time::Duration) -> Result<SyncInfo> {
        self.call(get(&format!("/v1/syncs/{}?wait_ms={}", escape(name), wait.as_millis()))?).await
    }

    pub async fn sync_hosts(&self, name: &str) -> Result<Vec<SyncHost>> {
        self.list(&format!("/v1/syncs/{}/hosts", escape(name))).await
    }

    pub async fn add_sync(&self, sync: &SyncRequest) -> Result<SyncInfo> {
        let mut body = serde_json::json!(sync);
        body["job"] = sync.job.to_json();
        self.call(post("/v1/syncs", &body)?).await
    }

    pub async fn pause_sync(&self, name: &str) -> Result<SyncInfo> {
        self.call(post(&format!("/v1/syncs/{}/pause", escape(name)), &())?).await
    }

    pub async fn resume_sync(&self, name: &str) -> Result<SyncInfo> {
        self.call(post(&format!("/v1/syncs/{}/resume", escape(name)), &())?).await
    }

    pub async fn remove_sync(&self, name: &str) -> Result<SyncInfo> {
        self.call(delete(&format!("/v1/syncs/{}", escape(name)))?).await
    }

    // Workloads

    pub async fn deploy(&self, request: &DeployRequest) -> Result<Deployed> {
        self.call(post("/v1/workloads", request)?).await
    }

    pub async fn workloads(&self) -> Result<Vec<WorkloadInfo>> {
        self.list("/v1/workloads").await
    }

    pub async fn workload(&self, name: &str) -> Result<WorkloadInfo> {
        self.call(get(&workload_path(name, ""))?).await
    }

    /// While the change that made `version` current goes on, the master waits up to `wait` before it answers.
    pub async fn wait_for_workload(
        &self,
        name: &str,
        version: u32,
        wait: std::time::Duration,
    ) -> Result<WorkloadInfo> {
        self.call(get(&workload_path(
            name,
            &format!("?version={version}&wait_ms={}", wait.as_millis()),
        ))?)
        .await
    }

    pub async fn instances(&self, name: &str) -> Result<Vec<InstanceInfo>> {
        self.list(&workload_path(name, "/instances")).await
    }

    pub async fn workload_versions(&self, name: &str) -> Result<Vec<VersionInfo>> {
        self.call(get(&workload_path(name, "/versions"))?).await
    }

    pub async fn why(&self, name: &str) -> Result<Why> {
        self.call(get(&workload_path(name, "/why"))?).await
    }

    /// The body has a [`crate::LogLine`] on each line.
    pub async fn workload_logs(
        &self,
        name: &str,
        index: Option<u32>,
        tail: Option<u32>,
        follow: bool,
    ) -> Result<Lines> {
        let [index, tail] = [index, tail].map(|it| it.map(|number| number.to_string()));
        let path = with_query(
            &workload_path(name, "/logs"),
            [
                ("index", index.as_deref()),
                ("tail", tail.as_deref()),
                ("follow", follow.then_some("true")),
            ],
        );
        self.stream(get(&path)?).await
    }

    /// While the endpoints have the tag `after`, the master waits up to `wait` before it answers.
    pub async fn endpoints(
        &self,
        name: &str,
        after: Option<&str>,
        wait: std::time::Duration,
    ) -> Result<Endpoints> {
        let wait_ms = wait.as_millis().to_string();
        self.call(get(&with_query(
            &workload_path(name, "/endpoints"),
            [("after", after), ("wait_ms", Some(&wait_ms))],
        ))?)
        .await
    }

    pub async fn scale(&self, name: &str, count: u32) -> Result<Deployed> {
        self.call(post(&workload_path(name, "/scale"), &ScaleRequest { count })?).await
    }

    pub async fn rollback(&self, name: &str, version: Option<u32>) -> Result<Deployed> {
        self.call(post(&workload_path(name, "/rollback"), &RollbackRequest { version })?).await
    }

    pub async fn restart(&self, name: &str, index: Option<u32>) -> Result<Deployed> {
        self.call(post(&workload_path(name, "/restart"), &RestartRequest { index })?).await
    }

    pub async fn retry_batch(&self, name: &str) -> Result<Deployed> {
        self.call(post(&workload_path(name, "/retry"), &())?).await
    }

    pub async fn stop_workload(&self, name: &str) -> Result<Deployed> {
        self.call(post(&workload_path(name, "/stop"), &())?).await
    }

    pub async fn promote(&self, name: &str) -> Result<WorkloadInfo> {
        self.call(post(&workload_path(name, "/promote"), &())?).await
    }

    pub async fn remove_workload(&self, name: &str) -> Result<WorkloadInfo> {
        self.call(delete(&workload_path(name, ""))?).await
    }

    // Secrets and quotas

    pub async fn secrets(&self) -> Result<Vec<SecretInfo>> {
        self.call(get("/v1/secrets")?).await
    }

    pub async fn set_secret(&self, name: &str, secret: &SecretRequest) -> Result<SecretSet> {
        let body = serde_json::to_vec(secret).map_err(ClientError::malformed)?;
        self.call(request(
            Method::PUT,
            &format!("/v1/secrets/{}", escape(name)),
            JSON,
            body.into(),
        )?)
        .await
    }

    pub async fn remove_secret(&self, name: &str) -> Result<SecretInfo> {
        self.call(delete(&format!("/v1/secrets/{}", escape(name)))?).await
    }

    pub async fn quotas(&self) -> Result<Vec<QuotaInfo>> {
        self.call(get("/v1/quotas")?).await
    }

    pub async fn set_quota(&self, quota: &QuotaRequest) -> Result<QuotaInfo> {
        self.call(post("/v1/quotas", quota)?).await
    }

    pub async fn remove_quota(&self, user: &str, priority: &str) -> Result<QuotaInfo> {
        self.call(delete(&format!("/v1/quotas/{}/{}", escape(user), escape(priority)))?).await
    }

    // Hosts, groups and zones

    /// All the pages of the hosts that a search finds.
    pub async fn search_hosts(&self, mut search: HostSearch) -> Result<Vec<HostInfo>> {
        let mut hosts = Vec::new();
        loop {
            let page: Page<HostInfo> = self.call(post("/v1/hosts/search", &search)?).await?;
            hosts.extend(page.items);
            search.after = page.next;
            if search.after.is_none() {
                return Ok(hosts);
            }
        }
    }

    pub async fn label_hosts(&self, request: &LabelRequest) -> Result<Affected> {
        self.call(post("/v1/hosts/labels", request)?).await
    }

    pub async fn drain_hosts(&self, request: &DrainRequest) -> Result<Affected> {
        self.call(post("/v1/hosts/drain", request)?).await
    }

    pub async fn undrain_hosts(&self, request: &UndrainRequest) -> Result<Affected> {
        self.call(post("/v1/hosts/undrain", request)?).await
    }

    pub async fn revoke_hosts(&self, request: &RevokeRequest) -> Result<Revoked> {
        self.call(post("/v1/hosts/revoke", request)?).await
    }

    pub async fn create_join_token(&self, request: &TokenRequest) -> Result<Token> {
        self.call(post("/v1/tokens", request)?).await
    }

    pub async fn groups(&self) -> Result<Vec<Group>> {
        self.list("/v1/groups").await
    }

    pub async fn set_group(&self, group: &Group) -> Result<Affected> {
        self.call(post("/v1/groups", group)?).await
    }

    pub async fn remove_group(&self, name: &str) -> Result<Group> {
        self.call(delete(&format!("/v1/groups/{}", escape(name)))?).await
    }

    pub async fn topology(&self) -> Result<TopologyInfo> {
        self.call(get("/v1/topology")?).await
    }

    pub async fn apply_topology(&self, request: &TopologyRequest) -> Result<Applied> {
        self.call(post("/v1/topology", request)?).await
    }

    /// The hops from the master to the host with this name or IP.
    pub async fn route_to(&self, host: &str) -> Result<RouteInfo> {
        self.call(get(&format!("/v1/topology/route/{}", escape(host)))?).await
    }

    // Users, rules and the audit log

    pub async fn users(&self) -> Result<Vec<UserInfo>> {
        self.list("/v1/users").await
    }

    pub async fn add_user(&self, user: &NewUser) -> Result<UserInfo> {
        self.call(post("/v1/users", user)?).await
    }

    pub async fn change_rights(&self, user: &str, request: &GrantRequest) -> Result<UserInfo> {
        self.call(post(&format!("/v1/users/{}/grant", escape(user)), request)?).await
    }

    pub async fn revoke_user(&self, user: &str) -> Result<UserInfo> {
        self.call(post(&format!("/v1/users/{}/revoke", escape(user)), &())?).await
    }

    pub async fn create_bearer_token(&self, user: &str, request: &BearerRequest) -> Result<Bearer> {
        self.call(post(&format!("/v1/users/{}/tokens", escape(user)), request)?).await
    }

    /// A token that logs a browser in to the console, once.
    pub async fn create_console_token(&self) -> Result<Bearer> {
        self.call(post("/v1/console/links", &())?).await
    }

    pub async fn rules(&self) -> Result<Rules> {
        self.call(get("/v1/rules")?).await
    }

    pub async fn set_rules(&self, rules: &Rules) -> Result<Rules> {
        self.call(post("/v1/rules", rules)?).await
    }

    /// Gives `visit` each record in turn, a page at a time, since the log may not fit in memory.
    pub async fn for_each_audit_record<E: From<ClientError>>(
        &self,
        query: &AuditQuery,
        mut visit: impl FnMut(AuditRecord) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut next = Some(query.after.to_string());
        while let Some(after) = next {
            let pairs = [
                ("actor", query.actor.as_deref()),
                ("action", query.action.as_deref()),
                ("after", Some(&*after)),
            ];
            let page: Page<AuditRecord> =
                self.call(get(&query.scope.add_to(with_query("/v1/audit", pairs)))?).await?;
            page.items.into_iter().try_for_each(&mut visit)?;
            next = page.next;
        }
        Ok(())
    }

    pub async fn audit_head(&self) -> Result<AuditHead> {
        self.call(get("/v1/audit/head")?).await
    }

    /// Compares hosts' journals with the master's record: a `JournalCheck` on each line.
    pub async fn compare_journals(&self, request: &JournalCheckRequest) -> Result<Lines> {
        self.stream(post("/v1/audit/reconcile", request)?).await
    }

    // Masters

    pub async fn masters(&self) -> Result<Vec<MasterInfo>> {
        self.list("/v1/cluster").await
    }

    pub async fn remove_master(&self, name: &str) -> Result<MasterInfo> {
        self.call(delete(&format!("/v1/cluster/{}", escape(name)))?).await
    }

    /// The bytes of a backup.
    pub async fn backup(&self) -> Result<Lines> {
        self.stream(get("/v1/backup")?).await
    }

    pub async fn ca(&self) -> Result<CaState> {
        self.call(get("/v1/ca")?).await
    }

    pub async fn rotate_ca(&self) -> Result<CaState> {
        self.call(post("/v1/ca/rotate", &())?).await
    }

    pub async fn retire_ca(&self, request: &RetireRequest) -> Result<CaState> {
        self.call(post("/v1/ca/retire", request)?).await
    }

    // Monitoring

    pub async fn status(&self) -> Result<FleetStatus> {
        self.call(get("/v1/status")?).await
    }

    pub async fn alerts(&self) -> Result<Vec<Alert>> {
        self.list("/v1/alerts").await
    }

    pub async fn stats(&self, query: &StatsQuery) -> Result<Stats> {
        self.call(get(&query.add_to("/v1/stats"))?).await
    }

    /// Every host's result in the time that the query covers: a `PastResult` on each line.
    pub async fn past_results(&self, query: &StatsQuery) -> Result<Lines> {
        self.stream(get(&query.add_to("/v1/stats/results"))?).await
    }

    async fn call<T: DeserializeOwned>(&self, request: Request<Full<Bytes>>) -> Result<T> {
        read_json(self.connection.send(request).await?).await
    }

    async fn stream(&self, request: Request<Full<Bytes>>) -> Result<Lines> {
        self.connection.send(request).await.map(Lines::new)
    }

    /// All the pages of a list.
    async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        let mut page: Page<T> = self.call(get(path)?).await?;
        let mut items = std::mem::take(&mut page.items);
        while let Some(next) = page.next {
            page = self.call(get(&with_query(path, [("after", Some(&*next))]))?).await?;
            items.append(&mut page.items);
        }
        Ok(items)
    }
}

impl HistoryScope {
    /// `path` already has a query.
    fn add_to(&self, path: String) -> String {
        let times = [("since_ms", self.since), ("until_ms", self.until)];
        let times =
            times.into_iter().filter_map(|(key, time)| Some((key, time?.as_ms().to_string())));
        let pairs = times.chain(self.hosts.clone().map(|set| ("hosts", set)));
        form_urlencoded::Serializer::for_suffix(path, 0).extend_pairs(pairs).finish()
    }
}

impl StatsQuery {
    fn add_to(&self, path: &str) -> String {
        let since = self.since_seconds.to_string();
        with_query(path, [("since_seconds", Some(&*since)), ("user", self.user.as_deref())])
    }
}

fn get(path: &str) -> Result<Request<Full<Bytes>>> {
    request(Method::GET, path, JSON, Bytes::new())
}

fn delete(path: &str) -> Result<Request<Full<Bytes>>> {
    request(Method::DELETE, path, JSON, Bytes::new())
}

fn post(path: &str, body: &impl Serialize) -> Result<Request<Full<Bytes>>> {
    let body = serde_json::to_vec(body).map_err(ClientError::malformed)?;
    request(Method::POST, path, JSON, body.into())
}

fn post_bytes(path: &str, body: Bytes) -> Result<Request<Full<Bytes>>> {
    request(Method::POST, path, "application/octet-stream", body)
}

fn request(
    method: Method,
    path: &str,
    content_type: &str,
    body: Bytes,
) -> Result<Request<Full<Bytes>>> {
    let builder = Request::builder().method(method).uri(format!("https://covey{path}"));
    builder.header(CONTENT_TYPE, content_type).body(Full::new(body)).map_err(ClientError::malformed)
}

/// The path, with a query of the pairs that have a value.
fn with_query<const N: usize>(path: &str, pairs: [(&str, Option<&str>); N]) -> String {
    let given = pairs.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    format!("{path}?{query}")
}

/// Makes a name one segment of a path. Only a query may have `+` for a space.
fn escape(name: &str) -> String {
    String::from_iter(form_urlencoded::byte_serialize(name.as_bytes())).replace('+', "%20")
}

fn workload_path(name: &str, rest: &str) -> String {
    format!("/v1/workloads/{}{rest}", escape(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_a_value_cannot_add_to_a_path_or_a_query() {
        assert_eq!(escape("a/b?c d+é"), "a%2Fb%3Fc%20d%2B%C3%A9");
        let pairs = [("actor", Some("host a&b=c")), ("action", None)];
        assert_eq!(with_query("/v1/audit", pairs), "/v1/audit?actor=host+a%26b%3Dc");
    }
}
